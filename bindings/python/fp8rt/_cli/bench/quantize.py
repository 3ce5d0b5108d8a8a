"""Quantizing an M x K matrix to e4m3fn, in every case, beside the static cast."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import ml_dtypes
import numpy as np

from ... import Quantized, from_codes
from ..problems import (
    BLOCKS,
    ITEM_BYTES,
    MX_BLOCK,
    Layout,
    Quantize,
    Shape,
    block_counts,
    block_extent,
    round_up,
    scaler_for,
)
from .backends import Array, Backend
from .matmul_peers import broadcast_scales
from .recipes import CASES, LARGEST, STATIC, Case
from .reference import (
    ROUNDOFF,
    Operand,
    Reference,
    amax_of,
    check_amax,
    checked_rows,
    mx_multiplier_for,
    relative_error,
    sample_rows,
)
from .results import ALIGNED, BASELINE, OURS, PEERS, Row
from .runner import Entry, Runner
from .scalers import Delayed
from .timing import Contender, allocating, cache_notes, copies_for
from .torch_compile import CompiledPeer

_LARGEST = LARGEST["e4m3fn"]
# Given scales allow for more than the input's amax, so that one taken from the input is wrong.
_HEADROOM = 1.25


def run(runner: Runner, shapes: list[Shape]) -> Iterator[Row]:
    # Every row needs the static cast. It goes last, as the first contender sizes the graphs.
    names = [*(name for name in runner.options.cases if name != STATIC), STATIC]
    for shape in shapes:
        per_element = 32 + 4 * len(names) * (len(runner.contexts) + len(runner.peers))
        runner.check_fits(f"{shape.m}x{shape.k}", per_element * shape.m * shape.k)
    every_shape = [*shapes, *filter(None, map(_nearest_aligned, shapes))]
    runner.compile([_problem(runner, each, CASES[name]) for each in every_shape for name in names])
    peer = CompiledPeer(runner, [(name, (each.m, each.k)) for each in shapes for name in names])
    for shape in shapes:
        rows = _rows(runner, peer, shape, names)
        runner.backend.release()
        yield from (rows[name] for name in runner.options.cases)


def _nearest_aligned(shape: Shape) -> Shape | None:
    """The round shape nearest to one whose rows are not aligned."""
    m, k = (128 * round(size / 128) for size in (shape.m, shape.k))
    return replace(shape, m=m or shape.m, k=k or round_up(shape.k, 16)) if shape.k % 16 else None


def _problem(runner: Runner, shape: Shape, case: Case) -> Quantize:
    x, out = (
        Layout(shape.m, shape.k, runner.options.dtype),
        Layout(shape.m, shape.k, "e4m3fn", case.block),
    )
    return Quantize(x, out, case.scaling, case.transposed)


def _rows(runner: Runner, peer: CompiledPeer, shape: Shape, names: list[str]) -> dict[str, Row]:
    """All cases are timed together, with fp8rt on the nearest aligned shape if there is one."""
    data, entries, aligned_rows = Input(runner, shape), [], {}
    rows = {name: data.row(name) for name in names}
    for row in rows.values():
        entries += [*(data.ours(row, name) for name in runner.contexts), *data.peers(row, peer)]
    if nearest := _nearest_aligned(shape):
        data = Input(runner, nearest)
        aligned_rows = {name: data.row(name) for name in runner.options.cases}
        entries += [data.ours(row, OURS) for row in aligned_rows.values()]
    runner.measure(entries)
    peer.keep_fastest()

    static = rows[STATIC]
    casts = [static.seconds[name] for name in (OURS, *PEERS) if name in static.seconds]
    for row in rows.values():
        row.failure = row.failure or (static.failure and f"the static cast: {static.failure}")
        row.seconds |= {BASELINE: min(casts)} if casts else {}
    for name, aligned in aligned_rows.items():
        row = rows[name]
        row.failure = row.failure or (aligned.failure and f"{aligned.label}: {aligned.failure}")
        if row.traffic and (rate := aligned.rate(aligned.traffic)):
            row.seconds[ALIGNED] = row.traffic / rate / 1e12
            row.notes.append(f"{rate:.3g} TB/s on {aligned.label}")
    return rows


def all_nan(backend: Backend, rows: int, cols: int, block: str) -> Quantized:
    codes = backend.upload(backend.full((rows, cols), 0xFF, "uint8"))
    scales = backend.upload(backend.full(block_counts(block, rows, cols), 1, "float32"))
    return from_codes(codes, scales, "e4m3fn", BLOCKS[block], copy=False).packed("row_major")


class Input:
    """One shape's data, what each case must make of it, and the contenders that try."""

    def __init__(self, runner: Runner, shape: Shape) -> None:
        backend, options = runner.backend, runner.options
        self._runner, self._backend, self._shape = runner, backend, shape
        self._values = backend.cast(backend.normal((shape.m, shape.k), options.seed), options.dtype)
        self._nbytes = shape.m * shape.k * ITEM_BYTES[options.dtype]
        self._copies = [backend.upload(self._values) for _ in range(copies_for(self._nbytes))]
        self._amax = amax_of(self._values)
        self._earlier_amax = _HEADROOM * self._amax
        self._static_scale = float(np.float32(self._earlier_amax / _LARGEST))
        self._references: dict[Case, Reference] = {}

    def row(self, name: str) -> Row:
        shape, notes = self._shape, cache_notes(self._nbytes)
        traffic = self._nbytes + (1 + CASES[name].transposed) * shape.m * shape.k
        return Row(shape, f"{shape.m}x{shape.k}", case=name, traffic=traffic, notes=notes)

    def ours(self, row: Row, name: str) -> Entry:
        backend, case, context = self._backend, CASES[row.case], self._runner.contexts[name]
        problem = _problem(self._runner, self._shape, case)
        row.configs[name] = self._runner.explain(problem, name)
        outputs: list[Quantized] = []
        delayed = None
        if case.scaling == "delayed":
            with context:
                delayed = Delayed(backend, ("e4m3fn",), [self._earlier_amax])
        scaler = (
            delayed.scalers[0]
            if delayed
            else scaler_for(case.scaling, "e4m3fn", self._static_scale)
        )
        quantize: Any = partial(scaler.quantize, transposed=case.transposed)

        def poison() -> None:
            outputs[:] = (all_nan(backend, it.rows, it.cols, it.block) for it in problem.outputs)
            if delayed:
                delayed.seed()

        def check() -> float:
            parts = (map(backend.download, each.arrays()) for each in outputs)
            results = [(codes, backend.cast(scales, "float32")) for codes, scales in parts]
            for reference, result in zip(self._expected(case), results, strict=True):
                reference.check(*result)
            if delayed:
                check_amax(scaler.pending, self._amax)
            return self._error(Operand(results[0][0], results[0][1], case.block))

        def call(x: Array) -> None:
            quantize(x, out=tuple(outputs) if case.transposed else outputs[0])

        inputs, update = [[x] for x in self._copies], delayed.update if delayed else None
        return Entry(row, name, Contender(call, inputs, poison, check, context, update))

    def peers(self, row: Row, compiled: CompiledPeer) -> list[Entry]:
        case, given = CASES[row.case], []
        if self._runner.peers and case.scaling != "dynamic":
            given = [self._backend.from_numpy(self._expected(case)[0].multipliers).reshape(())]
        check = partial(self._check_peer, case)
        if "torch" in self._runner.peers:
            sizes = self._shape.m, self._shape.k
            return compiled.entries(row, sizes, [(x, *given) for x in self._copies], check)
        if "ml_dtypes" in self._runner.peers:
            inputs = [(x, case, *given) for x in self._host_copies]
            return [Entry(row, "ml_dtypes", allocating(_ml_dtypes_quantize, inputs, check))]
        return []

    @cached_property
    def _host_copies(self) -> list[Array]:
        return [self._values.copy() for _ in self._copies]

    def _expected(self, case: Case) -> list[Reference]:
        """For each output. Cases that differ only in the transpose share the first."""
        sides = [replace(case, transposed=False), case] if case.transposed else [case]
        for side in sides:
            if side not in self._references:
                self._references[side] = Reference(
                    self._backend,
                    self._values.T if side.transposed else self._values,
                    side.block,
                    amax=self._earlier_amax if side.scaling == "delayed" else None,
                    scale=self._static_scale if side.scaling == "static" else None,
                )
        return [self._references[side] for side in sides]

    def _check_peer(self, case: Case, answer: tuple[list[tuple[Array, Array]], Any]) -> float:
        (outputs, amax), results = answer, []
        for reference, (codes, scales) in zip(self._expected(case), outputs, strict=True):
            exact, codes = reference.operand.scales, codes.view(self._backend.xp.uint8)
            scales = scales.reshape(exact.shape) if case.scaling == "dynamic" else exact
            reference.check_peer(codes, scales)
            results.append(Operand(codes, scales, case.block))
        if case.scaling == "delayed":
            check_amax(float(amax), self._amax)
        return self._error(results[0])

    def _error(self, result: Operand) -> float:
        rows = sample_rows(self._shape.m, checked_rows(self._backend))
        got, exact = (each.values(self._backend, rows) for each in (result, Operand(self._values)))
        return relative_error(got, exact, ROUNDOFF["e4m3fn"])


