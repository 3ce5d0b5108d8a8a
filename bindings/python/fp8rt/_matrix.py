"""An array as the library sees it: a layout, addresses, and the place that its memory is in."""

from __future__ import annotations

import abc
import ctypes
import itertools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from . import _abi
from ._arguments import AnyArray, refuse
from ._context import Context
from ._dtypes import BLOCK_TRANSPOSES, BLOCKS, DTYPES, NUMPY_DTYPES, BlockTraits, scales_shape
from ._errors import Error
from ._library import Handle, call, lib
from ._streams import current_stream

ALIGNMENT = 256
# GPUs read an operand in place only if its address and its pitch are multiples of this.
GPU_ALIGNMENT = 16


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

    @property
    def is_fp8(self) -> bool:
        return DTYPES[self.dtype].kind == "fp8"

    @property
    def block_traits(self) -> BlockTraits:
        """The block's height and length, and its scale's dtype."""
        return BLOCKS[self.block]

    @property
    def scales_shape(self) -> tuple[int, int]:
        return scales_shape(self.rows, self.cols, self.block)

    @property
    def order(self) -> int:
        by_column = self.row_stride == 1 and self.col_stride != 1
        return _abi.LAYOUT_COLUMN_MAJOR if by_column else _abi.LAYOUT_ROW_MAJOR

    def transposed(self) -> Layout:
        dtype, rows, cols, down, across, block, scales_down, scales_across = self
        block = BLOCK_TRANSPOSES[block]
        return Layout(dtype, cols, rows, across, down, block, scales_across, scales_down)


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def dense_layout(dtype: int, shape: tuple[int, ...]) -> Layout:
    rows, cols = matrix_shape(shape)
    return Layout(dtype, rows, cols, cols, 1)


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


def aligned_layout(
    dtype: int, shape: tuple[int, ...], block: int, order: int = _abi.LAYOUT_ROW_MAJOR
) -> tuple[Layout, int, int]:
    """The layout that kernels read fastest, its scales' offset, and the bytes of both."""
    rows, cols = matrix_shape(shape)
    desc = _abi.TensorDesc(dtype=dtype, rows=rows, cols=cols, block=block, layout=order)
    size, scales_size = ctypes.c_uint64(), ctypes.c_uint64()
    call(lib.tensor_lay_out, desc, size, scales_size)
    offset = round_up(size.value, ALIGNMENT)
    layout = Layout(*(getattr(desc, field) for field in Layout._fields))
    return layout, offset, max(offset + scales_size.value, 1)


class Matrix:
    """A matrix in a place's memory. It holds no handle, so any context of its device can use it."""

    __slots__ = ("address", "layout", "original", "owner", "place", "read_only", "scales", "shape")

    def __init__(
        self,
        place: Place,
        shape: tuple[int, ...],
        layout: Layout,
        address: int,
        scales: int = 0,
        owner: Any = None,
        read_only: str = "",
    ) -> None:
        self.place = place
        self.shape = shape  # before folding
        self.layout = layout
        self.address = address
        self.scales = scales  # their address
        self.owner = owner
        self.read_only = read_only  # why, if it is
        self.original: Any = None  # the user's value, if this is a copy of it

    def at(self, place: Place, address: int, scales: int, owner: Any = None) -> Matrix:
        return Matrix(place, self.shape, self.layout, address, scales, owner)

    def view(self, shape: tuple[int, ...], layout: Layout) -> Matrix:
        addresses = self.address, self.scales if layout.is_fp8 else 0
        return Matrix(self.place, shape, layout, *addresses, self.owner, self.read_only)

    def transposed(self) -> Matrix:
        return self.view((self.layout.cols, self.layout.rows), self.layout.transposed())

    def sliced(self, index: object) -> Matrix:
        """A range of the first dimension."""
        try:
            start, stop, step = index.indices(self.shape[0])  # type: ignore[attr-defined]
        except (AttributeError, IndexError, TypeError, ValueError):
            step = 0
        if step != 1 or len(self.shape) < 2:
            raise refuse("the index", index, "a range of a matrix's rows, such as [2:5]")
        layout, shape = self.layout, (max(stop - start, 0), *self.shape[1:])
        first, rows = start * math.prod(shape[1:-1]) if shape[0] else 0, matrix_shape(shape)[0]
        view = self.view(shape, layout._replace(rows=rows))
        view.address += first * layout.row_stride * NUMPY_DTYPES[layout.dtype].itemsize
        if not layout.is_fp8 or rows in (0, layout.rows):
            return view
        block, height, _, scale_dtype = layout.block_traits
        if height and first % height:
            raise refuse("the first row", first, f"a multiple of {height} with blocks of {block}")
        if height:
            step = layout.scales_row_stride * NUMPY_DTYPES[scale_dtype].itemsize
            view.scales += first // height * step
        if not height or (rows % height and first + rows < layout.rows):
            view.read_only = "it shares a scale with rows outside it; write whole blocks"
        return view

    def codes_view(self) -> Matrix:
        """An FP8 matrix's bytes, without their scales."""
        return self.view(self.shape, Layout(_abi.UINT8, *self.layout[1:5]))

    def scales_view(self) -> Matrix:
        shape, dtype = self.layout.scales_shape, self.layout.block_traits.scale_dtype
        layout = Layout(dtype, *shape, *self.layout[6:])
        return Matrix(self.place, shape, layout, self.scales, 0, self.owner)

    def scaled_by(self, scales: Matrix, format: int, block: int) -> Matrix:
        """The inverse of those two: codes and their scales as one FP8 matrix."""
        layout = Layout(format, *self.layout[1:5], block, *scales.layout[3:5])
        return Matrix(self.place, self.shape, layout, self.address, scales.address)

    def shaped(self, name: str, shape: tuple[int, int]) -> Matrix:
        """The matrix in that shape, where a vector may stand for a column."""
        if self.layout[1:3] == shape:
            return self
        if len(self.shape) == 1 and self.layout[1:3] == shape[::-1]:
            return self.transposed()
        raise Error(f"{name} has shape {list(self.shape)}, but must have shape {list(shape)}")

    def wrap(self, context: Context) -> Handle:
        """A borrowing handle, or a placeholder as well aligned if the memory is elsewhere."""
        desc = _abi.TensorDesc(**self.layout._asdict(), layout=_abi.LAYOUT_BROADCAST)
        if self.layout.is_fp8:
            desc.scales_layout = _abi.LAYOUT_BROADCAST
        if self.place.device == context.device:
            desc.address, desc.scales_address = self.address, self.scales
        else:
            desc.alignment = math.gcd(self.address, ALIGNMENT)
        return Handle(lib.tensor_destroy, lib.tensor_wrap, context._handle, desc)


