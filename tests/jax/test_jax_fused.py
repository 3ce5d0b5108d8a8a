"""The fused norm and MLP, against JAX's own norms and activations around `linear`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from layer_oracle import DENSE_RECIPES, amaxes_of, assert_same, passes, pending_of

import fp8rt
import fp8rt.jax
from fp8rt.jax import Norm, Scaler, Scalers, linear, mlp
from fp8rt.jax._handlers import TARGETS
from oracle import relative_error, sample

K, H, N = 136, 130, 24
X, GRAD_Y = sample(2, 70, K), sample(2, 70, N)
GATE, UP = (sample(K, H, seed=seed) / 30 for seed in range(2))
DOWN = sample(H, N)
BIASES = sample(H), sample(H, seed=1), sample(N)
RMS = Norm(sample(K), epsilon=0.5)
LAYER = Norm(sample(K), sample(K, seed=1), "layer", zero_centered=True)
ACTIVATIONS = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
}


def normalized(x, norm):
    if norm is None:
        return x
    x = x - x.mean(-1, keepdims=True) if norm.kind == "layer" else x
    x *= jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + norm.epsilon)
    x *= 1 if norm.weight is None else norm.weight + norm.zero_centered
    return x if norm.bias is None else x + norm.bias


def unfused(x, weights, biases, norm, scalers=None, activation="silu", clamp=np.inf, **options):
    packed, x = options.pop("packed", False), normalized(x, norm)
    biases, (first, last) = biases or [None] * len(weights), scalers or (None, None)
    hidden = [
        linear(x, *it, scalers=first, **options) for it in zip(weights[:-1], biases, strict=False)
    ]
    gate, *up = jnp.split(hidden[0], 2, -1) if packed else hidden
    h = ACTIVATIONS[activation](jnp.minimum(gate, clamp))
    h = h * jnp.clip(up[0], -clamp, clamp) if up else h
    return linear(h, weights[-1], biases[-1], scalers=last, **options)


def fused(x, weights, biases, norm, scalers=None, **options):
    return mlp(x, weights, biases, norm=norm, scalers=scalers, **options)


def assert_alike(found, expected):
    """A last bit may tip a few codes, and on a GPU more. Another scale would tip all, for 4%."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for one, other in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        limit = 5e-3 if next(iter(one.devices())).platform == "cpu" else 2e-2
        assert one.dtype == other.dtype
        assert relative_error(np.asarray(one), np.asarray(other, np.float64)) < limit


def both(*inputs, **options):
    """y and every gradient, fused and unfused."""
    layers = (functools.partial(each, **options) for each in (fused, unfused))
    return [jax.jit(passes(layer))(GRAD_Y, *inputs) for layer in layers]


@pytest.mark.parametrize("recipe", DENSE_RECIPES)
def test_a_gated_mlp_under_each_recipe(device, recipe):
    assert_alike(*both(X, (GATE, UP, DOWN), None, RMS, recipe=recipe))


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        (((UP, DOWN), BIASES[1:], LAYER), {"activation": "gelu"}),
        (((GATE, UP, DOWN), BIASES, None), {"clamp": 1.5}),
        (((np.hstack([GATE, UP]), DOWN), None, Norm()), {"packed": True, "activation": "relu"}),
    ],
)
def test_other_mlps(device, inputs, options):
    assert_alike(*both(X, *inputs, **options))


@pytest.mark.parametrize(("recipe", "norm"), [("row", RMS), ("block", LAYER), ("tensor", RMS)])
def test_a_norm_before_a_layer(device, recipe, norm):
    layer, inputs = functools.partial(linear, recipe=recipe), (X, UP[:, :N], BIASES[2], norm)
    found = passes(lambda x, w, b, norm: layer(x, w, b, norm=norm))
    expected = passes(lambda x, w, b, norm: layer(normalized(x, norm), w, b))
    assert_alike(*(jax.jit(it)(GRAD_Y, *inputs) for it in (found, expected)))


def test_one_gradient_alone_is_the_same(device):
    leaves, tree = jax.tree.flatten((X, (GATE, UP, DOWN), BIASES, RMS))

    def loss(*leaves):
        return (fused(*tree.unflatten(leaves)) * GRAD_Y).sum()

    indices = range(len(leaves))
    alone = jax.jit(lambda *leaves: [jax.grad(loss, at)(*leaves) for at in indices])(*leaves)
    assert_same(tuple(alone), jax.jit(jax.grad(loss, tuple(indices)))(*leaves))


def test_delayed_and_static_scalers(device):
    # A static scaler comes after a delayed one in the activation's backward call.
    first = Scalers.delayed(2)
    scalers = first, first._replace(input=Scaler.static(None, 0.25))
    steps = [jax.jit(passes(layer)) for layer in (fused, unfused)]
    for factor in (1, 0.3):
        inputs = factor * GRAD_Y, X, (factor * GATE, UP, DOWN), None, RMS, scalers
        (*found, seen), (*expected, also_seen) = (step(*inputs) for step in steps)
        assert_alike(found, expected)
        for one, other in zip(seen, also_seen, strict=True):
            np.testing.assert_allclose(pending_of(one), pending_of(other), rtol=2e-2)
        scalers = fp8rt.jax.update(scalers, seen)
    assert pending_of(seen[0])[1] == max(amaxes_of(0.3 * GATE, UP))
    assert all(each.scale > 0 for pair in scalers for each in pair)


def test_a_static_gradient_scaler_shows_its_overflow(device):
    tight = Scalers(gradient=Scaler.static(None, 1e-6))
    for scalers in ((tight, None), (None, tight)):
        y, grad_x, *_ = passes(fused)(GRAD_Y, X, (GATE, UP, DOWN), None, RMS, scalers)
        assert np.isfinite(y).all()
        assert np.isnan(grad_x).any()


