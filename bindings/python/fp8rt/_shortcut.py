"""Repeats a call without checking it again.

A small kernel takes a GPU less time than checking its arguments takes Python. Whether a call passes
the checks, and what it must allocate, depends only on its options and its matrices' keys. So each
thread remembers those that passed, and one just like them only allocates, re-points and launches.
"""

from typing import Any

from . import _abi
from ._context import Context
from ._launch import Call, Matrices, State, remember
from ._place import Place
from ._quantized import Quantized
from ._streams import recordings


class Shortcut:
    """`given` has the operation's matrices as the user gave them, and None for a new output."""

    __slots__ = ("_call", "_dense", "_given", "_place", "_quantized", "note")

    def __init__(
        self, call: Call, place: Place, given: Matrices, used: Matrices, note: Any
    ) -> None:
        self._call = call
        self._place = place
        # Whatever else the checks worked out, for the caller.
        self.note = note
        slots = [(index, matrix) for index, matrix in enumerate(used) if matrix]
        new = [(index, each.shape, each.layout) for index, each in slots if not given[index]]
        self._given = [index for index, _ in slots if given[index]]
        self._dense = [
            (index, shape, layout.dtype)
            for index, shape, layout in new
            if layout.dtype < _abi.E4M3FN
        ]
        self._quantized = [
            (index, shape, layout.dtype, layout.block)
            for index, shape, layout in new
            if layout.dtype >= _abi.E4M3FN
        ]

    def run(self, given: Any, state: State) -> list[Any]:
        """Queues the call, and gives its new arrays and `Quantized`s in their slots."""
        place, call = self._place, self._call
        stream, known = place.stream(), call.addresses
        results: list[Any] = [None] * len(given)
        for index in self._given:
            matrix = given[index]
            if matrix.addresses != known[index]:
                call.point(index, matrix.addresses)
            if matrix.streams is not None and stream not in matrix.streams:
                matrix.share_with(stream)
        for index, shape, dtype in self._dense:
            results[index], address = place.allocate(shape, dtype)
            if (address, 0) != known[index]:
                call.point(index, (address, 0))
        for index, shape, dtype, block in self._quantized:
            matrix = place.quantized(shape, dtype, block)
            results[index] = Quantized(matrix)
            if matrix.addresses != known[index]:
                call.point(index, matrix.addresses)
        call.queue(place, stream, state)
        return results


def find_shortcut(context: Context, key: object) -> Shortcut | None:
    # A Graph must keep alive what it records, which `launch` sees to.
    if recordings:
        return None
    try:
        shortcut: Shortcut | None = context._thread.shortcuts.get(key)
    except TypeError:
        return None  # An option cannot be hashed. The checks will take it, or name it.
    return shortcut


def keep_shortcut(
    context: Context, key: object, call: Call, given: Matrices, used: Matrices, note: Any = None
) -> None:
    """Remembers a call that has just run, unless it had to wait for the device."""
    place, *others = {matrix.place for matrix in used if matrix}
    if others or place.synchronous:
        return
    try:
        hash(key)
    except TypeError:
        return
    remember(context._thread.shortcuts, key, Shortcut(call, place, given, used, note))
