"""Tiny models with the names, dtypes and configs of published FP8 checkpoints."""

import json
import re
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

SIZES = {
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 99,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 4}
VISION = {"hidden_size": 32, "intermediate_size": 32}
# Every token visits every expert, so that rounding cannot change the routing.
FAMILIES = {
    "llama": SIZES | {"tie_word_embeddings": True},
    "mistral": SIZES,
    "phi3": SIZES,
    "falcon": SIZES | {"bias": True},
    "gpt2": {"n_embd": 128, "n_layer": 1, "n_head": 2, "vocab_size": 99, "n_positions": 64},
    "mixtral": SIZES | {"num_local_experts": 3, "num_experts_per_tok": 3},
    "qwen3_moe": SIZES | EXPERTS | {"num_experts": 4},
    "granitemoe": SIZES | {"num_local_experts": 2},
    "llama4_text": SIZES | {"num_local_experts": 1, "intermediate_size_mlp": 128, "head_dim": 64},
    "gpt_oss": SIZES | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": SIZES
    | EXPERTS
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
    | {"num_key_value_heads": 4, "q_lora_rank": 128, "kv_lora_rank": 128},
    "gemma3": {
        "text_config": SIZES | {"head_dim": 64},
        "vision_config": VISION | {"num_hidden_layers": 1, "num_attention_heads": 2},
    },
    "qwen2_5_vl": {
        "text_config": SIZES
        | {"rope_parameters": {"rope_type": "default", "mrope_section": [8, 12, 12]}},
        "vision_config": VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 256},
    },
}
FP8 = {"num_bits": 8, "type": "float"}
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
STATIC = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
MXFP8 = BLOCKS | {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
PRESET = {"quant_method": "compressed-tensors", "config_groups": {"MXFP8A16": ["Linear"]}}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_scheme": FP8}


def compressed(strategy="channel", inputs="token", **changes):
    weights = {**FP8, "strategy": strategy}
    if strategy == "block":
        weights["block_structure"] = [128, 128]
    inputs = inputs and {**FP8, "strategy": inputs, "dynamic": inputs != "tensor"}
    for part in (it for it in (weights, inputs) if it and it["strategy"] == "group"):
        part.update(group_size=32, scale_dtype="torch.uint8")
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group | changes}}


def layout(config, block, scale="weight_scale", dtype=torch.float32, inputs=None, **others):
    return {
        "config": config,
        "block": block,
        "scale": scale,
        "dtype": dtype,
        "inputs": inputs,
    } | others


LAYOUTS = {
    "qwen": layout(BLOCKS, "block", "weight_scale_inv", torch.bfloat16),
    "deepseek": layout(BLOCKS, "block", "weight_scale_inv"),
    "e8m0": layout(BLOCKS | {"scale_fmt": "ue8m0"}, "block", "scale", torch.float8_e8m0fnu),
    "mistral": layout(STATIC, "tensor", "weight_scale_inv", torch.bfloat16, "activation_scale"),
    "qscale": layout(STATIC, "tensor", "qscale_weight", torch.bfloat16, "qscale_act"),
    "channel": layout(compressed(), "row", dtype=torch.bfloat16),
    "static": layout(compressed("tensor", "tensor"), "tensor", inputs="input_scale"),
    "parts": layout(compressed("tensor", "tensor"), "parts", inputs="input_scale"),
    "block": layout(compressed("block"), "block"),
    "weight-only": layout(compressed(inputs=None), "row"),
    "modelopt": layout(MODELOPT, "tensor", inputs="input_scale", kv=True),
    "meta": layout({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, "row"),
    "comfy": layout(None, "tensor", "scale_weight", inputs="scale_input", marker=True),
    "minimax": layout(MXFP8, "mx", "weight_scale_inv", torch.uint8),
    "mx-e8m0": layout(MXFP8 | {"quant_method": "fp8"}, "mx", "scale", torch.float8_e8m0fnu),
    "mx-floats": layout(MXFP8, "mx", "weight_scale_inv"),
    "mx-groups": layout(compressed("group", "group"), "mx", dtype=torch.uint8),
    "mx-preset": layout(PRESET, "mx", dtype=torch.uint8),
    "mx-modelopt": layout(MODELOPT | {"quant_algo": "MXFP8"}, "mx", dtype=torch.uint8, kv=True),
    "mx-bare": layout(None, "mx", dtype=torch.uint8),
    "e4m3fn": layout(None, None),
    "e5m2": layout(None, None, format=torch.float8_e5m2),
}
LAYERS = re.compile(
    r"(?!vis).*(_proj|_with_mqa|\.w[123]|\.c_attn|\.c_fc|_value|\.dense\w*)\.weight"
)
PARTS = {"qkv_proj": [256, 128, 128], "gate_up_proj": [128, 128]}


def auto_class(family):
    has_eyes = "vision_config" in FAMILIES[family]
    return getattr(transformers, f"AutoModelFor{'ImageTextToText' if has_eyes else 'CausalLM'}")


def save_real(family, folder, **changes):
    """Rows differ in size, so that a scale in the wrong place shows."""
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family] | changes)
    model = auto_class(family).from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and "embed" not in name:
            weight.data *= torch.linspace(0.3, 3, weight.shape[-2])[:, None]
    model.save_pretrained(folder)
    return folder


