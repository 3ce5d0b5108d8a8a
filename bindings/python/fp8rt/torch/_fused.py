"""Modules that run as fused blocks whenever nothing could tell the difference.

Each is a mixin before a class that `_fuse.py` knows. It looks at its parts in every call, and runs
its original `forward` if one has been replaced, wrapped or hooked, or if the input is unusual.
"""

import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.nn.modules.module import _has_any_global_hook

from ._block_dispatch import NO_NORM, Layers, Norm, block
from ._layers import Linear, Projected, TransposedLayer
from ._operators import PLAIN
from ._quantized_linear import QuantizedLinear
from ._rotary import with_own_rotary
from ._state import is_checkpointed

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


def _has_own_forward(kind: Any) -> bool:
    return bool(home_of(kind.forward) == kind.__module__)


# `assume_constant_result`, which would load the compiler for everyone.
_has_own_forward._dynamo_marked_constant = True  # type: ignore[attr-defined]
_as_checkpointed: "weakref.WeakKeyDictionary[nn.Module, bool]" = weakref.WeakKeyDictionary()


def _is_recorder(hook: Any) -> bool:
    """transformers leaves one on each attention once it has been asked for any hidden state."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def _is_unwatched(module: Any, is_called: bool = False) -> bool:
    """Whether a call of it would only run its class's `forward`, or if it `is_called`, that
    nothing else would look at the arguments."""
    hooks = module._forward_hooks
    is_unwatched = not (
        (hooks and not (is_called and all(_is_recorder(it) for it in hooks.values())))
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or module._compiled_call_impl is not None
        or type(module).__call__ is not nn.Module.__call__
        or _has_any_global_hook()
    )
    if is_dynamo_compiling() or not is_checkpointed():
        return is_unwatched
    # A checkpoint must save the same tensors again in backward, even if a hook has come or gone.
    if torch._C._current_graph_task_id() < 0:
        _as_checkpointed[module] = is_unwatched
    return _as_checkpointed.get(module, is_unwatched)


def activation_of(function: Any) -> str:
    """Its name in a block, or "" if it has none."""
    if not isinstance(function, nn.Module):
        return next((name for it, name in _ACTIVATIONS.items() if it is function), "")
    kind = type(function)
    if not (_is_unwatched(function) and _has_own_forward(kind)):
        return ""
    if kind is nn.GELU:
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(function.approximate, "")
    if kind.__module__ == "transformers.activations":
        return _ACTIVATIONS_OF_TRANSFORMERS.get(kind.__name__, "")
    return _ACTIVATIONS.get(kind, "")


def _is_idle_dropout(module: Any) -> bool:
    is_dropout = type(module) is nn.Dropout and _is_unwatched(module)
    return is_dropout and (not module.training or module.p == 0)


def _is_trainable(module: Any) -> bool:
    forward = getattr(type(module), "forward", None)
    return forward is Linear.forward or forward is TransposedLayer.forward


def _is_frozen(module: Any) -> bool:
    return getattr(type(module), "forward", None) is QuantizedLinear.forward


def _is_layer(module: Any) -> bool:
    return _is_trainable(module) or _is_frozen(module)


def _trainable_layers(modules: Sequence[Any], readers: int) -> Layers | None:
    parameters: list[Any] = []
    states: list[Any] = []
    first, keeps = modules[0], True
    for at, layer in enumerate(modules):
        if not (_is_trainable(layer) and _is_unwatched(layer)):
            return None
        # Straight from the table, which is quicker, and lacks what a parametrization computes.
        state, table = layer._fp8, layer._parameters
        weight, bias = table.get("weight"), table.get("bias", False)
        if type(weight) not in PLAIN or state.kind != first._fp8.kind or not state.fp8_grad_weight:
            return None
        if state.ticket is not None and layer.training != first.training:
            return None
        if 0 < at < readers and (state is first._fp8 or not state.can_share_input):
            return None
        parameters += [weight.t() if isinstance(layer, TransposedLayer) else weight, bias]
        states.append(state)
        keeps = keeps and layer._keep_weight is True
    # Only scalers depend on the mode, and reading it would cost others a second compile.
    training = states[0].ticket is not None and first.training
    return Layers(parameters, (), states, states[0].scales, training, keeps)


def _frozen_layers(modules: Sequence[Any]) -> Layers | None:
    parameters: list[Any] = []
    scales: list[Any] = []
    recipe = ""
    for layer in modules:
        if not (_is_frozen(layer) and layer._input_limit is None and _is_unwatched(layer)):
            return None
        weight, bias, weight_scale, input_scale, own = layer._arguments()
        if recipe not in ("", own):
            return None
        parameters += [weight, bias]
        scales += [weight_scale, input_scale]
        recipe = own
    return Layers(parameters, scales, (), recipe)


class Normed:
    """Stands for a norm's output, on its way to a module that may never need it as real values."""

    def __init__(self, module: Any, x: Tensor, norm: Norm) -> None:
        self.module, self.x, self.norm, self._values = module, x, norm, None

    def values(self) -> Any:
        if self._values is None:
            self._values = self.module.forward(self.x)
        return self._values


