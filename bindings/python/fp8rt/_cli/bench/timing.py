"""Times contenders in turns, so that a drifting clock favours none of them."""

import gc
import math
import operator
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice, pairwise
from typing import Any

from ..problems import ceil_div, round_up
from .backends import Backend, Call

ROTATE_BYTES = 160 << 20
MAX_COPIES = 2048
_MIN_ROUNDS = 6
_MAX_ROUNDS = 1000
# A replay this long hides the cost of launching it, and lets the host stay ahead of the GPU.
_GPU_BATCH_SECONDS = 2e-3
_GPU_MIN_CALLS = 4
_CPU_BATCH_SECONDS = 20e-3
# Few enough that their launches fit in a GPU's queue, so that the host never waits for room.
_HOST_BATCH_CALLS = 64
# A delayed scaler that goes 1024 calls without an update takes a slower path.
_CALLS_PER_UPDATE = 512


def copies_for(nbytes: int) -> int:
    """Enough copies of the inputs that each has left the L2 cache before its next turn."""
    return min(max(2, ceil_div(ROTATE_BYTES, nbytes)), MAX_COPIES)


def cache_notes(nbytes: int, copies: int = 0) -> list[str]:
    is_small = nbytes * (copies or copies_for(nbytes)) < ROTATE_BYTES
    return ["inputs may stay in cache"] * is_small


@dataclass(eq=False)
class Contender:
    """One way to compute a result."""

    function: Callable[..., object]
    # The function's arguments, once for each copy of the inputs.
    inputs: Sequence[Sequence[Any]]
    # Spoils the output, so that an element that is never written shows.
    poison: Call
    # The relative error of what the output holds. Raises WrongAnswerError past the limit.
    check: Callable[[], float]
    context: AbstractContextManager[object] = field(default_factory=nullcontext)
    # Updates its delayed scaler.
    update: Call | None = None

    def __post_init__(self) -> None:
        self._rotation = cycle(self.inputs)

    def calls(self) -> Iterator[Call]:
        """One batch, without end. It takes up the rotation where the last one left it."""
        for index, arguments in enumerate(self._rotation):
            if self.update and index % _CALLS_PER_UPDATE == 0:
                self.update()
            yield partial(self.function, *arguments)

    def try_out(self) -> float:
        with self.context:
            self.poison()
            self.function(*self.inputs[0])
        return self.check()


# Gives the seconds of a call by each contender, within a budget of seconds for each.
Timer = Callable[[Backend, list[Contender], float], list[float]]


def allocating(
    function: Callable[..., Any], inputs: Sequence[Sequence[Any]], check: Callable[[Any], float]
) -> Contender:
    """A peer that makes its own outputs. Those of the last call, or last captured, are checked."""
    held: list[Any] = []

    def call(*arguments: Any) -> None:
        # Freed first, every call's outputs take the same memory, as fp8rt's do.
        held.clear()
        held.append(function(*arguments))

    return Contender(call, inputs, held.clear, lambda: check(held[0]))


def turns(contenders: int, batch_seconds: float, budget: float) -> list[int]:
    """The order A B B A, repeated."""
    rounds = min(max(round(budget / batch_seconds), _MIN_ROUNDS), _MAX_ROUNDS)
    return [*range(contenders), *reversed(range(contenders))] * math.ceil(rounds / 2)


def medians(order: list[int], times: list[float]) -> list[float]:
    """Each contender's median, after every A B B A is normalized to the median one's clock rate.

    A GPU's clock moves in steps of 10% and more, and plain medians could straddle one.
    """
    samples: list[list[float]] = [[] for _ in set(order)]
    for turn, seconds in zip(order, times, strict=True):
        samples[turn].append(seconds)
    means = [list(map(statistics.mean, zip(row[::2], row[1::2], strict=True))) for row in samples]
    clocks = [statistics.geometric_mean(each) for each in zip(*means, strict=True)]
    typical = statistics.median(clocks)
    return [typical * statistics.median(map(operator.truediv, row, clocks)) for row in means]


def _capture(backend: Backend, contender: Contender, least: int) -> tuple[Call, int]:
    """A graph of whole rotations, so that one replay never starts on the last one's inputs."""
    count = round_up(max(least, _GPU_MIN_CALLS), len(contender.inputs))
    # Collecting an earlier row's graph or memory would wait for the GPU, which ruins a capture.
    gc.disable()
    try:
        with contender.context:
            return backend.capture(
                lambda: [call() for call in islice(contender.calls(), count)]
            ), count
    finally:
        gc.enable()


def _replay(backend: Backend, warm_up: list[Call], timed: list[Call]) -> list[float]:
    """Queues everything before waiting, so that the host's speed is in none of the times."""
    for replay in warm_up:
        replay()
    events = [backend.event()]
    for replay in timed:
        replay()
        events.append(backend.event())
    backend.synchronize()
    return [backend.elapsed(start, end) for start, end in pairwise(events)]


def graphs_of(
    backend: Backend, contenders: list[Contender]
) -> tuple[list[tuple[Call, int]], float]:
    """Each one's replay and its number of calls, and the seconds that the first replay takes."""
    trial, count = _capture(backend, contenders[0], 1)
    estimate = _replay(backend, [trial], [trial])[0] / count
    least = math.ceil(_GPU_BATCH_SECONDS / estimate)
    graphs = [_capture(backend, each, least) for each in contenders]
    return graphs, estimate * graphs[0][1]


def time_graphs(backend: Backend, contenders: list[Contender], budget: float) -> list[float]:
    graphs, seconds = graphs_of(backend, contenders)
    order = turns(len(contenders), seconds, budget)
    times = _replay(backend, [replay for replay, _ in graphs], [graphs[turn][0] for turn in order])
    return medians(order, [each / graphs[turn][1] for turn, each in zip(order, times, strict=True)])


def time_launches(backend: Backend, contenders: list[Contender], budget: float) -> list[float]:
    """The time until a call returns, which on a GPU is before its work ends."""

    def sample(contender: Contender) -> float:
        calls = list(islice(contender.calls(), _HOST_BATCH_CALLS))
        backend.synchronize()
        start = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - start) / len(calls)

    warm_up = list(map(sample, contenders))
    order = turns(len(contenders), warm_up[0] * _HOST_BATCH_CALLS, budget)
    return medians(order, [sample(contenders[turn]) for turn in order])


def _wait_until_idle() -> None:
    """A BLAS keeps its threads spinning after a call, which would slow the next contender."""
    nap = 0.005
    for _ in range(100):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 5:
            return


def time_on_cpu(backend: Backend, contenders: list[Contender], budget: float) -> list[float]:
    def sample(contender: Contender) -> float:
        _wait_until_idle()
        with contender.context:
            calls, start, elapsed, count = contender.calls(), time.perf_counter(), 0.0, 0
            while count == 0 or elapsed < min(_CPU_BATCH_SECONDS, budget):
                next(calls)()
                elapsed, count = time.perf_counter() - start, count + 1
        return elapsed / count

    order = turns(len(contenders), max(sample(contenders[0]), _CPU_BATCH_SECONDS), budget)
    return medians(order, [sample(contenders[turn]) for turn in order])
