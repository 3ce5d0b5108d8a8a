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
from ._sharing import saved_input_for

# A subclass may have no memory of its own, or want to see the operator.
PLAIN = frozenset([Tensor, torch.nn.Parameter])
dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
_is_jit_tracing = torch._C._is_tracing
_is_in_torch_func = torch._C._are_functorch_transforms_active
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled

# `torch.library.custom_op` would take three times as long to dispatch. As in ATen's own
# operators, a result that was not asked for is None. Inductor's cache on disk knows an operator
# only by its name and its arguments, so a change to the results' shapes must change those too.
library = torch.library.Library("fp8rt", "DEF")


def define(schema: str, kernel: Callable[..., Any]) -> Any:
    """An operator that spares a compiled graph the dispatcher, which costs as much as a pass."""
    name = library.define(schema, tags=torch.Tag.pt2_compliant_tag)
    library.impl(name, kernel, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.fp8rt, name).default
    dispatch = operator._op

    def call(*given: Any, **named: Any) -> Any:
        is_direct = len(given) > 1 and _is_unobserved(given[0], given[1])
        return (kernel if is_direct else dispatch)(*given, **named)

    operator._op = call  # Before any table holds the operator, whose hash is that of `_op`.
    return operator


def _is_unobserved(first: Tensor, second: object) -> bool:
    """Whether the dispatcher would do nothing but call the kernel."""
    if type(first) not in PLAIN or (type(second) not in PLAIN and isinstance(second, Tensor)):
        return False
    return not (
        is_grad_enabled()
        or first.is_meta
        or dispatch_modes()
        or _has_function_mode()
        or _is_in_torch_func()
        or _is_jit_tracing()
        or is_dynamo_compiling()
        or profiler._is_profiler_enabled
    )


_linear = define(
    "linear(Tensor x, Tensor weight, Tensor? bias, Tensor? weight_scale, Tensor? ticket, "
    "bool training, str scales, bool fast_accum, ScalarType? out_dtype, bool save_input, "
    "bool save_weight, Tensor? input_scale=None, Tensor? shared=None, Tensor? quantized=None)"
    " -> (Tensor, Tensor)",
    _passes.forward,
)
_linear_backward = define(
    "linear_backward(Tensor grad_y, Tensor? saved, Tensor? shared, Tensor? weight, "
    "Tensor? weight_scale, Tensor? ticket, bool training, str scales, bool saved_input, "
    "bool saved_weight, SymInt in_features, ScalarType? x_dtype, ScalarType? weight_dtype, "
    "ScalarType? bias_dtype, bool by_column) -> (Tensor, Tensor, Tensor)",
    _passes.backward,
)
# It is functional, so a compiler makes one call of all that have the same input.
_quantize = define("quantize(Tensor x, str scales) -> (Tensor, Tensor)", _passes.quantize)


@torch.library.register_fake(_quantize, lib=library)
def _quantized_shapes(x: Tensor, scales: str) -> tuple[Tensor, ...]:
    m, k = math.prod(x.shape[:-1]), x.shape[-1]
    sizes = _passes.packed_bytes(m, k, scales, False), _passes.packed_bytes(k, m, scales, False)
    return tuple(x.new_empty(size, dtype=torch.uint8) for size in sizes)


@torch.library.register_fake(_linear, lib=library)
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


@torch.library.register_fake(_linear_backward, lib=library)
def _gradient_shapes(grad_y: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    k, x_dtype, weight_dtype, bias_dtype, by_column = rest[9:]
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
    k, x_dtype, weight_dtype = rest[9:12]
    return 2 * math.prod(grad_y) * k * ((x_dtype is not None) + (weight_dtype is not None))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    x, weight, bias, weight_scale, ticket, training, scales, *options, shared, _ = inputs
    _, _, has_input, has_weight, _ = options
    for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
    # Without an FP8 copy of x, the weight's gradient is made from x itself.
    real_x = x if for_weight and not has_input and shared is None else None
    for_weight = for_weight and real_x is None
    weights = (weight, weight_scale) if for_x and not has_weight else (None, None)
    ctx.save_for_backward(real_x, output[1], shared, *weights)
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
        for_weight and _passes.is_by_column(weight.shape, weight.stride()),
    )
    # Otherwise the operator's saved outputs would each get a gradient of zeros.
    ctx.set_materialize_grads(False)


