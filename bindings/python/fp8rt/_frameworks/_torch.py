"""PyTorch tensors, by their address and the current stream, which cost far less than DLPack."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import is_grad_enabled
from torch.autograd import forward_ad

from .._arguments import AnyArray
from .._dlpack import dense_strides
from .._dtypes import NUMPY_DTYPES
from .._errors import Error, Status
from .._matrix import Memory, Place
from ._numpy import Strided

_DTYPES = {code: getattr(torch, dtype.name) for code, dtype in NUMPY_DTYPES.items()}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_GPU = "hip" if torch.version.hip else "cuda"


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Any, *sources: Any) -> Any:
        ctx.mark_dirty(result)
        ctx.is_fp8rt = True
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise Error(
            "fp8rt's functions have no derivatives; train with fp8rt.torch, or detach their inputs",
            Status.UNSUPPORTED,
        )

    jvp = backward


class _Memory(Memory):
    def _tensors(self) -> list[Any]:
        return [each for each in self.arrays if isinstance(each, torch.Tensor)]

    def share(self) -> None:
        for tensor in self._tensors():
            if tensor.is_cuda:
                tensor.record_stream(torch.cuda.current_stream(tensor.device))

    def version(self) -> int:
        return self.writes + sum(it._version for it in self._tensors() if not it.is_inference())


class _Cpu(Place):
    framework = "PyTorch"
    memory = _Memory
    lends_workspace = allocates_for_graphs = True
    address_of = staticmethod(torch.Tensor.data_ptr)

    def __init__(self, name: str, device: Any) -> None:
        super().__init__(name)
        self._device = device
        # What compiled graphs call. It skips the dispatcher, but knows only the current device.
        self._empty: Any = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")

    def request(self, shape: tuple[int, ...], dtype: int) -> tuple[Any, ...]:
        return shape, dense_strides(shape), _DTYPES[dtype]

    def allocator(self) -> Any:
        return self._empty

    def on(self, device: str) -> Place:
        return place_on(device)

    def copy(self, array: AnyArray) -> AnyArray:
        copy = torch.empty(array.shape, dtype=array.dtype, device=self._device)
        return copy.copy_(array.detach())

    def mark_written(self, array: AnyArray) -> None:
        # A backward pass that saved the old values then fails, instead of using the new ones.
        if isinstance(array, torch.Tensor) and not array.is_inference():
            torch.autograd.graph.increment_version(array)

    def is_tracked(self, array: Any) -> bool:
        return isinstance(array, torch.Tensor) and bool(
            (array.requires_grad and is_grad_enabled()) or forward_ad._current_level >= 0
        )

    def refuse_gradient(self, result: AnyArray, sources: list[AnyArray]) -> AnyArray:
        if result is None:
            result = torch.empty(0)
        elif not (isinstance(result, torch.Tensor) and result.is_floating_point()):
            return result
        elif result.grad_fn is not None:
            result.detach_()  # Or else an output that is used again would grow a chain of nodes.
        return _NoGradient.apply(result, *sources)


class _Gpu(_Cpu):
    def __init__(self, name: str, device: Any) -> None:
        super().__init__(name, device)
        torch.cuda.init()
        self._index, self._current_index = device.index, torch._C._cuda_getDevice
        self.is_capturing: Callable[[], bool] = torch.cuda.is_current_stream_capturing
        # The public way builds a Stream object, in microseconds.
        self.stream: Callable[[], int] = functools.partial(
            torch._C._cuda_getCurrentRawStream, device.index
        )

    def allocator(self) -> Any:
        return self._empty if self._current_index() == self._index else self._empty_elsewhere

    def _empty_elsewhere(self, shape: Any, strides: Any, dtype: Any) -> Any:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self._device)

    def translate(self, error: Error) -> Exception:
        # Tools that lower the batch size look for this type, or for these words.
        exhausted: Exception = torch.OutOfMemoryError(f"{_GPU.upper()} out of memory. {error}")
        return exhausted if error.status == Status.OUT_OF_MEMORY else error


@functools.cache
def place_of(device: Any) -> Place:
    if device.type not in ("cpu", "cuda"):
        raise BufferError(f"it is on the device {device}, but must be on a CPU or a GPU")
    return _Cpu("cpu", device) if device.type == "cpu" else _Gpu(f"{_GPU}:{device.index}", device)


def place_on(device: str) -> Place:
    return place_of(torch.device(device.replace("hip", "cuda")))


def sign(tensor: Any, addresses: list[int]) -> tuple[Any, ...]:
    addresses.append(address := tensor.data_ptr())
    place = place_of(tensor.device)
    return (
        place,
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        address % place.alignment if address else None,
        tensor.is_neg(),
        (tensor.requires_grad and is_grad_enabled()) or forward_ad._current_level >= 0,
    )


def read(tensor: Any) -> Strided:
    if not torch._C._has_storage(tensor):
        raise BufferError(
            "it is sparse, or batched as by vmap, is_grads_batched or vectorize; make it dense, "
            "or loop over the batch"
        )
    place, address = place_of(tensor.device), tensor.data_ptr()
    if torch.jit.is_tracing():
        raise BufferError("torch.jit.trace cannot record fp8rt's functions")
    # Autograd makes tensors that are zero or negated in name only.
    is_lazy = tensor.is_neg() or tensor._is_zerotensor()
    if not (address or is_lazy) and tensor.numel():
        raise BufferError(f"this {type(tensor).__name__} has no memory of its own")
    # A tensor that maps a file, as transformers' weights do, may start at any byte.
    strides = None if is_lazy or address % tensor.itemsize else tensor.stride()
    read_only = ""
    if tensor.requires_grad and is_grad_enabled() and not hasattr(tensor.grad_fn, "is_fp8rt"):
        read_only = "autograd is recording it; call this under torch.no_grad()"
    return place, _CODES.get(tensor.dtype), tuple(tensor.shape), strides, address, tensor, read_only
