import ml_dtypes
import numpy as np
import pytest

import fp8rt
import oracle
from frameworks import MUTABLE, only
from oracle import assert_holds, exact, relative_error, sample


def operands(kind, lead=(37,), n=50, k=100, blocks=("tensor", "tensor")):
    a = fp8rt.quantize(kind.put(sample(*lead, k)), "e4m3fn", blocks[0])
    w = fp8rt.quantize(kind.put(sample(n, k, seed=1)), "e4m3fn", blocks[1])
    return a, w.T


@pytest.mark.parametrize(
    "blocks", [("tensor", "tensor"), ("row", "row"), ((1, 128), (128, 128))], ids=str
)
def test_each_recipe_with_a_bias(kind, blocks):
    a, b = operands(kind, (37,), 131, 300, blocks)
    bias = sample(131) * 50
    y = kind.get(fp8rt.matmul(a, b, kind.put(bias)))
    assert y.dtype == np.float32
    assert relative_error(y, exact(a) @ exact(b) + bias) < kind.limit


@pytest.mark.parametrize("block", ["tensor", "row", (1, 128), (128, 128)], ids=str)
def test_16_bit_activations_need_no_quantizing(kind, block):
    x = sample(2, 3, 300).astype(np.float16)
    b = fp8rt.quantize(kind.put(sample(131, 300, seed=1)), "e4m3fn", block).T
    y = kind.get(fp8rt.matmul(kind.put(x), b, out_dtype="float32"))
    assert relative_error(y, x.astype(np.float64) @ exact(b)) < 1e-5
    assert np.array_equal(kind.get(fp8rt.matmul(kind.put(x), b)), y.astype(np.float16))


def test_16_bit_activations_in_groups(kind):
    x = sample(9, 40).astype(np.float16)
    w = fp8rt.quantize(kind.put(sample(2, 24, 40, seed=1)), "e4m3fn", "row", stack=True)
    y = kind.get(fp8rt.grouped_matmul(kind.put(x), w, [4, 9]))
    assert y.dtype == np.float16
    values = kind.get(w.dequantize()).astype(np.float64)
    expected = np.concatenate([x[:4] @ values[0].T, x[4:] @ values[1].T])
    assert relative_error(y, expected) < 1e-3


@pytest.mark.parametrize("lead", [(), (1,), (2, 3), (2, 1, 3)])
def test_leading_dimensions_come_back(kind, lead):
    a, b = operands(kind, lead, blocks=("row", "row"))
    assert relative_error(kind.get(fp8rt.matmul(a, b)), exact(a) @ exact(b)) < kind.limit


@pytest.mark.parametrize("lead", [(), (5,), (2, 3)])
def test_a_vector_as_b(kind, lead):
    a, v = (fp8rt.quantize(kind.put(np.abs(sample(*shape, 8)))) for shape in (lead, ()))
    expected = np.asarray(exact(a) @ exact(v))
    assert relative_error(kind.get(fp8rt.matmul(a, v)), expected) < kind.limit


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_results(kind, dtype):
    a, b = operands(kind)
    bias = kind.put(sample(50, dtype=dtype))
    expected = exact(a) @ exact(b) + kind.get(bias).astype(np.float64)
    for spelling in (dtype.__name__, bias.dtype):
        y = kind.get(fp8rt.matmul(a, b, bias, out_dtype=spelling))
        assert y.dtype == dtype
        assert relative_error(y, expected) < float(ml_dtypes.finfo(dtype).eps) / 2 + kind.limit


def test_empty_products(kind):
    assert kind.get(fp8rt.matmul(*operands(kind, (0,)))).shape == (0, 50)
    y = fp8rt.matmul(*operands(kind, (2,), 3, 0), bias=[1, 2, 3])
    np.testing.assert_array_equal(kind.get(y), [[1, 2, 3]] * 2)


@only(*MUTABLE)
@pytest.mark.parametrize("vector", [False, True])
def test_out_and_accumulate(kind, vector):
    a, b = operands(kind, (2, 3))
    if vector:
        b = fp8rt.quantize(kind.put(sample(100)))
    product = exact(a) @ exact(b)
    out = kind.put(np.full(product.shape, np.nan, np.float32))
    assert fp8rt.matmul(a, b, out=out) is out
    fp8rt.matmul(a, b, out=out, accumulate=True, fast_accum=True)
    assert relative_error(kind.get(out), 2 * product) < kind.limit


@only("torch", "torch-gpu")
def test_autograd_notices_that_out_overwrote_what_it_saved(kind):
    a, b = operands(kind)
    out = kind.put(sample(37, 50))
    loss = (kind.put(sample(37, 50)).requires_grad_() * out).sum()
    fp8rt.matmul(a, b, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    with kind.torch.inference_mode():
        untracked = fp8rt.matmul(a, b, out=kind.torch.empty_like(out))
    np.testing.assert_array_equal(kind.get(untracked), kind.get(out))


def test_fp8_results(kind):
    a, b = operands(kind, (2, 3), 200)
    y = kind.get(fp8rt.matmul(a, b))
    q = fp8rt.matmul(a, b, out_dtype="e5m2", out_block=(1, 128))
    assert_holds(q, oracle.quantize(y, "e5m2", (1, 128)))
    again = fp8rt.quantize(kind.put(np.zeros_like(y)), "e5m2", "row")
    assert fp8rt.matmul(a, b, out=again) is again
    assert_holds(again, oracle.quantize(y, "e5m2", "row"))
    for scale in (1.0, 0.5):
        q = fp8rt.matmul(a, b, out_scaler=fp8rt.Scaler.static("e4m3fn", scale))
        scales = np.full((1, 1), scale, np.float32)
        assert_holds(q, (oracle.encode(y, 1 / scales, "e4m3fn"), scales))


def test_each_out_scaler_records_its_own_result(kind):
    a, b = operands(kind)
    scalers = [fp8rt.Scaler.delayed(), fp8rt.Scaler.delayed()]
    for scaler, bias in zip(scalers, (1e6, 1e7), strict=True):
        fp8rt.matmul(a, b, [bias] * 50, out_scaler=scaler)
    assert [scaler.pending for scaler in scalers] == pytest.approx([1e6, 1e7], rel=0.01)


def test_repeated_calls_follow_their_arrays(kind):
    cases = []
    for seed in range(4):
        a, w = (fp8rt.quantize(kind.put(sample(rows, 64, seed=seed))) for rows in (8, 16))
        bias = sample(16, seed=seed)
        cases.append((fp8rt.matmul(a, w.T, kind.put(bias)), exact(a) @ exact(w).T + bias))
    for y, expected in cases:
        assert relative_error(kind.get(y), expected) < kind.limit


def test_the_result_follows_a_when_frameworks_mix(kind):
    a = fp8rt.quantize(kind.put(sample(8, 64)))
    w = fp8rt.quantize(sample(16, 64)).to(kind.device)
    assert relative_error(kind.get(fp8rt.matmul(a, w.T)), exact(a) @ exact(w).T) < kind.limit
    flipped = np.asarray(fp8rt.matmul(w, a.T))
    assert relative_error(flipped, exact(w) @ exact(a).T) < kind.limit
