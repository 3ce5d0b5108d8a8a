"""This folder has no __init__.py and its parent is not on the path, so it cannot shadow torch."""

import sys
from pathlib import Path

import pytest
import torch

import fp8rt

# For the oracle, and for the examples that the tests run.
ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT / "tests/python"), str(ROOT / "examples/torch")]
pytest.register_assert_rewrite("torch_support")

# The tensors are small, and idle threads would spin on a core that other work could use.
torch.set_num_threads(1)
fp8rt.Context("cpu", cpu_threads=1).make_default()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def _gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu)])
def cuda(_gpu):
    return torch.device("cuda", 0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu":
        return torch.device("cpu")
    request.getfixturevalue("_gpu")
    return torch.device("cuda", 0)


@pytest.fixture
def fnuz_cpu(monkeypatch):
    """A function that makes the CPU claim the native formats of an MI300, or its own again."""

    def claim(fnuz=True):
        names = ("e4m3fnuz", "e5m2fnuz") if fnuz else ("e4m3fn", "e5m2")
        monkeypatch.setattr(
            fp8rt.Context,
            "native_formats",
            fp8rt.Formats(e4m3=names[0], e5m2=names[1], in_hardware=False),
        )

    return claim
