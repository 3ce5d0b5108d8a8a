"""Checks answers with the array library alone: products against float64, and codes to the bit."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..problems import MX_BLOCK, block_counts, block_extent
from .backends import Array, Backend
from .recipes import LARGEST

# The largest relative error of rounding once to each dtype.
ROUNDOFF = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-24, "e4m3fn": 2**-4, "e5m2": 2**-3}
# One element may be this many limits off. The norm alone would hide a few bad ones among millions.
_OUTLIER = 16
_CHUNK_ELEMENTS = 1 << 24
# PyTorch multiplies by a reciprocal instead of dividing, which moves a multiplier by a few ulps.
_PEER_SLACK = 2.0**-20


class WrongAnswerError(Exception):
    pass


def matmul_limit(backend: Backend, mode: str, k: int, out_dtype: str) -> float:
    """The limit of docs/numerics.md on normal data, and the output's rounding."""
    on_gpu = 2.6e-3 * max(1, k / 4096) if mode == "fast" else 1e-3
    return (on_gpu if backend.is_gpu else 1e-5) + ROUNDOFF[out_dtype]


def checked_rows(backend: Backend) -> int:
    return 1024 if backend.is_gpu and backend.xp is not np else 64


def sample_rows(rows: int, most: int) -> Array:
    """All rows of a small matrix; else both ends, and one at random from each equal band."""
    if rows <= most:
        return np.arange(rows)
    edges = np.linspace(0, rows, most + 1).astype(np.int64)
    picks = np.random.default_rng(rows).integers(edges[:-1], edges[1:])
    return np.unique(np.concatenate([[0, rows - 1], picks]))


def relative_error(got: Array, exact: Array, limit: float) -> float:
    miss = abs(got - exact)
    typical = math.sqrt(float((exact * exact).mean()))
    error = math.sqrt(float((miss * miss).mean())) / max(typical, 1e-300)
    if not error <= limit:
        raise WrongAnswerError(f"the relative error is {error:.2e}, and the limit {limit:.2e}")
    if outliers := int((miss > _OUTLIER * limit * (abs(exact) + typical)).sum()):
        raise WrongAnswerError(f"{outliers} of the elements checked are far from the right value")
    return error


def encode(backend: Backend, values: Array, format: str) -> Array:
    return backend.cast(values, f"float8_{format}").view(backend.xp.uint8)


def amax_of(values: Array) -> float:
    return float(abs(values).max())


def multiplier_for(amax: Array, format: str) -> Array:
    return np.float32(LARGEST[format]) / np.asarray(amax, np.float32)


def mx_multiplier_for(amax: Array, format: str) -> Array:
    """The largest power of two that keeps the amax in range."""
    exponents = np.ceil(np.log2(np.asarray(amax, np.float64) / LARGEST[format]))
    return np.exp2(-exponents).astype(np.float32)


def check_amax(recorded: float, amax: float) -> None:
    if recorded != amax:
        raise WrongAnswerError(f"it recorded an amax of {recorded:g}, but the input's is {amax:g}")


