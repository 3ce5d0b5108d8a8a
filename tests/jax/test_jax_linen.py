"""The Linen layer stands in for Flax's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, serialization
from flax.training.train_state import TrainState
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
from fp8rt.jax.linen import DelayedDotGeneral, Dense
from oracle import relative_error, sample

X, GRAD_Y = sample(2, 8, 32), sample(2, 8, 16)
DELAYED = functools.partial(Scalers.delayed, history=2)
# Any random values will do, and uniform ones compile soonest.
INIT = {"kernel_init": linen.initializers.uniform(1), "bias_init": linen.initializers.uniform(1)}


def test_linen_layer_trains_and_is_saved(device):
    layer = Dense(16, scalers_init=DELAYED, dtype=jnp.bfloat16, **INIT)
    x, grad_y = X.astype(jnp.bfloat16), GRAD_Y.astype(jnp.bfloat16)
    fresh = layer.init(jax.random.key(0), X)
    assert_same(fresh["params"], linen.Dense(16, **INIT).init(jax.random.key(0), X)["params"])

    y, grads, grad_x = jax.jit(passes(layer.apply))(grad_y, fresh, x)
    w, bias = fresh["params"]["kernel"], fresh["params"]["bias"]
    assert (y.dtype, grads["params"]["kernel"].dtype) == (jnp.bfloat16, np.float32)
    assert_all_close([y, grad_x, grads["params"]["kernel"]], expected(x, w, grad_y, bias=bias))

    variables = fp8rt.jax.update(fresh, grads)
    assert [each.history[0] for each in variables["scalers"]["scalers"]] == amaxes_of(x, w, grad_y)
    assert_same(serialization.from_bytes(fresh, serialization.to_bytes(variables)), variables)


@pytest.mark.parametrize(
    ("name", "value"), [("dot_general", print), ("promote_dtype", print), ("scalers_init", ())]
)
def test_an_option_that_cannot_be_honoured_is_refused(name, value):
    with pytest.raises(fp8rt.Error, match=name):
        Dense(16, **{name: value}).init(jax.random.key(0), X)


STATES = "_overwrite_with_gradient"
W = sample(32, 16)
DELAYED_DENSE = linen.Dense(
    16, use_bias=False, dot_general_cls=functools.partial(DelayedDotGeneral, history=3)
)


def new_state():
    variables = jax.jit(DELAYED_DENSE.init)(jax.random.key(0), X) | {"params": {"kernel": W}}
    return TrainState.create(apply_fn=DELAYED_DENSE.apply, params=variables, tx=optax.sgd(0))


@jax.jit
def train_step(state, x, grad_y):
    grads = jax.grad(lambda params: jnp.sum(state.apply_fn(params, x) * grad_y))(state.params)
    return state.apply_gradients(grads=grads), grads["params"]["kernel"]


def assert_two_ordinary_steps(place):
    state, _ = train_step(new_state(), place(X), place(GRAD_Y))
    state, grad_w = train_step(state, place(X / 3), place(GRAD_Y / 3))
    old, new = amaxes_of(X, W, GRAD_Y), amaxes_of(X / 3, W, GRAD_Y / 3)
    assert_close(grad_w, expected(X / 3, W, GRAD_Y / 3, amaxes=old)[2])
    (states,) = state.params[STATES].values()
    for role, *amaxes in zip(Scalers._fields, new, old, strict=True):
        assert all(it.data.tolist()[-3:] == [*amaxes, 0] for it in states[role].addressable_shards)


def test_an_unchanged_train_state_step_keeps_scalers_up(device):
    assert_two_ordinary_steps(jnp.asarray)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_so_it_does_on_a_mesh(kind):
    with jax.set_mesh(mesh := make_mesh(kind, data=2, sequence=2)):
        assert_two_ordinary_steps(lambda array: placed(mesh, array, "data", "sequence"))


def test_a_loop_that_does_not_keep_scalers_up_takes_each_tensors_own_amax(device):
    seeded = train_step(new_state(), X, GRAD_Y)[0]
    wanted = expected(9 * X, W, GRAD_Y)[2]

    def loss(params, states, uses=1):
        ys = [DELAYED_DENSE.apply({"params": params, STATES: states}, 9 * X) for _ in range(uses)]
        return jnp.sum(sum(ys) * GRAD_Y)

    params, states = seeded.params["params"], seeded.params[STATES]
    assert_close(jax.jit(jax.grad(loss))(params, states)["kernel"], wanted)
    summed = jax.jit(jax.grad(functools.partial(loss, uses=2), 1))(params, states)
    for spoiled in (summed, jax.tree.map(lambda it: -0.1 * it, states)):
        state = seeded.replace(params={"params": params, STATES: spoiled})
        assert_close(train_step(state, 9 * X, GRAD_Y)[1], wanted)


def test_attention_converts_by_its_arguments(device):
    def run(**hooks):
        layer = linen.MultiHeadDotProductAttention(2, use_bias=False, **hooks)
        params = {name: {"kernel": sample(32, 2, 16) / 100} for name in ("query", "key", "value")}
        params["out"] = {"kernel": sample(2, 16, 32)}
        return jax.jit(passes(layer.apply))(X, {"params": params}, X)

    found = run(qkv_dot_general=fp8rt.jax.dot_general, out_dot_general=fp8rt.jax.dot_general)
    for pair in zip(*map(jax.tree.leaves, (found, run())), strict=True):
        assert 0.01 < relative_error(*map(np.asarray, pair)) < 0.12
