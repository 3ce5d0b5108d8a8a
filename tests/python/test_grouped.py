"""Stacks, grouped matmuls and grouped layers, against loops of dense calls."""

import copy
import pickle

import numpy as np
import pytest

import fp8rt
import oracle
from fp8rt._array import upload
from frameworks import MUTABLE, STRIDED, only
from oracle import assert_holds, exact, relative_error, sample

RECIPES = {"tensor": ("tensor", "tensor"), "row": ("row", "row"), "block": ((1, 128), (128, 128))}
ENDS = np.array([1, 8, 8, 25, 154], np.int32)
GROUPS = [slice(start, end) for start, end in zip([0, *ENDS], ENDS, strict=False)]


def stack_of(*shape):
    return sample(*shape, seed=1) * np.arange(1, shape[0] + 1, dtype=np.float32)[:, None, None]


def rows_with_unused(cols, seed=0):
    x = sample(160, cols, seed=seed)
    x[154:] = np.nan
    return x


def each_alone(stack, block):
    parts = [oracle.quantize(matrix, block=block) for matrix in stack]
    return tuple(np.stack(each) for each in zip(*parts, strict=True))


@pytest.mark.parametrize("block", oracle.BLOCKS, ids=str)
def test_each_matrix_of_a_stack_is_quantized_alone(kind, block):
    x = stack_of(3, 200, 130)
    q, qt = fp8rt.quantize(kind.put(x), block=block, stack=True, transposed=True)
    codes, scales = each_alone(x, block)
    assert_holds(q, (codes, scales))
    assert_holds(q.mT, (codes.swapaxes(1, 2), scales.swapaxes(1, 2)))
    assert_holds(qt, each_alone(x.swapaxes(1, 2), block))
    assert_holds(q[1:], (codes[1:], scales[1:]))
    assert_holds(q[2:], (codes[2:], scales[2]))
    np.testing.assert_array_equal(kind.get(q.dequantize())[2], exact(q[2:])[0].astype(np.float32))


def test_leading_dimensions_fold_unless_a_square_block_would_span_two_matrices():
    x = stack_of(2, 200, 130)
    for block in oracle.BLOCKS:
        expected = each_alone(x, block) if block == (128, 128) else oracle.quantize(x, block=block)
        assert_holds(fp8rt.quantize(x, block=block), expected)
        assert_holds(fp8rt.quantize(x, block=block, stack=False), oracle.quantize(x, block=block))
    whole = x[:, :128]
    assert_holds(fp8rt.quantize(whole, block=(128, 128)), oracle.quantize(whole, block=(128, 128)))


def test_a_stack_is_a_batch_for_matmul(kind):
    x, w, bias = stack_of(2, 3, 40)[None], fp8rt.quantize(kind.put(sample(5, 40))), sample(5)
    a = fp8rt.quantize(kind.put(x), block=(128, 128))
    expected = kind.get(a.dequantize()).astype(np.float64) @ exact(w).T
    assert (
        relative_error(kind.get(fp8rt.matmul(a, w.T, kind.put(bias))), expected + bias) < kind.limit
    )
    assert (
        relative_error(kind.get(fp8rt.matmul(a, w.T, out_dtype="e5m2").dequantize()), expected)
        < 0.1
    )
    vector = fp8rt.quantize(kind.put(sample(40)))
    expected = kind.get(a.dequantize()).astype(np.float64) @ exact(vector)
    assert relative_error(kind.get(fp8rt.matmul(a, vector)), expected) < kind.limit


def test_copies_of_a_stack_and_of_a_padded_transpose(kind):
    stack = fp8rt.quantize(kind.put(stack_of(2, 9, 33)), stack=True)
    padded = fp8rt.quantize(kind.put(sample(9, 3)), block="row", ends=[4, 9], transposed=True)[1]
    assert (padded.shape, padded.scales().shape) == ((3, 256), (3, 2))
    for q in (stack, padded):
        others = q.packed("column_major"), copy.deepcopy(q), pickle.loads(pickle.dumps(q))
        for other in others:
            assert_holds(other, (q.codes(), q.scales()))
        np.testing.assert_array_equal(kind.get(q.arrays()[1]), q.scales())


