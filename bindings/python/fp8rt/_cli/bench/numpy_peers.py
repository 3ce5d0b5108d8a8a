"""NumPy's ways to do the same work on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import ml_dtypes
import numpy as np

from ..problems import block_counts, block_extent
from .accuracy import Scaled
from .arrays import E4M3_MAX, Array
from .cases import Case
from .operands import Operands, copies_for
from .timing import Contender


def _matmul(
    operands: Operands, scales: str, limit: float, calls: Callable[[Array], list[partial[Array]]]
) -> Contender:
    out = np.empty((operands.shape.m, operands.shape.n), np.float32)
    return Contender(
        list(calls(out)),
        partial(out.fill, np.nan),
        lambda: operands.product(scales).check(out, limit),
    )


def float32_matmul(operands: Operands, scales: str, limit: float) -> Contender:
    """The BLAS on operands that were dequantized beforehand, outside the timing."""
    a, w = (operands.scaled(side, scales).dequantized(operands.arrays) for side in "aw")
    copies = range(copies_for(4 * operands.nbytes))
    return _matmul(
        operands,
        scales,
        limit,
        lambda out: [partial(np.matmul, a.copy(), w.copy().T, out=out) for _ in copies],
    )


def ml_dtypes_matmul(operands: Operands, scales: str, limit: float) -> Contender:
    """The same inputs as fp8rt gets, so dequantizing is inside the timing."""

    def dequantize(x: Scaled) -> Array:
        values = x.codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        values *= _spread(x.scales, x.block, values.shape)
        return values

    def multiply(a: Scaled, w: Scaled, out: Array) -> Array:
        return np.matmul(dequantize(a), dequantize(w).T, out=out)

    def copy(side: str) -> Scaled:
        x = operands.scaled(side, scales)
        return Scaled(x.codes.copy(), x.scales.copy(), x.block)

    copies = range(operands.copies)
    return _matmul(
        operands,
        scales,
        limit,
        lambda out: [partial(multiply, copy("a"), copy("w"), out) for _ in copies],
    )


def ml_dtypes_quantize(
    x: Array, case: Case, multiplier: Array = None
) -> tuple[list[tuple[Array, Array]], Array]:
    """Each output's codes and scales, and then a delayed scaler's amax."""
    values = x.astype(np.float32, copy=False)
    outputs = [_quantize(values, case.block, multiplier)]
    if case.transposed and case.block in ("row", "1x128"):
        outputs.append(_quantize(np.ascontiguousarray(values.T), case.block, None))
    elif case.transposed:
        codes, scales = outputs[0]
        outputs.append((np.ascontiguousarray(codes.T), scales.T))
    return outputs, np.abs(values).max() if case.scaling == "delayed" else None


def _quantize(values: Array, block: str, multiplier: Array) -> tuple[Array, Array]:
    if multiplier is None:
        multipliers = np.float32(E4M3_MAX) / _amaxes(values, block)
    else:
        multipliers = multiplier.reshape(1, 1)
    scaled = values * _spread(multipliers, block, values.shape)
    codes = np.clip(scaled, -E4M3_MAX, E4M3_MAX, out=scaled).astype(ml_dtypes.float8_e4m3fn)
    return codes, 1 / multipliers


def _amaxes(x: Array, block: str) -> Array:
    (height, width), (down, across) = block_extent(block, *x.shape), block_counts(block, *x.shape)
    magnitudes = np.abs(x)
    if (down * height, across * width) != x.shape:
        padding = ((0, down * height - x.shape[0]), (0, across * width - x.shape[1]))
        magnitudes = np.pad(magnitudes, padding)
    return magnitudes.reshape(down, height, across, -1).max((1, 3))


def _spread(scales: Array, block: str, shape: tuple[int, int]) -> Array:
    """Scales in a shape that broadcasts over their matrix."""
    for axis, extent in enumerate(block_extent(block, *shape)):
        if extent > 1 and scales.shape[axis] > 1:
            scales = scales.repeat(extent, axis)
    return scales[: shape[0], : shape[1]]
