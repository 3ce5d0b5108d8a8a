"""shard_map over four host devices."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from layer_oracle import (
    RECIPES,
    amaxes_of,
    assert_all_close,
    assert_close,
    assert_same,
    expected,
    make_mesh,
    passes,
    pending_of,
    placed,
    scaled_linear,
)

import fp8rt
import fp8rt.jax
from fp8rt.jax import Scaler, Scalers
from oracle import sample

X = sample(4, 2, 8, 32) * np.float32([1, 100, 0.01, 3])[:, None, None, None]
W, GRAD_Y = sample(32, 16), sample(4, 2, 8, 16)
BY_DATA = {"in_specs": (P("data"), P(), P()), "out_specs": P("data")}


def run_without_gathering(function, *arguments):
    compiled = jax.jit(function).lower(*arguments).compile()
    assert set(re.findall(r"\ball-[a-z-]+(?=\()", compiled.as_text())) == {"all-reduce"}
    return compiled(*arguments)


@pytest.fixture(scope="module")
def seeded():
    seen = passes(scaled_linear)(GRAD_Y, X, W, Scalers.delayed(2))[-1]
    return jax.device_get(fp8rt.jax.update(Scalers.delayed(2), seen))


@pytest.mark.parametrize("recipe", RECIPES)
def test_data_parallel_gradients_are_the_sum_of_the_shards(recipe):
    mesh, bias = make_mesh(AxisType.Explicit, data=4), sample(16)
    layer = jax.shard_map(functools.partial(fp8rt.jax.linear, recipe=recipe), mesh=mesh, **BY_DATA)
    inputs = (
        placed(mesh, GRAD_Y, "data"),
        placed(mesh, X, "data"),
        placed(mesh, W),
        placed(mesh, bias),
    )
    with jax.set_mesh(mesh):
        *found, grad_bias = run_without_gathering(passes(layer), *inputs)
    shards = [expected(x, W, grad_y, recipe, bias) for x, grad_y in zip(X, GRAD_Y, strict=True)]
    y, grad_x, grad_w = map(np.stack, zip(*shards, strict=True))
    assert_all_close(found, [y, grad_x, grad_w.sum(0)])
    assert_close(grad_bias, GRAD_Y.sum((0, 1, 2)))


def scan_of_remat(x, *shared):
    return jax.lax.map(lambda each: jax.checkpoint(scaled_linear)(each, *shared), x[0])[None]


@pytest.mark.parametrize(
    "layer",
    [scaled_linear, jax.vmap(scaled_linear, (1, None, None), 1), scan_of_remat],
    ids=["plain", "vmap", "scan of remat"],
)
def test_seeded_scalers_give_one_devices_step(seeded, layer):
    mesh = make_mesh(data=4)

    def step(scalers, grad_y, x):
        *results, seen = passes(jax.shard_map(layer, mesh=mesh, **BY_DATA))(grad_y, x, W, scalers)
        return fp8rt.jax.update(scalers, seen), results

    x, grad_y = X / 2, GRAD_Y / 2
    inputs = placed(mesh, grad_y, "data"), placed(mesh, x, "data")
    after, found = run_without_gathering(step, seeded, *inputs)
    assert_all_close(found, expected(x, W, grad_y, amaxes=amaxes_of(X, W, GRAD_Y)))
    for scaler, new, old in zip(after, (x, W, grad_y), (X, W, GRAD_Y), strict=True):
        assert scaler.history.tolist() == amaxes_of(new, old)
        assert_same([each.data for each in scaler.state.addressable_shards], [scaler.state] * 4)


def test_data_and_tensor_parallel_with_static_scales():
    mesh, amaxes = make_mesh(data=2, model=2), [448 * 8, 448 / 8, 57344 / 512]
    scalers = Scalers(*map(Scaler.static, ["e4m3fn", "e4m3fn", "e5m2"], [8, 1 / 8, 1 / 512]))
    split_x = P("data", None, None, "model")

    @jax.shard_map(mesh=mesh, in_specs=(split_x, P("model")), out_specs=P("data"))
    def layer(x, w):
        return jax.lax.psum(scaled_linear(x, w, scalers), "model")

    inputs = placed(mesh, GRAD_Y, "data"), placed(mesh, X, *split_x), placed(mesh, W, "model")
    found = run_without_gathering(passes(layer), *inputs)
    assert_all_close(found, expected(X, W, GRAD_Y, amaxes=amaxes))


@pytest.mark.parametrize("check_vma", [True, False])
def test_differentiating_inside(check_vma):
    specs = {"in_specs": (P("data"), P("data"), P()), "out_specs": P()}

    @jax.shard_map(mesh=make_mesh(data=4), check_vma=check_vma, **specs)
    def step(grad_y, x, scalers):
        seen = passes(scaled_linear)(grad_y, x, W, scalers)[-1]
        return fp8rt.jax.update(scalers, seen)

    after = jax.jit(step)(GRAD_Y, X, Scalers.delayed(1))
    assert [each.history.item() for each in after] == amaxes_of(X, W, GRAD_Y)


@pytest.mark.parametrize("reduce", [lambda seen, _: seen, jax.lax.pmax], ids=["as it is", "pmax"])
def test_pmaps_replicas_agree(reduce):
    def step(grad_y, x, scalers, alone):
        seen = passes(scaled_linear)(grad_y, x, W, scalers)[-1]
        return *fp8rt.jax.update(scalers, reduce(seen, "data")), fp8rt.jax.update(
            alone.quantize(x)[1]
        )

    mapped = jax.pmap(step, "data", in_axes=(0, 0, None, None), devices=jax.devices("cpu"))
    after = mapped(GRAD_Y, X, Scalers.delayed(1), Scaler.delayed(history=1))
    for scaler, amax in zip(after, amaxes_of(X, W, GRAD_Y, X), strict=True):
        assert np.asarray(scaler.state)[:, -1].tolist() == [amax] * 4


def test_scalers_of_each_devices_own_stay_apart():
    stack = jax.vmap(lambda: Scalers.delayed(1), axis_size=4)()
    specs = {"in_specs": (P("data"), P(), P("data")), "out_specs": P("data")}
    layer = jax.shard_map(jax.vmap(scaled_linear, (0, None, 0)), mesh=make_mesh(data=4), **specs)
    seen = jax.jit(passes(layer))(GRAD_Y, X, W, stack)[-1]
    assert pending_of(seen) == [amaxes_of(*X), amaxes_of(W) * 4, amaxes_of(*GRAD_Y)]


def test_a_scaler_alone_ends_with_the_maximum():
    @jax.shard_map(mesh=make_mesh(data=4), in_specs=(P("data"), P()), out_specs=P())
    def observe(x, scaler):
        return scaler.quantize(x)[1]

    assert jax.jit(observe)(X, Scaler.delayed(history=1)).pending == amaxes_of(X)[0]


def test_an_unchecked_shard_map_may_not_add_amaxes_up():
    layer = jax.shard_map(scaled_linear, mesh=make_mesh(data=4), check_vma=False, **BY_DATA)
    with pytest.raises(fp8rt.Error, match="check_vma=False, which would add up its amaxes"):
        jax.jit(passes(layer))(GRAD_Y, X, W, Scalers.delayed(1))
