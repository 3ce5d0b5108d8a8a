"""A grouped layer's passes for a frozen MXFP8 stack, as one dense product for each group.

No grouped product takes MXFP8. A row's result depends on no other row, so a CUDA graph, which
cannot ask where groups end, gives every row to every group and keeps the right results.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _passes
from ._state import is_capturing


def _group_of_rows(rows: Tensor, ends: Tensor) -> Tensor:
    """As a column. It is G past the last end."""
    return torch.bucketize(torch.arange(len(rows), device=rows.device), ends, right=True)[:, None]


def _by_group(
    multiply: Callable[[int, Tensor], Tensor], rows: Tensor, ends: Tensor, width: int, dtype: Any
) -> Tensor:
    out = rows.new_zeros((len(rows), width), dtype=dtype)
    if is_capturing(rows):
        groups = _group_of_rows(rows, ends)
        for group in range(len(ends)):
            torch.where(groups == group, multiply(group, rows), out, out=out)
        return out
    for group, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if start < end:
            out[start:end] = multiply(group, rows[start:end])
    return out


@torch.no_grad()
def forward(x: Tensor, stack: Tensor, bias: Any, ends: Tensor, scale: Tensor, *rest: Any) -> Tensor:
    scales, fast_accum, dtype = rest

    def multiply(group: int, rows: Tensor) -> Any:
        own = stack[group], None if bias is None else bias[group], scale[group]
        return _passes.forward(rows, *own, None, False, scales, fast_accum, dtype, False, False)[0]

    return _by_group(multiply, x, ends, stack.shape[1], dtype)


def backward(grad_y: Tensor, stack: Tensor, ends: Tensor, scale: Tensor, *rest: Any) -> Any:
    """The gradients of x and of the bias, if they have a dtype, around None for the stack's."""
    (scales, x_dtype, bias_dtype), k, grad_bias = rest, stack.shape[2], None

    def multiply(group: int, rows: Tensor) -> Any:
        frozen = stack[group], scale[group], None, False, scales, False, False
        return _passes.backward(rows, None, None, *frozen, k, x_dtype, None, None, False)[0]

    if bias_dtype:
        groups = _group_of_rows(grad_y, ends)
        sums = [grad_y.where(groups == at, 0).sum(0, dtype=bias_dtype) for at in range(len(ends))]
        grad_bias = torch.stack(sums)
    return x_dtype and _by_group(multiply, grad_y, ends, k, x_dtype), None, grad_bias
