"""The features of a training loop."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch_support import (
    assert_near,
    assert_same,
    batch,
    check_layer,
    expected_products,
    mlp,
    peak,
    pending,
    sample,
    steps_seen,
    train,
)

import fp8rt
from fp8rt.torch import Linear, Scalers, _block_passes, _passes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_quantizes_float32_directly(device, dtype):
    layer = Linear(200, 131, device=device)
    call = torch.autocast(device.type, dtype)(layer.forward)
    y, grad_x = check_layer(layer, "row", sample(141, 200, device=device), call=call)
    assert (y.dtype, grad_x.dtype, layer.weight.grad.dtype) == (dtype, torch.float32, torch.float32)


@pytest.mark.parametrize("recipe", ["row", "delayed"])
def test_a_loss_scaler_sees_an_overflow_and_recovers(device, recipe):
    model, x = mlp(device, recipe), batch(0, device)
    optimizer, scalers = torch.optim.SGD(model.parameters(), 1e-3), Scalers(model)
    loss_scaler = torch.amp.GradScaler(device.type, init_scale=2.0**30, backoff_factor=2.0**-20)
    moved = []
    for _ in range(2):
        before = model[0].weight.detach().clone()
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = model(x).float().square().mean()
        loss_scaler.scale(loss).backward()
        loss_scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        loss_scaler.step(optimizer)
        loss_scaler.update()
        scalers.update(discard=~norm.isfinite())
        moved.append(not torch.equal(model[0].weight, before))
    assert moved == [False, True]
    assert loss_scaler.get_scale() == 2.0**10
    if recipe == "delayed":
        assert steps_seen(model[2]) == [1, 1, 1]


def test_a_loss_scaler_sees_a_static_gradient_scale_overflow(device):
    recipe = fp8rt.Linear(gradient_scaler=fp8rt.Scaler.static("e5m2", 2**-13))
    layer = Linear(40, 24, device=device, recipe=recipe)
    optimizer, loss_scaler = (
        torch.optim.SGD(layer.parameters(), 1),
        torch.amp.GradScaler(device.type),
    )
    before = layer.weight.detach().clone()
    loss_scaler.scale(layer(batch(0, device)).sum()).backward()
    loss_scaler.step(optimizer)
    loss_scaler.update()
    assert loss_scaler.get_scale() == 2.0**15
    assert_same(layer.weight.detach(), before)


def test_a_discarded_step_leaves_no_trace(device):
    model = mlp(device, "delayed")
    scalers = Scalers(model)
    _, before = train(model, [0])
    model(1000 * batch(1, device)).sum().backward()
    scalers.update(discard=True)
    assert_same(scalers.state_dict(), before)
    with pytest.raises(fp8rt.Error, match=r"discard has shape \[2\]"):
        scalers.update(torch.ones(2))


def test_microbatches_share_a_scale_and_record_their_maximum(device):
    layer = Linear(40, 24, device=device, recipe="delayed")
    scalers, grad_y = Scalers(layer), sample(24, 24, device=device)
    layer(batch(0, device)).backward(grad_y)
    amaxes = pending(layer)
    scalers.update()
    layer.zero_grad()

    inputs = [batch(step, device) for step in (1, 2, 3)]
    for y in [layer(x) for x in inputs]:
        y.backward(grad_y)
    parts = [expected_products("delayed", x, layer.weight, grad_y, amaxes)[2] for x in inputs]
    assert_near(layer.weight.grad, sum(parts))
    scalers.update()
    assert list(layer.scalers["input"].history[:3]) == [max(map(peak, inputs)), amaxes[0], 0]


def test_eval_takes_each_tensors_own_amax_and_records_nothing(device):
    model = mlp(device, "delayed")
    train(model, [0])
    x = 100 * batch(1, device)
    check_layer(model.eval()[0], "tensor", x)
    assert pending(model[0]) == [0, 0, 0]
    model.train()(x)
    assert pending(model[0])[0] == peak(x)


def _selective(saved_operators):
    contexts = functools.partial(create_selective_checkpoint_contexts, saved_operators)
    return {"use_reentrant": False, "context_fn": contexts}


_PRODUCTS = [torch.ops.fp8rt.linear.default, torch.ops.fp8rt.block.default]


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("recipe", ["block", "delayed"])
@pytest.mark.parametrize(
    ("options", "recomputes"),
    [
        pytest.param({"use_reentrant": True}, True, id="reentrant"),
        pytest.param({"use_reentrant": False}, True, id="non-reentrant"),
        pytest.param(_selective([]), True, id="selective-recomputed"),
        pytest.param(_selective(_PRODUCTS), False, id="selective-saved"),
    ],
)
def test_checkpointing_changes_no_bit(device, recipe, fuse, options, recomputes, monkeypatch):
    expected = train(mlp(device, recipe, fuse=fuse), range(3))
    passes, home, name = [], *((_block_passes, "forward") if fuse else (_passes, "run"))
    run = getattr(home, name)
    monkeypatch.setattr(home, name, lambda *given: passes.append(given[0]) or run(*given))
    model = mlp(device, recipe, fuse=fuse)
    assert_same(train(model, range(3), lambda x: checkpoint(model, x, **options)), expected)
    forwards = len(passes) if fuse else passes.count(_passes._FORWARD)
    assert forwards == 3 * (1 if fuse else 2) * (2 if recomputes else 1)


def test_offloading_saved_tensors_changes_no_bit(device):
    expected = train(mlp(device, "delayed"), range(3))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda saved: saved.to("cpu", copy=True), lambda saved: saved.to(device)
    ):
        assert_same(train(mlp(device, "delayed"), range(3)), expected)


def _tangent(layer, x):
    with forward_ad.dual_level():
        layer(x)  # With no tangent there is nothing to lose.
        return layer(forward_ad.make_dual(x, x))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize(
    ("name", "transform"),
    [
        ("torch.jit.trace", torch.jit.trace),
        ("torch.func", lambda layer, x: torch.vmap(layer)(x)),
        ("forward-mode", _tangent),
    ],
)
def test_a_transform_that_cannot_work_is_named(name, transform, learns):
    with torch.set_grad_enabled(learns), pytest.raises(fp8rt.Error, match=f"not work under {name}"):
        transform(Linear(40, 24), batch(0, "cpu"))


@pytest.mark.parametrize(
    "loss",
    [lambda y: y.sgn().sum(), lambda y: (torch.complex(y.detach(), y).conj() * 2j).real.sum()],
)
def test_gradients_that_are_zero_or_negated_in_name_only(device, loss):
    layer, x = Linear(40, 24, device=device), batch(0, device).requires_grad_()
    y = layer(x)
    (grad_y,) = torch.autograd.grad(loss(y), y)
    assert grad_y.is_neg() or grad_y._is_zerotensor()
    expected = torch.autograd.grad(y, x, torch.empty_like(y).copy_(grad_y), True)
    assert_same(torch.autograd.grad(loss(y), x), expected)


def test_a_search_for_the_batch_size_sees_a_layer_run_out_of_memory(device):
    from accelerate.utils import find_executable_batch_size

    # The output is larger than a GPU's memory, or than a CPU's whole address space.
    too_many = 2**30 if device.type == "cpu" else 2**22
    layer, sizes = Linear(1, 2**16, device=device), iter([too_many, 4])

    @find_executable_batch_size
    def attempt(_size):
        with torch.no_grad():
            return layer(torch.ones(1, 1, device=device).expand(next(sizes), 1))

    assert attempt().shape == (4, 2**16)


def test_a_sparse_or_a_batched_gradient_is_named():
    layer, x = Linear(40, 24), batch(0, "cpu").requires_grad_()
    with pytest.raises(fp8rt.Error, match=r"sparse.*make it dense"):
        layer(x).backward(torch.ones(24, 24).to_sparse())
    with pytest.raises(fp8rt.Error, match=r"is_grads_batched.*loop over the batch"):
        torch.autograd.grad(layer(x), x, torch.ones(3, 24, 24), is_grads_batched=True)
