"""What reaches XLA, and what a GPU would launch for it."""

import functools
import re

import jax
import jax.extend
import jax.numpy as jnp
import pytest
from layer_oracle import DENSE_RECIPES, RECIPES, assert_all_close, expected, passes, tensor_linear

import fp8rt
import fp8rt.jax
from fp8rt.jax import Scalers, linear, mlp, ragged_dot
from fp8rt.jax._custom_call import workspace_for
from fp8rt.jax._handlers import TARGETS
from oracle import sample

ALLOWED = [jax.export.DisabledSafetyCheck.custom_call(target) for target in TARGETS]


def bf16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def calls_in(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "fp8rt_call":
            yield equation.params["call"]
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from calls_in(inner)


def optimized(function, *arguments):
    """The result types of each of the compiled program's custom calls, by target; and its text."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    calls = re.findall(r'= \((.*?)\) custom-call\(.*?custom_call_target="(\w+)"', text)
    return {name: [types for types, target in calls if target == name] for name in TARGETS}, text


def delayed_step(scalers, grad_y, x, w, bias):
    def layer(scalers, *inputs):
        return linear(*inputs, scalers=scalers)

    y, seen, *gradients = passes(layer)(grad_y, scalers, x, w, bias)
    return y, gradients, fp8rt.jax.update(scalers, seen)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "rocm"])
def test_every_platform_gets_custom_calls_and_no_callback(platform):
    export = jax.export.export(jax.jit(delayed_step), platforms=[platform], disabled_checks=ALLOWED)
    arguments = Scalers.delayed(), bf16(300, 50), bf16(300, 100), bf16(100, 50), bf16(50)
    assert set(re.findall(r"custom_call @(\w+)", export(*arguments).mlir_module())) == set(
        TARGETS[:4]
    )


def test_an_option_at_its_default_is_left_out():
    def descriptions(**options):
        layer = passes(functools.partial(linear, **options))
        jaxpr = jax.make_jaxpr(layer)(bf16(8, 16), bf16(8, 32), bf16(32, 16)).jaxpr
        return [call.describe().partition(";")[0] for call in calls_in(jaxpr)][-2:]

    assert descriptions(recipe="tensor") == [
        "fp8rt_matmul version=2",
        "fp8rt_linear_backward version=2",
    ]
    assert descriptions(fast_accum=True) == [
        "fp8rt_matmul version=2 fast_accum=1",
        "fp8rt_linear_backward version=2 recipe=1",
    ]


def test_one_export_serves_several_platforms():
    inputs = sample(16, 16), sample(16, 32), sample(32, 16)
    export = jax.export.export(
        jax.jit(passes(linear)), platforms=["cuda", "cpu", "rocm"], disabled_checks=ALLOWED
    )
    assert_all_close(export(*inputs).call(*inputs), expected(*inputs[1:], inputs[0], "row"))


@pytest.mark.parametrize("recipe", DENSE_RECIPES)
@pytest.mark.parametrize(("m", "n", "k"), [(4096,) * 3, (8192, 14336, 4096), (37, 50257, 1368)])
def test_a_gpu_takes_its_fast_paths_in_the_workspace_that_was_lowered(recipe, m, n, k):
    layer = passes(functools.partial(linear, recipe=recipe))
    calls = list(calls_in(jax.make_jaxpr(layer)(bf16(m, n), bf16(m, k), bf16(k, n), bf16(n)).jaxpr))
    hopper = fp8rt.Context(offline="sm_90")
    explained = "".join(call.plan(hopper).explain() for call in calls)
    # wgmma cannot scale every 32 elements.
    assert explained.count("sums=mx" if recipe == "mx" else "matmul_sm90") == 3, explained
    assert not re.search("repacks|a byte at a time|element by element", explained), explained
    # The initialize stage compiles these lines.
    kernels = set(re.findall(r"^ +(.*?) \| grid ", explained, re.MULTILINE))
    assert len(kernels) > 2
    assert kernels <= set(hopper.kernels("exhaustive"))
    assert_every_gpu_gets_its_workspace(calls)


def assert_every_gpu_gets_its_workspace(calls):
    for architecture in ("sm_80", "sm_90", "sm_120", "gfx950", "gfx1201"):
        platform = "cuda" if architecture.startswith("sm") else "rocm"
        gpu = fp8rt.Context(offline=architecture)
        assert all(workspace_for(platform, it) >= it.plan(gpu).workspace_bytes for it in calls)


@pytest.mark.parametrize("recipe", RECIPES)
def test_so_do_grouped_matmuls_and_mlps(recipe):
    def model(x, stack, gate):
        y = ragged_dot(x, stack, jnp.full(32, 100), recipe=recipe)
        return mlp(y, (gate, gate, gate.T), recipe=recipe)

    arguments = bf16(4099, 768), bf16(4099, 2048), bf16(32, 2048, 768), bf16(768, 2048)
    calls = list(calls_in(jax.make_jaxpr(passes(model))(*arguments).jaxpr))
    explained = "".join(call.plan(fp8rt.Context(offline="sm_90")).explain() for call in calls)
    assert explained.count("matmul_sm90_grouped") == 3, explained
    assert not re.search("repacks|through scratch|element by element", explained), explained
    assert_every_gpu_gets_its_workspace(calls)
    export = jax.export.export(jax.jit(passes(model)), platforms=["cuda"], disabled_checks=ALLOWED)
    assert set(re.findall(r"custom_call @(\w+)", export(*arguments).mlir_module())) <= set(TARGETS)


def test_xla_adds_no_work_to_a_layer():
    calls, text = optimized(passes(linear), bf16(2, 37, 50), bf16(2, 37, 100), bf16(100, 50))
    assert [len(calls[name]) for name in TARGETS] == [2, 1, 1, 0, 0, 0, 0, 0]
    assert not re.search(r" (transpose|copy|fusion|convert)\(", text), text


def test_a_transposed_weight_is_read_in_place():
    w = fp8rt.jax.Quantized(jnp.zeros((48, 32), jnp.float8_e4m3fn), jnp.ones((48, 1)), "row")
    _, text = optimized(lambda x, w: fp8rt.jax.matmul(fp8rt.jax.quantize(x), w.T), bf16(8, 32), w)
    assert not re.search(r" (transpose|copy|fusion)\(", text), text


def test_layers_that_share_an_input_quantize_it_once():
    def gated(x, gate, up):
        return linear(x, gate) * linear(x, up)

    calls, _ = optimized(passes(gated), bf16(8, 16), bf16(8, 32), bf16(32, 16), bf16(32, 16))
    assert len(calls["fp8rt_quantize"]) == 3


def test_remat_computes_nothing_that_goes_unread():
    calls, _ = optimized(
        passes(jax.checkpoint(tensor_linear)), bf16(8, 16), bf16(8, 32), bf16(32, 16)
    )
    assert len(calls["fp8rt_matmul"]) == 1
    assert [types.count("f32[") for types in calls["fp8rt_quantize"]] == [1] * 4


def test_an_unread_gradient_is_not_computed():
    calls, _ = optimized(lambda *a: passes(linear)(*a)[2], bf16(8, 16), bf16(8, 32), bf16(32, 16))
    (types,) = calls["fp8rt_linear_backward"]
    assert re.findall(r"bf16\[.*?\]", types) == ["bf16[32,16]"]


def test_only_fp8_is_saved_for_the_backward_pass():
    _, pull_back = jax.vjp(tensor_linear, sample(64, 32), sample(32, 16))
    saved = sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(pull_back))
    assert saved == 64 * 32 + 32 * 16 + 2 * 4
