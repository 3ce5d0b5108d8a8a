"""A delayed scale is used only while somebody keeps it up."""

import copy
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint
from torch_support import assert_same, batch, check_layer, mlp, peak, pending, steps_seen, train

from fp8rt.torch import Linear, Scalers, _state, convert


def seeded(device):
    layer = mlp(device, "delayed")[0]
    train(layer, range(2))
    return layer, [scaler.history.max() for scaler in layer.scalers.values()]


@pytest.mark.parametrize("training", [False, True])
def test_an_averaged_copy_computes_what_its_weights_give(device, training):
    model = mlp(device, "delayed")
    train(model, range(2))
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5)).train(training)
    with torch.no_grad():
        model[0].weight *= 8
        model[2].weight *= 8
    average.update_parameters(model)
    x = batch(0, device)
    assert_same(average(x), convert(copy.deepcopy(average), "tensor")(x))


@pytest.mark.parametrize("compiled", [False, True])
def test_steps_without_an_update_end_the_trust_until_the_next(device, compiled):
    layer, amaxes = seeded(device)
    call = torch.compile(layer.forward, backend="aot_eager") if compiled else layer
    # A fused step does not even change the weight's version.
    optimizer, x = torch.optim.AdamW(layer.parameters(), 0, fused=True), 8 * batch(0, device)
    check_layer(layer, "delayed", x, amaxes, call)
    for _ in range(_state.PATIENCE + 1):
        optimizer.step()
    check_layer(layer, "tensor", 2 * x, call=call)
    assert pending(layer)[0] == peak(2 * x)
    Scalers(layer).update()
    amaxes = [scaler.history.max() for scaler in layer.scalers.values()]
    check_layer(layer, "delayed", 3 * x, amaxes, call)


def test_a_layer_that_nobody_steps_or_updates_ends_up_right(device):
    layer, _ = seeded(device)
    x = 8 * batch(0, device).requires_grad_()
    for _ in range(_state.PATIENCE):
        layer(x).backward(x.new_ones(24, 136), retain_graph=True)
    check_layer(layer, "tensor", x)


def test_a_long_accumulation_keeps_its_delayed_scale(device):
    layer = mlp(device, "delayed")[0]
    for _ in range(2):
        Scalers(layer).update()
        for _ in range(3 * _state.PATIENCE):
            layer(batch(0, device)).sum().backward()
    amaxes = [scaler.history.max() for scaler in layer.scalers.values()]
    check_layer(layer, "delayed", 8 * batch(0, device), amaxes)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_validation_needs_no_eval(device, mode, compiled):
    (layer, amaxes), x = seeded(device), 8 * batch(0, device)
    call = torch.compile(layer.forward, backend="aot_eager") if compiled else layer
    expected = convert(copy.deepcopy(layer), "tensor")(x)
    with mode():
        assert_same(call(x), expected)
    check_layer(layer, "delayed", x, amaxes, call)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_a_part_without_gradients_bit_for_bit(device, reentrant):
    (layer, _), seen = seeded(device), []

    def gated(x):
        with torch.no_grad():
            seen.append(layer(x))
        return x * seen[-1][:, :40]

    x = 8 * batch(0, device).requires_grad_()
    checkpoint(gated, x, use_reentrant=reentrant).sum().backward()
    assert_same(*seen)


@pytest.mark.parametrize("learns", [False, True])
def test_merging_an_adapter_needs_no_reset(device, learns):
    layer, _ = seeded(device)
    layer.requires_grad_(learns)
    with torch.no_grad():
        layer.weight *= 8
    check_layer(layer.requires_grad_(), "tensor", batch(0, device))


def test_a_replaced_weight_does_not_get_the_old_ones_scale(device):
    layer, _ = seeded(device)
    layer(batch(0, device)).sum().backward()
    Scalers(layer).update()
    layer.weight = nn.Parameter(8 * layer.weight.detach())
    check_layer(layer, "tensor", batch(0, device))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copying_a_layer_does_not_renew_a_stale_scale(device, duplicate):
    layer, _ = seeded(device)
    with torch.no_grad():
        layer.weight *= 8
    for each in (duplicate(layer), layer):
        check_layer(each, "tensor", batch(0, device))


def test_a_layer_that_was_sent_to_a_process_is_still_found_by_its_ticket():
    layer, _ = seeded("cpu")
    ForkingPickler.loads(ForkingPickler.dumps(layer))
    assert _state._by_address[layer._fp8.ticket.data_ptr()] is layer._fp8


