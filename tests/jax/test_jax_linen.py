"""The Linen layer stands in for Flax's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, serialization
from layer_oracle import amaxes_of, assert_all_close, assert_same, expected, passes

import fp8rt
from fp8rt.jax import Scalers
from fp8rt.jax.linen import Dense
from oracle import sample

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
