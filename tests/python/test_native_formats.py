"""A device's own formats. An offline context stands in for AMD's GPUs."""

import numpy as np
import pytest

import fp8rt
from fp8rt import placeholder
from fp8rt._emulation import emulation_notice
from oracle import sample


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        ("sm_80", ("e4m3fn", "e5m2", False)),
        ("sm_90", ("e4m3fn", "e5m2", True)),
        ("gfx942", ("e4m3fnuz", "e5m2fnuz", True)),
        ("gfx950", ("e4m3fn", "e5m2", True)),
    ],
)
def test_a_layer_takes_the_formats_that_its_device_multiplies(architecture, expected):
    context = fp8rt.Context(offline=architecture)
    native = context.native_formats
    assert (native.e4m3, native.e5m2, native.in_hardware) == expected
    plan, layer = fp8rt.Plan(context), fp8rt.Linear()
    weight = placeholder((48, 32), "bfloat16")
    y, saved = plan.forward(layer, placeholder((16, 32), "bfloat16"), weight)
    plan.backward(layer, y, saved)
    assert saved.input.format == saved.weight.format == expected[0]
    assert {each.format for each in plan.quantize_weight(layer, weight)} == {expected[0]}


@pytest.mark.parametrize("block", ["tensor", "row", (128, 128)], ids=str)
def test_a_checkpoint_converts_to_fnuz_exactly(kind, block):
    weight = fp8rt.quantize(kind.put(sample(130, 259)), "e4m3fn", block)
    converted = weight.as_fnuz()
    assert (converted.format, converted.block) == ("e4m3fnuz", block)
    np.testing.assert_array_equal(converted.scales(), 2 * weight.scales())
    np.testing.assert_array_equal(kind.get(converted.dequantize()), kind.get(weight.dequantize()))


def test_only_e4m3fn_converts():
    with pytest.raises(fp8rt.Error, match="the format is e5m2, but only e4m3fn"):
        fp8rt.quantize(sample(4, 4), "e5m2").as_fnuz()


@pytest.mark.parametrize(
    ("architecture", "emulated"),
    [
        ("sm_87", {"row", "block", "mx"}),
        ("sm_90", {"mx"}),
        ("sm_121", set()),
        ("gfx90a", {"row", "block", "mx"}),
        ("gfx950", set()),
    ],
)
def test_emulated_recipes_get_a_notice(architecture, emulated):
    context = fp8rt.Context(offline=architecture)
    assert {it for it in ("row", "block", "mx") if emulation_notice(context, it)} == emulated


def test_datacentre_blackwell_needs_cublaslt_and_emulates_block_scales(monkeypatch):
    context = fp8rt.Context(offline="sm_103")
    assert "'block' recipe in 16 bits on sm_103" in emulation_notice(context, "block")
    for in_hardware in (False, True):
        formats = fp8rt.Formats(e4m3="e4m3fn", e5m2="e5m2", in_hardware=in_hardware)
        monkeypatch.setattr(fp8rt.Context, "native_formats", formats)
        assert ("Install cuBLASLt" in (emulation_notice(context) or "")) != in_hardware
    assert emulation_notice(fp8rt.Context("cpu")) is None
