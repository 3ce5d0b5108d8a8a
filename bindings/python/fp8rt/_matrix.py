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


class Stacking(NamedTuple):
    """What makes a stack or a padded transpose more than its `Layout`, which is of one matrix."""

    matrices: int = 1
    matrix_stride: int = 0
    scales_matrix_stride: int = 0
    scales_groups: int = 0
    # Of a padded transpose, T. The fields before it are those of `fp8rt_tensor_desc`.
    total_rows: int | None = None

    def fields(self) -> dict[str, Any]:
        return dict(zip(self._fields[:-1], self, strict=False))


SINGLE = Stacking()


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
    return aligned_stack(dtype, shape, block, order, SINGLE)[:3]


def aligned_stack(
    dtype: int, shape: tuple[int, ...], block: int, order: int, like: Stacking
) -> tuple[Layout, int, int, Stacking]:
    """The same with the stacking, for as many matrices and groups as `like` has."""
    rows, cols = shape[-2:] if like.matrices > 1 else matrix_shape(shape)
    desc = _abi.TensorDesc(dtype=dtype, rows=rows, cols=cols, block=block, layout=order)
    desc.matrices, desc.scales_groups = like.matrices, like.scales_groups
    size, scales_size = ctypes.c_uint64(), ctypes.c_uint64()
    call(lib.tensor_lay_out, desc, size, scales_size)
    offset = round_up(size.value, ALIGNMENT)
    layout = Layout(*(getattr(desc, field) for field in Layout._fields))
    stacking = like._replace(
        matrix_stride=desc.matrix_stride, scales_matrix_stride=desc.scales_matrix_stride
    )
    return layout, offset, max(offset + scales_size.value, 1), stacking


