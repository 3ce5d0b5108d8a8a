"""The differentiable layer, and its passes as custom operators for compilers and other tracers.

A call goes through the dispatcher only if something there is watching. The operators change none
of their arguments. A delayed scaler does record an amax, but no result depends on that before
`Scalers.update`, and a maximum is the same however calls are ordered or repeated.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling
from torch.utils.flop_counter import register_flop_formula

from .._errors import Error, Status
from .._matrix import ALIGNMENT, round_up
from . import _passes

# A subclass may have no memory of its own, or want to see the operator.
_PLAIN = frozenset([Tensor, torch.nn.Parameter])
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
_is_jit_tracing = torch._C._is_tracing
_is_in_torch_func = torch._C._are_functorch_transforms_active
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled

# `torch.library.custom_op` would take three times as long to dispatch. As in ATen's own
# operators, a result that was not asked for is None. Inductor's cache on disk knows an operator
# only by its name and its arguments, so a change to the results' shapes must change those too.
_library = torch.library.Library("fp8rt", "DEF")
_library.define(
    "linear(Tensor x, Tensor weight, Tensor? bias, Tensor? weight_scale, Tensor? ticket, "
    "bool training, str scales, bool fast_accum, ScalarType? out_dtype, bool save_input, "
    "bool save_weight, Tensor? input_scale=None) -> (Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)
_library.define(
    "linear_backward(Tensor grad_y, Tensor? saved, Tensor? weight, Tensor? weight_scale, "
    "Tensor? ticket, bool training, str scales, bool saved_input, bool saved_weight, "
    "SymInt in_features, ScalarType? x_dtype, ScalarType? weight_dtype, ScalarType? bias_dtype, "
    "bool by_column) -> (Tensor, Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)
_library.impl("linear", _passes.forward, "CompositeExplicitAutograd")
_library.impl("linear_backward", _passes.backward, "CompositeExplicitAutograd")


def _with_shortcut(operator: Any, kernel: Callable[..., Any]) -> Any:
    """Spares a compiled graph the dispatcher, whose boxing takes as long as the pass itself."""
    dispatch = operator._op

    def call(*given: Any, **named: Any) -> Any:
        is_direct = len(given) > 1 and _is_unobserved(given[0], given[1])
        return (kernel if is_direct else dispatch)(*given, **named)

    operator._op = call  # Before any table holds the operator, whose hash is that of `_op`.
    return operator


def _is_unobserved(first: Tensor, second: Tensor | None) -> bool:
    """Whether the dispatcher would do nothing but call the kernel."""
    if type(first) not in _PLAIN or (second is not None and type(second) not in _PLAIN):
        return False
    return not (
        is_grad_enabled()
        or first.is_meta
        or _dispatch_modes()
        or _has_function_mode()
        or _is_in_torch_func()
        or _is_jit_tracing()
        or is_dynamo_compiling()
        or profiler._is_profiler_enabled
    )


_linear = _with_shortcut(torch.ops.fp8rt.linear.default, _passes.forward)
_linear_backward = _with_shortcut(torch.ops.fp8rt.linear_backward.default, _passes.backward)


@torch.library.register_fake(_linear, lib=_library)
def _linear_shapes(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    scales, _, out_dtype, save_input, save_weight = rest[4:9]
    (n, k), leading = weight.shape, x.shape[:-1]
    torch._check(
        x.dim() > 0 and x.shape[-1] == k,
        lambda: f"x has shape {list(x.shape)}, but must end in the weight's {k} features",
    )
    size = _passes.packed_bytes(k, math.prod(leading), scales, False) if save_input else 0
    if save_weight:
        size = round_up(size, ALIGNMENT) + _passes.packed_bytes(k, n, scales, True)
    saved = x.new_empty(size, dtype=torch.uint8) if save_input or save_weight else None
    return x.new_empty((*leading, n), dtype=out_dtype), saved


@torch.library.register_fake(_linear_backward, lib=_library)
def _gradient_shapes(grad_y: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    k, x_dtype, weight_dtype, bias_dtype, by_column = rest[8:]
    *leading, n = grad_y.shape

    def gradient(dtype: torch.dtype | None, *shape: int) -> Any:
        return dtype and grad_y.new_empty(shape, dtype=dtype)

    grad_weight = gradient(weight_dtype, k, n).t() if by_column else gradient(weight_dtype, n, k)
    return gradient(x_dtype, *leading, k), grad_weight, gradient(bias_dtype, n)


@register_flop_formula(torch.ops.fp8rt.linear)
def _linear_flops(x: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> Any:
    return 2 * math.prod(x) * weight[0]


@register_flop_formula(torch.ops.fp8rt.linear_backward)
def _gradient_flops(grad_y: torch.Size, *rest: Any, **_: Any) -> Any:
    k, x_dtype, weight_dtype = rest[8:11]
    return 2 * math.prod(grad_y) * k * ((x_dtype is not None) + (weight_dtype is not None))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    x, weight, bias, weight_scale, ticket, training, scales, _, _, has_input, has_weight, _ = inputs
    for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
    if for_x and not has_weight:
        ctx.save_for_backward(output[1], weight, weight_scale)
    else:
        ctx.save_for_backward(output[1], None, None)
    ctx.options = (
        ticket,
        training,
        scales,
        has_input,
        has_weight,
        weight.shape[1],
        x.dtype if for_x else None,
        weight.dtype if for_weight else None,
        bias.dtype if for_bias else None,
        # Autograd would copy a gradient whose strides are not its parameter's.
        for_weight and not weight.is_contiguous() and weight.stride(0) == 1,
    )
    # Otherwise the operator's saved outputs would each get a gradient of zeros.
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad_y: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    if grad_y is None or True not in needed[:3]:
        return (None,) * len(needed)
    if is_grad_enabled():
        raise Error(
            "create_graph is True, but an FP8 layer has no second derivative; "
            "leave this layer out of convert with its filter",
            Status.UNSUPPORTED,
        )
    is_watched = is_dynamo_compiling() or type(grad_y) not in _PLAIN or _dispatch_modes()
    run = _linear_backward if is_watched or grad_y.is_meta else _passes.backward
    return (*run(grad_y, *ctx.saved_tensors, *ctx.options), *(None,) * (len(needed) - 3))


torch.library.register_autograd(_linear, _backward, setup_context=_save, lib=_library)


class Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _x: Tensor, _weight: Tensor, _bias: Tensor | None, call: Any) -> Tensor:
        # The state is kept for a backward pass that outlives its layer.
        inputs, ctx.state = call
        output = _passes.forward(*inputs)
        _save(ctx, inputs, output)
        return output[0]

    backward = staticmethod(_backward)


# PyTorch's two wrappers take several microseconds to support torch.func, which is refused, and to
# choose between `backward` and `vjp`.
_apply = super(torch.autograd.Function, Fp8Linear).apply
Fp8Linear._backward_cls.apply = _backward


def _check_transforms(*operands: Tensor | None) -> None:
    """These cannot see into the library, and would fail obscurely or lose a derivative."""
    if _is_jit_tracing():
        transform = "torch.jit.trace"
    elif _is_in_torch_func():
        transform = "torch.func"
    elif any(it is not None and forward_ad.unpack_dual(it).tangent is not None for it in operands):
        transform = "forward-mode differentiation"
    else:
        return
    raise Error(f"an FP8 layer does not work under {transform}", Status.UNSUPPORTED)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scales: str,
    weight_scale: Tensor | None = None,
    input_scale: Tensor | None = None,
    state: Any = None,
    keep_weight: bool = False,
    training: bool = False,
) -> Tensor:
    """Under autocast only y's dtype changes: operands are quantized from whatever they are."""
    is_watched = is_dynamo_compiling()
    if not is_watched:
        is_watched = type(x) not in _PLAIN
        if is_watched and (not isinstance(x, Tensor) or x.is_nested):
            raise Error(f"the input is of type {type(x).__name__}, but must be a dense tensor")
        if _is_jit_tracing() or _is_in_torch_func() or forward_ad._current_level >= 0:
            _check_transforms(x, weight, bias)
        is_watched = is_watched or type(weight) not in _PLAIN or x.is_meta or _dispatch_modes()
    dtype = None
    if _is_any_autocast_enabled():
        kind = "cuda" if x.is_cuda else "cpu"
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    learns = is_grad_enabled()
    inputs = (
        x,
        weight,
        bias,
        weight_scale,
        None if state is None else state.ticket,
        training,
        scales,
        state is not None and state.fast_accum,
        dtype,
        learns and weight.requires_grad,
        learns and keep_weight and x.requires_grad,
        input_scale,
    )
    if is_watched:
        return _linear(*inputs)[0]
    if learns:
        return _apply(x, weight, bias, (inputs, state))
    return _passes.forward(*inputs)[0]
