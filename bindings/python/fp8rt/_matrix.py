"""An array as the library sees it: a layout, addresses, and what keeps the memory alive."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _abi
from ._arguments import BLOCKS, FORMATS, NUMPY_DTYPES, refuse
from ._context import Context
from ._library import Handle, call, lib

if TYPE_CHECKING:
    from ._place import Place

ALIGNMENT = 256
_REMEMBERED_LAYOUTS = 4096

# Rows and columns under one scale, where 0 is all of them.
_BLOCK_SIZES = {
    _abi.BLOCK_TENSOR: (0, 0),
    _abi.BLOCK_ROW: (1, 0),
    _abi.BLOCK_COLUMN: (0, 1),
    _abi.BLOCK_1X128: (1, 128),
    _abi.BLOCK_128X1: (128, 1),
    _abi.BLOCK_128X128: (128, 128),
}
_BLOCK_TRANSPOSES = {
    block: other
    for block, size in _BLOCK_SIZES.items()
    for other, other_size in _BLOCK_SIZES.items()
    if size == other_size[::-1]
}


class Layout(NamedTuple):
    """The fields of `fp8rt_tensor_desc` that do not depend on where the memory is."""

    dtype: int
    rows: int
    cols: int
    row_stride: int
    col_stride: int
    block: int = 0
    scales_row_stride: int = 0
    scales_col_stride: int = 0


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def scales_shape(rows: int, cols: int, block: int) -> tuple[int, int]:
    down, across = _BLOCK_SIZES[block]
    return -(-rows // down) if down else 1, -(-cols // across) if across else 1


@functools.lru_cache(_REMEMBERED_LAYOUTS)
def dense_layout(dtype: int, shape: tuple[int, ...]) -> Layout:
    rows, cols = matrix_shape(shape)
    return Layout(dtype, rows, cols, cols, 1)


@functools.lru_cache(_REMEMBERED_LAYOUTS)
def folded_layout(dtype: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout | None:
    """The layout with leading dimensions as rows, if one stride can step through them all."""
    rows, cols = matrix_shape(shape)
    if rows * cols == 0 or not shape:
        return dense_layout(dtype, shape)
    leading = [pair for pair in zip(shape[:-1], strides, strict=False) if pair[0] != 1]
    for (_, outer), (size, inner) in itertools.pairwise(leading):
        if outer != size * inner:
            return None
    col_stride = strides[-1] if cols > 1 else 1
    return Layout(dtype, rows, cols, leading[-1][1] if leading else cols, col_stride)


@functools.lru_cache(_REMEMBERED_LAYOUTS)
def aligned_layout(
    dtype: int, shape: tuple[int, ...], block: int, order: int = _abi.LAYOUT_ROW_MAJOR
) -> tuple[Layout, int, int]:
    """The layout that kernels read fastest, its scales' offset, and the bytes of both."""
    rows, cols = matrix_shape(shape)
    desc = _abi.TensorDesc(dtype=dtype, rows=rows, cols=cols, block=block, layout=order)
    size, scales_size = ctypes.c_uint64(), ctypes.c_uint64()
    call(lib.tensor_lay_out, desc, size, scales_size)
    offset = -(-size.value // ALIGNMENT) * ALIGNMENT
    layout = Layout(*(getattr(desc, field) for field in Layout._fields))
    return layout, offset, max(offset + scales_size.value, 1)


class Matrix:
    """A matrix in a place's memory. It holds no handle, so any context of its device can use it."""

    __slots__ = (
        "address",
        "addresses",
        "key",
        "layout",
        "owner",
        "place",
        "scales_address",
        "shape",
        "streams",
        "writable",
    )

    def __init__(
        self,
        place: Place,
        shape: tuple[int, ...],
        layout: Layout,
        address: int,
        scales_address: int,
        owner: Any,
        writable: bool = True,
        streams: set[int] | None = None,
    ) -> None:
        self.place = place
        self.shape = shape  # before folding
        self.layout = layout
        self.address = address
        self.scales_address = scales_address
        self.addresses = (address, scales_address)
        self.owner = owner
        self.writable = writable
        # For memory that only fp8rt can reach, the streams on which its allocator expects work.
        self.streams = streams
        # All that a call's checks see. Alignment decides which operands are repacked, and so how
        # large the workspace is.
        self.key = (place, shape, layout, address % ALIGNMENT, scales_address % ALIGNMENT)

    def share_with(self, stream: int) -> None:
        """Tells the allocator of work on its place's current stream, which is not in `streams`."""
        assert self.streams is not None
        self.place.share(self.owner)
        self.streams.add(stream)

    def view(
        self, shape: tuple[int, ...], layout: Layout, offset: int = 0, scales_offset: int = 0
    ) -> Matrix:
        return Matrix(
            self.place,
            shape,
            layout,
            self.address + offset,
            self.scales_address + scales_offset,
            self.owner,
            self.writable,
            self.streams,
        )

    def transposed(self) -> Matrix:
        dtype, rows, cols, down, across, block, scales_down, scales_across = self.layout
        block = _BLOCK_TRANSPOSES[block]
        layout = Layout(dtype, cols, rows, across, down, block, scales_across, scales_down)
        return self.view((cols, rows), layout)

    def sliced(self, index: object) -> Matrix:
        """A range of the first dimension."""
        try:
            start, stop, step = index.indices(self.shape[0])  # type: ignore[attr-defined]
        except (AttributeError, IndexError, TypeError, ValueError):
            step = 0
        if step != 1 or len(self.shape) < 2:
            raise refuse("the index", index, "a range of a matrix's rows, such as [2:5]")
        layout = self.layout
        shape = (max(stop - start, 0), *self.shape[1:])
        first = start * math.prod(shape[1:-1]) if shape[0] else 0
        height = _BLOCK_SIZES[layout.block][0]
        if height and first % height:
            rule = f"a multiple of {height} with blocks of {BLOCKS[layout.block]}"
            raise refuse("the first row", first, rule)
        return self.view(
            shape,
            layout._replace(rows=matrix_shape(shape)[0]),
            first * layout.row_stride * NUMPY_DTYPES[layout.dtype].itemsize,
            first // height * layout.scales_row_stride * 4 if height else 0,
        )

    def codes(self) -> Matrix:
        """An FP8 matrix's bytes, without their scales."""
        layout = Layout(_abi.UINT8, *self.layout[1:5])
        return self.view(self.shape, layout, 0, -self.scales_address)

    def scales(self) -> Matrix:
        _, rows, cols, _, _, block, down, across = self.layout
        shape = scales_shape(rows, cols, block)
        layout = Layout(_abi.FLOAT32, *shape, down, across)
        return self.view(shape, layout, self.scales_address - self.address, -self.scales_address)

    def wrap(self, context: Context) -> Handle:
        """A borrowing handle, or a placeholder as well aligned if the memory is elsewhere."""
        desc = _abi.TensorDesc(**self.layout._asdict(), layout=_abi.LAYOUT_BROADCAST)
        if self.layout.dtype in FORMATS.values():
            desc.scales_layout = _abi.LAYOUT_BROADCAST
        if self.place.device == context.device:
            desc.address, desc.scales_address = self.address, self.scales_address
        else:
            desc.alignment = math.gcd(self.address, ALIGNMENT)
        return Handle(lib.tensor_destroy, lib.tensor_wrap, context._handle, desc)
