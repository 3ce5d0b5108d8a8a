"""Modules that run as fused blocks whenever nothing could tell the difference.

Each is a mixin before a class that `_fuse.py` knows. It looks at its parts in every call, and runs
its original `forward` if one has been replaced, wrapped or hooked, or if the input is unusual.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.module import _has_any_global_hook

from ._block import Norm, block
from ._layers import Linear, Projected, TransposedLayer
from ._operators import PLAIN, autocast_dtype, is_transformed

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_SMALLEST_EPSILON = torch.finfo(torch.float32).tiny
_ACTIVATIONS = {
    functional.silu: "silu",
    functional.gelu: "gelu",
    functional.relu: "relu",
    nn.SiLU: "silu",
    nn.ReLU: "relu",
}
_ACTIVATIONS_OF_TRANSFORMERS = {
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "ReLUSquaredActivation": "relu_squared",
    **dict.fromkeys(["GELUTanh", "NewGELUActivation", "AccurateGELUActivation"], "gelu_tanh"),
}


def home_of(function: object) -> str:
    """The module that defines it, which `functools.wraps` cannot disguise."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


def _is_unwatched(module: Any) -> bool:
    """Whether a call of it would do nothing but run its class's `forward`."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or type(module).__call__ is not nn.Module.__call__
        or _has_any_global_hook()
    )


def _is_plain(tensor: Any, device: torch.device) -> bool:
    return type(tensor) in PLAIN and tensor.dtype in _DTYPES and tensor.device == device


def _is_usual(x: Any) -> bool:
    if type(x) not in PLAIN or x.dtype not in _DTYPES or x.layout != torch.strided or x.is_nested:
        return False
    return (x.is_cuda or x.device.type == "cpu") and x.dim() > 0 and not is_transformed()


def activation_of(function: Any) -> str:
    """Its name in a block, or "" if it has none."""
    if not isinstance(function, nn.Module):
        return next((name for it, name in _ACTIVATIONS.items() if it is function), "")
    kind = type(function)
    if not _is_unwatched(function):
        return ""
    if kind is nn.GELU:
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(function.approximate, "")
    if kind.__module__ == "transformers.activations":
        return _ACTIVATIONS_OF_TRANSFORMERS.get(kind.__name__, "")
    return _ACTIVATIONS.get(kind, "")


def _is_idle_dropout(module: Any) -> bool:
    is_dropout = type(module) is nn.Dropout and _is_unwatched(module)
    return is_dropout and (not module.training or module.p == 0)


def _is_layer(module: Any) -> bool:
    forward = getattr(type(module), "forward", None)
    return forward is Linear.forward or forward is TransposedLayer.forward


def _fit_together(x: Tensor, layers: Sequence[Any], readers: int, packed: bool) -> bool:
    """Whether they are FP8 layers of one recipe, with sizes that cause no error or broadcast."""
    if not all(_is_layer(layer) and _is_unwatched(layer) for layer in layers):
        return False
    first, device = layers[0], x.device
    for at, layer in enumerate(layers):
        weight = layer._parameters.get("weight")  # None if it is computed.
        if layer._fp8.kind != first._fp8.kind or not _is_plain(weight, device):
            return False
        if first._fp8.ticket is not None and layer.training != first.training:
            return False
        if layer.bias is not None and not _is_plain(layer.bias, device):
            return False
        features = layer._sizes()[1]
        if at < readers:
            if features != x.shape[-1] or (at and layer._fp8 is first._fp8):
                return False
        elif any(it._sizes()[0] != features * (1 + packed) for it in layers[:readers]):
            return False
    return readers == 1 or first._fp8.can_share_input


class Normed:
    """Stands for a norm's output, on its way to a module that may never need it as real values."""

    def __init__(self, module: Any, x: Tensor, norm: Norm) -> None:
        self.module, self.x, self.norm = module, x, norm

    def values(self) -> Any:
        return self.module.forward(self.x)


def _values(x: Any) -> Any:
    return x.values() if type(x) is Normed else x


def _run(
    given: Any,
    layers: Sequence[Any],
    activation: str = "",
    packed: bool = False,
    adds: bool = False,
) -> Any:
    """The block's outputs for a tensor or a `Normed`, or None if the layers must run one by one."""
    x, norm = (given.x, given.norm) if type(given) is Normed else (given, None)
    if not _is_usual(x) or not _fit_together(x, layers, len(layers) - bool(activation), packed):
        return None
    dtype = autocast_dtype(x) or (x.dtype if norm is None else norm.dtype)
    if adds and (dtype != x.dtype or layers[-1]._sizes()[0] != x.shape[-1]):
        return None
    return block(x, dtype, norm, layers, activation, packed, adds)


