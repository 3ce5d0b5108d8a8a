"""A layer's two passes on real tensors. Eager calls and the custom operators both end here."""

import functools

import torch
from torch import Tensor

from .. import _abi
from .._arguments import BLOCKS, DTYPE_NAMES, FLOATS, dtype_code
from .._frameworks import as_floats
from .._linear import Linear as Products
from .._linear_operands import Gradients, Outline, Saved
from .._linear_recipe import Encoding, encodings
from .._quantize import quantize
from .._quantized import Quantized
from ._state import products_for
from ._storage import borrow_weight, pack, unpack

_WANTED = ((), ("x",), ("weight",), ("x", "weight"))


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight_scale: Tensor | None,
    ticket: Tensor | None,
    scales: str,
    fast_accum: bool,
    out_dtype: torch.dtype,
    save_input: bool,
    save_weight: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """y, and the transposes of x and the weight in FP8, if they are to be saved."""
    # By the weight, so that an input on the wrong device does not move the scalers.
    y, saved = products_for(ticket, scales, fast_accum, weight).forward(
        x,
        weight if weight_scale is None else borrow_weight(weight, weight_scale),
        bias,
        out_dtype=out_dtype,
        wanted=_WANTED[2 * save_input + save_weight],
    )
    return y, pack(saved.input), pack(saved.weight)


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
) -> Gradients:
    """Each gradient that has a dtype. `weight` is what forward saved of it, or else itself."""
    products = products_for(ticket, scales, False, grad_y)
    matrix = as_floats("grad_y", grad_y)
    place, tokens, out_features = matrix.place, matrix.layout.rows, matrix.layout.cols
    of_input, of_weight = encodings(products._scalers._context(place), products._recipe)

    input_t = weight_t = grad_weight = None
    if saved_input is not None:
        input_t = unpack(saved_input, place, (in_features, tokens), of_input)
    if weight is not None:
        if weight_scale is not None:
            weight_t = borrow_weight(weight, weight_scale).T
        elif weight.dtype == torch.uint8:
            weight_t = unpack(weight, place, (in_features, out_features), of_weight)
        else:
            weight_t = _quantize_again(products, weight, of_weight)
    if by_column and weight_dtype is not None:
        # Autograd would copy a gradient whose strides are not its parameter's.
        grad_weight = grad_y.new_empty((in_features, out_features), dtype=weight_dtype).t()

    outline = _outline(matrix.shape, in_features, x_dtype, weight_dtype, bias_dtype)
    return products.backward(matrix, Saved(input_t, weight_t, outline), grad_weight=grad_weight)


def _quantize_again(products: Products, weight: Tensor, how: Encoding) -> Quantized:
    if products.weight_scaler is None:
        return quantize(weight.t(), DTYPE_NAMES[how.format], BLOCKS[how.block])
    return products.weight_scaler.quantize(weight.t(), BLOCKS[how.block])


@functools.lru_cache(1024)
def _outline(y_shape: tuple[int, ...], in_features: int, *dtypes: torch.dtype | None) -> Outline:
    wanted = tuple(name for name, dtype in zip(Gradients._fields, dtypes, strict=True) if dtype)
    x, weight, bias = (
        dtype_code("dtype", each, FLOATS) if each else _abi.FLOAT32 for each in dtypes
    )
    likes = (
        ((*y_shape[:-1], in_features), x),
        ((y_shape[-1], in_features), weight),
        (y_shape[-1:], bias),
    )
    return Outline(wanted, False, y_shape, likes)
