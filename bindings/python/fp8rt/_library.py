"""Loads libfp8rt, turns its statuses into exceptions, and owns its handles."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from . import _abi
from ._errors import Error, OutOfMemoryError, Status

T = TypeVar("T")


@functools.cache
def _load() -> ctypes.CDLL:
    path = os.environ.get("FP8RT_LIBRARY") or str(Path(__file__).with_name("libfp8rt.so"))
    try:
        library = ctypes.CDLL(path)
        major, minor = divmod(library.fp8rt_version() // 100, 100)
    except (OSError, AttributeError) as problem:
        raise Error(
            f"cannot load fp8rt's library: {problem}. Install the package with pip, or set "
            "FP8RT_LIBRARY to the path of libfp8rt.so",
            Status.UNAVAILABLE,
        ) from None
    if major != _abi.VERSION_MAJOR or minor < _abi.VERSION_MINOR:
        raise Error(
            f"{path} is version {major}.{minor}, but this package needs "
            f"{_abi.VERSION_MAJOR}.{_abi.VERSION_MINOR} or a later minor version",
            Status.UNAVAILABLE,
        )
    return library


class _Functions:
    """The library's functions without their prefix. Each is declared when first used."""

    def __getattr__(self, name: str) -> Any:
        if name not in _abi.FUNCTIONS:
            raise AttributeError(name)
        function = _load()["fp8rt_" + name]
        function.restype, *function.argtypes = _abi.FUNCTIONS[name]
        setattr(self, name, function)
        return function


lib = _Functions()
word = ctypes.c_void_p.from_param


@functools.cache
def unchecked(name: str, holds_gil: bool = False) -> Any:
    """A function for repeated calls, where converting arguments would be most of ctypes' cost.

    Each must be None, a ctypes object or from `word`: a bare int would lose its top half.
    """
    return (ctypes.PyDLL if holds_gil else ctypes.CDLL)(_load()._name)["fp8rt_" + name]


def decode(text: bytes | None) -> str:
    return (text or b"").decode(errors="replace")


def error_of(record: _abi.ErrorRecord) -> Error:
    # A later minor version of the library may know more statuses.
    status = Status(min(record.status, Status.INTERNAL))
    kind = OutOfMemoryError if status == Status.OUT_OF_MEMORY else Error
    return kind(decode(record.message), status)


def call(function: Callable[..., int], *arguments: Any) -> None:
    record = _abi.ErrorRecord()
    if function(*arguments, record):
        raise error_of(record)


def read_bytes(function: Callable[..., int], *before: Any, after: tuple[Any, ...] = ()) -> bytes:
    """The answer of a function that takes (buffer, capacity, size)."""
    size = ctypes.c_uint64()
    call(function, *before, None, 0, size, *after)
    while True:
        buffer = ctypes.create_string_buffer(size.value)
        try:
            call(function, *before, buffer, len(buffer), size, *after)
            return buffer.raw[: size.value]
        except Error:
            # A report can grow between two calls, as when another process fills the cache.
            if size.value <= len(buffer):
                raise


def read_text(function: Callable[..., int], *arguments: Any) -> str:
    return decode(read_bytes(function, *arguments).rstrip(b"\0"))


def record_of(kind: type[T], struct: _abi.Struct, **others: Any) -> T:
    """A dataclass of the struct's fields of the same names, unless `others` has them."""
    fields = {name: getattr(struct, name) for name in kind.__annotations__.keys() - others.keys()}
    texts = {name: decode(it) for name, it in fields.items() if isinstance(it, bytes | None)}
    return kind(**fields | texts | others)


class Handle:
    """Owns one object of the library, and stands for it as an argument."""

    __slots__ = ("_as_parameter_", "_destroy", "_process", "address")

    def __init__(self, destroy: Any, create: Callable[..., int], *arguments: Any) -> None:
        self._as_parameter_ = ctypes.c_void_p()
        self._destroy = destroy
        self._process = os.getpid()
        call(create, *arguments, self._as_parameter_)
        self.address = self._as_parameter_.value

    def __reduce__(self) -> NoReturn:
        raise Error(
            "this object belongs to a device and cannot be pickled or copied", Status.UNSUPPORTED
        )

    # The defaults outlive this module's globals. An exiting process may have lost its driver, and
    # a forked child must leave its parent's objects alone; the system reclaims both.
    def __del__(
        self,
        exiting: Callable[[], bool] = sys.is_finalizing,
        process: Callable[[], int] = os.getpid,
    ) -> None:
        if not exiting() and process() == self._process:
            self._destroy(self._as_parameter_)
