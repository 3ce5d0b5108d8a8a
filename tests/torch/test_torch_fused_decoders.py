"""`convert` fuses the decoders of transformers, and nothing that worked before can tell."""

import contextlib
import copy
import functools
import inspect
import itertools
import pickle
import types
import weakref
from unittest import mock

import accelerate
import pytest
import torch
from decoders import FAMILIES, HIDDEN, MOE_FAMILIES, WIDTH, assert_close, decoder, inputs, step
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torch_support import RECIPES, assert_same, saved_by
from transformers.models.llama import modeling_llama

import fp8rt
from fp8rt._frameworks._torch import place_of
from fp8rt.torch import Scalers, _block_passes, _rotary, convert

# Fusing moves a value by a rounding of float32, which now and then changes a code. FP8 itself
# moves a layer's results by 4% with row scales and by 6% with e5m2, and a block chains several.
FUSING, FP8 = 0.03, 0.3


@pytest.fixture
def blocks(monkeypatch):
    """The design of each fused block that runs forward."""
    seen, forward = [], _block_passes.forward

    def spy(call, *known):
        design, layers = call.design, len(_block_passes.weights_in(call.parameters))
        parts = ["norm"] * bool(design.norm) + [str(layers)] * bool(layers)
        parts += [design.activation] * bool(design.activation) + ["sum"] * design.adds_input
        seen.append(" ".join(parts))
        return forward(call, *known)

    monkeypatch.setattr(_block_passes, "forward", spy)
    return seen


def both(model, recipe="row", **options):
    return (convert(copy.deepcopy(model), recipe, fuse=on, **options) for on in (True, False))


LLAMA = ["norm 3", "norm 3 silu sum", "norm"]
GEMMA2 = ["norm 3", "norm", "norm 3 gelu_tanh", "norm", "norm"]
OLMO2 = ["3", "norm", "norm", "norm", "3 silu", "norm", "norm"]
EXPECTED = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "olmo"], LLAMA),
    **dict.fromkeys(["olmo2", "olmo3"], OLMO2),
    "qwen3": ["norm 3", "norm", "norm", "norm 3 silu sum", "norm"],
    "gemma": ["norm 3", "norm 3 gelu_tanh sum", "norm"],
    "gemma2": GEMMA2,
    "gemma3_text": ["norm 3", "norm", "norm", *GEMMA2[1:]],
    "phi": ["norm 3", "norm", "norm", "norm 2 gelu_tanh", "norm"],
    "phi3": ["norm 1", "norm 2 silu", "norm"],
    "gpt2": ["norm 1", "norm 2 gelu_tanh", "norm"],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_fused_and_computes_what_it_did(device, family, blocks):
    original = decoder(family, device)
    fused, unfused = both(original)
    found = step(fused)
    assert blocks == EXPECTED[family]
    assert_close(found, step(unfused), FUSING)
    assert_close(found, step(original), FP8)
    assert blocks == EXPECTED[family]
    assert_same(fused.state_dict(), original.state_dict())
    names = [type(it).__name__ for it in fused.modules()]
    assert names == [type(it).__name__ for it in unfused.modules()]


@pytest.mark.filterwarnings("ignore:fp8rt converted only")
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_the_dense_parts_of_a_mixture_of_experts_are_fused(device, family, blocks):
    fused, unfused = both(decoder(family, device), filter=lambda _, name: "experts" not in name)
    assert_close(step(fused), step(unfused), FUSING)
    assert blocks[0] == ("norm" if family == "deepseek_v3" else "norm 3")


