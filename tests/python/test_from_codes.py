import ml_dtypes
import numpy as np
import pytest

import fp8rt
import oracle
from frameworks import STRIDED, only
from oracle import assert_holds, sample


@pytest.mark.parametrize("block", oracle.BLOCKS, ids=str)
def test_the_scales_shape_gives_the_block(kind, block):
    codes, scales = oracle.quantize(sample(130, 259), "e5m2", block)
    for named in (block, None):
        w = fp8rt.from_codes(kind.put(codes), kind.put(scales), "e5m2", named)
        assert w.block == block
        assert_holds(w, (codes, scales))


@pytest.mark.parametrize("shape", [(0, 0), (5, 0), (5, 1), (1, 200), (200, 0), (200, 1)], ids=str)
def test_a_thin_weight_in_square_blocks_can_be_multiplied_either_way(shape):
    codes, scales = oracle.quantize(sample(*shape), block=(128, 128))
    w = fp8rt.from_codes(codes, scales, "e4m3fn")
    for a, b in ((w, w.T), (w.T, w)):
        np.testing.assert_allclose(fp8rt.matmul(a, b), oracle.exact(a) @ oracle.exact(b), rtol=1e-5)


@pytest.mark.parametrize("shape", [(), (1,), (5,), (5, 1)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_scales_as_checkpoints_store_them(kind, shape, dtype):
    codes = oracle.quantize(sample(5, 48))[0]
    scales = np.asarray(np.abs(sample(*shape, dtype=dtype)))
    w = fp8rt.from_codes(kind.put(codes), kind.put(scales), "e4m3fn")
    assert_holds(w, (codes, scales.astype(np.float32).reshape(-1, 1)))


@pytest.mark.parametrize("scale", [0.25, [0.25], np.float32(0.25), np.array([[0.25]])], ids=repr)
def test_scales_from_the_host(kind, scale):
    codes = oracle.quantize(sample(5, 48))[0]
    w = fp8rt.from_codes(kind.put(codes), scale, "e4m3fn")
    assert_holds(w, (codes, np.full((1, 1), 0.25, np.float32)))


@only("numpy", "torch", "jax", "torch-gpu", "jax-gpu")
@pytest.mark.parametrize("format", oracle.FORMATS)
def test_an_fp8_array_gives_the_format(kind, format):
    codes, scales = oracle.quantize(sample(5, 48), format)
    array = kind.put(codes.view(oracle.fp8_dtype(format)))
    for named in (None, format, array.dtype):
        w = fp8rt.from_codes(array, kind.put(scales), named)
        assert w.format == format
        assert_holds(w, (codes, scales))


@only(*STRIDED, "jax", "jax-gpu")
@pytest.mark.parametrize("width", [1376, 1368])
def test_a_weight_is_borrowed_unless_a_gpu_would_repack_it(kind, width):
    codes, scales = oracle.quantize(sample(24, width), block="row")
    array, scale_array = kind.put(codes), kind.put(scales)
    w = fp8rt.from_codes(array, scale_array, "e4m3fn")
    assert_holds(w, (codes, scales))
    borrowed = w._matrix.address == kind.address(array)
    assert borrowed == (kind.device == "cpu" or width % 16 == 0)
    for copy in (False, True):
        forced = fp8rt.from_codes(array, scale_array, "e4m3fn", copy=copy)
        assert (forced._matrix.address != kind.address(array)) == copy
        assert (forced._matrix.scales != kind.address(scale_array)) == copy


@pytest.mark.parametrize(
    ("view", "aligned"),
    [
        (lambda codes: codes, True),
        (lambda codes: codes.T, True),
        (lambda codes: codes[:, :41], True),
        (lambda codes: codes[:, 1:], False),
        (lambda codes: codes[:, ::2], False),
        (lambda codes: codes[::-1], False),
        (lambda codes: codes.reshape(-1, 24), False),
    ],
)
def test_which_layouts_gpus_read_in_place(view, aligned):
    w = fp8rt.from_codes(view(np.zeros((32, 48), np.uint8)), 1.0, "e4m3fn")
    assert fp8rt._quantized.is_aligned(w._matrix) == aligned
    assert fp8rt._quantized.is_aligned(w.packed()._matrix)


def test_a_weight_outlives_the_arrays_that_it_borrows(kind):
    codes, scales = oracle.quantize(sample(64, 256), block="row")
    w = fp8rt.from_codes(kind.put(codes), kind.put(scales), "e4m3fn").T
    litter = [kind.put(np.zeros_like(part)) for part in (codes, scales) * 4]
    assert_holds(w, (codes.T, scales.T))
    del litter


def test_a_stacked_matrix_never_gets_its_neighbours_scales():
    codes, scales = np.zeros((2, 100, 128), np.uint8), np.ones(2, np.float32)
    with pytest.raises(fp8rt.Error, match="would span two of the stacked matrices"):
        fp8rt.from_codes(codes, scales, "e4m3fn", (128, 128))


def test_a_stack_of_whole_blocks_keeps_each_matrixs_scales():
    codes = np.ones((2, 128, 200), ml_dtypes.float8_e4m3fn)
    stack = fp8rt.from_codes(codes, np.array([[[1, 2]], [[3, 4]]], np.float32))
    assert stack.dequantize()[:, -1, 127:129].tolist() == [[1, 2], [3, 4]]
