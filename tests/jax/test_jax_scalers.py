"""Delayed and static scaling, step by step."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from layer_oracle import (
    amaxes_of,
    assert_all_close,
    assert_same,
    expected,
    passes,
    pending_of,
    scaled_linear,
)

import fp8rt
import fp8rt.jax
from fp8rt.jax import Scaler, Scalers
from oracle import sample

# Spikes that enter a history of 3 and leave it again.
SIZES = [1, 5, 0.3, 0.2, 0.1, 0.25, 7, 1]


def batch(step):
    x, w, grad_y = sample(16, 32, seed=step), sample(32, 16, seed=step), sample(16, 16, seed=step)
    return grad_y * np.float32(1e-8 / SIZES[step]), x * np.float32(SIZES[step]), w


@jax.jit
def train_step(scalers, grad_y, x, w):
    *results, seen = passes(scaled_linear)(grad_y, x, w, scalers)
    return fp8rt.jax.update(scalers, seen), results


def test_each_step_is_scaled_by_the_steps_before(device):
    scalers, history = Scalers.delayed(3), []
    for step in range(len(SIZES)):
        grad_y, x, w = batch(step)
        scalers, found = train_step(scalers, grad_y, x, w)
        amaxes = np.max(history[-3:], 0) if history else [None] * 3
        assert_all_close(found, expected(x, w, grad_y, amaxes=amaxes))
        history.append(amaxes_of(x, w, grad_y))
    assert [each.history.tolist() for each in scalers] == np.transpose(history[:-4:-1]).tolist()
    assert pending_of(scalers) == [0, 0, 0]


def test_scales_equal_flaxs_after_the_first_step(device):
    theirs = linen.Fp8DirectDotGeneralOp(amax_history_length=3)
    product = (((1,), (0,)), ((), ()))

    def flax_layer(x, w, state):
        return theirs.apply(state, x, w, product)

    scalers = Scalers(*[Scaler.delayed(each, 3) for each in ("e4m3fn", "e4m3fn", "e5m2")])
    state = None
    for step in range(len(SIZES)):
        grad_y, x, w = batch(step)
        # XLA rewrites divisions under jit, and approximates them on a GPU.
        with jax.default_device(jax.devices("cpu")[0]):
            state = state or theirs.init(jax.random.key(0), x, w, product)
            state = passes(flax_layer)(grad_y, x, w, state)[-1]
        used = state["_overwrite_with_gradient"]
        if step > 0:
            scales = [used[f"{name}_scale"].item() for name in ("input", "kernel", "output_grad")]
            assert [each.scale.item() for each in scalers] == scales
        scalers, _ = train_step(scalers, grad_y, x, w)


def test_a_scaler_alone_follows_the_librarys(device):
    options = {"history": 3, "algorithm": "most_recent", "margin": 1, "power_of_two": True}
    ours, theirs = Scaler.delayed("e5m2", **options), fp8rt.Scaler.delayed("e5m2", **options)
    quantize = jax.jit(Scaler.quantize)
    for step in range(len(SIZES)):
        q, ours = quantize(ours, x := batch(step)[1])
        assert_same(np.asarray(q.codes).view(np.uint8), theirs.quantize(x).codes())
        assert ours.pending == theirs.pending
        if step % 2:
            ours = fp8rt.jax.update(ours)
            fp8rt.update([theirs])
            assert (ours.scale, ours.history.tolist()) == (theirs.scale, list(theirs.history))


def test_an_unused_scaler_keeps_its_history(device):
    grad_y, x, w = batch(0)
    seeded, _ = train_step(Scalers.delayed(3), grad_y, x, w)
    state = {"used": seeded, "unused": seeded, "rate": 0.5}

    @jax.jit
    def step(state):
        seen = passes(lambda state: scaled_linear(2 * x, w, state["used"]))(grad_y, state)[1]
        return fp8rt.jax.update(state, seen)

    after = step(state)
    for kept, before in zip(after["unused"], seeded, strict=True):
        assert_same((kept.scale, kept.history), (before.scale, before.history))
    assert after["rate"] == 0.5
    assert after["used"].input.history.tolist() == [*amaxes_of(2 * x, x), 0]


def test_amaxes_are_seen_without_any_other_gradient(device):
    grad_y, x, w = batch(0)
    seen = passes(lambda scalers: scaled_linear(x, w, scalers))(grad_y, Scalers.delayed(3))[1]
    assert pending_of(seen) == amaxes_of(x, w, grad_y)


def test_a_checkpoint_resumes_bit_for_bit(device):
    scalers = Scalers.delayed(3)
    for step in range(3):
        scalers, _ = train_step(scalers, *batch(step))
    leaves = [np.asarray(each) for each in jax.tree.leaves(scalers)]
    assert [(each.dtype, each.shape) for each in leaves] == [(np.float32, (7,))] * 3
    from_leaves = jax.tree.structure(Scalers.delayed(3)).unflatten(leaves)
    for resumed in (from_leaves, pickle.loads(pickle.dumps(scalers))):
        assert_same(train_step(resumed, *batch(3)), train_step(scalers, *batch(3)))


def test_static_scales_are_data_and_never_move(device):
    grad_y, x, w = batch(0)
    for scales in ([2**-5, 2**-4, 2**-36], [2**-3, 2**-6, 2**-34]):
        formats, tops = ["e4m3fn", "e4m3fn", "e5m2"], [448, 448, 57344]
        scalers = Scalers(*map(Scaler.static, formats, scales))
        after, found = train_step(scalers, grad_y, x, w)
        exact = expected(x, w, grad_y, amaxes=np.multiply(scales, tops), formats=formats[1:])
        assert_all_close(found, exact)
        assert_same(after, scalers)


@pytest.mark.parametrize(("overflow", "large"), [("saturate", -224), ("nan", np.nan)])
def test_a_traced_static_scale(device, overflow, large):
    @jax.jit
    def there_and_back(x, scale):
        return Scaler.static("e4m3fn", scale, overflow=overflow).quantize(x)[0].dequantize()

    assert_same(there_and_back(jnp.float32([3, -1000]), 0.5), np.float32([3, large]))
    for unsound in (0.0, -0.5, 2.0**127):
        assert np.isnan(there_and_back(jnp.float32([3, -1000]), unsound)).all()


def test_scalers_leave_track_as_they_came(device):
    grad_y, x, w = batch(0)

    def loss(scalers):
        # An inner `track` must leave the outer one's scalers tracked.
        scalers = fp8rt.jax.track(lambda same: same)(scalers)
        return jnp.sum(scaled_linear(x, w, scalers) * grad_y), scalers

    seen, returned = jax.jit(jax.grad(fp8rt.jax.track(loss), has_aux=True))(Scalers.delayed(3))
    assert_same(returned, Scalers.delayed(3))
    assert pending_of(seen) == amaxes_of(x, w, grad_y)
