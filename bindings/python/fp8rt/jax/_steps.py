"""Custom calls that involve a scaler, as pure functions of its state."""

from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp

from .. import _abi
from .._quantize import Recipe
from ._custom_call import custom_call
from ._description import QUANTIZE, Description, Operand
from ._operands import reading

# An operand's arrays: none if it is absent, else its values and any scales.
Arrays: TypeAlias = tuple[jax.Array, ...]


def run_with_scaler(
    description: Description, arrays: Sequence[jax.Array], state: jax.Array | None
) -> tuple[list[Arrays], jax.Array | None]:
    """Gives each operand's results, and the amax that a delayed scaler saw in this call."""
    if state is not None and description.scaler is not None:
        if description.writes_state:
            # Quantizing never reads the history, so the call's copy of the state leaves it out.
            description = description._replace(scaler=description.scaler._replace(history=1))
            # A checkpoint's state may be NumPy's.
            state = jnp.asarray(state[: _abi.STATE_HISTORY + 1]).at[_abi.STATE_PENDING].set(0)
        arrays = [*arrays, state]
    results = iter(custom_call(description, *arrays))
    written = [
        tuple(next(results) for _ in operand.results) if operand else ()
        for operand in description.operands
    ]
    return written, next(results)[_abi.STATE_PENDING] if description.writes_state else None


def run_quantize(
    recipe: Recipe,
    state: jax.Array | None,
    x: jax.Array,
    out: Operand | None,
    out_transposed: Operand | None,
) -> tuple[Arrays, Arrays, jax.Array | None]:
    description = Description(QUANTIZE, (reading(x), out, out_transposed), recipe)
    (_, written, written_transposed), amax = run_with_scaler(description, [x], state)
    return written, written_transposed, amax