class Fused(nn.Module):
    # The class that this one extends, and the `forward` that it had when it was recognized.
    _original: ClassVar[Any]
    _known_forward: ClassVar[Any]

    def _is_known(self) -> bool:
        return self._original.forward is type(self)._known_forward

    def _get_name(self) -> str:
        return f"Fused{type(self).__name__}"


def _is_fused(module: Any, kind: type[Fused]) -> bool:
    is_own = getattr(type(module), "forward", None) is kind.forward
    return is_own and _is_unwatched(module) and module._is_known()


class FusedNorm(Fused):
    # Its kind in a block, and the attribute that holds its epsilon, or that itself.
    _kind: ClassVar[str]
    _epsilon: ClassVar[str | float]
    # The result has the wider of the input's dtype and the weight's.
    _promotes: ClassVar[bool] = False

    def forward(self, *given: Any, **named: Any) -> Any:
        norm = self._norm_for(given[0]) if len(given) == 1 and not named else None
        if norm is None:
            return super().forward(*given, **named)
        (x,) = given
        if x.dim() == 4 and not x.is_contiguous() and x.transpose(1, 2).is_contiguous():
            # Attention's heads, whose rows would otherwise be copied into order.
            y = block(x.transpose(1, 2), x.dtype, norm)[0].transpose(1, 2)
        else:
            y = block(x, x.dtype, norm)[0]
        return y if norm.dtype == x.dtype else y.to(norm.dtype)

    def _defer(self, x: Any) -> Any:
        norm = self._norm_for(x)
        return self.forward(x) if norm is None else Normed(self, x, norm)

    def _norm_for(self, x: Any) -> Norm | None:
        if not (_is_usual(x) and self._is_known()):
            return None
        weight, bias = getattr(self, "weight", None), getattr(self, "bias", None)
        features, epsilon, dtype = (x.shape[-1],), self._epsilon, x.dtype
        for parameter in (weight, bias):
            if parameter is not None:
                if not _is_plain(parameter, x.device) or tuple(parameter.shape) != features:
                    return None
                dtype = torch.promote_types(dtype, parameter.dtype)
        if tuple(getattr(self, "normalized_shape", features)) != features:
            return None
        # What PyTorch's norms make of autocast and mixed dtypes depends on the device and release.
        is_narrow = isinstance(self, (nn.LayerNorm, nn.RMSNorm)) and x.dtype != torch.float32
        if is_narrow and (dtype != x.dtype or autocast_dtype(x) is not None):
            return None
        epsilon = getattr(self, epsilon) if isinstance(epsilon, str) else epsilon
        if epsilon is None:
            epsilon = torch.finfo(torch.float32).eps
        if not isinstance(epsilon, float) or not _SMALLEST_EPSILON <= epsilon <= 1:
            return None
        return Norm(self._kind, epsilon, weight, bias, dtype if self._promotes else x.dtype)


class FusedMlp(Fused):
    # The names of its layers in order, of its activation, and of what follows the last layer.
    _layers: ClassVar[tuple[str, ...]]
    _activation: ClassVar[str]
    _after: ClassVar[str] = ""
    _packed: ClassVar[bool] = False

    def forward(self, *given: Any, **named: Any) -> Any:
        if len(given) != 1 or named:
            return super().forward(*given, **named)
        y = self._run(given[0])
        if y is None:
            return super().forward(_values(given[0]))
        return getattr(self, self._after)(y) if self._after else y

    def _run(self, x: Any, adds_input: bool = False) -> Any:
        activation = activation_of(getattr(self, self._activation))
        if not (activation and self._is_known()):
            return None
        layers = [getattr(self, name) for name in self._layers]
        outputs = _run(x, layers, activation, self._packed, adds_input)
        return None if outputs is None else outputs[0]

    def _defer(self, x: Any) -> Any:
        return _Addend(self, x) if type(x) is Normed and not self._after else self.forward(x)


