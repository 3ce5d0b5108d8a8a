"""Checks users' arrays, and lays out the tensors that custom calls read and write."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import _abi
from .._arguments import AnyArray, DTypeLike, dtype_code
from .._dtypes import FLOATS, MX_BLOCKS, NUMPY_CODES, NUMPY_DTYPES
from .._errors import Error, Status
from .._matrix import SINGLE, Layout, Stacking, aligned_layout, aligned_stack, dense_layout

FLOAT32, BYTES = NUMPY_DTYPES[_abi.FLOAT32], NUMPY_DTYPES[_abi.UINT8]
_ARRAYS = (jax.Array, np.ndarray, np.generic)


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Operand(NamedTuple):
    """A matrix that a call reads or, if it has `results`, writes: values, then any scales."""

    layout: Layout
    results: tuple[ArrayType, ...] = ()
    stacking: Stacking = SINGLE

    @property
    def fields(self) -> dict[str, int]:
        """Those of `fp8rt_tensor_desc`."""
        return self.layout._asdict() | (self.stacking.fields() if self.stacking != SINGLE else {})

    @property
    def to_read(self) -> "Operand":
        return self._replace(results=())

    @property
    def block_shape(self) -> tuple[int, int]:
        """The rows and columns under one scale, where 0 is all of them."""
        return self.layout.block_traits[1:3]

    @property
    def is_mx(self) -> bool:
        return self.layout.block in MX_BLOCKS

    @property
    def scales(self) -> ArrayType:
        """MXFP8's are plain bytes, which XLA never widens and `jax_debug_nans` ignores."""
        return ArrayType(self.layout.scales_shape, BYTES if self.is_mx else FLOAT32)

    @property
    def T(self) -> "Operand":  # noqa: N802
        """The same memory, read as the transposed matrix."""
        return self._replace(layout=self.layout.transposed())


def check_array(name: str, value: object) -> None:
    if not isinstance(value, _ARRAYS):
        raise Error(f"{name} is of type {type(value).__name__}, but must be an array")
    if any(map(jax.export.is_symbolic_dim, value.shape)):
        raise Error(
            f"{name} has the symbolic shape {list(value.shape)}, but kernels are chosen by size; "
            "export one function for each",
            Status.UNSUPPORTED,
        )


def floats(name: str, value: AnyArray, *, or_scalar: bool = False) -> jax.Array:
    if not isinstance(value, _ARRAYS):
        if hasattr(value, "__jax_array__") or hasattr(value, "__cuda_array_interface__"):
            value = jnp.asarray(value)
        elif hasattr(value, "__dlpack__"):
            value = jnp.from_dlpack(value)
    check_array(name, value)
    array = jnp.asarray(value)
    dtype_code(f"{name}'s dtype", array.dtype, FLOATS)
    if array.ndim == 0 and not or_scalar:
        raise Error(f"{name} is a scalar, but must have at least one dimension")
    return array


def checked_bias(bias: AnyArray, columns: int, name: str = "bias") -> jax.Array | None:
    if bias is not None and (bias := floats(name, bias)).shape != (columns,):
        raise Error(f"{name} is {list(bias.shape)}, but must be [{columns}], one for each column")
    return bias


def float_dtype(name: str, value: DTypeLike) -> np.dtype[Any]:
    return NUMPY_DTYPES[dtype_code(name, value, FLOATS)]


def reading(array: AnyArray) -> Operand:
    return Operand(dense_layout(NUMPY_CODES[array.dtype], array.shape))


def writing(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Operand:
    return Operand(dense_layout(NUMPY_CODES[dtype], shape), (ArrayType(shape, dtype),))


def stack_of(dense: Operand, shape: tuple[int, ...]) -> Operand:
    """The view of a dense array [G, rows, cols] in which each matrix is its own."""
    count, rows, cols = shape
    stacking = Stacking(count, rows * cols) if count > 1 else SINGLE
    return dense._replace(layout=dense.layout._replace(rows=rows), stacking=stacking)


def dense_fp8(shape: tuple[int, ...], format: int, block: int) -> Operand:
    """Codes and scales as users see them."""
    layout = dense_layout(format, shape)._replace(block=block)
    scales = Operand(layout).scales
    layout = layout._replace(scales_row_stride=scales.shape[1], scales_col_stride=1)
    return Operand(layout, (ArrayType(shape, NUMPY_DTYPES[format]), scales))


def aligned_fp8(shape: tuple[int, int], format: int, block: int) -> Operand:
    """Codes and scales as kernels read them fastest.

    The codes are plain bytes, which XLA moves through a scan without widening them.
    """
    layout, offset, size = aligned_layout(format, shape, block)
    dtype = Operand(layout).scales.dtype
    scales = ArrayType(((size - offset) // dtype.itemsize,), dtype)
    return Operand(layout, (ArrayType((layout.rows, layout.row_stride), BYTES), scales))


def grouped_fp8(shape: tuple[int, int], format: int, block: int, like: Stacking) -> Operand:
    """The same for grouped rows, a stack or a padded transpose.

    The scales are plain bytes too: unused ones hold anything, which `jax_debug_nans` would report.
    """
    layout, offset, size, stacking = aligned_stack(
        format, shape, block, _abi.LAYOUT_ROW_MAJOR, like
    )
    shapes = (like.matrices, layout.rows, layout.row_stride), (size - offset,)
    return Operand(layout, tuple(ArrayType(it, BYTES) for it in shapes), stacking)
