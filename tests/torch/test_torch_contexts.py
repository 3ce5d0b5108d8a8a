"""A context's options reach every pass of a layer, whichever thread autograd would run it on."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch_support import assert_same, batch, check_layer, sample

import fp8rt
from fp8rt.torch import Linear, QuantizedLinear

CALLERS = {
    "eager": lambda layer: layer,
    "compiled": lambda layer: torch.compile(layer.forward, backend="aot_eager", fullgraph=True),
    "recomputed": lambda layer: lambda x: checkpoint(layer, x, use_reentrant=False),
}


def with_dynamic_scaler():
    return fp8rt.Linear(gradient_scaler=fp8rt.Scaler.dynamic("e5m2"))


def frozen(device):
    return QuantizedLinear(sample(24, 40, device=device).to(torch.float8_e4m3fn), torch.ones(1))


LAYERS = {
    "row": lambda device: Linear(40, 24, device=device),
    "dynamic scaler": lambda device: Linear(40, 24, device=device, recipe=with_dynamic_scaler()),
    "delayed in eval": lambda device: Linear(40, 24, device=device, recipe="delayed").eval(),
    "frozen": frozen,
}


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


@pytest.mark.parametrize("caller", CALLERS.values(), ids=CALLERS)
@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_a_block_serves_both_passes_of_a_layer_that_has_run_outside_it(device, make, caller):
    call, x = caller(make(device)), batch(0, device).requires_grad_()
    call(x).sum().backward()
    with fp8rt.Context(device) as context:
        call(x).sum().backward()
    passes = {traced._steps[-1][0].__name__ for traced in context._thread.calls.values()}
    assert passes == {"fp8rt_linear_forward", "fp8rt_linear_backward"}
    assert torch.autograd.is_multithreading_enabled()


@pytest.mark.parametrize("caller", ["eager", "compiled"])
@pytest.mark.parametrize("recipe", ["row", "block"])
def test_a_token_gets_the_same_bits_in_any_batch(device, recipe, caller):
    call = CALLERS[caller](Linear(2048, 2048, device=device, recipe=recipe).requires_grad_(False))
    x, grad_y = (sample(300, 2048, device=device, seed=seed) for seed in (0, 1))

    def first_rows(tokens):
        y = call(inputs := x[:tokens].clone().requires_grad_())
        with torch.no_grad():
            served = call(x[:tokens])
        return y[:2], served[:2], torch.autograd.grad(y, inputs, grad_y[:tokens])[0][:2]

    with fp8rt.Context(device, batch_invariant=True):
        assert_same(first_rows(2), first_rows(300))


@pytest.mark.parametrize("caller", ["eager", "compiled"])
@pytest.mark.parametrize("recipe", ["tensor", "delayed"])
def test_a_layer_is_right_on_an_exclusive_device(device, recipe, caller):
    with fp8rt.Context(device, exclusive_device=True) as context:
        layer = Linear(40, 24, device=device, recipe=recipe)
        check_layer(layer, recipe, batch(0, device), call=CALLERS[caller](layer))
    assert len(context._thread.calls) == 2
