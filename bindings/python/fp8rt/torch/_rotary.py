"""The rotary embedding (RoPE) of a fused attention in eager mode.

That of transformers launches five kernels for each tensor, and autograd ten more. Beside FP8
matmuls they are a tenth of a step. This one launches three each way. A compiler needs no such help.
"""

import functools
import inspect
import types
from operator import is_
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from ._operators import PLAIN, dispatch_modes, is_transformed

_NAME = "apply_rotary_pos_emb"
# By the names that it uses: whether it rounds its results to the inputs' dtypes.
_KNOWN = {
    "unsqueeze rotate_half": False,
    "unsqueeze shape torch cat rotate_half": False,
    "dtype unsqueeze rotate_half to": True,
}
_compiler_hook = torch._C._dynamo.eval_frame.get_eval_frame_callback
# For each class's `forward`: its globals, the values that they had, and the copy made of it then.
_copies: dict[Any, tuple[Any, Any, Any]] = {}
_NO_COPY = None, None, None


def _rotate(x: Tensor, cos: Tensor, sines: Any, sign: int) -> Any:
    """`x * cos`, plus each half of x times the sines of the other half, with opposite signs."""
    if is_grad_enabled() and x.requires_grad:
        return _apply(x, cos, sines, sign)
    y = x * cos
    (x_left, x_right), (left, right) = x.chunk(2, -1), y.chunk(2, -1)
    if dispatch_modes():  # Selective checkpointing may have kept y.
        left = left.addcmul(x_right, sines[0], value=sign)
        return torch.cat((left, right.addcmul(x_left, sines[1], value=-sign)), -1)
    left.addcmul_(x_right, sines[0], value=sign)
    right.addcmul_(x_left, sines[1], value=-sign)
    return y


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sines: Any, sign: int) -> Any:
        ctx.save_for_backward(cos, *sines)
        ctx.sign = sign
        return _rotate(x, cos, sines, sign)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Any:
        cos, *sines = ctx.saved_tensors
        return _rotate(grad_y, cos, sines[::-1], -ctx.sign), None, None, None


_apply = super(torch.autograd.Function, Rotary).apply


def _embed(original: Any, keeps_dtype: bool, *given: Any, **named: Any) -> Any:
    if named or len(given) != 4 or not PLAIN.issuperset(map(type, given)):
        return original(*given, **named)
    q, k, cos, sin = given
    width = cos.shape[-1] if cos.dim() == 3 else 0
    fits = width > 0 and width % 2 == 0 and q.shape[3:] == k.shape[3:] == (width,)
    are_alike = (cos.shape, cos.dtype) == (sin.shape, sin.dtype)
    if not (fits and are_alike) or cos.requires_grad or sin.requires_grad:
        return original(*given)
    if cos.shape[0] > 1:
        cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    tables, (batch, heads, length, _) = (cos, sin.chunk(2, -1), -1), q.shape
    if length == 1 and not is_grad_enabled() and (k.shape[::2], k.dtype) == ((batch, 1), q.dtype):
        # Decoding waits for the host, to which a copy costs less than three launches.
        both = _rotate(torch.cat((q, k), 1), *tables)
        new_q, new_k = both.split_with_sizes((heads, k.shape[1]), 1)
    else:
        new_q, new_k = _rotate(q, *tables), _rotate(k, *tables)
    return (new_q.to(q.dtype), new_k.to(k.dtype)) if keeps_dtype else (new_q, new_k)


def _names_in(function: Any, scope: dict[str, Any]) -> str:
    """Those that it uses, if that module defined it."""
    if hasattr(type(function), "kernel_layer_name"):
        # Where the package `kernels` is installed, it wraps the function in a module.
        cells = type(function).forward.__closure__
        function = cells[0].cell_contents if cells else None
    is_own = type(function) is types.FunctionType and function.__globals__ is scope
    return " ".join(function.__code__.co_names) if is_own else ""


def _rebound(forward: Any) -> Any:
    """A copy, with its decorators, whose globals hold this rotary embedding for a known one."""
    if type(forward) is not types.FunctionType:
        return forward
    scope, cells = forward.__globals__, forward.__closure__
    if (inner := getattr(forward, "__wrapped__", None)) is not None:
        own = types.CellType(_rebound(inner))
        cells = cells and tuple([own if it.cell_contents is inner else it for it in cells])
    else:
        keeps_dtype = _KNOWN.get(_names_in(scope.get(_NAME), scope))
        if keeps_dtype is None or _names_in(scope.get("rotate_half"), scope) != "shape torch cat":
            return forward
        scope = scope | {_NAME: functools.partial(_embed, scope[_NAME], keeps_dtype)}
    copy = types.FunctionType(forward.__code__, scope, None, forward.__defaults__, cells)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def with_own_rotary(attention: torch.nn.Module, forward: Any) -> Any:
    """What to call for its `forward`. Other models keep the rotary embedding of transformers."""
    # A compiler that has given up on the caller may still take the copy, and add to its globals.
    if _compiler_hook() or is_transformed():
        return forward
    scope, values, copy = _copies.get(forward, _NO_COPY)
    if copy is None or len(scope) != len(values) or not all(map(is_, scope.values(), values)):
        scope = getattr(inspect.unwrap(forward), "__globals__", {})
        _copies[forward] = scope, [*scope.values()], (copy := _rebound(forward))
    for function in (scope.get(_NAME), *vars(attention).get("_kernel_funcs", {}).values()):
        if "forward" in getattr(function, "__dict__", ()):  # It has a kernel from the hub.
            return forward
    return copy
