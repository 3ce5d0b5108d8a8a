"""The array library that makes a benchmark's data and checks its answers.

NumPy serves every device, through uploads and downloads. PyTorch does the same work on the GPU
itself, which is far quicker. FP8 codes are uint8 in both.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import ml_dtypes
import numpy as np

from .cases import LARGEST
from .device import Device

Array = Any
E4M3_MAX = LARGEST["e4m3fn"]
# These bytes are NaN in every dtype that a benchmark writes.
POISON = 0xFF


@dataclass(frozen=True)
class Buffer:
    """Bytes on the device."""

    address: int
    nbytes: int
    owner: Any


class Arrays(Protocol):
    def normal(self, shape: tuple[int, int], seed: int) -> Array: ...
    def from_numpy(self, values: Array) -> Array: ...
    def cast(self, values: Array, dtype: str) -> Array: ...
    def to_numpy(self, values: Array) -> Array: ...
    def encode(self, values: Array, format: str) -> Array: ...
    def decode(self, codes: Array, format: str) -> Array: ...
    def as_bytes(self, fp8: Array) -> Array: ...
    def amax(self, values: Array, axes: tuple[int, ...]) -> Array: ...
    def all_finite(self, values: Array) -> bool: ...
    def zero_bytes(self, count: int) -> Array: ...

    def view(
        self, image: Array, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Array:
        """Bytes seen as an array, with strides that count elements."""

    def publish(self, image: Array) -> Buffer: ...
    def fetch(self, buffer: Buffer) -> Array: ...
    def poison(self, buffer: Buffer) -> None: ...

    def release(self) -> None:
        """Gives back memory that a finished problem left in a pool."""


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


class NumpyArrays:
    def __init__(self, device: Device) -> None:
        self._device = device

    def normal(self, shape: tuple[int, int], seed: int) -> Array:
        return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)

    def from_numpy(self, values: Array) -> Array:
        return values

    def cast(self, values: Array, dtype: str) -> Array:
        return values.astype(numpy_dtype(dtype), copy=False)

    def to_numpy(self, values: Array) -> Array:
        return values

    def encode(self, values: Array, format: str) -> Array:
        return self.as_bytes(values.astype(getattr(ml_dtypes, f"float8_{format}")))

    def decode(self, codes: Array, format: str) -> Array:
        every_code = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, f"float8_{format}"))
        return every_code.astype(np.float32)[codes]

    def as_bytes(self, fp8: Array) -> Array:
        return fp8.view(np.uint8)

    def amax(self, values: Array, axes: tuple[int, ...]) -> Array:
        return values.max(axes)

    def all_finite(self, values: Array) -> bool:
        return bool(np.isfinite(values).all())

    def zero_bytes(self, count: int) -> Array:
        return np.zeros(count, np.uint8)

    def view(
        self, image: Array, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Array:
        element = numpy_dtype(dtype)
        return np.ndarray(shape, element, image, 0, [step * element.itemsize for step in strides])

    def publish(self, image: Array) -> Buffer:
        tensor, address = self._device.allocate(image.size)
        self._device.upload(tensor, image)
        return Buffer(address, image.size, tensor)

    def fetch(self, buffer: Buffer) -> Array:
        image = np.empty(buffer.nbytes, np.uint8)
        self._device.download(buffer.owner, image)
        return image

    def poison(self, buffer: Buffer) -> None:
        self._device.upload(buffer.owner, np.full(buffer.nbytes, POISON, np.uint8))

    def release(self) -> None:
        pass


class TorchArrays:
    """On a GPU, PyTorch's current stream becomes the device's, so that all work is in order."""

    def __init__(self, device: Device, torch: Any) -> None:
        self.torch = torch
        self.place = torch.device(device.label.replace("hip", "cuda"))
        if device.is_gpu:
            torch.cuda.set_device(self.place)
            self._stream = torch.cuda.Stream()
            torch.cuda.set_stream(self._stream)
            device.stream = self._stream.cuda_stream

    def normal(self, shape: tuple[int, int], seed: int) -> Array:
        generator = self.torch.Generator(self.place).manual_seed(seed)
        return self.torch.randn(shape, generator=generator, device=self.place)

    def from_numpy(self, values: Array) -> Array:
        return self.torch.from_numpy(values).to(self.place)

    def cast(self, values: Array, dtype: str) -> Array:
        return values.to(getattr(self.torch, dtype))

    def to_numpy(self, values: Array) -> Array:
        return values.cpu().numpy()

    def encode(self, values: Array, format: str) -> Array:
        return self.as_bytes(values.to(getattr(self.torch, f"float8_{format}")))

    def decode(self, codes: Array, format: str) -> Array:
        return codes.view(getattr(self.torch, f"float8_{format}")).float()

    def as_bytes(self, fp8: Array) -> Array:
        return fp8.view(self.torch.uint8)

    def amax(self, values: Array, axes: tuple[int, ...]) -> Array:
        return values.amax(axes)

    def all_finite(self, values: Array) -> bool:
        return bool(values.isfinite().all())

    def zero_bytes(self, count: int) -> Array:
        return self.torch.zeros(count, dtype=self.torch.uint8, device=self.place)

    def view(
        self, image: Array, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Array:
        return image.view(getattr(self.torch, dtype)).as_strided(shape, strides)

    def publish(self, image: Array) -> Buffer:
        return Buffer(image.data_ptr(), image.numel(), image)

    def fetch(self, buffer: Buffer) -> Array:
        return buffer.owner

    def poison(self, buffer: Buffer) -> None:
        buffer.owner.fill_(POISON)

    def release(self) -> None:
        if self.place.type == "cuda":
            self.torch.cuda.empty_cache()

    def capture(self, calls: Callable[[], None]) -> Callable[[], None]:
        """Records PyTorch's calls in a graph of its own, which its allocator must know of."""
        graph = self.torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            calls()
        finally:
            graph.capture_end()
        return graph.replay  # type: ignore[no-any-return]
