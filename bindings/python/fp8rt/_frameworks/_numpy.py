"""NumPy arrays."""

import math
from typing import Any, TypeAlias

from .._array import HOST, Host
from .._dtypes import NUMPY_CODES
from .._matrix import Place

# What `read` gives: the place, the dtype (None if unknown), the shape, the strides in elements
# (None if it needs a copy), the address, the owner, and why it cannot be written, if so.
Strided: TypeAlias = tuple[
    Place, int | None, tuple[int, ...], tuple[int, ...] | None, int, Any, str
]


def element_strides(strides: tuple[int, ...], size: int, address: int) -> tuple[int, ...] | None:
    """From strides that count bytes."""
    if not size or math.gcd(size, address, *strides) != size:
        return None
    return tuple(step // size for step in strides)


def sign(array: Host, addresses: list[int]) -> tuple[Any, ...]:
    addresses.append(address := array.ctypes.data)
    alignment = address % HOST.alignment
    return HOST, array.shape, array.strides, array.dtype, alignment, array.flags.writeable


def read(array: Host) -> Strided:
    address, read_only = array.ctypes.data, "" if array.flags.writeable else "it is read-only"
    strides = element_strides(array.strides, array.itemsize, address)
    return HOST, NUMPY_CODES.get(array.dtype), array.shape, strides, address, array, read_only
