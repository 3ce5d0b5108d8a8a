"""Checks an answer against float64 arithmetic on the same codes and scales."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..problems import block_extent
from .arrays import Array, Arrays

# The largest relative error of rounding once to each dtype.
ROUNDOFF = {
    "bfloat16": 2.0**-8,
    "float16": 2.0**-11,
    "float32": 2.0**-24,
    "e4m3fn": 2.0**-4,
    "e5m2": 2.0**-3,
}
# One element may be this many limits off. The norm alone would hide a few bad ones among millions.
_STRAY = 16
_CHUNK_ELEMENTS = 1 << 24


class WrongAnswerError(Exception):
    pass


def matmul_limit(is_gpu: bool, mode: str, k: int, out_dtype: str) -> float:
    """The numerical contract's limit on normal data, and the output's rounding."""
    if not is_gpu:
        return 1e-5 + ROUNDOFF[out_dtype]
    return (2.6e-3 * max(1, k / 4096) if mode == "fast" else 1e-3) + ROUNDOFF[out_dtype]


def sample_rows(rows: int, most: int) -> Array:
    """All rows of a small matrix; else both ends, and one at random from each equal band."""
    if rows <= most:
        return np.arange(rows)
    edges = np.linspace(0, rows, most + 1).astype(np.int64)
    picks = np.random.default_rng(rows).integers(edges[:-1], edges[1:])
    return np.unique(np.concatenate([[0, rows - 1], picks]))


@dataclass(frozen=True)
class Scaled:
    codes: Array
    scales: Array
    block: str
    format: str = "e4m3fn"

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    def values(self, arrays: Arrays, rows: Array, dtype: str = "float64") -> Array:
        height, width = block_extent(self.block, *self.codes.shape)
        scales = self.scales[arrays.from_numpy(rows // height)]
        if scales.shape[1] > 1:
            scales = scales[:, arrays.from_numpy(np.arange(self.codes.shape[1]) // width)]
        codes = self.codes[arrays.from_numpy(rows)]
        return arrays.cast(arrays.decode(codes, self.format), dtype) * scales

    def dequantized(self, arrays: Arrays) -> Array:
        return self.values(arrays, np.arange(self.codes.shape[0]), "float32")


@dataclass(frozen=True)
class Plain:
    """An operand that is not quantized."""

    array: Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.array.shape[0], self.array.shape[1]

    def values(self, arrays: Arrays, rows: Array) -> Array:
        return arrays.cast(self.array[arrays.from_numpy(rows)], "float64")


class Product:
    """Sampled rows of a @ w.T."""

    def __init__(
        self, arrays: Arrays, a: Scaled | Plain, w: Scaled | Plain, most_rows: int
    ) -> None:
        self._arrays = arrays
        rows = sample_rows(a.shape[0], most_rows)
        self._rows = arrays.from_numpy(rows)
        n, k = w.shape
        shape = (len(rows), n)
        self._exact = arrays.view(arrays.zero_bytes(8 * len(rows) * n), "float64", shape, (n, 1))
        left, step = a.values(arrays, rows), max(1, _CHUNK_ELEMENTS // k)
        for first in range(0, n, step):
            right = w.values(arrays, np.arange(first, min(first + step, n)))
            self._exact[:, first : first + step] = left @ right.T

    def check(self, out: Array, limit: float) -> float:
        if not self._arrays.all_finite(out):
            raise WrongAnswerError("some elements are unwritten or not finite")
        return relative_error(self._arrays.cast(out[self._rows], "float64"), self._exact, limit)


def relative_error(got: Array, exact: Array, limit: float) -> float:
    miss = abs(got - exact)
    typical = math.sqrt(float((exact * exact).mean()))
    error = math.sqrt(float((miss * miss).mean())) / max(typical, 1e-300)
    if not error <= limit:
        raise WrongAnswerError(f"the relative error is {error:.2e}, and the limit {limit:.2e}")
    strays = int((miss > _STRAY * limit * (abs(exact) + typical)).sum())
    if strays:
        raise WrongAnswerError(f"{strays} of the elements checked are far from the right value")
    return error
