"""Recognizes users' arrays. A framework's module is imported only once one of its arrays is met.

Each module has `read`, which checks an array and gives all that a `Matrix` needs. One whose arrays
can take the cached path also has `sign`, which checks nothing.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _abi
from .._arguments import AnyArray, refuse
from .._array import HOST, Array, Host, array_place, download, from_host
from .._dtypes import DTYPE_NAMES, FLOATS, NUMPY_CODES
from .._errors import Error, Status
from .._matrix import Layout, Matrix, Memory, Place, Stacking, Wrapper, folded_layout
from .._streams import recordings
from . import _foreign, _numpy

# The classes of each framework's arrays.
_CLASSES = {"torch": ["Tensor"], "jax": ["Array", "core.Tracer"], "cupy": ["ndarray"]}
_HOST_VALUES = (list, tuple, int, float, np.generic)


def sign_matrix(matrix: Matrix, addresses: list[int]) -> tuple[Any, ...]:
    place, address, memory = matrix.place, matrix.address, matrix.owner
    addresses.append(address)
    form = matrix.shape, matrix.layout, matrix.stacking
    signature = place, form, address % place.alignment, matrix.read_only
    if not isinstance(memory, Memory):
        return signature
    addresses.append(matrix.scales)
    is_tracked = memory.origin is not None and place.is_tracked(memory.origin)
    return (*signature, matrix.scales % place.alignment, is_tracked)


# By an operand's type, a function that appends its addresses to a list and gives its signature:
# its place, and then all the metadata that a call's checks and its workspace depend on.
signers: dict[type, Callable[[Any, list[int]], tuple[Any, ...]]] = {Matrix: sign_matrix}


def _module_of(name: str, array: object) -> Any:
    if isinstance(array, np.ndarray) and not hasattr(array, "mask"):
        return _numpy
    for framework, paths in _CLASSES.items():
        for path in paths:
            kind: Any = sys.modules.get(framework)
            for attribute in path.split("."):
                kind = getattr(kind, attribute, None)
            if kind is not None and isinstance(array, kind):
                return importlib.import_module(f"._{framework}", __name__)
    if _foreign.is_array(array):
        return _foreign
    raise Error(
        f"{name} is of type {type(array).__name__}, but must be an array without a mask that has "
        "__dlpack__ or __cuda_array_interface__"
    )


def place_of(framework: str, device: str) -> Place:
    """The place that `Place.framework` and `Place.device` name."""
    if framework in ("fp8rt", HOST.framework):
        return array_place(device) if framework == "fp8rt" else HOST
    module = {"PyTorch": "._torch", "JAX": "._jax", "CuPy": "._cupy"}[framework]
    place: Place = importlib.import_module(module, __name__).place_on(device)
    return place


def _host_floats(name: str, values: object, place: Place) -> Matrix:
    try:
        host = np.asarray(values)
    except (TypeError, ValueError, RuntimeError):
        host = np.asarray(None)
    if host.dtype.kind not in "fiu" and host.dtype not in NUMPY_CODES:
        raise refuse(name, values, "an array, a number, or evenly nested lists of numbers")
    with np.errstate(over="ignore"):
        matrix = from_host(place, host.astype(np.float32))
    matrix.original = values
    return matrix


def _unwrap(wrapper: Wrapper) -> Matrix:
    signers.setdefault(type(wrapper), lambda it, addresses: sign_matrix(it._matrix, addresses))
    return wrapper._matrix


def as_matrix(
    name: str, array: AnyArray, place: Place | None = None, may_stack: bool = False
) -> Matrix:
    """Borrows an array, or a copy if no two strides describe it. Numbers go to `place`."""
    if isinstance(array, Array):
        return _unwrap(array)
    if isinstance(array, _HOST_VALUES):
        return _host_floats(name, array, place or HOST)
    module = _module_of(name, array)
    try:
        place, dtype, shape, strides, address, owner, read_only = module.read(array)
    except (BufferError, RuntimeError) as problem:
        raise Error(f"{name} cannot be used: {problem}", Status.UNSUPPORTED) from problem
    if dtype is None:
        raise Error(
            f"{name} has dtype {getattr(array, 'dtype', 'unknown')}, but fp8rt takes values as "
            "float32, float16 or bfloat16, codes as FP8 or uint8, and indices as int32 or "
            "int64; convert it first"
        )
    if hasattr(module, "sign"):
        signers[type(array)] = module.sign
    if strides is not None and (layout := folded_layout(dtype, shape, strides)):
        return Matrix(place, shape, layout, address, 0, owner, read_only)
    if strides is not None and may_stack and len(shape) == 3:
        layout, stacking = Layout(dtype, *shape[1:], *strides[1:]), Stacking(shape[0], strides[0])
        return Matrix(place, shape, layout, address, 0, owner, read_only, stacking)
    if (place.device, place.stream()) in recordings:
        raise Error(f"{name} needs a copy to fold into rows, and a graph cannot record that")
    matrix = as_matrix(name, place.copy(owner))
    matrix.original, matrix.read_only = owner, read_only
    return matrix


def as_floats(
    name: str, array: AnyArray, place: Place | None = None, may_stack: bool = False
) -> Matrix:
    matrix = as_matrix(name, array, place, may_stack)
    if (found := DTYPE_NAMES[matrix.layout.dtype]) not in FLOATS:
        raise Error(
            f"{name} has dtype {found}, but must be one of {', '.join(FLOATS)}; "
            "fp8rt.from_codes takes what is already FP8"
        )
    return matrix


def as_float32(name: str, array: AnyArray, place: Place) -> Matrix:
    """Scales or amaxes as float32 in `place`, borrowed if they are that already."""
    if isinstance(array, np.ndarray) and array.dtype == np.float64:
        return _host_floats(name, array, place)
    matrix = as_floats(name, array, place)
    if matrix.layout.dtype == _abi.FLOAT32 and (matrix.place is place or isinstance(array, Array)):
        return matrix
    values: Host = download(matrix)
    return _host_floats(name, values, place)


def as_indices(name: str, array: AnyArray, place: Place | None = None) -> Matrix:
    """Offsets or ids. Lists go to `place`, as int32."""
    if not isinstance(array, _HOST_VALUES):
        return as_matrix(name, array, place)
    try:
        host = np.asarray(array)
    except (TypeError, ValueError, RuntimeError):
        host = np.asarray(None)
    if host.dtype.kind not in "iu" or (host != host.astype(np.int32)).any():
        raise refuse(name, array, "an array, or evenly nested lists of 32-bit integers")
    matrix = from_host(place or HOST, host.astype(np.int32))
    matrix.original = array
    return matrix


def _is_quantized(value: object) -> bool:
    return isinstance(value, Wrapper) and isinstance(value._matrix.owner, Memory)


def as_quantized(name: str, value: Any, place: Place | None = None) -> Matrix:
    if not _is_quantized(value):
        raise Error(
            f"{name} is of type {type(value).__name__}, but must be an fp8rt.Quantized; make one "
            "with fp8rt.quantize or fp8rt.from_codes"
        )
    return _unwrap(value)


def as_floats_or_quantized(name: str, value: Any, place: Place | None = None) -> Matrix:
    return _unwrap(value) if _is_quantized(value) else as_floats(name, value, place)


def as_output(name: str, value: Any, place: Place | None = None) -> Matrix:
    if isinstance(value, _HOST_VALUES):
        raise refuse(name, value, "an array")
    return as_floats_or_quantized(name, value)


def as_stack(name: str, value: Any, place: Place | None = None) -> Matrix:
    return _unwrap(value) if _is_quantized(value) else as_floats(name, value, place, True)


def as_stack_output(name: str, value: Any, place: Place | None = None) -> Matrix:
    if isinstance(value, _HOST_VALUES):
        raise refuse(name, value, "an array")
    return as_stack(name, value)
