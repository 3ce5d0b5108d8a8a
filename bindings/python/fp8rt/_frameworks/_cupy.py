"""CuPy arrays, on CuPy's current stream and in its memory pool."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import cupy

from .._array import HOST
from .._dtypes import NUMPY_CODES, NUMPY_DTYPES
from .._matrix import Memory, Place
from ._numpy import Strided, element_strides

_GPU = "hip" if cupy.cuda.runtime.is_hip else "cuda"


class _Memory(Memory):
    """The pool reuses freed memory on the stream that allocated it, which must wait for others."""

    def __init__(self, place: Any, arrays: tuple[Any, ...], streams: set[int]) -> None:
        super().__init__(place, arrays, streams)
        self.index, self.process = place.index, os.getpid()
        self.home = cupy.cuda.get_current_stream(self.index)
        self.visited: list[Any] = []

    def share(self) -> None:
        if (stream := cupy.cuda.get_current_stream(self.index)).ptr != self.home.ptr:
            self.visited.append(stream)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not self.visited or exiting() or os.getpid() != self.process:
            return
        # Asking about the default stream fails while a blocking stream captures.
        with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError), cupy.cuda.Device(self.index):
            for stream in self.visited:
                if not (stream.is_capturing() or self.home.is_capturing()):
                    self.home.wait_event(stream.record())


class _Gpu(Place):
    framework = "CuPy"
    memory = _Memory
    lends_workspace = True
    address_of = staticmethod(lambda array: array.data.ptr)

    def __init__(self, index: int) -> None:
        super().__init__(f"{_GPU}:{index}")
        self.index = index

    def allocator(self) -> Callable[..., Any]:
        return self._empty

    def _empty(self, shape: tuple[int, ...], dtype: int) -> Any:
        with cupy.cuda.Device(self.index):
            return cupy.empty(shape, NUMPY_DTYPES[dtype])

    def on(self, device: str) -> Place:
        return place_on(device)

    def stream(self) -> int:
        return int(cupy.cuda.get_current_stream(self.index).ptr)

    def is_capturing(self) -> bool:
        stream = cupy.cuda.get_current_stream(self.index)
        return bool(stream.ptr and stream.is_capturing())


_place = functools.cache(_Gpu)


def place_on(device: str) -> Place:
    return HOST if device == "cpu" else _place(int(device.partition(":")[2]))


def sign(array: Any, addresses: list[int]) -> tuple[Any, ...]:
    addresses.append(address := array.data.ptr)
    # An array without elements has no memory, and so no device.
    place = _place(array.device.id if address else cupy.cuda.runtime.getDevice())
    return place, array.shape, array.strides, array.dtype, address % place.alignment


def read(array: Any) -> Strided:
    place, address = sign(array, [])[0], array.data.ptr
    strides = element_strides(array.strides, array.itemsize, address)
    return place, NUMPY_CODES.get(array.dtype), array.shape, strides, address, array, ""