def second_derivative_error() -> Error:
    return Error(
        "create_graph is True, but an FP8 layer has no second derivative; "
        "leave this layer out of convert with its filter",
        Status.UNSUPPORTED,
    )


def backward_for(grad_y: Tensor) -> Any:
    """A layer's backward pass, as an operator if something is watching."""
    is_watched = is_dynamo_compiling() or type(grad_y) not in PLAIN or dispatch_modes()
    return _linear_backward if is_watched or grad_y.is_meta else _passes.backward


def _backward(ctx: Any, grad_y: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    if grad_y is None or True not in needed[:3]:
        return (None,) * len(needed)
    if is_grad_enabled():
        raise second_derivative_error()
    x, *saved = ctx.saved_tensors
    grad_x, grad_weight, grad_bias = backward_for(grad_y)(grad_y, *saved, *ctx.options)
    if x is not None:
        rows = math.prod(x.shape[:-1])
        grad_y, x = grad_y.reshape(rows, grad_y.shape[-1]), x.reshape(rows, x.shape[-1])
        grad_weight = grad_y.t() @ x.to(grad_y.dtype)
    return grad_x, grad_weight, grad_bias, *(None,) * (len(needed) - 3)


torch.library.register_autograd(_linear, _backward, setup_context=_save, lib=library)


class Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _x: Tensor, _weight: Tensor, _bias: Tensor | None, call: Any) -> Tensor:
        # The state is kept for a backward pass that outlives its layer.
        inputs, ctx.state, ctx.sharing = call
        output = _passes.forward(*inputs)
        _save(ctx, inputs, output)
        if ctx.sharing and ctx.sharing.saved is None:
            ctx.sharing.saved = output[1]
        return output[0]

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.sharing:
            ctx.sharing.forget()
        return _backward(ctx, grad_y)


# PyTorch's two wrappers take several microseconds to support torch.func, which is refused, and to
# choose between `backward` and `vjp`.
_apply = super(torch.autograd.Function, Fp8Linear).apply
Fp8Linear._backward_cls.apply = Fp8Linear.backward


def is_transformed() -> bool:
    """Whether PyTorch is tracing or differentiating in a way that may need its own operators."""
    if is_dynamo_compiling():
        return False
    return bool(_is_jit_tracing() or _is_in_torch_func() or forward_ad._current_level >= 0)


def is_dtensor(tensor: object) -> bool:
    """Without importing its class, which takes a second."""
    return hasattr(tensor, "device_mesh")


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    if not _is_any_autocast_enabled():
        return None
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def check_transforms(*operands: Tensor | None) -> None:
    """These cannot see into the library, and would fail obscurely or lose a derivative."""
    if not is_transformed():
        return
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
    may_share: bool = False,
) -> Tensor:
    """Under autocast only y's dtype changes: operands are quantized from whatever they are."""
    is_watched = is_dynamo_compiling()
    if not is_watched:
        is_watched = type(x) not in PLAIN
        if is_watched and (not isinstance(x, Tensor) or x.is_nested):
            raise Error(f"the input is of type {type(x).__name__}, but must be a dense tensor")
        if _is_jit_tracing() or _is_in_torch_func() or forward_ad._current_level >= 0:
            check_transforms(x, weight, bias)
        is_watched = is_watched or type(weight) not in PLAIN or x.is_meta or dispatch_modes()
    if is_watched and (is_dtensor(x) or is_dtensor(weight)):
        from . import _dtensor

        options = scales, weight_scale, input_scale, state, keep_weight, training
        return _dtensor.linear(linear, x, weight, bias, *options)
    dtype, learns = autocast_dtype(x), is_grad_enabled()
    saves_input, sharing, shared, quantized = learns and weight.requires_grad, None, None, None
    saves_input = saves_input and (state is None or state.fp8_grad_weight)
    if may_share and saves_input:
        if not is_watched:
            sharing = saved_input_for(x, state)
            shared = sharing and sharing.saved
        elif is_dynamo_compiling() and state.ticket is None:
            quantized, shared = _quantize(x.detach(), scales)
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
        saves_input and shared is None,
        learns and keep_weight and x.requires_grad,
        input_scale,
        shared,
        quantized,
    )
    if is_watched:
        return _linear(*inputs)[0]
    if learns:
        return _apply(x, weight, bias, (inputs, state, sharing))
    return _passes.forward(*inputs)[0]
