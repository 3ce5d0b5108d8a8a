"""Turns users' arguments into the ABI's values. ctypes would truncate them in silence."""

import contextlib
import math
import numbers
import operator
import os
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from . import _abi
from ._dtypes import BLOCK_NAMES
from ._errors import Error

T = TypeVar("T")

# No framework is imported to name its types.
AnyArray: TypeAlias = Any
DTypeLike: TypeAlias = Any
Space: TypeAlias = Literal["default", "exhaustive"]
PathLike: TypeAlias = str | os.PathLike[str]

_BLOCK_CODES: dict[Any, int] = {
    **{block: code for code, block in BLOCK_NAMES.items()},
    **{f"{b[0]}x{b[1]}": code for code, b in BLOCK_NAMES.items() if isinstance(b, tuple)},
}
SPACES = {"default": _abi.SPACE_DEFAULT, "exhaustive": _abi.SPACE_EXHAUSTIVE}
ORDERS = {"row_major": _abi.LAYOUT_ROW_MAJOR, "column_major": _abi.LAYOUT_COLUMN_MAJOR}

_MOST_ELEMENTS = 2**48


def refuse(name: str, value: object, rule: str) -> Error:
    """The error for an argument that is not what `rule` says."""
    return Error(f"{name} is {reprlib.repr(value)}, but must be {rule}")


def one_of(choices: Iterable[object]) -> str:
    return "one of " + ", ".join(map(repr, choices))


def choice(name: str, value: object, choices: Mapping[str, T]) -> T:
    if isinstance(value, str) and value in choices:
        return choices[value]
    raise refuse(name, value, one_of(choices))


def some_of(name: str, value: Any, choices: tuple[str, ...]) -> tuple[str, ...]:
    """One name or a collection of them, in the order of `choices`."""
    names = (value,) if isinstance(value, str) else value
    if not isinstance(names, (tuple, list, set, frozenset)) or not all(
        isinstance(each, str) and each in choices for each in names
    ):
        listed = ", ".join(map(repr, choices[:-1]))
        raise refuse(name, value, f"a tuple of any of {listed} and {choices[-1]!r}")
    return tuple(each for each in choices if each in names)


def instance(name: str, value: object, kind: type[T]) -> T:
    if isinstance(value, kind):
        return value
    raise Error(f"{name} is of type {type(value).__name__}, but must be an fp8rt.{kind.__name__}")


def integer(name: str, value: Any, low: int = 0, high: int = 2**31 - 1) -> int:
    if type(value) is int and low <= value <= high:
        return value
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and low <= operator.index(value) <= high:
            return operator.index(value)
    raise refuse(name, value, f"an integer from {low} to {high}")


def real(name: str, value: Any) -> float:
    """A number, or an array of any framework that holds one."""
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if isinstance(value, numbers.Real) or hasattr(value, "item"):
            return float(value.item() if hasattr(value, "item") else value)
    raise refuse(name, value, "a number")


def positive_float32(name: str, value: Any) -> float:
    """One that became 0 as a float32 would stand for the library's default."""
    if not 2.0**-149 <= (number := real(name, value)) <= float(np.finfo(np.float32).max):
        raise refuse(name, value, "a positive number in float32's range")
    return number


def flag(name: str, value: object) -> bool:
    if value is True or value is False:
        return value
    if isinstance(value, (int, np.bool_)) and value in (0, 1):
        return bool(value)
    raise refuse(name, value, "True or False")


def text(name: str, value: object) -> bytes | None:
    if value is None:
        return None
    with contextlib.suppress(UnicodeError):
        if isinstance(value, (str, os.PathLike)) and b"\0" not in (encoded := os.fsencode(value)):
            return encoded
    raise refuse(name, value, "a string without NUL characters")


def shape_of(name: str, value: Any) -> tuple[int, ...]:
    sizes = value if isinstance(value, (tuple, list)) else (value,)
    shape = tuple(integer(f"a size in {name}", size, 0, _MOST_ELEMENTS) for size in sizes)
    if math.prod(max(size, 1) for size in shape) > _MOST_ELEMENTS:
        raise refuse(name, value, "a shape of at most 2^48 elements")
    return shape


def dtype_code(name: str, value: DTypeLike, choices: Mapping[str, int]) -> int:
    """Accepts a name, or a dtype of NumPy, JAX or PyTorch."""
    spelling = value.__name__ if isinstance(value, type) else str(value)
    spelling = spelling.removeprefix("torch.").removeprefix("float8_")
    if spelling not in choices:
        raise refuse(name, value, one_of(choices))
    return choices[spelling]


def block_code(name: str, value: object) -> int:
    try:
        return _BLOCK_CODES[tuple(value) if isinstance(value, list) else value]
    except (KeyError, TypeError):
        raise refuse(name, value, one_of(BLOCK_NAMES.values())) from None


def check_agrees(
    name: str, asked: int | None, found: int, names: Mapping[int, Any], holder: str = "out"
) -> None:
    if asked is not None and asked != found:
        raise Error(f"{name} is {names[asked]!r}, but {holder} has {names[found]!r}")
