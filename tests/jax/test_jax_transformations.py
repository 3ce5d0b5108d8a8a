"""However a batch is walked, the results are a loop's, and a shared scaler gets the maximum."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layer_oracle import (
    amaxes_of,
    assert_all_close,
    assert_same,
    expected,
    passes,
    pending_of,
    scaled_linear,
)

import fp8rt.jax
from fp8rt.jax import Scalers
from oracle import sample

# Neither the first member nor the last has the largest amax.
X = sample(4, 16, 32) * np.float32([1, 100, 0.01, 3])[:, None, None]
GRAD_Y = sample(4, 16, 16) * np.float32([1, 0.01, 50, 3])[:, None, None]
W = sample(32, 16)


def unrolled(layer):
    return lambda x, *shared: jnp.stack([layer(each, *shared) for each in x])


def scanned(layer):
    return lambda x, *shared: jax.lax.map(lambda each: layer(each, *shared), x)


def carried(layer):
    def body(shared, each):
        return shared, layer(each, *shared)

    return lambda x, *shared: jax.lax.scan(body, shared, x)[1]


def mapped(layer):
    return jax.vmap(layer, (0, None, None))


def in_pairs(outer, inner):
    return lambda layer: (
        lambda x, *shared: outer(inner(layer))(x.reshape(2, 2, 16, 32), *shared).reshape(4, 16, 16)
    )


def branched(layer):
    return lambda x, *shared: jax.lax.cond(x[0, 0] != 0, layer, lambda x, *_: x[:, :16], x, *shared)


WALKS = {
    "unrolled": unrolled,
    "scan": scanned,
    "carry": carried,
    "vmap": mapped,
    "vmap of vmap": in_pairs(mapped, mapped),
    "vmap of scan": in_pairs(mapped, scanned),
    "scan of remat": lambda layer: scanned(jax.checkpoint(layer)),
    "remat of vmap": lambda layer: jax.checkpoint(mapped(layer)),
    "vmap of remat": lambda layer: mapped(jax.checkpoint(layer)),
    "scan of cond": lambda layer: scanned(branched(layer)),
}


def expected_of_each(weights):
    return map(np.stack, zip(*map(expected, X, weights, GRAD_Y), strict=True))


@pytest.mark.parametrize("walk", WALKS)
def test_a_shared_weight_and_scalers(device, walk):
    *found, seen = jax.jit(passes(WALKS[walk](scaled_linear)))(GRAD_Y, X, W, Scalers.delayed(2))
    y, grad_x, grad_w = expected_of_each([W] * 4)
    for i in range(4):
        assert_all_close([found[0][i], found[1][i], found[2]], [y[i], grad_x[i], grad_w.sum(0)])
    assert pending_of(seen) == amaxes_of(X, W, GRAD_Y)


def test_the_maximum_is_taken_outside_jit_too(device):
    seen = passes(unrolled(scaled_linear))(GRAD_Y, X, W, Scalers.delayed(2))[-1]
    assert pending_of(seen) == amaxes_of(X, W, GRAD_Y)


def test_vmap_of_grad_keeps_members_apart(device):
    each = jax.jit(jax.vmap(passes(scaled_linear), (0, 0, None, None)))
    *found, seen = each(GRAD_Y, X, W, Scalers.delayed(2))
    assert_all_close(found, expected_of_each([W] * 4))
    assert pending_of(seen) == [amaxes_of(*X), amaxes_of(W) * 4, amaxes_of(*GRAD_Y)]


@pytest.mark.parametrize(
    "walk", [jax.vmap, lambda f: lambda *a: jax.lax.map(lambda a: f(*a), a)], ids=["vmap", "scan"]
)
def test_a_stack_of_layers(device, walk):
    weights, stack = sample(4, 32, 16), jax.vmap(lambda: Scalers.delayed(2), axis_size=4)()

    @jax.jit
    def step(stack):
        *results, seen = passes(walk(scaled_linear))(GRAD_Y, X, weights, stack)
        return fp8rt.jax.update(stack, seen), results

    stack, found = step(stack)
    assert_all_close(found, expected_of_each(weights))
    for scalers, arrays in zip(stack, (X, weights, GRAD_Y), strict=True):
        assert scalers.history.tolist() == [[amax, 0] for amax in amaxes_of(*arrays)]


def test_remat_changes_no_bit_of_two_steps(device):
    def two_steps(layer):
        scalers = Scalers.delayed(2)
        for x, grad_y in zip(X[:2], GRAD_Y, strict=False):
            *results, seen = passes(layer)(grad_y, x, W, scalers)
            scalers = fp8rt.jax.update(scalers, seen)
        return results, scalers

    run = jax.jit(two_steps, static_argnums=0)
    assert_same(run(jax.checkpoint(scaled_linear)), run(scaled_linear))


def test_debug_nans_finds_a_nan_and_nothing_else(device):
    step, scalers = passes(scaled_linear), Scalers.delayed(2)
    spoiled = np.full_like(X[0], np.nan)
    with jax.debug_nans(True):
        assert pending_of(step(GRAD_Y[0], X[0], W, scalers)[-1]) == amaxes_of(X[0], W, GRAD_Y[0])
        with pytest.raises(FloatingPointError):
            step(GRAD_Y[0], spoiled, W, scalers)