class _Addend:
    """Stands for an MLP's output that is only added to the residual stream."""

    def __init__(self, mlp: FusedMlp, normed: Normed) -> None:
        self.mlp, self.normed = mlp, normed

    @classmethod
    def __torch_function__(cls, add: Any, _types: Any, terms: Any, named: Any = None) -> Any:
        residual, self = terms  # Compilers do not follow `__radd__`.
        is_input = residual is self.normed.x
        total = self.mlp._run(self.normed, adds_input=True) if is_input else None
        return add(residual, self.mlp.forward(self.normed)) if total is None else total


class FusedAttention(Fused):
    # The names of the layers that read its input.
    _layers: ClassVar[tuple[str, ...]]

    def forward(self, hidden_states: Any, *given: Any, **named: Any) -> Any:
        layers = [getattr(self, name) for name in self._layers]
        is_alone = len(layers) == 1 and type(hidden_states) is not Normed
        outputs = None if is_alone or not self._is_known() else _run(hidden_states, layers)
        if outputs is None:
            return super().forward(_values(hidden_states), *given, **named)
        x = hidden_states.x if type(hidden_states) is Normed else hidden_states
        return super().forward(Projected(x.shape, layers, outputs), *given, **named)


class _WithStandIns:
    """A module as its own `forward` sees it, with some attributes replaced."""

    # transformers compares this with its wrappers of `forward`, so that only one checkpoints.
    forward = None

    def __init__(self, module: nn.Module, stand_ins: dict[str, Any]) -> None:
        self._module, self._stand_ins = module, stand_ins

    def __getattr__(self, name: str) -> Any:
        return self._stand_ins[name] if name in self._stand_ins else getattr(self._module, name)


class FusedDecoderLayer(Fused):
    """Runs the model's own code, in which a norm leaves its work to the modules that read it."""

    # For each such norm, its readers' names.
    _readers: ClassVar[dict[str, tuple[str, ...]]]
    # Its MLP's output is the right side of a sum, and nothing else.
    _adds_mlp: ClassVar[bool] = False

    def forward(self, *given: Any, **named: Any) -> Any:
        stand_ins = {}
        for name, readers in self._readers.items() if self._is_known() else ():
            norm, modules = getattr(self, name), [getattr(self, it) for it in readers]
            are_fused = [_is_fused(it, FusedAttention) or _is_fused(it, FusedMlp) for it in modules]
            if _is_fused(norm, FusedNorm) and all(are_fused):
                stand_ins[name] = norm._defer
                if self._adds_mlp and readers == ("mlp",):
                    stand_ins["mlp"] = self.mlp._defer
        module = _WithStandIns(self, stand_ins) if stand_ins else self
        return self._original.forward(module, *given, **named)


class FusedTransformerLayer(Fused):
    """PyTorch's own encoder and decoder layers."""

    # The name of the dropout that follows the MLP.
    _after: ClassVar[str]

    def _ff_block(self, x: Tensor) -> Any:
        activation = activation_of(self.activation) if _is_idle_dropout(self.dropout) else ""
        outputs = _run(x, [self.linear1, self.linear2], activation) if activation else None
        if outputs is None:
            return super()._ff_block(x)
        return getattr(self, self._after)(outputs[0])


def leading_mlp(modules: Sequence[Any]) -> tuple[int, str]:
    """How many of them make a layer, an activation, any dropout and a layer; and the activation."""
    if len(modules) < 3 or not _is_layer(modules[0]):
        return 0, ""
    activation, length = activation_of(modules[1]), 3 + (type(modules[2]) is nn.Dropout)
    is_mlp = activation and len(modules) >= length and _is_layer(modules[length - 1])
    return (length, activation) if is_mlp else (0, "")


class FusedSequential(Fused):
    """Takes each MLP among its modules, with any norm before it."""

    def forward(self, input: Any) -> Any:
        if not self._is_known():
            return super().forward(input)
        modules = list(self)
        while modules:
            has_norm = _is_fused(modules[0], FusedNorm)
            rest = modules[has_norm:]
            (length, activation), outputs = leading_mlp(rest), None
            if length == 3 or (length == 4 and _is_idle_dropout(rest[2])):
                input = modules[0]._defer(input) if has_norm else input
                outputs = _run(input, [rest[0], rest[length - 1]], activation)
                modules, input = rest, _values(input) if outputs is None else outputs[0]
            if outputs is None:
                input = modules[0](input)
            modules = modules[1 if outputs is None else length :]
        return input