def test_a_loop_may_update_before_it_steps(device):
    layer, _ = seeded(device)
    layer(batch(0, device)).sum().backward()
    Scalers(layer).update()
    torch.optim.SGD(layer.parameters(), 1e-5).step()
    amaxes = [scaler.history.max() for scaler in layer.scalers.values()]
    check_layer(layer, "delayed", 8 * batch(0, device), amaxes)


def test_a_weight_rewritten_just_after_an_update_does_not_clip(device):
    layer, _ = seeded(device)
    layer(batch(0, device)).sum().backward()
    Scalers(layer).update()
    with torch.no_grad():
        layer.weight *= 8
    check_layer(layer, "tensor", batch(0, device))


def test_a_captured_step_ages_its_scalers_until_an_update(monkeypatch):
    (layer, _), graph, age = seeded("cpu"), [], _state._age_on_device
    layer.scalers["weight"].frozen = True
    with monkeypatch.context() as capture:
        capture.setattr(_state, "is_capturing", lambda _: True)
        capture.setattr(_state, "_age_on_device", graph.append)
        layer(batch(0, "cpu")).sum().backward()
        for parameter in layer.parameters():
            torch.optim.SGD([parameter], 0).step()
    (states,) = graph

    def seeded_after(replays):
        for _ in range(replays):
            age(states)
        return [scaler.scale is not None for scaler in layer.scalers.values()]

    assert seeded_after(_state.PATIENCE - 1) == [True, True, True]
    assert seeded_after(1) == [False, True, False]
    amaxes = None, layer.scalers["weight"].history.max(), None
    for each in (copy.deepcopy(layer), layer):
        check_layer(each, "delayed", 8 * batch(0, "cpu"), amaxes)
    Scalers(layer).update()
    assert seeded_after(_state.PATIENCE - 1) == [True, True, True]


def test_a_graph_that_nobody_updates_loses_its_scales(monkeypatch):
    layer, _ = seeded("cpu")
    monkeypatch.setattr(_state, "is_capturing", lambda _: True)
    layer(batch(0, "cpu"))
    optimizer = torch.optim.SGD(layer.parameters())
    for _ in range(_state.PATIENCE + 1):
        optimizer.step()
    assert [scaler.scale for scaler in layer.scalers.values()] == [None] * 3


def test_an_update_after_eval_still_ends_the_step(device):
    layer, _ = seeded(device)
    layer(batch(0, device)).sum().backward()
    Scalers(layer.eval()).update()
    assert steps_seen(layer) == [3, 3, 3]


def test_scalers_serve_a_layer_that_is_added_after_them(device):
    model, late = mlp(device, "delayed"), Linear(40, 40, device=device, recipe="delayed")
    scalers = Scalers(model)
    _, state = train(model.append(late), range(2), scalers=scalers)
    assert steps_seen(late) == [2, 2, 2]
    assert "3.input" in state


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("key", ["fp8", "scalers"])
def test_a_distributed_checkpoint_restores_in_either_order(key, tmp_path):
    model, resumed = mlp("cpu", "delayed"), mlp("cpu", "delayed", seed=1)
    train(model, range(2))
    dcp.save({"model": model, key: Scalers(model)}, checkpoint_id=tmp_path)
    resumed.load_state_dict(mlp("cpu", seed=2).state_dict())
    dcp.load({"model": resumed, key: Scalers(resumed)}, checkpoint_id=tmp_path)
    assert_same(train(resumed, range(2, 4)), train(model, range(2, 4)))


@pytest.mark.parametrize("scalers_first", [False, True])
def test_restored_scalers_stay_with_their_own_weights_only(device, scalers_first):
    def make(seed):
        layer = mlp(device, "delayed", seed)[0]
        return nn.Sequential(layer, nn.Linear(136, 40, device=device), layer)

    model, resumed = make(0), make(1)
    _, state = train(model, range(2))
    loads = [(resumed, model.state_dict()), (Scalers(resumed), state)]
    for target, saved in loads[::-1] if scalers_first else loads:
        target.load_state_dict(saved)
    assert_same(Scalers(resumed).state_dict(), state)
    resumed.load_state_dict(make(2).state_dict())
    assert steps_seen(resumed[0]) == [0, 0, 0]
