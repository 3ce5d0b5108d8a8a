"""PEFT's adapters around a `QuantizedLinear`.

PEFT takes that for any other linear layer, and wraps it. The wrapper then gets a mixin, so no
other layer behaves differently, and PEFT itself is neither imported nor changed.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.nn.modules.module import register_module_module_registration_hook

from .._errors import Error, Status
from ._fp8_weight import requantized
from ._fused import _is_unwatched
from ._layers import change_class, subclass
from ._operators import PLAIN, autocast_dtype, dispatch_modes
from ._quantized_linear import QuantizedLinear

# The others read the base weight, and most also subtract from it.
_INITIALIZATIONS = (True, False, "gaussian", "eva")


class Fp8Adapter(nn.Module):
    """Merges into the weight's real values, and quantizes the result again."""

    # What merging replaced, on the host, since rounding cannot be undone by subtracting.
    _unmerged: dict[str, Tensor] | None = None

    def merge(self, *given: Any, **named: Any) -> None:
        base, earlier = self._base(), list(self.merged_adapters)
        old = base.fp8_weights()["weight"].turned(base.is_transposed)
        real = nn.Linear(base.in_features, base.out_features, base.bias is not None, "meta")
        real.weight = nn.Parameter(old.dequantize(torch.float32), False)
        if base.bias is not None:
            real.bias = nn.Parameter(base.bias.detach().clone(), False)
        try:
            self._modules["base_layer"] = real
            super().merge(*given, **named)
            if self.merged_adapters == earlier:
                return
            if not real.weight.isfinite().all():
                raise Error("merging this adapter would put NaN or infinity in an FP8 weight")
            new = requantized(real.weight.detach(), old).turned(base.is_transposed)
            state = {"weight": new.weight, "weight_scale": new.weight_scale}
            if base.bias is not None and not torch.equal(real.bias, base.bias):
                state["bias"] = real.bias
            self._replace_state(base, state, bool(earlier))
        except BaseException:
            self.merged_adapters[:] = earlier
            raise
        finally:
            self._modules["base_layer"] = base

    def unmerge(self) -> None:
        if not self.merged_adapters:
            return super().unmerge()  # It warns.
        if self._unmerged is None:
            raise Error(
                "this FP8 weight was loaded or quantized after its adapter was merged, so that "
                "cannot be undone; load the base weights again",
                Status.UNSUPPORTED,
            )
        base = self._base()
        self._unmerged["weight_scale"] = self._unmerged["weight_scale"].view_as(base.weight_scale)
        base.load_state_dict(self._unmerged, strict=False)
        self._unmerged, self.merged_adapters[:] = None, []
        return None

    def _base(self) -> Any:
        if self.base_layer.weight.is_meta:
            raise Error(
                "this FP8 weight is offloaded or on the meta device, so no adapter can be merged "
                "into it or out of it here",
                Status.UNSUPPORTED,
            )
        return self.base_layer

    def _replace_state(self, base: Any, state: dict[str, Any], is_merged: bool) -> None:
        current = {**base.fp8_weights()["weight"]._asdict(), "bias": base.bias}
        if not is_merged or self._unmerged is not None:
            kept = self._unmerged if is_merged else {}
            copies = {
                it: current[it].detach().to("cpu", copy=True) for it in state if it not in kept
            }
            self._unmerged = kept | copies
        base.load_state_dict(state, strict=False)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}base_layer.weight" in state_dict:
            self._unmerged = None
        super()._load_from_state_dict(state_dict, prefix, *rest)


class Fp8Lora(Fp8Adapter):
    def update_layer(self, *given: Any, **named: Any) -> Any:
        config = named.get("config")
        start = getattr(config, "init_lora_weights", True)
        if (has_dora := getattr(config, "use_dora", False)) or start not in _INITIALIZATIONS:
            raise Error(
                f"{'use_dora=True' if has_dora else f'init_lora_weights={start!r}'} needs a real "
                "base weight, but this one is FP8; use plain LoRA, or keep the layer out of FP8",
                Status.UNSUPPORTED,
            )
        return super().update_layer(*given, **named)

    def forward(self, x: Any, *given: Any, **named: Any) -> Any:
        """PEFT's own makes six passes over the output, mostly in float32, which together cost
        more than the FP8 product does. This adds to it in the second product's epilogue."""
        adapters = None if given or named else self._plain_adapters(x)
        if not adapters:
            return super().forward(x, *given, **named)
        rows = x.flatten(0, -2)
        y = self._modules["base_layer"](rows)
        # A selective checkpoint may keep the base layer's output.
        add = torch.addmm if is_dynamo_compiling() or dispatch_modes() else Tensor.addmm_
        for dropout, down, up, scaling in adapters:
            low = functional.linear(dropout(rows), down.to(y.dtype))
            y = add(y, low, up.to(y.dtype).t(), alpha=scaling)
        return y.unflatten(0, x.shape[:-1])

    def _plain_adapters(self, x: Any) -> list[Any] | None:
        """Each active one's dropout, weights and scaling, unless PEFT must run them itself."""
        modules, adapters = self._modules, []
        if type(x) not in PLAIN or x.dim() < 2 or self.merged_adapters or self.disable_adapters:
            return None
        if not _is_unwatched(modules["base_layer"]):
            return None
        # Gradients could underflow in float16, unless that was asked for.
        may_round = x.dtype == torch.bfloat16 or autocast_dtype(x) is not None
        for name in (it for it in self.active_adapters if it in modules["lora_A"]):
            layers, scaling = (modules["lora_A"][name], modules["lora_B"][name]), self.scaling[name]
            if name in self.lora_variant or isinstance(scaling, Tensor):
                return None
            if not all(type(it) is nn.Linear and _is_unwatched(it) for it in layers):
                return None
            weights = [it.weight for it in layers]
            fits = all(type(it) in PLAIN and (may_round or it.dtype == x.dtype) for it in weights)
            if not fits or any(it.bias is not None for it in layers):
                return None
            adapters.append((modules["lora_dropout"][name], *weights, scaling))
        return adapters


def _is_of_peft(module: nn.Module, name: str) -> bool:
    return any(
        it.__name__ == name and it.__module__.startswith("peft.") for it in type(module).mro()
    )


def adapters_of(module: Any) -> Iterator[nn.Module]:
    """The modules in it that PEFT trains, if it is one of PEFT's wrappers."""
    if _is_of_peft(module, "BaseTunerLayer") or _is_of_peft(module, "AuxiliaryTrainingWrapper"):
        for name, child in module.named_children():
            yield from () if name == "base_layer" else child.modules()


@functools.cache
def _class_for(original: Any) -> Any:
    is_lora = (original.__module__, original.__name__) == ("peft.tuners.lora.layer", "Linear")
    bases = Fp8Lora if is_lora else Fp8Adapter, original
    return subclass(original.__name__, bases, _class_for, original)


def adapt(parent: nn.Module, name: str, child: Any) -> None:
    if name != "base_layer" or not isinstance(child, QuantizedLinear):
        return
    if _is_of_peft(parent, "BaseTunerLayer") and not isinstance(parent, Fp8Adapter):
        change_class(parent, _class_for(type(parent)))


register_module_module_registration_hook(adapt)