@dataclass(frozen=True)
class Operand:
    """FP8 codes with their scales, or without scales real values."""

    codes: Array
    scales: Array = None
    block: str = "tensor"
    format: str = "e4m3fn"

    def values(self, backend: Backend, rows: Array = None, dtype: str = "float64") -> Array:
        rows = np.arange(self.codes.shape[0]) if rows is None else rows
        codes = self.codes[backend.from_numpy(rows)]
        if self.scales is None:
            return backend.cast(codes, dtype)
        height, width = block_extent(self.block, *self.codes.shape)
        scales = self.scales[backend.from_numpy(rows // height)]
        if scales.shape[1] > 1:
            scales = scales[:, backend.from_numpy(np.arange(codes.shape[1]) // width)]
        return backend.cast(backend.decode(codes, self.format), dtype) * scales


class Product:
    """Sampled rows of a @ w.T."""

    def __init__(self, backend: Backend, a: Operand, w: Operand, *, most_rows: int = 0) -> None:
        rows = sample_rows(a.codes.shape[0], most_rows or checked_rows(backend))
        n, k = w.codes.shape
        self._backend, self._rows = backend, backend.from_numpy(rows)
        self._exact = backend.full((len(rows), n), 0, "float64")
        left, step = a.values(backend, rows), max(1, _CHUNK_ELEMENTS // k)
        for first in range(0, n, step):
            right = w.values(backend, np.arange(first, min(first + step, n)))
            self._exact[:, first : first + step] = left @ right.T

    def check(self, out: Array, limit: float) -> float:
        if not self._backend.xp.isfinite(out).all():
            raise WrongAnswerError("some elements are unwritten or not finite")
        return relative_error(self._backend.cast(out[self._rows], "float64"), self._exact, limit)


class Reference:
    """A matrix's codes and scales. An `amax` or a static `scale` takes the place of its own."""

    def __init__(
        self,
        backend: Backend,
        values: Array,
        block: str,
        format: str = "e4m3fn",
        *,
        amax: float | None = None,
        scale: float | None = None,
    ) -> None:
        self._backend, self._values, self._block, self._format = backend, values, block, format
        # NumPy does every division, since its own are exact on any device.
        if scale is not None:
            scales = np.full((1, 1), scale, np.float32)
            self.multipliers = 1 / scales
        else:
            amaxes = (
                [[amax]] if amax else backend.to_numpy(backend.xp.amax(abs(self._tiles()), (1, 3)))
            )
            choose = mx_multiplier_for if block == MX_BLOCK else multiplier_for
            self.multipliers = choose(np.where(amaxes, amaxes, LARGEST[format]), format)
            scales = 1 / self.multipliers
            if block == MX_BLOCK:
                scales = np.where(amaxes, scales, np.float32(2**-127))
        self.operand = Operand(self._codes(1), backend.from_numpy(scales), block, format)

    def check(self, codes: Array, scales: Array) -> None:
        """fp8rt owes every bit."""
        _refuse_any(scales != self.operand.scales, "scales")
        _refuse_any(codes != self.operand.codes, "codes")

    def check_peer(self, codes: Array, scales: Array) -> None:
        """A peer's multiplier may be off in its last bits, and so round a tie the other way."""
        exact = self.operand.scales
        _refuse_any(~(abs(scales - exact) <= _PEER_SLACK * exact), "scales")
        lowest, highest = self._bounds
        _refuse_any((codes < lowest) | (codes > highest), "codes")

    @cached_property
    def _bounds(self) -> tuple[Array, Array]:
        """Codes of one sign are in the order of their magnitudes."""
        return self._codes(1 - _PEER_SLACK), self._codes(1 + _PEER_SLACK)

    def _tiles(self) -> Array:
        """Float32 values as [blocks down, height, blocks across, width], padded with zeros."""
        rows, cols = self._values.shape
        height, width = block_extent(self._block, rows, cols)
        down, across = block_counts(self._block, rows, cols)
        padded = self._backend.full((down * height, across * width), 0, "float32")
        padded[:rows, :cols] = self._values
        return padded.reshape(down, height, across, width)

    def _codes(self, factor: float) -> Array:
        rows, cols = self._values.shape
        tiles, largest = self._tiles(), LARGEST[self._format]
        tiles *= self._backend.from_numpy(self.multipliers * np.float32(factor))[:, None, :, None]
        codes = encode(self._backend, tiles.clip(-largest, largest), self._format)
        return codes.reshape(tiles.shape[0] * tiles.shape[1], -1)[:rows, :cols]


def _refuse_any(wrong: Array, what: str) -> None:
    if wrong.any():
        raise WrongAnswerError(f"{int(wrong.sum())} of the {what} differ from the reference's")
