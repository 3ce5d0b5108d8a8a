"""Scalers on a benchmark's own stream, and the checks of their state."""

from __future__ import annotations

import numpy as np

from ... import _abi
from ..._arguments import FORMATS
from ..._library import Handle, call, lib
from .accuracy import WrongAnswerError
from .cases import HISTORY
from .device import Device


def new_scaler(device: Device, format: str, **fields: float) -> Handle:
    desc = _abi.ScalerDesc(format=FORMATS[format], **fields)
    return Handle(lib.scaler_destroy, lib.scaler_create, device.handle, desc)


class Delayed:
    """A delayed scaler whose one earlier step had this amax."""

    def __init__(self, device: Device, format: str, amax: float) -> None:
        self.handle = new_scaler(device, format, scaling=_abi.SCALING_DELAYED, history=HISTORY)
        self._device = device
        self._amax = device.floats(np.full((1, 1), amax, np.float32))
        self._state = Handle(lib.tensor_destroy, lib.scaler_view_state, self.handle)

    def seed(self) -> None:
        call(lib.scaler_reset, self.handle, self._device.run())
        call(lib.scaler_update, self.handle, self._amax, self._device.run())

    def check(self, index: int, amax: float) -> None:
        """That an element of the state has recorded this amax."""
        state = np.empty(_abi.STATE_HISTORY + HISTORY, np.float32)
        self._device.download(self._state, state)
        check_amax(float(state[index]), amax)


def check_amax(recorded: float, amax: float) -> None:
    if recorded != amax:
        raise WrongAnswerError(f"it recorded an amax of {recorded:g}, but the input's is {amax:g}")
