"""The matmul benchmark: fp8rt beside its peers, on each shape, scale kind and mode."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ... import Error
from ..calls import Layout, Matmul, plan_of
from ..problems import ITEM_BYTES, CommandError, Shape
from . import numpy_peers, torch_peers
from .accuracy import matmul_limit
from .arrays import TorchArrays
from .device import Device
from .operands import Operands, Stack, rotation_notes
from .rows import BF16, OURS, TUNED, Row
from .session import Entry, Session
from .timing import Contender


def check_fits(session: Session, shapes: list[Shape], rivals: int = 1) -> None:
    outputs = (len(session.contenders) + rivals) * ITEM_BYTES[session.dtype]
    for shape in shapes:
        needed = 16 * (shape.m + shape.n) * shape.k + outputs * shape.m * shape.n
        session.check_fits(str(shape), needed)


def new_row(session: Session, shape: Shape, scales: str, mode: str, case: str = "") -> Row:
    inputs = (shape.m + shape.n) * shape.k
    traffic = inputs + shape.m * shape.n * ITEM_BYTES[session.dtype]
    return Row(
        shape, str(shape), scales, mode, case, shape.flops, traffic, notes=rotation_notes(inputs)
    )


def ours(session: Session, device: Device, operands: Operands, row: Row, call: Matmul) -> Contender:
    def stacks(side: str, layout: Layout) -> tuple[Stack, Stack]:
        codes = operands.codes(side, (layout.rows, layout.cols), layout.strides)
        return codes, operands.scales(side, row.scales, layout.scale_counts, layout.scale_strides)

    shape = operands.shape
    out = Stack.output(session.arrays, session.dtype, shape.m, shape.n)
    inputs = [*stacks("a", call.a), *stacks("w", call.w)]
    limit = matmul_limit(device.is_gpu, row.mode, shape.k, session.dtype)
    return session.ours(
        device, call, inputs, [out], lambda: operands.product(row.scales).check(out.array(), limit)
    )


def rivals(session: Session, operands: Operands, row: Row) -> Iterator[Entry]:
    """The peers, and the bfloat16 product."""
    arrays, is_gpu, k = session.arrays, session.device.is_gpu, operands.shape.k
    if isinstance(arrays, TorchArrays):
        limit = matmul_limit(is_gpu, row.mode, k, session.dtype)
        try:
            peer, notes = torch_peers.scaled_mm(
                arrays, operands, row.scales, row.mode, session.dtype, limit
            )
        except torch_peers.PeerRefusedError as refusal:
            row.notes.append(f"torch refused: {refusal}")
        else:
            row.notes += notes
            yield Entry(row, "torch", peer)
        if BF16 in session.contenders:
            yield Entry(row, BF16, torch_peers.bf16_mm(arrays, operands, row.scales))
    elif "numpy" in session.contenders:
        limit = matmul_limit(is_gpu, row.mode, k, "float32")
        yield Entry(row, "numpy", numpy_peers.float32_matmul(operands, row.scales, limit))
        yield Entry(row, "ml_dtypes", numpy_peers.ml_dtypes_matmul(operands, row.scales, limit))


def share_rivals(source: Row, rows: list[Row]) -> None:
    """Rows that were timed together show the same peers."""
    for row in rows:
        row.seconds |= source.seconds
        row.errors |= source.errors
        row.notes += [note for note in source.notes if note not in row.notes]
        row.failure = row.failure or source.failure


def run(session: Session, shapes: list[Shape]) -> Iterator[Row]:
    check_fits(session, shapes, len(session.configs))
    calls = [
        Matmul.laid_out(shape, scales, mode, session.dtype)
        for shape in shapes
        for scales, mode in session.pairings
    ]
    pinned = [each for config in session.configs for each in _pinned(session.device, calls, config)]
    session.device.prepare(calls)
    if pinned:  # Their kernels may be in no list, and a plan compiles just one for each.
        plan_of(session.device.context, *pinned).prepare()
    if session.tuned:
        session.tuned.prepare(calls)
    for shape in shapes:
        operands = session.operands(shape)
        for scales, mode in session.pairings:
            yield from _rows(session, operands, scales, mode)
        del operands
        session.arrays.release()


def _pinned(device: Device, calls: list[Matmul], config: str) -> list[Matmul]:
    """The calls that a configuration can run. The rows of the others will say why it cannot."""
    suited, refusals = [], []
    for call in (replace(call, config=config) for call in calls):
        try:
            device.explain(call)
        except Error as refusal:
            refusals.append(refusal)
        else:
            suited.append(call)
    if not suited:
        raise CommandError(f"--config suits none of the problems: {refusals[0]}")
    return suited


def _rows(session: Session, operands: Operands, scales: str, mode: str) -> list[Row]:
    """A row for the heuristic, and one for each pinned configuration, all timed together."""
    shape = operands.shape
    call = Matmul.laid_out(shape, scales, mode, session.dtype)
    rows, entries = [], []
    for index, config in enumerate(["", *session.configs]):
        case = f"pinned {index}" if index else "heuristic" if session.configs else ""
        row = new_row(session, shape, scales, mode, case)
        rows.append(row)
        pinned = replace(call, config=config)
        try:
            row.config = session.device.explain(pinned)
        except Error as refusal:
            row.config, row.failure = config, str(refusal)
            continue
        entries.append(Entry(row, OURS, ours(session, session.device, operands, row, pinned)))
    if session.tuned:
        rows[0].tuned_config = session.tuned.explain(call)
        entries.append(Entry(rows[0], TUNED, ours(session, session.tuned, operands, rows[0], call)))
    peers = new_row(session, shape, scales, mode)
    session.measure([*entries, *rivals(session, operands, peers)])
    share_rivals(peers, rows)
    return rows
