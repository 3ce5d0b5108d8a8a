"""What the two Flax layers share."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from flax import serialization

from .._arguments import DTypeLike, refuse
from .._errors import Error, Status
from ._linear import linear
from ._scaler import Scaler, Scalers

ScalersInit: TypeAlias = Callable[[], Scalers]


def check_options(layer: Any, scalers_init: object, **defaults: object) -> None:
    """`defaults` are those of Flax's hooks, which an FP8 product has no place to call."""
    for name, default in defaults.items():
        if getattr(layer, name) is not default:
            raise Error(f"an FP8 layer would ignore {name}; leave it out", Status.UNSUPPORTED)
    if scalers_init is not None and not callable(scalers_init):
        raise refuse("scalers_init", scalers_init, "a function, such as Scalers.delayed")


def apply_dense(
    layer: Any,
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    scalers: Scalers | None,
    out_dtype: DTypeLike = None,
) -> jax.Array:
    """Chooses the dtype as Flax does, but quantizes the kernel as it is stored, without a cast."""
    dtype = layer.dtype or jnp.result_type(*jax.tree.leaves((x, kernel, bias)))
    x = jnp.asarray(x, dtype)
    return linear(
        x,
        kernel,
        bias,
        recipe=layer.recipe,
        scalers=scalers,
        out_dtype=out_dtype,
        fast_accum=layer.fast_accum,
    )


serialization.register_serialization_state(
    Scaler,
    lambda scaler: {"state": scaler.state},
    lambda scaler, saved: dataclasses.replace(scaler, state=saved["state"]),
)
