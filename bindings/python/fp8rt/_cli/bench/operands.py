"""A problem's random data, and the rotating copies of it that contenders read."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..calls import Layout
from ..problems import ITEM_BYTES, SCALES, Shape, block_counts, ceil_div, round_up
from .accuracy import Product, Scaled
from .arrays import E4M3_MAX, Array, Arrays, Buffer

ROTATE_BYTES = 160 << 20
MAX_COPIES = 2048
_ALIGNMENT = 256

Pair = tuple[int, int]


def copies_for(nbytes: int) -> int:
    """Enough copies that each has left the caches before its next turn."""
    return min(max(2, ceil_div(ROTATE_BYTES, nbytes)), MAX_COPIES)


def rotation_notes(nbytes: int) -> list[str]:
    return ["inputs may stay in cache"] if nbytes * MAX_COPIES < ROTATE_BYTES else []


@dataclass(frozen=True)
class Stack:
    """Copies of a matrix in one buffer."""

    arrays: Arrays
    buffer: Buffer
    dtype: str
    shape: Pair
    strides: Pair
    copies: int

    @staticmethod
    def of(
        arrays: Arrays, values: Array | None, dtype: str, shape: Pair, strides: Pair, copies: int
    ) -> Stack:
        """`values` fills the top left corner of each copy, and zeros fill the rest."""
        size = ITEM_BYTES.get(dtype, 1)
        slot = round_up(size * max(shape[0] * strides[0], shape[1] * strides[1], 1), _ALIGNMENT)
        image = arrays.zero_bytes(slot * copies)
        if values is not None:
            view = arrays.view(image, dtype, (copies, *values.shape), (slot // size, *strides))
            view[...] = values
        return Stack(arrays, arrays.publish(image), dtype, shape, strides, copies)

    @staticmethod
    def output(arrays: Arrays, dtype: str, rows: int, cols: int) -> Stack:
        return Stack.of(arrays, None, dtype, (rows, cols), (cols, 1), 1)

    @staticmethod
    def quantized(arrays: Arrays, layout: Layout) -> tuple[Stack, Stack]:
        """Room for an FP8 output's codes and scales."""
        return (
            Stack.of(arrays, None, "uint8", (layout.rows, layout.cols), layout.strides, 1),
            Stack.of(arrays, None, "float32", layout.scale_counts, layout.scale_strides, 1),
        )

    def address(self, copy: int = 0) -> int:
        return self.buffer.address + copy * (self.buffer.nbytes // self.copies)

    def array(self, copy: int = 0) -> Array:
        return self._view(self.arrays.fetch(self.buffer), copy)

    @cached_property
    def every_array(self) -> list[Array]:
        """The copies of an input, for peers."""
        image = self.arrays.fetch(self.buffer)
        return [self._view(image, copy) for copy in range(self.copies)]

    def poison(self) -> None:
        self.arrays.poison(self.buffer)

    def _view(self, image: Array, copy: int) -> Array:
        slot = self.buffer.nbytes // self.copies
        own = image[copy * slot : (copy + 1) * slot]
        return self.arrays.view(own, self.dtype, self.shape, self.strides)


class Operands:
    """One shape's data. Every scale kind, mode and contender gets the same codes."""

    def __init__(self, arrays: Arrays, shape: Shape, seed: int, checked_rows: int) -> None:
        self.arrays = arrays
        self.shape = shape
        self.nbytes = (shape.m + shape.n) * shape.k
        self.copies = copies_for(self.nbytes)
        self._seed = seed
        self._checked_rows = checked_rows
        self._codes = {
            "a": self._random_codes(shape.m, 2 * seed),
            "w": self._random_codes(shape.n, 2 * seed + 1),
        }
        self._scaled: dict[tuple[str, str], Scaled] = {}
        self._products: dict[str, Product] = {}
        self._stacks: dict[tuple[str, Pair, Pair], Stack] = {}

    def scaled(self, side: str, scales: str) -> Scaled:
        """Side "a" or "w". Scales span a factor of 4, so a misplaced one spoils the answer."""
        if (side, scales) not in self._scaled:
            codes, block = self._codes[side], getattr(SCALES[scales], side)
            generator = np.random.default_rng([self._seed, ord(side)])
            exponents = generator.uniform(-7, -5, block_counts(block, *codes.shape))
            values = self.arrays.from_numpy(np.exp2(exponents).astype(np.float32))
            self._scaled[side, scales] = Scaled(codes, values, block)
        return self._scaled[side, scales]

    def product(self, scales: str) -> Product:
        if scales not in self._products:
            a, w = self.scaled("a", scales), self.scaled("w", scales)
            self._products[scales] = Product(self.arrays, a, w, self._checked_rows)
        return self._products[scales]

    def codes(self, side: str, shape: Pair, strides: Pair) -> Stack:
        """Contenders that ask for the same layout read the very same memory."""
        key = (side, shape, strides)
        if key not in self._stacks:
            codes = self._codes[side]
            self._stacks[key] = Stack.of(self.arrays, codes, "uint8", shape, strides, self.copies)
        return self._stacks[key]

    def scales(self, side: str, scales: str, shape: Pair, strides: Pair) -> Stack:
        values = self.scaled(side, scales).scales
        return Stack.of(self.arrays, values, "float32", shape, strides, self.copies)

    def _random_codes(self, rows: int, seed: int) -> Array:
        values = self.arrays.normal((rows, self.shape.k), seed)
        values *= E4M3_MAX / max(float(values.max()), -float(values.min()))
        return self.arrays.encode(values, "e4m3fn")