def edit(folder, change=None, **config):
    tensors = {key: it.clone() for key, it in load_file(folder / "model.safetensors").items()}
    if change:
        change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return folder


def encode(name, weight, block, dtype, format=torch.float8_e4m3fn, **_):
    """Codes, scales as they are stored, and the values that they stand for."""
    weight, (rows, cols) = weight.float(), weight.shape
    if block is None:
        return weight.to(format), None, weight.to(format).float()
    parts = PARTS.get(name.split(".")[-2], [rows]) if block == "parts" else [rows]
    sizes = {"row": (1, cols), "block": (128, 128), "mx": (1, 32)}
    heights, width = sizes.get(block, (parts, cols))
    peaks = torch.stack([it.abs().amax(1) for it in weight.split(width, 1)], 1)
    scales = torch.stack([band.amax(0) for band in peaks.split(heights)]) / 440
    if dtype == torch.float8_e8m0fnu or block == "mx":
        scales = scales.log2().ceil().exp2()
    scales = scales.to(torch.float8_e8m0fnu if dtype == torch.uint8 else dtype)
    full = scales.float().repeat_interleave(torch.tensor(heights), 0)[:rows]
    full = full.repeat_interleave(width, 1)[:, :cols]
    codes = (weight / full).to(format)
    shape = {"tensor": (), "parts": (-1,)}.get(block, scales.shape)
    return codes, scales.reshape(shape).view(dtype), codes.float() * full


def save_replica(family, style, folder, **changes):
    """The folders of the FP8 checkpoint and of its dequantized twin."""
    spec, fp8, twin = LAYOUTS[style], folder / "fp8", save_real(family, folder / "twin", **changes)
    shutil.copytree(twin, fp8)
    values = {}

    def quantize(tensors):
        for name in [name for name in tensors if LAYERS.fullmatch(name)]:
            prefix = name.removesuffix("weight")
            tensors[name], scales, values[name] = encode(name, tensors[name], **spec)
            if scales is not None:
                tensors[prefix + spec["scale"]] = scales
            if spec["inputs"]:
                tensors[prefix + spec["inputs"]] = torch.tensor(2**-4, dtype=spec["dtype"])
            if spec.get("kv") and prefix.endswith(("k_proj.", "v_proj.")):
                tensors[f"{prefix}{prefix[-7]}_scale"] = torch.tensor(1.0)
        if spec.get("marker"):
            tensors["scaled_fp8"] = torch.empty(0, dtype=torch.float8_e4m3fn)

    edit(fp8, quantize, **({"quantization_config": spec["config"]} if spec["config"] else {}))
    return fp8, edit(twin, lambda tensors: tensors.update(values))
