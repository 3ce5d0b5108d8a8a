"""The NNX layer stands in for Flax's own."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from layer_oracle import amaxes_of, assert_all_close, assert_close, assert_same, expected, passes

import fp8rt
from fp8rt.jax import Scalers
from fp8rt.jax.nnx import Linear, ScalerState
from oracle import sample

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
