"""The NNX layer stands in for Flax's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from layer_oracle import (
    amaxes_of,
    assert_all_close,
    assert_close,
    assert_same,
    expected,
    make_mesh,
    passes,
    placed,
)

import fp8rt
from fp8rt.jax import Scalers
from fp8rt.jax.nnx import DelayedDotGeneral, Linear, ScalerState, value_and_grad
from oracle import relative_error, sample

X, GRAD_Y = sample(2, 8, 32), sample(2, 8, 16)
DELAYED = functools.partial(Scalers.delayed, history=2)
# Any random values will do, and uniform ones compile soonest.
INIT = {"kernel_init": nnx.initializers.uniform(1), "bias_init": nnx.initializers.uniform(1)}


def test_nnx_layer_trains_its_parameters_and_scalers(device):
    layer = Linear(32, 16, scalers_init=DELAYED, rngs=nnx.Rngs(0), **INIT)
    graph, params, scalers = nnx.split(layer, nnx.Param, ScalerState)
    assert_same(params, nnx.state(nnx.Linear(32, 16, rngs=nnx.Rngs(0), **INIT)))

    def apply(x, params, scalers):
        return nnx.merge(graph, params, scalers)(x)

    y, grad_x, grads, seen = jax.jit(passes(apply))(GRAD_Y, X, params, scalers)
    w, bias = layer.kernel[...], layer.bias[...]
    assert_all_close([y, grad_x, grads["kernel"][...]], expected(X, w, GRAD_Y, bias=bias))
    assert_close(grads["bias"][...], GRAD_Y.sum((0, 1)))
    nnx.update(layer, fp8rt.jax.update(scalers, seen))
    assert [each.history[0] for each in layer.scalers.get_value()] == amaxes_of(X, w, GRAD_Y)


def test_a_dynamic_nnx_layer_needs_nothing_but_nnx(device):
    layer = Linear(32, 16, use_bias=False, rngs=nnx.Rngs(0), **INIT)
    grads = nnx.jit(nnx.grad(lambda layer: jnp.sum(layer(X) * GRAD_Y)))(layer)
    assert_close(grads["kernel"][...], expected(X, layer.kernel[...], GRAD_Y, "row")[2])


@pytest.mark.parametrize("call", [fp8rt.jax.track(id), fp8rt.jax.update], ids=["track", "update"])
def test_a_module_is_never_copied(call):
    layer = Linear(32, 16, scalers_init=DELAYED, rngs=nnx.Rngs(0), **INIT)
    for argument in (layer, {"model": layer}):
        with pytest.raises(fp8rt.Error, match=r"pass the states from nnx\.split"):
            call(argument)


def test_nnx_layer_gives_the_type_that_flaxs_does():
    mesh = jax.make_mesh(
        (2,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2]
    )
    options = {"dtype": jnp.bfloat16, "preferred_element_type": jnp.float32, **INIT}

    def type_of(kind):
        def apply(x):
            return kind(32, 16, rngs=nnx.Rngs(0), **options)(x, out_sharding=jax.P("data"))

        with jax.set_mesh(mesh):
            return jax.make_jaxpr(apply)(X).out_avals

    assert type_of(Linear) == type_of(nnx.Linear)


@pytest.mark.parametrize(
    ("name", "value"), [("dot_general", print), ("promote_dtype", print), ("scalers_init", ())]
)
def test_an_option_that_cannot_be_honoured_is_refused(name, value):
    with pytest.raises(fp8rt.Error, match=name):
        Linear(32, 16, rngs=nnx.Rngs(0), **INIT, **{name: value})


def test_nnx_grad_over_seeded_scalers_follows_the_inputs(device):
    layer = Linear(32, 16, scalers_init=DELAYED, rngs=nnx.Rngs(0), **INIT)
    graph, state = nnx.split(layer)
    seen = jax.jit(passes(lambda state: nnx.merge(graph, state)(X)))(GRAD_Y, state)[1]
    nnx.update(layer, fp8rt.jax.update(state, seen))
    grads = nnx.jit(nnx.grad(lambda layer: jnp.sum(layer(8 * X) * GRAD_Y)))(layer)
    assert_close(grads["kernel"][...], expected(8 * X, layer.kernel[...], GRAD_Y)[2])


def test_linear_takes_a_variable_as_jnp_does():
    w = sample(32, 16)
    assert_same(fp8rt.jax.linear(X, nnx.Param(jnp.asarray(w))), fp8rt.jax.linear(X, w))


@nnx.jit
def train_step(model, optimizer, x, grad_y):
    _, grads = value_and_grad(lambda model: jnp.sum(model(x) * grad_y))(model)
    optimizer.update(model, grads)
    return grads


@pytest.mark.parametrize("is_hooked", [False, True], ids=["Linear", "dot_general"])
def test_an_ordinary_step_keeps_scalers_up(device, is_hooked):
    options = {"dot_general": DelayedDotGeneral(2)} if is_hooked else {"scalers_init": DELAYED}
    layer = (nnx.LinearGeneral if is_hooked else Linear)(
        32, 16, rngs=nnx.Rngs(0), **INIT, **options
    )
    optimizer, w = nnx.Optimizer(layer, optax.sgd(0), wrt=nnx.Param), layer.kernel[...]
    train_step(layer, optimizer, X, GRAD_Y)
    grads = train_step(layer, optimizer, X / 3, GRAD_Y / 3)
    old, new = amaxes_of(X, w, GRAD_Y), amaxes_of(X / 3, w, GRAD_Y / 3)
    assert set(grads) == {"kernel", "bias"}
    assert_close(grads["kernel"][...], expected(X / 3, w, GRAD_Y / 3, amaxes=old)[2])
    scalers = (layer.dot_general if is_hooked else layer).scalers.get_value()
    assert [it.history.tolist() for it in scalers] == np.transpose([new, old]).tolist()


def test_attention_converts_by_its_arguments_on_a_mesh():
    def run(**hooks):
        options = {
            "decode": False,
            "use_bias": False,
            "kernel_init": nnx.initializers.normal(0.015),
        }
        layer = nnx.MultiHeadAttention(2, 32, rngs=nnx.Rngs(0), **options, **hooks)
        x = placed(make_mesh(data=2, sequence=2), X, "data")
        return layer, train_step(layer, nnx.Optimizer(layer, optax.sgd(0), wrt=nnx.Param), x, x)

    layer, found = run(qkv_dot_general=DelayedDotGeneral(1), out_dot_general=fp8rt.jax.dot_general)
    for pair in zip(*map(jax.tree.leaves, (found, run()[1])), strict=True):
        assert 0.01 < relative_error(*map(np.asarray, pair)) < 0.15
    # The three projections share their scalers.
    kernels = np.stack([each.kernel[...] for each in (layer.query, layer.key, layer.value)])
    histories = [each.history.item() for each in layer.query.dot_general.scalers.get_value()]
    assert histories[:2] == amaxes_of(X, kernels)
