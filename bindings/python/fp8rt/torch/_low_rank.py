"""A frozen FP8 layer and its LoRA adapter as one differentiable function.

As separate operators they are ten nodes of autograd's graph, which a GPU runs faster than the host
can queue them, and their gradients of x take a pass of their own to add up.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ._operators import backward_for, dispatch_modes, linear, second_derivative_error


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2)


class _LowRankLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Any, dropped: Any, *rest: Any) -> Any:
        down, up, (scaling, weight, weight_scale, input_scale, scales) = rest
        y = linear(x, weight, bias, scales, weight_scale, input_scale)
        y = y.clone() if dispatch_modes() else y  # A selective checkpoint may keep it.
        rows, down, up = _rows(x if dropped is None else dropped), down.to(x.dtype), up.to(x.dtype)
        low = functional.linear(rows, down)
        _rows(y).addmm_(low, up.t(), alpha=scaling)
        ctx.save_for_backward(rows, low, down, up, weight, weight_scale)
        ctx.options = scaling, scales, None if bias is None else bias.dtype
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise second_derivative_error()
        rows, low, down, up, weight, weight_scale = ctx.saved_tensors
        (scaling, scales, bias_dtype), needed = ctx.options, ctx.needs_input_grad
        for_x, for_bias, for_dropped, for_down, for_up, _ = needed
        grad_x = grad_bias = grad_dropped = None
        if for_x or for_bias:
            frozen = weight if for_x else None, weight_scale if for_x else None, None, False, scales
            dtypes = rows.dtype if for_x else None, None, bias_dtype if for_bias else None
            options = False, False, rows.shape[1], *dtypes, False
            grad_x, _, grad_bias = backward_for(grad_y)(grad_y, None, None, *frozen, *options)
        # With beta at 0 the first operand gives only a shape, and alpha costs no pass.
        grad_rows = _rows(grad_y)
        grad_low = torch.addmm(low, grad_rows, up, beta=0, alpha=scaling)
        grad_up = torch.addmm(up, grad_rows.t(), low, beta=0, alpha=scaling) if for_up else None
        grad_down = torch.mm(grad_low.t(), rows) if for_down else None
        if for_dropped:
            grad_dropped = torch.mm(grad_low, down).view(*grad_y.shape[:-1], rows.shape[1])
        elif grad_x is not None:
            # Backward may be under an autocast of its own, and `addmm_` has no count of FLOPs.
            grad_low = grad_low if grad_low.dtype == down.dtype else grad_low.to(down.dtype)
            torch.addmm(total := _rows(grad_x), grad_low, down, out=total)
        return grad_x, grad_bias, grad_dropped, grad_down, grad_up, None


_apply = super(torch.autograd.Function, _LowRankLinear).apply
_LowRankLinear._backward_cls.apply = _LowRankLinear.backward


def low_rank_linear(
    x: Tensor, layer: Any, dropped: Tensor, down: Tensor, up: Tensor, scaling: float
) -> Any:
    """`layer(x) + dropped @ down.T @ up.T * scaling`, all in x's dtype."""
    weight, bias, *of_weight = layer._arguments()
    constants = scaling, weight, *of_weight
    return _apply(x, bias, None if dropped is x else dropped, down, up, constants)
