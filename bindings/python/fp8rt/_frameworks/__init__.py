"""Recognizes users' arrays. A framework's module is imported only once one of its arrays is met."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _abi
from .._arguments import DTYPE_NAMES, FLOATS, NUMPY_CODES, AnyArray, refuse
from .._array import Array, array_place
from .._errors import Error, Status
from .._matrix import Layout, Matrix, folded_layout
from .._place import HOST, Host, Place, Strided, download, element_strides
from .._streams import recordings

# The classes of each framework's arrays. Its reader is in the module named after it.
_CLASSES = {"torch": ["Tensor"], "jax": ["Array", "core.Tracer"], "cupy": ["ndarray"]}
_HOST_VALUES = (list, tuple, int, float, np.generic)


def _read_numpy(array: Host) -> Strided:
    address, dtype = array.ctypes.data, NUMPY_CODES.get(array.dtype)
    strides = element_strides(array, address) if dtype else None
    return HOST, dtype, array.shape, strides, address, array, array.flags.writeable


_readers: dict[type, Callable[[Any], Strided]] = {np.ndarray: _read_numpy}


def _find_reader(name: str, array: object) -> Callable[[Any], Strided]:
    if isinstance(array, np.ndarray) and not hasattr(array, "mask"):
        return _read_numpy
    for framework, paths in _CLASSES.items():
        for path in paths:
            kind: Any = sys.modules.get(framework)
            for attribute in path.split("."):
                kind = getattr(kind, attribute, None)
            if kind is not None and isinstance(array, kind):
                module = importlib.import_module(f"._{framework}", __name__)
                return _readers.setdefault(type(array), module.read)
    raise Error(
        f"{name} is of type {type(array).__name__}, but must be an array of NumPy, PyTorch, JAX or "
        "CuPy, or an fp8rt.Array"
    )


def place_of(framework: str, device: str) -> Place:
    """The place that `Place.framework` and `Place.device` name."""
    if framework == "fp8rt":
        return array_place(device)
    if framework == HOST.framework:
        return HOST
    module = {"PyTorch": "._torch", "JAX": "._jax", "CuPy": "._cupy"}[framework]
    place: Place = importlib.import_module(module, __name__).place_on(device)
    return place


def _host_floats(name: str, values: object) -> Host:
    try:
        host = np.asarray(values)
    except (TypeError, ValueError, RuntimeError):
        host = np.asarray(None)
    if host.dtype.kind not in "fiu" and host.dtype not in NUMPY_CODES:
        raise refuse(name, values, "an array, a number, or evenly nested lists of numbers")
    with np.errstate(over="ignore"):
        return host.astype(np.float32)


def as_matrix(name: str, array: AnyArray, column: bool = False) -> Matrix:
    """Borrows an array, or a copy if no two strides describe it. `column` adds a dimension of 1."""
    reader = _readers.get(type(array))
    if reader is None:
        if type(array) is Matrix:  # Read already, in order to look for a shortcut.
            return array
        if isinstance(array, Array):
            return _as_column(name, array._matrix) if column else array._matrix
        if isinstance(array, _HOST_VALUES):
            array = _host_floats(name, array)
        reader = _find_reader(name, array)
    try:
        place, dtype, shape, strides, address, owner, writable = reader(array)
    except (BufferError, RuntimeError) as problem:
        raise Error(f"{name} cannot be used: {problem}", Status.UNSUPPORTED) from problem
    if dtype is None:
        raise Error(
            f"{name} has dtype {array.dtype}, but fp8rt takes values as float32, float16 or "
            "bfloat16, and codes as FP8 or uint8; convert it first"
        )
    if strides is not None:
        layout = (
            folded_layout(dtype, (*shape, 1), (*strides, 1))
            if column
            else folded_layout(dtype, shape, strides)
        )
        if layout is not None:
            return Matrix(place, shape, layout, address, 0, owner, writable)
    if (place.device, place.stream()) in recordings:
        raise Error(f"{name} needs a copy to fold into rows, and a graph cannot record that")
    is_torch = hasattr(array, "new_empty")
    copy = array.new_empty(shape).copy_(array) if is_torch else array.copy(order="C")
    matrix = as_matrix(name, copy, column)
    matrix.writable = writable
    return matrix


def _as_column(name: str, matrix: Matrix) -> Matrix:
    dtype, rows, cols, row_stride, col_stride, *_ = matrix.layout
    layout = folded_layout(dtype, (rows, cols, 1), (row_stride, col_stride, 1))
    if layout is None:
        raise Error(f"{name} is a transposed view, but must be row-major here")
    return matrix.view(matrix.shape, layout)


def as_floats(name: str, array: AnyArray) -> Matrix:
    matrix = as_matrix(name, array)
    if matrix.layout.dtype > _abi.BFLOAT16:
        found = DTYPE_NAMES[matrix.layout.dtype]
        raise Error(
            f"{name} has dtype {found}, but must be one of {', '.join(FLOATS)}; "
            "fp8rt.from_codes takes what is already FP8"
        )
    return matrix


def as_operand(name: str, array: AnyArray, place: Place) -> Matrix:
    """Floats that accompany an input. Numbers and lists go to its device."""
    if isinstance(array, _HOST_VALUES):
        return place.from_host(_host_floats(name, array))
    return as_floats(name, array)


def as_float32(name: str, array: AnyArray, place: Place) -> Matrix:
    """Scales or amaxes as float32 in `place`, borrowed if they are that already."""
    if isinstance(array, np.ndarray) and array.dtype == np.float64:
        array = _host_floats(name, array)
    matrix = as_floats(name, array)
    if matrix.layout.dtype != _abi.FLOAT32 or (
        matrix.place is not place and not isinstance(array, Array)
    ):
        matrix = place.from_host(download(matrix).astype(np.float32))
    return matrix


def shaped(name: str, matrix: Matrix, shape: tuple[int, int]) -> Matrix:
    """The matrix in that shape, where a vector may stand for a column."""
    _, rows, cols, _, col_stride, *_ = matrix.layout
    if (rows, cols) == shape:
        return matrix
    if len(matrix.shape) == 1 and (cols, rows) == shape:
        return matrix.view(shape, Layout(_abi.FLOAT32, cols, 1, col_stride, 1))
    raise Error(f"{name} has shape {list(matrix.shape)}, but must have shape {list(shape)}")


def as_writable(name: str, array: AnyArray, column: bool = False) -> Matrix:
    if isinstance(array, _HOST_VALUES):
        raise refuse(name, array, "an array")
    matrix = as_matrix(name, array, column)
    if not matrix.writable:
        raise Error(
            f"{name} cannot be written: it is a JAX array, read-only, or recorded by autograd"
        )
    return matrix


def as_output(name: str, array: AnyArray, shape: tuple[int, ...], column: bool = False) -> Matrix:
    matrix = as_writable(name, array, column)
    if matrix.shape != shape:
        raise Error(f"{name} has shape {list(matrix.shape)}, but the result has {list(shape)}")
    return matrix


def deliver(matrix: Matrix, out: AnyArray) -> AnyArray:
    """The result for the user, copied back if `out` could not be written in place."""
    if out is None:
        return matrix.place.publish(matrix.owner)
    if matrix.owner is out:
        matrix.place.mark_written(out)
    elif not isinstance(out, Array):
        try:
            out[...] = matrix.owner
        except RuntimeError as problem:
            raise Error(f"out cannot be written: {problem}") from problem
    return out