class Matrix:
    """A matrix in a place's memory. It holds no handle, so any context of its device can use it."""

    __slots__ = (
        "address",
        "layout",
        "original",
        "owner",
        "place",
        "read_only",
        "scales",
        "shape",
        "stacking",
    )

    def __init__(
        self,
        place: Place,
        shape: tuple[int, ...],
        layout: Layout,
        address: int,
        scales: int = 0,
        owner: Any = None,
        read_only: str = "",
        stacking: Stacking = SINGLE,
    ) -> None:
        self.place = place
        self.shape = shape  # before folding
        self.layout = layout
        self.address = address
        self.scales = scales  # their address
        self.owner = owner
        self.read_only = read_only  # why, if it is
        self.stacking = stacking
        self.original: Any = None  # the user's value, if this is a copy of it

    def at(self, place: Place, address: int, scales: int, owner: Any = None) -> Matrix:
        return Matrix(place, self.shape, self.layout, address, scales, owner, "", self.stacking)

    @property
    def is_stack(self) -> bool:
        return self.stacking.matrices > 1

    def view(self, shape: tuple[int, ...], layout: Layout, stacking: Stacking = SINGLE) -> Matrix:
        addresses = self.address, self.scales if layout.is_fp8 else 0
        return Matrix(self.place, shape, layout, *addresses, self.owner, self.read_only, stacking)

    def transposed(self) -> Matrix:
        if self.is_stack:
            raise Error(
                "a stack's matrices have their own scales, so they do not fold into one to "
                "transpose; use mT, or quantize with stack=False"
            )
        shape = self.layout.cols, self.layout.rows
        return self.view(shape, self.layout.transposed(), self.stacking)

    def stacked(self, name: str) -> Matrix:
        """The view whose matrices are the last two dimensions."""
        if self.is_stack or len(self.shape) < 3:
            return self
        layout, count, rows = self.layout, math.prod(self.shape[:-2]), self.shape[-2]
        if count == 0:
            raise Error(f"{name} has shape {list(self.shape)}, but a stack needs a matrix")
        if count == 1:
            return self
        height = layout.block_traits.rows
        if height and rows % height:
            raise Error(
                f"{name} has shape {list(self.shape)}, and blocks of {height} rows that span its "
                "matrices; quantize it with stack=True"
            )
        scales_stride = rows // height * layout.scales_row_stride if height else 0
        stacking = Stacking(count, rows * layout.row_stride, scales_stride)
        return self.view(self.shape, layout._replace(rows=rows), stacking)

    def stacked_like(self, other: Matrix) -> Matrix:
        return self.stacked("out") if other.is_stack else self

    def each_transposed(self, name: str) -> Matrix:
        stack = self.stacked(name)
        shape = *self.shape[:-2], stack.layout.cols, stack.layout.rows
        return stack.view(shape, stack.layout.transposed(), stack.stacking)

    def sliced(self, index: object) -> Matrix:
        """A range of the first dimension."""
        try:
            start, stop, step = index.indices(self.shape[0])  # type: ignore[attr-defined]
        except (AttributeError, IndexError, TypeError, ValueError):
            step = 0
        if step != 1 or len(self.shape) < 2:
            raise refuse("the index", index, "a range of a matrix's rows, such as [2:5]")
        layout, shape = self.layout, (max(stop - start, 0), *self.shape[1:])
        if self.stacking != SINGLE:
            return self._range_of_stack(start, shape)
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

    def _range_of_stack(self, start: int, shape: tuple[int, ...]) -> Matrix:
        if not self.is_stack or not shape[0]:
            raise Error("a stack's range needs a matrix, and a padded transpose has no ranges")
        layout, (_, stride, scales_stride, *_) = self.layout, self.stacking
        first, count = start * math.prod(shape[1:-2]), math.prod(shape[:-2])
        view = self.view(
            shape, layout, Stacking(count, stride, scales_stride) if count > 1 else SINGLE
        )
        view.address += first * stride * NUMPY_DTYPES[layout.dtype].itemsize
        view.scales += (
            first * scales_stride * NUMPY_DTYPES[layout.block_traits.scale_dtype].itemsize
        )
        if not scales_stride and shape != self.shape:
            view.read_only = "it shares its scales with matrices outside it"
        return view

    def codes_view(self) -> Matrix:
        """An FP8 matrix's bytes, without their scales."""
        return self.view(
            self.shape, Layout(_abi.UINT8, *self.layout[1:5]), Stacking(*self.stacking[:2])
        )

    def scales_view(self) -> Matrix:
        (down, across), traits = self.layout.scales_shape, self.layout.block_traits
        count, _, stride, groups, _ = self.stacking
        if groups:
            down, across = (down, groups) if traits.rows else (groups, across)
        shape = (*self.shape[:-2], down, across) if self.is_stack else (down, across)
        layout = Layout(traits.scale_dtype, down, across, *self.layout[6:])
        return Matrix(
            self.place, shape, layout, self.scales, 0, self.owner, "", Stacking(count, stride)
        )

    def scaled_by(self, scales: Matrix, format: int, block: int) -> Matrix:
        """The inverse of those two: codes and their scales as one FP8 matrix."""
        layout = Layout(format, *self.layout[1:5], block, *scales.layout[3:5])
        stacking = self.stacking._replace(scales_matrix_stride=scales.stacking.matrix_stride)
        return Matrix(
            self.place, self.shape, layout, self.address, scales.address, None, "", stacking
        )

    def shaped(self, name: str, shape: tuple[int, int]) -> Matrix:
        """The matrix in that shape, where a vector may stand for a column."""
        if self.layout[1:3] == shape:
            return self
        if len(self.shape) == 1 and self.layout[1:3] == shape[::-1]:
            return self.transposed()
        raise Error(f"{name} has shape {list(self.shape)}, but must have shape {list(shape)}")

    def wrap(self, context: Context) -> Handle:
        """A borrowing handle, or a placeholder as well aligned if the memory is elsewhere."""
        desc = _abi.TensorDesc(
            **self.layout._asdict(), **self.stacking.fields(), layout=_abi.LAYOUT_BROADCAST
        )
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

    def adopt(
        self,
        array: Any,
        shape: tuple[int, ...],
        layout: Layout,
        offset: int,
        stacking: Stacking = SINGLE,
    ) -> Matrix:
        """The FP8 matrix in a new array of bytes, with its scales at `offset`."""
        address, memory = self.address_of(array), self.memory(self, (array,), {self.stream()})
        return Matrix(self, shape, layout, address, address + offset, memory, "", stacking)
