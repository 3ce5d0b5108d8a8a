"""torch.compile as a peer: every setting is timed, and the fastest one counts."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from tqdm import tqdm

from .inductor import SETTINGS, Job, Workers, compile_job, tuning_in_turns
from .results import Row
from .runner import Entry, Runner
from .timing import allocating


class CompiledPeer:
    def __init__(self, runner: Runner, problems: list[tuple[str, tuple[int, ...]]]) -> None:
        """Compiles each case or recipe for its sizes, if PyTorch is among the peers."""
        options, device = runner.options, runner.backend.device.replace("hip", "cuda")
        self._dtype = options.dtype
        self._programs: dict[Job, Callable[..., Any] | str] = {}
        self._trials: list[tuple[Row, str, Row]] = []
        if "torch" not in runner.peers:
            return
        # The quickest setting goes first, so that a time limit leaves every row a peer.
        jobs = [
            Job(*each, self._dtype, name) for name in SETTINGS for each in dict.fromkeys(problems)
        ]
        if not options.workers:
            self._programs = {job: compile_job(job, device) for job in jobs}
            return
        with (
            tempfile.NamedTemporaryFile(prefix="fp8rt-") as lock,
            closing(Workers(jobs, options.workers, device, lock.name)) as workers,
            tuning_in_turns(lock.name),
        ):
            # This process loads each program from the cache while the others work on the rest.
            results = workers.results(options.compile_limit)
            for job, failure in tqdm(results, "torch.compile", len(jobs), False, disable=None):
                self._programs[job] = failure or compile_job(job, device)
                runner.backend.release()

    def entries(
        self,
        row: Row,
        sizes: tuple[int, ...],
        inputs: Sequence[Sequence[Any]],
        check: Callable[[Any], float],
    ) -> list[Entry]:
        """One for each setting that compiled. Their results reach `row` through `keep_fastest`."""
        entries = []
        for setting in SETTINGS:
            trial = Row(row.shape, row.label, case=row.case)
            self._trials.append((row, setting, trial))
            job = Job(row.case, sizes, self._dtype, setting)
            program = self._programs.get(job, "not compiled within --compile-limit")
            if isinstance(program, str):
                trial.failure = program
            else:
                entries.append(Entry(trial, "torch", allocating(program, inputs, check)))
        return entries

    def keep_fastest(self) -> None:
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
