"""What users of each framework, and of the array protocols, take for granted."""

import numpy as np
import pytest

import fp8rt
import oracle
from frameworks import STRIDED, only
from oracle import assert_holds, sample

X = sample(4, 6, 16)


class DLPackOnly:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class InterfaceOnly:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


def assert_works_behind(protocol, kind):
    for view in (lambda x: x, lambda x: x[0].T, lambda x: x[:, :4], lambda x: x[:0]):
        q = fp8rt.quantize(protocol(view(kind.put(X))), block="row")
        assert q.device == kind.device or not view(X).size
        assert_holds(q, oracle.quantize(view(X), block="row"))
    q, out = fp8rt.quantize(protocol(kind.put(X))), kind.put(np.full_like(X, np.nan))
    q.dequantize(out=protocol(out))
    np.testing.assert_array_equal(kind.get(out), oracle.exact(q).astype(np.float32))
    np.testing.assert_array_equal(np.asarray(q.dequantize()), kind.get(out))


@only(*STRIDED)
def test_any_array_with_dlpack_works(kind):
    assert_works_behind(DLPackOnly, kind)


@only("torch-gpu", "cupy-gpu")
def test_any_array_with_the_cuda_interface_works(kind):
    assert_works_behind(InterfaceOnly, kind)


@only("torch")
def test_dlpack_brings_bfloat16_and_says_what_is_read_only(kind):
    x = X.astype("bfloat16")
    q = fp8rt.quantize(DLPackOnly(kind.put(x)))
    assert_holds(q, oracle.quantize(x))
    with pytest.raises(fp8rt.Error, match="out cannot be written"):
        q.dequantize(out=DLPackOnly(np.broadcast_to(X, X.shape)))


def test_an_array_is_exported_as_a_copy_when_asked(device):
    array = fp8rt.Array.from_numpy(X, device)
    copy = np.from_dlpack(array, device="cpu", copy=True)
    array.upload(-X)
    copy += 1
    np.testing.assert_array_equal(copy, X + 1)


def into(x, compute):
    compute(out := x.new_zeros(x.shape))
    return compute(out)


def product(x, w, **options):
    return fp8rt.matmul(fp8rt.quantize(x), fp8rt.quantize(w).T, **options)


def imported(x, w):
    codes = fp8rt.quantize(x).arrays()[0]
    return fp8rt.from_codes(codes, w[:, :1], "e4m3fn").packed().dequantize()


THROUGH_FP8 = {
    "matmul": product,
    "bias": lambda x, w: product(x, x, bias=w[0]),
    "out": lambda x, w: into(x, lambda out: product(x, w, out=out, accumulate=True)),
    "quantized out": lambda x, w: fp8rt.quantize(w, out=fp8rt.quantize(x)).dequantize(),
    "scaler": lambda x, w: fp8rt.Scaler.dynamic().quantize(w)[:].dequantize(),
    "layer": lambda x, w: fp8rt.Linear().forward(x, w)[0],
    "amax": lambda x, w: fp8rt.amax(w),
    "scales": imported,
}


@only("torch", "torch-gpu")
@pytest.mark.parametrize("compute", THROUGH_FP8.values(), ids=THROUGH_FP8)
def test_a_gradient_is_never_dropped_in_silence(kind, compute):
    x, w = kind.put(sample(16, 16)), kind.put(sample(16, 16, seed=1))
    expected = kind.get(compute(x, w))
    residual, y = x.clone().requires_grad_(), compute(x, w.requires_grad_())
    np.testing.assert_array_equal(kind.get(y.detach()), expected)
    with pytest.raises(fp8rt.Error, match=r"train with fp8rt\.torch"):
        (residual + y).sum().backward()
    with kind.torch.no_grad():
        assert not compute(x, w).requires_grad


@only("torch")
def test_an_output_that_is_overwritten_whole_forgets_its_gradient(kind):
    x = kind.put(sample(16, 16))
    q = fp8rt.quantize(x.clone().requires_grad_(), block="row")
    fp8rt.quantize(x[:8], out=q[:8])
    assert q.dequantize().requires_grad
    fp8rt.quantize(x, out=q)
    assert not q.dequantize().requires_grad


@only("torch")
def test_a_tangent_is_never_dropped_in_silence(kind):
    x, forward_ad = kind.put(X), kind.torch.autograd.forward_ad
    with forward_ad.dual_level():
        fp8rt.amax(x)
        with pytest.raises(fp8rt.Error, match="no derivatives"):
            fp8rt.amax(forward_ad.make_dual(x, x))


@only("torch", "torch-gpu")
def test_tensors_that_are_negated_or_zero_in_name_only(kind):
    x = kind.put(X)
    zero = kind.torch._efficientzerotensor(X.shape, device=x.device)
    for lazy, values in ((x, X), (kind.torch._neg_view(x), -X), (zero, np.zeros_like(X))):
        assert_holds(fp8rt.quantize(lazy), oracle.quantize(values))


@only("torch", "torch-gpu", "cupy-gpu")
def test_running_out_of_memory_raises_the_frameworks_own_error(kind):
    # The product is larger than a GPU's memory, or than a CPU's whole address space.
    rows = 2**23 if kind.device == "cpu" else 2**19
    column = fp8rt.quantize(kind.put(np.ones((rows, 1), np.float16)))
    with pytest.raises((RuntimeError, MemoryError), match="memory") as caught:
        fp8rt.matmul(column, column.T)
    assert not isinstance(caught.value, fp8rt.Error)


@only("torch")
def test_a_frameworks_graph_keeps_its_scalers_and_groups(kind, monkeypatch):
    x, scalers = kind.put(X), [fp8rt.Scaler.delayed(device="cpu") for _ in range(2)]
    monkeypatch.setattr(fp8rt._call, "captured", captured := set())
    scalers[0].quantize(x)
    assert not captured
    monkeypatch.setattr(scalers[0]._place, "is_capturing", lambda: True)
    scalers[0].quantize(x)
    fp8rt.update(scalers)
    assert captured == {scalers[0]._handle, *scalers[0]._groups.values()}
