"""What users stored with release 1.0 opens whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fp8rt
from fp8rt import Scaler, placeholder

STORED = Path(__file__).with_name("1.0")
X = np.array([[1, -3, 0.02, 700]], np.float32)


def dynamic():
    return Scaler.dynamic("e5m2fnuz", margin=1, power_of_two=True, device="cpu")


def static():
    return Scaler.static("e4m3fn", 0.75, overflow="nan", device="cpu")


def delayed():
    scaler = Scaler.delayed("e4m3fn", 4, margin=2, device="cpu")
    for factor in (3, 1):
        scaler.observe(factor * X)
        fp8rt.update([scaler])
    scaler.observe(5 * X)
    return scaler


def frozen():
    scaler = Scaler.delayed("e5m2", 2, algorithm="most_recent", device="cpu")
    scaler.observe(X)
    fp8rt.update([scaler])
    scaler.frozen = True
    return scaler


def go_on(scaler):
    steps = []
    for _ in range(3):
        quantized = scaler.quantize(X)
        steps.append([quantized.codes().tobytes().hex(), quantized.scales().tobytes().hex()])
        fp8rt.update([scaler])
    return steps, scaler.save()


@pytest.mark.parametrize("make", [dynamic, static, delayed, frozen])
def test_a_scaler_goes_on_as_one_that_was_never_saved(make):
    loaded = Scaler.load((STORED / "scalers" / make.__name__).read_bytes(), "cpu")
    steps, saved = go_on(loaded)
    assert (steps, saved) == go_on(make())
    assert steps == json.loads((STORED / "scalers/steps.json").read_text())[make.__name__]


@pytest.fixture
def cache(tmp_path):
    """A copy, since a checkout's modes may not be ones that fp8rt trusts."""
    copy = shutil.copytree(STORED / "cache", tmp_path / "cache")
    for path in [copy, *copy.rglob("*")]:
        path.chmod(0o755)
    return copy


def test_every_file_of_the_cache_is_sound(cache):
    entries = fp8rt.cache_entries(cache)
    assert {entry.path for entry in entries} == set(cache.glob("*/*"))
    assert {entry.damage for entry in entries} == {""}


def matmul(plan):
    a, w = placeholder((500, 4096), "e4m3fn"), placeholder((4096, 4096), "e4m3fn")
    plan.matmul(a, w.T, out_dtype="bfloat16")


def quantize(plan):
    plan.quantize(placeholder((3072, 4096), "bfloat16"))


@pytest.mark.parametrize(
    ("architecture", "call"), [("sm_90", matmul), ("sm_89", matmul), ("sm_90", quantize)]
)
def test_a_tuning_result_is_used(cache, architecture, call):
    (stored,) = (
        entry.contents
        for entry in fp8rt.cache_entries(cache)
        if entry.target == f"a typical {architecture} GPU"
        and entry.contents.startswith("quantize") == (call is quantize)
    )
    plan = fp8rt.Plan(fp8rt.Context(offline=architecture, cache_dir=cache))
    call(plan)
    assert f"{stored.split(' -> ')[1]} (tuned)" in plan.explain()


def test_a_baked_kernel_whose_source_has_changed_is_compiled_again(cache):
    (baked,) = cache.glob("kernels/*")
    context = fp8rt.Context(offline="sm_90", cache_dir=cache)
    context.compile(["fill"])
    assert (context.info.kernels_from_cache, context.info.kernels_compiled) == (0, 1)
    assert baked.read_bytes() == (STORED / "cache/kernels" / baked.name).read_bytes()
