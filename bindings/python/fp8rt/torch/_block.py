"""A fused block as a differentiable function, and as custom operators, in the way of a layer."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.utils.flop_counter import register_flop_formula

from .._matrix import ALIGNMENT, round_up
from . import _block_passes
from ._block_passes import LAYERS, PARAMETERS, Design, is_by_column
from ._operators import PLAIN, define, dispatch_modes, library, second_derivative_error
from ._passes import packed_bytes

_TYPES = {str: "str", bool: "bool", float: "float"}
_PARAMETERS = ", ".join(f"Tensor? {name}" for name in PARAMETERS)
_TICKETS = "Tensor? ticket0, Tensor? ticket1, Tensor? ticket2, bool training"
_DESIGN = ", ".join(f"{_TYPES[kind]} {name}" for name, kind in Design.__annotations__.items())
_DIFFERENTIABLE = 1 + len(PARAMETERS)
_block = define(
    f"block(Tensor x, {_PARAMETERS}, {_TICKETS}, ScalarType out_dtype, {_DESIGN})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _block_passes.forward,
)
_block_backward = define(
    f"block_backward(Tensor grad_y, Tensor? grad_y1, Tensor? grad_y2, Tensor? x, {_PARAMETERS}, "
    f"Tensor? gate, Tensor? up, Tensor? saved, {_TICKETS}, ScalarType x_dtype, bool[] wanted, "
    f"{_DESIGN}) -> ({', '.join(['Tensor'] * _DIFFERENTIABLE)})",
    _block_passes.backward,
)


def _weights(parameters: Sequence[Any]) -> list[Any]:
    return [it for it in parameters[2 : len(PARAMETERS) : 2] if it is not None]


def _design(arguments: Sequence[Any]) -> Design:
    return Design._make(arguments[-len(Design._fields) :])


@torch.library.register_fake(_block, lib=library)
def _block_shapes(x: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    design, weights, (*leading, k) = _design(rest), _weights(rest), x.shape
    if not weights:
        return x.new_empty(x.shape), None, None, None
    size = packed_bytes(k, math.prod(leading), design.scales, False) if design.saves_input else 0
    for rows, cols in (weight.shape for weight in weights if design.saves_weights):
        size = round_up(size, ALIGNMENT) + packed_bytes(cols, rows, design.scales, True)
    has_saved = design.saves_input or design.saves_weights
    dtype = rest[-len(design) - 1]
    outputs = [x.new_empty((*leading, weight.shape[0]), dtype=dtype) for weight in weights]
    saved = x.new_empty(size, dtype=torch.uint8) if has_saved else None
    return *outputs, *[None] * (LAYERS - len(outputs)), saved


@torch.library.register_fake(_block_backward, lib=library)
def _gradient_shapes(grad_y: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    x, *parameters = rest[2 : 2 + _DIFFERENTIABLE]
    x_dtype, (for_x, *wanted) = rest[-len(Design._fields) - 2 :][:2]
    shape = (*grad_y.shape[:-1], parameters[2].shape[1]) if x is None else x.shape

    def gradient(parameter: Tensor) -> Tensor:
        if is_by_column(parameter.shape, parameter.stride()):
            return parameter.new_empty(parameter.shape[::-1]).t()
        return parameter.new_empty(parameter.shape)

    found = (gradient(it) if on else None for it, on in zip(parameters, wanted, strict=True))
    return grad_y.new_empty(shape, dtype=x_dtype) if for_x else None, *found


@register_flop_formula(torch.ops.fp8rt.block)
def _block_flops(x: torch.Size, *rest: Any, **_: Any) -> Any:
    return 2 * math.prod(x[:-1]) * sum(map(math.prod, _weights(rest)))


@register_flop_formula(torch.ops.fp8rt.block_backward)
def _gradient_flops(grad_y: torch.Size, *rest: Any, **_: Any) -> Any:
    wanted, sizes = rest[-len(Design._fields) - 1], [*map(math.prod, _weights(rest[3:]))]
    total = sum(
        size * (any(wanted[:3]) + on) for size, on in zip(sizes, wanted[3::2], strict=False)
    )
    if _design(rest).activation and not any(wanted[:3]):
        total += sizes[-1] * any(wanted[: 1 + 2 * len(sizes)])
    return 2 * math.prod(grad_y[:-1]) * total


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    x, design, count = inputs[0], _design(inputs), len(_weights(inputs[1:]))
    hidden = (*output[: count - 1], None)[:2] if design.activation else (None, None)
    ctx.save_for_backward(x if design.norm else None, *inputs[1:9], *hidden, output[-1])
    ctx.design, ctx.options, ctx.input_count = design, (*inputs[9:13], x.dtype), len(inputs)
    ctx.results = slice(count - 1, count) if design.activation else slice(max(count, 1))
    ctx.set_materialize_grads(False)


def _differentiate_norm(design: Design, grad_y: Tensor, wanted: Any, *operands: Any) -> Any:
    """By PyTorch's own operators, which have a second derivative and take batched gradients."""
    (x, weight, bias), create_graph = operands, is_grad_enabled()
    normalize = functional.layer_norm if design.norm == "layer" else functional.rms_norm
    with torch.enable_grad():
        y = normalize(x.float(), x.shape[-1:], eps=design.epsilon)
        y = y if weight is None else y * (weight.float() + (design.norm == "gemma"))
        y = y if bias is None else y + bias
    inputs = [it for it, on in zip(operands, wanted, strict=False) if on]
    found = iter(torch.autograd.grad(y, inputs, grad_y.float(), create_graph=create_graph))
    return [next(found) if on else None for on in wanted]


