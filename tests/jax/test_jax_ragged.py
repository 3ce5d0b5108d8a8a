"""ragged_dot, against a loop of dense layers."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from layer_oracle import RECIPES, amaxes_of, assert_all_close, assert_same, expected, pending_of

import fp8rt
import fp8rt.jax
from fp8rt.jax import Scalers, ragged_dot
from oracle import relative_error, sample

T, K, N = 160, 136, 200
X, W, GRAD_Y = sample(T, K), sample(4, K, N, seed=1), sample(T, N, seed=2)
SIZES = np.int32([1, 7, 17, 129])


def passes(layer):
    def run(grad_y, x, w, sizes):
        y, pull_back = jax.vjp(lambda x, w: layer(x, w, sizes), x, w)
        return y, *pull_back(grad_y)

    return run


@functools.cache
def step(recipe="row"):
    return jax.jit(passes(functools.partial(ragged_dot, recipe=recipe)))


def looped(grad_y, x, w, sizes, recipe="row", amaxes=None):
    """Under the tensor recipe, the rows of all groups share a scale."""
    results, used = [np.zeros(each.shape) for each in (grad_y, x, w)], sum(sizes)
    if recipe == "tensor" and not amaxes:
        amaxes = *amaxes_of(x[:used]), None, *amaxes_of(grad_y[:used])
    for group, end in enumerate(np.cumsum(sizes)):
        if sizes[group]:
            rows = slice(end - sizes[group], end)
            dense = expected(x[rows], w[group], grad_y[rows], recipe, amaxes=amaxes or [None] * 3)
            results[0][rows], results[1][rows], results[2][group] = dense
    return results


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_group_gets_what_a_dense_layer_gives_it(device, recipe):
    for sizes in (SIZES, np.int32([5, 0, 130, 0])):
        inputs = GRAD_Y, X, W, sizes
        y, grad_x, grad_w = found = step(recipe)(*inputs)
        assert_all_close(found, looped(*inputs, recipe))
        assert not any(it.any() for it in (y[sum(sizes) :], grad_x[sum(sizes) :]))
        assert not grad_w[sizes == 0].any()
    assert not any(it.any() for it in step(recipe)(GRAD_Y, X, W, 0 * SIZES))


def test_it_stands_for_jaxs_own(device):
    inputs = GRAD_Y, X, W, SIZES
    for found, exact in zip(step()(*inputs), passes(jax.lax.ragged_dot)(*inputs), strict=True):
        assert relative_error(np.asarray(found), np.asarray(exact, np.float64)) < 0.05


@pytest.mark.parametrize("recipe", RECIPES)
def test_unused_rows_and_other_experts_affect_nothing(device, recipe):
    x, grad_y, w, used = X.copy(), GRAD_Y.copy(), W.copy(), sum(SIZES)
    x[used::2], x[used + 1 :: 2], grad_y[used::2], grad_y[used + 1 :: 2] = [np.nan, 1e30] * 2
    clean = step(recipe)(GRAD_Y, X, W, SIZES)
    assert_same(step(recipe)(grad_y, x, W, SIZES), clean)
    w[0] = np.nan
    found = step(recipe)(grad_y, x, w, SIZES)
    assert_same([each[1:] for each in found], [each[1:] for each in clean])
    assert np.isnan(found[0][0]).all()


@pytest.mark.parametrize(
    ("sizes", "meant"),
    [
        ([9, -5, 20, -(2**31)], [9, 0, 20, 0]),
        ([100, 100, 3, 0], [100, 60, 0, 0]),
        ([3, 2**31 - 1, 2**31 - 1, 7], [3, 157, 0, 0]),
    ],
)
def test_sizes_are_clamped(device, sizes, meant):
    assert_same(*(step()(GRAD_Y, X, W, np.int32(each)) for each in (sizes, meant)))


def test_other_dtypes():
    x, sizes = X.astype(jnp.bfloat16), np.int8([100, 0, 50, 1])
    layer = functools.partial(ragged_dot, precision="highest", preferred_element_type=jnp.float16)
    found = jax.jit(passes(layer))(grad_y := GRAD_Y.astype(np.float16), x, W, sizes)
    assert [each.dtype for each in found] == [np.float16, jnp.bfloat16, np.float32]
    assert_all_close(found, looped(grad_y, x, W, sizes.tolist()))


@pytest.mark.parametrize(
    ("t", "groups", "k", "n"), [(9, 1, 5, 3), (0, 2, 5, 3), (9, 2, 0, 3), (9, 2, 5, 0)]
)
def test_one_group_and_empty_dimensions(device, t, groups, k, n):
    inputs = sample(t, n), sample(t, k), sample(groups, k, n), np.full(groups, t // 2, np.int32)
    if t * k * n:
        assert_all_close(step("block")(*inputs), looped(*inputs, "block"))
    else:
        assert not any(each.any() for each in step("block")(*inputs))


def test_one_gradient_alone_is_the_same_and_sizes_have_none():
    def loss(*inputs):
        return (ragged_dot(*inputs) * GRAD_Y).sum()

    for index, together in enumerate(step()(GRAD_Y, X, W, SIZES)[1:]):
        alone, of_sizes = jax.grad(loss, (index, 2), allow_int=True)(X, W, SIZES)
        assert_same(alone, together)
        assert of_sizes.dtype == jax.dtypes.float0


def test_delayed_scalers_see_only_the_used_rows(device):
    x, grad_y, used = X.copy(), GRAD_Y.copy(), sum(SIZES)
    x[used:] = grad_y[used:] = 1e30
    amaxes = amaxes_of(x[:used], W, grad_y[:used])

    @fp8rt.jax.track
    def layer(x, w, scalers):
        return ragged_dot(x, w, SIZES, scalers=scalers)

    scalers = Scalers.delayed(2)
    (seen,) = jax.vjp(lambda it: layer(x, W, it), scalers)[1](grad_y)
    assert pending_of(seen) == amaxes
    y, pull_back = jax.vjp(layer, 0.3 * x, 0.3 * W, fp8rt.jax.update(scalers, seen))
    *gradients, seen = pull_back(0.3 * grad_y)
    scaled = [0.3 * each for each in (grad_y, x, W)]
    assert_all_close([y, *gradients], looped(*scaled, SIZES, "tensor", amaxes))
    assert pending_of(seen) == amaxes_of(scaled[1][:used], scaled[2], scaled[0][:used])


def test_under_vmap_scan_and_shard_map():
    """Two members, with their own rows and routing, share the stack."""
    xs, grads, sizes = np.stack([X, X[::-1]]), np.stack([GRAD_Y] * 2), np.stack([SIZES, SIZES // 2])
    members = [looped(GRAD_Y, x, W, each) for x, each in zip(xs, sizes, strict=True)]
    y, grad_x, grad_w = map(np.stack, zip(*members, strict=True))
    mapped = jax.vmap(ragged_dot, (0, None, 0))

    def scanned(xs, w, sizes):
        return jax.lax.map(lambda it: ragged_dot(it[0], w, it[1]), (xs, sizes))

    mesh, rows = jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",)), PartitionSpec("data")
    sharded = jax.shard_map(
        mapped, mesh=mesh, in_specs=(rows, PartitionSpec(), rows), out_specs=rows
    )
    for layer in (mapped, scanned, sharded):
        assert_all_close(jax.jit(passes(layer))(grads, xs, W, sizes), [y, grad_x, grad_w.sum(0)])


def test_the_policy_saves_the_product(device):
    def model(*inputs):
        return jnp.tanh(ragged_dot(*inputs))

    inputs = GRAD_Y, X / 64, W, SIZES
    plain = jax.jit(passes(model))(*inputs)
    for policy, products in ((None, 2), (fp8rt.jax.products_saveable, 1)):
        compiled = jax.jit(passes(jax.checkpoint(model, policy=policy))).lower(*inputs).compile()
        assert compiled.as_text().count('custom_call_target="fp8rt_matmul"') == products
        assert_all_close(compiled(*inputs), plain)


REFUSED = {
    "must be [T, K], [G, K, N] and [G]": lambda: ragged_dot(X, W.mT, SIZES),
    "group_sizes is [3], but": lambda: ragged_dot(X, W, SIZES[:3]),
    "lhs is [1, 160, 136]": lambda: ragged_dot(X[None], W, SIZES),
    "group_sizes is float32 [4]": lambda: ragged_dot(X, W, SIZES.astype(np.float32)),
    "at least one group": lambda: ragged_dot(X, W[:0], SIZES[:0]),
    "group_sizes is of type list": lambda: ragged_dot(X, W, [1, 2, 3, 4]),
    "group_offset is given": lambda: ragged_dot(X, W, SIZES, group_offset=SIZES[:1]),
    "preferred_element_type is": lambda: ragged_dot(X, W, SIZES, None, jnp.int32),
    "reverse mode only": lambda: jax.jvp(lambda x: ragged_dot(x, W, SIZES), (X,), (X,)),
}


@pytest.mark.parametrize("words", REFUSED)
def test_bad_arguments_are_named(words):
    with pytest.raises(fp8rt.Error, match=re.escape(words)):
        REFUSED[words]()