class Wrapper:
    """The base of `Array` and `Quantized`."""

    __slots__ = ("__weakref__", "_matrix")

    def __init__(self, matrix: Matrix) -> None:
        """Internal: use `Array.empty`, `Array.from_numpy`, `quantize` or `from_codes`."""
        if type(matrix) is not Matrix:
            raise Error("use Array.empty, Array.from_numpy, quantize or from_codes to make one")
        self._matrix = matrix

    @property
    def shape(self) -> tuple[int, ...]:
        return self._matrix.shape

    @property
    def device(self) -> str:
        return self._matrix.place.device


class Memory:
    """The owner of a `Quantized`'s arrays, and the record of their use that its views share."""

    def __init__(self, place: Place, arrays: tuple[Any, ...], streams: set[int]) -> None:
        self.place = place
        self.arrays = arrays
        self.streams = streams  # those on which the allocator expects work
        self.writes = 0
        self.origin: Any = None  # stands for the values in the framework's autograd graph
        self.tracked: set[tuple[int, Layout]] = set()  # the views whose values it stands for

    def share(self) -> None:
        """Keeps the memory from reuse, once freed, until the current stream is done."""

    def version(self) -> int:
        return self.writes


class Place(abc.ABC):
    """One framework on one device. It allocates that framework's arrays and knows its streams."""

    framework: ClassVar[str]
    memory: ClassVar[type[Memory]] = Memory
    # Workspace comes from the framework's allocator, which reuses it only in the stream's order.
    lends_workspace: ClassVar[bool] = False
    # That allocator sets aside what a captured graph uses.
    allocates_for_graphs: ClassVar[bool] = False
    # Every call waits for the device before it returns.
    synchronous: ClassVar[bool] = False
    # The library owns the memory, and waits for every stream before freeing it.
    owned_by_library: ClassVar[bool] = False

    address_of: Callable[[Any], int]

    def __init__(self, device: str) -> None:
        self.device = device
        # On a GPU, alignment decides which operands are repacked, and so the workspace's size.
        self.alignment = 4 if device == "cpu" else ALIGNMENT

    def request(self, shape: tuple[int, ...], dtype: int) -> tuple[Any, ...]:
        """The allocator's arguments for an uninitialized row-major array."""
        return shape, dtype

    @abc.abstractmethod
    def allocator(self) -> Callable[..., Any]: ...

    @abc.abstractmethod
    def on(self, device: str) -> Place:
        """The nearest kind of place on another device."""

    def stream(self) -> int:
        return current_stream(self.device)

    def is_capturing(self) -> bool:
        """Whether the framework is capturing a graph of its own on the stream."""
        return False

    def copy(self, array: AnyArray) -> AnyArray:
        return array.copy(order="C")

    def publish(self, array: Any) -> AnyArray:
        """What the user gets for an allocated array once it is written."""
        return array

    def translate(self, error: Error) -> Exception:
        """The error as the framework's users expect it."""
        return error

    def mark_written(self, array: AnyArray) -> None:  # noqa: B027
        """Tells the framework that a call has changed one of the user's arrays."""

    def is_tracked(self, array: object) -> bool:
        """Whether the framework is recording derivatives with respect to the array."""
        return False

    def refuse_gradient(self, result: AnyArray, sources: list[AnyArray]) -> AnyArray:
        """Makes differentiating `result`, or a stand-in if it is None, raise an error."""
        raise NotImplementedError

    def dense(self, shape: tuple[int, ...], dtype: int) -> Matrix:
        array = self.allocator()(*self.request(shape, dtype))
        return Matrix(self, shape, dense_layout(dtype, shape), self.address_of(array), 0, array)

    def adopt(self, array: Any, shape: tuple[int, ...], layout: Layout, offset: int) -> Matrix:
        """The FP8 matrix in a new array of bytes, with its scales at `offset`."""
        address, memory = self.address_of(array), self.memory(self, (array,), {self.stream()})
        return Matrix(self, shape, layout, address, address + offset, memory)
