"""PyTorch tensors, by their address and the current stream, which cost far less than DLPack."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from .._arguments import NUMPY_DTYPES, AnyArray
from .._place import Place, Strided

_DTYPES = {
    code: getattr(torch, dtype.name)
    for code, dtype in NUMPY_DTYPES.items()
    if hasattr(torch, dtype.name)
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_GPU = "hip" if torch.version.hip else "cuda"
_REMEMBERED_SHAPES = 4096


@functools.lru_cache(_REMEMBERED_SHAPES)
def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    sizes = [max(size, 1) for size in shape]
    return tuple([math.prod(sizes[axis + 1 :]) for axis in range(len(shape))])


class _Cpu(Place):
    framework = "PyTorch"
    lends_workspace = True

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self._device = torch.device(device.replace("hip", "cuda"))
        # What compiled graphs call. It skips the dispatcher, but knows only the current device.
        guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
        self._empty_strided = getattr(guards, f"_empty_strided_{self._device.type}", None)
        self._index = self._device.index
        self._current_index: Callable[[], int | None] = lambda: None

    def empty(self, shape: tuple[int, ...], dtype: int) -> tuple[Any, int]:
        if self._empty_strided and self._current_index() == self._index:
            tensor = self._empty_strided(shape, _dense_strides(shape), _DTYPES[dtype])
        else:
            tensor = torch.empty(shape, dtype=_DTYPES[dtype], device=self._device)
        return tensor, tensor.data_ptr()

    def on(self, device: str) -> Place:
        return place_on(device)

    def mark_written(self, array: AnyArray) -> None:
        # A backward pass that saved the old values then fails, instead of using the new ones.
        if not array.is_inference():
            torch.autograd.graph.increment_version(array)


class _Gpu(_Cpu):
    def __init__(self, device: str) -> None:
        super().__init__(device)
        torch.cuda.init()
        self._current_index = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
        # What compiled graphs call. The public way builds a Stream object, in microseconds.
        self._raw_stream = getattr(
            torch._C,
            "_cuda_getCurrentRawStream",
            lambda index: torch.cuda.current_stream(index).cuda_stream,
        )

    def stream(self) -> int:
        stream: int = self._raw_stream(self._index)
        return stream

    def share(self, owner: Any) -> None:
        for array in owner:
            if isinstance(array, torch.Tensor):
                array.record_stream(torch.cuda.current_stream(self._index))


@functools.cache
def _place(device: Any) -> Place:
    if device.type == "cpu":
        return _Cpu("cpu")
    if device.type == "cuda":
        return _Gpu(f"{_GPU}:{device.index}")
    raise BufferError(f"it is on the device {device}, but must be on a CPU or a GPU")


def place_on(device: str) -> Place:
    return _place(torch.device(device.replace("hip", "cuda")))


def read(tensor: Any) -> Strided:
    place = _place(tensor.device)
    if tensor.is_neg():
        raise BufferError("it is a lazily negated view; call resolve_neg() first")
    address = tensor.data_ptr()
    if not address and tensor.numel():
        raise BufferError(f"this {type(tensor).__name__} has no memory of its own")
    writable = not (tensor.requires_grad and torch.is_grad_enabled())
    # A tensor that maps a file, as transformers' weights do, may start at any byte.
    strides = None if address % 4 and address % tensor.itemsize else tensor.stride()
    return place, _CODES.get(tensor.dtype), tuple(tensor.shape), strides, address, tensor, writable