def _values(x: Any) -> Any:
    return x.values() if type(x) is Normed else x


def _run(
    given: Any,
    modules: Sequence[Any],
    activation: str = "",
    packed: bool = False,
    adds: bool = False,
) -> Any:
    """The block's outputs for a tensor or a `Normed`, or None if the layers must run one by one."""
    if _is_frozen(modules[0]):
        layers = _frozen_layers(modules)
    else:
        layers = _trainable_layers(modules, len(modules) - bool(activation))
    if layers is None:
        return None
    if type(given) is Normed:
        outputs = block(given.x, given.norm, layers, activation, packed, adds)
        if outputs is not None or adds:
            return outputs
    return block(_values(given), NO_NORM, layers, activation, packed)


class Fused(nn.Module):
    # The class that this one extends, and the methods that it had when it was recognized.
    _original: ClassVar[Any]
    _known_methods: ClassVar[dict[str, Any]]
    # The mixin's `forward`, under the original's signature.
    _own_forward: ClassVar[Any]

    def _is_known(self) -> bool:
        original = self._original
        for name, method in self._known_methods.items():
            if getattr(original, name) is not method:
                return False
        return True

    def _get_name(self) -> str:
        return f"Fused{type(self).__name__}"


def _is_fused(module: Any, *mixins: type[Fused]) -> bool:
    """Whether a call would go straight to the mixin's `forward`, which then checks the rest."""
    kind = type(module)
    if not issubclass(kind, mixins) or kind.forward is not kind._own_forward:
        return False
    return _is_unwatched(module, issubclass(kind, FusedAttention))


class FusedNorm(Fused):
    # Its kind in a block, and the attribute that holds its epsilon, or that itself.
    _kind: ClassVar[str]
    _epsilon: ClassVar[str | float]
    # The result has the wider of the input's dtype and the weight's.
    _promotes: ClassVar[bool] = False
    _parameter_names: ClassVar[tuple[str, ...]] = ("weight",)

    def forward(self, *given: Any, **named: Any) -> Any:
        norm = self._norm_for(given[0]) if len(given) == 1 and not named else None
        if norm is None:
            return super().forward(*given, **named)
        (x,) = given
        # Attention's heads. The norms of transformers keep their strides, and PyTorch's do not.
        is_turned = norm.features is None and _has_turned_heads(x)
        outputs = block(x.transpose(1, 2) if is_turned else x, norm)
        if outputs is None:
            return super().forward(x)
        y = outputs[0].transpose(1, 2) if is_turned else outputs[0]
        is_promoted = norm.promotes and norm.weight is not None and norm.weight.dtype != y.dtype
        return y.to(torch.promote_types(y.dtype, norm.weight.dtype)) if is_promoted else y

    def _defer(self, x: Any) -> Any:
        norm = self._norm_for(x)
        return self.forward(x) if norm is None else Normed(self, x, norm)

    def _norm_for(self, x: Any) -> Norm | None:
        if type(x) not in PLAIN or not self._is_known():
            return None
        table, epsilon = self._parameters, self._epsilon
        for name in self._parameter_names:
            if name not in table:
                return None
        epsilon = getattr(self, epsilon) if isinstance(epsilon, str) else epsilon
        if epsilon is None:
            epsilon = torch.finfo(torch.float32).eps
        if not isinstance(epsilon, float) or not _SMALLEST_EPSILON <= epsilon <= 1:
            return None
        features = self.__dict__.get("normalized_shape")
        traits = self._kind, epsilon, self._promotes, isinstance(self, (nn.LayerNorm, nn.RMSNorm))
        features = None if features is None else tuple(features)
        return Norm(table.get("weight"), table.get("bias"), *traits, features)