@only(*STRIDED)
def test_transposed_storage_is_read_and_written_in_place(kind, monkeypatch):
    x = stack_of(3, 20, 24)
    stored = kind.put(x.swapaxes(1, 2).copy()).swapaxes(1, 2)
    out = kind.put(np.full((3, 20, 20), np.nan, np.float32)).swapaxes(1, 2)
    q = fp8rt.quantize(kind.put(x + 1), block="row", stack=True)
    monkeypatch.setattr(type(q._matrix.place), "copy", None)
    assert fp8rt.quantize(stored, out=q, stack=True) is q
    assert_holds(q, each_alone(x, "row"))
    assert fp8rt.grouped_matmul(q, q, out=out) is out
    values = kind.get(q.dequantize()).astype(np.float64)
    assert relative_error(kind.get(out), values @ values.swapaxes(1, 2)) < kind.limit


@pytest.mark.parametrize("block", ["tensor", "column", (128, 128)], ids=str)
def test_a_checkpoints_stack_has_scales_for_each_matrix(kind, block):
    codes, scales = each_alone(stack_of(2, 200, 256), block)
    for named in (block, None):
        w = fp8rt.from_codes(kind.put(codes), kind.put(scales), "e4m3fn", named)
        assert w.block == block
        assert_holds(w, (codes, scales))


