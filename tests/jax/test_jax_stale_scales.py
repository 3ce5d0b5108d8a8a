"""A delayed scale that nobody keeps up is not used, and a state is never taken for its gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layer_oracle import (
    assert_all_close,
    assert_close,
    assert_same,
    expected,
    passes,
    scaled_linear,
)

import fp8rt
from fp8rt.jax import Scaler, Scalers, quantize, track, update
from oracle import sample

X, W, GRAD_Y = sample(16, 32), sample(32, 16), sample(16, 16)
STATIC = (("e4m3fn", 2**-5), ("e4m3fn", 2**-5), ("e5m2", 2**-12))
run = jax.jit(passes(scaled_linear))


def seeded():
    return update(Scalers.delayed(2), run(GRAD_Y, X, W, Scalers.delayed(2))[-1])


def static():
    return Scalers(*[Scaler.static(*each) for each in STATIC])


def assert_takes_each_tensors_own_amax(scalers):
    grad_y, x, w = 7 * GRAD_Y, 9 * X, 5 * W
    assert_all_close(run(grad_y, x, w, scalers)[:3], expected(x, w, grad_y))


def loss(w, scalers):
    return jnp.sum(scaled_linear(8 * X, w, scalers) * 8 * GRAD_Y)


@pytest.mark.parametrize(
    "gradient",
    [
        jax.grad(loss),
        jax.grad(track(loss)),
        track(jax.grad(loss)),
        lambda w, scalers: jax.grad(track(lambda w: loss(w, scalers)))(w),
    ],
    ids=["untracked", "left out of argnums", "tracked outside", "closed over"],
)
def test_scalers_that_are_not_differentiated(device, gradient):
    assert_close(jax.jit(gradient)(W, seeded()), expected(8 * X, W, 8 * GRAD_Y)[2])


def test_evaluating_other_weights(device):
    assert_close(scaled_linear(8 * X, 5 * W, seeded()), expected(8 * X, 5 * W, GRAD_Y)[0])


def test_a_layer_that_no_gradient_reaches(device):
    def frozen(scalers):
        y = jax.lax.stop_gradient(scaled_linear(8 * X, W, scalers))
        return y.sum(), y

    scalers, step = seeded(), jax.jit(jax.grad(track(frozen), has_aux=True))
    scalers = update(scalers, step(scalers)[0])
    assert_close(step(scalers)[1], expected(8 * X, W, GRAD_Y)[0])


MANGLINGS = {
    "added": lambda a, b: a + b,
    "averaged": lambda a, b: (a + b) / 2,
    "unscaled": lambda a, b: b / 2**15,
    "clipped": lambda a, b: jnp.clip(b, -1, 1),
    "times NaN": lambda a, b: b * jnp.nan,
}


@pytest.mark.parametrize("name", MANGLINGS)
def test_amaxes_that_were_treated_as_gradients(device, name):
    before = seeded()
    both = [run(size * GRAD_Y, size * X, size * W, before)[-1] for size in (1, 2)]
    after = update(before, jax.tree.map(MANGLINGS[name], *both))
    assert_same([each.history for each in after], [each.history for each in before])
    assert_takes_each_tensors_own_amax(after)

    # Their maximum is sound, and puts the scalers back to work.
    after = update(after, jax.tree.map(jnp.maximum, *both))
    amaxes = [each.history[0].item() for each in after]
    assert amaxes == [2 * each.history[0] for each in before]
    assert_all_close(run(GRAD_Y, 3 * X, W, after)[:3], expected(3 * X, W, GRAD_Y, amaxes=amaxes))


def test_track_inside_a_loop(device):
    def twice(x, w, scalers):
        return sum(track(scaled_linear)(each, w, scalers) for each in (x, x))

    scalers = seeded()
    seen = jax.jit(jax.grad(lambda scalers: twice(X, W, scalers).sum()))(scalers)
    assert_takes_each_tensors_own_amax(update(scalers, seen))


def test_an_update_without_the_gradient(device):
    assert_takes_each_tensors_own_amax(update(seeded()))


def test_a_state_that_an_optimizer_decayed(device):
    assert_takes_each_tensors_own_amax(jax.tree.map(lambda state: state * 0.99, seeded()))


def test_a_state_restored_into_a_narrower_format(device):
    wide = update(Scaler.delayed("e4m3fn", 2).quantize(X)[1])
    narrow = jax.tree.structure(Scaler.delayed("e4m3fnuz", 2)).unflatten([wide.state])
    assert_same(narrow.quantize(X)[0].scales, quantize(X, "e4m3fnuz").scales)


@pytest.mark.parametrize("is_carried", [True, False])
def test_a_scaler_alone_goes_stale_by_its_own_count(device, is_carried):
    """The handlers see one address 1030 times either way, and must not count that."""

    def body(scaler, x):
        q, after = scaler.quantize(x)
        return after if is_carried else scaler, q.scales.sum()

    scaler = update(Scaler.delayed("e4m3fn", 2).quantize(np.float32([448]))[1])
    scales = jax.lax.scan(body, scaler, np.full((1030, 1), 8 * 448, np.float32))[1]
    assert scales.tolist() == [1] * 1024 + [8 if is_carried else 1] * 6


@pytest.mark.parametrize("make", [seeded, static])
def test_optaxs_order_is_refused(device, make):
    def step(scalers):
        return update(passes(scaled_linear)(GRAD_Y, X, W, scalers)[-1], scalers)

    for each in (step, jax.jit(step)):
        with pytest.raises(fp8rt.Error, match=r"write update\(scalers, seen\)"):
            each(make())


@pytest.mark.parametrize("make", [seeded, static])
def test_optaxs_order_loses_nothing_where_types_cannot_tell(device, make):
    scalers = make()
    seen = jax.device_get(run(GRAD_Y, 2 * X, W, scalers)[-1])
    assert_same(update(seen, scalers), update(scalers, seen))


def test_a_static_scale_that_was_lost_gives_nans(device):
    assert np.isnan(scaled_linear(X, W, jax.tree.map(jnp.zeros_like, static()))).all()


def test_a_loss_scaler_sees_a_static_gradient_scale_overflow(device):
    _, grad_x, grad_w, _ = run(GRAD_Y * 2**15, X, W, static())
    assert np.isnan(grad_x).any()
    assert np.isnan(grad_w).any()
