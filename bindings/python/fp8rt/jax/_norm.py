"""A norm's parameters and options, for a layer to fuse."""

import dataclasses
from typing import Any, Literal

import jax

from .. import _norm
from .._arguments import AnyArray, refuse
from .._errors import Error
from ._custom_call import Options
from ._operands import floats

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Norm:
    """`norm(x) * weight + bias` over the last dimension, as a pytree of those two arrays.

    `kind` is "rms" for RMSNorm or "layer" for LayerNorm. `zero_centered` multiplies by 1 + weight.
    """

    weight: AnyArray = None
    bias: AnyArray = None
    kind: Literal["rms", "layer"] = dataclasses.field(default="rms", metadata=_STATIC)
    epsilon: float = dataclasses.field(default=1e-5, metadata=_STATIC)
    zero_centered: bool = dataclasses.field(default=False, metadata=_STATIC)


def checked_norm(norm: Norm | None, width: int) -> tuple[Options | None, tuple[Any, Any]]:
    """Its options, and its weight and bias."""
    if norm is None:
        return None, (None, None)
    if not isinstance(norm, Norm):
        raise refuse("norm", norm, "an fp8rt.jax.Norm, or None")

    def checked(name: str, array: AnyArray) -> jax.Array | None:
        if array is not None and (array := floats(name, array)).shape != (width,):
            raise Error(f"{name} is {list(array.shape)}, but must be [{width}], as x's rows are")
        return array

    if norm.weight is None and norm.zero_centered:
        raise Error("norm.zero_centered is True, but there is no weight to add 1 to")
    options = _norm.Norm(norm.kind, epsilon=norm.epsilon, zero_centered=norm.zero_centered)._fields
    return options, (checked("norm.weight", norm.weight), checked("norm.bias", norm.bias))
