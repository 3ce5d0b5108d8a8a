"""`from_pretrained`: transformers' own, with fp8rt's quantizer in place of the checkpoint's."""

import copy
import json
import warnings
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.integrations.accelerate import get_device
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils import find_adapter_config_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._arguments import PathLike, choice, flag, refuse
from .._errors import Error, Status
from ..torch._checkpoint_files import modelopt_config
from ..torch._convert import Filter
from ..torch._fp8_module import Fp8Module
from ..torch._fp8_weight import BLOCKS
from ..torch._load import some
from ..torch._quantization_config import CONFIG_KEYS, Schemes
from ..torch._quantize import finish
from ._weights import Options, WeightLoader

_METHOD = "fp8rt"
_HUB_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only"),
    *("proxies", "revision", "subfolder", "token"),
)
_UNSUPPORTED = (
    *("quantization_config", "state_dict", "gguf_file"),
    *("tp_plan", "tp_size", "device_mesh"),
    "ignore_mismatched_sizes",
)


def from_pretrained(
    model_class: Any,
    name_or_folder: PathLike,
    *,
    recipe: Literal["row", "block", "tensor", "mx"] = "row",
    filter: Filter | None = None,
    fuse: bool = True,
    weight_only: bool = False,
    strict: bool = True,
    **options: Any,
) -> Any:
    """As `model_class.from_pretrained(name_or_folder, **options)`, with FP8 weights.

    An FP8 checkpoint is used as it is stored. Any other is quantized by `recipe`, one weight at a
    time. `filter`, `fuse` and `weight_only` are as for `fp8rt.torch.quantize`. A weight that the
    checkpoint lacks is an error, unless `strict` is false, as a new head needs.
    """
    if not hasattr(model_class, "from_pretrained"):
        raise refuse("model_class", model_class, "a class such as AutoModelForCausalLM")
    if filter is not None and not callable(filter):
        raise refuse("filter", filter, "a function of a layer and its name")
    choice("recipe", recipe, BLOCKS)
    fuse, strict = flag("fuse", fuse), flag("strict", strict)
    for name in (it for it in _UNSUPPORTED if options.get(it) not in (None, False)):
        raise Error(f"fp8rt's from_pretrained does not take {name}", Status.UNSUPPORTED)

    gives_info = options.pop("output_loading_info", False)
    plan, mesh = options.pop("distributed_config", None), None
    if plan is not None:
        plan, options["device_map"], mesh = PreTrainedModel.prepare_distribute_model(
            plan, device_map=options.get("device_map")
        )
        if plan.pp_size > 1:
            raise Error("fp8rt's from_pretrained does not take pp_size", Status.UNSUPPORTED)
    config, options = _model_config(model_class, name_or_folder, options)
    stored = _take_quantization_config(config)
    Schemes(stored)  # A refusal comes before any download.
    request = _Request(Options(recipe, filter, flag("weight_only", weight_only)), stored, strict)
    options.update(config=config, quantization_config=request, output_loading_info=True)
    model, info = model_class.from_pretrained(name_or_folder, **options)
    finish(model, fuse)
    model = model if mesh is None else _sharded(model, plan, mesh)
    return (model, info) if gives_info else model


def _sharded(model: Any, plan: Any, mesh: Any) -> Any:
    """transformers shards a model before it loads it, but a scale may span several shards."""
    from ..torch._sharded_codes import make_shardable

    if getattr(model, "_hf_peft_config_loaded", False):
        raise Error("a distributed_config cannot shard a folder's adapter", Status.UNSUPPORTED)
    for module in model.modules():
        if isinstance(module, Fp8Module):
            make_shardable(module)
    find, keys = model.get_parameter, model.all_tied_weights_keys.items()
    ties = [
        (*name.rpartition(".")[::2], source) for name, source in keys if find(name) is find(source)
    ]
    # Its plans expect weights that are not tied yet.
    for path, leaf, source in ties:
        twin = torch.nn.Parameter(find(source), find(source).requires_grad)
        setattr(model.get_submodule(path), leaf, twin)
    model = model.maybe_distribute_model(model, plan, mesh)
    for path, leaf, source in ties:
        setattr(model.get_submodule(path), leaf, find(source))
    return model


