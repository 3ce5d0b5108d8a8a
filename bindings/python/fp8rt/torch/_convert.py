"""Turns a model's linear layers into FP8 ones, in place."""

import functools
import warnings
from collections.abc import Callable, Set
from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize

from .._arguments import flag, refuse
from .._errors import Error
from ._layers import Linear, TrainableLayer, TransposedLayer
from ._state import LayerState, Recipe, template_of

Model = TypeVar("Model", bound=torch.nn.Module)

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# What torch.compile and checkpoint_wrapper add to a module's name.
CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module"
_WRAPPERS = ("_orig_mod", CHECKPOINT_WRAPPER)


def convert(
    model: Model,
    recipe: Recipe = "row",
    filter: Callable[[torch.nn.Module, str], bool] | None = None,
    *,
    keep_weight: bool | None = None,
) -> Model:
    """Makes the linear layers for which `filter(layer, name)` holds multiply in FP8.

    Each stays the same object, so its parameters, ties, hooks and optimizer state are untouched.
    One that is in FP8 already gets the new recipe. The other arguments are as for `Linear`.
    """
    check_model(model)
    if filter is not None and not callable(filter):
        raise refuse("filter", filter, "a function of a layer and its name")
    template = template_of(recipe)
    keep_weight = None if keep_weight is None else flag("keep_weight", keep_weight)

    # All that can fail comes first, so that an error leaves the model as it was.
    bypassed, changes, left = bypassed_layers(model), [], []
    for name, layer in model.named_modules():
        base = _linear_base(type(layer))
        if base is None or layer in bypassed or (filter is not None and not filter(layer, name)):
            continue
        if obstacle := _obstacle(layer, base):
            left.append(f"{name or 'the model'} ({obstacle})")
        else:
            state = LayerState(template, next(layer.parameters()).device)
            changes.append((layer, _class_for(layer), state))
    if left:
        warnings.warn(f"fp8rt left these layers as they were: {'; '.join(left)}", stacklevel=2)
    elif not changes:
        cause = "the model has none" if filter is None else "the filter accepted none"
        warnings.warn(f"fp8rt found no linear layer to convert: {cause}", stacklevel=2)

    for layer, fp8_class, state in changes:
        layer.__class__ = fp8_class
        layer._adopt(state, keep_weight)
    disable_fused_paths(model, {layer for layer, _, _ in changes})
    return model


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise Error(f"model is of type {type(model).__name__}, but must be a torch.nn.Module")


def bare_name(name: str, wrappers: tuple[str, ...] = _WRAPPERS) -> str:
    return ".".join(part for part in name.split(".") if part and part not in wrappers)


def bypassed_layers(model: torch.nn.Module) -> set[torch.nn.Module]:
    """Those that are never called, so that converting them would change nothing but their name."""
    attentions = (each for each in model.modules() if isinstance(each, torch.nn.MultiheadAttention))
    return {attention.out_proj for attention in attentions}


def disable_fused_paths(model: torch.nn.Module, layers: Set[torch.nn.Module]) -> None:
    """For inference an encoder has one kernel for a whole block, which would skip `layers`."""
    for module in model.modules():
        if isinstance(module, torch.nn.TransformerEncoderLayer):
            if not layers.isdisjoint(module.children()):
                # It serves only to choose that kernel; `activation` is what runs otherwise.
                module.activation_relu_or_gelu = 0
        elif isinstance(module, torch.nn.TransformerEncoder):
            module.use_nested_tensor &= layers.isdisjoint(module.modules())


def _linear_base(kind: type) -> Any:
    """The class whose `forward` fp8rt can stand in for, found without importing transformers."""
    for base in kind.__mro__:
        is_conv1d = (base.__module__, base.__name__) == ("transformers.pytorch_utils", "Conv1D")
        if is_conv1d or base in (Linear, TransposedLayer, torch.nn.Linear):
            return base
    return None


def _obstacle(layer: torch.nn.Module, base: Any) -> str | None:
    if type(layer).forward is not base.forward or "forward" in vars(layer):
        return f"this {type(layer).__name__} has a forward of its own"
    for parameter in layer.parameters():
        if torch.nn.parameter.is_lazy(parameter):
            return "it is lazy and has not run yet"
        if parameter.dtype not in _DTYPES:
            return f"it holds {parameter.dtype}"
    return None


def _class_for(layer: torch.nn.Module) -> type:
    kind: type = type(layer)
    if parametrize.is_parametrized(layer) and not isinstance(layer, TrainableLayer):
        # Removing a parametrization edits the layer's own class, and then returns to its base.
        return type(kind.__name__, (_fp8_class(kind.__bases__[0]),), dict(vars(kind)))
    return _fp8_class(kind)


@functools.cache
def _fp8_class(original: type) -> type:
    if issubclass(original, TrainableLayer):
        return original
    if original is torch.nn.Linear:
        return Linear

    def reduce(layer: torch.nn.Module, _protocol: int) -> tuple[Any, ...]:
        # Pickle cannot find this class by its name.
        return _blank_layer, (original,), layer.__getstate__()

    is_linear = issubclass(original, torch.nn.Linear)
    bases = (original, Linear) if is_linear else (TransposedLayer, original)
    return type(f"Fp8{original.__name__}", bases, {"__reduce_ex__": reduce})


def _blank_layer(original: type) -> Any:
    return object.__new__(_fp8_class(original))
