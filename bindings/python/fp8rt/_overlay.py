"""Lays out a call's temporaries in one allocation, where those that are never live together share
bytes. That saves allocations on the host, and memory on the device."""

from collections.abc import Sequence

from ._matrix import ALIGNMENT, round_up


def overlay(sizes: Sequence[int], lives: Sequence[range]) -> tuple[list[int], int]:
    """Each one's offset, given its bytes and the steps from its first use to its last; and the
    bytes of all. The largest goes first, and each into the lowest gap that holds it."""
    placed: dict[int, range] = {}
    for index in sorted(range(len(sizes)), key=lambda at: -sizes[at]):
        size, life, offset = round_up(sizes[index], ALIGNMENT), lives[index], 0
        for other, taken in sorted(placed.items(), key=lambda it: it[1].start):
            is_live = lives[other].start < life.stop and life.start < lives[other].stop
            if is_live and taken.start < offset + size:
                offset = max(offset, taken.stop)
        placed[index] = range(offset, offset + size)
    total = max((it.stop for it in placed.values()), default=0)
    return [placed[index].start for index in range(len(sizes))], total
