"""Lets layers that read one tensor in eager mode save one FP8 copy of it.

A tensor's version misses writes through `.data`, NumPy or a raw pointer. So each layer still
quantizes what it is given, into the same memory, and all then see the last values in backward, as
PyTorch's own layers do.
"""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from ._state import LayerState, is_capturing, is_checkpointed

_thread = threading.local()


class SavedInput:
    """It lasts until the input or the graph dies, backward begins, or another input is saved."""

    def __init__(self, x: Tensor, key: tuple[Any, ...]) -> None:
        self.saved: Tensor | None = None
        self.key, self.readers = key, list[LayerState]()
        forget = weakref.WeakMethod(self.forget)
        self.x = weakref.ref(x, lambda _: (alive := forget()) and alive())

    def forget(self) -> None:
        self.saved = None


def saved_input_for(x: Tensor, state: LayerState) -> SavedInput | None:
    """The last one if it serves this layer too, and else a new one, whose `saved` is None."""
    # Two CUDA graphs would write one buffer, and a checkpoint keeps none.
    if x.is_inference() or is_capturing(x) or is_checkpointed():
        return None
    # Other checkpoints must save the same tensors when they repeat layers without their neighbours.
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    stream = x.is_cuda and torch._C._cuda_getCurrentRawStream(x.get_device())
    key = x._version, x.data_ptr(), x.shape, state.kind, hooks, stream
    last: SavedInput | None = _thread.last() if hasattr(_thread, "last") else None
    if last and (last.x() is not x or last.key != key or state in last.readers):
        last.forget()
    if last is None or last.saved is None:
        _thread.last = weakref.ref(last := SavedInput(x, key))
    last.readers.append(state)
    return last
