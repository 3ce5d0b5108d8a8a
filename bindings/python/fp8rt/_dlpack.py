"""Reads and makes DLPack capsules."""

import ctypes
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ._dtypes import DTYPES, NUMPY_DTYPES

_DEVICE_TYPES = {"cpu": 1, "cuda": 2, "hip": 10}
# Pinned memory counts as the CPU's, and managed memory as its GPU's.
_KINDS = {1: "cpu", 2: "cuda", 3: "cpu", 10: "hip", 11: "cpu", 13: "cuda"}
_DTYPE_CODES = {
    (traits.dlpack_code, 8 * NUMPY_DTYPES[code].itemsize, 1): code
    for code, traits in DTYPES.items()
}
# DLManagedTensorVersioned has a version, a manager, a deleter and flags before its tensor.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def _tensor_of(capsule: object) -> _Tensor:
    name = _capsule_name(capsule)
    return _Tensor.from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name])


def device_of(device: str) -> tuple[int, int]:
    kind, _, index = device.partition(":")
    return _DEVICE_TYPES[kind], int(index or 0)


class Buffer(NamedTuple):
    device: str
    dtype: int | None
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int
    is_writable: bool


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    sizes = [max(size, 1) for size in shape]
    return tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(shape)))


def read(capsule: object) -> Buffer:
    """The capsule stays unconsumed, and so owns the memory."""
    tensor = _tensor_of(capsule)
    if (kind := _KINDS.get(tensor.device_type)) is None:
        raise BufferError(f"its DLPack device type is {tensor.device_type}")
    shape = tuple(tensor.shape[: tensor.ndim])
    # The flags say that it is read-only or a copy. Without them, it may be either.
    has_flags = _TENSOR_OFFSETS[_capsule_name(capsule)] > 0
    return Buffer(
        kind if kind == "cpu" else f"{kind}:{tensor.device_id}",
        _DTYPE_CODES.get((tensor.code, tensor.bits, tensor.lanes)),
        shape,
        tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape),
        tensor.data + tensor.byte_offset,
        has_flags and not ctypes.c_uint64.from_address(ctypes.addressof(tensor) - 8).value & 3,
    )


def view_bits(owner: object, buffer: Buffer) -> np.ndarray[Any, Any]:
    """NumPy's view of the memory as unsigned integers, which keeps `owner` alive."""
    assert buffer.dtype is not None
    size = NUMPY_DTYPES[buffer.dtype].itemsize
    interface = {
        "version": 3,
        "typestr": f"=u{size}",
        "shape": buffer.shape,
        "strides": tuple(stride * size for stride in buffer.strides),
        # NumPy takes a null address for a mistake, even without elements.
        "data": (buffer.address or size, not buffer.is_writable),
    }
    return np.asarray(SimpleNamespace(owner=owner, __array_interface__=interface))


def export(owner: object, buffer: Buffer, **options: Any) -> object:
    """A capsule that keeps `owner` alive.

    Consumers call the deleter from any thread, even while Python exits, which a ctypes callback
    would not survive. So NumPy makes the capsule, over memory that it never reads, and we correct
    the device and the dtype.
    """
    assert buffer.dtype is not None
    capsule = view_bits(owner, buffer).__dlpack__(**options)
    tensor = _tensor_of(capsule)
    tensor.device_type, tensor.device_id = device_of(buffer.device)
    tensor.code = DTYPES[buffer.dtype].dlpack_code
    return capsule