def test_under_vmap_and_shard_map():
    weights, scalers = (GATE, UP, DOWN), (Scalers.delayed(2), Scalers.delayed(2))
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",))
    rows, whole = PartitionSpec("data"), PartitionSpec()

    def looped(x, *rest):
        return jnp.stack([fused(each, *rest) for each in x])

    mapped = jax.vmap(fused, (0, None, None, None, None))
    sharded = jax.shard_map(fused, mesh=mesh, in_specs=(rows, *[whole] * 4), out_specs=rows)
    *found, expected = (
        jax.jit(passes(it))(GRAD_Y, X, weights, None, RMS, scalers)
        for it in (mapped, sharded, looped)
    )
    for each in found:
        assert_alike(each, expected)


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


BLOCK = bf16(128, 32), (bf16(32, 64), bf16(32, 64), bf16(64, 32)), None, Norm(bf16(32))


def launches(function, *arguments):
    text = jax.jit(function).lower(*arguments).compile().as_text()
    return re.findall(r'custom_call_target="fp8rt_(\w+)"', text)


def test_nothing_that_is_cheap_to_recompute_is_saved_or_quantized_apart(one_device):
    tensor = functools.partial(fused, recipe="tensor")
    pull_back = jax.eval_shape(lambda *inputs: jax.vjp(tensor, *inputs)[1], *BLOCK)
    saved = sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(pull_back))
    assert saved == 2 * (128 * 32 + 32 + 2 * 128 * 64) + 3 * (32 * 64 + 4)
    calls = launches(passes(fused), bf16(128, 32), *BLOCK)
    # The three weights, and grad_y.
    assert (calls.count("quantize"), calls.count("matmul"), len(calls)) == (4, 9, 18)


def test_frozen_layers_save_nothing(one_device):
    def saved(layer, trained):
        pull_back = jax.eval_shape(lambda it: jax.vjp(layer, it)[1], trained)
        return [each.shape for each in jax.tree.leaves(pull_back)]

    assert saved(lambda down: fused(X, (GATE, UP, down), None, RMS), DOWN) == [(140, H)] * 2
    assert saved(lambda bias: fused(X, (UP, DOWN), (None, bias), RMS), BIASES[2]) == []
    assert saved(lambda bias: linear(X, UP, bias, norm=RMS), BIASES[0]) == []


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_a_gpu_gets_custom_calls(platform):
    allowed = [jax.export.DisabledSafetyCheck.custom_call(target) for target in TARGETS]
    export = jax.export.export(
        jax.jit(passes(fused)), platforms=[platform], disabled_checks=allowed
    )
    text = export(bf16(128, 32), *BLOCK, (Scalers.delayed(),) * 2).mlir_module()
    assert set(re.findall(r"custom_call @(\w+)", text)) >= set(TARGETS[4:])


def two_layers(x, weights):
    return jnp.tanh(linear(jnp.tanh(linear(x, weights[0])), weights[1]))


def one_mlp(x, weights):
    return jnp.tanh(mlp(x, weights, norm=Norm()))


@pytest.mark.parametrize("model", [two_layers, one_mlp])
def test_the_policy_saves_the_products(device, model):
    inputs, counts = (GRAD_Y, X / 8, (UP, DOWN / 30)), []
    for policy in (
        jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
        fp8rt.jax.products_saveable,
    ):
        step = passes(jax.checkpoint(model, policy=policy))
        calls = launches(step, *inputs)
        counts.append(calls.count("matmul") + 2 * calls.count("linear_backward"))
    assert counts == [8, 6]
    assert_alike(jax.jit(step)(*inputs), jax.jit(passes(model))(*inputs))


def test_the_policy_saves_a_frozen_layers_product_and_jaxs_own():
    def model(scale, x, w):
        return jnp.sin(scale * linear(x, w)) + jnp.sin(scale * (x @ w))

    step = jax.checkpoint(model, policy=fp8rt.jax.products_saveable)
    pull_back = jax.eval_shape(lambda s: jax.vjp(lambda s: step(s, X, UP), s)[1], 1.0)
    assert [each.shape[-1:] for each in jax.tree.leaves(pull_back)].count((H,)) == 2


REFUSED = {
    "must be a tuple of 2 or 3": lambda: mlp(X, GATE),
    "any other [K, H]": lambda: mlp(X, (GATE, UP[:, 1:], DOWN)),
    "any other [K, 2H]": lambda: mlp(X, (GATE, DOWN), packed=True),
    "must be a tuple of 3": lambda: mlp(X, (GATE, UP, DOWN), BIASES[1:]),
    "biases[1] is [130], but must be [24]": lambda: mlp(X, (UP, DOWN), BIASES[:2]),
    "must be a tuple of 2": lambda: mlp(X, (UP, DOWN), scalers=Scalers.delayed()),
    "'tanh', but must be one of": lambda: mlp(X, (UP, DOWN), activation="tanh"),
    "must be an fp8rt.jax.Norm": lambda: linear(X, UP, norm="rms"),
    "norm.weight is [130], but must be [136]": lambda: linear(X, UP, norm=Norm(BIASES[0])),
    "epsilon is 0": lambda: linear(X, UP, norm=Norm(epsilon=0)),
    "reverse mode only": lambda: jax.jvp(lambda x: mlp(x, (UP, DOWN)), (X,), (X,)),
}


@pytest.mark.parametrize("words", REFUSED)
def test_bad_arguments_are_named(words):
    with pytest.raises(fp8rt.Error, match=re.escape(words)):
        REFUSED[words]()
