"""The layer's three products against the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layer_oracle import (
    DENSE_RECIPES,
    assert_all_close,
    assert_close,
    assert_same,
    expected,
    passes,
)

import fp8rt.jax
from fp8rt.jax import Scaler, Scalers, linear
from oracle import sample


@pytest.mark.parametrize("recipe", DENSE_RECIPES)
def test_ragged_layer_with_a_bias(device, recipe):
    x, w, bias, grad_y = sample(4, 37, 150), sample(150, 131), sample(131), sample(4, 37, 131)
    layer = functools.partial(linear, recipe=recipe)
    *found, grad_bias = jax.jit(passes(layer))(grad_y, x, w, bias)
    assert found[0].devices() == {device}
    assert_all_close(found, expected(x, w, grad_y, recipe, bias))
    assert_close(grad_bias, grad_y.astype(np.float64).sum((0, 1)))


def test_each_gradient_has_its_operands_dtype(device):
    x, w = sample(32, dtype=jnp.bfloat16), sample(32, 16)
    grad_y = sample(16, dtype=np.float16)
    found = passes(functools.partial(linear, out_dtype="float16"))(grad_y, x, w)
    assert [each.dtype for each in found] == [np.float16, jnp.bfloat16, np.float32]
    assert_all_close(found, expected(x, w, grad_y, "row"))
    assert linear(x, w).dtype == jnp.bfloat16


@pytest.mark.parametrize("recipe", ["tensor", "row"])
def test_tiny_gradients_survive(device, recipe):
    x, w, grad_y = sample(16, 32), sample(32, 16), sample(16, 16) * np.float32(1e-8)
    layer = functools.partial(linear, recipe=recipe)
    assert_all_close(passes(layer)(grad_y, x, w), expected(x, w, grad_y, recipe))


@pytest.mark.parametrize("wanted", range(3), ids=["x", "w", "bias"])
def test_one_gradient_alone(device, wanted):
    inputs, grad_y = (sample(16, 32), sample(32, 16), sample(16)), sample(16, 16)
    found = jax.jit(jax.grad(lambda *inputs: jnp.sum(linear(*inputs) * grad_y), wanted))(*inputs)
    assert_close(found, [*expected(*inputs[:2], grad_y, "row")[1:], grad_y.sum(0)][wanted])


@pytest.mark.parametrize(("m", "n", "k"), [(0, 16, 32), (16, 0, 32), (16, 16, 0)])
def test_empty_sums_are_zero(device, m, n, k):
    x, w, bias, grad_y = sample(m, k), sample(k, n), sample(n), np.ones((m, n), np.float32)
    found = jax.jit(passes(linear))(grad_y, x, w, bias)
    assert_same(found, (x @ w + bias, grad_y @ w.T, x.T @ grad_y, grad_y.sum(0)))


def test_one_scaler_chooses_the_family_of_formats(device):
    x, w, grad_y = sample(16, 32), sample(32, 16), sample(16, 16)
    layer = functools.partial(linear, scalers=Scalers(weight=Scaler.dynamic("e4m3fnuz")))
    exact = expected(x, w, grad_y, "row", formats=("e4m3fnuz", "e5m2fnuz"))
    assert_all_close(jax.jit(passes(layer))(grad_y, x, w), exact)


def test_by_default_no_token_moves_another_tokens_bits(device):
    x, w = sample(16, 32), sample(32, 16)
    changed = np.concatenate([x[:8], 37 * x[8:]])
    assert_same(linear(changed, w)[:8], linear(x, w)[:8])
    assert_same(linear(x, w, scalers=Scalers()), linear(x, w, recipe="row"))


def test_a_symbolic_zero_gradient_is_zero(device):
    x, w = sample(16, 32), sample(32, 16)
    grad_w = jax.grad(lambda w: jnp.sign(linear(x, w)).sum())(w)
    assert_same(grad_w, np.zeros_like(w))


def test_an_array_of_another_library_is_taken():
    x, w = sample(16, 32), sample(32, 16)

    class Foreign:
        __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    assert_same(linear(Foreign(), w), linear(x, w))


def test_a_nan_spoils_only_its_row(device):
    x, w = sample(16, 32), sample(32, 16)
    padded = x.copy()
    padded[3], x[3] = np.nan, 0
    y = np.asarray(linear(padded, w))
    assert np.isnan(y[3]).all()
    assert_same(np.delete(y, 3, 0), np.delete(linear(x, w), 3, 0))


def test_steps_replayed_from_a_command_buffer(device, tmp_path):
    """The operands are large enough for cooperative launches, and change at every step."""

    def network(x, w, scalers):
        return linear(linear(x, w, scalers=scalers), w, recipe="tensor")

    def step(scalers, grad_y, x, w):
        *results, seen = passes(network)(grad_y, x, w, scalers)
        return fp8rt.jax.update(scalers, seen), results

    options = {"xla_gpu_graph_min_graph_size": 1, "xla_dump_to": str(tmp_path)}
    replayed = jax.jit(step, compiler_options=options)
    launched = jax.jit(step, compiler_options={"xla_gpu_graph_min_graph_size": 10**6})
    states = [Scalers.delayed(2)] * 2
    for seed in range(6):
        inputs = [sample(512, 512, dtype=jnp.bfloat16, seed=3 * seed + i) for i in range(3)]
        both = replayed(states[0], *inputs), launched(states[1], *inputs)
        assert_same(*both)
        states = [each[0] for each in both]
    assert all(np.asarray(each.history).all() for each in states[0])
    if device.platform != "cpu":
        dumps = {each.name: each.read_bytes()[:9999] for each in tmp_path.glob("*thunk*")}
        uses_one = any(b"CommandBuffer" in dump for dump in dumps.values())
        assert uses_one, f"{sorted(each.name for each in tmp_path.iterdir())}\n{dumps}"
