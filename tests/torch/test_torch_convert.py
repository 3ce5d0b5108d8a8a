"""Which layers `convert` changes, and what it leaves of them."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch_support import (
    assert_near,
    assert_same,
    batch,
    check_layer,
    expected_products,
    host,
    mlp,
    sample,
    steps_seen,
    train,
)
from transformers.pytorch_utils import Conv1D

import fp8rt
from fp8rt.torch import Linear, Scalers, convert


class Tagged(nn.Linear):
    def tag(self):
        return "mine"


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_layers_keep_their_identity_parameters_and_hooks(device):
    model, seen = mlp(device), []
    layer, parameters = model[0], dict(model.named_parameters())
    layer.register_forward_hook(lambda *_: seen.append("forward"))
    layer.register_full_backward_hook(lambda *_: seen.append("backward"))
    assert convert(model, "row", lambda each, name: name == "0" and each is layer) is model
    assert model[0] is layer
    assert (type(layer), type(model[2])) == (Linear, nn.Linear)
    assert all(parameters.pop(name) is each for name, each in model.named_parameters())
    assert not parameters
    check_layer(layer, "row", batch(0, device))
    assert seen == ["forward", "backward"]


def test_tied_weights_stay_tied_and_get_both_gradients(device):
    embedding, head = nn.Embedding(24, 40, device=device), nn.Linear(40, 24, False, device)
    head.weight = embedding.weight
    convert(nn.Sequential(embedding, head), "row")
    assert head.weight is embedding.weight
    x, grad_y = embedding(torch.arange(24, device=device)), sample(24, 24, device=device)
    head(x).backward(grad_y)
    _, grad_x, grad_weight = expected_products("row", x, head.weight, grad_y)
    assert_near(head.weight.grad, grad_x + grad_weight)


def test_a_layer_used_twice_has_one_set_of_scalers(device):
    layer = nn.Linear(40, 40, device=device)
    _, state = train(convert(nn.Sequential(layer, layer), "delayed"), range(2))
    assert list(state) == ["0.input", "0.weight", "0.gradient"]
    assert steps_seen(layer) == [2, 2, 2]


def test_converting_again_changes_the_recipe(device):
    layer = convert(nn.Linear(40, 24, device=device), "block")
    scalers = Scalers(layer)
    check_layer(convert(layer, "delayed"), "delayed", batch(0, device))
    scalers.update()
    assert steps_seen(layer) == [1, 1, 1]


def test_a_subclass_stays_one(device):
    layer = pickle.loads(pickle.dumps(convert(Tagged(40, 24, device=device), "row")))
    assert isinstance(layer, Tagged)
    assert isinstance(layer, Linear)
    assert layer.tag() == "mine"
    check_layer(layer, "row", batch(0, device))


def test_a_parametrization_works_and_can_be_removed(device):
    layer = convert(parametrizations.weight_norm(nn.Linear(40, 24, device=device)), "row")
    x = batch(0, device)
    y = layer(x)
    y.sum().backward()
    assert_near(y, expected_products("row", x, layer.weight, y)[0] + host(layer.bias))
    assert all(each.grad.any() for each in layer.parameters())
    assert type(parametrize.remove_parametrizations(layer, "weight")) is Linear
    check_layer(layer, "row", x)


def test_what_cannot_be_converted_is_named_and_left():
    patched = nn.Linear(4, 4)
    patched.forward = lambda x: x
    model = nn.Sequential(Doubled(4, 4), patched, nn.Linear(4, 4).double(), nn.LazyLinear(4))
    before = [type(layer) for layer in model]
    reasons = r"0 \(this Doubled has a forward.*1 \(.*2 \(it holds torch.float64.*3 \(it is lazy"
    with pytest.warns(UserWarning, match=reasons):
        convert(model)
    assert [type(layer) for layer in model] == before


@pytest.mark.parametrize("recipe", ["row", "block"])
def test_the_conv1d_of_gpt2_is_a_linear_layer(device, recipe):
    layer = copy.deepcopy(convert(Conv1D(131, 200).to(device), recipe))
    assert isinstance(layer, Conv1D)
    x = sample(3, 47, 200, device=device).requires_grad_()
    grad_y, y = sample(3, 47, 131, device=device), layer(x)
    grad_x, grad_weight = torch.autograd.grad(y, (x, layer.weight), grad_y)
    expected = expected_products(recipe, x, layer.weight.t(), grad_y)
    for found, wanted in zip((y, grad_x, grad_weight.t()), expected, strict=True):
        assert_near(found, wanted)
    assert grad_weight.stride() == layer.weight.stride()


def test_pytorchs_encoder_runs_fp8_in_inference_too(device):
    block = nn.TransformerEncoderLayer(40, 2, 136, dropout=0, batch_first=True)
    model = convert(nn.TransformerEncoder(block, 1).to(device).eval(), "row")
    # A hook would itself turn the fused kernel off.
    layer, calls = model.layers[0].linear1, []
    layer.forward = lambda x: calls.append(x.shape) or Linear.forward(layer, x)
    padding = torch.arange(12, device=device) >= torch.tensor([[12], [7]], device=device)
    with torch.no_grad():
        model(sample(2, 12, 40, device=device), src_key_padding_mask=padding)
    assert calls == [(2, 12, 40)]


def test_a_failure_leaves_the_model_as_it_was():
    model = mlp("cpu")
    with pytest.raises(ZeroDivisionError):
        convert(model, filter=lambda _, name: 1 / (2 - int(name)))
    with pytest.raises(fp8rt.Error, match="filter is 'lm_head', but must be a function"):
        convert(model, filter="lm_head")
    with pytest.raises(fp8rt.Error, match="model is of type OrderedDict"):
        convert(model.state_dict())
    assert_same(model(batch(0, "cpu")), mlp("cpu")(batch(0, "cpu")))


def test_scalers_serve_layers_that_are_converted_after_them(device):
    model = mlp(device)
    scalers = Scalers(model)
    convert(model, "delayed")
    assert_same(train(model, range(2), scalers=scalers), train(mlp(device, "delayed"), range(2)))


def test_a_process_group_is_checked_at_once():
    with pytest.raises(fp8rt.Error, match="process_group is 'data', but must be a ProcessGroup"):
        Scalers(mlp("cpu"), "data")


def test_converting_nothing_is_not_silent():
    with pytest.warns(UserWarning, match="no linear layer to convert: the filter accepted none"):
        convert(mlp("cpu"), filter=lambda layer, _: layer.weight.numel() >= 2**22)
    with pytest.warns(UserWarning, match="no linear layer to convert: the model has none"):
        convert(nn.Conv1d(4, 4, 1))
