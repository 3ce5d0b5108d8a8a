"""The step of transformers' loader that makes FP8 modules, one weight at a time."""

import collections
import copy
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.core_model_loading import (
    Chunk,
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.modeling_utils import load_state_dict
from transformers.quantizers.base import SequentialLlama4TextExperts

from .._errors import Error, Status
from ..torch._checkpoint_files import read_file
from ..torch._convert import Filter, warnings_about
from ..torch._fp8_weight import SQUARES, Fp8Weight, quantize_weight
from ..torch._layouts import Layouts, config_around, real_values
from ..torch._load import copied, install, some
from ..torch._quantization_config import Scheme, Schemes
from ..torch._quantize import USUAL_REASONS, is_transposed, reasons_to_leave, weight_names
from ..torch._report import report_on

Tensors = dict[str, Tensor]
_PATTERN = "fp8rt"


class Options(NamedTuple):
    recipe: str
    filter: Filter | None
    weight_only: bool


class _Group(NamedTuple):
    """Tensors of the files that make some of the model's: usually one, or all experts' for one."""

    targets: list[str]
    # transformers' own, or None if the name is all that changes.
    converter: Any
    # Each name in the files, with the converter's pattern that it matches.
    sources: dict[str, str]

    def converted(self, tensors: Tensors, model: Any) -> Tensors:
        if self.converter is None:
            return {self.targets[0]: tensors[next(iter(self.sources))]}
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.sources.items():
            converter.add_tensor(self.targets[0], key, pattern, tensors.pop(key))
        made = converter.convert(self.targets[0], model=model, config=model.config)
        return {name: it[0] if isinstance(it, list) else it for name, it in made.items()}


class WeightLoader(WeightConverter):
    """A converter that comes before the model's own, and claims what is FP8 or is to become so.

    It reads those tensors itself, since transformers would cast them and part them from their
    scales. Their names, their stacking and their devices are still transformers' choice.
    """

    def __init__(
        self,
        model: Any,
        files: list[Path],
        conversions: list[Any],
        schemes: Schemes,
        options: Options,
        device_of: Callable[[str], Any],
    ) -> None:
        super().__init__(_PATTERN, _PATTERN, [None])
        self._model, self._options, self._device_of = model, options, device_of
        self._files: dict[str, Path] = {}
        tensors: Tensors = {}
        for file in files:
            tensors |= (found := _read(file))
            self._files |= dict.fromkeys(found, file)
        _unstack_llama4(model, tensors)
        self._slots: Tensors = model.state_dict()
        renamed, groups = _sort_into_groups(tensors, model, self._slots, conversions)
        placed = {key for group in groups for key in group.sources}
        self._layouts = layouts = Layouts(tensors, schemes, placed.__contains__)
        self.homeless = [key for key in layouts.weights if key not in placed]
        self._pending: dict[Any, dict[str, Fp8Weight]] = collections.defaultdict(dict)
        self._on_disk: dict[Any, tuple[dict[str, Fp8Weight], Scheme]] = {}
        self._dequantized: list[str] = []
        self._requantized: list[str] = []
        self._left: list[str] = []

        self.fp8_names = self._choose(groups)
        self._groups = {
            group.targets[0]: group
            for group in groups
            if not self.fp8_names.isdisjoint(group.targets)
            or not layouts.weights.keys().isdisjoint(group.sources)
        }
        if not self._groups:
            why = some(self._left) or f"it has no place for {some(self.homeless) or 'any of them'}"
            raise Error(f"none of this model's weights would be in FP8: {why}")
        self._claims = {renamed[key]: at for at, it in self._groups.items() for key in it.sources}
        # Under any name, since what is claimed is not read.
        self._claims |= {renamed[key]: next(iter(self._groups)) for key in layouts.extras}
        # Some releases of transformers check no shape once there is a quantizer.
        for group in (it for it in groups if it.targets[0] not in self._groups):
            shapes = {key: tensors[key].to("meta") for key in group.sources}
            self._checked(group, self._converted(group, shapes))

    def rename_source_key(self, key: str) -> tuple[str, str | None]:
        return (self._claims[key], _PATTERN) if key in self._claims else (key, None)

    def add_tensor(self, *_: Any) -> None:
        pass

    def __deepcopy__(self, _memo: Any) -> "WeightLoader":
        return self

    @torch.no_grad()
    def convert(self, name: str, loading_info: Any, **_: Any) -> Tensors:
        """Returns what is left for transformers to place: real values, and what goes to disk."""
        self.report, group = loading_info, self._groups[name]
        first = self._layouts.weights.get(next(iter(group.sources)))
        rest: Tensors = {}
        for target, weight in self._weights(group).items():
            if isinstance(weight, Fp8Weight):
                rest |= self._install(target, weight, first.scheme if first else Scheme())
            else:
                rest[target] = weight.to(self._memory_of(target), copy=True)
        return rest

    def install_offloaded(self) -> None:
        """Only once they have their hooks, since accelerate refuses buffers that have no values."""
        for module, (weights, scheme) in self._on_disk.items():
            install(module, weights, scheme, self._options.weight_only)
            module._follow(module._hf_hook)

    def warnings(self) -> Iterator[str]:
        yield from self._left
        if self._dequantized:
            yield f"fp8rt cannot run {some(self._dequantized)} in FP8, so it uses their real values"
        if self._requantized:
            yield (
                f"fp8rt quantized {some(self._requantized)} anew, since the checkpoint's scales do "
                "not survive the way in which transformers joins or splits those weights"
            )

    def _choose(self, groups: list[_Group]) -> set[str]:
        """The model's names of the weights that will be FP8."""
        stored, filter = self._layouts.weights, self._options.filter
        candidates = {
            target
            for group in groups
            if not stored or group.sources.keys() <= stored.keys()
            for target in group.targets
        }
        reasons = reasons_to_leave(self._model, filter or (_accept_all if stored else None))
        paths = {module: path for path, module in self._model.named_modules()}
        if not stored:
            outcome = report_on(self._model, reasons)
            self._left += warnings_about(paths, reasons, outcome, "quantize", USUAL_REASONS)
        chosen: set[str] = set()
        for module, path in paths.items():
            names = {f"{path}.{leaf}" for leaf in weight_names(module)}
            if reasons.get(module, "") is None and names <= candidates:
                chosen |= names
        return chosen

    def _weights(self, group: _Group) -> dict[str, Any]:
        """Each of its targets, as an `Fp8Weight` or as real values."""
        stored = {key: self._layouts.weights.get(key) for key in group.sources}
        tensors = self._open(
            [name for key, it in stored.items() for name in (it.keys if it else [key])]
        )
        dtype = self._slots[group.targets[0]].dtype
        is_fp8 = self.fp8_names.issuperset(group.targets)
        if is_fp8 and self._layouts.weights:
            if (weights := self._as_stored(group, tensors)) is not None:
                return self._checked(group, weights)
            self._requantized += group.targets
        elif not self._options.filter and any(it and it.scales for it in stored.values()):
            self._dequantized += group.targets

        is_mx = False
        for key, each in stored.items():
            if each:
                weight = self._layouts.read(key, tensors)
                tensors[key], is_mx = real_values(weight, dtype), weight.is_mx
            elif not tensors[key].is_floating_point():
                raise Error(f"{key} is {tensors[key].dtype}, but the model's is {dtype}")
        values = self._checked(group, self._converted(group, tensors))
        recipe = self._options.recipe
        if first := next(iter(stored.values())):
            recipe = "mx" if is_mx else "row" if first.scheme.has_blocks is False else "block"
        return {
            name: self._quantized(name, each, recipe) if name in self.fp8_names else each.to(dtype)
            for name, each in values.items()
        }

    def _as_stored(self, group: _Group, tensors: Tensors) -> dict[str, Fp8Weight] | None:
        """None if scales cannot follow their codes through the group's converter."""
        name, (key, *_) = group.targets[0], group.sources
        path, shape = name.rpartition(".")[0], self._slots[name].shape
        turned = is_transposed(self._model.get_submodule(path))
        read = functools.partial(
            self._layouts.read, tensors=tensors, config=config_around(self._model, path)
        )
        steps = group.converter.operations if group.converter else []
        if not steps or (len(steps) == 1 and isinstance(steps[0], Transpose)):
            turns = bool(steps) and not (steps[0].check_dims and tensors[key].shape == shape)
            weight = read(key, is_transposed=turned != turns).turned(turns)
            return {name: weight._replace(weight=weight.weight.contiguous())}
        if turned or not all(isinstance(it, (MergeModulelist, Concatenate, Chunk)) for it in steps):
            return None

        parts = {key: read(key, is_transposed=False) for key in group.sources}
        has_blocks = any(it.block == SQUARES for it in parts.values())
        is_stacked = all(isinstance(it, MergeModulelist) for it in steps)
        is_even = all(it.weight.shape[-2] % 128 == 0 for it in parts.values())
        if is_even and self._layouts.weights[key].scheme.has_blocks:
            has_blocks = True
        is_mx = parts[key].is_mx
        if len({(it.weight.dtype, it.is_mx) for it in parts.values()}) > 1:
            return None
        if has_blocks and not all(it.has_blocks for it in parts.values()):
            return None
        scales = {key: it.weight_scale for key, it in parts.items()}
        # Parts with one scale each, such as a gate and an up, need one for each row when joined.
        if not has_blocks and not (is_stacked and all(it.numel() == 1 for it in scales.values())):
            scales = {
                key: scales[key].expand(*it.weight.shape[:-1], -1) for key, it in parts.items()
            }
        codes = self._converted(group, {key: it.weight for key, it in parts.items()})
        is_even = is_even and all(it.shape[-2] % 128 == 0 for it in codes.values())
        if has_blocks and not (is_stacked or is_even):
            return None
        widths = {it.shape[-1] for it in (*codes.values(), *(it.weight for it in parts.values()))}
        if is_mx and len(widths) > 1 and any(width % 32 for width in widths):
            return None
        scales = self._converted(group, scales)
        inputs = [it.input_scale.view(1) for it in parts.values() if it.input_scale is not None]
        input_scale = torch.stack(inputs).amax(0) if inputs else None
        return {name: Fp8Weight(codes[name], scales[name], input_scale) for name in codes}

    def _converted(self, group: _Group, tensors: Tensors) -> Tensors:
        try:
            return group.converted(tensors, self._model)
        except RuntimeError as problem:
            raise Error(
                f"{some(list(group.sources))} do not make up {group.targets[0]}: {problem}"
            ) from problem

    def _checked(self, group: _Group, weights: dict[str, Any]) -> dict[str, Any]:
        for name, each in weights.items():
            found = (each.weight if isinstance(each, Fp8Weight) else each).shape
            if name not in self._slots:
                raise Error(f"the model has no place for {name}", Status.UNSUPPORTED)
            if found != self._slots[name].shape:
                raise Error(
                    f"{name} has shape {list(found)}, from {some(list(group.sources))}, but the "
                    f"model's has {list(self._slots[name].shape)}"
                )
        return weights

    def _quantized(self, name: str, values: Tensor, recipe: str) -> Fp8Weight:
        values = values.to(self._memory_of(name), self._slots[name].dtype)
        if not torch.stack(values.aminmax()).isfinite().all():
            raise Error(f"{name} holds NaN or infinity as {values.dtype}")
        module = self._model.get_submodule(name.rpartition(".")[0])
        return quantize_weight(values, recipe, is_transposed(module))

    def _install(self, name: str, weight: Fp8Weight, scheme: Scheme) -> Tensors:
        path, _, leaf = name.rpartition(".")
        module = self._model.get_submodule(path)
        self._pending[module][leaf] = copied(weight, self._memory_of(name))
        if len(self._pending[module]) < len(weight_names(module)):
            return {}
        weights = self._pending.pop(module)
        self.report.missing_keys -= {f"{path}.{leaf}" for leaf in weights}
        if self._device_of(name) != "disk":
            install(module, weights, scheme, self._options.weight_only)
            return {}
        self._on_disk[module] = {at: copied(it, "meta") for at, it in weights.items()}, scheme
        return {
            f"{path}.{key}": tensor.contiguous()
            for leaf, each in weights.items()
            for key, tensor in zip((leaf, f"{leaf}_scale", "input_scale"), each, strict=True)
            if tensor is not None
        }

    def _memory_of(self, name: str) -> Any:
        return "cpu" if (device := self._device_of(name)) == "disk" else device

    def _open(self, keys: list[str]) -> Tensors:
        """In a new mapping of each file, so that the pages of earlier weights have been let go."""
        files = collections.defaultdict(list)
        for key in keys:
            files[self._files[key]].append(key)
        return {key: it for file, names in files.items() for key, it in _read(file, names).items()}


def _accept_all(*_: object) -> bool:
    return True


def _read(file: Path, names: list[str] | None = None) -> Tensors:
    if file.suffix == ".safetensors":
        return read_file(file, names)
    tensors = load_state_dict(str(file))
    return {name: tensors[name] for name in names or tensors}


def _unstack_llama4(model: Any, tensors: Tensors) -> None:
    """Its FP8 checkpoints hold each expert alone, and transformers has no rule to stack them."""
    if not any(".experts.0." in key for key in tensors):
        return
    for module in list(model.modules()):
        if type(stacks := module._modules.get("experts")).__name__ == "Llama4TextExperts":
            with torch.device("meta"):
                experts = SequentialLlama4TextExperts(model.config.get_text_config())
            module.experts = experts.to(stacks.down_proj.dtype)


def _sort_into_groups(
    tensors: Tensors, model: Any, slots: Tensors, conversions: list[Any]
) -> tuple[dict[str, str], list[_Group]]:
    """Each name as converters will be shown it, and the groups that the model has a place for."""
    # Some renamings have state. Converters must note their use, for `save_pretrained`.
    renamings = [copy.deepcopy(it) for it in conversions if isinstance(it, WeightRenaming)]
    converters = [it for it in conversions if isinstance(it, WeightConverter)]
    by_pattern = {pattern: it for it in converters for pattern in it.source_patterns}
    renamed, groups = {}, dict[str, _Group]()
    for key in sorted(tensors, key=dot_natural_key):
        renamed[key], _ = rename_source_key(key, renamings, [])
        name, pattern = rename_source_key(
            renamed[key], [], converters, model.base_model_prefix, slots
        )
        if name not in slots and key in slots:
            name, pattern = key, None
        if name not in slots:
            continue
        if name not in groups:
            converter = by_pattern.get(pattern)
            first, *others = converter.target_patterns if converter else [name]
            targets = [name, *(name.replace(first, other) for other in others)]
            groups[name] = _Group(targets, converter, {})
        groups[name].sources[key] = pattern
    return renamed, list(groups.values())
