"""FP8 matrices in PyTorch's tensors.

What forward saves is one tensor of bytes for each matrix: its padded codes, then its scales.
Autograd can then free, offload or recompute it like any other saved tensor.
"""

import torch

from .. import _abi
from .._errors import Error
from .._frameworks import as_matrix
from .._linear_recipe import Encoding
from .._matrix import ALIGNMENT, Layout, Matrix, aligned_layout, scales_shape
from .._place import Place
from .._quantized import Quantized

_WEIGHT_BLOCKS = (_abi.BLOCK_TENSOR, _abi.BLOCK_ROW, _abi.BLOCK_128X128)


def pack(saved: Quantized | None) -> torch.Tensor | None:
    return None if saved is None else saved._matrix.owner[0]


def unpack(data: torch.Tensor, place: Place, shape: tuple[int, int], how: Encoding) -> Quantized:
    layout, offset, size = aligned_layout(how.format, shape, how.block)
    if data.nbytes != size or not data.is_contiguous():
        raise Error(
            f"a saved {shape[0]}x{shape[1]} matrix has {data.nbytes} bytes, but must have {size} "
            "contiguous ones, as forward wrote them"
        )
    address = data.data_ptr()
    return Quantized(Matrix(place, shape, layout, address, address + offset, data))


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def packed_bytes(rows: int, cols: int, scales: str, is_weight: bool) -> int:
    """`aligned_layout`'s size for symbolic shapes: a branch here would cost a second compile."""
    narrow, wide = round_up(cols, 16), round_up(cols, 128)
    pitch = narrow + (wide - narrow) * torch.sym_min(cols // 512, 1)
    if scales == "block":
        count = ((rows + 127) // 128 if is_weight else rows) * ((cols + 127) // 128)
    else:
        count = rows if scales == "row" else 1
    size: int = torch.sym_max(round_up(rows * pitch, ALIGNMENT) + 4 * count, 1)
    return size


def weight_block(weight_shape: tuple[int, ...], scale_shape: tuple[int, ...]) -> int | None:
    """The block that scales of this shape imply, among those that checkpoints use."""
    rows, cols = weight_shape
    # [] and [1] are [1, 1], and [N] is [N, 1].
    shape = (*scale_shape, 1, 1)[: max(len(scale_shape), 2)]
    return next((each for each in _WEIGHT_BLOCKS if scales_shape(rows, cols, each) == shape), None)


def borrow_weight(weight: torch.Tensor, scale: torch.Tensor) -> Quantized:
    """`from_codes` without the checks that a layer has made already, or a note to the allocator."""
    codes = as_matrix("weight", weight)
    block = weight_block(codes.shape, scale.shape)
    if block is None or scale.dtype != torch.float32 or scale.device != weight.device:
        raise Error(
            f"weight_scale is {scale.dtype} {list(scale.shape)} on {scale.device}, but must be "
            f"float32 scales for a weight of {list(weight.shape)} on {weight.device}"
        )
    down, across = (*scale.stride(), 1, 1)[:2]
    layout = Layout(*codes.layout[:5], block, down, across)
    owners = (weight, scale)
    return Quantized(
        Matrix(codes.place, codes.shape, layout, codes.address, scale.data_ptr(), owners)
    )
