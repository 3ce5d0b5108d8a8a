"""A float32 whose cotangents accumulate by maximum.

JAX adds up the cotangents of a value that is used several times. Amaxes leave the backward pass as
cotangents, and their sum would be wrong. Only an extended dtype can redefine that addition, and JAX
has no public way to make one, so this file alone uses its private modules.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import ad_util, core, dtypes, earray
from jax._src.interpreters import pxla


def to_maximum(amax: Any) -> jax.Array:
    return jax.lax.convert_element_type(jnp.expand_dims(amax, -1), _MAXIMUM)


def _to_float(amax: jax.Array) -> jax.Array:
    return jax.lax.convert_element_type(amax, np.float32).squeeze(-1)


class _Rules:
    allow_conversion = True

    @staticmethod
    def physical_element_aval(dtype: object) -> Any:
        # JAX cannot shard an array whose elements are stored without a dimension of their own.
        return jax.core.ShapedArray((1,), np.dtype(np.float32))

    @staticmethod
    def tangent_dtype(dtype: object) -> object:
        return dtype

    @staticmethod
    def add(dtype: object, first: jax.Array, second: jax.Array) -> jax.Array:
        return to_maximum(jax.lax.max(_to_float(first), _to_float(second)))

    @staticmethod
    def zero(dtype: object) -> jax.Array:
        return to_maximum(np.float32(0))

    @staticmethod
    def full(shape: tuple[int, ...], value: Any, dtype: object) -> jax.Array:
        is_ours = getattr(value, "dtype", None) == _MAXIMUM
        return to_maximum(jax.lax.full(shape, _to_float(value) if is_ours else value, np.float32))

    @staticmethod
    def global_sharded_result_handler(aval: Any, sharding: Any, committed: bool) -> Any:
        """Lets a value exist outside `jit`."""
        make: Callable[..., Any] = pxla.global_result_handlers[jax.core.ShapedArray]
        handler = make(core.physical_aval(aval), sharding, committed)
        return handler.wrap(lambda array: earray.EArray(aval, array))


class _Scalar(jax.dtypes.extended):
    pass


@dataclasses.dataclass(frozen=True, repr=False)
class _Maximum(dtypes.ExtendedDType):
    name = "amax"
    type = _Scalar
    _rules = _Rules

    def __repr__(self) -> str:
        return self.name


_MAXIMUM = _Maximum()
# Outside `jit`, JAX adds by Python type, and has no entry for arrays of extended dtypes.
ad_util.raw_jaxval_adders.setdefault(earray.EArray, ad_util.raw_jaxval_adders[np.ndarray])
# `jax_debug_nans` reads the shards of every result, and these arrays raise when asked for theirs.
earray.EArray.addressable_shards = property(lambda array: array._data.addressable_shards)
