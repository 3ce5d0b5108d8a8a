"""Runs the tuner so that Python can watch it and interrupt it."""

import dataclasses
import queue
import threading
from collections.abc import Callable
from typing import Any

from . import _abi
from ._errors import Error, Status
from ._library import Handle, call, lib, record_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class TuneProgress:
    """One step of a search: a compile (`config` is empty), a timing or a rejection."""

    done: int
    total: int
    config: str
    failure: str
    seconds: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class TuneResult:
    """Sums over a plan's tunable calls. Dropped configurations were never compiled."""

    timed: int
    rejected: int
    dropped_k_block: int
    dropped_transfer: int
    dropped_shared_memory: int
    dropped_registers: int
    dropped_unsuited: int
    default_seconds: float
    best_seconds: float
    cancelled: bool


class _Search(threading.Thread):
    """The library's side of a search.

    ctypes drops an exception that is raised in a callback, and Ctrl-C raises one at any point of
    the main thread. So the library calls back on this thread, which only passes each step on.
    """

    def __init__(self, plan: Handle, space: int) -> None:
        super().__init__(name="fp8rt-tune")
        self.plan, self.space = plan, space
        self.steps: queue.SimpleQueue[TuneProgress | None] = queue.SimpleQueue()
        self.answers: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self.cancelled = False
        self.finished = threading.Event()
        self.result = _abi.TuneResult()
        self.failure: BaseException | None = None

    def run(self) -> None:
        options = _abi.TuneOptions(space=self.space, progress=_abi.TuneFn(self._report))
        try:
            call(lib.plan_tune, self.plan, options, self.result)
        except BaseException as failure:
            self.failure = failure
        self.finished.set()
        self.steps.put(None)

    def cancel(self) -> None:
        self.cancelled = True
        self.answers.put(True)

    def _report(self, _user: int | None, pointer: Any) -> bool:
        if self.cancelled:
            return True
        self.steps.put(record_of(TuneProgress, pointer.contents))
        return self.answers.get()


def tune(plan: Handle, space: int, progress: Callable[[TuneProgress], object] | None) -> TuneResult:
    search = _Search(plan, space)
    try:
        search.start()
        while (step := search.steps.get()) is not None:
            search.answers.put(progress is not None and progress(step) is False)
    finally:
        # The winner so far is stored before an exception goes on.
        search.cancel()
        if search.ident is not None:
            search.finished.wait()
    failure = search.failure
    cancelled = isinstance(failure, Error) and failure.status == Status.CANCELLED
    if failure is not None and not cancelled:
        raise failure
    return record_of(TuneResult, search.result, cancelled=cancelled)
