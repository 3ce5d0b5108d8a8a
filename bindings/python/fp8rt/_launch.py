"""Runs an operation on matrices, with as little work on the host as ctypes allows.

Each thread remembers, for every combination of layouts and options, the handles, structs and
workspace size of a call. Repeating it only re-points the handles whose memory has moved.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from . import _abi
from ._context import Context, context_of
from ._errors import Error
from ._library import Handle, call, fail, lib, unchecked, word
from ._matrix import Matrix
from ._place import NOWHERE, Place
from ._streams import Recording, current_stream, recordings

REMEMBERED_CALLS = 1024

# A call's scaler or group, or a layer's scalers.
State: TypeAlias = Handle | Sequence[Handle | None] | None
# Calls the library, given the state, and the run and the error record by reference.
Invoke: TypeAlias = Callable[[Any, Any, Any], int]
Matrices: TypeAlias = Sequence[Matrix | None]


class Operation:
    """A function of the library. `bind` takes a handle for each name, and then the settings."""

    def __init__(self, names: str, bind: Callable[..., Invoke]) -> None:
        self.names = names.split()
        self.bind = bind


class Call:
    """An operation bound to handles of its own."""

    def __init__(
        self, context: Context, operation: Operation, matrices: Matrices, settings: tuple[Any, ...]
    ) -> None:
        self.handles = [matrix and matrix.wrap(context) for matrix in matrices]
        self.addresses: list[Any] = [matrix and matrix.addresses for matrix in matrices]
        self.workspace_bytes = 0
        self._tensors = [handle and handle.argument for handle in self.handles]
        self._invoke = operation.bind(*self.handles, *settings)
        self._run = _abi.Run()
        self._error = _abi.ErrorRecord()
        self._run_pointer = ctypes.byref(self._run)
        self._error_pointer = ctypes.byref(self._error)

    def point(self, index: int, addresses: tuple[int, int]) -> None:
        """Moves a handle to other memory of the same layout."""
        # Forgotten first, so that Ctrl-C cannot leave a handle other than we believe it is.
        self.addresses[index] = None
        if unchecked.tensor_set_address(
            self._tensors[index], word(addresses[0]), word(addresses[1]), self._error_pointer
        ):
            fail(self._error)
        self.addresses[index] = addresses

    def queue(self, place: Place, stream: int, state: State) -> object:
        """Runs the call on the memory that it points to, and gives the workspace's owner."""
        run = self._run
        run.stream = stream
        workspace = None
        if self.workspace_bytes:
            workspace, address = place.workspace(self.workspace_bytes)
            run.workspace, run.workspace_bytes = address, address and self.workspace_bytes
        if self._invoke(state, self._run_pointer, self._error_pointer):
            fail(self._error)
        return workspace

    def add_to(self, plan: Handle, state: State) -> None:
        if self._invoke(state, ctypes.byref(_abi.Run(plan=plan.address)), self._error_pointer):
            fail(self._error)


def workspace_of(plan: Handle) -> int:
    size = ctypes.c_uint64()
    call(lib.plan_workspace, plan, size)
    return size.value


def launch(
    operation: Operation,
    place: Place,
    matrices: Matrices,
    settings: tuple[Any, ...] = (),
    context: Context | None = None,
    state: State = None,
) -> Call:
    """Queues the operation on `place`'s stream. `settings` hold all else that shapes the call."""
    stream = place.stream()
    kept = _recording_of(place, stream) if recordings else None
    wait = place.synchronous
    parts: list[Any] = [operation, settings, place]
    for matrix in matrices:
        if matrix is None:
            parts.append(None)
            continue
        parts.append(matrix.key)
        if matrix.place is not place:
            wait |= _admit(operation.names[len(parts) - 4], matrix, place)
        elif matrix.streams is not None and stream not in matrix.streams:
            matrix.share_with(stream)

    if context is None:
        context = context_for(place)
    key = tuple(parts)
    bound: Call | None = context._thread.calls.get(key)
    if bound is None:
        bound = _bind(context, operation, place, matrices, settings, state)
        remember(context._thread.calls, key, bound)
    for index, matrix in enumerate(matrices):
        if matrix and matrix.addresses != bound.addresses[index]:
            bound.point(index, matrix.addresses)
    workspace = bound.queue(place, stream, state)
    if kept is not None:
        kept.append((matrices, state, workspace))
    if wait:
        call(lib.synchronize, context._handle, stream)
    return bound


def remember(calls: dict[Any, Any], key: object, value: object) -> None:
    if len(calls) >= REMEMBERED_CALLS and key not in calls:
        del calls[next(iter(calls))]
    calls[key] = value


def context_for(place: Place) -> Context:
    if place is NOWHERE:
        raise Error("a placeholder has no memory, so only a Plan can take it")
    return context_of(place.device)


def _recording_of(place: Place, stream: int) -> Recording | None:
    recording = recordings.get((place.device, stream))
    # The call would run once, now, and be missing from every replay.
    if recording is None and (place.device, current_stream(place.device)) in recordings:
        raise Error(
            f"{place.framework} arrays run on a stream of their own, which this Graph is not "
            "recording; use fp8rt.Array, or the framework's own graphs"
        )
    return recording


def _bind(
    context: Context,
    operation: Operation,
    place: Place,
    matrices: Matrices,
    settings: tuple[Any, ...],
    state: State,
) -> Call:
    bound = Call(context, operation, matrices, settings)
    if place.lends_workspace:
        plan = Handle(lib.plan_destroy, lib.plan_create, context._handle)
        bound.add_to(plan, state)
        bound.workspace_bytes = workspace_of(plan)
    return bound


def check_device(name: str, matrix: Matrix, place: Place) -> None:
    if matrix.place.device != place.device:
        raise Error(
            f"{name} is on {matrix.place.device}, but the first input is on {place.device}, and "
            "a call's arrays must share a device"
        )


def _admit(name: str, matrix: Matrix, place: Place) -> bool:
    """Orders another framework's array before the call, and says whether to wait after it."""
    check_device(name, matrix, place)
    if place.device == "cpu" or matrix.place.owned_by_library:
        return False
    call(lib.synchronize, context_of(place.device)._handle, matrix.place.stream())
    return True
