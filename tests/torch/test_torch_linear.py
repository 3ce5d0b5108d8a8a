"""One layer against the oracle."""

import copy

import pytest
import torch
from torch_support import (
    RECIPES,
    assert_near,
    assert_same,
    check_layer,
    expected_products,
    misaligned,
    mlp,
    peak,
    pending,
    sample,
    saved_by,
)

import fp8rt
from fp8rt.torch import Linear, Scalers


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_odd_shapes_match_the_oracle(device, recipe, dtype):
    layer = Linear(200, 131, device=device, dtype=dtype, recipe=recipe)
    # The second call comes from the cache.
    for seed in range(2):
        x = sample(3, 47, 200, device=device, dtype=dtype, seed=seed)
        y, grad_x = check_layer(layer, recipe, x)
        assert (y.shape, y.dtype, grad_x.dtype) == ((3, 47, 131), dtype, dtype)


def test_a_vector_and_an_input_that_does_not_fold(device):
    layer = Linear(40, 24, bias=False, device=device, recipe="tensor")
    assert check_layer(layer, "tensor", sample(40, device=device))[0].shape == (24,)
    check_layer(layer, "tensor", sample(5, 3, 40, device=device).transpose(0, 1))


def test_weights_may_start_at_any_byte():
    layer = Linear(40, 24, recipe="tensor")
    for parameter in layer.parameters():
        parameter.data = misaligned(parameter)
    check_layer(layer, "tensor", sample(9, 40, device="cpu"))


def test_the_gradient_of_a_sum_has_no_strides(device):
    layer, x = Linear(40, 24, device=device), sample(9, 40, device=device).requires_grad_()
    layer(x).sum().backward()
    _, grad_x, grad_weight = expected_products("row", x, layer.weight, torch.ones(9, 24))
    assert_near(x.grad, grad_x)
    assert_near(layer.weight.grad, grad_weight)


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_empty_batch_gives_gradients_of_zero(device, recipe):
    layer = Linear(40, 24, device=device, recipe=recipe)
    x = torch.empty(2, 0, 40, device=device, requires_grad=True)
    y = layer(x)
    y.sum().backward()
    assert (y.shape, x.grad.shape) == ((2, 0, 24), x.shape)
    assert_same(layer.weight.grad, torch.zeros_like(layer.weight))
    assert_same(layer.bias.grad, torch.zeros_like(layer.bias))


def test_delayed_scales_come_from_the_step_before(device):
    layer, x = Linear(40, 24, device=device, recipe="delayed"), sample(9, 40, device=device)
    check_layer(layer, "delayed", x)
    amaxes = [peak(x), peak(layer.weight), peak(sample(9, 24, device=device, seed=1))]
    assert pending(layer) == amaxes
    Scalers(layer).update()
    check_layer(layer, "delayed", 3 * x, amaxes)


def test_a_template_is_copied_and_not_shared(device):
    template = fp8rt.Linear(
        input_scaler=fp8rt.Scaler.static("e4m3fn", 2**-6),
        gradient_scaler=fp8rt.Scaler.delayed("e5m2", history=3),
    )
    layer, idle = (Linear(40, 24, device=device, recipe=template) for _ in range(2))
    check_layer(layer, "tensor", sample(9, 40, device=device), (448 * 2**-6, None, None))
    assert len(layer.scalers["gradient"].history) == 3
    assert layer.scalers["gradient"].pending > 0
    assert idle.scalers["gradient"].pending == template.gradient_scaler.pending == 0


@pytest.mark.parametrize("recipe", RECIPES)
def test_only_fp8_is_saved_and_quantizing_again_changes_no_bit(device, recipe):
    results = []
    for keep in (True, False):
        torch.manual_seed(0)
        layer = Linear(256, 128, device=device, recipe=recipe, keep_weight=keep)
        x = sample(384, 256, device=device).requires_grad_()
        y, (fp8, *others) = saved_by(layer, x)
        elements = x.numel() + keep * layer.weight.numel()
        assert elements < fp8.nbytes < 1.05 * elements
        assert [id(each) for each in others] == ([] if keep else [id(layer.weight)])
        results.append(torch.autograd.grad(y, (x, layer.weight), y.detach()))
    assert_same(*results)


