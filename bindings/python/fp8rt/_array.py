"""NumPy's arrays, and arrays in the library's own memory, so that NumPy alone can use a GPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _abi, _dlpack
from ._arguments import DTypeLike, dtype_code, refuse, shape_of
from ._context import Context, DeviceLike, context_of
from ._dtypes import NUMPY_CODES, NUMPY_DTYPES, PLAIN
from ._errors import Error, OutOfMemoryError, Status
from ._library import Handle, call, lib
from ._matrix import Matrix, Place, Wrapper, dense_layout
from ._streams import synchronize

Host: TypeAlias = NDArray[Any]


class Array(Wrapper):
    """An array of floats or integers on a device. Results of it are `Array`s too."""

    __slots__ = ()

    @staticmethod
    def empty(
        shape: int | tuple[int, ...], dtype: DTypeLike = "float32", device: DeviceLike = None
    ) -> Array:
        """An uninitialized, row-major array."""
        sizes, code = shape_of("shape", shape), dtype_code("dtype", dtype, PLAIN)
        return array_place(Context.current(device).device).empty(sizes, code)

    @staticmethod
    def from_numpy(values: Host, device: DeviceLike = None) -> Array:
        """A row-major copy on a device."""
        if not isinstance(values, np.ndarray):
            raise refuse("values", values, "a NumPy array")
        array = Array.empty(values.shape, values.dtype, device)
        array.upload(values)
        return array

    @property
    def dtype(self) -> np.dtype[Any]:
        return NUMPY_DTYPES[self._matrix.layout.dtype]

    @property
    def T(self) -> Array:  # noqa: N802
        """A view of the transpose, with leading dimensions folded."""
        return Array(self._matrix.transposed())

    def __getitem__(self, rows: slice) -> Array:
        return Array(self._matrix.sliced(rows))

    def upload(self, values: Host) -> None:
        """Overwrites the array. It waits for the current stream."""
        if not isinstance(values, np.ndarray):
            raise refuse("values", values, "a NumPy array")
        if (values.shape, values.dtype) != (self.shape, self.dtype):
            raise Error(
                f"values is {values.dtype} {list(values.shape)}, but must be like the array: "
                f"{self.dtype} {list(self.shape)}"
            )
        upload(self._matrix, values)

    def numpy(self) -> Host:
        """A copy on the host. It waits for the current stream."""
        return download(self._matrix)

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> Host:
        if copy is False:
            raise ValueError("an fp8rt.Array reaches NumPy only as a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        if self._matrix.place is NOWHERE:
            raise BufferError("a placeholder has no memory to export")
        return _dlpack.device_of(self.device)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: object = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Waits for the current stream, after which any stream may read the array."""
        moves = dl_device not in (self.__dlpack_device__(), None)
        if moves and (copy is False or dl_device != _dlpack.device_of("cpu")):
            raise BufferError("an fp8rt.Array leaves its device only for the CPU, as a copy")
        if copy or moves:
            twin = Array.from_numpy(self.numpy(), "cpu" if moves else self.device)
            return twin.__dlpack__(max_version=max_version)
        synchronize(self.device)
        matrix, shape = self._matrix, self.shape
        dtype, _, _, down, across, *_ = matrix.layout
        strides = (*(down * rows for rows in _dlpack.dense_strides(shape[:-1])), across)
        buffer = _dlpack.Buffer(
            self.device, dtype, shape, strides[: len(shape)], matrix.address, True
        )
        options = {"max_version": max_version} if max_version else {}
        return _dlpack.export(matrix, buffer, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return Array.from_numpy, (self.numpy(), self.device)

    def __repr__(self) -> str:
        return f"<fp8rt.Array {self.dtype} {list(self.shape)} on {self.device}>"


class ArrayPlace(Place):
    framework = "fp8rt"
    owned_by_library = True
    address_of = staticmethod(lambda array: array._matrix.address)

    def allocator(self) -> Callable[..., Any]:
        return array_place(self.device).empty

    def empty(self, shape: tuple[int, ...], dtype: int) -> Array:
        # At least a byte, since NumPy and DLPack take a null address for a mistake.
        size = max(math.prod(shape) * NUMPY_DTYPES[dtype].itemsize, 1)
        desc = _abi.TensorDesc(dtype=_abi.UINT8, rows=1, cols=size)
        context = context_of(self.device)
        memory = Handle(lib.tensor_destroy, lib.tensor_create, context._handle, desc)
        call(lib.tensor_describe, memory, desc)
        return Array(Matrix(self, shape, dense_layout(dtype, shape), desc.address, 0, memory))

    def on(self, device: str) -> Place:
        return HOST.on(device)


@functools.cache
def array_place(device: str) -> ArrayPlace:
    if device == "offline":
        raise Error("an offline context has no memory; plan with fp8rt.placeholder instead")
    return ArrayPlace(device)


class _Nowhere(ArrayPlace):
    """The place of placeholders, whose addresses say only how they will be aligned."""

    framework = "placeholder"

    def allocator(self) -> Callable[..., Any]:
        return lambda shape, dtype: Array(Matrix(self, shape, dense_layout(dtype, shape), 0))

    def on(self, device: str) -> Place:
        raise Error("a placeholder has no values to move")


def _empty_host(shape: tuple[int, ...], dtype: int) -> Host:
    try:
        return np.empty(shape, NUMPY_DTYPES[dtype])
    except (MemoryError, ValueError) as problem:
        raise OutOfMemoryError(str(problem), Status.OUT_OF_MEMORY) from problem


class _NumPy(Place):
    framework = "NumPy"
    address_of = staticmethod(lambda array: array.ctypes.data)

    def allocator(self) -> Callable[..., Any]:
        return _empty_host

    def on(self, device: str) -> Place:
        return self if device == "cpu" else array_place(device)


HOST = _NumPy("cpu")
NOWHERE = _Nowhere("no device")


def _transfer(function: Any, matrix: Matrix, host: Host) -> Host:
    place = matrix.place
    if place is NOWHERE:
        raise Error("a placeholder has no memory to read or write")
    tensor = matrix.wrap(context_of(place.device))
    call(function, tensor, host.ctypes.data, host.nbytes, _abi.Run(stream=place.stream()))
    return host


def upload(matrix: Matrix, host: Host) -> None:
    _transfer(lib.tensor_upload, matrix, np.ascontiguousarray(host))


def download(matrix: Matrix) -> Host:
    return _transfer(lib.tensor_download, matrix, _empty_host(matrix.shape, matrix.layout.dtype))


def from_host(place: Place, host: Host) -> Matrix:
    matrix = place.dense(host.shape, NUMPY_CODES[host.dtype])
    if place is not NOWHERE:
        upload(matrix, host)
    return matrix
