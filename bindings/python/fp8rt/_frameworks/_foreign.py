"""Any other array, through DLPack or the CUDA array interface.

Its owner may reuse the memory as soon as Python drops it, so a call on a GPU waits for its own
work. Results are NumPy's on the CPU, and `fp8rt.Array`s on a GPU.
"""

import ctypes
import functools
from typing import Any

import numpy as np

from .. import _dlpack
from .._array import HOST, ArrayPlace, download, from_host
from .._context import context_of
from .._dtypes import NUMPY_CODES, NUMPY_DTYPES
from .._library import call, lib
from .._matrix import Layout, Matrix, folded_layout
from . import _numpy

_CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9


class ForeignPlace(ArrayPlace):
    synchronous = True
    owned_by_library = False

    def stream(self) -> int:
        return 0


_place_on = functools.cache(ForeignPlace)


def is_array(value: object) -> bool:
    protocols = ("__dlpack__", "__cuda_array_interface__")
    return not isinstance(value, np.ndarray) and any(hasattr(value, each) for each in protocols)


def _read_interface(interface: dict[str, Any]) -> _dlpack.Buffer:
    (address, is_read_only), shape = interface["data"], tuple(interface["shape"])
    index, query = ctypes.c_int(), ctypes.CDLL("libcuda.so.1").cuPointerGetAttribute
    attribute = _CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    if address and query(ctypes.byref(index), attribute, ctypes.c_uint64(address)):
        raise BufferError("the CUDA driver does not know its address")
    dtype, device = np.dtype(interface["typestr"]), f"cuda:{index.value}"
    strides: tuple[int, ...] | None = _dlpack.dense_strides(shape)
    if interface.get("strides"):
        strides = _numpy.element_strides(interface["strides"], dtype.itemsize, address)
    if strides is None or interface.get("mask") is not None:
        raise BufferError("it has a mask, or its elements are not aligned to their size")
    if interface.get("stream"):
        call(lib.synchronize, context_of(device)._handle, interface["stream"])
    return _dlpack.Buffer(device, NUMPY_CODES.get(dtype), shape, strides, address, not is_read_only)


def read(array: Any) -> _numpy.Strided:
    if hasattr(array, "__dlpack__"):
        try:
            owner = array.__dlpack__(max_version=(1, 0))
        except TypeError:  # The protocol's way to find an older producer.
            owner = array.__dlpack__()
        buffer = _dlpack.read(owner)
    else:
        owner, buffer = array, _read_interface(array.__cuda_array_interface__)
    device, dtype, shape, strides, address, is_writable = buffer
    if dtype is None:
        return HOST, None, shape, None, 0, None, ""
    if device == "cpu":
        return _numpy.read(_dlpack.view_bits(owner, buffer).view(NUMPY_DTYPES[dtype]))
    place = _place_on(device)
    if folded_layout(dtype, shape, strides):
        read_only = "" if is_writable else "it is read-only"
        return place, dtype, shape, strides, address, owner, read_only

    # No framework is there to copy it, so its matrices pass through the host.
    host, layout = np.empty(shape, NUMPY_DTYPES[dtype]), Layout(dtype, *shape[-2:], *strides[-2:])
    for index in np.ndindex(shape[:-2]):
        start = address + host.itemsize * int(np.dot(index, strides[:-2]))
        host[index] = download(Matrix(place, shape[-2:], layout, start))
    copy, strides = from_host(place, host), _dlpack.dense_strides(shape)
    return place, dtype, shape, strides, copy.address, copy.owner, "its rows are unevenly spaced"
