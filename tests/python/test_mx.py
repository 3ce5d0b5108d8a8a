"""MXFP8 through the Python API. tests/torch/test_torch_torchao.py compares it with torchao."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import fp8rt

MX = (1, 32)


def normal(*shape, seed=0):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return values * np.exp2(np.arange(shape[-1], dtype=np.float32) % 7)


def on_device(values):
    return fp8rt.Array.from_numpy(values)


def real(q):
    return np.asarray(q.dequantize(), np.float64)


def error(got, exact):
    return np.linalg.norm(np.asarray(got, np.float64) - exact) / np.linalg.norm(exact)


def test_scales_are_powers_of_two_given_as_float32():
    x = np.zeros((3, 40), np.float32)
    x[:, 0] = 448, 449, 2.0**-130
    q = fp8rt.quantize(on_device(x), block=MX)
    assert (q.block, q.T.block, q.scales().dtype) == (MX, (32, 1), np.float32)
    np.testing.assert_array_equal(np.log2(q.scales()), [[0, -127], [1, -127], [-127, -127]])
    scales = np.asarray(q.arrays()[1])
    assert scales.dtype == ml_dtypes.float8_e8m0fnu
    assert scales.view(np.uint8)[:, 0].tolist() == [127, 128, 0]


def test_views_copies_and_pickles_keep_the_values():
    q = fp8rt.quantize(on_device(normal(70, 100)), block="1x32")
    for same in (q.packed("column_major"), q.as_fnuz(), q.T.T, pickle.loads(pickle.dumps(q))):
        np.testing.assert_array_equal(real(same), real(q))
    np.testing.assert_array_equal(real(q[5:9]), real(q)[5:9])
    np.testing.assert_array_equal(real(q.T[32:]), real(q).T[32:])


@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.float8_e8m0fnu, np.float32])
@pytest.mark.parametrize("shape", [(48, 96), (3, 16, 96), (48, 32)])
def test_from_codes_takes_a_checkpoints_scales(dtype, shape):
    q = fp8rt.quantize(normal(*shape), block=MX)
    scales = q.scales().reshape(*shape[:-1], -1).astype(ml_dtypes.float8_e8m0fnu)
    scales = scales.view(dtype) if dtype is np.uint8 else scales.astype(dtype)
    block = MX if dtype is np.float32 else None
    loaded = fp8rt.from_codes(on_device(q.codes()), scales, "e4m3fn", block)
    assert loaded.block == MX
    np.testing.assert_array_equal(real(loaded), real(q))


def test_from_codes_borrows_padded_scales():
    x, w = (fp8rt.quantize(normal(rows, 2880, seed=rows), block=MX) for rows in (5, 24))
    padded = np.full((24, 96), 0xFF, np.uint8)
    padded[:, :90] = w.arrays()[1].view(np.uint8)
    loaded = fp8rt.from_codes(w.codes(), padded[:, :90], "e4m3fn")
    np.testing.assert_array_equal(fp8rt.matmul(x, loaded.T), fp8rt.matmul(x, w.T))
    padded[:, :90] += 1
    np.testing.assert_array_equal(real(loaded), 2 * real(w))


@pytest.mark.parametrize(
    ("scales", "block", "words"),
    [
        (np.full((8, 2), 3, np.float32), MX, "no power of two"),
        (np.zeros((8, 2), np.float32), MX, "no power of two"),
        (np.zeros((8, 1), np.uint8), "row", "only MXFP8"),
        (np.zeros((32, 16), np.uint8), None, "neither swizzled nor padded"),
    ],
)
def test_from_codes_refuses_other_scales(scales, block, words):
    with pytest.raises(fp8rt.Error, match=words):
        fp8rt.from_codes(np.zeros((8, 64), np.uint8), scales, "e4m3fn", block)


def test_a_weight_only_matmul():
    x = normal(9, 200).astype(ml_dtypes.bfloat16)
    w = fp8rt.quantize(on_device(normal(40, 200, seed=1)), block=MX)
    y = fp8rt.matmul(on_device(x), w.T, out_dtype="float32")
    assert error(y, x.astype(np.float64) @ real(w).T) < 1e-3


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_mx_recipe(is_frozen):
    x, w, g = normal(70, 100), normal(40, 100, seed=1), normal(70, 40, seed=2)

    def mx(values):
        return fp8rt.quantize(on_device(values), block=MX)

    layer = fp8rt.Linear("mx")
    y, saved = layer.forward(on_device(x), mx(w) if is_frozen else on_device(w))
    gradients = layer.backward(on_device(g), saved)
    assert error(y, real(mx(x)) @ real(mx(w)).T) < 1e-3
    turned = real(mx(w)).T if is_frozen else real(mx(w.T))
    assert error(gradients.x, real(mx(g)) @ turned.T) < 1e-3
    if not is_frozen:
        assert error(gradients.weight, real(mx(g.T)) @ real(mx(x.T)).T) < 1e-3
