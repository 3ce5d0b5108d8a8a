"""Loading, contexts and caches: what takes a fresh process."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from layer_oracle import assert_close, expected, tensor_linear

import fp8rt
import fp8rt.jax
from fp8rt.jax._custom_call import default_context
from oracle import sample


def python(source, **environment):
    command, variables = [sys.executable, "-c", source], {**os.environ, **environment}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def loaded_libraries():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return sorted({line.split(maxsplit=5)[-1] for line in lines if "/libfp8rt" in line})


def import_failure(setup, **environment):
    source = f"""
import sys
{setup}
try:
    import fp8rt.jax
except ImportError as error:
    assert "jax" not in sys.modules, "something may have been registered"
    print(error.status.name, error)
"""
    return python(source, **environment)


@pytest.mark.parametrize(
    ("setup", "found"),
    [
        ("import jaxlib.version; jaxlib.version.__version__ = '0.9.0'", "0.9.0"),
        ("sys.modules['jaxlib'] = None", "none"),
    ],
)
def test_an_old_jaxlib_is_refused_before_anything_is_registered(setup, found):
    message = f"UNAVAILABLE fp8rt.jax needs jaxlib 0.10.2 or later, but {found} is installed"
    assert import_failure(setup).startswith(message)


def test_a_build_without_handlers_says_how_to_get_them(tmp_path):
    core = shutil.copy(loaded_libraries()[0], tmp_path)
    assert "--no-build-isolation" in import_failure("", FP8RT_LIBRARY=core)


def test_python_and_the_handlers_share_one_copy_of_the_library():
    names = [Path(path).name.partition(".")[0] for path in loaded_libraries()]
    assert names == ["libfp8rt", "libfp8rt_xla"]


def test_the_persistent_cache_serves_another_process_and_tells_recipes_apart(tmp_path):
    source = """
import jax, numpy as np, fp8rt.jax
jax.config.update("jax_num_cpu_devices", 2)
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("data",)), jax.P("data"))
x = np.float32([[448, 448], [1e-4, 1e-4]] * 2)
inputs = [(x, False), (jax.device_put(x, rows), False), (jax.device_put(x, rows), True)]
jax.monitoring.register_event_listener(lambda event, **_: event.endswith("hits") and print("hit"))
for x, drops_names in inputs:
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", drops_names)
    for recipe in ("tensor", "row"):
        def layer(w, x):
            y = fp8rt.jax.linear(x, w, recipe=recipe)
            return y.sum(), y
        _, y = jax.jit(jax.grad(layer, has_aux=True))(np.ones((2, 1), np.float32), x)
        print(y.tolist()[1][0] > 0)
"""
    cache = {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = python(source, **cache), python(source, **cache)
    assert first.replace("hit", "").split() == ["False", "True"] * 3
    assert second.split() == ["hit", "False", "hit", "True"] * 3


def test_a_default_context_serves_compiled_functions(device):
    name = default_context().device
    x, w = sample(512, 512), sample(512, 1024)
    usual, ours = fp8rt.Context.current(name), fp8rt.Context(name, cpu_threads=64)
    # Its workspace is sized for the usual context's threads, and must do for the next one's too.
    earlier = jax.jit(tensor_linear).lower(x, w).compile()
    ours.make_default()
    try:
        # Lowering is what hands the defaults to the handlers.
        jax.jit(lambda x: fp8rt.jax.quantize(x)).lower(x[:3, :5])
        threads = set(os.listdir("/proc/self/task"))
        assert_close(earlier(x, w), expected(x, w, sample(512, 1024))[0])
    finally:
        usual.make_default()
        jax.jit(lambda x: fp8rt.jax.quantize(x)).lower(x[:5, :3])
    if name == "cpu":
        assert len(set(os.listdir("/proc/self/task")) - threads) > 4
    else:
        assert ours.info.kernels_compiled + ours.info.kernels_from_cache > 0
