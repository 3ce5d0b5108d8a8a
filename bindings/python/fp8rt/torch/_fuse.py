"""Which modules `convert` fuses: those whose `forward` it knows for certain.

A class of transformers is known by its family, its name, and the names that its `forward` uses. So
one that a later release extends is left as it is. transformers itself is never imported.
"""

import collections
import dis
import inspect
import re
import types
from typing import Any

from torch import nn

from ._experts import Fp8Experts
from ._fused import (
    Fused,
    FusedAttention,
    FusedDecoderLayer,
    FusedMlp,
    FusedNorm,
    FusedSequential,
    FusedTransformerLayer,
    home_of,
    leading_mlp,
)
from ._layers import Linear, TrainableLayer, TransposedLayer, change_class, subclass
from ._quantized_linear import QuantizedLinear

_FAMILIES = (
    "llama mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe gemma gemma2 gemma3 phi phi3 olmo olmo2 "
    "olmo3 olmoe gpt2 deepseek_v3 gpt_oss"
)
_MODULE = re.compile(rf"transformers\.models\.({_FAMILIES.replace(' ', '|')})\.modeling_\1")
_IN_FP8 = (TrainableLayer, Fp8Experts, QuantizedLinear)
# A mixin, and the values of its class variables.
_Fusion = tuple[type[Fused], dict[str, Any]]

_OF_PYTORCH: dict[type, _Fusion] = {
    nn.LayerNorm: (
        FusedNorm,
        {"_kind": "layer", "_epsilon": "eps", "_parameter_names": ("weight", "bias")},
    ),
    nn.RMSNorm: (FusedNorm, {"_kind": "rms", "_epsilon": "eps"}),
    nn.Sequential: (FusedSequential, {}),
    nn.TransformerEncoderLayer: (FusedTransformerLayer, {"_after": "dropout2"}),
    nn.TransformerDecoderLayer: (FusedTransformerLayer, {"_after": "dropout3"}),
}


def _mlp(activation: str, *layers: str, **more: Any) -> _Fusion:
    return FusedMlp, {"_activation": activation, "_layers": layers, **more}


def _decoder(adds_mlp: bool, **readers: str) -> _Fusion:
    names = {norm: tuple(it.split()) for norm, it in readers.items()}
    return FusedDecoderLayer, {"_readers": names, "_adds_mlp": adds_mlp}


_PRE_NORM = {"input_layernorm": "self_attn", "post_attention_layernorm": "mlp"}
# By the names that `forward` uses, in order.
_OF_TRANSFORMERS: dict[str, _Fusion] = {
    "dtype to torch float32 pow mean rsqrt variance_epsilon weight": (
        FusedNorm,
        {"_kind": "rms", "_epsilon": "variance_epsilon", "_promotes": True},
    ),
    "_norm float weight type_as": (FusedNorm, {"_kind": "gemma", "_epsilon": "eps"}),
    "dtype F layer_norm to torch float32 normalized_shape": (
        FusedNorm,
        {"_kind": "layer", "_epsilon": 1e-5, "_parameter_names": ()},
    ),
    "down_proj act_fn gate_proj up_proj": _mlp("act_fn", "gate_proj", "up_proj", "down_proj"),
    "gate_up_proj chunk activation_fn down_proj": _mlp(
        "activation_fn", "gate_up_proj", "down_proj", _packed=True
    ),
    "fc1 activation_fn fc2": _mlp("activation_fn", "fc1", "fc2"),
    "c_fc act c_proj dropout": _mlp("act", "c_fc", "c_proj", _after="dropout"),
    "input_layernorm self_attn post_attention_layernorm mlp": _decoder(True, **_PRE_NORM),
    "input_layernorm self_attn resid_attn_dropout post_attention_layernorm mlp resid_mlp_dropout": (
        _decoder(False, **_PRE_NORM)
    ),
    "input_layernorm self_attn post_attention_layernorm pre_feedforward_layernorm mlp "
    "post_feedforward_layernorm": _decoder(
        False, input_layernorm="self_attn", pre_feedforward_layernorm="mlp"
    ),
    "input_layernorm self_attn resid_dropout mlp": _decoder(False, input_layernorm="self_attn mlp"),
    "ln_1 attn hasattr ValueError ln_cross_attn crossattention ln_2 mlp": _decoder(
        False, ln_1="attn", ln_2="mlp"
    ),
}
# They have Llama's names, but round to the input's dtype last.
_KEEP_DTYPE = ("Olmo2RMSNorm", "Olmo3RMSNorm", "GptOssRMSNorm")
_PROJECTIONS = (("q_proj", "k_proj", "v_proj"), ("qkv_proj",), ("c_attn",))
_REST_OF_ATTENTION = re.compile(r"[oc]_proj|dense|[qk]_(layer)?norm|\w+_dropout")


