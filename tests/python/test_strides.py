"""Views are used where they lie, and copied only when two strides cannot describe them."""

import tracemalloc

import numpy as np
import pytest

import fp8rt
import oracle
from fp8rt._frameworks import as_matrix
from frameworks import STRIDED, only
from oracle import assert_holds, exact, relative_error, sample

# Each takes an array of [4, 6, 10].
FOLDING = {
    "whole": lambda x: x,
    "transposed": lambda x: x[0].T,
    "columns": lambda x: x[..., 1:8],
    "every other column": lambda x: x[..., ::2],
    "every other row": lambda x: x[:, ::2],
    "one row of each": lambda x: x[:, 2:3],
    "vector": lambda x: x[1, :, 3],
}
NOT_FOLDING = {
    "some rows of each": lambda x: x[:, :4],
    "swapped": lambda x: x.swapaxes(0, 1),
}


@only(*STRIDED)
@pytest.mark.parametrize("name", [*FOLDING, *NOT_FOLDING])
def test_a_view_as_input(kind, name):
    view = {**FOLDING, **NOT_FOLDING}[name]
    x = sample(4, 6, 10)
    array = view(kind.put(x))
    assert_holds(fp8rt.quantize(array, block="row"), oracle.quantize(view(x), block="row"))
    assert (as_matrix("x", array).address == kind.address(array)) == (name in FOLDING)


@only(*STRIDED)
@pytest.mark.parametrize("name", [*FOLDING, *NOT_FOLDING])
def test_a_view_as_output_leaves_its_neighbours(kind, name):
    view = {**FOLDING, **NOT_FOLDING}[name]
    before = sample(4, 6, 10)
    whole = kind.put(before)
    *lead, n = view(before).shape
    a, w = fp8rt.quantize(kind.put(sample(*lead, 20))), fp8rt.quantize(kind.put(sample(n, 20)))
    fp8rt.matmul(a, w.T, out=view(whole), accumulate=True)
    after = kind.get(whole)
    assert relative_error(view(after), view(before) + exact(a) @ exact(w).T) < kind.limit
    view(after)[...] = view(before)
    np.testing.assert_array_equal(after, before)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[::-1, ::-1],
        lambda x: np.broadcast_to(x[0], (2, 3, 10)),
        lambda x: np.broadcast_to(x[0, 0], (5, 7)),
        lambda x: np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1),
        lambda x: np.rec.fromarrays([x, np.zeros(x.shape, np.uint8)]).f0,
    ],
    ids=["backwards", "repeated row", "repeated element", "odd address", "odd strides"],
)
def test_views_that_numpy_allows(view):
    x = view(sample(6, 10))
    assert_holds(fp8rt.quantize(x, block="row"), oracle.quantize(x, block="row"))


@only("torch", "torch-gpu")
def test_what_autograd_passes(kind):
    x = kind.put(sample(1, 1)).requires_grad_().expand(5, 7)
    assert_holds(fp8rt.quantize(x), oracle.quantize(np.broadcast_to(sample(1, 1), (5, 7))))


@only("jax", "jax-gpu")
def test_jax_arrays_are_neither_copied_nor_changed(kind):
    x = sample(2, 3, 16)
    array = kind.put(x) * 2
    assert as_matrix("x", array).address == kind.address(array)
    y = fp8rt.quantize(array).dequantize()
    np.testing.assert_array_equal(kind.get(array), x * 2)
    np.testing.assert_array_equal(kind.get(kind.jax.jit(abs)(y)), np.abs(kind.get(y)))


def test_quantizing_allocates_only_its_result():
    x = sample(512, 1024).T
    tracemalloc.start()
    fp8rt.quantize(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.size <= peak < 1.5 * x.size


def test_alignment_is_part_of_what_a_call_remembers(kind):
    codes = oracle.quantize(sample(17, 24))[0]
    w = fp8rt.from_codes(kind.put(codes), 1.0, "e4m3fn", copy=False)
    a = fp8rt.quantize(kind.put(sample(3, 24)))
    assert w[:16]._matrix.address % 16 != w[1:]._matrix.address % 16
    for part in (w[:16], w[1:]):
        y = kind.get(fp8rt.matmul(a, part.T))
        assert relative_error(y, exact(a) @ exact(part).T) < kind.limit
