"""The passes as custom operators, for compilers, selective checkpointing and other tracers.

They change none of their arguments. A delayed scaler does record an amax, but no result depends on
that before `Scalers.update`, and a maximum is the same however calls are ordered or repeated.
"""

import math

import torch
from torch import Tensor

from . import _passes
from ._state import retire_if_captured
from ._storage import packed_bytes

Results = tuple[Tensor, Tensor, Tensor]


def _results(like: Tensor, *tensors: Tensor | None) -> Results:
    """An operator cannot return None, so an empty tensor stands for it."""
    a, b, c = (like.new_empty(0, dtype=torch.uint8) if each is None else each for each in tensors)
    return a, b, c


@torch.library.custom_op("fp8rt::linear", mutates_args=())
def linear(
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
) -> Results:
    retire_if_captured(ticket)
    tensors = x, weight, bias, weight_scale, ticket
    options = scales, fast_accum, out_dtype, save_input, save_weight
    return _results(x, *_passes.forward(*tensors, *options))


@linear.register_fake
def _linear_shapes(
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
) -> Results:
    out_features, in_features = weight.shape
    torch._check(
        x.shape[-1] == in_features,
        lambda: (
            f"x has shape {list(x.shape)} and weight has {list(weight.shape)}, but their last "
            "dimensions must agree"
        ),
    )

    def transpose(cols: int, is_weight: bool) -> Tensor:
        return x.new_empty(packed_bytes(in_features, cols, scales, is_weight), dtype=torch.uint8)

    return _results(
        x,
        x.new_empty((*x.shape[:-1], out_features), dtype=out_dtype),
        transpose(math.prod(x.shape[:-1]), False) if save_input else None,
        transpose(out_features, True) if save_weight else None,
    )


@torch.library.custom_op("fp8rt::linear_backward", mutates_args=())
def linear_backward(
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
) -> Results:
    tensors = grad_y, saved_input, weight, weight_scale, ticket
    dtypes = x_dtype, weight_dtype, bias_dtype
    arguments = (*tensors, scales, in_features, *dtypes, by_column)
    return _results(grad_y, *_passes.backward(*arguments))


@linear_backward.register_fake
def _gradient_shapes(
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
) -> Results:
    def gradient(dtype: torch.dtype | None, *shape: int) -> Tensor | None:
        return None if dtype is None else grad_y.new_empty(shape, dtype=dtype)

    *leading, out_features = grad_y.shape
    if by_column and weight_dtype is not None:
        grad_weight = grad_y.new_empty((in_features, out_features), dtype=weight_dtype).t()
    else:
        grad_weight = gradient(weight_dtype, out_features, in_features)
    grad_x, grad_bias = gradient(x_dtype, *leading, in_features), gradient(bias_dtype, out_features)
    return _results(grad_y, grad_x, grad_weight, grad_bias)
