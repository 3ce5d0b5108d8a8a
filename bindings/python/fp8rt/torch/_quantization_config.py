"""Reads and writes `quantization_config`, which says in config.json what FP8 tensors mean."""

import collections
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .. import _abi
from .._errors import Error, Status

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_SQUARES, _MX = _abi.BLOCK_128X128, _abi.BLOCK_1X32
_MX_GROUPS = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
# A weight's scales in the terms of compressed-tensors.
_STRATEGIES: dict[int | None, dict[str, Any]] = {
    _abi.BLOCK_TENSOR: {"strategy": "tensor"},
    _abi.BLOCK_ROW: {"strategy": "channel"},
    _SQUARES: {"strategy": "block", "block_structure": [128, 128]},
    _MX: _MX_GROUPS,
}
# vLLM's names for the layers that it fuses, by their parts.
_FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "fused_qkv_a_proj"),
}
_METHODS = ("fp8", "mxfp8", "compressed-tensors", "modelopt", "fbgemm_fp8")
CONFIG_KEYS = ("quantization_config", "compression_config")


class Scheme(NamedTuple):
    """What a config says of a layer. None leaves that to the layer's tensors."""

    has_blocks: bool | None = None
    is_static: bool | None = None
    is_weight_only: bool | None = None
    input_limit: float | None = None
    is_mx: bool | None = False


def _mx(is_weight_only: bool | None = None) -> Scheme:
    return Scheme(False, False, is_weight_only, is_mx=True)


_PRESETS = {
    "FP8": Scheme(False, True),
    "FP8_DYNAMIC": Scheme(False, False),
    "FP8_BLOCK": Scheme(True, False),
    "MXFP8": _mx(),
    "MXFP8A16": _mx(True),
}
_MODELOPT = {
    "FP8": Scheme(False, True),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(False, False),
    "FP8_PB_WO": Scheme(True, False, True),
    "MXFP8": _mx(),
}


class Schemes:
    """A whole config. It refuses what fp8rt would compute otherwise than the config says."""

    def __init__(self, config: dict[str, Any] | None) -> None:
        self.is_given = bool(config)
        self._targets: dict[str, Scheme] = {}
        try:
            self._default = self._read(config) if config else Scheme()
            self._patterns = {
                re.compile(target[3:]): scheme
                for target, scheme in self._targets.items()
                if target.startswith("re:")
            }
        except (AttributeError, TypeError, ValueError, re.error) as problem:
            cause = f"correct the quantization_config, which is malformed: {problem}"
            raise Error(cause) from problem
        self.has_exponents = bool(config and config.get("scale_fmt") == "ue8m0")

    def of(self, layer: str) -> Scheme:
        matches = (scheme for pattern, scheme in self._patterns.items() if pattern.match(layer))
        return self._targets.get(layer) or next(matches, self._default)

    def _read(self, config: dict[str, Any]) -> Scheme:
        method = config.get("quant_method", "modelopt" if "quant_algo" in config else None)
        config = {**(config.get("quantization") or {}), **config}
        _require("quant_method", method, *_METHODS)
        if method == "fbgemm_fp8":
            limit = config.get("activation_scale_ub", 1200)
            return Scheme(False, False, False, None if limit is None else float(limit))
        if method in ("fp8", "mxfp8"):
            block = config.get("weight_block_size")
            inputs = config.get("activation_scheme", "dynamic")
            block, squares = block and list(block), [[128, 128]] if method == "fp8" else []
            _require("weight_block_size", block, *squares, [1, 32], None)
            if method == "mxfp8" or block == [1, 32]:
                _require("activation_scheme", inputs, "dynamic")
                return _mx(config.get("dequantize"))
            _require("activation_scheme", inputs, "dynamic", "static")
            return Scheme(True if block else None, inputs == "static", config.get("dequantize"))
        if method == "modelopt":
            _require("quant_algo", config.get("quant_algo"), *_MODELOPT)
            return _MODELOPT[config["quant_algo"]]

        _require("transform_config", config.get("transform_config") or None, None)
        schemes = []
        for name, group in (config.get("config_groups") or {}).items():
            if isinstance(group, dict):
                scheme, targets = _scheme_of_group(group), group.get("targets") or ()
            else:
                _require("config_groups", name.upper(), *_PRESETS)
                scheme, targets = _PRESETS[name.upper()], group
            self._targets.update(dict.fromkeys(targets, scheme))
            schemes.append(scheme)
        fields = (set(values) for values in zip(*schemes, strict=True))
        agreed = Scheme(*(values.pop() if len(values) == 1 else None for values in fields))
        return self._targets.get("Linear", agreed)


def config_in(config: Mapping[str, Any]) -> Any:
    """The `quantization_config` of a config.json, or None."""
    holders = (config, config.get("text_config") or {})
    return next(filter(None, (it.get(key) for it in holders for key in CONFIG_KEYS)), None)


