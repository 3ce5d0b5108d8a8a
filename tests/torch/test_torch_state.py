"""Saving, loading, copying and moving a model."""

import copy
import io

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch_support import assert_same, batch, check_layer, mlp, peak, pending, steps_seen, train

import fp8rt
from fp8rt.torch import Linear, QuantizedLinear, Scalers, convert


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def test_checkpoints_load_strictly_in_both_directions(device):
    plain, fp8 = mlp(device, seed=1), mlp(device, "delayed")
    train(fp8, range(2))
    plain.load_state_dict(fp8.state_dict(), strict=True)
    assert_same(plain.state_dict(), fp8.state_dict())
    other = mlp(device, seed=2).state_dict()
    fp8.load_state_dict(other, strict=True)
    assert_same(fp8.state_dict(), other)


@pytest.mark.parametrize(
    "store", [reloaded, lambda state: safetensors.torch.load(safetensors.torch.save(state))]
)
def test_a_run_resumes_bit_for_bit_from_mid_step(device, store):
    model = mlp(device, "delayed")
    train(model, range(3))
    model(9 * batch(3, device))
    weights, scales = store(model.state_dict()), store(Scalers(model).state_dict())
    expected = train(model, range(4, 7))

    resumed = mlp(device, "delayed", seed=1)
    scalers = Scalers(resumed)
    resumed.load_state_dict(weights)
    scalers.load_state_dict(scales)
    assert_same(train(resumed, range(4, 7), scalers=scalers), expected)


@pytest.mark.parametrize("assign", [False, True])
def test_other_weights_leave_no_stale_scales(device, assign):
    model, fresh = mlp(device, "delayed"), mlp(device, "delayed")
    train(model, range(2))
    larger = {name: 3 * each for name, each in mlp(device, seed=1).state_dict().items()}
    fresh.load_state_dict(larger)
    model.load_state_dict(larger, assign=assign)
    assert_same(train(model, range(2)), train(fresh, range(2)))


def test_a_weight_loaded_under_its_tied_name_leaves_no_stale_scales(device):
    embedding, head = nn.Embedding(24, 40, device=device), Linear(40, 24, recipe="delayed")
    head.to(device).weight = embedding.weight
    train(head, range(1))
    nn.Sequential(embedding, head).load_state_dict({"0.weight": 2 * head.weight}, strict=False)
    assert steps_seen(head) == [0, 0, 0]


def test_resetting_forgets_the_history(device):
    model = mlp(device, "delayed")
    train(model, range(2))
    model[0].reset_parameters()
    assert (steps_seen(model[0]), steps_seen(model[2])) == ([0, 0, 0], [2, 2, 2])
    Scalers(model).reset()
    assert steps_seen(model[2]) == [0, 0, 0]


def test_scalers_saved_in_eval_go_on_recording_in_training(device):
    model, other = mlp(device, "delayed"), mlp(device, "delayed")
    train(model, range(1))
    Scalers(other).load_state_dict(Scalers(model.eval()).state_dict())
    train(other, range(1))
    assert steps_seen(other[0]) == [2, 2, 2]


def _other_history(_):
    return torch.tensor(list(fp8rt.Scaler.delayed("e5m2", history=8).save()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("2.gradient", lambda _: None, "lacks '2.gradient'"),
        ("3.input", lambda _: torch.ones(1), "has '3.input', but the model has no such"),
        ("2.gradient", lambda data: data[:-1], r"\['2.gradient'\] cannot be used"),
        ("2.gradient", lambda data: data.float(), "must be a tensor of uint8"),
        ("2.gradient", _other_history, "history is 8, but the model's is 1024"),
    ],
)
def test_a_refused_state_changes_nothing(name, change, message):
    model = mlp("cpu", "delayed")
    _, state = train(model, range(1))
    _, before = train(model, range(1))
    state[name] = change(state.get(name))
    with pytest.raises(fp8rt.Error, match=message):
        Scalers(model).load_state_dict(state)
    assert_same(Scalers(model).state_dict(), before)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: reloaded(model, weights_only=False)]
)
@pytest.mark.parametrize("recipe", ["row", "delayed"])
def test_a_copy_goes_its_own_way_with_the_same_bits(device, recipe, clone):
    model = mlp(device, recipe)
    train(model, range(2))
    twin = clone(model)
    assert_same(train(twin, range(2, 4)), train(model, range(2, 4)))


