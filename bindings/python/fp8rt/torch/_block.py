"""A fused block as a differentiable function, and as custom operators, in the way of a layer."""

import math
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.utils.flop_counter import register_flop_formula

from .._matrix import ALIGNMENT, round_up
from . import _block_passes
from ._block_passes import FROZEN_SCALES, LAYERS, PARAMETERS, Backward, Design, Forward, weights_in
from ._operators import PLAIN, define, dispatch_modes, library, second_derivative_error
from ._passes import is_by_column, packed_bytes

_PARAMETERS = ", ".join(f"Tensor? {name}" for name in (*PARAMETERS, *FROZEN_SCALES))
_TICKETS = "Tensor? ticket0, Tensor? ticket1, Tensor? ticket2, bool training"
_DESIGN = ", ".join(f"{kind.__name__} {name}" for name, kind in Design.__annotations__.items())
_DIFFERENTIABLE = 1 + len(PARAMETERS)
block_operator = define(
    f"block(Tensor x, {_PARAMETERS}, {_TICKETS}, ScalarType out_dtype, {_DESIGN})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    lambda *flat: _block_passes.forward(Forward.of(flat)),
)
_block_backward = define(
    f"block_backward(Tensor grad_y, Tensor? grad_y1, Tensor? grad_y2, Tensor? x, {_PARAMETERS}, "
    f"Tensor? gate, Tensor? up, Tensor? saved, {_TICKETS}, ScalarType x_dtype, bool[] wanted, "
    f"{_DESIGN}) -> ({', '.join(['Tensor'] * _DIFFERENTIABLE)})",
    lambda *flat: _block_passes.backward(Backward.of(flat)),
)


@torch.library.register_fake(block_operator, lib=library)
def _block_shapes(*flat: Any) -> tuple[Tensor | None, ...]:
    x, parameters, _, _, _, dtype, design = Forward.of(flat)
    weights, (*leading, k) = weights_in(parameters), x.shape
    if not weights:
        return x.new_empty(x.shape), None, None, None
    size = packed_bytes(k, math.prod(leading), design.scales, False) if design.saves_input else 0
    for rows, cols in (weight.shape for weight in weights if design.saves_weights):
        size = round_up(size, ALIGNMENT) + packed_bytes(cols, rows, design.scales, True)
    has_saved = design.saves_input or design.saves_weights
    outputs = [x.new_empty((*leading, weight.shape[0]), dtype=dtype) for weight in weights]
    saved = x.new_empty(size, dtype=torch.uint8) if has_saved else None
    return *outputs, *[None] * (LAYERS - len(outputs)), saved


@torch.library.register_fake(_block_backward, lib=library)
def _gradient_shapes(*flat: Any) -> tuple[Tensor | None, ...]:
    call = Backward.of(flat)
    grad_y, (for_x, *wanted), weights = call.grads[0], call.wanted, weights_in(call.parameters)
    shape = (*grad_y.shape[:-1], weights[0].shape[1]) if weights else grad_y.shape

    def gradient(parameter: Tensor) -> Tensor:
        if is_by_column(parameter.shape, parameter.stride()):
            return parameter.new_empty(parameter.shape[::-1]).t()
        return parameter.new_empty(parameter.shape)

    found = (gradient(it) if on else None for it, on in zip(call.parameters, wanted, strict=True))
    return grad_y.new_empty(shape, dtype=call.x_dtype) if for_x else None, *found


@register_flop_formula(torch.ops.fp8rt.block)
def _block_flops(*flat: Any, **_: Any) -> Any:
    x, parameters, *_rest = Forward.of(flat)
    return 2 * math.prod(x[:-1]) * sum(map(math.prod, weights_in(parameters)))


@register_flop_formula(torch.ops.fp8rt.block_backward)
def _gradient_flops(*flat: Any, **_: Any) -> Any:
    call, total = Backward.of(flat), 0
    weights, (for_x, *wanted) = weights_in(call.parameters), call.wanted
    for at, (weight, is_wanted) in enumerate(zip(weights, weights_in(wanted), strict=False)):
        is_last = call.design.activation and at == len(weights) - 1
        is_passed_on = for_x or any(wanted[: 2 + 2 * at if is_last else 2])
        total += math.prod(weight) * (is_wanted + is_passed_on)
    return 2 * math.prod(call.grads[0][:-1]) * total


