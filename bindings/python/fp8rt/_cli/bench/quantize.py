"""Quantizing an M x K matrix to e4m3fn, in every case, beside the static cast."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ... import _abi
from ..calls import Layout, Quantize
from ..problems import ITEM_BYTES, Shape, round_up
from .accuracy import ROUNDOFF, Scaled, relative_error, sample_rows
from .arrays import E4M3_MAX, Array
from .cases import CASES, STATIC, Case
from .compiled_peer import CompiledPeer
from .device import Device
from .numpy_peers import ml_dtypes_quantize
from .operands import Stack, copies_for, rotation_notes
from .reference import Reference, amax_of
from .rows import OURS, PEERS, TUNED, Row
from .scalers import Delayed, check_amax, new_scaler
from .session import Entry, Session
from .timing import Contender, allocating

# Given scales allow for more than the input's amax, so that one taken from the input is wrong.
_HEADROOM = 1.25


def run(session: Session, shapes: list[Shape]) -> Iterator[Row]:
    # Every row needs the static cast. It goes last, as the first contender sizes the graphs.
    names = [*(name for name in session.cases if name != STATIC), STATIC]
    for shape in shapes:
        per_element = 32 + 4 * len(names) * len(session.contenders)
        session.check_fits(f"{shape.m}x{shape.k}", per_element * shape.m * shape.k)
    every_shape = [*shapes, *filter(None, map(aligned_twin, shapes))]
    session.prepare([_call(session, each, CASES[name]) for each in every_shape for name in names])
    peer = CompiledPeer(session, [(name, (each.m, each.k)) for each in shapes for name in names])
    for shape in shapes:
        rows = _rows(session, peer, shape, names)
        session.arrays.release()
        yield from (rows[name] for name in session.cases)


def aligned_twin(shape: Shape) -> Shape | None:
    """The round shape nearest to one whose rows are not aligned."""

    def nearest(size: int) -> int:
        return 128 * round(size / 128)

    if shape.k % 16 == 0:
        return None
    return replace(
        shape, m=nearest(shape.m) or shape.m, k=nearest(shape.k) or round_up(shape.k, 16)
    )


def _call(session: Session, shape: Shape, case: Case) -> Quantize:
    out = Layout(shape.m, shape.k, "e4m3fn", case.block)
    return Quantize(Layout(shape.m, shape.k, session.dtype), out, case.scaling, case.transposed)


def _rows(session: Session, peer: CompiledPeer, shape: Shape, names: list[str]) -> dict[str, Row]:
    """All cases take turns in one race, with fp8rt on the aligned twin if there is one."""
    data, twin = _Input(session, shape), aligned_twin(shape)
    rows = {name: data.row(name) for name in names}
    entries = [entry for row in rows.values() for entry in data.entries(row, peer)]
    twins: dict[str, Row] = {}
    if twin:
        twin_data = _Input(session, twin)
        twins = {name: twin_data.row(name) for name in session.cases}
        entries += [Entry(row, OURS, twin_data.ours(session.device, row)) for row in twins.values()]
    session.measure(entries)
    peer.settle()

    static = rows[STATIC]
    casts = [static.seconds[name] for name in (OURS, *PEERS) if name in static.seconds]
    for row in rows.values():
        row.failure = row.failure or (static.failure and f"the static cast: {static.failure}")
        if casts and OURS in row.seconds:
            row.cost = row.seconds[OURS] / min(casts)
    for name, aligned in twins.items():
        row = rows[name]
        row.failure = row.failure or (aligned.failure and f"{aligned.label}: {aligned.failure}")
        if (rate := row.rate(row.traffic)) and (best := aligned.rate(aligned.traffic)):
            row.of_aligned = rate / best
            row.notes.append(f"{best:.3g} TB/s on {aligned.label}")
    return rows


class _Input:
    """One shape's data, what each case must make of it, and the contenders that try."""

    def __init__(self, session: Session, shape: Shape) -> None:
        arrays, size = session.arrays, (shape.m, shape.k)
        self._session, self._shape = session, shape
        self._values = arrays.cast(arrays.normal(size, session.seed), session.dtype)
        self._nbytes = shape.m * shape.k * ITEM_BYTES[session.dtype]
        copies = copies_for(self._nbytes)
        self._x = Stack.of(arrays, self._values, session.dtype, size, (shape.k, 1), copies)
        self._amax = amax_of(self._values)
        self._earlier_amax = _HEADROOM * self._amax
        self._static_scale = float(np.float32(self._earlier_amax / E4M3_MAX))
        self._references: dict[Case, Reference] = {}

    def row(self, name: str) -> Row:
        shape, case = self._shape, CASES[name]
        traffic = self._nbytes + (1 + case.transposed) * shape.m * shape.k
        row = Row(shape, f"{shape.m}x{shape.k}", "", case=name, traffic=traffic)
        row.config = self._session.device.explain(_call(self._session, shape, case))
        row.notes = rotation_notes(self._nbytes)
        return row

    def entries(self, row: Row, peer: CompiledPeer) -> Iterator[Entry]:
        session, case = self._session, CASES[row.case]
        yield Entry(row, OURS, self.ours(session.device, row))
        if session.tuned:
            row.tuned_config = session.tuned.explain(_call(session, self._shape, case))
            yield Entry(row, TUNED, self.ours(session.tuned, row))
        if not set(PEERS) & set(session.contenders):
            return
        given = []
        if case.scaling != "dynamic":
            given = [session.arrays.from_numpy(self._expected(case)[0].multipliers).reshape(())]
        check = partial(self._check_peer, case)
        if "torch" in session.contenders:
            inputs = [(x, *given) for x in self._x.every_array]
            yield from peer.entries(row, (row.case, self._x.shape), inputs, check)
        else:
            inputs = [(x, case, *given) for x in self._x.every_array]
            yield Entry(row, "ml_dtypes", allocating(ml_dtypes_quantize, inputs, check))

    def ours(self, device: Device, row: Row) -> Contender:
        session, case = self._session, CASES[row.case]
        call = _call(session, self._shape, case)
        outputs = [Stack.quantized(session.arrays, layout) for layout in call.outputs]
        delayed = None
        if case.scaling == "delayed":
            delayed = Delayed(device, "e4m3fn", self._earlier_amax)
            scaler = delayed.handle
        elif case.scaling == "static":
            scale = self._static_scale
            scaler = new_scaler(device, "e4m3fn", scaling=_abi.SCALING_STATIC, scale=scale)
        else:
            scaler = new_scaler(device, "e4m3fn")

        def check() -> float:
            results = [(codes.array(), scales.array()) for codes, scales in outputs]
            for reference, result in zip(self._expected(case), results, strict=True):
                reference.check(*result)
            if delayed:
                delayed.check(_abi.STATE_PENDING, self._amax)
            return self._error(Scaled(*results[0], case.block))

        stacks = [stack for output in outputs for stack in output]
        resets = [delayed.seed] if delayed else []
        return session.ours(device, call, [self._x], stacks, check, [scaler], resets)

    def _expected(self, case: Case) -> list[Reference]:
        """For each output. Cases that differ only in the transpose share the first."""
        sides = [replace(case, transposed=False), case] if case.transposed else [case]
        for side in sides:
            if side not in self._references:
                self._references[side] = Reference(
                    self._session.arrays,
                    self._values.T if side.transposed else self._values,
                    side.block,
                    amax=self._earlier_amax if side.scaling == "delayed" else None,
                    scale=self._static_scale if side.scaling == "static" else None,
                )
        return [self._references[side] for side in sides]

    def _check_peer(self, case: Case, answer: tuple[list[tuple[Array, Array]], Any]) -> float:
        (outputs, amax), results = answer, []
        for reference, (codes, scales) in zip(self._expected(case), outputs, strict=True):
            exact = reference.scaled.scales
            codes = self._session.arrays.as_bytes(codes)
            scales = scales.reshape(exact.shape) if case.scaling == "dynamic" else exact
            reference.check_peer(codes, scales)
            results.append(Scaled(codes, scales, case.block))
        if case.scaling == "delayed":
            check_amax(float(amax), self._amax)
        return self._error(results[0])

    def _error(self, result: Scaled) -> float:
        arrays = self._session.arrays
        rows = sample_rows(self._shape.m, self._session.checked_rows)
        exact = arrays.cast(self._values[arrays.from_numpy(rows)], "float64")
        return relative_error(result.values(arrays, rows), exact, ROUNDOFF["e4m3fn"])
