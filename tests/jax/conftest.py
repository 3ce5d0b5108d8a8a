import os
import sys
from pathlib import Path

import pytest

# For the oracle.
sys.path.append(str(Path(__file__).resolve().parents[1] / "python"))
# Several test processes may share a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

# Compiling for the CPU is most of the suite's time, and these halve it. An unknown flag ends the
# process, so only the pinned version gets them.
if jax.__version__ == "0.10.2":
    QUICK = "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=1"
    os.environ.setdefault("XLA_FLAGS", f"{QUICK} --xla_cpu_parallel_codegen_split_count=1")
jax.config.update("jax_num_cpu_devices", 4)
if (platforms := jax.config.jax_platforms) and "cpu" not in platforms:
    jax.config.update("jax_platforms", f"{platforms},cpu")


@pytest.fixture(autouse=True)
def _on_the_cpu_by_default():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def one_device():
    """Tells traces that no other device takes part, as they know where there is only one."""
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:1], ("one",))):
        yield


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, _on_the_cpu_by_default):
    """JAX's default device, for the length of the test."""
    if request.param == "gpu" and jax.default_backend() == "cpu":
        pytest.skip("needs a GPU, and a build of JAX for it")
    with jax.default_device(chosen := jax.devices(request.param)[0]):
        yield chosen
