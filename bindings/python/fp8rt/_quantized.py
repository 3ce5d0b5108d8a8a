"""FP8 matrices with their scales."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import _abi
from ._arguments import (
    BLOCKS,
    DTYPE_NAMES,
    FLOATS,
    FORMATS,
    ORDERS,
    AnyArray,
    Block,
    DTypeLike,
    block_code,
    choice,
    dtype_code,
    flag,
)
from ._context import Context, DeviceLike
from ._errors import Error
from ._frameworks import as_float32, as_matrix, as_output, deliver, place_of, shaped
from ._launch import check_device, launch
from ._matrix import Layout, Matrix, matrix_shape, scales_shape
from ._operations import COPY, DEQUANTIZE
from ._place import Place, download, upload

# GPUs read an operand in place only if its address and its pitch are multiples of this.
_GPU_ALIGNMENT = 16


class Quantized:
    """FP8 codes and their scales, where `real = code * scale`.

    It stays on its input's device and remembers that input's framework. Blocks lie over the matrix
    whose rows are all the leading dimensions.
    """

    __slots__ = ("__weakref__", "_matrix", "_transpose")

    def __init__(self, matrix: Matrix) -> None:
        """Internal: use `quantize` or `from_codes`."""
        if type(matrix) is not Matrix:
            raise Error("make a Quantized with fp8rt.quantize or fp8rt.from_codes")
        self._matrix = matrix
        self._transpose: Quantized | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self._matrix.shape

    @property
    def format(self) -> str:
        return DTYPE_NAMES[self._matrix.layout.dtype]

    @property
    def block(self) -> Block:
        return BLOCKS[self._matrix.layout.block]

    @property
    def device(self) -> str:
        return self._matrix.place.device

    @property
    def T(self) -> Quantized:  # noqa: N802
        """A view of the transposed matrix, block and scales included."""
        if self._transpose is None:
            self._transpose = Quantized(self._matrix.transposed())
        return self._transpose

    def __getitem__(self, rows: slice) -> Quantized:
        """A view of a range of the first dimension."""
        return Quantized(self._matrix.sliced(rows))

    def codes(self) -> NDArray[np.uint8]:
        """A NumPy copy of the bytes, in the input's shape. It waits for the stream."""
        return download(self._matrix.codes())

    def scales(self) -> NDArray[np.float32]:
        """A NumPy copy of the scales, as [blocks down, blocks across]. It waits for the stream."""
        return download(self._matrix.scales())

    def arrays(self) -> tuple[AnyArray, AnyArray]:
        """`codes()` and `scales()` as row-major copies on the device, in the input's framework."""
        place = self._matrix.place
        copies = []
        for part in (self._matrix.codes(), self._matrix.scales()):
            copy = place.dense(part.shape, part.layout.dtype)
            launch(COPY, place, (part, copy))
            copies.append(deliver(copy, None))
        return copies[0], copies[1]

    def dequantize(self, dtype: DTypeLike = None, *, out: AnyArray = None) -> AnyArray:
        """The real values, as float32 unless `dtype` or `out` says otherwise."""
        matrix = self._matrix
        code = None if dtype is None else dtype_code("dtype", dtype, FLOATS)
        if out is None:
            result = matrix.place.dense(matrix.shape, code or _abi.FLOAT32)
        else:
            result = as_output("out", out, matrix.shape)
            check_agrees("dtype", code, result.layout.dtype, DTYPE_NAMES)
        launch(DEQUANTIZE, matrix.place, (matrix, result))
        return deliver(result, out)

    def packed(self, order: Literal["row_major", "column_major"] | None = None) -> Quantized:
        """A copy in the aligned layout, which GPUs read in place if K is its contiguous dimension.

        By default the contiguous dimension stays the same.
        """
        matrix, layout = self._matrix, self._matrix.layout
        code = _order_of(layout) if order is None else choice("order", order, ORDERS)
        copy = matrix.place.quantized(matrix.shape, layout.dtype, layout.block, code)
        launch(COPY, matrix.place, (matrix, copy))
        return Quantized(copy)

    def as_fnuz(self) -> Quantized:
        """An e4m3fn matrix's exact values in e4m3fnuz, which MI300 multiplies. Scales double."""
        matrix, layout = self._matrix, self._matrix.layout
        if layout.dtype != _abi.E4M3FN:
            raise Error(f"the format is {self.format}, but only e4m3fn converts exactly to fnuz")
        copy = matrix.place.quantized(matrix.shape, _abi.E4M3FNUZ, layout.block, _order_of(layout))
        launch(COPY, matrix.place, (matrix, copy))
        return Quantized(copy)

    def to(self, device: DeviceLike) -> Quantized:
        """Itself if it is on that device, or else an aligned copy there, made through the host.

        What came from NumPy gives `Array`s on a GPU.
        """
        name = Context.current(device).device
        if name == self.device:
            return self
        return _filled(
            self._matrix.place.on(name), self._matrix.layout, self.codes(), self.scales()
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Quantized:
        return self.packed()

    def __copy__(self) -> Quantized:
        return Quantized(self._matrix)

    def __reduce__(self) -> tuple[Any, ...]:
        place, layout = self._matrix.place, tuple(self._matrix.layout)
        return _unpickle, (place.framework, place.device, layout, self.codes(), self.scales())

    def __repr__(self) -> str:
        return (
            f"<fp8rt.Quantized {self.format} {list(self.shape)} block={self.block!r} "
            f"on {self.device}>"
        )


def _filled(place: Place, like: Layout, codes: NDArray[Any], scales: NDArray[Any]) -> Quantized:
    matrix = place.quantized(codes.shape, like.dtype, like.block, _order_of(like))
    upload(matrix.codes(), codes)
    upload(matrix.scales(), scales)
    return Quantized(matrix)


def _unpickle(
    framework: str, device: str, layout: tuple[int, ...], codes: NDArray[Any], scales: NDArray[Any]
) -> Quantized:
    return _filled(place_of(framework, device), Layout(*layout), codes, scales)


def _order_of(layout: Layout) -> int:
    by_column = layout.row_stride == 1 and layout.col_stride != 1
    return _abi.LAYOUT_COLUMN_MAJOR if by_column else _abi.LAYOUT_ROW_MAJOR


def check_agrees(
    name: str, asked: int | None, found: int, names: dict[int, Any], holder: str = "out"
) -> None:
    if asked is not None and asked != found:
        raise Error(f"{name} is {names[asked]!r}, but {holder} has {names[found]!r}")


def is_aligned(matrix: Matrix) -> bool:
    _, rows, cols, row_stride, col_stride, *_ = matrix.layout
    by_column = _order_of(matrix.layout) == _abi.LAYOUT_COLUMN_MAJOR
    length, step, pitch = (rows, 1, col_stride) if by_column else (cols, col_stride, row_stride)
    return step == 1 and pitch >= length and (matrix.address | pitch) % _GPU_ALIGNMENT == 0


def _infer_block(rows: int, cols: int, shape: tuple[int, ...]) -> int:
    # Where two blocks need scales of one shape they cut the matrix alike, but only the square ones
    # suit both sides of a matmul.
    blocks = (_abi.BLOCK_TENSOR, _abi.BLOCK_128X128, *BLOCKS)
    candidates = [(shape[0], 1), (1, shape[0])] if len(shape) == 1 else [matrix_shape(shape)]
    for candidate in candidates:
        for block in blocks:
            if scales_shape(rows, cols, block) == candidate:
                return block
    raise Error(f"scales has shape {list(shape)}, which fits no block of a {rows}x{cols} matrix")


def _check_stack(codes: tuple[int, ...], scales: tuple[int, ...], block: int) -> None:
    """Scales made for each matrix of a stack can, by chance, also fit the folded matrix."""
    is_tall = block in (_abi.BLOCK_128X1, _abi.BLOCK_128X128)
    if is_tall and len(scales) != 2 and math.prod(codes[:-2]) > 1 and codes[-2] % 128 != 0:
        raise Error(
            f"codes has shape {list(codes)} and scales {list(scales)}, but a block of 128 rows "
            "would span two of the stacked matrices; import each matrix alone"
        )


def from_codes(
    codes: AnyArray,
    scales: AnyArray,
    format: DTypeLike = None,
    block: Block | None = None,
    *,
    copy: bool | None = None,
) -> Quantized:
    """A checkpoint's bytes and scales, not requantized.

    `codes` is an FP8 array, or uint8 with a `format`. Without a `block`, the scales' shape decides.
    The codes are borrowed, unless a GPU would have to repack them on every matmul: then they are
    copied once, now. `copy` forces the choice.
    """
    matrix = as_matrix("codes", codes)
    place, layout = matrix.place, matrix.layout
    dtype = layout.dtype if format is None else dtype_code("format", format, FORMATS)
    if dtype not in FORMATS.values() or layout.dtype not in (dtype, _abi.UINT8):
        raise Error(
            f"codes has dtype {DTYPE_NAMES[layout.dtype]} and format is {format!r}, but codes must "
            "be FP8 of that format, or uint8 with a format"
        )
    if copy is None:
        copy = place.device != "cpu" and not is_aligned(matrix)
    values = as_float32("scales", scales, place)
    check_device("scales", values, place)
    if block is None:
        code = _infer_block(layout.rows, layout.cols, values.shape)
    else:
        code = block_code("block", block)
    _check_stack(matrix.shape, values.shape, code)
    values = shaped("scales", values, scales_shape(layout.rows, layout.cols, code))
    borrowed = Matrix(
        place,
        matrix.shape,
        Layout(dtype, *layout[1:5], code, *values.layout[3:5]),
        matrix.address,
        values.address,
        place.guard(matrix.owner, values.owner),
        matrix.writable and values.writable,
        set(),
    )
    return Quantized(borrowed).packed() if flag("copy", copy) else Quantized(borrowed)
