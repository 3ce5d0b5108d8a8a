import pickle
import re

import numpy as np
import pytest

import fp8rt
from fp8rt import Scaler, Status, from_codes, matmul, quantize
from frameworks import only
from oracle import sample

X = sample(4, 4)
CODES = np.zeros((4, 4), np.uint8)
READ_ONLY = np.frombuffer(X.tobytes(), np.float32).reshape(4, 4)


def q(*arguments, **options):
    return quantize(X, *arguments, **options)


def apart():
    with fp8rt.Context("cpu"):
        return Scaler.delayed(device="cpu")


INVALID = {
    "x has dtype float64": lambda: quantize(np.zeros(3)),
    "x has dtype int32": lambda: quantize(np.zeros(3, np.int32)),
    "x has dtype >f4": lambda: quantize(X.astype(">f4")),
    "x has dtype uint8": lambda: quantize(CODES),
    "x is of type str": lambda: quantize("text"),
    "x is of type NoneType": lambda: quantize(None),
    "x is of type MaskedArray": lambda: quantize(np.ma.masked_array(X)),
    "x is [[1], [1, 2]]": lambda: quantize([[1], [1, 2]]),
    "format is 'e3m4'": lambda: q("e3m4"),
    "format is 'float32'": lambda: q("float32"),
    "block is (64, 64)": lambda: q(block=(64, 64)),
    "block is {}": lambda: q(block={}),
    "margin is 4294967296": lambda: q(margin=2**32),
    "margin is 1.5": lambda: q(margin=1.5),
    "transposed is 'no'": lambda: q(transposed="no"),
    "amax has shape [3]": lambda: q(block="row", amax=[1, 2, 3]),
    "a pair of Quantized": lambda: q(transposed=True, out=q()),
    "out is of type ndarray": lambda: q(out=CODES),
    "the block is 'row', but out has 'tensor'": lambda: q(block="row", out=q()),
    "the format is 'e5m2', but out has 'e4m3fn'": lambda: q("e5m2", out=q()),
    "out has shape [2, 4]": lambda: q(out=q(block="row")[:2]),
    "the index is 0": lambda: q()[0],
    "the index is slice(None, None, 2)": lambda: q()[::2],
    "the first row is 1": lambda: q(block=(128, 128))[1:],
    "dtype is 'float64'": lambda: q().dequantize("float64"),
    "format is None": lambda: from_codes(CODES, 1.0),
    "codes has dtype float32": lambda: from_codes(X, 1.0, "e4m3fn"),
    "codes has dtype e5m2": lambda: from_codes(CODES.view("float8_e5m2"), 1.0, "e4m3fn"),
    "scales has shape [3], which fits no": lambda: from_codes(CODES, [1, 2, 3], "e5m2"),
    "must have shape [4, 1]": lambda: from_codes(CODES, 1.0, "e5m2", "row"),
    "scales has dtype int32": lambda: from_codes(CODES, CODES[0].astype(np.int32), "e5m2"),
    "a is float32": lambda: matmul(X, q()),
    "b is of type ndarray": lambda: matmul(q(), X),
    "a is 4x4 and b is 2x4": lambda: matmul(q(), q()[:2]),
    "bias is 1x3": lambda: matmul(q(), q(), X[0, :3]),
    "there is no out": lambda: matmul(q(), q(), accumulate=True),
    "out cannot be written": lambda: matmul(q(), q(), out=READ_ONLY),
    "out has shape [16]": lambda: matmul(q(), q(), out=X.ravel()),
    "out is [0]": lambda: matmul(q(), q(), out=[0]),
    "out overlaps bias": lambda: matmul(q(), q(), X[0], out=X),
    "out_dtype is 'float16'": lambda: matmul(q(), q(), out=X, out_dtype="float16"),
    "out_dtype is []": lambda: matmul(q(), q(), out_dtype=[]),
    "out_block is 'row'": lambda: matmul(q(), q(), out_block="row"),
    "out_scaler is of type float": lambda: matmul(q(), q(), out_scaler=0.5),
    "without NUL": lambda: matmul(q(), q(), config="a\0b"),
    "history is 0": lambda: Scaler.delayed(history=0),
    "algorithm is 'mean'": lambda: Scaler.delayed(algorithm="mean"),
    "scale is 0": lambda: Scaler.static("e4m3fn", 0),
    "scale is '1'": lambda: Scaler.static("e4m3fn", "1"),
    "saved is 5": lambda: Scaler.load(5),
    "saved": lambda: Scaler.load(Scaler.delayed().save()[:-1]),
    "they must match": lambda: Scaler.delayed().restore(Scaler.dynamic().save()),
    "twice": lambda: fp8rt.update([Scaler.delayed()] * 2),
    "scalers[1] is of type int": lambda: fp8rt.update([Scaler.delayed(), 1]),
    "scalers is None": lambda: fp8rt.update(None),
    "scalers[1] is in another context": lambda: fp8rt.update([apart(), apart()]),
    "amaxes has shape [2]": lambda: fp8rt.update([Scaler.delayed()], [1, 2]),
    'device is "tpu"': lambda: fp8rt.Context("tpu"),
    "device is 0, but must be a name such as": lambda: Scaler.delayed(device=0),
    "cpu_threads is -1": lambda: fp8rt.Context("cpu", cpu_threads=-1),
    "a size in shape is -1": lambda: fp8rt.Array.empty((-1, 2)),
    "at most 2^48 elements": lambda: fp8rt.placeholder((2**40, 2**40), "e5m2"),
    "only a Plan": lambda: quantize(fp8rt.placeholder((4, 4), "float32")),
    "no memory to read": lambda: fp8rt.placeholder((4, 4), "e5m2").codes(),
    "space is 'all'": lambda: fp8rt.Plan().configs("all"),
    "part is 'files'": lambda: fp8rt.clear_cache(part="files"),
}
UNSUPPORTED = {
    "one family": lambda: matmul(q(), q("e5m2fnuz")),
    "b has row blocks": lambda: matmul(q(), q(block="row")),
    "b has shape [2, 2, 4]": lambda: matmul(q(), quantize(X.reshape(2, 2, 4))),
    "cannot be pickled": lambda: pickle.dumps(fp8rt.Context("cpu")._handle),
}


