"""Seeded delayed scalers, and the benchmark of their update."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ... import Group, Scaler
from ..problems import Shape
from .backends import Array, Backend
from .recipes import HISTORY
from .reference import WrongAnswerError, multiplier_for
from .results import OURS, Row
from .runner import Entry, Runner
from .timing import Contender, cache_notes, copies_for

# Each scaler is an allocation of its own, so far more would take minutes to make.
_MOST_SCALERS = 1 << 16


class Delayed:
    """Delayed scalers of the current context, whose earlier steps all had these amaxes."""

    def __init__(
        self, backend: Backend, formats: tuple[str, ...], amaxes: Array, history: int = HISTORY
    ) -> None:
        self.scalers = [Scaler.delayed(each, history, device=backend.device) for each in formats]
        self.group = Group(self.scalers)
        # Ends a step without moving a scale.
        self.update = partial(self.group.update, _vector(backend, amaxes))

    def seed(self) -> None:
        for scaler in self.scalers:
            scaler.reset()
        self.update()


def _vector(backend: Backend, values: Array) -> Array:
    return backend.upload(backend.from_numpy(np.asarray(values, np.float32)))


def run_update(runner: Runner, shapes: list[Shape]) -> Iterator[Row]:
    """A shape's M counts the scalers, and its K is the length of their histories."""
    for shape in shapes:
        runner.check_fits(f"{shape.m}x{shape.k}", 32 * shape.m * (shape.k + 512))
    for shape in shapes:
        yield _update_row(runner, shape)


def _update_row(runner: Runner, shape: Shape) -> Row:
    backend, count, length = runner.backend, shape.m, shape.k
    # Some of the new amaxes move their scale, and some do not.
    earlier, amaxes = (
        np.random.default_rng(runner.options.seed).uniform(1, 2, (2, count)).astype("f")
    )
    nbytes = 4 * count * length
    copies = min(copies_for(nbytes), max(2, _MOST_SCALERS // count))
    groups = [Delayed(backend, ("e4m3fn",) * count, earlier, length) for _ in range(copies)]

    def is_right(scaler: Scaler, old: float, new: float) -> bool:
        # However many updates ran, each put the same amax in front of the history.
        history = scaler.history
        updates = max(int((history == new).sum()), 1)
        expected = np.concatenate([np.full(updates, new), [old], np.zeros(length)])[:length]
        scale = float(1 / multiplier_for(expected.max(), "e4m3fn"))
        return np.array_equal(history, expected) and (scaler.scale, scaler.pending) == (scale, 0)

    def check() -> float:
        if wrong := count - sum(map(is_right, groups[0].scalers, earlier, amaxes)):
            raise WrongAnswerError(f"{wrong} of the scalers have the wrong state")
        return 0.0

    row = Row(shape, f"{count}x{length}", traffic=2 * nbytes, notes=cache_notes(nbytes, copies))
    update = partial(Group.update, amaxes=_vector(backend, amaxes))
    contender = Contender(update, [[each.group] for each in groups], groups[0].seed, check)
    runner.measure([Entry(row, OURS, contender)])
    return row
