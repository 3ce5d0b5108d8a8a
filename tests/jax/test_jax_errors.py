import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fp8rt
from fp8rt import _abi
from fp8rt.jax import Quantized, Scaler, Scalers, linear, matmul, quantize, update
from fp8rt.jax._custom_call import QUANTIZE, SCALER_UPDATE, Call
from fp8rt.jax._operands import dense_fp8, reading, writing

X, W = np.ones((4, 8), np.float32), np.ones((8, 2), np.float32)


def with_state(change):
    return jax.tree.map(change, Scalers.delayed(2))


CASES = {
    r"x is \[4, 8\] and w is \[2, 8\]": lambda: linear(X, W.T),
    r"x's dtype is .*int32": lambda: linear(X.astype(np.int32), W),
    r"x is of type list": lambda: linear([1.0], W),
    r"x is a scalar": lambda: quantize(jnp.float32(1)),
    r"bias is \[8\], but must be \[2\]": lambda: linear(X, W, X[0]),
    r"recipe is 'rows'": lambda: linear(X, W, recipe="rows"),
    r"out_dtype is 'e5m2'": lambda: linear(X, W, out_dtype="e5m2"),
    r"must be an fp8rt.jax.Scalers": lambda: linear(X, W, scalers=Scaler.dynamic()),
    r"with new scalers as its target": lambda: linear(X, W, scalers={"input": {"state": X[0]}}),
    r"scalers.input is of type float": lambda: linear(X, W, scalers=Scalers(0.5)),
    r"use the tensor recipe": lambda: linear(X, W, recipe="row", scalers=Scalers.delayed()),
    r"all OCP or all fnuz": lambda: linear(
        X, W, scalers=Scalers(Scaler.dynamic("e4m3fnuz"), Scaler.dynamic("e4m3fn"))
    ),
    r"state is bfloat16\[6\], but must be float32\[6\]": lambda: update(
        with_state(lambda state: state.astype(jnp.bfloat16))
    ),
    r"a stack of \[1\] scalers": lambda: linear(X, W, scalers=with_state(lambda s: s[None])),
    r"without fp8rt.jax.track": lambda: jax.grad(lambda s: linear(X, W, scalers=s).sum())(
        Scalers.delayed()
    ),
    r"must be the gradient of scalers": lambda: update(Scalers.delayed(2), Scalers.delayed(3)),
    r"reverse mode only": lambda: jax.jvp(linear, (X, W), (X, W)),
    r"fp8rt_quantize has no derivative": lambda: jax.grad(lambda x: quantize(x).scales.sum())(X),
    r"history is 0": lambda: Scaler.delayed(history=0),
    r"scale is 0.0": lambda: Scaler.static("e5m2", 0.0),
    r"a delayed scaler has one scale": lambda: Scaler.delayed().quantize(X, "row"),
    r"a is of type ndarray": lambda: matmul(X, quantize(W)),
    r"a is \[4, 8\] and b is \[4, 8\]": lambda: matmul(quantize(X), quantize(X)),
    r"b has row blocks": lambda: matmul(quantize(X), quantize(W, block="row")),
    r"need float32\[4, 1\]": lambda: Quantized(quantize(X).codes, X, "row").dequantize(),
    r"scales are float32\[4\], but": lambda: Quantized(
        quantize(X[:, :4]).codes, X[:, 0], "column"
    ).dequantize(),
    r"seen has bfloat16\[6\] for a scaler": lambda: update(
        Scalers.delayed(2), with_state(lambda state: state.astype(jnp.bfloat16))
    ),
    r"seen has float32\[6\] for a scaler whose state is float32\[1, 6\]": lambda: update(
        with_state(lambda state: state[None]), Scalers.delayed(2)
    ),
    r"it has no second": lambda: jax.hessian(lambda x: linear(x, W).sum())(X),
    r"a.scales is of type float": lambda: matmul(Quantized(quantize(X).codes, 1.0), quantize(W)),
    r"x has the symbolic shape \[b, 8\]": lambda: jax.eval_shape(
        linear, jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), np.float32), W
    ),
}


@pytest.mark.parametrize("message", CASES)
def test_the_error_names_the_cause(message):
    with pytest.raises(fp8rt.Error, match=message):
        jax.jit(CASES[message]).lower()


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ("fp8rt_quantize version=2", "description"),
        ("fp8rt_quantize version=99; none; none", "version"),
        ("fp8rt_quantize version=2 newer=1; none; none", "field newer"),
        ("fp8rt_newer version=2; none; none", "operation"),
    ],
)
def test_a_call_from_another_version_is_refused(device, text, part):
    call = jax.ffi.ffi_call("fp8rt_quantize", jax.ShapeDtypeStruct((16,), np.uint8))
    with pytest.raises(Exception, match=f"{part} does not suit libfp8rt_xla; compile the function"):
        call(X, call=text).block_until_ready()


@pytest.mark.parametrize("short", range(2), ids=["codes", "scales"])
def test_a_buffer_that_is_too_short_is_refused(device, short):
    out = dense_fp8(X.shape, _abi.E4M3FN, _abi.BLOCK_ROW)
    text = Call(QUANTIZE, (reading(X), out, None), Scaler.dynamic("e4m3fn")._recipe).describe()
    sizes = [X.size, 4 * len(X), 0]
    sizes[short] -= 1
    call = jax.ffi.ffi_call(QUANTIZE, [jax.ShapeDtypeStruct((n,), np.uint8) for n in sizes])
    with pytest.raises(Exception, match="list of buffers does not suit"):
        jax.block_until_ready(call(X, call=text))


def test_a_state_shorter_than_its_history_is_refused(device):
    text = Call(
        SCALER_UPDATE, (writing(X.shape, X.dtype),), Scaler.delayed(history=5)._recipe
    ).describe()
    call = jax.ffi.ffi_call(SCALER_UPDATE, [X, np.empty(0, np.uint8)])
    with pytest.raises(Exception, match="description does not suit"):
        jax.block_until_ready(call(X, call=text))
