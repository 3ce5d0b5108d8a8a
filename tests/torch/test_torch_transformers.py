"""A checkpoint keeps its meaning on its way from transformers' files and back."""

import json

import pytest
import torch
from replicas import BLOCKS, FP8, compressed
from safetensors.torch import save_file
from test_torch_checkpoints import (
    assert_computes,
    assert_refused,
    checkpoint,
    fp8_tensors,
    make_model,
)
from torch_support import assert_same, host
from transformers import LlamaConfig, LlamaForCausalLM

import oracle
from fp8rt.torch import QuantizedLinear, convert, load_checkpoint

TOKENS = torch.arange(20)[None]


def saved(folder, tensors, config=None):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    if config:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("block", "hidden", "config", "is_static"),
    [
        ((128, 128), 256, BLOCKS, False),
        ((128, 128), 256, None, False),
        ((128, 128), 192, None, False),
        ("row", 192, None, False),
        ("tensor", 192, None, True),
    ],
)
def test_from_pretrained_reads_what_save_pretrained_wrote(
    block, hidden, config, is_static, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    sizes = {"hidden_size": 128, "intermediate_size": hidden, "vocab_size": 99}
    shared = LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    reference, model = LlamaForCausalLM(shared), LlamaForCausalLM(shared)
    tensors = reference.state_dict()
    for name in [name for name in tensors if name.endswith("proj.weight") and "o_" not in name]:
        tensors[name], tensors[f"{name}_scale_inv"] = fp8_tensors(host(tensors[name]), block)
        if is_static:
            tensors[name.replace("weight", "input_scale")] = torch.tensor(2**-6)
    load_checkpoint(model, saved(tmp_path / "given", tensors, config))
    assert not hasattr(shared, "quantization_config")

    model.save_pretrained(tmp_path / "again")
    theirs = LlamaForCausalLM.from_pretrained(tmp_path / "again", dtype=torch.float32)
    ours = LlamaForCausalLM(shared)
    load_checkpoint(ours, tmp_path / "again")
    with torch.no_grad():
        logits = model(TOKENS).logits
        assert_same(ours(TOKENS).logits, logits)
        # Without a GPU, transformers may leave the activations unrounded.
        assert oracle.relative_error(host(theirs(TOKENS).logits), host(logits)) < 0.06


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("block", [(128, 128), "row"])
@pytest.mark.parametrize("way", ["inner", "by hand", "given state"])
def test_save_pretrained_describes_layers_however_they_came(way, block, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 99}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2))
    mlp, tensors = model.model.layers[0].mlp, model.model.state_dict()
    codes, scales = fp8_tensors(host(mlp.up_proj.weight), block)
    if way == "inner":
        name = "layers.0.mlp.up_proj.weight"
        tensors |= {name: codes, f"{name}_scale": scales}
        load_checkpoint(model.model, saved(tmp_path / "given", tensors))
    else:
        mlp.up_proj = QuantizedLinear(codes, scales)
    state = model.state_dict() if way == "given state" else None
    model.save_pretrained(tmp_path / "again", state_dict=state)
    theirs = LlamaForCausalLM.from_pretrained(tmp_path / "again", dtype=torch.float32)
    with torch.no_grad():
        assert oracle.relative_error(host(theirs(TOKENS).logits), host(model(TOKENS).logits)) < 0.06


@pytest.mark.parametrize(
    ("style", "config", "message"),
    [
        ("block", BLOCKS | {"weight_block_size": [96, 96]}, r"weight_block_size=\[96, 96\]"),
        ("block", BLOCKS | {"activation_scheme": "none"}, "activation_scheme='none'"),
        ("block", BLOCKS | {"activation_scheme": "static"}, "0.input_scale is missing"),
        ("channel", BLOCKS, "the config says blocks of 128x128"),
        ("channel", compressed(output_activations=FP8), "output_activations="),
        ("channel", compressed(input_activations={"type": "int"}), "type='int'"),
        ("channel", compressed() | {"transform_config": {"u": 1}}, "transform_config="),
        (
            "block",
            compressed(weights={"strategy": "block", "block_structure": [100, 100]}),
            "block_structure=",
        ),
        ("block", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        ("channel", {"quant_method": "other"}, "quant_method='other'"),
        ("channel", "fp8", "is malformed"),
        ("channel", compressed(weights="fp8"), "is malformed"),
        ("block", BLOCKS | {"weight_block_size": 128}, "is malformed"),
        ("channel", {"quant_method": "fbgemm_fp8", "activation_scale_ub": "x"}, "is malformed"),
    ],
)
def test_a_config_that_cannot_be_obeyed_is_refused(style, config, message, tmp_path):
    assert_refused(make_model("cpu"), saved(tmp_path, checkpoint(style)[0], config), message)


def test_a_config_decides_how_inputs_are_scaled(tmp_path):
    (tensors, weight), model = checkpoint(), make_model("cpu")
    load_checkpoint(
        model, saved(tmp_path, tensors | {"0.input_scale": torch.ones(1)}, compressed())
    )
    assert_computes(model[0], weight, "row")
    x = torch.linspace(-9, 9, 200)
    clamped = model[0](x.clamp(-2, 2))
    config = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 2}
    load_checkpoint(model, saved(tmp_path, tensors, config))
    assert_same(model[0](x), clamped)


def test_each_layer_follows_its_own_group(tmp_path):
    (tensors, _), model, config = checkpoint(), make_model("cpu"), compressed()
    tensors["1.weight"], tensors["1.weight_scale"] = fp8_tensors(host(tensors["1.weight"]), "row")
    group = compressed(inputs=None, targets=["re:1$"])["config_groups"]["group_0"]
    config["config_groups"]["group_1"] = group
    load_checkpoint(model, saved(tmp_path, tensors, config))
    assert [layer.weight_only for layer in model] == [False, True]
    load_checkpoint(model, tmp_path, weight_only=True)
    assert [layer.weight_only for layer in model] == [True, True]


def test_a_single_file_wins_over_an_index_that_was_left_behind(tmp_path):
    old, (tensors, weight), model = checkpoint(seed=1)[0], checkpoint(), make_model("cpu")
    save_file(old, tmp_path / "old.safetensors")
    index = {"weight_map": dict.fromkeys(old, "old.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    load_checkpoint(model, saved(tmp_path, tensors))
    assert isinstance(model[0], QuantizedLinear)
    assert_computes(model[0], weight, "row")


def test_by_default_no_token_reaches_an_earlier_one(device):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 99}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2))
    model, tokens = convert(model.to(device)), TOKENS.to(device)
    changed = torch.where(tokens < 3, tokens, tokens + 50)
    assert_same(model(changed).logits[:, :3], model(tokens).logits[:, :3])
