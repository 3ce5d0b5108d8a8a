"""FP8 matrices with their scales."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import _abi
from ._arguments import ORDERS, AnyArray, DTypeLike, block_code, choice, dtype_code, flag
from ._array import download, upload
from ._call import OUTPUT, QUANTIZED, Call, Operation, check_device, run
from ._context import Context, DeviceLike
from ._dtypes import BLOCKS, DTYPE_NAMES, FORMATS, Block, scales_shape
from ._errors import Error
from ._frameworks import as_float32, as_matrix, place_of
from ._matrix import GPU_ALIGNMENT, Layout, Matrix, Place, Wrapper, aligned_layout, matrix_shape


class Quantized(Wrapper):
    """FP8 codes and their scales, where `real = code * scale`.

    It stays on its input's device and remembers that input's framework. Blocks lie over the matrix
    whose rows are all the leading dimensions.
    """

    __slots__ = ("_transpose",)
    _transpose: Quantized

    @property
    def format(self) -> str:
        return DTYPE_NAMES[self._matrix.layout.dtype]

    @property
    def block(self) -> Block:
        return self._matrix.layout.block_traits.name

    @property
    def T(self) -> Quantized:  # noqa: N802
        """A view of the transposed matrix, block and scales included."""
        if not hasattr(self, "_transpose"):
            self._transpose = Quantized(self._matrix.transposed())
        return self._transpose

    def __getitem__(self, rows: slice) -> Quantized:
        """A view of a range of the first dimension."""
        return Quantized(self._matrix.sliced(rows))

    def codes(self) -> NDArray[np.uint8]:
        """A NumPy copy of the bytes, in the input's shape. It waits for the stream."""
        return download(self._matrix.codes_view())

    def scales(self) -> NDArray[np.float32]:
        """A NumPy copy of the scales, as [blocks down, blocks across]. It waits for the stream."""
        return download(self._matrix.scales_view())

    def arrays(self) -> tuple[AnyArray, AnyArray]:
        """`codes()` and `scales()` as row-major copies on the device, in the input's framework."""
        codes, scales = run(_SPLIT, (self,))
        return codes, scales

    def dequantize(self, dtype: DTypeLike = None, *, out: AnyArray = None) -> AnyArray:
        """The real values, as float32 unless `dtype` or `out` says otherwise."""
        return run(_DEQUANTIZE, (self, out), (dtype,))

    def packed(self, order: Literal["row_major", "column_major"] | None = None) -> Quantized:
        """A copy in the aligned layout, which GPUs read in place if K is its contiguous dimension.

        By default the contiguous dimension stays the same.
        """
        copy: Quantized = run(_REPACK, (self,), (self._matrix.layout.dtype, order))
        return copy

    def as_fnuz(self) -> Quantized:
        """An e4m3fn matrix's exact values in e4m3fnuz, which MI300 multiplies. Scales double."""
        if self.format != "e4m3fn":
            raise Error(f"the format is {self.format}, but only e4m3fn converts exactly to fnuz")
        copy: Quantized = run(_REPACK, (self,), (_abi.E4M3FNUZ, None))
        return copy

    def to(self, device: DeviceLike) -> Quantized:
        """Itself if it is on that device, or else an aligned copy there, made through the host.

        What came from NumPy gives `Array`s on a GPU.
        """
        name = Context.current(device).device
        if name == self.device:
            return self
        place = self._matrix.place.on(name)
        return _filled(place, self._matrix.layout, self.codes(), self.scales())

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


def _split(call: Call, x: Matrix) -> tuple[Matrix, ...]:
    parts = x.codes_view(), x.scales_view()
    copies = tuple(call.dense(part.shape, part.layout.dtype) for part in parts)
    for part, copy in zip(parts, copies, strict=True):
        call.invoke("copy", part, copy)
    return copies


def _dequantize(call: Call, x: Matrix, out: Matrix | None, dtype: DTypeLike) -> Matrix:
    y = call.output("out", out, x.shape, dtype=dtype, dtype_name="dtype")
    call.invoke("dequantize", x, y)
    return y


