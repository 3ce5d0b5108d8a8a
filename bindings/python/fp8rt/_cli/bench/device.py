"""One stream of a device, driven through the C ABI.

The benchmark chooses every address and stride itself, and may share its stream with PyTorch, so it
works below the package's array layer.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ... import Context, Error, _abi
from ..._library import Handle, call, lib
from ..._linear_recipe import RECIPES
from ..._operations import set_scalers
from ..calls import Matmul, Operation, Quantize, Step, kernel_lines, kernels_of, plan_of


class Device:
    def __init__(self, label: str | None, cache_dir: str | None, *, ignore_tuning: bool) -> None:
        self.context = Context(label, cache_dir=cache_dir, ignore_tuning=ignore_tuning)
        self.info = self.context.info
        self.label = self.info.device
        self.is_gpu = self.label != "cpu"
        self.handle = self.context._handle
        self._own_stream = Handle(lib.stream_destroy, lib.stream_create, self.handle)
        self.stream: int = lib.stream_value(self._own_stream)
        self._events: list[Handle] = []

    def explain(self, operation: Operation) -> str:
        return kernels_of(plan_of(self.context, operation))

    def prepare(self, operations: Sequence[Operation]) -> None:
        """Compiles for all of them at once, and so in parallel.

        `Plan.prepare` would add the kernels for every smaller M, which are many times as many.
        """
        if self.is_gpu:
            self.context.compile(kernel_lines(plan_of(self.context, *operations)))

    def allocate(self, nbytes: int) -> tuple[Handle, int]:
        desc = _abi.TensorDesc(dtype=_abi.UINT8, rows=1, cols=nbytes)
        memory = Handle(lib.tensor_destroy, lib.tensor_create, self.handle, desc)
        call(lib.tensor_describe, memory, desc)
        return memory, desc.address

    def floats(self, host: Any) -> Handle:
        """A copy of a float32 matrix."""
        desc = _abi.TensorDesc(dtype=_abi.FLOAT32, rows=host.shape[0], cols=host.shape[1])
        tensor = Handle(lib.tensor_destroy, lib.tensor_create, self.handle, desc)
        self.upload(tensor, host)
        return tensor

    def group(self, scalers: Sequence[Handle]) -> Handle:
        pointers = (ctypes.c_void_p * len(scalers))(*(each.address for each in scalers))
        return Handle(lib.group_destroy, lib.group_create, self.handle, pointers, len(scalers))

    def upload(self, memory: Handle, host: Any) -> None:
        call(lib.tensor_upload, memory, host.ctypes.data, host.nbytes, self.run())

    def download(self, memory: Handle, host: Any) -> None:
        call(lib.tensor_download, memory, host.ctypes.data, host.nbytes, self.run())

    def workspace_bytes(self, operation: Operation) -> int:
        return plan_of(self.context, operation).workspace_bytes

    def bind(
        self,
        operation: Operation,
        addresses: Sequence[Sequence[int]],
        workspace: tuple[int, int],
        scalers: Sequence[Handle] = (),
    ) -> list[Callable[[], object]]:
        """A call for each list of addresses: every tensor's own, and after FP8 its scales'."""
        run = self.run()
        run.workspace, run.workspace_bytes = workspace
        if isinstance(operation, Matmul):
            a, w, out = (each.placeholder() for each in (operation.a, operation.w, operation.out))
            config = operation.config.encode() or None
            options = _abi.MatmulOptions(fast_accum=operation.fast, config=config)
            tensors = [self._wrap([a, w.T, out], each) for each in addresses]
            return [partial(call, lib.matmul, *each, options, run) for each in tensors]
        if not isinstance(operation, Quantize):
            return self._bind_step(operation, addresses, scalers, run)
        layouts = [each.placeholder() for each in (operation.x, *operation.outputs)]
        absent = [] if operation.transposed else [None]
        return [
            partial(call, lib.quantize, *scalers, *self._wrap(layouts, each), *absent, None, run)
            for each in addresses
        ]

    def capture(self, calls: Callable[[], None]) -> Callable[[], None]:
        graph = Handle(lib.graph_destroy, lib.graph_begin, self.handle, self.stream)
        calls()
        call(lib.graph_end, graph)
        return partial(call, lib.graph_launch, graph, self.stream)

    def events(self, count: int) -> list[Handle]:
        while len(self._events) < count:
            self._events.append(Handle(lib.event_destroy, lib.event_create, self.handle))
        return self._events[:count]

    def record(self, event: Handle) -> None:
        call(lib.event_record, event, self.stream)

    def elapsed(self, start: Handle, end: Handle) -> float:
        seconds = ctypes.c_double()
        call(lib.event_elapsed, start, end, seconds)
        return seconds.value

    def synchronize(self) -> None:
        call(lib.synchronize, self.handle, self.stream)

    def still_works(self) -> bool:
        try:
            self.synchronize()
        except Error:
            return False
        return True

    def run(self) -> _abi.Run:
        return _abi.Run(stream=self.stream)

    def _bind_step(
        self,
        step: Step,
        addresses: Sequence[Sequence[int]],
        scalers: Sequence[Handle],
        run: _abi.Run,
    ) -> list[Callable[[], object]]:
        options = _abi.LinearOptions(recipe=RECIPES[step.recipe], fast_accum=True)
        set_scalers(options, scalers or [None] * 3)
        group = self.group(scalers) if scalers else None

        def one_step(*tensors: Handle) -> None:
            x, weight, grad_y, y, grad_x, grad_weight, *saved = tensors
            call(lib.linear_forward, x, weight, None, y, *saved, options, run)
            call(lib.linear_backward, grad_y, *saved, grad_x, grad_weight, None, options, run)
            if group:
                call(lib.group_update, group, None, run)

        layouts = [each.placeholder() for each in (*step.inputs, *step.results, *step.saved)]
        return [partial(one_step, *self._wrap(layouts, each)) for each in addresses]

    def _wrap(self, placeholders: list[Any], addresses: Sequence[int]) -> list[Handle]:
        remaining, tensors = iter(addresses), []
        for each in placeholders:
            desc = _abi.TensorDesc(**each._matrix.layout._asdict(), address=next(remaining))
            if desc.dtype >= _abi.E4M3FN:
                desc.scales_address = next(remaining)
            tensors.append(Handle(lib.tensor_destroy, lib.tensor_wrap, self.handle, desc))
        return tensors
