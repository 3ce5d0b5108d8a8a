"""FP8 arrays, and quantizing with a scale from the array itself."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from .. import _abi
from .._arguments import BLOCKS, FORMATS, AnyArray, Block, DTypeLike, block_code, dtype_code
from .._errors import Error
from .._matrix import _BLOCK_SIZES, _BLOCK_TRANSPOSES, matrix_shape, scales_shape
from .._quantize import Recipe, dynamic_recipe
from ._contexts import default_context
from ._description import Operand
from ._operands import FLOAT32, check_array, dense_fp8, float_dtype, floats
from ._sharding import check_not_split
from ._steps import run_quantize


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
        layout = operand_of("the array", self).layout
        codes = self.codes.reshape(layout.rows, layout.cols)
        return Quantized(codes.T, self.scales.T, BLOCKS[_BLOCK_TRANSPOSES[layout.block]])

    def dequantize(self, dtype: DTypeLike = "float32") -> jax.Array:
        """The real values. This is ordinary JAX, so XLA can fuse it into what reads them."""
        layout = operand_of("the array", self).layout
        scales = self.scales
        for axis, size in enumerate(_BLOCK_SIZES[layout.block]):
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
    grid = scales_shape(*matrix_shape(shape), block)
    if array.scales.shape != grid or array.scales.dtype != FLOAT32:
        raise Error(
            f"{name}'s scales are {array.scales.dtype}{list(array.scales.shape)}, but codes of "
            f"{list(shape)} in {array.block} blocks need float32{list(grid)}"
        )
    return Operand(dense_fp8(shape, format, block).layout)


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
    if block in (_abi.BLOCK_COLUMN, _abi.BLOCK_128X1):
        # These suit only matmul's b, which is read by columns, so write them that way at once.
        across = _BLOCK_TRANSPOSES[block]
        out = dense_fp8(matrix_shape(x.shape)[::-1], recipe.format, across)
        _, (codes, scales), amax = run_quantize(recipe, state, x, None, out)
        return Quantized(codes.T.reshape(x.shape), scales.T, BLOCKS[block]), amax
    out = dense_fp8(x.shape, recipe.format, block)
    (codes, scales), _, amax = run_quantize(recipe, state, x, out, None)
    return Quantized(codes, scales, BLOCKS[block]), amax