def _repack(call: Call, x: Matrix, format: int, order: str | None) -> Quantized:
    code = x.layout.order if order is None else choice("order", order, ORDERS)
    copy = call.quantized(x.shape, format, x.layout.block, code)
    call.invoke("copy", x, copy)
    return Quantized(copy)


_SPLIT = Operation(_split, {"x": QUANTIZED})
_DEQUANTIZE = Operation(_dequantize, {"x": QUANTIZED, "out": OUTPUT})
_REPACK = Operation(_repack, {"x": QUANTIZED})


def _filled(place: Place, like: Layout, codes: NDArray[Any], scales: NDArray[Any]) -> Quantized:
    layout, offset, size = aligned_layout(like.dtype, codes.shape, like.block, like.order)
    matrix = place.adopt(place.dense((size,), _abi.UINT8).owner, codes.shape, layout, offset)
    upload(matrix.codes_view(), codes)
    upload(matrix.scales_view(), scales)
    return Quantized(matrix)


def _unpickle(
    framework: str, device: str, layout: tuple[int, ...], codes: NDArray[Any], scales: NDArray[Any]
) -> Quantized:
    return _filled(place_of(framework, device), Layout(*layout), codes, scales)


def is_aligned(matrix: Matrix) -> bool:
    by_row = matrix.layout.order == _abi.LAYOUT_ROW_MAJOR
    _, _, length, pitch, step, *_ = matrix.layout if by_row else matrix.layout.transposed()
    return step == 1 and pitch >= length and (matrix.address | pitch) % GPU_ALIGNMENT == 0


def _infer_block(rows: int, cols: int, shape: tuple[int, ...]) -> int:
    # Where two blocks need scales of one shape they cut the matrix alike, but only the square ones
    # suit both sides of a matmul. A vector would often fit several that do not.
    blocks, wanted = [_abi.BLOCK_TENSOR, _abi.BLOCK_128X128, *BLOCKS], matrix_shape(shape)
    if len(shape) == 1:
        blocks, wanted = [_abi.BLOCK_TENSOR, _abi.BLOCK_ROW], (shape[0], 1)
    for block in blocks:
        if scales_shape(rows, cols, block) == wanted:
            return block
    hint = "; a vector has a scale for each row, unless block is given" * (len(shape) == 1)
    raise Error(
        f"scales has shape {list(shape)}, which fits no block of a {rows}x{cols} matrix{hint}"
    )


def _check_stack(codes: tuple[int, ...], scales: tuple[int, ...], height: int) -> None:
    """Scales made for each matrix of a stack can, by chance, also fit the folded matrix."""
    if height and len(scales) != 2 and math.prod(codes[:-2]) > 1 and codes[-2] % height:
        raise Error(
            f"codes has shape {list(codes)} and scales {list(scales)}, but a block of {height} "
            "rows would span two of the stacked matrices; import each matrix alone"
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
    values = as_float32("scales", scales, place)
    check_device("scales", values, place)
    if block is None:
        code = _infer_block(layout.rows, layout.cols, values.shape)
    else:
        code = block_code("block", block)
    _check_stack(matrix.shape, values.shape, BLOCKS[code].rows)
    grid = values.shaped("scales", scales_shape(layout.rows, layout.cols, code))

    borrowed = matrix.scaled_by(grid, dtype, code)
    borrowed.owner = place.memory(place, (matrix.owner, values.owner), set())
    borrowed.read_only = matrix.read_only or values.read_only
    if sources := [each for each in (codes, scales) if place.is_tracked(each)]:
        borrowed.owner.origin = place.refuse_gradient(None, sources)
        borrowed.owner.tracked.add((borrowed.address, borrowed.layout))
    result = Quantized(borrowed)
    if copy is not None and flag("copy", copy):
        return result.packed()
    if copy is None and place.device != "cpu" and not is_aligned(matrix):
        result = result.packed()
    elif matrix.original is None and values.original is None:
        return result
    result._matrix.read_only = (
        "from_codes had to copy its codes or its scales, so the arrays that it was given would not "
        "both change; pass copy=True, or float32 scales on the codes' device and copy=False"
    )
    return result
