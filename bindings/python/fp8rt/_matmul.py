"""The scaled matmul."""

from typing import Any

from . import _abi
from ._arguments import (
    DTYPE_NAMES,
    RESULTS,
    AnyArray,
    Block,
    DTypeLike,
    block_code,
    dtype_code,
    flag,
    instance,
    text,
)
from ._errors import Error, Status
from ._frameworks import as_operand, as_output, as_writable, deliver
from ._launch import context_for, launch
from ._matrix import Matrix, dense_layout
from ._operations import MATMUL
from ._place import Place
from ._quantize import Recipe, dynamic_scaler, quantized_output
from ._quantized import Quantized, check_agrees
from ._scaler import Scaler
from ._shortcut import find_shortcut, keep_shortcut


def operand(name: str, value: object) -> Matrix:
    if not isinstance(value, Quantized):
        raise Error(
            f"{name} is of type {type(value).__name__}, but must be an fp8rt.Quantized; make one "
            "with fp8rt.quantize or fp8rt.from_codes"
        )
    return value._matrix


def matmul_operands(
    place: Place,
    a: Matrix,
    b: Matrix,
    bias: Matrix | None,
    out: Any,
    out_dtype: DTypeLike,
    accumulate: bool,
    fast_accum: bool,
    out_scaler: Scaler | None,
    out_block: Block | None,
    config: str | None,
) -> tuple[tuple[Matrix, Matrix, Matrix, Matrix | None], tuple[bool, bool, Any, Recipe | None]]:
    """The matrices and the settings of `MATMUL`, with a new output in `place`."""
    vector = len(b.shape) == 1
    if vector:
        b = b.transposed()
    elif len(b.shape) != 2:
        raise Error(
            f"b has shape {list(b.shape)}, but must have one dimension or two", Status.UNSUPPORTED
        )
    shape = a.shape[:-1] if vector else (*a.shape[:-1], b.shape[1])
    if a.layout.cols != b.layout.rows:
        raise Error(
            f"a is {a.layout.rows}x{a.layout.cols} and b is {b.layout.rows}x{b.layout.cols}, but "
            "a's columns must equal b's rows"
        )
    accumulate = flag("accumulate", accumulate)
    if accumulate and out is None:
        raise Error("accumulate is True, but there is no out to add the product to")
    dtype = None if out_dtype is None else dtype_code("out_dtype", out_dtype, RESULTS)

    recipe = None
    if out_scaler is not None or type(out) is Quantized or (dtype or 0) >= _abi.E4M3FN:
        recipe = _output_recipe(out, dtype, out_scaler)
        block = None if out_block is None else block_code("out_block", out_block)
        kept = (*shape, 1) if vector else shape
        result = quantized_output("out", out, place, kept, recipe.format, block)
    elif out_block is not None:
        raise Error(f"out_block is {out_block!r}, but neither out_dtype nor out_scaler is FP8")
    elif out is not None:
        result = as_output("out", out, shape, vector)
        check_agrees("out_dtype", dtype, result.layout.dtype, DTYPE_NAMES)
    else:
        result = place.dense(shape, dtype or _abi.FLOAT32)
        if vector:
            result = result.view(shape, dense_layout(result.layout.dtype, (*shape, 1)))
    pinned = None if config is None else text("config", config)
    return (a, b, result, bias), (accumulate, flag("fast_accum", fast_accum), pinned, recipe)


def _output_recipe(out: object, dtype: int | None, scaler: Scaler | None) -> Recipe:
    if scaler is None:
        format = dtype or instance("out", out, Quantized)._matrix.layout.dtype
        recipe = Recipe(_abi.SCALING_DYNAMIC, format)
    else:
        recipe = instance("out_scaler", scaler, Scaler)._recipe
    if dtype not in (None, recipe.format):
        raise Error(
            f"out_dtype is {DTYPE_NAMES[dtype or 0]!r}, but out_scaler's format is "
            f"{DTYPE_NAMES[recipe.format]!r}"
        )
    return recipe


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
    left, right = operand("a", a), operand("b", b)
    place = left.place
    context = context_for(place)
    offset = None if bias is None else as_operand("bias", bias, place)
    result = None
    if out is not None and type(out) is not Quantized:
        result = as_writable("out", out, len(right.shape) == 1)

    given, key = (left, right, result, offset), None
    if out_scaler is None and out_block is None and config is None and (result or out is None):
        key = (
            MATMUL,
            left.key,
            right.key,
            result and result.key,
            offset and offset.key,
            out_dtype,
            flag("accumulate", accumulate),
            flag("fast_accum", fast_accum),
        )
        if shortcut := find_shortcut(context, key):
            new = shortcut.run(given, None)[2]
            return deliver(result, out) if result else new

    matrices, settings = matmul_operands(
        place,
        left,
        right,
        offset,
        result or out,
        out_dtype,
        accumulate,
        fast_accum,
        out_scaler,
        out_block,
        config,
    )
    recipe = settings[3]
    if recipe is None:
        bound = launch(MATMUL, place, matrices, settings, context)
        if key is not None:
            keep_shortcut(context, key, bound, given, matrices)
        return deliver(matrices[2], out)
    if out_scaler is None:
        launch(MATMUL, place, matrices, settings, context, dynamic_scaler(context, recipe))
    else:
        out_scaler._launch(MATMUL, place, matrices, settings)
    return Quantized(matrices[2]) if out is None else out
