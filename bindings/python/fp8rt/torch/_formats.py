"""Carries scalers and weights to the formats that a device multiplies: OCP or fnuz."""

import numpy as np
import torch

from .._context import Context
from .._dtypes import FORMATS
from .._group import Group
from .._quantized import from_codes
from .._scaler import Scaler

REAL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_SIGN_BIT, _OCP_NAN = 0x80, 0x7F
# With what a static scale is multiplied, so that about the same range stays covered.
_COUNTERPARTS = {
    "e4m3fn": ("e4m3fnuz", 2.0),
    "e4m3fnuz": ("e4m3fn", 0.5),
    "e5m2": ("e5m2fnuz", 1.0),
    "e5m2fnuz": ("e5m2", 1.0),
}


def is_fp8(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize == 1


def is_fnuz(device: torch.device) -> bool:
    if device.type not in ("cpu", "cuda"):
        return False
    return Context.current(device).native_formats.e4m3.endswith("fnuz")


def in_family(scaler: Scaler, fnuz: bool) -> Scaler:
    """The scaler itself, or else its equal in the other family, which has seen the same amaxes."""
    if scaler.format.endswith("fnuz") == fnuz:
        return scaler
    format, factor = _COUNTERPARTS[scaler.format]
    scale = factor * (scaler.scale or 0) if scaler.scaling == "static" else 0
    other = Scaler(scaler._recipe._replace(format=FORMATS[format], scale=scale), "cpu")
    if scaler.scaling == "delayed":
        _replay(scaler, other)
    return other


def _replay(source: Scaler, target: Scaler) -> None:
    group, history = Group([target]), source.history
    for amax in history[history > 0][::-1]:
        group.update([amax])
    target.observe(np.array([source.pending], np.float32))
    target.frozen = source.frozen


def to_fnuz(weight: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    codes, scales = from_codes(weight, scale, copy=False).as_fnuz().arrays()
    return codes.view(torch.float8_e4m3fnuz), scales.view(scale.shape)


def from_fnuz(weight: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Undoes `to_fnuz`, which never writes the two bytes that e4m3fn keeps for NaN."""
    codes = weight.view(torch.uint8)
    return codes.masked_fill(codes == _SIGN_BIT, _OCP_NAN).view(torch.float8_e4m3fn), scale / 2