@pytest.mark.parametrize("learner", ["x", "weight", "bias"])
def test_what_is_frozen_costs_nothing(device, learner):
    layer, x = Linear(40, 24, device=device, recipe="row"), sample(9, 40, device=device)
    y, grad_x = check_layer(layer, "row", x)
    expected = {"x": grad_x, "weight": layer.weight.grad, "bias": layer.bias.grad}[learner]
    tensor = {"x": x, "weight": layer.weight, "bias": layer.bias}[learner]
    layer.requires_grad_(False)
    tensor.requires_grad_()
    again, saved = saved_by(layer, x)
    assert len(saved) == (learner != "bias")
    assert_same(again, y)
    (found,) = torch.autograd.grad(again, tensor, sample(9, 24, device=device, seed=1))
    assert_same(found, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_gives_the_bits_of_training(device, mode):
    layer, x = Linear(40, 24, device=device, recipe="delayed"), sample(9, 40, device=device)
    with mode():
        y = layer(x)
    assert not y.requires_grad
    assert_same(layer(x), y)


def test_the_output_may_change_in_place_and_outlive_its_layer(device):
    x = sample(9, 40, device=device).requires_grad_()
    y = Linear(40, 24, device=device, recipe="delayed")(x).relu_().sum()
    (first,) = torch.autograd.grad(y, x, retain_graph=True)
    assert first.any()
    assert_same(torch.autograd.grad(y, x)[0], first)


def test_a_second_derivative_is_refused(device):
    x = sample(9, 40, device=device).requires_grad_()
    with pytest.raises(fp8rt.Error, match="no second derivative"):
        torch.autograd.grad(Linear(40, 24, device=device)(x).sum(), x, create_graph=True)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(2, 41), r"x has shape \[2, 41\] and weight has \[24, 40\]"),
        (torch.ones(2, 40, dtype=torch.float64), "x has dtype torch.float64"),
        (torch.ones(()), "is a scalar"),
        ([1.0] * 40, "is of type list"),
    ],
)
def test_a_bad_input_is_named(x, message):
    with pytest.raises(fp8rt.Error, match=message):
        Linear(40, 24)(x)


def test_a_bad_option_is_named():
    with pytest.raises(fp8rt.Error, match="recipe is 'rowwise', but must be 'tensor', 'row'"):
        Linear(40, 24, recipe="rowwise")
    with pytest.raises(fp8rt.Error, match="keep_weight is 'no'"):
        Linear(40, 24, keep_weight="no")


@pytest.mark.parametrize("recipe", ["row", "delayed"])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_weights_gradient_can_stay_in_16_bits(device, recipe, is_compiled):
    torch.compiler.reset()
    models = [mlp(device, recipe, fp8_grad_weight=on).bfloat16() for on in (False, True)]
    x, found = sample(3, 8, 40, device=device, dtype=torch.bfloat16).requires_grad_(), []
    grad_y = sample(3, 8, 40, device=device, dtype=torch.bfloat16, seed=1)
    for model in models:
        call = torch.compile(model, fullgraph=True, backend="aot_eager") if is_compiled else model
        y = call(x)
        found.append([y, *torch.autograd.grad(y, [x, model[2].weight], grad_y)])
    assert_same(found[0][:2], found[1][:2])
    hidden = models[0][:2](x).detach()
    assert_same(found[0][2], grad_y.flatten(0, 1).T @ hidden.flatten(0, 1))
    assert not torch.equal(found[0][2], found[1][2])
    assert "fp8_grad_weight=False" in repr(copy.deepcopy(models[0]))
