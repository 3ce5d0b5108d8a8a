"""One call of the C ABI without its addresses, and the attribute that describes it to XLA."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _abi
from .._context import Context
from .._library import call
from .._matrix import _BLOCK_TRANSPOSES, Layout
from .._plan import Plan
from .._quantize import Recipe
from ._handlers import TARGETS, library

_VERSION = 1
_ABSENT, _ARGUMENT, _RESULT = range(3)
QUANTIZE, MATMUL, LINEAR_BACKWARD, SCALER_UPDATE = TARGETS


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Operand(NamedTuple):
    """A tensor that the call reads or, if it has `results`, writes: values, then any scales."""

    layout: Layout
    results: tuple[ArrayType, ...] = ()


class Description(NamedTuple):
    """The call's arrays come in the order of its operands, and any scaler state comes last."""

    target: str
    operands: tuple[Operand | None, ...]
    scaler: Recipe | None = None
    # A matmul's fast_accum, or a layer's recipe.
    option: int = 0

    @property
    def writes_state(self) -> bool:
        """If so, the last argument becomes the last result."""
        return self.scaler is not None and self.scaler.scaling == _abi.SCALING_DELAYED

    def words(self) -> NDArray[np.int64]:
        scaler = self.scaler or Recipe(0, 0)
        words = [_VERSION, TARGETS.index(self.target), self.option, scaler.format, scaler.scaling]
        words += [scaler.margin, scaler.power_of_two, scaler.history]
        words += [scaler.algorithm, scaler.overflow]
        for operand in self.operands:
            if operand is None:
                words += [_ABSENT] + [0] * len(Layout._fields)
            else:
                words += [_RESULT if operand.results else _ARGUMENT, *operand.layout]
        return np.array(words, np.int64)

    def plan(self, context: Context) -> Plan:
        plan, words = Plan(context), self.words()
        call(
            library().fp8rt_xla_plan, context._handle, plan._handle(), words.ctypes.data, words.size
        )
        return plan

    def __str__(self) -> str:
        return self.target


def transposed(layout: Layout) -> Layout:
    return Layout(
        layout.dtype,
        layout.cols,
        layout.rows,
        layout.col_stride,
        layout.row_stride,
        _BLOCK_TRANSPOSES[layout.block],
        layout.scales_col_stride,
        layout.scales_row_stride,
    )