def test_a_cast_leaves_the_scalers_in_float32(device):
    model = mlp(device, "delayed")
    _, before = train(model, range(2))
    assert_same(Scalers(model.bfloat16()).state_dict(), before)
    amaxes = [scaler.history.max() for scaler in model[0].scalers.values()]
    check_layer(model[0], "delayed", batch(0, device).bfloat16(), amaxes)


def test_scalers_follow_their_model_between_devices(cuda):
    model = mlp("cpu", "delayed")
    scalers = Scalers(model)
    _, before = train(model, range(2), scalers=scalers)
    model.to(cuda)
    assert model[0].scalers["input"].device != "cpu"
    assert_same(scalers.state_dict(), before)
    _, after = train(model, range(1), scalers=scalers)
    assert steps_seen(model[0]) == [3, 3, 3]
    on_cpu = reloaded(model, weights_only=False, map_location="cpu")
    assert on_cpu[0].scalers["input"].device == "cpu"
    assert_same(Scalers(on_cpu).state_dict(), after)


def test_scalers_follow_weights_that_moved_unannounced_and_may_span_devices(cuda):
    model = mlp("cpu", "delayed")
    scalers = Scalers(model)
    for parameter in model[2].parameters():
        parameter.data = parameter.data.to(cuda)
    hidden = model[0](batch(0, "cpu"))
    model[2](hidden.to(cuda)).sum().backward()
    scalers.update(discard=torch.tensor(False))
    assert steps_seen(model[0]) == steps_seen(model[2]) == [1, 1, 1]
    assert model[2].scalers["input"].history[0] == peak(hidden)


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_may_start_on_the_meta_device(device, assign):
    with torch.device("meta"):
        model = nn.Sequential(Linear(40, 136, recipe="delayed"), nn.ReLU(), nn.Linear(136, 40))
        convert(model, "delayed", lambda _, name: name == "2")
        y = model(torch.empty(5, 40))
    y.sum().backward()
    assert (y.shape, model[0].weight.grad.shape) == ((5, 40), (136, 40))
    model.zero_grad()
    if not assign:
        model.to_empty(device=device)
    model.load_state_dict(mlp(device).state_dict(), assign=assign)
    assert_same(train(model, range(2)), train(mlp(device, "delayed"), range(2)))


def test_scalers_take_the_native_formats_with_their_history(fnuz_cpu):
    model = mlp("cpu", "delayed")
    train(model, range(3))
    model(batch(3, "cpu"))
    state = Scalers(model).state_dict()

    fnuz_cpu()
    moved = mlp("cpu", "delayed")
    Scalers(moved).load_state_dict(state)
    scalers = moved[0].scalers
    assert [each.format for each in scalers.values()] == ["e4m3fnuz", "e4m3fnuz", "e5m2fnuz"]
    assert pending(moved[0]) == pending(model[0])
    np.testing.assert_array_equal(scalers["input"].history, model[0].scalers["input"].history)
    foreign = Scalers(moved).state_dict()
    amaxes = [each.history.max() for each in scalers.values()]
    check_layer(moved[0], "delayed", batch(0, "cpu"), amaxes)

    Scalers(model).load_state_dict(foreign)
    assert_same(Scalers(model).state_dict(), state)


def test_an_input_on_the_wrong_device_leaves_the_scalers_where_they_are(cuda):
    layer = mlp(cuda, "delayed")[0]
    before = layer.scalers
    with pytest.raises(fp8rt.Error, match="cpu"):
        layer(batch(0, "cpu"))
    assert layer.scalers == before


def test_data_parallel_refuses_only_layers_with_scalers():
    fp8 = torch.ones(4, 4).to(torch.float8_e4m3fn), torch.ones(1)
    for layer in (Linear(4, 4), QuantizedLinear(*fp8), QuantizedLinear(*fp8, None, torch.ones(1))):
        assert type(layer._replicate_for_data_parallel()) is type(layer)
    with pytest.raises(fp8rt.Error, match="use DistributedDataParallel"):
        Linear(4, 4, recipe="delayed")._replicate_for_data_parallel()
