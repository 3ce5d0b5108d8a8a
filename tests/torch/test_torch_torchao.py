"""Dynamic scaling gives the codes that torchao trains with."""

import numpy as np
import pytest
import torch
from torch_support import assert_near, sample, saved_by

import fp8rt
from fp8rt.torch import Linear


def torchao_cast(x, recipe):
    from torchao.float8.config import ScalingGranularity
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
    from torchao.float8.float8_training_tensor import LinearMMConfig

    by_row = {"scaling_granularity": ScalingGranularity.AXISWISE, "axiswise_dim": -1}
    options = by_row if recipe == "row" else {}
    return hp_tensor_to_float8_dynamic(x, torch.float8_e4m3fn, LinearMMConfig(), **options)


@pytest.mark.parametrize("recipe", ["tensor", "row"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_saves_torchaos_codes_and_scales(recipe, dtype):
    # What is saved of each matrix is its codes and then its scales, from a multiple of 256 bytes.
    layer = Linear(48, 80, dtype=dtype, recipe=recipe)
    x = sample(64, 48, device="cpu", dtype=dtype).requires_grad_()
    _, (saved,) = saved_by(layer, x)
    for found, original in ((saved, x), (saved[x.numel() + 256 :], layer.weight)):
        theirs = torchao_cast(original.detach().t().contiguous(), recipe)
        codes, scales = found[: original.numel()], found[original.numel() :].view(torch.float32)
        np.testing.assert_array_equal(codes, theirs._data.view(torch.uint8).flatten())
        np.testing.assert_array_equal(scales[: theirs._scale.numel()], 1 / theirs._scale.flatten())


def every_finite_bfloat16_as_an_amax():
    amaxes = torch.arange(0x7F80, dtype=torch.int16).view(torch.bfloat16)[:, None]
    others = torch.rand(len(amaxes), 31, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return torch.cat([amaxes, (amaxes * others).bfloat16()], 1).reshape(-1, 128)


@pytest.mark.parametrize("format", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mxfp8_is_torchaos_rceil_mode(device, format, dtype):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    normal = sample(192, 128, device="cpu", dtype=dtype)
    x = torch.cat([every_finite_bfloat16_as_an_amax().to(dtype), normal])
    pair = fp8rt.quantize(x.to(device), format, (1, 32), transposed=True)
    alone = fp8rt.quantize(x.to(device), format, (1, 32))
    for ours, values in zip((*pair, alone), (x, x.T.contiguous(), x), strict=True):
        scales, codes = to_mx(values, format, 32, ScaleCalculationMode.RCEIL)
        for found, expected in zip(ours.arrays(), (codes, scales), strict=True):
            np.testing.assert_array_equal(found.view(torch.uint8).cpu(), expected.view(torch.uint8))


def test_both_passes_give_what_torchaos_layer_gives():
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    ours, x = Linear(48, 80, recipe="tensor"), sample(64, 48, device="cpu").requires_grad_()
    theirs = Float8Linear(48, 80, config=Float8LinearConfig(emulate=True))
    theirs.load_state_dict(ours.state_dict())
    grad_y = sample(64, 80, device="cpu")
    found, expected = (
        (y := layer(x), *torch.autograd.grad(y, (x, layer.weight), grad_y))
        for layer in (ours, theirs)
    )
    for pair in zip(found, expected, strict=True):
        assert_near(*pair)
