"""A block that has run before skips its checks, and must still notice whatever has changed."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch import nn
from torch_support import assert_same, sample

import fp8rt
from fp8rt.torch import _block_dispatch, convert, quantize

WAYS = {"row": convert, "frozen": quantize}


def block(device, way):
    torch.manual_seed(0)
    parts = nn.RMSNorm(32), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32, bias=False)
    return WAYS[way](nn.Sequential(*parts).to(device))


def results(model, x, mode=contextlib.nullcontext):
    model.zero_grad()
    x = x.detach().requires_grad_()
    with mode():
        y = model(x)
    if y.requires_grad:
        y.backward(sample(*y.shape, device=y.device, seed=1, dtype=y.dtype))
    return [y.detach(), x.grad, *(it.grad for it in model.parameters())]


def shifted(x):
    return x.new_empty(1 + x.numel())[1:].view(x.shape).copy_(x)


def autocast(dtype):
    return lambda x: {"mode": lambda: torch.autocast(x.device.type, dtype)}


# Each keeps the input's size, which is all of its metadata that picks among the guards.
CHANGES = {
    "values": lambda model, x: {"x": x.flip(0)},
    "strides": lambda model, x: {"x": x.t()},
    "shape": lambda model, x: {"x": x.view(4, 8, 32)},
    "alignment": lambda model, x: {"x": shifted(x)},
    "lazy negation": lambda model, x: {"x": torch._neg_view(x)},
    "dtype": lambda model, x: model.bfloat16() and {"x": x.bfloat16()},
    "bias's dtype": lambda model, x: setattr(model[1].bias, "data", model[1].bias.data.half()),
    "no bias": lambda model, x: setattr(model[1], "bias", None),
    "norm's weight": lambda model, x: setattr(model[0], "weight", nn.Parameter(x[0])),
    "epsilon": lambda model, x: setattr(model[0], "eps", 0.5),
    "activation": lambda model, x: model.__setitem__(2, nn.SiLU()),
    "frozen bias": lambda model, x: model[1].bias.requires_grad_(False) is None,
    "bfloat16 autocast": lambda model, x: autocast(torch.bfloat16)(x),
    "no_grad": lambda model, x: {"mode": torch.no_grad},
    "inference": lambda model, x: {"mode": torch.inference_mode},
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("way", WAYS)
def test_a_change_gives_what_a_first_call_gives(device, way, change):
    model, x = block(device, way), sample(32, 32, device=device)
    for mode in 2 * [contextlib.nullcontext, torch.no_grad, autocast(torch.float16)(x)["mode"]]:
        results(model, x, mode)
    given = {"x": x} | (change(model, x) or {})
    found = [results(model, **given) for _ in range(3)]
    with fp8rt.Context(device):
        assert_same(found, 3 * [results(model, **given)])


def test_a_weight_that_is_turned_in_place_is_read_as_it_now_is(device):
    model, x = block(device, "row"), sample(32, 32, device=device)
    for _ in range(2):
        results(model, x)
    model[1].weight.data = model[1].weight.data.t()
    found = results(model, x)
    with fp8rt.Context(device):
        assert_same(found, results(model, x))


@pytest.mark.parametrize("way", WAYS)
def test_like_blocks_share_a_plan_but_not_their_weights(device, way, monkeypatch):
    first, second, x = block(device, way), block(device, way), sample(5, 32, device=device)
    nn.init.normal_(second[1].bias)
    with fp8rt.Context(device):
        expected = results(second, x)
    for _ in range(2):
        results(first, x)
    monkeypatch.delattr(_block_dispatch, "_plan")
    assert_same(results(second, x), expected)


def test_guards_keep_no_tensor(device):
    model, x = block(device, "row"), sample(5, 32, device=device)
    for _ in range(2):
        results(model, x, torch.no_grad)
    weight = weakref.ref(model[1].weight)
    del model
    gc.collect()
    assert weight() is None