def _require(field: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        raise Error(
            f"the checkpoint's quantization_config has {field}={value!r}, but fp8rt computes only "
            f"{' or '.join(map(repr, allowed))}; load it with transformers instead",
            Status.UNSUPPORTED,
        )


def _scheme_of_group(group: dict[str, Any]) -> Scheme:
    weights, inputs = group.get("weights") or {}, group.get("input_activations") or {}
    _require("output_activations", group.get("output_activations"), None)
    for name, part in (("weights", weights), ("input_activations", inputs)):
        for field, value in _FP8.items():
            _require(f"{name}.{field}", part.get(field, value), value)
    strategy = weights.get("strategy") or ("group" if weights.get("group_size") == 32 else "tensor")
    _require("weights.strategy", strategy, "tensor", "channel", "block", "group")
    if strategy == "group":
        _require("weights.group_size", weights.get("group_size"), 32)
        _require("weights.actorder", weights.get("actorder") or None, None, "weight", "static")
        if inputs:
            _require("input_activations.dynamic", inputs.get("dynamic"), True)
            _require("input_activations.group_size", inputs.get("group_size"), 32, 128, None)
        return _mx(not inputs)
    if strategy == "block":
        _require("block_structure", weights.get("block_structure"), [128, 128], "128x128")
    if inputs.get("strategy") == "group":
        _require("input_activations.group_size", inputs.get("group_size"), 128)
    return Scheme(strategy == "block", bool(inputs) and not inputs.get("dynamic"), not inputs)


class Described(NamedTuple):
    """A weight that is about to be saved."""

    # The layer's name in the file, which vLLM goes by, and in the model, for transformers.
    names: tuple[str, ...]
    shape: Sequence[int]
    block: int | None
    scheme: Scheme
    is_expert: bool = False


def has_partial_blocks(shape: Sequence[int]) -> bool:
    """Without a GPU, transformers takes the blocks of the method fp8 to divide a weight evenly."""
    return any(size > 128 and size % 128 for size in shape[-2:])


def fused_name(layer: str) -> str:
    """That of the layer which vLLM makes of this one and its siblings, if any."""
    path, dot, leaf = layer.rpartition(".")
    return path + dot + _FUSED.get(leaf, leaf)


def config_for(
    weights: Sequence[Described], real_layers: list[str], allows_fp8: bool = True
) -> dict[str, Any]:
    """The simplest method that transformers reads rightly. If there is none, it refuses."""
    # transformers skips all that is inside a listed module, such as one that holds Mamba's A_log.
    paths = (name.split(".") for each in weights for name in each.names)
    parents = {".".join(path[:end]) for path in paths for end in range(len(path))}
    real_layers = [name for name in real_layers if name not in parents]
    schemes = {each.scheme for each in weights}
    if limits := {scheme.input_limit for scheme in schemes} - {None}:
        if len(schemes) > 1 or any(it.is_expert or ".experts." in it.names[0] for it in weights):
            raise Error(
                "no format that transformers reads can bound the inputs of experts, or of only "
                "some FP8 layers; load the model with weight_only=True, or save its state_dict",
                Status.UNSUPPORTED,
            )
        config = {"quant_method": "fbgemm_fp8", "activation_scale_ub": limits.pop()}
        return {**config, "modules_to_not_convert": real_layers}

    # Earlier releases of vLLM read only the second.
    left = {"modules_to_not_convert": real_layers, "ignored_layers": real_layers}
    layout = {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    blocks = {"quant_method": "fp8", **layout, **left}
    uneven = [it.names[0] for it in weights if has_partial_blocks(it.shape)]
    if allows_fp8 and schemes == {Scheme(True, False, False)} and not uneven:
        return blocks
    if allows_fp8 and schemes in ({_mx(False)}, {_mx(True)}):
        mx = {"quant_method": "mxfp8", "weight_block_size": [1, 32], "scale_fmt": "ue8m0"}
        return {**blocks, **mx, "dequantize": schemes == {_mx(True)}}
    # transformers reads experts in blocks by no other methods.
    if any(it.is_expert and it.block == _MX for it in weights):
        raise Error(
            "transformers cannot read MXFP8 experts beside layers with other scales or another "
            "weight_only; quantize all of the model alike",
            Status.UNSUPPORTED,
        )
    if any(it.is_expert and it.block == _SQUARES for it in weights):
        if schemes == {Scheme(True, False, True)} and not uneven:
            return {**blocks, "dequantize": True}
        cause = "beside layers with static inputs, other scales or another weight_only"
        raise Error(
            "transformers cannot read experts in blocks of 128x128 "
            f"{f'that do not divide {uneven[0]}' if uneven else cause}; quantize the model with "
            f'the recipe "row"{"" if uneven else ", or all of it alike and without calibration"}',
            Status.UNSUPPORTED,
        )

    kinds = collections.defaultdict(list)
    for each in weights:
        kinds[each.block, each.scheme.is_static, each.scheme.is_weight_only].append(each)
    groups = {}
    # vLLM finds the scheme of its own fused layers and experts most surely under "Linear".
    for index, kind in enumerate(sorted(kinds, key=lambda kind: -len(kinds[kind]))):
        (block, is_static, is_weight_only), members = kind, kinds[kind]
        inputs = {**_FP8, "strategy": "tensor" if is_static else "token", "dynamic": not is_static}
        # It has no partial blocks for inputs.
        if block == _SQUARES and not is_static and all(it.shape[1] % 128 == 0 for it in members):
            inputs.update(strategy="group", group_size=128)
        if block == _MX:
            inputs.update(_MX_GROUPS)
        groups[f"group_{index}"] = {
            "targets": _targets(members) if index else ["Linear"],
            "weights": {**_FP8, **_STRATEGIES[block], "dynamic": False},
            "input_activations": None if is_weight_only else inputs,
            "format": "mxfp8-quantized" if block == _MX else "float-quantized",
        }
    first, *others = {group["format"] for group in groups.values()}
    storage = {
        "format": "mixed-precision" if others else first,
        "quantization_status": "compressed",
    }
    layers = {"config_groups": groups, "ignore": real_layers}
    return {"quant_method": "compressed-tensors", **storage, **layers}


def _targets(weights: Sequence[Described]) -> list[str]:
    """vLLM would match a layer that it fuses to "Linear" before it tried the names of its parts."""
    names = [name for each in weights for name in each.names]
    fused = [fused_name(each.names[0]) for each in weights if not each.is_expert]
    return list(dict.fromkeys(names + fused))
