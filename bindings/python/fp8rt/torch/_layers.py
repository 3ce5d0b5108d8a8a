"""Layers that keep a real-valued weight and multiply in FP8."""

import functools
import importlib
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .._arguments import flag
from .._errors import Error, Status
from .._scaler import Scaler
from ._formats import is_fp8
from ._operators import linear
from ._state import LayerState, Recipe, is_sharded, template_of


def subclass(name: str, bases: tuple[type, ...], *recipe: Any, **members: Any) -> Any:
    """Pickle cannot find it by its name, so it calls `recipe`: a function and its arguments."""

    def reduce(module: torch.nn.Module, _protocol: int) -> tuple[Any, ...]:
        return _blank, recipe, module.__getstate__()

    return type(name, bases, {"__reduce_ex__": reduce, **members})


def _blank(make: Callable[..., type], *arguments: Any) -> Any:
    return object.__new__(make(*arguments))


def is_of_parallel_style(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("transformers.distributed.")


def _wrapped_forwards(module: torch.nn.Module, wrapper: Any) -> Iterator[tuple[Any, str]]:
    """The objects and attributes in which transformers' parallel styles keep its `forward`."""
    if not is_of_parallel_style(wrapper):
        return
    if isinstance(wrapper, types.FunctionType):
        places = [(cell, "cell_contents") for cell in wrapper.__closure__ or ()]
    else:
        places = [(wrapper, name) for name in getattr(wrapper, "__dict__", ())]
    for holder, name in places:
        if getattr(held := getattr(holder, name), "__self__", None) is module:
            yield holder, name
        else:
            yield from _wrapped_forwards(module, held)


def own_forward(module: torch.nn.Module) -> Any:
    """The function that a call ends in, past any hook of accelerate or parallel style."""
    bound = vars(module).get("_old_forward" if "_hf_hook" in vars(module) else "forward")
    bound = next((getattr(*it) for it in _wrapped_forwards(module, bound)), bound)
    if bound is None:
        return type(module).forward
    return bound.__func__ if getattr(bound, "__self__", None) is module else bound


def change_class(module: torch.nn.Module, kind: type[torch.nn.Module]) -> None:
    """accelerate's hooks hold the old class's `forward`, and leave it behind when they go."""
    is_its_class = own_forward(module) is type(module).forward
    module.__class__ = kind
    if is_its_class and (places := [*_wrapped_forwards(module, vars(module).get("forward"))]):
        for holder, name in places:
            setattr(holder, name, types.MethodType(kind.forward, module))
    elif is_its_class and "_hf_hook" in vars(module):
        module._old_forward = types.MethodType(kind.forward, module)
    elif is_its_class:
        vars(module).pop("forward", None)


class Projected:
    """Stands for an input whose products with some layers are made already."""

    def __init__(self, shape: torch.Size, layers: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.shape, self._layers, self._outputs = shape, [*layers], [*outputs]

    def output_of(self, layer: torch.nn.Module) -> Any:
        # It leaves the list, so that it can be freed as soon as its reader is done.
        at = 0 if self._layers[0] is layer else [it is layer for it in self._layers].index(True)
        del self._layers[at]
        return self._outputs.pop(at)


@functools.cache
def extend_fsdp() -> bool:
    """Whether this version of FSDP can be made to gather FP8."""
    try:
        importlib.import_module("._fsdp", __package__)
    except ImportError as problem:
        warnings.warn(
            f"fp8rt does not know the FSDP of PyTorch {torch.__version__} ({problem}), so trained "
            "weights are gathered as real values, and frozen FP8 ones stay whole on every rank",
            stacklevel=2,
        )
        return False
    return True


class GatheredInFp8(torch.nn.Module):
    """Notices when `fully_shard` takes it, so that no other model pays for FSDP's import."""

    _fp8_all_gather = True

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Not a property, whose mere presence tells the compiler that FSDP holds this module.
        if name == "_is_fsdp_managed_module":
            self._join_fsdp()

    def _join_fsdp(self) -> None:
        if is_sharded(self):
            extend_fsdp()


class TrainableLayer(GatheredInFp8):
    """Keeps a layer's scalers in step with its device and its weights."""

    _state_type = LayerState
    _weight_names: tuple[str, ...] = ("weight",)
    # Another layer may well read the same input.
    _has_siblings = False

    def _adopt(self, state: LayerState, keep_weight: bool | None) -> None:
        self._fp8, self._keep_weight = state, keep_weight
        state.watch(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._fp8.watch(self)

    @property
    def scalers(self) -> dict[str, Scaler]:
        """Those that the recipe names, under "input", "weight" and "gradient"."""
        return self._fp8.scalers

    def _multiply(self, x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        state, keep = self._fp8, self._keep_weight
        if keep is None:
            # FSDP frees a gathered weight after forward, and a whole FP8 copy would defeat that.
            keep = weight.requires_grad and not is_sharded(self)
        # Only scalers depend on the mode, and reading it would cost others a second compile.
        training = state.ticket is not None and self.training
        shares = self._has_siblings
        return linear(x, weight, bias, state.scales, None, None, state, keep, training, shares)

    def _follow_weight(self) -> None:
        # Not `self.weight`, which a parametrization would compute.
        if (parameter := next(self.parameters(), None)) is not None:
            self._fp8.move(parameter.device)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._follow_weight()
        self._fp8.note_move()
        return self

    def _replicate_for_data_parallel(self) -> Any:
        if self._fp8.ticket is not None:
            raise Error(
                "nn.DataParallel would share this layer's scalers between devices; use "
                "DistributedDataParallel, or a recipe without scalers",
                Status.UNSUPPORTED,
            )
        return super()._replicate_for_data_parallel()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        *_, errors = rest
        state, names = self._fp8, [it for it in self._weight_names if prefix + it in state_dict]
        for name in names:
            if is_fp8(state_dict[prefix + name]):
                # `copy_` would take the codes for values.
                errors.append(f"{prefix}{name} is FP8, so it needs fp8rt.torch.load_checkpoint")
                return
        # Restored scalers belong with the weights that are loaded just before or just after them.
        keeps = state.loaded == "scalers" or (
            state.loaded == "both" and all(self._holds(it, state_dict[prefix + it]) for it in names)
        )
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._follow_weight()
        if keeps:
            state.trust()
            state.loaded = "both" if names else state.loaded
        else:
            # Even without a key of its own: its weight may be tied, and its input is others' work.
            state.reset()
            state.loaded = "weights"

    def _holds(self, name: str, weight: Any) -> bool:
        """Whether loading it would change nothing, as when a checkpoint was read in place."""
        own = self._parameters.get(name)
        if not isinstance(weight, torch.Tensor) or own is None or own.is_meta or weight.is_meta:
            return False
        own, weight = (it.to_local() if hasattr(it, "to_local") else it for it in (own, weight))
        return bool(torch.equal(own, weight.to(own)))


class Linear(TrainableLayer, torch.nn.Linear):
    """A `torch.nn.Linear` whose output and both gradients are products in FP8.

    `recipe` is "row", "tensor", "block", "mx", "delayed", or an `fp8rt.Linear` whose options and
    scalers this layer copies. With `keep_weight`, forward saves the weight in FP8; without,
    backward quantizes it again. By default it is kept, unless it is frozen, under FSDP or in a
    fused module. Without `fp8_grad_weight`, the weight's gradient is a product of real values.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe = "row",
        keep_weight: bool | None = None,
        fp8_grad_weight: bool = True,
    ) -> None:
        template = template_of(recipe)
        keep_weight = None if keep_weight is None else flag("keep_weight", keep_weight)
        super().__init__(in_features, out_features, bias, device, dtype)
        state = LayerState(template, self.weight.device, flag("fp8_grad_weight", fp8_grad_weight))
        self._adopt(state, keep_weight)

    def forward(self, input: Any) -> torch.Tensor:
        if type(input) is Projected:
            return input.output_of(self)
        return self._multiply(input, self.weight, self.bias)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        # The base class calls this before there are scalers.
        if "_fp8" in self.__dict__:
            self._fp8.reset()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._fp8}"


class TransposedLayer(TrainableLayer):
    """For the Conv1D of transformers, a linear layer whose weight is [K, N]."""

    def forward(self, x: Any) -> torch.Tensor:
        if type(x) is Projected:
            return x.output_of(self)
        return self._multiply(x, self.weight.t(), self.bias)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(nf={self.nf}, nx={self.nx}, {self._fp8})"
