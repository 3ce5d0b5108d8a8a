"""The differentiable layer. It goes through the dispatcher only if something there is watching."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._errors import Error, Status
from . import _operators, _passes
from ._state import LayerState

# A subclass may have no memory of its own, or want to see the operator.
_PLAIN = (Tensor, torch.nn.Parameter)
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing
_is_in_torch_func = torch._C._are_functorch_transforms_active


def _needs_operator(tensor: Tensor) -> bool:
    return bool(
        torch.compiler.is_compiling()
        or type(tensor) not in _PLAIN
        or tensor.is_meta
        or _dispatch_modes()
    )


def _check_transforms(*operands: Tensor | None) -> None:
    """These cannot see into the library, and would fail obscurely or lose a derivative."""
    if _is_jit_tracing():
        transform = "torch.jit.trace"
    elif _is_in_torch_func():
        transform = "torch.func"
    elif forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(each).tangent is not None for each in operands if each is not None
    ):
        transform = "forward-mode differentiation"
    else:
        return
    raise Error(f"an FP8 layer does not work under {transform}", Status.UNSUPPORTED)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    x, weight, bias, weight_scale, ticket, scales, _, _, _, saved_weight = inputs
    for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
    ctx.save_for_backward(
        output[1] if for_weight else None,
        (output[2] if saved_weight else weight) if for_x else None,
        weight_scale if for_x else None,
    )
    ctx.options = (
        ticket,
        scales,
        weight.shape[1],
        x.dtype if for_x else None,
        weight.dtype if for_weight else None,
        bias.dtype if for_bias else None,
        not weight.is_contiguous() and weight.stride(0) == 1,
    )
    # Otherwise the operator's saved outputs would each get a gradient of zeros.
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_y: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    if grad_y is None or not any(needed[:3]):
        return (None,) * len(needed)
    if torch.is_grad_enabled():
        raise Error(
            "create_graph is True, but an FP8 layer has no second derivative; "
            "leave this layer out of convert with its filter",
            Status.UNSUPPORTED,
        )
    run = _operators.linear_backward if _needs_operator(grad_y) else _passes.backward
    gradients = run(grad_y, *ctx.saved_tensors, *ctx.options)
    return tuple([gradients[index] if wanted else None for index, wanted in enumerate(needed)])


_operators.linear.register_autograd(_backward, setup_context=_save)


class Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        # The state is kept for a backward pass that outlives its layer.
        inputs, ctx.state = arguments[:-1], arguments[-1]
        output = _passes.forward(*inputs)
        _save(ctx, inputs, output)
        return output[0]

    backward = staticmethod(_backward)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: LayerState,
    keep_weight: bool = False,
    weight_scale: Tensor | None = None,
) -> Tensor:
    """Under autocast only y's dtype changes: operands are quantized from whatever they are."""
    if not isinstance(x, Tensor):
        raise Error(f"the input is of type {type(x).__name__}, but must be a torch.Tensor")
    if not torch.compiler.is_compiling():
        _check_transforms(x, weight, bias)
    if x.dim() == 0 or x.is_nested:
        raise Error("the input is a scalar or a nested tensor, but must be [..., in_features]")
    kind = "cuda" if x.is_cuda else "cpu"
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    learns = torch.is_grad_enabled()
    inputs = (
        x,
        weight,
        bias,
        weight_scale,
        state.ticket,
        state.scales,
        state.fast_accum,
        dtype,
        learns and weight.requires_grad,
        learns and x.requires_grad and keep_weight,
    )
    if _needs_operator(x) or type(weight) not in _PLAIN:
        return _operators.linear(*inputs)[0]
    return Fp8Linear.apply(*inputs, state) if learns else _passes.forward(*inputs)[0]
