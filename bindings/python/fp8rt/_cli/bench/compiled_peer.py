"""torch.compile as a peer: every setting is timed, and the fastest one counts."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from .arrays import TorchArrays
from .inductor import SETTINGS, Job, compile_job, tuning_in_turns
from .rows import Row
from .session import Entry, Session
from .timing import allocating

Problem = tuple[str, tuple[int, ...]]


class CompiledPeer:
    def __init__(self, session: Session, problems: list[Problem]) -> None:
        """Compiles for all the problems, if PyTorch is among the contenders."""
        self._session = session
        self._programs: dict[Job, Callable[..., Any] | str] = {}
        self._trials: list[tuple[Row, str, Row]] = []
        if "torch" in session.contenders:
            # The quickest setting goes first, so that a time limit leaves every row a peer.
            self._compile(
                [
                    Job(*problem, session.dtype, setting)
                    for setting in SETTINGS
                    for problem in dict.fromkeys(problems)
                ]
            )

    def entries(
        self,
        row: Row,
        problem: Problem,
        inputs: Sequence[Sequence[Any]],
        check: Callable[[Any], float],
    ) -> list[Entry]:
        """One for each setting that compiled. Their results reach `row` through `settle`."""
        arrays, entries = self._session.arrays, []
        assert isinstance(arrays, TorchArrays)
        for setting in SETTINGS:
            trial = replace(row, seconds={}, errors={}, notes=[], failure="")
            self._trials.append((row, setting, trial))
            job = Job(*problem, self._session.dtype, setting)
            program = self._programs.get(job, "not compiled within --compile-limit")
            if isinstance(program, str):
                trial.failure = program
            else:
                contender = allocating(program, inputs, check, arrays.capture)
                entries.append(Entry(trial, "torch", contender))
        return entries

    def settle(self) -> None:
        """Gives each row its fastest setting. One that failed is noted, and fails no row."""
        for row, setting, trial in self._trials:
            if trial.failure:
                row.notes.append(f"torch {setting} FAILED ({trial.failure})")
                continue
            seconds = trial.seconds["torch"]
            row.notes.append(f"torch {setting} {seconds * 1e6:.1f} us")
            if seconds <= row.seconds.get("torch", seconds):
                row.seconds["torch"], row.errors["torch"] = seconds, trial.errors["torch"]
        self._trials.clear()

    def _compile(self, jobs: list[Job]) -> None:
        # Its processes run that module as a script, which must not have been imported before.
        from .workers import Workers

        session = self._session
        assert isinstance(session.arrays, TorchArrays)
        device = str(session.arrays.place)
        if not session.compile_workers:
            self._programs = {job: compile_job(job, device) for job in jobs}
            return
        with (
            tempfile.NamedTemporaryFile(prefix="fp8rt-") as lock,
            closing(Workers(jobs, session.compile_workers, device, lock.name)) as workers,
            tuning_in_turns(lock.name),
        ):
            # This process loads each program from the cache while the others work on the rest.
            results = workers.results(session.compile_limit)
            for job, failure in tqdm(results, "torch.compile", len(jobs), False, disable=None):
                self._programs[job] = failure or compile_job(job, device)
                session.arrays.release()
