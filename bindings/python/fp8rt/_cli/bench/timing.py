"""Times contenders against each other."""

from __future__ import annotations

import gc
import math
import operator
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice, pairwise
from typing import Any

from ..problems import round_up
from .device import Device

Call = Callable[[], object]

_MIN_ROUNDS = 6
_MAX_ROUNDS = 1000
# A replay this long hides the cost of launching it, and lets the host stay ahead of the GPU.
_GPU_BATCH_SECONDS = 2e-3
_GPU_MIN_CALLS = 4
_CPU_BATCH_SECONDS = 20e-3
# Few enough that their launches fit in a GPU's queue, so that the host never waits for room.
_HOST_BATCH_CALLS = 64


@dataclass
class Contender:
    """One way to compute a result, with a call for each copy of its inputs."""

    calls: list[Call]
    # Fills the output with NaN, so that an element that is never written shows.
    poison: Callable[[], None]
    # The relative error of what the output holds. Raises WrongAnswerError past the limit.
    check: Callable[[], float]
    # Records calls as a GPU graph, and gives the function that replays it.
    capture: Callable[[Callable[[], None]], Call] | None = None
    # Memory that the calls know only by its address.
    borrowed: object = None

    def try_out(self) -> float:
        self.poison()
        self.calls[0]()
        return self.check()


Timer = Callable[[Device, list[Contender], float], list[float]]


def allocating(
    function: Callable[..., Any],
    inputs: Sequence[Sequence[Any]],
    check: Callable[[Any], float],
    capture: Callable[[Callable[[], None]], Call] | None = None,
) -> Contender:
    """A peer that makes its own outputs. Those of the last call, or last recorded, are checked."""
    held: list[Any] = []

    def call(*arguments: Any) -> None:
        # Freed first, every call's outputs take the same memory, as fp8rt's do.
        held.clear()
        held.append(function(*arguments))

    calls: list[Call] = [partial(call, *each) for each in inputs]
    return Contender(calls, held.clear, lambda: check(held[0]), capture)


def race(device: Device, contenders: list[Contender], budget: float) -> list[float]:
    """The median seconds of a call by each contender. The first one sets the number of rounds."""
    timer = _race_on_gpu if device.is_gpu else _race_on_cpu
    return at_one_clock(timer(device, contenders, budget))


def race_on_host(device: Device, contenders: list[Contender], budget: float) -> list[float]:
    """As `race`, but for the time until a call returns, which on a GPU is before its work ends."""
    batches = [list(islice(cycle(each.calls), _HOST_BATCH_CALLS)) for each in contenders]

    def batch(turn: int) -> float:
        device.synchronize()
        start = time.perf_counter()
        for call in batches[turn]:
            call()
        return time.perf_counter() - start

    warm_up = [batch(turn) for turn in range(len(contenders))]
    samples: list[list[float]] = [[] for _ in contenders]
    for turn in turns(len(contenders), warm_up[0], budget):
        samples[turn].append(batch(turn) / _HOST_BATCH_CALLS)
    return at_one_clock(samples)


def at_one_clock(samples: list[list[float]]) -> list[float]:
    """Each contender's median, once its time in every lap is scaled to the median lap's pace.

    A GPU's clock moves in steps of 10% and more, and plain medians could fall on either side of
    one. A lap is a round forwards and one backwards.
    """
    laps = [list(map(statistics.mean, zip(row[::2], row[1::2], strict=True))) for row in samples]
    paces = [statistics.geometric_mean(times) for times in zip(*laps, strict=True)]
    return [
        statistics.median(paces) * statistics.median(map(operator.truediv, times, paces))
        for times in laps
    ]


def turns(contenders: int, batch_seconds: float, budget: float) -> list[int]:
    """Forwards, then backwards, so that a drifting clock favours nobody."""
    rounds = min(max(round(budget / batch_seconds), _MIN_ROUNDS), _MAX_ROUNDS)
    return [*range(contenders), *reversed(range(contenders))] * math.ceil(rounds / 2)


def _record(contender: Contender, least: int) -> tuple[Call, int]:
    """A graph of whole rotations, so that one replay never starts on the last one's inputs."""
    count = round_up(max(least, _GPU_MIN_CALLS), len(contender.calls))

    def calls() -> None:
        for call in islice(cycle(contender.calls), count):
            call()

    assert contender.capture is not None
    # Collecting an earlier row's graph or memory would wait for the GPU, which ruins a recording.
    gc.disable()
    try:
        return contender.capture(calls), count
    finally:
        gc.enable()


def _replay(device: Device, warm_up: list[Call], timed: list[Call]) -> list[float]:
    """Queues everything before waiting, so that the host's speed is in none of the times."""
    events = device.events(len(timed) + 1)
    for replay in warm_up:
        replay()
    device.record(events[0])
    for replay, event in zip(timed, events[1:], strict=True):
        replay()
        device.record(event)
    device.synchronize()
    return [device.elapsed(start, end) for start, end in pairwise(events)]


def _race_on_gpu(device: Device, contenders: list[Contender], budget: float) -> list[list[float]]:
    trial, count = _record(contenders[0], 1)
    estimate = _replay(device, [trial], [trial])[0] / count
    graphs = [_record(each, math.ceil(_GPU_BATCH_SECONDS / estimate)) for each in contenders]
    order = turns(len(contenders), estimate * graphs[0][1], budget)
    times = _replay(device, [replay for replay, _ in graphs], [graphs[turn][0] for turn in order])
    samples: list[list[float]] = [[] for _ in contenders]
    for turn, seconds in zip(order, times, strict=True):
        samples[turn].append(seconds / graphs[turn][1])
    return samples


def _wait_until_idle() -> None:
    """A BLAS keeps its threads spinning after a call, which would slow the next contender."""
    nap = 0.005
    for _ in range(100):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 5:
            return


def _race_on_cpu(device: Device, contenders: list[Contender], budget: float) -> list[list[float]]:
    rotations = [cycle(contender.calls) for contender in contenders]

    def batch(turn: int) -> tuple[float, int]:
        _wait_until_idle()
        start, elapsed, count = time.perf_counter(), 0.0, 0
        while count == 0 or elapsed < min(_CPU_BATCH_SECONDS, budget):
            next(rotations[turn])()
            elapsed, count = time.perf_counter() - start, count + 1
        return elapsed, count

    samples: list[list[float]] = [[] for _ in contenders]
    for turn in turns(len(contenders), batch(0)[0], budget):
        elapsed, count = batch(turn)
        samples[turn].append(elapsed / count)
    return samples
