"""Scalers as immutable pytrees."""

from __future__ import annotations

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from .. import _abi
from .._arguments import AnyArray, DTypeLike, block_code, real, refuse
from .._dtypes import DTYPE_NAMES, Block
from .._errors import Error, Status
from .._quantize import Recipe, dynamic_recipe
from .._scaler import _SCALINGS, delayed_recipe, static_recipe
from ._custom_call import default_context
from ._operands import FLOAT32
from ._quantize import Quantized, format_or_native, quantize_with
from ._sharding import Axes, maximum_over_replicas
from ._state import is_scale, with_amax

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Scaler:
    """Chooses scales. Make one with `dynamic`, `delayed` or `static`.

    Its one leaf is `state`, a float32 array; a dynamic scaler has none. A format left out is
    the e4m3 of JAX's default device.
    """

    state: jax.Array | None
    _recipe: Recipe = dataclasses.field(metadata=_STATIC)
    # Under `track`: the value whose cotangent is the amax, and the manual axes at that point.
    _probe: jax.Array | None = None
    _tracked_in: Axes = dataclasses.field(default=(), metadata=_STATIC)

    @staticmethod
    def dynamic(format: DTypeLike = None, *, margin: int = 0, power_of_two: bool = False) -> Scaler:
        """Scales each block of each tensor by its own amax."""
        return Scaler(None, dynamic_recipe(format_or_native(format), margin, power_of_two))

    @staticmethod
    def delayed(
        format: DTypeLike = None,
        history: int = 1024,
        *,
        algorithm: Literal["max", "most_recent"] = "max",
        margin: int = 0,
        power_of_two: bool = False,
    ) -> Scaler:
        """Scales whole tensors by the amaxes of earlier steps. `update` ends a step."""
        recipe = delayed_recipe(format_or_native(format), history, algorithm, margin, power_of_two)
        return Scaler(jnp.zeros(_abi.STATE_HISTORY + recipe.history, FLOAT32), recipe)

    @staticmethod
    def static(
        format: DTypeLike, scale: AnyArray, *, overflow: Literal["saturate", "nan"] = "saturate"
    ) -> Scaler:
        """Scales whole tensors by `scale`, which may be traced: `real = code * scale`."""
        is_traced = isinstance(scale, jax.core.Tracer)
        if not (scale.size == 1 if is_traced else is_scale(real("scale", scale))):
            raise refuse("scale", scale, "one number from 2^-126 to 2^126")
        # The scale is state, so that a new one compiles nothing. The recipe's is a stand-in.
        recipe = static_recipe(format_or_native(format), 1, overflow)
        scale = jnp.asarray(scale, FLOAT32).sum()
        return Scaler(
            jnp.zeros(_abi.STATE_HISTORY, FLOAT32).at[_abi.STATE_SCALE].set(scale), recipe
        )

    @property
    def scale(self) -> jax.Array:
        """0 for a dynamic scaler, and for a delayed one before its first update."""
        return self._read(_abi.STATE_SCALE)

    @property
    def pending(self) -> jax.Array:
        """The largest amax since the last update."""
        return self._read(_abi.STATE_PENDING)

    @property
    def history(self) -> jax.Array:
        """The amaxes of earlier steps, newest first."""
        return self._read(slice(_abi.STATE_HISTORY, None))

    def quantize(self, x: AnyArray, block: Block = "tensor") -> tuple[Quantized, Scaler]:
        """Gives x in FP8, and this scaler as it is after seeing x."""
        check_single("the scaler", self)
        if (code := block_code("block", block)) != _abi.BLOCK_TENSOR and self.state is not None:
            raise Error(
                f"block is {block!r}, but a {_SCALINGS[self._recipe.scaling]} scaler has one "
                "scale for the whole tensor; use a dynamic scaler",
                Status.UNSUPPORTED,
            )
        quantized, amax = quantize_with(self._recipe, self.state, x, code)
        if amax is None:
            return quantized, self
        state = jnp.asarray(self.state)
        state = with_amax(state, maximum_over_replicas(amax, jax.typeof(state)))
        return quantized, dataclasses.replace(self, state=state)

    def _read(self, index: int | slice) -> jax.Array:
        state = jnp.zeros(_abi.STATE_HISTORY, FLOAT32) if self.state is None else self.state
        return state[..., index]

    def __repr__(self) -> str:
        recipe = self._recipe
        return f"<fp8rt.jax.Scaler {_SCALINGS[recipe.scaling]} {DTYPE_NAMES[recipe.format]}>"


class Scalers(NamedTuple):
    """A layer's three. One that is None is dynamic, and OCP or fnuz as the others are."""

    input: Scaler | None = None
    weight: Scaler | None = None
    gradient: Scaler | None = None

    @staticmethod
    def delayed(
        history: int = 1024, *, algorithm: Literal["max", "most_recent"] = "max", margin: int = 0
    ) -> Scalers:
        """Three delayed scalers: e4m3, e4m3 and e5m2, as the device has them."""
        native = default_context().native_formats
        e4m3, e5m2 = native.e4m3, native.e5m2
        formats = (e4m3, e4m3, e5m2)
        return Scalers(
            *[Scaler.delayed(each, history, algorithm=algorithm, margin=margin) for each in formats]
        )


def check_state(name: str, scaler: Scaler) -> None:
    """A stack of scalers passes. One that was cast with a model's weights does not."""
    state, length = scaler.state, _abi.STATE_HISTORY + scaler._recipe.history
    if state is not None and (state.dtype != FLOAT32 or state.shape[-1:] != (length,)):
        raise Error(
            f"{name}'s state is {state.dtype}{list(state.shape)}, but must be float32[{length}]"
        )


def check_single(name: str, scaler: Scaler) -> None:
    if not isinstance(scaler, Scaler):
        raise Error(f"{name} is of type {type(scaler).__name__}, but must be an fp8rt.jax.Scaler")
    check_state(name, scaler)
    if scaler.state is not None and scaler.state.ndim != 1:
        raise Error(
            f"{name} is a stack of {list(scaler.state.shape[:-1])} scalers, but must be one; "
            "scan or vmap over the stack"
        )
