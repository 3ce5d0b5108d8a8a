"""quantize and matmul against the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layer_oracle import assert_close, assert_same

import fp8rt.jax
import oracle
from oracle import sample


def codes_and_scales(q):
    return np.asarray(q.codes).view(np.uint8), np.asarray(q.scales).astype(np.float32)


def exact(q):
    return oracle.decode(*codes_and_scales(q), q.codes.dtype.name.removeprefix("float8_"), q.block)


@pytest.mark.parametrize(
    ("block", "format"),
    list(zip([*oracle.BLOCKS, (1, 32), (32, 1)], oracle.FORMATS * 2, strict=True)),
    ids=str,
)
def test_quantize_gives_the_oracles_bytes(device, block, format):
    x = sample(2, 67, 141, dtype=jnp.bfloat16)

    @jax.jit
    def there_and_back(x):
        q = fp8rt.jax.quantize(x, format, block)
        return q, q.dequantize()

    q, values = there_and_back(x)
    assert (q.codes.dtype, q.block) == (oracle.fp8_dtype(format), block)
    assert q.codes.devices() == {device}
    assert_same(codes_and_scales(q), oracle.quantize(x, format, block))
    assert_same(values, exact(q).astype(np.float32))


def test_options_and_bad_values_outside_jit(device):
    x = sample(5, 40)
    x[1, 2], x[3] = np.inf, np.nan
    q = fp8rt.jax.quantize(x, "e4m3fn", "row", margin=2, power_of_two=True)
    assert_same(codes_and_scales(q), oracle.quantize(x, "e4m3fn", "row", 2, True))


def test_xlas_threads_do_not_flush_subnormals(device):
    x = np.float32([[1e-39, -7e-39, 3e-41, 0]])
    q = fp8rt.jax.quantize(x, "e4m3fn")
    assert_same(codes_and_scales(q), oracle.quantize(x))
    assert codes_and_scales(q)[0][0, 0] != 0


@pytest.mark.parametrize(
    ("a_block", "b_block"),
    [("tensor", "tensor"), ("row", "column"), ((1, 128), (128, 128)), ((1, 32), (32, 1))],
    ids=str,
)
def test_matmul_of_ragged_operands(device, a_block, b_block):
    @jax.jit
    def product(x, w, bias):
        a, b = fp8rt.jax.quantize(x, block=a_block), fp8rt.jax.quantize(w, block=b_block)
        return a, b, fp8rt.jax.matmul(a, b, bias)

    a, b, y = product(sample(3, 13, 150), sample(150, 131), bias := sample(131))
    assert y.dtype == np.float32
    assert_close(y, exact(a) @ exact(b) + bias)


def test_a_checkpoints_weight_is_used_as_it_is(device):
    codes, scales = oracle.quantize(sample(48, 32), block="row")
    w = fp8rt.jax.Quantized(codes.view(jnp.float8_e4m3fn), scales, "row")
    a = fp8rt.jax.quantize(sample(32), "e4m3fn")
    y = fp8rt.jax.matmul(a, w.T, out_dtype=jnp.bfloat16, fast_accum=True)
    assert y.dtype == jnp.bfloat16
    assert_close(y, exact(a) @ exact(w).T)


def test_mxfp8s_scales_are_bytes_of_any_value(device):
    codes = np.full((3, 32), 4, jnp.float8_e4m3fn)
    for dtype in (np.uint8, jnp.float8_e8m0fnu):
        w = fp8rt.jax.Quantized(codes, np.uint8([[0], [128], [255]]).view(dtype), (1, 32))
        values = jax.jit(lambda w: w.T.dequantize())(w)
        assert_same(values[0], np.float32([2.0**-125, 8, np.nan]))
        y = fp8rt.jax.linear(np.full((1, 32), 2.0**20, np.float32), w.T)
        assert_same(y[0], np.float32([2.0**-100, 2.0**28, np.nan]))
    with pytest.raises(fp8rt.Error, match=r"need float8_e8m0fnu\[3, 1\]"):
        fp8rt.jax.Quantized(codes, np.ones((3, 1), np.float32), (1, 32)).dequantize()
    with pytest.raises(fp8rt.Error, match="MXFP8"):
        fp8rt.jax.linear(sample(1, 32), w.T, recipe="row")
    with pytest.raises(fp8rt.Error, match="no grouped product takes MXFP8"):
        fp8rt.jax.ragged_dot(sample(4, 32), sample(1, 32, 8), np.int32([4]), recipe="mx")


def test_16_bit_activations_are_not_quantized(device):
    x, w = jnp.asarray(sample(2, 3, 32), jnp.bfloat16), fp8rt.jax.quantize(sample(32, 16))
    assert_close(jax.jit(fp8rt.jax.matmul)(x, w), np.asarray(x, np.float64) @ exact(w))


def test_vmap_scales_each_member_alone(device):
    x, w = sample(8, 3, 32) * np.float32([[1], [100], [1e-3]]), fp8rt.jax.quantize(sample(32, 16))

    def product(x):
        return fp8rt.jax.matmul(fp8rt.jax.quantize(x), w)

    loop = np.stack([product(x[:, i]) for i in range(3)])
    assert_same(jax.jit(jax.vmap(product, in_axes=1))(x), loop)
