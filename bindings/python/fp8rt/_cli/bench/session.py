"""What all the rows of one run share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ... import Error
from ..._library import Handle
from ..calls import Operation
from ..problems import CommandError, Shape
from ..text import first_line, size_of
from .accuracy import WrongAnswerError
from .arrays import Arrays, TorchArrays
from .device import Device
from .operands import Operands, Stack
from .rows import OURS, TUNED, Row
from .timing import Contender, Timer, race


@dataclass(frozen=True)
class Entry:
    """A contender, and the column of the row that its results go to."""

    row: Row
    name: str
    contender: Contender


@dataclass(frozen=True)
class Session:
    device: Device
    # The same device, but heeding stored tuning results.
    tuned: Device | None
    arrays: Arrays
    contenders: list[str]
    pairings: list[tuple[str, str]]
    configs: list[str]
    dtype: str
    budget: float
    seed: int
    # Names of the ways to quantize, or of a layer's recipes.
    cases: list[str] = field(default_factory=list)
    compile_workers: int = 0
    compile_limit: float | None = None

    @property
    def checked_rows(self) -> int:
        return 1024 if self.device.is_gpu and isinstance(self.arrays, TorchArrays) else 64

    def operands(self, shape: Shape) -> Operands:
        return Operands(self.arrays, shape, self.seed, self.checked_rows)

    def check_fits(self, label: str, nbytes: int) -> None:
        if nbytes > self.device.info.memory_bytes > 0:
            raise CommandError(
                f"{label} needs about {size_of(nbytes)} for its data and their copies, "
                f"but {self.device.label} has {size_of(self.device.info.memory_bytes)}"
            )

    def prepare(self, calls: Sequence[Operation]) -> None:
        for device in filter(None, (self.device, self.tuned)):
            device.prepare(calls)

    def ours(
        self,
        device: Device,
        call: Operation,
        inputs: list[Stack],
        outputs: list[Stack],
        check: Callable[[], float],
        scalers: Sequence[Handle] = (),
        resets: Sequence[Callable[[], None]] = (),
    ) -> Contender:
        """fp8rt as a contender. Like its peers, it is given a workspace beforehand."""
        nbytes = device.workspace_bytes(call)
        workspace = Stack.output(self.arrays, "uint8", 1, nbytes)
        workspace.poison()
        addresses = [
            [stack.address(copy) for stack in inputs] + [stack.address() for stack in outputs]
            for copy in range(inputs[0].copies)
        ]

        def poison() -> None:
            for stack in outputs:
                stack.poison()
            for reset in resets:
                reset()

        lent = (workspace.address(), nbytes) if nbytes else (0, 0)
        calls = device.bind(call, addresses, lent, scalers)
        borrowed = (inputs, workspace, scalers)
        return Contender(calls, poison, check, device.capture, borrowed)

    def measure(self, entries: list[Entry], timer: Timer = race) -> None:
        """Times those that give the right answer, and then checks what the timed calls wrote."""
        right = [entry for entry in entries if self._passes(entry, after_timing=False)]
        if not right:
            return
        for entry in right:
            entry.contender.poison()
        try:
            times = timer(self.device, [entry.contender for entry in right], self.budget)
        except (Error, RuntimeError) as error:
            raise _stopped(right, "under timing", error) from None
        for entry, seconds in zip(right, times, strict=True):
            if self._passes(entry, after_timing=True):
                entry.row.seconds[entry.name] = seconds

    def _passes(self, entry: Entry, after_timing: bool) -> bool:
        row = entry.row
        try:
            error = entry.contender.check() if after_timing else entry.contender.try_out()
        except WrongAnswerError as wrong:
            when = " under timing" if after_timing else ""
            row.failure = row.failure or f"wrong answer from {entry.name}{when}: {wrong}"
            return False
        except (Error, RuntimeError) as failure:
            # A kernel's fault shows in whichever library waits next, and ruins all later work.
            if not self.device.still_works():
                raise _stopped([entry], "on its first call", failure) from None
            row.failure = row.failure or f"{entry.name} failed: {first_line(failure)}"
            return False
        row.errors[entry.name] = max(error, row.errors.get(entry.name, 0))
        return True


def _stopped(suspects: list[Entry], when: str, error: Exception) -> CommandError:
    def describe(entry: Entry) -> str:
        config = {OURS: entry.row.config, TUNED: entry.row.tuned_config}.get(entry.name)
        return f"{entry.name} ({config})" if config else entry.name

    row, names = suspects[0].row, " or ".join(dict.fromkeys(map(describe, suspects)))
    return CommandError(f"{row.label} {row.series}: {names} failed {when}: {first_line(error)}")