def _has_turned_heads(x: Tensor) -> bool:
    if x.dim() != 4 or x.layout != torch.strided or x.is_nested:
        return False
    return not x.is_contiguous() and x.transpose(1, 2).is_contiguous()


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
        modules = self._modules
        activation = activation_of(modules.get(self._activation))
        if not (activation and self._is_known()):
            return None
        layers = [modules.get(name) for name in self._layers]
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
        layers = [self._modules.get(name) for name in self._layers]
        is_alone = len(layers) == 1 and type(hidden_states) is not Normed
        is_known = self._is_known()
        outputs = _run(hidden_states, layers) if is_known and not is_alone else None
        if outputs is None:
            hidden_states = _values(hidden_states)
        else:
            x = hidden_states.x if type(hidden_states) is Normed else hidden_states
            hidden_states = Projected(x.shape, layers, outputs)
        if is_dynamo_compiling() or not is_known:
            return super().forward(hidden_states, *given, **named)
        return with_own_rotary(self, self._original.forward)(self, hidden_states, *given, **named)


class _WithStandIns:
    """A module as its own `forward` sees it, with some attributes replaced."""

    # transformers compares this with its wrappers of `forward`, so that only one checkpoints.
    forward = None

    def __init__(self, module: nn.Module, stand_ins: dict[str, Any]) -> None:
        self._module = module
        for name, stand_in in stand_ins.items():
            setattr(self, name, stand_in)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class FusedDecoderLayer(Fused):
    """Runs the model's own code, in which a norm leaves its work to the modules that read it."""

    # For each such norm, its readers' names.
    _readers: ClassVar[dict[str, tuple[str, ...]]]
    # Its MLP's output is the right side of a sum, and nothing else.
    _adds_mlp: ClassVar[bool] = False

    def forward(self, *given: Any, **named: Any) -> Any:
        stand_ins, modules = {}, self._modules
        for name, readers in self._readers.items() if self._is_known() else ():
            are_fused = _is_fused(modules.get(name), FusedNorm)
            for reader in readers:
                are_fused = are_fused and _is_fused(modules.get(reader), FusedAttention, FusedMlp)
            if not are_fused:
                continue
            stand_ins[name], first = modules[name]._defer, modules[readers[0]]
            if self._adds_mlp and readers == ("mlp",):
                stand_ins["mlp"] = first._defer
            elif not first._forward_hooks:
                stand_ins[readers[0]] = first.forward
        module = _WithStandIns(self, stand_ins) if stand_ins else self
        return self._original.forward(module, *given, **named)


class FusedTransformerLayer(Fused):
    """PyTorch's own encoder and decoder layers."""

    # The name of the dropout that follows the MLP.
    _after: ClassVar[str]

    def _ff_block(self, x: Tensor) -> Any:
        is_known = self._is_known() and _is_idle_dropout(self.dropout)
        activation = activation_of(self.activation) if is_known else ""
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
