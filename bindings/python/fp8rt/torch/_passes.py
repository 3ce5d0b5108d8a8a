"""A layer's two passes on real tensors. Eager calls and the custom operators both end here.

What forward saves is one tensor of bytes for each matrix: its padded codes, then its scales.
Autograd can then free, offload or recompute it like any other saved tensor.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _abi
from .._call import INPUT, OPTIONAL_INPUT, Call, Operation, Role, run
from .._dtypes import BLOCKS, scales_shape
from .._errors import Error
from .._frameworks import as_matrix
from .._linear import RECIPES, Encoding, LayerRecipe, check_weight, encodings
from .._matrix import ALIGNMENT, Matrix, aligned_layout
from .._quantize import Recipe
from ._state import Use, state_of

_ANY_DTYPE = Role(lambda name, tensor, _: as_matrix(name, tensor), is_optional=True)
_NO_SCALERS: Use = ("dynamic", (None, None, None))
_WEIGHT_BLOCKS = (_abi.BLOCK_TENSOR, _abi.BLOCK_ROW, _abi.BLOCK_128X128)


def weight_block(weight_shape: tuple[int, ...], scale_shape: tuple[int, ...]) -> int | None:
    """The block that scales of this shape imply, among those that checkpoints use."""
    rows, cols = weight_shape
    # [] and [1] are [1, 1], and [N] is [N, 1].
    shape = (*scale_shape, 1, 1)[: max(len(scale_shape), 2)]
    return next((each for each in _WEIGHT_BLOCKS if scales_shape(rows, cols, each) == shape), None)


def _scaled(weight: Matrix, scale: Matrix) -> Matrix:
    block = weight_block(weight.shape, scale.shape)
    if block is None or scale.layout.dtype != BLOCKS[block].scale_dtype or not weight.layout.is_fp8:
        raise Error(
            f"weight has shape {list(weight.shape)} and weight_scale has {list(scale.shape)}, but "
            "they must be FP8 codes and their float32 scales"
        )
    grid = scale.shaped("weight_scale", scales_shape(weight.layout.rows, weight.layout.cols, block))
    return weight.scaled_by(grid, weight.layout.dtype, block)


def _unpacked(data: Matrix, shape: tuple[int, int], how: Encoding) -> Matrix:
    layout, offset, size = aligned_layout(how.format, shape, how.block)
    if data.layout != (_abi.UINT8, 1, size, size, 1, 0, 0, 0):
        raise Error(f"a saved matrix must have {size} contiguous bytes, as forward wrote them")
    return Matrix(data.place, shape, layout, data.address, data.address + offset)


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def packed_bytes(rows: int, cols: int, scales: str, is_weight: bool) -> int:
    """`aligned_layout`'s size for symbolic shapes: a branch here would cost a second compile."""
    block = _abi.BLOCK_128X128 if is_weight else _abi.BLOCK_1X128
    block = {"tensor": _abi.BLOCK_TENSOR, "row": _abi.BLOCK_ROW}.get(scales, block)
    narrow, wide = round_up(cols, 16), round_up(cols, 128)
    pitch = narrow + (wide - narrow) * torch.sym_min(cols // 512, 1)
    down, across = scales_shape(rows, cols, block)
    size: int = torch.sym_max(round_up(rows * pitch, ALIGNMENT) + 4 * down * across, 1)
    return size


def _scalers(call: Call, use: Use, operands: tuple[Matrix | None, ...]) -> list[Any]:
    """By role. Outside the mode "delayed", dynamic scalers stand in for the delayed ones."""
    (mode, recipes), scalers = use, call.scalers or [None] * 3
    for role, (recipe, operand) in enumerate(zip(recipes, operands, strict=True)):
        if recipe is None or recipe.scaling == _abi.SCALING_STATIC or mode == "delayed":
            continue
        if operand and mode == "recording" and recipe.scaling == _abi.SCALING_DELAYED:
            call.invoke("quantize", scalers[role], operand, None, None, config=None)
        _, format, margin, power_of_two, *_ = recipe
        scalers[role] = call.scaler(Recipe(_abi.SCALING_DYNAMIC, format, margin, power_of_two))
    return scalers


def _forward(call: Call, x: Matrix, weight: Matrix, bias: Matrix | None, *arguments: Any) -> Any:
    weight_scale, input_scale, scales, fast_accum, use, out_dtype, saves_x, saves_weight = arguments
    if not x.shape:
        raise Error("the input is a scalar, but must be [..., in_features]")
    check_weight(weight, x)
    if weight_scale:
        weight = _scaled(weight, weight_scale)
    scalers = _scalers(call, use, (x, weight, None))
    if input_scale:
        static = Recipe(_abi.SCALING_STATIC, weight.layout.dtype, scale=1)
        scalers[0] = call.scaler(static, state=input_scale)
    recipe = LayerRecipe(RECIPES[scales], fast_accum, tuple(it and it.recipe for it in scalers))
    of_input, of_weight = encodings(call.context, recipe, weight.layout.dtype)
    n, k = weight.shape
    y = call.output("y", None, (*x.shape[:-1], n), x.layout.dtype, out_dtype)
    input_t = call.quantized((k, x.layout.rows), *of_input) if saves_x else None
    weight_t = call.quantized((k, n), *of_weight) if saves_weight else None
    call.invoke("linear_forward", x, weight, bias, y, input_t, weight_t, **recipe.options(scalers))
    return y, input_t, weight_t


def _backward(call: Call, grad_y: Matrix, input_t: Any, weight: Any, *arguments: Any) -> Any:
    weight_scale, scales, use, k, x_dtype, weight_dtype, bias_dtype, by_column = arguments
    scalers = _scalers(call, use, (None, None, grad_y))
    recipe = LayerRecipe(RECIPES[scales], False, tuple(it and it.recipe for it in scalers))
    of_input, of_weight = encodings(call.context, recipe)
    _, tokens, n, *_ = grad_y.layout
    input_t, weight_t = input_t and _unpacked(input_t, (k, tokens), of_input), None
    if weight_scale:
        weight_t = _scaled(weight, weight_scale).transposed()
    elif weight and weight.layout.dtype == _abi.UINT8:
        weight_t = _unpacked(weight, (k, n), of_weight)
    elif weight:
        scaler = scalers[1] or call.scaler(Recipe(_abi.SCALING_DYNAMIC, of_weight.format))
        weight_t = call.quantized((k, n), *of_weight)
        call.invoke("quantize", scaler, weight.transposed(), weight_t, None, config=None)

    def gradient(dtype: Any, *shape: int) -> Any:
        return dtype and call.output("a gradient", None, shape, dtype=dtype)

    grad_x, grad_bias = gradient(x_dtype, *grad_y.shape[:-1], k), gradient(bias_dtype, n)
    grad_weight = gradient(weight_dtype, *((k, n) if by_column else (n, k)))
    gradients = grad_x, grad_weight.transposed() if by_column else grad_weight, grad_bias
    call.invoke("linear_backward", grad_y, input_t, weight_t, *gradients, **recipe.options(scalers))
    return gradients


_FORWARD = Operation(
    _forward,
    {"x": INPUT, "weight": _ANY_DTYPE}
    | dict.fromkeys(["bias", "weight_scale", "input_scale"], OPTIONAL_INPUT),
)
_BACKWARD = Operation(
    _backward,
    {"grad_y": INPUT, "saved_input": _ANY_DTYPE, "weight": _ANY_DTYPE}
    | {"weight_scale": OPTIONAL_INPUT},
)


def as_static_state(scale: Tensor) -> Tensor:
    """The scale as the first value of a static scaler's state, which kernels read in place."""
    size = scale.untyped_storage().nbytes() // scale.itemsize
    if (scale.dtype, scale.storage_offset(), size) == (torch.float32, 0, _abi.STATE_HISTORY):
        return scale
    state = scale.new_zeros(_abi.STATE_HISTORY, dtype=torch.float32)
    return state[:1].view(scale.shape).copy_(scale).detach()


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight_scale: Tensor | None,
    ticket: Tensor | None,
    scales: str,
    fast_accum: bool,
    out_dtype: torch.dtype | None,
    save_input: bool,
    save_weight: bool,
    input_scale: Tensor | None = None,
    training: bool = True,
) -> Any:
    """y, and the transposes of x and the weight in FP8, if they are to be saved."""
    scalers, use = (), _NO_SCALERS
    if ticket is not None:
        # By the weight, so that an input on the wrong device does not move the scalers.
        scalers, use = state_of(ticket).begin_pass(weight.device, training, is_forward=True)
    if input_scale is not None:
        input_scale = as_static_state(input_scale)
    options = scales, fast_accum, use, out_dtype, save_input, save_weight
    return run(_FORWARD, (x, weight, bias, weight_scale, input_scale), options, scalers)


def backward(
    grad_y: Tensor,
    saved_input: Tensor | None,
    weight: Tensor | None,
    weight_scale: Tensor | None,
    ticket: Tensor | None,
    scales: str,
    in_features: int,
    x_dtype: torch.dtype | None,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    by_column: bool,
    training: bool = True,
) -> Any:
    """Each gradient that has a dtype. `weight` is what forward saved of it, or else itself."""
    scalers, use = (), _NO_SCALERS
    if ticket is not None:
        scalers, use = state_of(ticket).begin_pass(grad_y.device, training, is_forward=False)
    options = scales, use, in_features, x_dtype, weight_dtype, bias_dtype, by_column
    gradients = run(_BACKWARD, (grad_y, saved_input, weight, weight_scale), options, scalers)
    return (gradients[0], gradients[1].t(), gradients[2]) if by_column else gradients
