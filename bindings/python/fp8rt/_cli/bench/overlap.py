"""A layer's step alone, and while another stream holds SMs as an NCCL collective does."""

import importlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ..output import CommandError, first_line
from ..problems import Shape
from .backends import Backend, Call
from .results import BF16, BF16_BUSY, BUSY, OURS, Row
from .runner import Entry, Runner
from .step import Layer, Products, measure_recipes, prepare
from .timing import Contender, graphs_of, medians, turns

# It waits for nothing but its own clock, and a clock that jumps back ends it too.
HOLD_SOURCE = """
extern "C" __global__ void hold_sm(unsigned long long cycles) {
  const unsigned long long start = clock64();
  while ((unsigned long long)clock64() - start < cycles) {}
}
"""
# About 2 ms, as a bucket of gradients takes.
_CYCLES = 3_600_000
_THREADS = 1024
# Queued ahead, so that a pause of the host leaves no gap.
_QUEUED = 4
# Work that cannot run beside the collective gets the whole GPU after this long.
_LIMIT_SECONDS = 5.0
_REPLAYS = 2


class Collective:
    """Stands in for NCCL: short kernels, back to back, that each occupy some SMs."""

    def __init__(self, runner: Runner) -> None:
        info, sms = runner.contexts[OURS].info, runner.options.sms
        if not info.device.startswith("cuda"):
            raise CommandError(
                f"bench overlap needs an NVIDIA GPU, but the device is {info.device}"
            )
        if sms >= info.processors:
            raise CommandError(f"--sms is {sms}, but {info.device} has only {info.processors} SMs")
        try:
            cupy = importlib.import_module("cupy")
        except ImportError as error:
            raise CommandError(f"bench overlap needs CuPy: {first_line(error)}") from None
        device = cupy.cuda.Device(int(info.device.partition(":")[2]))
        device.use()
        # Two such blocks cannot share an SM, and neither can one and a GEMM's.
        shared = device.attributes["MaxSharedMemoryPerBlockOptin"] * 7 // 8
        kernel = cupy.RawKernel(HOLD_SOURCE, "hold_sm")
        kernel.max_dynamic_shared_size_bytes = shared
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._kernel = partial(
            kernel, (sms,), (_THREADS,), (np.uint64(_CYCLES),), shared_mem=shared
        )
        self._launch().synchronize()

    def _launch(self) -> Any:
        with self._stream:
            self._kernel()
        return self._stream.record()

    def beside(self, work: Callable[[], list[Any]]) -> list[Any]:
        """Holds the SMs from before `work` is queued until the last of its events."""
        queued = deque(self._launch() for _ in range(_QUEUED))
        events, deadline = work(), time.monotonic() + _LIMIT_SECONDS
        while not events[-1].query() and time.monotonic() < deadline:
            queued.popleft().synchronize()
            queued.append(self._launch())
        self._stream.synchronize()
        return events


def _time(
    collective: Collective,
    busy: list[Contender],
    backend: Backend,
    contenders: list[Contender],
    budget: float,
) -> list[float]:
    def replays(replay: Call) -> list[Any]:
        # The first is not timed. It hides the host's launches, and lets the other stream start.
        replay()
        start = backend.event()
        for _ in range(_REPLAYS):
            replay()
        return [start, backend.event()]

    def sample(turn: int) -> float:
        replay, calls = graphs[turn]
        work = partial(replays, replay)
        events = collective.beside(work) if contenders[turn] in busy else work()
        backend.synchronize()
        return backend.elapsed(*events) / (_REPLAYS * calls)

    graphs, seconds = graphs_of(backend, contenders)
    order = turns(len(contenders), _REPLAYS * seconds, budget)
    return medians(order, list(map(sample, order)))


def run(runner: Runner, shapes: list[Shape]) -> Iterator[Row]:
    collective = Collective(runner)
    prepare(runner, shapes, fast=False)

    def measure(layer: Layer, products: Products, rows: list[Row], shared: Row) -> None:
        # The busy contenders have outputs of their own, so what they wrote then is checked.
        entries = [
            Entry(row, name, layer.ours(row, products)) for row in rows for name in (OURS, BUSY)
        ]
        entries += [Entry(shared, name, layer.without_fp8()) for name in (BF16, BF16_BUSY)]
        busy = [entry.contender for entry in entries if entry.name in (BUSY, BF16_BUSY)]
        runner.measure(entries, partial(_time, collective, busy))

    return measure_recipes(runner, shapes, measure, fast=False)
