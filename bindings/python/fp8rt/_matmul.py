"""The scaled matmul (GEMM)."""

from typing import Any

from ._arguments import (
    AnyArray,
    DTypeLike,
    block_code,
    check_agrees,
    dtype_code,
    flag,
    instance,
    text,
)
from ._call import OPTIONAL_INPUT, OUTPUT, QUANTIZED, Call, Operation, run
from ._dtypes import DTYPE_NAMES, FORMATS, RESULTS, Block
from ._errors import Error, Status
from ._matrix import Matrix, folded_layout
from ._quantize import dynamic_recipe
from ._quantized import Quantized
from ._scaler import Scaler


def _matmul(call: Call, a: Matrix, b: Matrix, bias: Matrix | None, out: Any, *options: Any) -> Any:
    out_dtype, out_block, accumulate, fast_accum, config = options
    if len(b.shape) not in (1, 2):
        raise Error(
            f"b has shape {list(b.shape)}, but must have one dimension or two", Status.UNSUPPORTED
        )
    is_vector = len(b.shape) == 1
    b = b.transposed() if is_vector else b
    if a.layout.cols != b.layout.rows:
        raise Error(
            f"a is {a.layout.rows}x{a.layout.cols} and b is {b.layout.rows}x{b.layout.cols}, but "
            "a's columns must equal b's rows"
        )
    if flag("accumulate", accumulate) and out is None:
        raise Error("accumulate is True, but there is no out to add the product to")
    dtype = None if out_dtype is None else dtype_code("out_dtype", out_dtype, RESULTS)
    format, shape = dtype or (out and out.layout.dtype), (*a.shape[:-1], b.layout.cols)
    scaler = call.scalers[0] if call.scalers else None
    if scaler is None and format in FORMATS.values():
        scaler = call.scaler(dynamic_recipe(DTYPE_NAMES[format], 0, False))

    def multiply(y: Matrix) -> None:
        epilogue = {"bias": bias, "accumulate": accumulate, "out_scaler": scaler}
        kernel = {"fast_accum": flag("fast_accum", fast_accum), "config": text("config", config)}
        call.invoke("matmul", a, b, y, **epilogue, **kernel)

    if scaler is not None:
        check_agrees("out_dtype", dtype, scaler.recipe.format, DTYPE_NAMES, "out_scaler")
        block = None if out_block is None else block_code("out_block", out_block)
        multiply(y := call.quantized_output("out", out, shape, scaler.recipe.format, block))
        return Quantized(y)
    if out_block is not None:
        raise Error(f"out_block is {out_block!r}, but neither out_dtype nor out_scaler is FP8")
    y = call.output("out", out, shape[:-1] if is_vector else shape, dtype=out_dtype)
    if column := _as_column(y) if is_vector else y:
        multiply(column)
        return y
    dense = call.dense(y.shape, y.layout.dtype)
    call.invoke("copy", y, dense)
    multiply(_as_column(dense))
    call.invoke("copy", dense, y)
    return y


def _as_column(y: Matrix) -> Any:
    """None if no one stride steps through its elements."""
    dtype, rows, cols, down, across, *_ = y.layout
    layout = folded_layout(dtype, (rows, cols, 1), (down, across, 1))
    return layout and y.view(y.shape, layout)


MATMUL = Operation(_matmul, {"a": QUANTIZED, "b": QUANTIZED, "bias": OPTIONAL_INPUT, "out": OUTPUT})


def matmul(
    a: Quantized,
    b: Quantized,
    bias: AnyArray = None,
    *,
    out: AnyArray = None,
    out_dtype: DTypeLike = None,
    accumulate: bool = False,
    fast_accum: bool = False,
    out_scaler: Scaler | None = None,
    out_block: Block | None = None,
    config: str | None = None,
) -> AnyArray:
    """`a[..., K] @ b[K, N] + bias[N]`, as an array of the framework that a came from.

    The result is float32 unless `out_dtype` or `out` says otherwise, and `accumulate` adds it to
    `out`. With `out_scaler`, or an FP8 `out_dtype` for dynamic scaling, it is a `Quantized` in
    blocks of `out_block`. `fast_accum` trades accuracy on long sums for a little speed on GPUs.
    `config` pins a line of `Plan.configs()`. For a weight [N, K], pass `w.T` as b.
    """
    scalers = () if out_scaler is None else (instance("out_scaler", out_scaler, Scaler),)
    options = out_dtype, out_block, accumulate, fast_accum, config
    return run(MATMUL, (a, b, bias, out), options, scalers)
