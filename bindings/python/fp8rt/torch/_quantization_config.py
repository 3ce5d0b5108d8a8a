"""Reads and writes `quantization_config`, which says in config.json what FP8 tensors mean."""

import copy
from typing import Any, NamedTuple

import torch

from .. import _abi
from .._errors import Error, Status
from ._passes import weight_block
from ._quantized_linear import QuantizedLinear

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
    if not config:
        return Scheme()
    method = config.get("quant_method", "modelopt" if "quant_algo" in config else None)
    _require("quant_method", method, "fp8", "compressed-tensors", "modelopt", "fbgemm_fp8")
    if method == "fbgemm_fp8":
        return Scheme(False, False, config.get("activation_scale_ub", 1200.0))
    if method == "fp8":
        block, inputs = config.get("weight_block_size"), config.get("activation_scheme", "dynamic")
        _require("weight_block_size", block and list(block), [128, 128], None)
        _require("activation_scheme", inputs, "dynamic", "static")
        return Scheme(True if block else None, inputs == "static")
    if method == "modelopt":
        _require("quant_algo", config.get("quant_algo"), "FP8", "FP8_PER_CHANNEL_PER_TOKEN")
        return Scheme(False, config["quant_algo"] == "FP8")
    _require("transform_config", config.get("transform_config") or None, None)
    groups = []
    for name, group in (config.get("config_groups") or {}).items():
        if isinstance(group, dict):
            groups.append(group)
        else:  # A preset's name, and its targets.
            _require("config_groups", name.upper(), "FP8", "FP8_DYNAMIC", "FP8_BLOCK")
    fields = (set(values) for values in zip(*map(_scheme_of_group, groups), strict=True))
    return Scheme(*(values.pop() if len(values) == 1 else None for values in fields))


def pretrained_model(model: torch.nn.Module) -> Any:
    """The outermost model of transformers, found without importing that."""
    for module in model.modules():
        if any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__):
            return module
    return None


def write_config(model: Any, modules: dict[str, Any], source: dict[str, Any]) -> None:
    """Describes the FP8 layers, and names their scales, as `from_pretrained` will need them."""
    layers = {name: it for name, it in modules.items() if isinstance(it, QuantizedLinear)}
    kinds = {
        name: (weight_block(it.weight.shape, it.weight_scale.shape), it.input_scale is not None)
        for name, it in layers.items()
    }
    tensors = [layer._tensors() for layer in layers.values()]
    has_blocks = all(
        it.has_blocks and it.weight_scale.dim() == 2 and it.input_scale is None for it in tensors
    )
    # Without a GPU, transformers takes the blocks of this method to divide each weight evenly.
    is_even = all(
        size <= 128 or size % 128 == 0 for it in layers.values() for size in it.weight.shape
    )
    method = source.get("quant_method")
    if is_fp8_method := has_blocks and method != "fbgemm_fp8" and (is_even or method == "fp8"):
        others = [
            name
            for name, module in modules.items()
            if any(each.dim() > 1 for each in module.parameters(recurse=False))
            and not any(isinstance(each, QuantizedLinear) for each in module.modules())
        ]
        config = {
            **(source if method == "fp8" else {}),
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": others,
        }
    else:
        config = source if method == "fbgemm_fp8" else _compressed_tensors(kinds)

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
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
    }
