"""Tiny decoders of transformers, with weights that make every part matter."""

import torch
import transformers

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
FAMILIES = {
    **{name: {} for name in ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2"]},
    **{name: {} for name in ["gemma3_text", "phi3", "olmo2", "olmo3"]},
    "phi": {"qk_layernorm": True},
    "olmo": {"clip_qkv": 1.5},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}
MOE_FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": {**_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 40},
    "qwen3_moe": {**_EXPERTS, "num_experts": 4},
    "olmoe": {**_EXPERTS, "num_experts": 4},
    "gpt_oss": {"num_experts_per_tok": 2, "num_local_experts": 4},
    "deepseek_v3": {
        **_EXPERTS,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "q_lora_rank": 24,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 8,
        "v_head_dim": 16,
        "num_key_value_heads": 4,
    },
}
WIDTH, HIDDEN = 64, 136


def decoder(family, device="cpu", dtype=torch.float32, layers=1, **options):
    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "head_dim": 16, "vocab_size": 32}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": layers}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
    options = sizes | tokens | (FAMILIES | MOE_FAMILIES)[family] | options
    config = transformers.AutoConfig.for_model(family, use_cache=False, **options)
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config)
    for name, parameter in model.named_parameters():
        is_scale = parameter.dim() == 1 and name.endswith("weight")
        torch.nn.init.normal_(parameter, 0.5 if is_scale else 0, 0.3 if is_scale else 0.1)
    return model.to(device, dtype)


def inputs(model, seed=0, tokens=24):
    parameter, generator = next(model.parameters()), torch.Generator().manual_seed(seed)
    x, grad = torch.randn(2, 2, tokens, WIDTH, generator=generator).to(parameter)
    return x.clone().requires_grad_(), grad


def step(model, seed=0, call=None, tokens=24):
    """The output and every gradient, by name."""
    x, grad = inputs(model, seed, tokens)
    model.zero_grad()
    y = (call or model)(inputs_embeds=x).last_hidden_state
    y.backward(grad.to(y.dtype))
    found = {name: it.grad for name, it in model.named_parameters() if it.grad is not None}
    return {"y": y.detach(), "x": x.grad} | found


def assert_close(found, expected, limit):
    assert found.keys() == expected.keys()
    for name, want in expected.items():
        assert found[name].dtype == want.dtype, name
        # A softmax ignores a shift of all keys, so those gradients are rounding errors alone.
        if not name.endswith(("k_proj.bias", "k_layernorm.bias")):
            error = (found[name].float() - want.float()).norm() / want.float().norm()
            assert error <= limit, f"{name} is off by {error:.3g}, and the limit is {limit}"
