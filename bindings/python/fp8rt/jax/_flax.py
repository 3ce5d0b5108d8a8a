"""What the two Flax layers share."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from flax import serialization

from ._linear import linear
from ._scaler import Scaler, Scalers

ScalersInit: TypeAlias = Callable[[], Scalers]


def apply_dense(
    layer: Any, x: jax.Array, kernel: jax.Array, bias: jax.Array | None, scalers: Scalers | None
) -> jax.Array:
    """Chooses the dtype as Flax does, but quantizes the kernel as it is stored, without a cast."""
    dtype = layer.dtype or jnp.result_type(*jax.tree.leaves((x, kernel, bias)))
    x = jnp.asarray(x, dtype)
    return linear(
        x, kernel, bias, recipe=layer.recipe, scalers=scalers, fast_accum=layer.fast_accum
    )


serialization.register_serialization_state(
    Scaler,
    lambda scaler: {"state": scaler.state},
    lambda scaler, saved: dataclasses.replace(scaler, state=saved["state"]),
)