def _backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
    needed, design = ctx.needs_input_grad, ctx.design
    # The operator has outputs that only its backward pass reads, and the function has not.
    grads = [*given[ctx.results]] if len(given) > LAYERS else [*given]
    wanted = [*needed[:_DIFFERENTIABLE]]
    some = next((it for it in grads if it is not None), None)
    if some is None or True not in wanted:
        return (None,) * len(needed)
    saved = ctx.saved_tensors
    if saved[3] is None and (is_grad_enabled() or not torch._C._has_storage(some)):
        found = _differentiate_norm(design, some, wanted, *saved[:3])
    elif is_grad_enabled():
        raise second_derivative_error()
    else:
        for at, grad in enumerate(grads):
            if grad is None:
                grads[at] = some.new_zeros((*some.shape[:-1], saved[3 + 2 * at].shape[0]))
                wanted[3 + 2 * at : 5 + 2 * at] = False, False
        is_watched = is_dynamo_compiling() or type(some) not in PLAIN or dispatch_modes()
        run = _block_backward if is_watched else _block_passes.backward
        found = run(*(*grads, None, None)[:LAYERS], *saved, *ctx.options, wanted, *design)
    return *found, *(None,) * (len(needed) - _DIFFERENTIABLE)


torch.library.register_autograd(_block, _backward, setup_context=_save, lib=library)


class Fp8Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Any) -> Any:
        # The states are kept for a backward pass that outlives their layers.
        inputs, ctx.states = given[-1]
        output = _block_passes.forward(*inputs)
        _save(ctx, inputs, output)
        return output[ctx.results]

    backward = staticmethod(_backward)


_apply = super(torch.autograd.Function, Fp8Block).apply
Fp8Block._backward_cls.apply = _backward


class Norm(NamedTuple):
    kind: str
    epsilon: float
    weight: Tensor | None
    bias: Tensor | None
    # Of its result.
    dtype: torch.dtype


def block(
    x: Tensor,
    dtype: torch.dtype,
    norm: Norm | None,
    layers: Sequence[Any] = (),
    activation: str = "",
    packed: bool = False,
    adds_input: bool = False,
) -> Any:
    """The layers' outputs in `dtype`, only the last one's after an activation, or else the norm's.

    The layers have one recipe. Only a block with a norm and an activation can add its input.
    """
    tensors: list[Any] = [x, None, None] if norm is None else [x, norm.weight, norm.bias]
    for layer in layers:
        tensors += [layer._matrix(), layer.bias]
    states, lacking = [layer._fp8 for layer in layers], [None] * (LAYERS - len(layers))
    tensors += lacking * 2
    first, learns = states[0] if states else None, is_grad_enabled()
    weights = tensors[3 : 3 + 2 * (len(layers) - bool(activation)) : 2]
    inputs = (
        *tensors,
        *[state.ticket for state in states],
        *lacking,
        first is not None and first.ticket is not None and layers[0].training,
        dtype,
        "" if first is None else first.scales,
        first is not None and first.fast_accum,
        "" if norm is None else norm.kind,
        0.0 if norm is None else norm.epsilon,
        activation,
        packed,
        adds_input,
        learns and norm is None and any(it.requires_grad for it in weights),
        learns and first is not None and all(layer._keep_weight for layer in layers),
    )
    if is_dynamo_compiling() or dispatch_modes():
        output = _block(*inputs)
    elif learns:
        return _apply(*tensors, (inputs, states))
    else:
        output = _block_passes.forward(*inputs)
    return output[len(layers) - 1 : len(layers)] if activation else output[: max(len(layers), 1)]
