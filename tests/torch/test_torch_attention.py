"""`nn.MultiheadAttention` after `convert`, against PyTorch's own forward."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch_support import RECIPES, assert_near, assert_same, sample, steps_seen

import fp8rt
from fp8rt.torch import Linear, Scalers, _layers, convert

WIDTH, HEADS, BATCH, QUERIES, KEYS = 24, 4, 3, 5, 7


def attention(device, **options):
    module = nn.MultiheadAttention(WIDTH, HEADS, device=device, **options)
    for name, parameter in module.named_parameters():
        if "bias" in name:
            nn.init.normal_(parameter)
    return module


def inputs(module, sharing, batch=BATCH):
    """`sharing` has a letter for each of query, key and value, which are one tensor if it is."""
    device, made = module.out_proj.weight.device, {}
    for letter, width in zip(sharing, (WIDTH, module.kdim, module.vdim), strict=True):
        shape = [QUERIES if letter == "q" else KEYS, width]
        if batch:
            shape.insert(0 if module.batch_first else 1, batch)
        made.setdefault(letter, torch.randn(shape, device=device, requires_grad=True))
    return [made[letter] for letter in sharing]


def results(module, tensors, call=None, **options):
    y, weights = (call or module)(*tensors, **options)
    sources = [*tensors, *module.parameters()]
    grad_y = torch.arange(y.numel(), device=y.device).sin().view(y.shape).to(y.dtype)
    return y, weights, *torch.autograd.grad(y, sources, grad_y)


def masks(kind, keys, batch, device):
    padding = (
        torch.arange(keys, device=device) >= keys - torch.arange(BATCH, device=device)[:, None]
    )
    padding = padding if batch else padding[-1]
    causal = torch.ones(QUERIES, keys, dtype=torch.bool, device=device).triu(1)
    return {
        "none": {},
        "padding": {"key_padding_mask": padding},
        "causal": {"attn_mask": causal, "is_causal": True},
        "both": {"attn_mask": causal, "key_padding_mask": padding, "is_causal": True},
        "per head": {
            "attn_mask": torch.randn((batch or 1) * HEADS, QUERIES, keys, device=device),
            "key_padding_mask": -3.0 * padding,
            "average_attn_weights": False,
        },
    }[kind]


@pytest.mark.parametrize(
    ("options", "sharing"),
    [
        ({}, "qqq"),
        ({"batch_first": True}, "qkk"),
        ({"bias": False}, "qkv"),
        ({"batch_first": True}, "qqq"),
        ({"kdim": 10, "vdim": 17, "batch_first": True}, "qkv"),
        ({"kdim": 10, "vdim": 10, "bias": False}, "qkk"),
        ({"add_bias_kv": True, "add_zero_attn": True}, "qkk"),
    ],
)
def test_all_but_the_products_is_as_in_pytorch(device, monkeypatch, options, sharing):
    # With real products, FP8's rounding cannot hide a slip.
    monkeypatch.setattr(_layers, "linear", lambda x, w, b, *_: functional.linear(x, w, b))
    original = attention(device, **options)
    converted = convert(copy.deepcopy(original))
    for batch in (BATCH, None):
        tensors = inputs(original, sharing, batch)
        for kind in ("none", "padding", "causal", "both", "per head"):
            given = masks(kind, QUERIES if sharing[1] == "q" else KEYS, batch, device)
            for given["need_weights"] in (True, False):
                found, expected = (results(it, tensors, **given) for it in (converted, original))
                torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("options", "sharing"), [({}, "qqq"), ({}, "qkk"), ({"kdim": 10, "vdim": 17}, "qkv")]
)
def test_each_projection_is_an_fp8_layer(device, monkeypatch, recipe, options, sharing):
    original = attention(device, **options)
    converted = convert(copy.deepcopy(original), recipe)
    tensors = inputs(original, sharing)
    found, real = results(converted, tensors), results(original, tensors)

    def in_fp8(x, weight, bias):
        layer = Linear(*weight.shape[::-1], device=device, recipe=recipe)
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x)

    monkeypatch.setattr(functional, "linear", in_fp8)
    for each, expected in zip(found, results(original, tensors), strict=True):
        assert_near(each, expected)
    assert 0.005 < (found[0] - real[0]).norm() / real[0].norm() < 0.1


def test_it_keeps_its_parameters_hooks_and_kind(device):
    module, seen = attention(device, dropout=0.5), []
    before, parameters = copy.deepcopy(module.state_dict()), list(module.parameters())
    module.register_forward_hook(lambda *_: seen.append("attention"))
    assert convert(module, "delayed") is module
    assert isinstance(module, nn.MultiheadAttention)
    assert all(a is b for a, b in zip(module.parameters(), parameters, strict=True))
    assert_same(module.state_dict(), before)
    tensors = inputs(module, "qqq")
    assert (module(*tensors, average_attn_weights=False)[1] == 0).any()
    assert (module.eval()(*tensors, average_attn_weights=False)[1] > 0).all()
    assert seen == ["attention"] * 2


def test_autocast_gives_the_dtypes_of_pytorch(device):
    original = attention(device, add_bias_kv=True)
    converted, tensors = convert(copy.deepcopy(original)), inputs(original, "qkk")
    for need_weights in (True, False):
        given = masks("per head", KEYS, BATCH, device) | {"need_weights": need_weights}
        with torch.autocast(device.type, torch.bfloat16):
            found, expected = (it(*tensors, **given) for it in (converted, original))
        torch.testing.assert_close(found, expected, rtol=0.1, atol=0.1)


def test_a_transformer_compiles_whole(device):
    model = nn.Transformer(WIDTH, HEADS, 1, 1, 32, dropout=0, batch_first=True, device=device)
    original, model = copy.deepcopy(model), convert(model)
    source, target = torch.randn(2, BATCH, QUERIES, WIDTH, device=device)
    padding = masks("padding", QUERIES, BATCH, device)["key_padding_mask"]
    options = {
        "tgt_mask": nn.Transformer.generate_square_subsequent_mask(QUERIES, device),
        "tgt_is_causal": True,
        "src_key_padding_mask": padding,
        "memory_key_padding_mask": padding,
    }
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    found, eager, real = (it(source, target, **options) for it in (compiled, model, original))
    assert_near(found, eager)
    assert (found - real).norm() / real.norm() < 0.1
    weight, grad_y = model.encoder.layers[0].self_attn.in_proj_weight, torch.randn_like(found)
    assert_near(*(torch.autograd.grad(y, weight, grad_y)[0] for y in (found, eager)))


def test_an_encoders_fused_kernel_does_not_skip_it(device):
    block = nn.TransformerEncoderLayer(WIDTH, HEADS, 16, dropout=0, batch_first=True).to(device)
    convert(block.eval(), filter=lambda _, name: "attn" in name)
    x = sample(BATCH, QUERIES, WIDTH, device=device)
    with torch.no_grad():
        found = block(x)
    assert_near(found, block(x))


def test_a_filter_sees_only_linear_layers():
    model, asked = nn.ModuleList([attention("cpu"), attention("cpu")]), []
    convert(model, filter=lambda it, name: asked.append((name, it.weight.shape)) or name < "1")
    assert asked == [("0.out_proj", (WIDTH, WIDTH)), ("1.out_proj", (WIDTH, WIDTH))]
    assert [hasattr(it, "scalers") for it in model.modules()] == [False, True, True, False, False]


class Tagged(nn.MultiheadAttention):
    pass


class Rotary(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x.roll(1, -1), x.roll(1, -1), x)


def test_only_a_known_forward_is_replaced():
    model = nn.ModuleList([Tagged(WIDTH, HEADS), Rotary(WIDTH, HEADS), attention("cpu")])
    parametrizations.weight_norm(model[2], "in_proj_weight")
    with pytest.warns(UserWarning, match=r"1 \(this Rotary has a forward of its own"):
        convert(model)
    assert type(model[1]) is Rotary
    assert not isinstance(model[1].out_proj, Linear)
    assert isinstance(pickle.loads(pickle.dumps(model[0])), Tagged)
    for module in (model[0], model[2]):
        assert all(it.any() for it in results(module, inputs(module, "qqq")))
        assert "recipe=row" in module.extra_repr()


def test_nested_tensors_still_run():
    original = attention("cpu", batch_first=True).eval()
    x = torch.nested.nested_tensor([torch.randn(length, WIDTH) for length in (3, 5)])
    with torch.no_grad():
        found, expected = (it(x, x, x)[0] for it in (convert(copy.deepcopy(original)), original))
    assert_same(found.unbind(), expected.unbind())


def test_delayed_scalers_are_updated_saved_and_distrusted(device):
    module = convert(attention(device, kdim=10, vdim=17), "delayed")
    scalers, tensors = Scalers(module), inputs(module, "qkv")
    for _ in range(2):
        results(module, tensors)
        scalers.update()
    assert steps_seen(module) == steps_seen(module.out_proj) == [2, 2, 2]

    resumed = convert(attention(device, kdim=10, vdim=17), "delayed")
    Scalers(resumed).load_state_dict(scalers.state_dict())
    resumed.load_state_dict(module.state_dict())
    assert_same(results(resumed, tensors), results(module, tensors))

    # Under its old scale this weight would saturate.
    twin = copy.deepcopy(module)
    with torch.no_grad():
        twin.k_proj_weight *= 8
    assert_same(twin(*tensors)[1], convert(copy.deepcopy(twin), "tensor")(*tensors)[1])


def test_scalers_that_were_saved_without_attention_load():
    block = nn.TransformerEncoderLayer(WIDTH, HEADS, 64)
    scalers = Scalers(convert(block, "delayed"))
    block(sample(QUERIES, BATCH, WIDTH, device="cpu")).square().sum().backward()
    scalers.update()
    saved = scalers.state_dict()
    scalers.load_state_dict({name: it for name, it in saved.items() if "attn" not in name})
    layers = block.linear1, block.self_attn, block.self_attn.out_proj
    assert [steps_seen(it) for it in layers] == [[1, 1, 1], [0, 0, 0], [0, 0, 0]]
    del saved["self_attn.input"]
    with pytest.raises(fp8rt.Error, match=r"lacks 'self_attn\.input'"):
        scalers.load_state_dict(saved)


def test_bad_shapes_are_named():
    module = convert(attention("cpu"))
    query, key, value = inputs(module, "qkv")
    with pytest.raises(fp8rt.Error, match=r"attn_mask has shape \[1, 7\], but must have \[5, 7\]"):
        module(query, key, value, attn_mask=torch.zeros(1, KEYS))
    with pytest.raises(fp8rt.Error, match=r"key_padding_mask has shape \[7, 3\]"):
        module(query, key, value, key_padding_mask=torch.zeros(KEYS, BATCH))
    with pytest.raises(fp8rt.Error, match="must have one batch size"):
        module(query, key[:, :1], value[:, :1])
    with pytest.raises(fp8rt.Error, match="needs attn_mask"):
        module(query, key, value, is_causal=True)