@pytest.mark.parametrize("message", [*INVALID, *UNSUPPORTED])
def test_a_refusal_names_its_cause_and_changes_nothing(message):
    with pytest.raises(fp8rt.Error, match=re.escape(message)) as caught:
        {**INVALID, **UNSUPPORTED}[message]()
    assert caught.value.status == (Status.INVALID if message in INVALID else Status.UNSUPPORTED)
    np.testing.assert_array_equal(X, READ_ONLY)


def test_an_absent_device_is_unavailable():
    with pytest.raises(fp8rt.Error) as caught:
        fp8rt.Context("cuda:999")
    restored = pickle.loads(pickle.dumps(caught.value))
    assert (restored.status, str(restored)) == (Status.UNAVAILABLE, str(caught.value))


def test_too_large_a_result_is_out_of_memory():
    column = from_codes(np.broadcast_to(CODES[0, 0], (2**23, 1)), 1.0, "e5m2")
    with pytest.raises(fp8rt.Error) as caught:
        matmul(column, column.T)
    assert isinstance(caught.value, MemoryError)
    assert caught.value.status == Status.OUT_OF_MEMORY


@only("jax", "jax-gpu")
def test_jax_refusals(kind):
    x = kind.put(X)
    with pytest.raises(fp8rt.Error, match="tracer"):
        kind.jax.jit(lambda traced: quantize(traced).dequantize())(x)
    with pytest.raises(fp8rt.Error, match="cannot be written"):
        quantize(x).dequantize(out=x)
    with pytest.raises(fp8rt.Error, match="cannot be written"):
        quantize(x, out=from_codes(kind.put(CODES), 1.0, "e5m2", copy=False))
    x.delete()
    with pytest.raises(fp8rt.Error, match="deleted"):
        quantize(x)


@only("torch")
def test_torch_refusals(kind):
    x = kind.put(X)
    for bad in (x.to("meta"), x.to_sparse(), x.double()):
        with pytest.raises(fp8rt.Error, match=r"^x "):
            quantize(bad)
    with pytest.raises(fp8rt.Error, match="autograd"):
        quantize(x).dequantize(out=x.clone().requires_grad_())


@only("array-gpu", "torch-gpu", "jax-gpu", "cupy-gpu")
def test_devices_do_not_mix(kind):
    there = quantize(kind.put(X))
    with pytest.raises(fp8rt.Error, match="b is on cpu"):
        matmul(there, q())
    with pytest.raises(fp8rt.Error, match="bias is on cpu"):
        matmul(there, there, X[0])
    with pytest.raises(fp8rt.Error, match="this scaler is on cpu"):
        Scaler.delayed(device="cpu").quantize(kind.put(X))
