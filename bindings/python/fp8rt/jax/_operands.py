"""Checks users' arrays, and lays out the tensors that custom calls read and write."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _abi
from .._arguments import FLOATS, NUMPY_CODES, NUMPY_DTYPES, AnyArray, DTypeLike, dtype_code
from .._errors import Error, Status
from .._matrix import aligned_layout, dense_layout, matrix_shape, scales_shape
from ._description import ArrayType, Operand

FLOAT32 = NUMPY_DTYPES[_abi.FLOAT32]


def check_array(name: str, value: object) -> None:
    if not isinstance(value, (jax.Array, np.ndarray, np.generic)):
        raise Error(f"{name} is of type {type(value).__name__}, but must be an array")
    if any(map(jax.export.is_symbolic_dim, value.shape)):
        raise Error(
            f"{name} has the symbolic shape {list(value.shape)}, but kernels are chosen by size; "
            "export one function for each",
            Status.UNSUPPORTED,
        )


def floats(name: str, value: AnyArray) -> jax.Array:
    check_array(name, value)
    array = jnp.asarray(value)
    dtype_code(f"{name}'s dtype", array.dtype, FLOATS)
    if array.ndim == 0:
        raise Error(f"{name} is a scalar, but must have at least one dimension")
    return array


def checked_bias(bias: AnyArray, columns: int) -> jax.Array | None:
    if bias is not None and (bias := floats("bias", bias)).shape != (columns,):
        raise Error(f"bias is {list(bias.shape)}, but must be [{columns}], one for each column")
    return bias


def float_dtype(name: str, value: DTypeLike) -> np.dtype[Any]:
    return NUMPY_DTYPES[dtype_code(name, value, FLOATS)]


def reading(array: AnyArray) -> Operand:
    return Operand(dense_layout(NUMPY_CODES[array.dtype], array.shape))


def writing(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Operand:
    return Operand(dense_layout(NUMPY_CODES[dtype], shape), (ArrayType(shape, dtype),))


def dense_fp8(shape: tuple[int, ...], format: int, block: int) -> Operand:
    """Codes and scales as users see them."""
    grid = scales_shape(*matrix_shape(shape), block)
    layout = dense_layout(format, shape)._replace(
        block=block, scales_row_stride=grid[1], scales_col_stride=1
    )
    return Operand(layout, (ArrayType(shape, NUMPY_DTYPES[format]), ArrayType(grid, FLOAT32)))


def aligned_fp8(shape: tuple[int, int], format: int, block: int) -> Operand:
    """Codes and scales as kernels read them fastest.

    The codes are plain bytes, which XLA moves through a scan without widening them.
    """
    layout = aligned_layout(format, shape, block)[0]
    down, across = scales_shape(*shape, block)
    codes = ArrayType((layout.rows, layout.row_stride), NUMPY_DTYPES[_abi.UINT8])
    return Operand(layout, (codes, ArrayType((down * across,), FLOAT32)))
