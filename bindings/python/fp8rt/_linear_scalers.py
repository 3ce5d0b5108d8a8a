"""Launches a layer's passes in the context that its scalers share."""

import contextlib
from typing import Any

from ._context import Context
from ._errors import Error
from ._launch import Call, Matrices, Operation, context_for, launch
from ._library import Handle
from ._place import Place
from ._scaler import Scaler
from ._shortcut import Shortcut, find_shortcut, keep_shortcut


class LayerScalers:
    def __init__(self, roles: tuple[Scaler | None, ...]) -> None:
        # The input's, the weight's and the gradient's.
        self.roles = roles
        self.given = tuple(dict.fromkeys(scaler for scaler in roles if scaler is not None))

    def find_shortcut(self, place: Place, key: object) -> Shortcut | None:
        context = self._context(place)
        for scaler in self.given:
            if not scaler._settled or scaler._context is not context:
                return None
        return find_shortcut(context, key)

    def repeat(self, shortcut: Shortcut, place: Place, given: Matrices) -> list[Any]:
        if not self.given:
            return shortcut.run(given, None)
        results = shortcut.run(given, self._handles())
        for scaler in self.given:
            scaler._place = place
        return results

    def keep_shortcut(
        self,
        place: Place,
        key: object,
        bound: Call,
        given: Matrices,
        used: Matrices,
        note: Any = None,
    ) -> None:
        keep_shortcut(self._context(place), key, bound, given, used, note)

    def launch(
        self, operation: Operation, place: Place, matrices: Matrices, settings: tuple[Any, ...]
    ) -> Call:
        """Scalers without a device join the others' context if the call succeeds."""
        context = context_for(place)
        if all(scaler._settled for scaler in self.given):
            return self._launch(operation, place, matrices, settings)
        with contextlib.ExitStack() as locks:
            # One order for every thread, since layers may share scalers in different roles.
            for scaler in sorted(self.given, key=id):
                locks.enter_context(scaler._lock)
            context = next((each._context for each in self.given if each._settled), context)
            for scaler in self.given:
                scaler._move(context)
            bound = self._launch(operation, place, matrices, settings)
            for scaler in self.given:
                scaler._settled = True
            return bound

    def _context(self, place: Place) -> Context:
        return self.given[0]._context if self.given else context_for(place)

    def _launch(
        self, operation: Operation, place: Place, matrices: Matrices, settings: tuple[Any, ...]
    ) -> Call:
        context = self._context(place)
        for scaler in self.given:
            scaler._check_device(place)
            if scaler._context is not context:
                raise Error(
                    "the scalers are in different contexts, but one call's must share theirs"
                )
        bound = launch(operation, place, matrices, settings, context, self._handles())
        for scaler in self.given:
            scaler._place = place
        return bound

    def _handles(self) -> list[Handle | None]:
        return [None if scaler is None else scaler._handle for scaler in self.roles]
