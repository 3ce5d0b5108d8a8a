"""No call changes a value outside its output, or leaves codes and scales out of step."""

import ml_dtypes
import numpy as np
import pytest

import fp8rt
import oracle
from frameworks import STRIDED, only
from oracle import assert_holds, exact, sample

X = sample(300, 300)
WRITERS = {
    "quantize": lambda x, out: fp8rt.quantize(x, out=out),
    "scaler": lambda x, out: fp8rt.Scaler.dynamic().quantize(x, out=out),
    "matmul": lambda x, out: fp8rt.matmul(
        fp8rt.quantize(x), fp8rt.quantize(np.eye(x.shape[1], dtype="f4")), out=out
    ),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize(
    ("block", "view"),
    [
        ("tensor", lambda it: it[4:]),
        ("column", lambda it: it[:4]),
        ("row", lambda it: it.T[:4]),
        ("tensor", lambda it: it[:4].T),
        ((128, 128), lambda it: it[128:200]),
        ((128, 1), lambda it: it[:200][128:]),
    ],
)
def test_a_view_that_shares_a_scale_is_no_output(block, view, write):
    q = fp8rt.quantize(X, block=block)
    with pytest.raises(fp8rt.Error, match="shares a scale with rows outside it"):
        write(50 * view(X), view(q))
    assert_holds(q, oracle.quantize(X, block=block))


@pytest.mark.parametrize(
    ("block", "rows"),
    [("row", slice(3, 9)), ((128, 1), slice(256, None)), ("tensor", slice(None))],
)
def test_whole_blocks_are_written_alone(kind, block, rows):
    q, expected = fp8rt.quantize(kind.put(X), block=block), X.copy()
    expected[rows] *= 50
    fp8rt.quantize(kind.put(expected[rows]), out=q[rows])
    assert_holds(q, oracle.quantize(expected, block=block))


@pytest.mark.parametrize("columns", [4, 5])
def test_a_vector_of_scales_is_by_row_whatever_the_shape(columns):
    codes, scales = np.ones((4, columns), ml_dtypes.float8_e4m3fn), np.float32([1, 2, 3, 4])
    assert exact(fp8rt.from_codes(codes, scales))[:, 0].tolist() == [1, 2, 3, 4]
    assert exact(fp8rt.from_codes(codes.T, scales, block="column"))[0].tolist() == [1, 2, 3, 4]
    with pytest.raises(fp8rt.Error, match="a vector has a scale for each row"):
        fp8rt.from_codes(codes[:3, :4], scales)


@only(*STRIDED)
@pytest.mark.parametrize("copied", ["bfloat16 scales", "a number", "unfoldable codes"])
def test_an_import_that_borrows_only_in_part_is_no_output(kind, copied):
    codes, scales = kind.put(np.zeros((3, 3, 16), np.uint8)), kind.put(np.ones(1, np.float32))
    if copied == "unfoldable codes":
        codes = codes.swapaxes(0, 1)
    else:
        scales = 1.0 if copied == "a number" else kind.put(np.ones(1, ml_dtypes.bfloat16))
    x = sample(3, 3, 16)
    with pytest.raises(fp8rt.Error, match="from_codes had to copy"):
        fp8rt.quantize(kind.put(x), out=fp8rt.from_codes(codes, scales, "e4m3fn", copy=False))
    assert not kind.get(codes).any()
    own = fp8rt.from_codes(codes, scales, "e4m3fn", copy=True)
    assert_holds(fp8rt.quantize(kind.put(x), out=own), oracle.quantize(x))


def test_a_weight_that_changes_before_backward_is_refused(kind):
    layer, x, weight = fp8rt.Linear(), kind.put(X[:8]), kind.put(X)
    pair = layer.quantize_weight(weight)
    y, saved = layer.forward(x, pair)
    layer.quantize_weight(kind.put(-X), out=pair)
    with pytest.raises(fp8rt.Error, match="weight has changed since forward"):
        layer.backward(y, saved)
    assert layer.backward(y, saved, wanted="weight").weight.shape == X.shape
    layer.forward(x, pair, reuse=saved)
    assert layer.backward(y, saved).x.shape == x.shape


@only("torch", "torch-gpu")
def test_changes_to_borrowed_tensors_are_seen_in_both_directions(kind):
    codes, scales = map(kind.put, oracle.quantize(X[:32, :32], block="row"))
    layer, w, x = fp8rt.Linear(), fp8rt.from_codes(codes, scales, "e4m3fn"), kind.put(X[:32, :32])
    y, saved = layer.forward(x, w)
    scales *= 2
    with pytest.raises(fp8rt.Error, match="weight has changed since forward"):
        layer.backward(y, saved)
    loss = (x.clone().requires_grad_() * scales).sum()
    fp8rt.quantize(x, out=w)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@only(*STRIDED)
def test_a_vector_product_fills_an_output_with_uneven_strides(kind):
    a, v = fp8rt.quantize(kind.put(sample(3, 4, 8))), fp8rt.quantize(kind.put(sample(8)))
    whole = kind.put(np.ones((3, 6), np.float32))
    fp8rt.matmul(a, v, out=whole[:, :4], accumulate=True)
    expected = np.pad(exact(a) @ exact(v), [(0, 0), (0, 2)]) + 1
    assert oracle.relative_error(kind.get(whole), expected) < kind.limit
