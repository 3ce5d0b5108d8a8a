"""Quantizes as docs/numerics.md says, with the array library alone."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ..problems import block_counts, block_extent
from .accuracy import Scaled, WrongAnswerError
from .arrays import Array, Arrays
from .cases import LARGEST

# PyTorch multiplies by a reciprocal instead of dividing, which moves a multiplier by a few steps.
_PEER_SLACK = 2.0**-20


def amax_of(values: Array) -> float:
    return float(abs(values).max())


def multiplier_for(amax: Array, format: str) -> Array:
    return np.float32(LARGEST[format]) / np.asarray(amax, np.float32)


class Reference:
    """A matrix's codes and scales. An `amax` or a static `scale` takes the place of its own."""

    def __init__(
        self,
        arrays: Arrays,
        values: Array,
        block: str,
        format: str = "e4m3fn",
        *,
        amax: float | None = None,
        scale: float | None = None,
    ) -> None:
        self._arrays, self._values, self._block, self._format = arrays, values, block, format
        # NumPy does every division, since its own are exact on any device.
        if scale is not None:
            scales = np.full((1, 1), scale, np.float32)
            self.multipliers = 1 / scales
        else:
            amaxes = [[amax]] if amax else arrays.to_numpy(arrays.amax(abs(self._tiles()), (1, 3)))
            self.multipliers = multiplier_for(np.where(amaxes, amaxes, LARGEST[format]), format)
            scales = 1 / self.multipliers
        self.scaled = Scaled(self._codes(1), arrays.from_numpy(scales), block, format)

    def check(self, codes: Array, scales: Array) -> None:
        """fp8rt owes every bit."""
        _refuse_any(scales != self.scaled.scales, "scales")
        _refuse_any(codes != self.scaled.codes, "codes")

    def check_peer(self, codes: Array, scales: Array) -> None:
        """A peer's multiplier may be off in its last bits, and so round a tie the other way."""
        exact = self.scaled.scales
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
        shape = (down * height, across * width)
        image = self._arrays.zero_bytes(4 * shape[0] * shape[1])
        padded = self._arrays.view(image, "float32", shape, (shape[1], 1))
        padded[:rows, :cols] = self._values
        return padded.reshape(down, height, across, width)

    def _codes(self, factor: float) -> Array:
        rows, cols = self._values.shape
        tiles, largest = self._tiles(), LARGEST[self._format]
        tiles *= self._arrays.from_numpy(self.multipliers * np.float32(factor))[:, None, :, None]
        codes = self._arrays.encode(tiles.clip(-largest, largest), self._format)
        return codes.reshape(tiles.shape[0] * tiles.shape[1], -1)[:rows, :cols]


def _refuse_any(wrong: Array, what: str) -> None:
    if wrong.any():
        raise WrongAnswerError(f"{int(wrong.sum())} of the {what} differ from the reference's")
