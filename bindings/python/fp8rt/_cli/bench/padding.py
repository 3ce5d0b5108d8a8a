"""The cost of sizes that are not multiples of 16, against the aligned shape just above them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..calls import Matmul
from ..problems import Shape, round_up
from . import matmul
from .rows import OURS, Row
from .session import Entry, Session


def cases(shape: Shape) -> list[tuple[str, Shape, bool]]:
    """Each case's name, its shape, and whether its operands are dense instead of laid out."""
    aligned = replace(shape, n=round_up(shape.n, 16), k=round_up(shape.k, 16))
    n = shape.n - 3 if shape.n == aligned.n else shape.n
    k = shape.k - 5 if shape.k == aligned.k else shape.k
    return [
        ("aligned", aligned, False),
        ("ragged N", replace(aligned, n=n), False),
        ("ragged K", replace(aligned, k=k), False),
        ("ragged N+K", replace(aligned, n=n, k=k), False),
        # K alone sets an operand's pitch, so a ragged N never needs a repack.
        ("ragged K dense", replace(aligned, k=k), True),
        ("ragged N+K dense", replace(aligned, n=n, k=k), True),
    ]


def run(session: Session, shapes: list[Shape]) -> Iterator[Row]:
    matmul.check_fits(session, [replace(shape, k=3 * shape.k) for shape in shapes], rivals=6)
    session.device.prepare(
        [
            _call(session, variant, scales, mode, dense)
            for shape in shapes
            for _, variant, dense in cases(shape)
            for scales, mode in session.pairings
        ]
    )
    for shape in shapes:
        yield from _rows(session, shape)
        session.arrays.release()


def _call(session: Session, shape: Shape, scales: str, mode: str, dense: bool) -> Matmul:
    call = Matmul.laid_out(shape, scales, mode, session.dtype)
    return call.with_dense_operands() if dense else call


def _rows(session: Session, shape: Shape) -> Iterator[Row]:
    variants = dict.fromkeys(variant for _, variant, _ in cases(shape))
    data = {variant: session.operands(variant) for variant in variants}
    aligned = next(iter(data))
    for scales, mode in session.pairings:
        entries = []
        for case, variant, dense in cases(shape):
            row = matmul.new_row(session, variant, scales, mode, case)
            row.shape = shape
            call = _call(session, variant, scales, mode, dense)
            row.config = session.device.explain(call)
            contender = matmul.ours(session, session.device, data[variant], row, call)
            entries.append(Entry(row, OURS, contender))
        rows = [entry.row for entry in entries]
        peers = matmul.new_row(session, aligned, scales, mode)
        session.measure([*entries, *matmul.rivals(session, data[aligned], peers)])
        matmul.share_rivals(peers, rows)
        for row in rows:
            if OURS in row.seconds and OURS in rows[0].seconds:
                row.cost = row.seconds[OURS] / rows[0].seconds[OURS]
            if peers.seconds and row is not rows[0]:
                row.notes.append("peers on the aligned shape")
        yield from rows