@pytest.mark.parametrize("stack", [None, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_ragged_rows(kind, recipe, stack):
    x, bias, ends = rows_with_unused(136), sample(5, 200), kind.put(ENDS)
    a = fp8rt.quantize(kind.put(x), block=RECIPES[recipe][0])
    w = fp8rt.quantize(kind.put(stack_of(5, 200, 136)), block=RECIPES[recipe][1], stack=stack)
    y = kind.get(fp8rt.grouped_matmul(a, w, ends, kind.put(bias), expected_rows=100))
    weights = kind.get(w.dequantize()).astype(np.float64)
    for expert in (0, 1, 3, 4):
        rows = GROUPS[expert]
        expected = exact(a)[rows] @ weights[expert].T + bias[expert]
        assert relative_error(y[rows], expected) < kind.limit
    np.testing.assert_array_equal(y[154:], 0)


@only(*MUTABLE)
def test_counts_out_and_accumulate(kind):
    a = fp8rt.quantize(kind.put(np.ones((6, 16), np.float32)))
    w = fp8rt.quantize(kind.put(np.ones((2, 1, 16), np.float32)))
    out = kind.put(np.full((6, 1), 7, np.float32))

    def after(**options):
        assert fp8rt.grouped_matmul(a, w, [3, 6], counts=[1, 2], out=out, **options) is out
        return kind.get(out)[:, 0].round().tolist()

    assert after(accumulate=True) == [23, 7, 7, 23, 23, 7]
    assert after(keep_unused_rows=True) == [16, 7, 7, 16, 16, 7]
    assert after() == [16, 0, 0, 16, 16, 0]


@pytest.mark.parametrize("shape", [(3, 7, 40), (21, 40)])
def test_without_ends_the_groups_are_equal(kind, shape):
    a = fp8rt.quantize(kind.put(sample(*shape)), block="row")
    w = fp8rt.quantize(kind.put(stack_of(3, 9, 40)), block="row")
    expected = exact(a).reshape(3, 7, 40) @ exact(w).swapaxes(1, 2)
    y = kind.get(fp8rt.grouped_matmul(a, w))
    assert relative_error(y, expected.reshape(*shape[:-1], 9)) < kind.limit


@pytest.mark.parametrize("block", ["row", (1, 128)], ids=str)
def test_ragged_k(kind, block):
    g, x, ends = rows_with_unused(24), rows_with_unused(40, seed=2), kind.put(ENDS)
    gt, xt = (
        fp8rt.quantize(kind.put(it), block=block, ends=ends, transposed=True)[1] for it in (g, x)
    )
    found = kind.get(fp8rt.grouped_matmul(gt, xt, ends))
    assert found.shape == (5, 24, 40)
    assert not found[2].any()
    for expert in (0, 1, 3, 4):
        a, b = (exact(fp8rt.quantize(it[GROUPS[expert]].T, block=block)) for it in (g, x))
        assert relative_error(found[expert], a @ b.T) < kind.limit


@only(*STRIDED)
def test_a_cached_call_reads_new_offsets_of_any_stride(kind):
    a = fp8rt.quantize(kind.put(np.ones((4, 16), np.float32)))
    w = fp8rt.quantize(kind.put(np.ones((2, 1, 16), np.float32) * np.float32([[[1]], [[2]]])))
    for ends, expected in (([1, 9, 4, 9], [16, 32, 32, 32]), ([2, 9, 3, 9], [16, 16, 32, 0])):
        y = fp8rt.grouped_matmul(a, w, kind.put(np.array(ends, np.int32))[::2])
        assert kind.get(y)[:, 0].round().tolist() == expected


@pytest.mark.parametrize("recipe", ["row", "block"])
@pytest.mark.parametrize("form", ["real", "pair", "frozen"])
def test_a_grouped_layer_is_a_loop_of_dense_ones(kind, recipe, form):
    layer, ends = fp8rt.Linear(recipe), kind.put(ENDS)
    x, g, w, bias = (
        rows_with_unused(40),
        rows_with_unused(136, 2),
        stack_of(5, 136, 40),
        sample(5, 136),
    )

    def as_weight(values):
        if form == "real":
            return values
        pair = layer.quantize_weight(values)
        return pair if form == "pair" else pair[0]

    y, saved = layer.forward(kind.put(x), as_weight(kind.put(w)), kind.put(bias), ends=ends)
    found = [
        kind.get(y),
        *(it if it is None else kind.get(it) for it in layer.backward(kind.put(g), saved)),
    ]
    assert (found[2] is None) == (form == "frozen")
    for expert, rows in enumerate(GROUPS):
        y, saved = layer.forward(x[rows], as_weight(w[expert]), bias[expert])
        parts = rows, rows, expert, expert
        for got, part, expected in zip(
            found, parts, (y, *layer.backward(g[rows], saved)), strict=True
        ):
            if got is not None and expected.any():
                assert relative_error(got[part], expected) < kind.limit
            elif got is not None:
                assert not got[part].any()
    np.testing.assert_array_equal(np.hstack(found[:2])[154:], 0)


@only(*STRIDED)
def test_offsets_may_be_overwritten_before_backward(kind):
    layer, x, w = fp8rt.Linear(), kind.put(sample(160, 40)), kind.put(stack_of(5, 24, 40))
    ends, counts = kind.put(ENDS.copy()), kind.put(ENDS // 2)
    y, saved = layer.forward(x, w, ends=ends, counts=counts)
    expected = kind.get(layer.backward(y, saved).weight)
    for reuse in (None, saved):
        ends, counts = kind.put(ENDS.copy()), kind.put(ENDS // 2)
        _, saved = layer.forward(x, w, ends=ends, counts=counts, reuse=reuse)
        ends[:] = counts[:] = 160
        np.testing.assert_array_equal(kind.get(layer.backward(y, saved).weight), expected)


def test_reuse_overwrites_the_saved_offsets(kind):
    layer, x, w = fp8rt.Linear(), kind.put(sample(160, 40)), kind.put(stack_of(5, 24, 40))
    _, old = layer.forward(x, w, ends=ENDS.tolist())
    y, new = layer.forward(x, w, ends=(ENDS + 3).tolist(), reuse=old)
    np.testing.assert_array_equal(*(kind.get(layer.backward(y, it).weight) for it in (old, new)))


@pytest.mark.parametrize("block", ["tensor", "row", (1, 128)], ids=str)
def test_ragged_k_of_no_rows_clamps_every_end(block):
    _, padded = fp8rt.quantize(sample(0, 8), block=block, ends=[0, 0], transposed=True)
    upload(padded._matrix.codes_view(), np.full(padded.shape, 0x7F, np.uint8))
    np.testing.assert_array_equal(fp8rt.grouped_matmul(padded, padded, [3, 9]), np.zeros((2, 8, 8)))


def test_only_grouped_calls_read_a_padded_transpose():
    padded = fp8rt.quantize(sample(6, 8), ends=[2, 6], transposed=True)[1]
    plain, layer = fp8rt.quantize(sample(*padded.shape)), fp8rt.Linear("tensor")
    fp8rt.matmul(plain, plain.T)  # The cached call must not serve the others.
    y, saved = layer.forward(plain.T, sample(8, 8))
    for mistake in (
        padded.dequantize,
        padded.T.dequantize,
        lambda: fp8rt.matmul(padded, plain.T),
        lambda: fp8rt.matmul(plain, padded.T),
        lambda: layer.forward(padded, plain),
        lambda: layer.forward(plain, padded),
        lambda: layer.backward(padded.T, saved, wanted="x"),
        lambda: layer.backward(y, saved, x_transposed=padded),
        lambda: layer.backward(y, saved, x_transposed=plain, grad_y_transposed=padded),
    ):
        with pytest.raises(fp8rt.Error, match=r"padded transpose.*grouped_matmul"):
            mistake()


def test_a_plan_takes_placeholders_of_stacks_and_offsets():
    plan, layer = fp8rt.Plan(fp8rt.Context("cpu")), fp8rt.Linear("block")
    ends, x = fp8rt.placeholder((4,), "int32"), fp8rt.placeholder((300, 256), "bfloat16")
    w = fp8rt.placeholder((4, 200, 256), "e4m3fn", (128, 128), stack=True)
    assert plan.grouped_matmul(plan.quantize(x, block=(1, 128)), w, ends).shape == (300, 200)
    y, saved = plan.forward(layer, x, fp8rt.placeholder((4, 200, 256), "bfloat16"), ends=ends)
    assert plan.backward(layer, y, saved).weight.shape == (4, 200, 256)
    assert plan.explain().count("grouped_matmul") == 4


def refusals():
    x, stack = sample(6, 8), stack_of(2, 3, 8)
    a, w = fp8rt.quantize(x, block="row"), fp8rt.quantize(stack, stack=True)
    padded = fp8rt.quantize(x, block="row", ends=[2, 6], transposed=True)[1]
    spanning = fp8rt.quantize(stack, block=(128, 128), stack=False)
    return {
        r"ends is int64 \[2\], but must be int32": lambda: fp8rt.grouped_matmul(
            a, w, np.array([2, 6])
        ),
        "32-bit integers": lambda: fp8rt.grouped_matmul(a, w, [2, 2**31]),
        "one for each of 3": lambda: fp8rt.grouped_matmul(a, w, [1, 2, 6]),
        r"stack \[G, N, K\]": lambda: fp8rt.grouped_matmul(a, a, [6]),
        "2 equal groups": lambda: fp8rt.grouped_matmul(a[:5], w),
        "counts is given, but ends is not": lambda: fp8rt.grouped_matmul(a, w, counts=[1, 1]),
        "both be padded transposes": lambda: fp8rt.grouped_matmul(padded, w, [2, 6]),
        "quantize it with stack=True": lambda: fp8rt.grouped_matmul(a, spanning, [2, 6]),
        "a stack or grouped rows take neither": lambda: fp8rt.quantize(
            stack, stack=True, amax=[1, 1]
        ),
        "use mT": lambda: w.T,
        "has no ranges": lambda: padded[:1],
        "not a stack": lambda: fp8rt.quantize(stack, stack=True, ends=[2, 6]),
        r"must be \[N, K\]": lambda: fp8rt.Linear().forward(x, stack),
        r"must be \[G, N, K\]": lambda: fp8rt.Linear().forward(x, x, ends=[6]),
    }


def test_refusals_name_their_cause():
    for words, mistake in refusals().items():
        with pytest.raises(fp8rt.Error, match=words):
            mistake()