def _ml_dtypes_quantize(
    x: Array, case: Case, multiplier: Array = None
) -> tuple[list[tuple[Array, Array]], Array]:
    """Each output's codes and scales, and then a delayed scaler's amax."""
    values = x.astype(np.float32, copy=False)
    outputs = [_quantize(values, case.block, multiplier)]
    if case.transposed and case.block in ("row", MX_BLOCK, "1x128"):
        outputs.append(_quantize(np.ascontiguousarray(values.T), case.block, None))
    elif case.transposed:
        codes, scales = outputs[0]
        outputs.append((np.ascontiguousarray(codes.T), scales.T))
    return outputs, np.abs(values).max() if case.scaling == "delayed" else None


def _quantize(values: Array, block: str, multiplier: Array) -> tuple[Array, Array]:
    if block == MX_BLOCK:
        multipliers = mx_multiplier_for(_amaxes(values, block), "e4m3fn")
    elif multiplier is None:
        multipliers = np.float32(_LARGEST) / _amaxes(values, block)
    else:
        multipliers = multiplier.reshape(1, 1)
    scaled = values * broadcast_scales(multipliers, block, values.shape)
    codes = np.clip(scaled, -_LARGEST, _LARGEST, out=scaled).astype(ml_dtypes.float8_e4m3fn)
    return codes, 1 / multipliers


def _amaxes(x: Array, block: str) -> Array:
    (height, width), (down, across) = block_extent(block, *x.shape), block_counts(block, *x.shape)
    magnitudes = np.abs(x)
    if (down * height, across * width) != x.shape:
        padding = ((0, down * height - x.shape[0]), (0, across * width - x.shape[1]))
        magnitudes = np.pad(magnitudes, padding)
    return magnitudes.reshape(down, height, across, -1).max((1, 3))