@pytest.mark.parametrize("family", ["qwen2", "olmo2", "phi3", "gpt2"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_trains_as_it_does_unfused(device, family, recipe):
    fused, unfused = both(decoder(family, device), recipe)
    scalers = Scalers(fused), Scalers(unfused)
    for seed in range(3):
        assert_close(step(fused, seed), step(unfused, seed), 2 * FUSING)
        for each in scalers:
            each.update()
    # The layers that share the first one's scale have its history too.
    for ours, theirs in zip(fused.modules(), unfused.modules(), strict=True):
        for role, scaler in getattr(ours, "scalers", {}).items():
            expected = theirs.scalers[role].history[:4]
            assert expected[2] > 0
            assert scaler.history[:4] == pytest.approx(expected, rel=0.1)


def test_stale_scales_give_way_and_are_recorded_anew(device):
    fused, unfused = both(decoder("llama", device), "delayed")
    for model in (fused, unfused):
        scalers = Scalers(model)
        step(model)
        scalers.update()
        with torch.no_grad():
            model.layers[0].post_attention_layernorm.weight *= 8
            model.layers[0].mlp.gate_proj.weight *= 1.01
            model.layers[0].mlp.up_proj.weight *= 1.01
            model.layers[0].mlp.down_proj.weight *= 1.01
    assert_close(step(fused), step(unfused), 2 * FUSING)
    for name in ("gate_proj", "up_proj", "down_proj"):
        ours, theirs = (getattr(it.layers[0].mlp, name).scalers for it in (fused, unfused))
        for role, scaler in ours.items():
            assert scaler.pending == pytest.approx(theirs[role].pending, rel=0.1)
            assert scaler.pending > 0


def test_layers_with_static_input_scales_keep_their_own(device, blocks):
    recipe = fp8rt.Linear(input_scaler=fp8rt.Scaler.static("e4m3fn", 2**-4))
    fused, unfused = both(decoder("llama", device), recipe)
    assert_close(step(fused), step(unfused), FUSING)
    assert blocks == ["norm"] * 3


@pytest.mark.parametrize("family", ["llama", "qwen3", "olmo2", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("precision", ["bfloat16", "autocast", "wide norms"])
def test_dtypes_are_those_of_the_original(device, family, precision):
    original = decoder(family, device, torch.float32 if precision == "autocast" else torch.bfloat16)
    if precision == "wide norms":
        for module in original.modules():
            if "Norm" in type(module).__name__:
                module.float()
    with torch.autocast(device.type, torch.bfloat16, enabled=precision != "bfloat16"):
        assert_close(step(convert(copy.deepcopy(original))), step(original), FP8)


def held_bytes(model):
    x, _ = inputs(model, tokens=256)
    _, saved = saved_by(lambda: model(inputs_embeds=x))
    sizes = {it.untyped_storage().data_ptr(): it.untyped_storage().nbytes() for it in saved}
    for parameter in model.parameters():
        sizes.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(sizes.values())


def test_a_layer_holds_only_its_norms_inputs_and_the_activations(device):
    held = [held_bytes(convert(decoder("llama", device, torch.bfloat16, it))) for it in (1, 2)]
    # Two norms' inputs, gate and up, q, k, v and attention's output; o_proj's input and weight.
    values = 512 * (2 * WIDTH + 2 * HIDDEN + 3 * WIDTH)
    assert held[1] - held[0] <= 2 * values + 512 * WIDTH + WIDTH**2 + 4 * 512 * 4 + 1024


def test_an_mlps_backward_frees_its_temporaries_before_most_gradients_come(monkeypatch):
    config = modeling_llama.LlamaConfig(hidden_size=128, intermediate_size=512)
    mlp = convert(modeling_llama.LlamaMLP(config).bfloat16())
    x = torch.randn(128, 128, dtype=torch.bfloat16, requires_grad=True)
    place, changes = place_of(x.device), []
    empty = place.allocator()

    def allocate(*request):
        storage = (tensor := empty(*request)).untyped_storage()
        changes.append(storage.nbytes())
        weakref.finalize(storage, changes.append, -storage.nbytes())
        return tensor

    monkeypatch.setattr(place, "lends_workspace", False)  # Its size is the device's own affair.
    with fp8rt.Context("cpu", cpu_threads=1):
        y = mlp(x)
        monkeypatch.setattr(place, "allocator", lambda: allocate)
        y.backward(torch.ones_like(y))
    gradients = sum(it.grad.nbytes for it in (x, *mlp.parameters()))
    # For each hidden value: gate's and up's gradients with their transposes, and one byte more.
    assert gradients < max(itertools.accumulate(changes)) <= gradients + 5.25 * 128 * 512


@pytest.mark.parametrize("fuse", [True, False])
def test_a_frozen_model_holds_no_more_than_in_bfloat16(device, fuse):
    original = decoder("llama", device, torch.bfloat16).requires_grad_(False)
    assert held_bytes(convert(copy.deepcopy(original), fuse=fuse)) <= held_bytes(original)


@pytest.mark.parametrize("trained", ["down_proj", "up_proj", "k_proj", "layernorm", "bias"])
def test_only_some_parameters_learn(device, trained):
    model = convert(decoder("llama", device, attention_bias=True, mlp_bias=True))
    expected = step(model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    model.zero_grad()
    x, grad = inputs(model)
    model(inputs_embeds=x.detach()).last_hidden_state.backward(grad)
    found = {name: it.grad for name, it in model.named_parameters() if it.grad is not None}
    assert_close(found, {name: it for name, it in expected.items() if trained in name}, 1e-5)


def test_kept_weights_change_no_bit(device):
    model = decoder("gpt2", device)
    kept = convert(copy.deepcopy(model), keep_weight=True)
    assert_same(step(kept), step(convert(model)))
    assert held_bytes(kept) > held_bytes(model) + 8 * WIDTH**2


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base_layer = base
        self.delta = nn.Parameter(torch.linspace(-0.3, 0.3, base.weight.numel()).to(base.weight))

    def forward(self, x):
        return self.base_layer(x) + x @ self.delta.view(self.base_layer.weight.shape).T


def _replace_forward(module):
    def forward(self, *given, **named):
        return _negated(type(self).forward(self, *given, **named))

    module.forward = functools.partial(forward, module)


def _negated(value):
    return (-value[0], *value[1:]) if isinstance(value, tuple) else -value


def _negate_input(_, given, named):
    if given:
        return _negated(given), named
    return given, named | {"hidden_states": -named["hidden_states"]}


def _negate_in_place(_module, _given, output):
    (output[0] if isinstance(output, tuple) else output).data.neg_()


CHANGES = {
    "hook": lambda it: it.register_forward_hook(lambda _, __, y: _negated(y)),
    "pre-hook": lambda it: it.register_forward_pre_hook(_negate_input, with_kwargs=True),
    "hook in place": lambda it: it.register_forward_hook(_negate_in_place),
    "backward hook": lambda it: it.register_full_backward_pre_hook(lambda _, g: _negated(g)),
    "forward": _replace_forward,
}
PARTS = ["mlp", "mlp.up_proj", "mlp.act_fn", "mlp.down_proj", "post_attention_layernorm"]


@pytest.mark.parametrize("part", [*PARTS, "self_attn", "self_attn.k_proj"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_part_takes_effect(part, change):
    early, late, unfused = (decoder("llama") for _ in range(3))
    plain = step(convert(late))
    convert(unfused, fuse=False)
    for model in (early, late, unfused):
        CHANGES[change](model.layers[0].get_submodule(part))
    found = step(late)
    assert_close(found, step(unfused), FUSING)
    with pytest.raises(AssertionError, match="is off by"):
        assert_close(found, plain, 2 * FUSING)
    if change != "forward":  # `convert` leaves a layer with a forward of its own.
        assert_same(step(convert(early)), found)


@pytest.mark.parametrize("part", ["mlp.gate_proj", "mlp.down_proj", "self_attn.v_proj"])
@pytest.mark.parametrize("is_early", [True, False])
def test_an_adapter_takes_effect(part, is_early):
    models = []
    for fuse in (True, False):
        layer = (model := decoder("llama")).layers[0]
        if not is_early:
            convert(model, fuse=fuse)
        layer.set_submodule(part, Adapted(layer.get_submodule(part)))
        models.append(convert(model, fuse=fuse) if is_early else model)
    assert_close(*map(step, models), FUSING)


@pytest.mark.parametrize("left", ["up_proj", "down_proj", "q_proj"])
def test_a_layer_that_is_left_out_or_has_another_recipe_runs_as_it_is(left, blocks):
    fused, unfused = both(decoder("llama"), filter=lambda _, name: not name.endswith(left))
    assert_close(step(fused), step(unfused), FUSING)
    for model, fuse in ((fused, True), (unfused, False)):
        convert(model, "tensor", lambda _, name: name.endswith(left), fuse)
    assert_close(step(fused), step(unfused), FUSING)
    assert blocks.count("norm 3") + blocks.count("norm 3 silu sum") == 2


def test_a_global_hook_sees_every_module():
    model, seen = convert(decoder("llama")), set()
    with nn.modules.module.register_module_forward_hook(lambda it, *_: seen.add(it) and None):
        step(model)
    assert set(model.layers[0].modules()) <= seen


@pytest.mark.parametrize("kind", ["LlamaMLP", "LlamaRMSNorm", "LlamaDecoderLayer"])
@pytest.mark.parametrize("is_early", [True, False])
def test_a_patched_class_takes_effect(monkeypatch, kind, is_early):
    fused, kind = decoder("llama"), getattr(modeling_llama, kind)
    if not is_early:
        convert(fused)
    forward = kind.forward

    @functools.wraps(forward)
    def patched(*given, **named):
        return forward(*given, **named) + 1

    monkeypatch.setattr(kind, "forward", patched)
    found = step(convert(fused) if is_early else fused)
    assert_close(found, step(convert(decoder("llama"), fuse=False)), FUSING)


@pytest.mark.parametrize("family", ["llama", "olmo2", "phi3"])
def test_only_a_fused_attention_has_the_quicker_rotary_embedding(family):
    for model, expected in zip(both(decoder(family)), (2, 0), strict=True):
        with mock.patch.object(_rotary.Rotary, "forward", wraps=_rotary.Rotary.forward) as spy:
            step(model)
        assert spy.call_count == expected * len(model.layers)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)])
def test_the_rotary_embedding_is_that_of_transformers_for_any_tables(mode):
    torch.manual_seed(0)
    q, k = (torch.randn(2, 3, it, 6, dtype=torch.float64, requires_grad=True) for it in (2, 1))
    cos, sin = torch.randn(2, 1, 3, 6, dtype=torch.float64)
    ours = functools.partial(_rotary._embed, None, False)

    def embed(q, k, apply=ours):
        return apply(q.transpose(1, 2), k.transpose(1, 2), cos, sin)

    with mode():
        torch.testing.assert_close(embed(q, k), embed(q, k, modeling_llama.apply_rotary_pos_emb))
        assert torch.autograd.gradcheck(embed, (q, k), fast_mode=True)
        assert torch.autograd.gradgradcheck(embed, (q, k), fast_mode=True)


@pytest.mark.parametrize(("batch", "tables"), [(1, 1), (3, 1), (3, 3)])
def test_the_rotary_embedding_of_one_token_is_that_of_transformers(device, batch, tables):
    torch.manual_seed(0)
    q, k = (torch.randn(batch, 1, it, 6, device=device).transpose(1, 2) for it in (4, 2))
    given = q, k, *torch.randn(2, tables, 1, 6, device=device)
    with torch.no_grad():
        found = _rotary._embed(None, False, *given)
    torch.testing.assert_close(found, modeling_llama.apply_rotary_pos_emb(*given))


@pytest.mark.parametrize("name", ["apply_rotary_pos_emb", "rotate_half"])
def test_a_patched_rotary_embedding_takes_effect(monkeypatch, name):
    fused, _ = both(decoder("llama"))
    step(fused)
    monkeypatch.setattr(modeling_llama, name, spy := mock.Mock(wraps=getattr(modeling_llama, name)))
    step(fused)
    assert spy.called


def test_an_unknown_activation_or_subclass_stays_unfused(blocks):
    class Clamped(modeling_llama.LlamaMLP):
        def forward(self, x):
            return super().forward(x.clamp(max=1))

    models = decoder("llama", hidden_act="gelu_10"), decoder("llama")
    models[1].layers[0].mlp.__class__ = Clamped
    for model in models:
        assert_close(*map(step, both(model)), FUSING)
    assert blocks == ["norm 3", "norm", "norm"] * 2


def test_converting_again_without_fusing_restores_the_classes():
    original = decoder("llama")
    model = convert(convert(copy.deepcopy(original)), fuse=False)
    for ours, theirs in zip(model.modules(), original.modules(), strict=True):
        assert type(ours) is type(theirs) or type(theirs) is nn.Linear


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_is_fused_too(clone, blocks):
    model = convert(decoder("llama"), "delayed")
    assert_same(step(clone(model)), step(model))
    assert blocks == LLAMA * 2


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_activation_checkpointing_changes_no_bit(device, is_reentrant):
    model = convert(decoder("qwen3", device, attn_implementation="eager"), "delayed")
    expected = step(copy.deepcopy(model))
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert_same(step(model), expected)


@pytest.mark.parametrize("is_added", [True, False])
def test_a_hook_may_come_or_go_before_a_checkpoint_is_repeated(is_added):
    model = convert(decoder("llama"))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    expected, part = step(model), model.layers[0].mlp.up_proj

    def call(**given):
        if is_added:
            return model(**given), part.register_forward_hook(lambda *_: None)
        with part.register_forward_hook(lambda *_: None):
            return model(**given), None

    assert_close(step(model, call=lambda **given: call(**given)[0]), expected, FUSING)


def test_asking_for_hidden_states_unfuses_nothing(blocks):
    model = convert(decoder("llama"))
    step(model, call=functools.partial(model, output_hidden_states=True))
    assert blocks == LLAMA


def test_every_forward_keeps_its_signature():
    original = decoder("qwen3")
    for ours, theirs in zip(
        convert(copy.deepcopy(original)).modules(), original.modules(), strict=True
    ):
        names = [list(inspect.signature(it.forward).parameters) for it in (ours, theirs)]
        assert names[0] == names[1]


def test_an_attention_that_reads_its_input_once_more_stays_unfused(monkeypatch, blocks):
    def forward(self, hidden_states, **_):
        q, k, v = self.q_proj(hidden_states), self.k_proj(hidden_states), self.v_proj(hidden_states)
        return self.o_proj(q * torch.cat([k, v], -1)) + hidden_states.view(
            hidden_states.shape
        ), None

    # As a later release of transformers might define it.
    later = types.FunctionType(forward.__code__, vars(modeling_llama))
    monkeypatch.setattr(modeling_llama.LlamaAttention, "forward", later)
    assert_close(*map(step, both(decoder("llama"))), FUSING)
    assert blocks == ["norm", *LLAMA[1:]]


def test_recorded_outputs_are_those_of_the_unfused_model():
    found = []
    for model in both(decoder("llama", layers=2, attn_implementation="eager")):
        x, _ = inputs(model)
        out = model(inputs_embeds=x, output_hidden_states=True, output_attentions=True)
        # Neither the values nor their layer have a part in it.
        out.attentions[0].square().sum().backward()
        grads = {name: it.grad for name, it in model.named_parameters() if it.grad is not None}
        outputs = {f"{at}": it for at, it in enumerate(out.hidden_states + out.attentions)}
        found.append(grads | outputs)
    assert_close(*found, FUSING)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_gives_the_bits_of_training(device, mode):
    model = convert(decoder("qwen3", device, attn_implementation="eager"))
    x, _ = inputs(model)
    expected = model(inputs_embeds=x).last_hidden_state
    with mode():
        assert_same(model(inputs_embeds=x.clone()).last_hidden_state, expected)


def test_flops_are_counted_as_before():
    counts = []
    for model in (original := decoder("llama"), convert(copy.deepcopy(original))):
        with FlopCounterMode(display=False) as counter:
            step(model)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    ("family", "recipe", "dynamic"),
    [
        ("qwen3", "delayed", False),
        ("llama", "row", True),
        ("gpt2", "block", False),
        ("gemma3_text", "row", False),
        ("olmo2", "tensor", True),
        ("phi", "row", False),
    ],
)
def test_compiled_layers_are_one_graph_with_the_same_blocks(
    device, family, recipe, dynamic, blocks
):
    torch.compiler.reset()
    eager = convert(decoder(family, device, layers=2, attn_implementation="eager"), recipe)
    compiled = copy.deepcopy(eager)
    for layer in compiled.h if family == "gpt2" else compiled.layers:
        layer.compile(fullgraph=True, dynamic=dynamic, backend="aot_eager")
    scalers = Scalers(eager), Scalers(compiled)
    for seed in range(2):
        expected, count = step(eager, seed, tokens=24 + seed * dynamic), len(blocks)
        assert_close(step(compiled, seed, tokens=24 + seed * dynamic), expected, FUSING)
        assert blocks[:count] == blocks[count:]
        blocks.clear()
        for each in scalers:
            each.update()


@pytest.mark.parametrize("recipe", ["row", "delayed"])
def test_a_step_replays_in_a_cuda_graph(cuda, recipe):
    eager = convert(decoder("qwen3", cuda, torch.bfloat16), recipe).layers[0]
    graphed, (x, grad) = copy.deepcopy(eager), inputs(eager)
    rotary = torch.rand(2, 1, 24, 16, device=cuda, dtype=torch.bfloat16).unbind()

    def run(layer, scalers):
        y = layer(x, position_embeddings=rotary)
        found = [y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], grad)]
        scalers.update()
        return found

    ours, theirs, graph = Scalers(graphed), Scalers(eager), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        run(graphed, ours)
        run(eager, theirs)
        with torch.cuda.graph(graph, stream=stream):
            found = run(graphed, ours)
        for seed in (1, 2):
            x.data.copy_(inputs(eager, seed)[0])
            graph.replay()
            assert_same(found, run(eager, theirs))


@pytest.mark.parametrize("is_unhooked", [False, True])
def test_a_model_with_a_device_map_and_offloading_is_converted_whole(tmp_path, is_unhooked):
    model, reports = decoder("mixtral", layers=2).eval(), []
    x = inputs(model)[0].detach()
    expected = convert(copy.deepcopy(model))(inputs_embeds=x).last_hidden_state
    places = {"embed_tokens": "cpu", "layers.0": "cpu", "layers.1": "disk", "norm": "disk"}
    accelerate.dispatch_model(model, places | {"rotary_emb": "cpu"}, "cpu", offload_dir=tmp_path)
    assert model.layers[1].self_attn.q_proj.weight.is_meta
    if is_unhooked:
        accelerate.hooks.remove_hook_from_module(model, recurse=True)
    convert(model, report=reports.append)
    assert reports[0].share > 0.99
    assert_close({"y": model(inputs_embeds=x).last_hidden_state}, {"y": expected}, FUSING / 10)
