"""FP8 arrays: quantizing with dynamic scales, and matmul."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from .._arguments import AnyArray, DTypeLike, block_code, dtype_code, flag
from .._context import Context
from .._dtypes import BLOCK_NAMES, FORMATS, Block
from .._errors import Error
from .._quantize import Recipe, dynamic_recipe
from ._custom_call import MATMUL, Call, custom_call, default_context
from ._operands import (
    FLOAT32,
    Operand,
    check_array,
    checked_bias,
    dense_fp8,
    float_dtype,
    floats,
    reading,
    writing,
)
from ._sharding import check_not_split
from ._state import run_quantize


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """A pytree of FP8 `codes` and float32 `scales` [blocks down, blocks across].

    Leading dimensions count as rows, and `real = code * scale`. A checkpoint's arrays make one
    directly.
    """

    codes: jax.Array
    scales: jax.Array
    block: Block = dataclasses.field(default="tensor", metadata={"static": True})

    @property
    def T(self) -> Quantized:  # noqa: N802
        """The transposed matrix. Under `jit`, `matmul(a, w.T)` reads w where it is."""
        layout = operand_of("the array", self).T.layout
        codes = self.codes.reshape(layout.cols, layout.rows)
        return Quantized(codes.T, self.scales.T, BLOCK_NAMES[layout.block])

    def dequantize(self, dtype: DTypeLike = "float32") -> jax.Array:
        """The real values. This is ordinary JAX, so XLA can fuse it into what reads them."""
        operand = operand_of("the array", self)
        layout, scales = operand.layout, self.scales
        for axis, size in enumerate(operand.block_shape):
            if size > 1:
                scales = jnp.repeat(scales, size, axis)
        codes = self.codes.reshape(layout.rows, layout.cols).astype(FLOAT32)
        values = codes * scales[: layout.rows, : layout.cols]
        return values.reshape(self.codes.shape).astype(float_dtype("dtype", dtype))


def operand_of(name: str, array: object) -> Operand:
    """Checks at each use, since JAX's transformations rebuild pytrees around any leaves."""
    if not isinstance(array, Quantized):
        raise Error(f"{name} is of type {type(array).__name__}, but must be an fp8rt.jax.Quantized")
    check_array(f"{name}.codes", array.codes)
    check_array(f"{name}.scales", array.scales)
    shape, block = array.codes.shape, block_code(f"{name}'s block", array.block)
    format = dtype_code(f"the dtype of {name}'s codes", array.codes.dtype, FORMATS)
    operand = Operand(dense_fp8(shape, format, block).layout)
    grid, dtype = operand.scales
    if (array.scales.shape, array.scales.dtype) != (grid, dtype):
        raise Error(
            f"{name}'s scales are {array.scales.dtype}{list(array.scales.shape)}, but codes of "
            f"{list(shape)} in {array.block} blocks need {dtype}{list(grid)}"
        )
    return operand


def quantize(
    x: AnyArray,
    format: DTypeLike = None,
    block: Block = "tensor",
    *,
    margin: int = 0,
    power_of_two: bool = False,
) -> Quantized:
    """Scales each block of x by its own amax. The format defaults to the device's e4m3."""
    recipe = dynamic_recipe(format_or_native(format), margin, power_of_two)
    return quantize_with(recipe, None, x, block_code("block", block))[0]


def format_or_native(format: DTypeLike) -> DTypeLike:
    return default_context().native_formats.e4m3 if format is None else format


def quantize_with(
    recipe: Recipe, state: jax.Array | None, x: AnyArray, block: int
) -> tuple[Quantized, jax.Array | None]:
    x = floats("x", x)
    check_not_split("x", x)
    out = dense_fp8(x.shape, recipe.format, block)
    if out.block_shape[1] == 1:
        # Columnwise blocks suit only matmul's b, which is read by columns, so write it that way.
        layout = out.T.layout
        out = dense_fp8((layout.rows, layout.cols), recipe.format, layout.block)
        _, (codes, scales), amax = run_quantize(recipe, state, x, None, out)
        return Quantized(codes.T.reshape(x.shape), scales.T, BLOCK_NAMES[block]), amax
    (codes, scales), _, amax = run_quantize(recipe, state, x, out, None)
    return Quantized(codes, scales, BLOCK_NAMES[block]), amax


def matmul(
    a: AnyArray,
    b: Quantized,
    bias: AnyArray = None,
    *,
    out_dtype: DTypeLike = "float32",
    fast_accum: bool = False,
) -> jax.Array:
    """`a @ b + bias` for a [..., K], b [K, N] and bias [N]. It has no derivative.

    a is a `Quantized`, or for a weight-only matmul a float16 or bfloat16 array.
    """
    is_weight_only = getattr(a, "dtype", None) in (jnp.float16, jnp.bfloat16)
    left, right = reading(a) if is_weight_only else operand_of("a", a), operand_of("b", b)
    x, *scales = [a] if is_weight_only else [a.codes, a.scales]
    if b.codes.ndim != 2 or x.shape[-1:] != b.codes.shape[:1]:
        raise Error(
            f"a is {list(x.shape)} and b is {list(b.codes.shape)}, "
            "but they must be [..., K] and [K, N]"
        )
    bias = checked_bias(bias, right.layout.cols)
    check_not_split("a", x)
    check_not_split("b", b.codes)
    # Kernels read b by columns. XLA cancels this transpose against the one that made b.
    columns = b.T
    operands = (
        left,
        operand_of("b", columns).T,
        None if bias is None else reading(bias),
        writing((*x.shape[:-1], right.layout.cols), float_dtype("out_dtype", out_dtype)),
    )
    call = Call(MATMUL, operands, options=(("fast_accum", flag("fast_accum", fast_accum)),))
    # Every device refuses the same formats and blocks, and tracing shows the caller's line.
    call.plan(Context.current("cpu"))
    arrays = [x, *scales, columns.codes, columns.scales]
    return custom_call(call, *arrays, *([] if bias is None else [bias]))[0]
