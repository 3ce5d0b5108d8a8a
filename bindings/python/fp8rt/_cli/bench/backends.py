"""The framework that makes a benchmark's data, checks its answers, and owns its stream.

NumPy serves every device, through `fp8rt.Array`. PyTorch does the same work on the GPU itself,
which is far quicker. FP8 codes are uint8 in both.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

import fp8rt

Array = Any
Call = Callable[[], object]


class NumpyBackend:
    xp: Any = np

    def __init__(self, device: str) -> None:
        self.device, self.is_gpu = device, device != "cpu"
        # A stream of the CPU serves only the context that made it, and would order nothing.
        self._stream = fp8rt.Stream(device) if self.is_gpu else None
        self.stream: AbstractContextManager[object] = self._stream or nullcontext()

    def normal(self, shape: tuple[int, int], seed: int) -> Array:
        return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)

    def full(self, shape: tuple[int, ...], value: float, dtype: str) -> Array:
        return np.full(shape, value, getattr(ml_dtypes, dtype, dtype))

    def cast(self, values: Array, dtype: str) -> Array:
        return values.astype(getattr(ml_dtypes, dtype, dtype), copy=False)

    def decode(self, codes: Array, format: str) -> Array:
        every_code = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, f"float8_{format}"))
        return every_code.astype(np.float32)[codes]

    def from_numpy(self, values: Array) -> Array:
        return values

    to_numpy = from_numpy

    def upload(self, values: Array) -> Array:
        """A dense copy that fp8rt can use on the device."""
        return fp8rt.Array.from_numpy(values, self.device)

    def download(self, array: Array) -> Array:
        return array.numpy()

    def poison(self, array: Array) -> None:
        array.upload(np.full(array.shape, np.nan, array.dtype))

    def capture(self, calls: Call) -> Call:
        # The recording's stream is the current context's, which may not be the run's own.
        with fp8rt.Graph(fp8rt.Stream(self.device)) as graph:
            calls()
        return partial(graph.launch, self._stream)

    def event(self) -> Any:
        return fp8rt.Event(self.device).record()

    def elapsed(self, start: Any, end: Any) -> float:
        return float(start.seconds_until(end))

    def synchronize(self) -> None:
        fp8rt.synchronize(self.device)

    def release(self) -> None:
        """Gives back memory that a finished problem left in a pool."""


class TorchBackend:
    def __init__(self, device: str, torch: Any) -> None:
        self.xp, self.device, self.is_gpu = torch, device, device != "cpu"
        self.place = torch.device(device.replace("hip", "cuda"))
        self.stream: AbstractContextManager[object] = nullcontext()
        if self.is_gpu:
            torch.cuda.set_device(self.place)
            # Graphs cannot be captured on the default stream.
            self.stream = torch.cuda.stream(torch.cuda.Stream())

    def normal(self, shape: tuple[int, int], seed: int) -> Array:
        generator = self.xp.Generator(self.place).manual_seed(seed)
        return self.xp.randn(shape, generator=generator, device=self.place)

    def full(self, shape: tuple[int, ...], value: float, dtype: str) -> Array:
        return self.xp.full(shape, value, dtype=getattr(self.xp, dtype), device=self.place)

    def cast(self, values: Array, dtype: str) -> Array:
        return values.to(getattr(self.xp, dtype))

    def decode(self, codes: Array, format: str) -> Array:
        return codes.view(getattr(self.xp, f"float8_{format}")).float()

    def from_numpy(self, values: Array) -> Array:
        return self.xp.from_numpy(values).to(self.place)

    def to_numpy(self, values: Array) -> Array:
        return values.cpu().numpy()

    def upload(self, values: Array) -> Array:
        return values.clone(memory_format=self.xp.contiguous_format)

    def download(self, array: Array) -> Array:
        return array

    def poison(self, array: Array) -> None:
        array.fill_(np.nan)

    def capture(self, calls: Call) -> Any:
        graph = self.xp.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            calls()
        finally:
            graph.capture_end()
        return graph.replay

    def event(self) -> Any:
        event = self.xp.cuda.Event(enable_timing=True)
        event.record()
        return event

    def elapsed(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end)) / 1e3

    def synchronize(self) -> None:
        if self.is_gpu:
            self.xp.cuda.current_stream().synchronize()

    def release(self) -> None:
        if self.is_gpu:
            self.xp.cuda.empty_cache()


Backend: TypeAlias = NumpyBackend | TorchBackend
