"""Checks contenders, times those that are right, and checks them again."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ... import Context, Error
from ..output import CommandError, first_line, size_of
from ..problems import Problem, kernel_lines, launches, plan_of
from . import timing
from .backends import Backend
from .reference import WrongAnswerError
from .results import OURS, Row
from .timing import Contender


class Entry(NamedTuple):
    """A contender, and the column of the row that its results go to."""

    row: Row
    name: str
    contender: Contender


@dataclass(frozen=True)
class Runner:
    """What all the rows of one run share."""

    options: argparse.Namespace
    backend: Backend
    # For each of fp8rt's columns.
    contexts: dict[str, Context]
    peers: list[str]

    def check_fits(self, label: str, nbytes: int) -> None:
        info = self.contexts[OURS].info
        if nbytes > info.memory_bytes > 0:
            raise CommandError(
                f"{label} needs about {size_of(nbytes)} for its data and their copies, "
                f"but {info.device} has {size_of(info.memory_bytes)}"
            )

    def explain(self, problem: Problem, name: str = OURS) -> str:
        return " + ".join(launches(plan_of(self.contexts[name], problem)))

    def compile(self, problems: Sequence[Problem]) -> None:
        """All in parallel. `Plan.prepare` would add the kernels of every smaller M."""
        for context in self.contexts.values() if self.backend.is_gpu else ():
            context.compile(kernel_lines(plan_of(context, *problems)))

    def measure(self, entries: list[Entry], timer: timing.Timer | None = None) -> None:
        right = [entry for entry in entries if self._passes(entry, after_timing=False)]
        if not right:
            return
        for entry in right:
            entry.contender.poison()
        timer = timer or (timing.time_graphs if self.backend.is_gpu else timing.time_on_cpu)
        try:
            times = timer(self.backend, [each.contender for each in right], self.options.time / 1e3)
        except (Error, RuntimeError) as error:
            raise _stopped(right, "under timing", error) from None
        for entry, seconds in zip(right, times, strict=True):
            if self._passes(entry, after_timing=True):
                entry.row.seconds[entry.name] = seconds

    def _passes(self, entry: Entry, after_timing: bool) -> bool:
        row, name, contender = entry
        try:
            error = contender.check() if after_timing else contender.try_out()
        except WrongAnswerError as wrong:
            when = " under timing" if after_timing else ""
            row.failure = row.failure or f"wrong answer from {name}{when}: {wrong}"
            return False
        except (Error, RuntimeError) as failure:
            # A kernel's fault shows in whichever library waits next, and ruins all later work.
            try:
                self.backend.synchronize()
            except (Error, RuntimeError):
                raise _stopped([entry], "on its first call", failure) from None
            row.failure = row.failure or f"{name} failed: {first_line(failure)}"
            return False
        row.errors[name] = max(error, row.errors.get(name, 0))
        return True


def _stopped(suspects: list[Entry], when: str, error: Exception) -> CommandError:
    names = dict.fromkeys(
        f"{name} ({row.configs[name]})" if name in row.configs else name
        for row, name, _ in suspects
    )
    return CommandError(
        f"{suspects[0].row}: {' or '.join(names)} failed {when}: {first_line(error)}"
    )
