"""A scaler's state as a JAX array: when to trust it, and how a step changes it.

The state is a leaf of the user's pytrees. It may be averaged, decayed by an optimizer, restored
under other options or never updated, and no traced value can be refused. So a delayed scale is
used only while the state bears it out. Otherwise, each tensor is scaled by its own amax.
"""

import functools
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core.primitives import convert_element_type_p

from .._abi import SCALING_DYNAMIC, SCALING_STATIC
from .._abi import STATE_FROZEN as AGE
from .._abi import STATE_HISTORY as HISTORY
from .._abi import STATE_MULTIPLIER as MULTIPLIER
from .._abi import STATE_PENDING as PENDING
from .._abi import STATE_SCALE as SCALE
from .._arguments import AnyArray
from .._dtypes import NUMPY_DTYPES
from .._quantize import Recipe
from ._custom_call import QUANTIZE, SCALER_UPDATE, Call, custom_call
from ._operands import FLOAT32, Operand, reading, stack_of, writing
from ._sharding import Axes

# An operand's arrays: none if it is absent, else its values and any scales.
Arrays: TypeAlias = tuple[jax.Array, ...]
# JAX's scalers never freeze, so that element is their AGE: the quantizings since the last update.
# The library's own handles give up on a scale at the same age.
_STALE = 1024
_ROUNDING = 1e-5


def is_scale(scale: AnyArray) -> AnyArray:
    return (scale >= 2.0**-126) & (scale <= 2.0**126)


def _agree(first: AnyArray, second: AnyArray) -> jax.Array:
    return jnp.abs(first - second) <= _ROUNDING * second


def _is_seeded(state: jax.Array) -> jax.Array:
    return _agree(state[..., SCALE] * state[..., MULTIPLIER], 1)


def _state_for_call(recipe: Recipe, state: jax.Array) -> jax.Array:
    if recipe.scaling == SCALING_STATIC:
        # Any other stand-in for a scale that is lost would give wrong results in silence.
        return state.at[SCALE].set(jnp.where(is_scale(state[SCALE]), state[SCALE], jnp.nan))
    largest_code = float(jnp.finfo(NUMPY_DTYPES[recipe.format]).max)
    fits_format = state[HISTORY] * state[MULTIPLIER] <= largest_code * (1 + _ROUNDING)
    is_trusted = _is_seeded(state) & fits_format & (state[AGE] < _STALE)
    is_read = np.isin(np.arange(HISTORY + 1), (SCALE, MULTIPLIER))
    return jnp.where(is_trusted & is_read, state[: HISTORY + 1], 0)


def run_with_scaler(
    call: Call, arrays: Sequence[jax.Array], *states: jax.Array | None
) -> tuple[list[Arrays], jax.Array | None]:
    """Gives each operand's results, and the amax that a delayed `call.scaler` saw in this call."""
    scalers = [call.scaler, call.y_scaler]
    for index, (scaler, state) in enumerate(zip(scalers, states, strict=False)):
        if scaler and scaler.scaling != SCALING_DYNAMIC:
            # A checkpoint's state may be NumPy's.
            arrays = [*arrays, _state_for_call(scaler, jnp.asarray(state))]
            # Quantizing never reads the history, so the call's copy of the state leaves it out.
            scalers[index] = scaler._replace(history=min(scaler.history, 1))
    call = call._replace(scaler=scalers[0], y_scaler=scalers[1])
    results = iter(custom_call(call, *arrays))
    written = [tuple(next(results) for _ in each.results) if each else () for each in call.operands]
    return written, next(results)[PENDING] if call.writes_state else None


def run_quantize(
    recipe: Recipe,
    state: jax.Array | None,
    x: jax.Array,
    out: Operand | None,
    out_transposed: Operand | None,
    ends: jax.Array | None = None,
) -> tuple[Arrays, Arrays, jax.Array | None]:
    """x is a stack if `out` or `out_transposed` is. `ends` groups its rows."""
    is_stack = any(each and each.stacking.matrices > 1 for each in (out, out_transposed))
    source = stack_of(reading(x), x.shape) if is_stack else reading(x)
    offsets = [] if ends is None else [ends]
    call = Call(QUANTIZE, (source, out, out_transposed, *map(reading, offsets)), recipe)
    written, amax = run_with_scaler(call, [x, *offsets], state)
    return written[1], written[2], amax


def with_amax(state: jax.Array, amax: jax.Array) -> jax.Array:
    return state.at[PENDING].max(amax).at[AGE].add(1)


def intact_or_new(state: jax.Array) -> jax.Array:
    """Forgets a state that no update left as it is, such as the sum of several."""
    return jnp.where(_is_seeded(state) & (state[SCALE] > 0), state, 0)


def gradient_of(amax: jax.Array, length: int) -> jax.Array:
    """What `track` gives as a state's gradient: the amax, between two witnesses.

    A maximum of such gradients is one too. A sum or a product moves the first witness from 1, and
    a mean or a clip parts the second from the amax.
    """
    zeros = jnp.where(False, amax, 0)  # Unlike those of `zeros_like`, they are sharded alike.
    head = jnp.stack([jnp.sign(amax), zeros, amax, _witness(amax)], -1)
    gradient = jnp.pad(head, [(0, 0)] * amax.ndim + [(0, length - HISTORY)])
    # It has the state's shape and dtype. Being weakly typed is all that tells it apart in a trace.
    return convert_element_type_p.bind(gradient, new_dtype=FLOAT32, weak_type=True, sharding=None)


def is_gradient(state: AnyArray) -> bool:
    return isinstance(state, jax.Array) and bool(jax.typeof(state).weak_type)


def _witness(amax: jax.Array) -> jax.Array:
    # It equals the amax only at 1/4, and a clip that low moves the first witness.
    return jnp.sqrt(amax) / 2


@functools.partial(jax.jit, static_argnums=(0, 1))
def end_step(recipe: Recipe, axes: Axes, state: jax.Array, seen: jax.Array | None) -> jax.Array:
    """Takes one state or a stack, and reduces the amaxes over `axes`.

    A gradient that has lost its weak type can come first without being refused. It holds no scale
    that works, so the values tell which argument is which.
    """
    state = state.astype(FLOAT32)
    if recipe.scaling == SCALING_STATIC:
        return state if seen is None else jnp.where(state[..., SCALE, None] == 0, seen, state)
    amax = state[..., PENDING]
    if seen is not None:
        is_swapped = _is_seeded(seen)[..., None]
        state, seen = jnp.where(is_swapped, seen, state), jnp.where(is_swapped, state, seen)
        amax = seen[..., PENDING]
        is_intact = _agree(seen[..., SCALE], 1) & _agree(seen[..., AGE], _witness(amax))
        amax = jnp.fmax(state[..., PENDING], jnp.where(is_intact, amax, 0))
    amax = jax.lax.pmax(amax, axes) if axes else amax
    # A layer whose output passes through `stop_gradient` runs, and yet reports nothing. The library
    # takes this age for frozen, which is as well, since the update has nothing to do.
    age = jnp.where((amax > 0) | (state[..., MULTIPLIER] == 0), 0, _STALE).astype(FLOAT32)
    state = state.at[..., PENDING].set(amax).at[..., AGE].set(age)
    return custom_call(Call(SCALER_UPDATE, (writing(state.shape, FLOAT32),), recipe), state)[0]
