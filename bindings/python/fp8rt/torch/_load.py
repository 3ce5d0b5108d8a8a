"""Loads a checkpoint whose linear weights are FP8 into a model that was built for real ones."""

import contextlib
import warnings
from typing import Any, NamedTuple

import torch

from .._arguments import PathLike, flag, refuse
from .._errors import Error, Status
from ._checkpoint_files import read_checkpoint
from ._convert import (
    CHECKPOINT_WRAPPER,
    bare_name,
    bypassed_layers,
    check_model,
    disable_fused_paths,
)
from ._formats import is_fp8
from ._fp8_weight import Fp8Weight
from ._layers import Linear
from ._quantization_config import Scheme, config_of, pretrained_model, scheme_of, write_config
from ._quantized_linear import SCALE_NAMES, QuantizedLinear
from ._state import LayerState

Tensors = dict[str, torch.Tensor]
# What other methods, such as GPTQ and MXFP4, keep their codes in.
_PACKED = (torch.uint8, torch.int8, torch.int32)


class Leftovers(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def load_checkpoint(
    model: torch.nn.Module, path: PathLike, *, strict: bool = True, device: Any = "cpu"
) -> Leftovers:
    """Loads a safetensors file, an index of shards, or a folder with either.

    Each linear layer whose weight is FP8 there becomes a `QuantizedLinear`, in place. The other
    tensors load as in `load_state_dict`, and `strict` and the result are as they are there. What
    the model has on the meta device arrives on `device`. A refused checkpoint changes nothing.
    """
    check_model(model)
    strict, device = flag("strict", strict), _real_device(device)
    (tensors, config), pretrained = read_checkpoint(path), pretrained_model(model)
    is_fresh = not any(isinstance(each, QuantizedLinear) for each in model.modules())
    if config is None and pretrained is not None and is_fresh:
        config = config_of(pretrained)
    has_codes = any(is_fp8(each) or each.dtype in _PACKED for each in tensors.values())
    scheme = scheme_of(config) if has_codes else Scheme()
    slots: Tensors = model.state_dict(keep_vars=True)
    fp8_weights = _take_fp8_weights(model, tensors, slots, scheme)
    leftovers = _match(tensors, slots)
    if strict and any(leftovers):
        raise Error(f"{path} does not fit the model: {_describe(leftovers)}")

    # Memory may run out, so whatever needs more of it is made before the model changes.
    donors = {layer: _donor(layer, weight, device) for layer, (weight, _) in fp8_weights.items()}
    loaded = {name: tensor for name, tensor in tensors.items() if name in slots}
    made = {
        slots[name]: tensor.to(device, slots[name].dtype, copy=True)
        for name, tensor in loaded.items()
        if isinstance(slots[name], torch.Tensor) and slots[name].is_meta
    }

    for layer, donor in donors.items():
        _become(layer, donor, fp8_weights[layer][1], scheme)
    _materialize(model, made)
    model.load_state_dict(loaded, strict=False)
    disable_fused_paths(model, donors.keys())
    if pretrained is not None and not donors.keys().isdisjoint(pretrained.modules()):
        write_config(pretrained, config or {})
    _warn_of_meta_buffers(model, leftovers)
    return leftovers


def _real_device(device: Any) -> torch.device:
    with contextlib.suppress(RuntimeError, TypeError):
        if (found := torch.device(device)).type in ("cpu", "cuda"):
            return found
    raise refuse("device", device, "a CPU or a GPU, such as 'cuda:0'")


def _warn_of_meta_buffers(model: torch.nn.Module, leftovers: Leftovers) -> None:
    names = [name for name, buffer in model.named_buffers() if buffer.is_meta]
    if names := [name for name in names if name not in leftovers.missing_keys]:
        cause = f"no checkpoint holds {_some(names)}, so they are still on the meta device"
        warnings.warn(f"{cause}; build the modules that own them on a real one", stacklevel=3)


def _take_fp8_weights(
    model: torch.nn.Module, tensors: Tensors, slots: Tensors, scheme: Scheme
) -> dict[torch.nn.Module, tuple[Fp8Weight, str]]:
    """Removes the FP8 weights and their scales from `tensors`, and their places from `slots`."""
    # A wrapper comes before the module that it wraps, which then takes over its name.
    layers = {
        bare_name(name, (CHECKPOINT_WRAPPER,)): module
        for name, module in model.named_modules(remove_duplicate=False)
    }
    bypassed, unfilled, weights = bypassed_layers(model), slots.keys() - tensors.keys(), {}
    for name, tensor in list(tensors.items()):
        path, _, leaf = name.rpartition(".")
        if leaf.endswith(("scale", "scale_inv", "zero_point")):
            continue
        has_scale = f"{name}_scale" in tensors or f"{name}_scale_inv" in tensors
        is_packed = tensor.dtype in _PACKED and f"{path}.weight" in unfilled
        if name not in slots and (is_fp8(tensor) or has_scale or is_packed):
            raise Error(
                f"{name} is quantized, but the model has no place for it, and would run without "
                "these weights; build the model with this checkpoint's names",
                Status.UNSUPPORTED,
            )
        if not is_fp8(tensor):
            continue
        layer = layers.get(path)
        if layer is None:
            reason = f"the model has no module named {path}"
        elif layer in bypassed:
            reason = "MultiheadAttention would read it without its scale"
        elif leaf != "weight":
            reason = "only the weight of a linear layer may be"
        elif type(layer) not in (torch.nn.Linear, Linear, QuantizedLinear):
            reason = f"it belongs to a {type(layer).__name__}, not to a plain linear layer"
        elif "forward" in vars(layer):
            reason = "its layer has a forward of its own, which would read it without its scale"
        else:
            _check_shape(name, tensor, slots[name])
            weights[layer] = _take_fp8_weight(tensors, name.removesuffix("weight"), scheme)
            continue
        raise Error(f"{name} is FP8, but {reason}", Status.UNSUPPORTED)

    for name in list(slots):
        path, _, leaf = name.rpartition(".")
        if layers.get(path) in weights and leaf in (*Fp8Weight._fields, *SCALE_NAMES):
            del slots[name]
    return weights


def _take_fp8_weight(tensors: Tensors, prefix: str, scheme: Scheme) -> tuple[Fp8Weight, str]:
    """With the name that its scales have in the file."""
    names = [name for name in SCALE_NAMES if prefix + name in tensors]
    if len(names) != 1:
        raise Error(
            f"{prefix}weight is FP8 and needs either {prefix}weight_scale or "
            f"{prefix}weight_scale_inv, but the checkpoint has {'both' if names else 'neither'}"
        )
    for name in (f"{prefix}weight_zero_point", f"{prefix}input_zero_point"):
        if name in tensors and tensors.pop(name).float().any():
            raise Error(f"{name} is not zero, but FP8 scales have no offset", Status.UNSUPPORTED)
    alias = tensors.pop(f"{prefix}activation_scale", None)
    input_scale = tensors.pop(f"{prefix}input_scale", alias)
    if scheme.is_static and input_scale is None:
        raise Error(f"the config says that scales are static, but {prefix}input_scale is missing")
    codes, scale = tensors.pop(f"{prefix}weight"), tensors.pop(prefix + names[0])
    weight = Fp8Weight(codes, scale, None if scheme.is_static is False else input_scale)
    weight.check(prefix, names[0])
    if scheme.has_blocks and not weight.has_blocks:
        raise Error(
            f"the config says blocks of 128x128, but {prefix}{names[0]} has shape "
            f"{list(scale.shape)} for a weight of {list(codes.shape)}"
        )
    return weight, names[0]


def _check_shape(name: str, tensor: torch.Tensor, slot: torch.Tensor) -> None:
    if hasattr(slot, "device_mesh"):
        raise Error(f"{name} is sharded in the model; load before sharding", Status.UNSUPPORTED)
    if tensor.shape != slot.shape:
        raise Error(
            f"{name} has shape {list(tensor.shape)}, but the model's has {list(slot.shape)}"
        )


def _match(tensors: Tensors, slots: Tensors) -> Leftovers:
    """Checks the tensors that are not FP8 weights."""
    for name, tensor in tensors.items():
        slot = slots.get(name)
        if not isinstance(slot, torch.Tensor):
            continue
        # Codes in another dtype would load without an error, and be wrong by their scale.
        scale = next((it for it in (f"{name}_scale", f"{name}_scale_inv") if it in tensors), None)
        if is_fp8(slot) or (scale and scale not in slots):
            why = f"it comes with {scale}" if scale else "the model's is FP8"
            raise Error(f"{name} is {tensor.dtype}, but must be torch.float8_e4m3fn, since {why}")
        if tensor.is_floating_point() != slot.is_floating_point():
            raise Error(f"{name} is {tensor.dtype}, but the model's is {slot.dtype}")
        _check_shape(name, tensor, slot)
    # safetensors keeps one name of a tied weight.
    filled = {id(slot) for name, slot in slots.items() if name in tensors}
    missing = [name for name, slot in slots.items() if id(slot) not in filled]
    return Leftovers(missing, [name for name in tensors if name not in slots])


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _describe(leftovers: Leftovers) -> str:
    missing, unexpected = leftovers
    parts = [f"it lacks {_some(missing)}"] if missing else []
    parts += [f"the model has no place for {_some(unexpected)}"] if unexpected else []
    return "; ".join([*parts, "strict=False loads the rest"])


def _donor(layer: torch.nn.Module, tensors: Fp8Weight, device: torch.device) -> QuantizedLinear:
    device = device if layer.weight.is_meta else layer.weight.device
    # Copies, because the file that the tensors map may be overwritten.
    weight, scale, input_scale = (it if it is None else it.to(device, copy=True) for it in tensors)
    return QuantizedLinear(weight, scale, None, input_scale)


def _become(layer: Any, donor: QuantizedLinear, scale_name: str, scheme: Scheme) -> None:
    """The layer stays the same object, with its bias and its hooks."""
    layer._parameters.pop("weight", None)
    if vars(layer).pop("_fp8", None):
        LayerState.changes += 1
    layer.__class__ = QuantizedLinear
    layer._buffers.update(donor._buffers)
    layer._scales, layer._scale_name = donor._scales, scale_name
    layer._input_limit = scheme.input_limit


def _materialize(model: torch.nn.Module, made: dict[torch.Tensor, torch.Tensor]) -> None:
    """Replaces each meta tensor wherever it appears, so that tied weights stay tied."""
    for old, new in made.items():
        if isinstance(old, torch.nn.Parameter):
            made[old] = torch.nn.Parameter(new, old.requires_grad)
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            table.update({name: made[old] for name, old in table.items() if old in made})