def _model_config(model_class: Any, name: PathLike, options: dict[str, Any]) -> tuple[Any, Any]:
    """A config of our own, and the options that it has not absorbed."""
    given = options.pop("config", None)
    if isinstance(given, PreTrainedConfig):
        return copy.deepcopy(given), options
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    has_config = given is not None or Path(name, "config.json").exists()
    if not has_config and (adapter := find_adapter_config_file(str(name), **hub)):
        given = json.loads(Path(adapter).read_bytes())["base_model_name_or_path"]
    overrides = {key: it for key, it in options.items() if key not in ("dtype", "torch_dtype")}
    reader = getattr(model_class, "config_class", None) or AutoConfig
    config, unused = reader.from_pretrained(given or name, return_unused_kwargs=True, **overrides)
    absorbed = {key for key in overrides if key not in unused and hasattr(config, key)}
    return config, {key: it for key, it in options.items() if key not in absorbed}


def _take_quantization_config(config: Any) -> Any:
    """While a config has one, transformers uses its own quantizer whatever it is asked."""
    found = [vars(config).pop(key, None) for key in CONFIG_KEYS]
    parts = (getattr(config, key, None) for key in config.sub_configs)
    found += [_take_quantization_config(it) for it in parts if isinstance(it, PreTrainedConfig)]
    first: Any = next(filter(None, found), None)
    return first.to_dict() if hasattr(first, "to_dict") else first


class _Request(QuantizationConfigMixin):
    """Carries one call's arguments to its quantizer, so that calls share nothing."""

    quant_method = _METHOD

    def __init__(self, options: Options, stored: Any, strict: bool) -> None:
        self.options, self.stored, self.strict = options, stored, strict

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}

    def __deepcopy__(self, _memo: Any) -> "_Request":
        return self


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    """It leaves no trace in the model, which is then as `fp8rt.torch.quantize` would leave it."""

    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        """The last call has the final map."""
        self._device_map = device_map

    def preprocess_model(self, model: Any, checkpoint_files: list[str], **_: Any) -> None:
        self._model, self._files = model, [Path(it) for it in checkpoint_files]
        for module in model.modules():
            if isinstance(config := vars(module).get("config"), PreTrainedConfig):
                _take_quantization_config(config)

    def update_weight_conversions(self, conversions: list[Any], *_: Any) -> list[Any]:
        request = self.quantization_config
        schemes = Schemes(request.stored or modelopt_config(self._files[0].parent))
        self._loader = WeightLoader(
            self._model, self._files, conversions, schemes, request.options, self._device_of
        )
        return [self._loader, *conversions]

    def param_element_size(self, model: Any, name: str, parameter: torch.Tensor) -> float:
        return 1 if name in self._loader.fp8_names else parameter.element_size()

    def postprocess_model(self, model: Any, **_: Any) -> None:
        del model.hf_quantizer
        missing, left = sorted(self._loader.report.missing_keys), self._loader.homeless
        # As in a new head on a checkpoint whose own head is FP8.
        left = [it for it in left if "lm_head" not in it]
        if missing and left:
            raise Error(
                f"{some(left)} are quantized, but the model has no place for them, and would run "
                f"with random values for {some(missing)}",
                Status.UNSUPPORTED,
            )
        if missing and self.quantization_config.strict:
            raise Error(
                f"the checkpoint lacks {some(missing)}; to train them from random values, pass "
                "strict=False"
            )
        # transformers initializes nothing in a module with FP8 weights.
        for name in missing:
            path, _dot, leaf = name.rpartition(".")
            if isinstance(module := model.get_submodule(path), Fp8Module):
                getattr(module, leaf).detach().zero_()
        self._loader.install_offloaded()
        for warning in self._loader.warnings():
            warnings.warn(warning, stacklevel=2)

    def _device_of(self, name: str) -> Any:
        return get_device(self._device_map or {"": "cpu"}, name)
