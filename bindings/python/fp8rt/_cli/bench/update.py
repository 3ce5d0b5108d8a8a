"""The update of a group of delayed scalers, each of which has an amax to take in."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from ... import _abi
from ..._library import Handle, call, lib
from ..problems import Shape, round_up
from .accuracy import WrongAnswerError
from .arrays import Array
from .device import Device
from .operands import copies_for, rotation_notes
from .reference import multiplier_for
from .rows import OURS, Row
from .session import Entry, Session
from .timing import Contender

# Floats between two scalers' states, which are then aligned as if each had its own allocation.
_PITCH = 64


def run(session: Session, shapes: list[Shape]) -> Iterator[Row]:
    """A shape's M counts the scalers, and its K is the length of their histories."""
    for shape in shapes:
        session.check_fits(f"{shape.m}x{shape.k}", 32 * shape.m * (shape.k + 8 * _PITCH))
    for shape in shapes:
        yield _row(session, shape)


def _row(session: Session, shape: Shape) -> Row:
    device, count, length = session.device, shape.m, shape.k
    generator = np.random.default_rng(session.seed)
    # Amaxes fall among a history's largest, so some of them move the scale and some do not.
    history = generator.uniform(1, 2, (count, length)).astype(np.float32)
    amaxes = (history.max(1) * generator.uniform(0.9, 1.1, count)).astype(np.float32)
    start = _states(history)
    groups = [_group(device, start, length) for _ in range(copies_for(start.nbytes))]
    supplied, memory = device.floats(amaxes[None]), groups[0][1]

    def check() -> float:
        states = np.empty_like(start)
        device.download(memory, states)
        # However many updates ran, each put the same amax in front of every history.
        found = states[:, _abi.STATE_HISTORY :][:, :length]
        updates = max(int((found == amaxes[:, None]).all(0).sum()), 1)
        newest = np.repeat(amaxes[:, None], updates, 1)
        expected = _states(np.hstack([newest, history])[:, :length])
        if wrong := int((states != expected).any(1).sum()):
            raise WrongAnswerError(f"{wrong} of the scalers have the wrong state")
        return 0.0

    row = Row(shape, f"{count}x{length}", "", traffic=8 * count * length)
    row.notes = rotation_notes(start.nbytes)
    calls = [partial(call, lib.group_update, group, supplied, device.run()) for group, _ in groups]
    reset = partial(device.upload, memory, start)
    contender = Contender(list(calls), reset, check, device.capture, borrowed=groups)
    session.measure([Entry(row, OURS, contender)])
    return row


def _states(history: Array) -> Array:
    """A row for each scaler, as an update leaves it."""
    count, length = history.shape
    states = np.zeros((count, round_up(_abi.STATE_HISTORY + length, _PITCH)), np.float32)
    states[:, _abi.STATE_MULTIPLIER] = multiplier_for(history.max(1), "e4m3fn")
    states[:, _abi.STATE_SCALE] = 1 / states[:, _abi.STATE_MULTIPLIER]
    states[:, _abi.STATE_HISTORY :][:, :length] = history
    return states


def _group(device: Device, states: Array, length: int) -> tuple[Handle, Handle]:
    """A group over a copy of the states, and that copy's memory."""
    memory, address = device.allocate(states.nbytes)
    device.upload(memory, states)
    desc = _abi.ScalerDesc(scaling=_abi.SCALING_DELAYED, format=_abi.E4M3FN, history=length)
    scalers = [
        Handle(lib.scaler_destroy, lib.scaler_wrap, device.handle, desc, address + offset)
        for offset in range(0, states.nbytes, states.strides[0])
    ]
    return device.group(scalers), memory