def _helpers_of(kind: type) -> dict[str, Any]:
    """The methods besides `forward` whose work a fused module does."""
    return {name: getattr(kind, name) for name in ("_norm", "_ff_block") if name in vars(kind)}


def _count_reads(function: Any, variable: str) -> int:
    loads = (it for it in dis.get_instructions(function) if "LOAD_FAST" in it.opname)
    return sum(
        (it.argval if type(it.argval) is tuple else (it.argval,)).count(variable) for it in loads
    )


def _fusion_of(module: nn.Module, kind: Any) -> _Fusion | None:
    forward = kind.forward
    if any(home_of(it) != kind.__module__ for it in _helpers_of(kind).values()):
        return None
    if kind in _OF_PYTORCH:
        has_no_mlp = kind is nn.Sequential and not any(
            leading_mlp([*module][at : at + 4])[0] for at in range(len(module))
        )
        return None if has_no_mlp or home_of(forward) != kind.__module__ else _OF_PYTORCH[kind]
    # These still run their own `forward`, so its decorators keep their effect.
    while kind.__name__.endswith(("Attention", "DecoderLayer", "Block")) and (
        home_of(forward).startswith(("transformers.", "kernels."))
        and hasattr(forward, "__wrapped__")
    ):
        forward = forward.__wrapped__
    if home_of(forward) != kind.__module__ or not _MODULE.fullmatch(kind.__module__):
        return None
    if kind.__name__.endswith("Attention"):
        layers = tuple(it for it in module._modules if not _REST_OF_ATTENTION.fullmatch(it))
        known = next((it for it in _PROJECTIONS if set(it) == set(layers)), None)
        # One use for each of those layers, and one for the shape or for GPT-2's cross-attention.
        is_known = known and _count_reads(forward, "hidden_states") == len(known) + 1
        return (FusedAttention, {"_layers": known}) if is_known else None
    fusion = _OF_TRANSFORMERS.get(" ".join(forward.__code__.co_names))
    if fusion and kind.__name__ in _KEEP_DTYPE:
        return fusion[0], fusion[1] | {"_promotes": False}
    return fusion


_classes: dict[tuple[Any, ...], type[Fused]] = {}


def fused_class(original: Any, mixin: type[Fused], variables: dict[str, Any]) -> type[Fused]:
    methods = {"forward": original.forward, **_helpers_of(original)}
    key = original, *methods.values(), repr(variables)
    if key not in _classes:
        known = {"_original": original, "_known_methods": methods}
        if (shared := vars(mixin).get("forward")) is not None:
            # A copy, since callers choose their keywords by the signature.
            own: Any = types.FunctionType(
                shared.__code__, shared.__globals__, closure=shared.__closure__
            )
            own.__signature__ = inspect.signature(original.forward)
            known |= {"forward": own, "_own_forward": staticmethod(own)}
        # FSDP's and accelerate's policies, and transformers' initializers, go by the name.
        name, bases = original.__name__, (mixin, original)
        recipe = fused_class, original, mixin, variables
        _classes[key] = subclass(name, bases, *recipe, **known, **variables)
    return _classes[key]


def set_fusing(model: nn.Module, fuses: bool) -> None:
    """Fuses the known modules that hold an FP8 layer or stand beside one, and no others."""
    near: set[nn.Module] = set()
    for module in model.modules():
        if fuses and any(isinstance(it, _IN_FP8) for it in module.modules()):
            near.update((module, *module.children()))
    for module in model.modules():
        kind: type = type(module)
        if "_original" in vars(kind) and isinstance(module, Fused):
            change_class(module, kind := module._original)
        if module in near and (fusion := _fusion_of(module, kind)):
            change_class(module, fused_class(kind, *fusion))
        _find_siblings(module, fuses)


def _find_siblings(parent: nn.Module, fuses: bool) -> None:
    """Marks the layers that may read one input, since they have one parent and one width."""
    names = parent._layers if isinstance(parent, FusedAttention) else None
    by_width = collections.defaultdict(list)
    for name, layer in parent.named_children():
        if isinstance(layer, (Linear, TransposedLayer)):
            layer._has_siblings = False
            if fuses and not isinstance(parent, nn.Sequential) and name in (names or (name,)):
                by_width[
                    layer.nx if isinstance(layer, TransposedLayer) else layer.in_features
                ].append(layer)
    for layers in by_width.values():
        for layer in layers:
            layer._has_siblings = len(layers) > 1 and layer._fp8.can_share_input
