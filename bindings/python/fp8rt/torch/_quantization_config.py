"""Reads and writes `quantization_config`, which says in config.json what FP8 tensors mean."""

import copy
import functools
import sys
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from .. import _abi
from .._errors import Error, Status
from ._convert import bare_name
from ._passes import weight_block
from ._quantized_linear import SCALE_NAMES, QuantizedLinear

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
# A weight's scales in the terms of compressed-tensors.
_STRATEGIES: dict[int | None, dict[str, Any]] = {
    _abi.BLOCK_TENSOR: {"strategy": "tensor"},
    _abi.BLOCK_ROW: {"strategy": "channel"},
    _abi.BLOCK_128X128: {"strategy": "block", "block_structure": [128, 128]},
}


class Scheme(NamedTuple):
    """What a config says of all its FP8 layers. None leaves that to each layer's tensors."""

    has_blocks: bool | None = None
    is_static: bool | None = None
    input_limit: float | None = None


def _require(field: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        raise Error(
            f"the checkpoint's quantization_config has {field}={value!r}, but fp8rt computes only "
            f"{' or '.join(map(repr, allowed))}; load it with transformers instead",
            Status.UNSUPPORTED,
        )


def _scheme_of_group(group: dict[str, Any]) -> Scheme:
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    _require("input_activations", inputs and "quantized", "quantized")
    _require("output_activations", group.get("output_activations"), None)
    assert inputs
    for name, part in (("weights", weights), ("input_activations", inputs)):
        for field, value in _FP8.items():
            _require(f"{name}.{field}", part.get(field, value), value)
    strategy, is_static = weights.get("strategy") or "tensor", not inputs.get("dynamic")
    _require("weights.strategy", strategy, "tensor", "channel", "block")
    if strategy == "block":
        _require("block_structure", weights.get("block_structure"), [128, 128], "128x128")
    if inputs.get("strategy") == "group":
        _require("input_activations.group_size", inputs.get("group_size"), 128)
    return Scheme(strategy == "block", is_static)


def scheme_of(config: dict[str, Any] | None) -> Scheme:
    """Refuses what a `QuantizedLinear` would compute otherwise than the config says."""
    try:
        return _scheme_of(config) if config else Scheme()
    except (AttributeError, TypeError, ValueError) as problem:
        raise Error(f"correct the quantization_config, which is malformed: {problem}") from problem


def _scheme_of(config: dict[str, Any]) -> Scheme:
    method = config.get("quant_method", "modelopt" if "quant_algo" in config else None)
    _require("quant_method", method, "fp8", "compressed-tensors", "modelopt", "fbgemm_fp8")
    if method == "fbgemm_fp8":
        limit = config.get("activation_scale_ub", 1200)
        return Scheme(False, False, None if limit is None else float(limit))
    if method == "fp8":
        block, inputs = config.get("weight_block_size"), config.get("activation_scheme", "dynamic")
        _require("weight_block_size", block and list(block), [128, 128], None)
        _require("activation_scheme", inputs, "dynamic", "static")
        return Scheme(True if block else None, inputs == "static")
    if method == "modelopt":
        _require("quant_algo", config.get("quant_algo"), "FP8", "FP8_PER_CHANNEL_PER_TOKEN")
        return Scheme(False, config["quant_algo"] == "FP8")
    _require("transform_config", config.get("transform_config") or None, None)
    named = config.get("config_groups") or {}
    for preset in (name for name, group in named.items() if not isinstance(group, dict)):
        _require("config_groups", preset.upper(), "FP8", "FP8_DYNAMIC", "FP8_BLOCK")
    groups = [group for group in named.values() if isinstance(group, dict)]
    fields = (set(values) for values in zip(*map(_scheme_of_group, groups), strict=True))
    return Scheme(*(values.pop() if len(values) == 1 else None for values in fields))


def pretrained_model(model: torch.nn.Module) -> Any:
    """The outermost model of transformers, found without importing that."""
    return next((it for it in model.modules() if isinstance(it, _pretrained_class() or ())), None)


def _pretrained_class() -> Any:
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


def config_of(model: Any) -> Any:
    config: Any = getattr(model.config, "quantization_config", None)
    return config.to_dict() if hasattr(config, "to_dict") else config


def _wrap_save_pretrained(*_: object) -> None:
    """A layer cannot find the model that holds it, and transformers has no hook before a save."""
    base: Any = None if torch.compiler.is_dynamo_compiling() else _pretrained_class()
    if base is None or hasattr(save := base.save_pretrained, "is_fp8rt"):
        return

    @functools.wraps(save)
    def save_pretrained(model: Any, *args: Any, **options: Any) -> Any:
        if any(isinstance(each, QuantizedLinear) for each in model.modules()):
            layers = write_config(model, config_of(model) or {})
            if given := options.get("state_dict"):  # Its scales may have their earlier names.
                options["state_dict"] = dict(_as_described(layers, *it) for it in given.items())
        return save(model, *args, **options)

    vars(save_pretrained)["is_fp8rt"] = True
    base.save_pretrained = save_pretrained


# Now, and whenever a model is built, since transformers may be imported later.
_wrap_save_pretrained()
register_module_module_registration_hook(_wrap_save_pretrained)


def _as_described(layers: dict[str, Any], key: str, tensor: Any) -> tuple[str, Any]:
    path, _, leaf = key.rpartition(".")
    if path not in layers or leaf not in SCALE_NAMES:
        return key, tensor
    return f"{path}.{layers[path]._scale_name}", tensor.view_as(layers[path].weight_scale)


def write_config(model: Any, source: dict[str, Any]) -> dict[str, QuantizedLinear]:
    """Describes the FP8 layers, and names their scales, as `from_pretrained` will need them."""
    modules = {bare_name(name): each for name, each in model.named_modules()}
    layers = {name: it for name, it in modules.items() if isinstance(it, QuantizedLinear)}
    kinds = {
        name: (weight_block(it.weight.shape, it.weight_scale.shape), it.input_scale is not None)
        for name, it in layers.items()
    }
    tensors = [layer._held("weight") for layer in layers.values()]
    has_blocks = all(
        it.has_blocks and it.weight_scale.dim() == 2 and it.input_scale is None for it in tensors
    )
    # Without a GPU, transformers takes the blocks of this method to divide each weight evenly.
    is_even = all(size <= 128 or size % 128 == 0 for it in tensors for size in it.weight.shape)
    others = [
        name
        for name, module in modules.items()
        if any(each.dim() > 1 for each in module.parameters(recurse=False))
        and not any(isinstance(each, QuantizedLinear) for each in module.modules())
    ]
    method, limit = source.get("quant_method"), next(iter(layers.values()))._input_limit
    if is_fp8_method := has_blocks and limit is None and (is_even or method == "fp8"):
        config = dict(source if method == "fp8" else {}, modules_to_not_convert=others)
        config.update(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
    elif limit is not None:
        config = {"quant_method": "fbgemm_fp8", "activation_scale_ub": limit}
        config["modules_to_not_convert"] = others
    else:
        config = _compressed_tensors(kinds)

    for layer, (block, _) in zip(layers.values(), kinds.values(), strict=True):
        layer._scale_name = "weight_scale_inv" if is_fp8_method else "weight_scale"
        if not is_fp8_method and block != _abi.BLOCK_128X128:
            layer.weight_scale = layer.weight_scale.view((-1, 1) if block else (1,))
        if layer.input_scale is not None:
            layer.input_scale = layer.input_scale.view(1)
    # Other models may have been built from the same object.
    shared, own = model.config, copy.copy(model.config)
    own.quantization_config = config
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = own
    return layers


def _compressed_tensors(kinds: dict[str, tuple[int | None, bool]]) -> dict[str, Any]:
    groups = {}
    for index, (block, is_static) in enumerate(dict.fromkeys(kinds.values())):
        # It has no partial blocks for inputs.
        inputs = {"strategy": "tensor" if is_static else "token", "dynamic": not is_static}
        groups[f"group_{index}"] = {
            "targets": [name for name, kind in kinds.items() if kind == (block, is_static)],
            "weights": {**_FP8, **_STRATEGIES[block], "dynamic": False},
            "input_activations": {**_FP8, **inputs},
        }
    storage = {"format": "float-quantized", "quantization_status": "compressed"}
    return {"quant_method": "compressed-tensors", **storage, "config_groups": groups}