def results_of(design: Design, layers: int) -> slice:
    """Which of the operator's outputs are the block's."""
    return slice(layers - 1, layers) if design.activation else slice(max(layers, 1))


def _save(ctx: Any, call: Forward, output: tuple[Any, ...]) -> None:
    x, (norm_weight, norm_bias, *of_layers), scales, tickets, training, _, design = call
    layers = len(weights_in(call.parameters))
    gate, up, *_ = (*output[: layers - 1], None) if design.activation else (None, None)
    weights = () if design.saves_weights else of_layers[::2]
    normed = x if design.norm else None
    ctx.save_for_backward(
        normed, norm_weight, norm_bias, gate, up, output[-1], *scales[::2], *weights
    )
    # Of the other parameters backward needs only the shapes, so they may change until then.
    ctx.known = of_layers, tickets, training, x.dtype, design
    ctx.results = results_of(design, layers)
    ctx.set_materialize_grads(False)


def _differentiate_norm(design: Design, grad_y: Tensor, wanted: Any, *operands: Any) -> Any:
    """By PyTorch's own operators, which have a second derivative and take batched gradients."""
    create_graph = is_grad_enabled()
    normalize = functional.layer_norm if design.norm == "layer" else functional.rms_norm
    with torch.enable_grad():
        # New views stop the search here, short of these tensors' hooks and their other uses.
        x, weight, bias = views = [None if it is None else it.view_as(it) for it in operands]
        assert x is not None
        y = normalize(x.float(), x.shape[-1:], eps=design.epsilon)
        y = y if weight is None else y * (weight.float() + (design.norm == "gemma"))
        y = y if bias is None else y + bias
    inputs = [it for it, on in zip(views, wanted, strict=False) if on]
    found = iter(torch.autograd.grad(y, inputs, grad_y.float(), create_graph=create_graph))
    return [next(found) if on else None for on in wanted]


def _backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
    needed, (of_layers, tickets, training, x_dtype, design) = ctx.needs_input_grad, ctx.known
    wanted, some = [*needed[:_DIFFERENTIABLE]], next((it for it in given if it is not None), None)
    if some is None or True not in wanted:
        return (None,) * len(needed)
    x, norm_weight, norm_bias, gate, up, saved, *rest = ctx.saved_tensors
    scales, weights = [it for scale in rest[:LAYERS] for it in (scale, None)], rest[LAYERS:]
    of_layers, grads = [*of_layers], [*given, None, None][:LAYERS]
    of_layers[::2] = weights or of_layers[::2]
    if of_layers[0] is None and (is_grad_enabled() or not torch._C._has_storage(some)):
        found = _differentiate_norm(design, some, wanted, x, norm_weight, norm_bias)
    elif is_grad_enabled():
        raise second_derivative_error()
    else:
        for at in (at for at, grad in enumerate(given) if grad is None):
            grads[at] = some.new_zeros((*some.shape[:-1], of_layers[2 * at].shape[0]))
            wanted[3 + 2 * at : 5 + 2 * at] = False, False
        parameters, kept = (norm_weight, norm_bias, *of_layers), (gate, up, saved)
        call = Backward(
            grads, x, parameters, scales, kept, tickets, training, x_dtype, wanted, design
        )
        if is_dynamo_compiling() or type(some) not in PLAIN or dispatch_modes():
            # A compiler folds this into the kernel before, where the operator would make a copy.
            grads[:] = [None if it is None else it.contiguous() for it in grads]
            found = _block_backward(*call.flat())
        else:
            found = _block_passes.backward(call)
    return *found, *(None,) * (len(needed) - _DIFFERENTIABLE)


torch.library.register_autograd(
    block_operator,
    lambda ctx, *grads: _backward(ctx, *grads[ctx.results]),
    setup_context=lambda ctx, inputs, output: _save(ctx, Forward.of(inputs), output),
    lib=library,
)


class Fp8Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Any) -> Any:
        # The states are kept for a backward pass that outlives their layers.
        call, ctx.states, run = given[-1]
        _save(ctx, call, output := run())
        return output[ctx.results]

    backward = staticmethod(_backward)


apply_block = super(torch.autograd.Function, Fp8Block).apply
Fp8Block._backward_cls.apply = _backward
