"""Carries scalers and weights to the formats that a device multiplies: OCP or fnuz."""

from typing import Any

import numpy as np
import torch

from .._context import Context
from .._dtypes import FORMATS
from .._errors import Error, Status
from .._group import Group
from .._quantized import from_codes
from .._scaler import Scaler

REAL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_SIGN_BIT, _OCP_NAN = 0x80, 0x7F
E8M0_NAN = 0xFF
# With what a static scale is multiplied, so that about the same range stays covered.
_COUNTERPARTS = {
    "e4m3fn": ("e4m3fnuz", 2.0),
    "e4m3fnuz": ("e4m3fn", 0.5),
    "e5m2": ("e5m2fnuz", 1.0),
    "e5m2fnuz": ("e5m2", 1.0),
}


def is_fp8(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize == 1


def is_mx(scale: torch.Tensor) -> bool:
    """MXFP8's scales are held as uint8, which no cast of a model touches and gloo can send."""
    return bool(scale.dtype == torch.uint8)


def as_bytes(scale: Any) -> Any:
    """A view of e8m0 scales as uint8. Anything else stays."""
    is_e8m0 = isinstance(scale, torch.Tensor) and scale.dtype == torch.float8_e8m0fnu
    return scale.view(torch.uint8) if is_e8m0 else scale


def scale_values(scale: torch.Tensor) -> torch.Tensor:
    """As float32, whose exponent MXFP8's byte is, except that 0 means the subnormal 2^-127."""
    if not is_mx(scale):
        return scale.float()
    return (scale.int() << 23).clamp_(min=1 << 22).view(torch.float32)


def mx_rounded_up(values: torch.Tensor) -> torch.Tensor:
    """The bytes of the least powers of two that reach these float32 values."""
    bytes_ = (values.view(torch.int32) + (1 << 23) - 1) >> 23
    return bytes_.where(values > 2.0**-127, 0).clamp(max=E8M0_NAN - 1).to(torch.uint8)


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
    if is_mx(scale) and (scale == E8M0_NAN - 1).any():
        cause = "an MXFP8 scale is 2^127, which cannot be doubled for this GPU's format, e4m3fnuz"
        raise Error(cause, Status.UNSUPPORTED)
    block = (1, 32) if is_mx(scale) else None
    codes, scales = from_codes(weight, scale, block=block, copy=False).as_fnuz().arrays()
    return codes.view(torch.float8_e4m3fnuz), as_bytes(scales).view(scale.shape)


def from_fnuz(weight: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Undoes `to_fnuz`, which never writes the two bytes that e4m3fn keeps for NaN."""
    codes, halved = weight.view(torch.uint8), scale - 1 if is_mx(scale) else scale / 2
    return codes.masked_fill(codes == _SIGN_BIT, _OCP_NAN).view(torch.float8_e4m3fn), halved
