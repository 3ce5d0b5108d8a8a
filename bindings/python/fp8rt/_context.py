"""Contexts, and the choice of the one that serves each device's arrays."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import logging
import os
import sys
import threading
from collections.abc import Iterable
from typing import Any, TypeAlias

from . import _abi
from ._arguments import SPACES, PathLike, Space, choice, flag, integer, refuse, text
from ._dtypes import DTYPE_NAMES
from ._errors import Error
from ._library import Handle, call, decode, lib, read_text, record_of

# "cpu", "cuda", "cuda:N", "hip", "hip:N", a torch.device, or None for the best one.
DeviceLike: TypeAlias = Any

_logger = logging.getLogger("fp8rt")
_LEVELS = {
    _abi.LOG_WARNING: logging.WARNING,
    _abi.LOG_INFO: logging.INFO,
    _abi.LOG_DEBUG: logging.DEBUG,
}


def _log(_user: int | None, level: int, message: bytes) -> None:
    _logger.log(_LEVELS.get(level, logging.DEBUG), "%s", decode(message))


_LOG_CALLBACK = _abi.LogFn(_log)
# Where wheels keep NVRTC and cuBLASLt 13, NVRTC 12, cuBLASLt 12, and hiprtc.
_WHEEL_FOLDERS = (
    "nvidia/cu13/lib",
    "nvidia/cuda_nvrtc/lib",
    "nvidia/cublas/lib",
    "_rocm_sdk_core/lib",
)


def _compiler_path(compiler_path: PathLike | None) -> bytes | None:
    """The caller's folders, then those of the compilers' wheels that Python can see."""
    wheels = [os.path.join(entry, folder) for folder in _WHEEL_FOLDERS for entry in sys.path]
    folders = [os.fsencode(os.path.abspath(folder)) for folder in wheels if os.path.isdir(folder)]
    return b":".join(filter(None, [text("compiler_path", compiler_path), *folders])) or None


def _device_text(device: DeviceLike) -> bytes | None:
    name = device
    if type(device).__module__ == "torch":
        # PyTorch's build for ROCm calls its GPUs "cuda" too.
        name = str(device).replace("cuda", "hip" if sys.modules["torch"].version.hip else "cuda")
    if not isinstance(name, str | None):
        raise refuse("device", device, 'a name such as "cpu" or "cuda:0", or a torch.device')
    return text("device", name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ContextInfo:
    """A context's device, and how many kernels it has had to make or read so far."""

    device: str
    name: str
    architecture: str
    processors: int
    memory_bytes: int
    kernels_compiled: int
    kernels_from_cache: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Formats:
    """The two formats that a device multiplies best, and whether its hardware takes them."""

    e4m3: str
    e5m2: str
    in_hardware: bool


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.calls: dict[Any, Any] = {}
        # What fp8rt.torch has found of its fused blocks, which includes their calls.
        self.guarded: dict[Any, Any] = {}
        self.blocks: list[contextlib.ExitStack] = []


class Context:
    """One device with its kernels. Each device gets a default one when it is first used.

    Inside `with context:`, or everywhere after `make_default()`, calls on that device's arrays use
    this one. With `offline="sm_90"` it needs no GPU, and can only plan and compile.
    """

    def __init__(
        self,
        device: DeviceLike = None,
        *,
        offline: str | None = None,
        cache_dir: PathLike | None = None,
        cache_limit_bytes: int | None = None,
        bake_cache: bool = False,
        compiler_path: PathLike | None = None,
        cpu_threads: int | None = None,
        max_multiprocessors: int | None = None,
        ignore_tuning: bool = False,
        check_addresses: bool = False,
        batch_invariant: bool = False,
        exclusive_device: bool = False,
    ) -> None:
        def limit(name: str, value: int | None, high: int = 2**31 - 1) -> int:
            return 0 if value is None else integer(name, value, 0, high)

        heard = [code for code, level in _LEVELS.items() if _logger.isEnabledFor(level)]
        options = _abi.ContextOptions(
            log_level=max(heard, default=_abi.LOG_WARNING),
            log=_LOG_CALLBACK,
            device=_device_text(device),
            offline_architecture=text("offline", offline),
            cache_dir=text("cache_dir", cache_dir),
            compiler_path=_compiler_path(compiler_path),
            cache_limit_bytes=limit("cache_limit_bytes", cache_limit_bytes, 2**64 - 1),
            bake_cache=flag("bake_cache", bake_cache),
            cpu_threads=limit("cpu_threads", cpu_threads),
            max_multiprocessors=limit("max_multiprocessors", max_multiprocessors),
            ignore_tuning=flag("ignore_tuning", ignore_tuning),
            check_addresses=flag("check_addresses", check_addresses),
            batch_invariant=flag("batch_invariant", batch_invariant),
            exclusive_device=flag("exclusive_device", exclusive_device),
        )
        self._handle = Handle(lib.context_destroy, lib.context_create, options)
        self._thread = _ThreadState()
        self.device: str = self.info.device

    @staticmethod
    def current(device: DeviceLike = None) -> Context:
        """The context that a device's arrays use now.

        Without a device, it is that of the innermost `with` block, else the best device's.
        """
        if device is None and (entered := _entered.get()):
            return entered[0]
        spelling = _device_text(device)
        if spelling not in _device_names:
            context = Context(device)
            _device_names[spelling] = context.device
            _defaults.setdefault(context.device, context)
        return context_of(_device_names[spelling])

    @property
    def info(self) -> ContextInfo:
        info = _abi.ContextInfo()
        call(lib.context_describe, self._handle, info)
        return record_of(ContextInfo, info)

    @property
    def native_formats(self) -> Formats:
        formats = _abi.Formats()
        call(lib.context_native_formats, self._handle, formats)
        e4m3, e5m2 = DTYPE_NAMES[formats.e4m3], DTYPE_NAMES[formats.e5m2]
        return Formats(e4m3=e4m3, e5m2=e5m2, in_hardware=bool(formats.in_hardware))

    def kernels(self, space: Space = "default") -> list[str]:
        """Every kernel that the heuristics, or the "exhaustive" tuner, can choose."""
        return read_text(
            lib.kernels_list, self._handle, choice("space", space, SPACES)
        ).splitlines()

    def compile(self, lines: str | Iterable[str]) -> None:
        """Compiles lines of `kernels()` into the cache, in parallel."""
        try:
            joined = lines if isinstance(lines, str) else "\n".join(lines)
        except TypeError:
            raise refuse("lines", lines, "a string or a list of strings") from None
        call(lib.kernels_compile, self._handle, text("lines", joined))

    def make_default(self) -> None:
        """Serves this device's arrays from now on, on every thread."""
        if self.device == "offline":
            raise Error("an offline context has no device whose default it could be")
        _defaults[self.device] = self

    def __enter__(self) -> Context:
        block = contextlib.ExitStack()
        if torch := sys.modules.get("torch"):
            # Autograd's own threads, which run a GPU's backward pass, would not see this block.
            block.enter_context(torch.autograd.set_multithreading_enabled(False))
        self._thread.blocks.append(block)
        _entered.set((self, *_entered.get()))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[1:])
        self._thread.blocks.pop().close()

    def __repr__(self) -> str:
        info = self.info
        return f"<fp8rt.Context {info.device} {info.architecture}>"


_entered: contextvars.ContextVar[tuple[Context, ...]] = contextvars.ContextVar(
    "fp8rt.contexts", default=()
)
_defaults: dict[str, Context] = {}
_device_names: dict[bytes | None, str] = {}


def context_of(device: str) -> Context:
    """`Context.current` for a device's full name, such as "cuda:0"."""
    for context in _entered.get():
        if context.device == device:
            return context
    return _defaults.get(device) or _defaults.setdefault(device, Context(device))


def describe_system(
    device: DeviceLike = None,
    *,
    cache_dir: PathLike | None = None,
    compiler_path: PathLike | None = None,
) -> str:
    """Text for people: the devices, the libraries found or tried, and the cache."""
    options = _abi.ContextOptions(
        device=_device_text(device),
        cache_dir=text("cache_dir", cache_dir),
        compiler_path=_compiler_path(compiler_path),
    )
    return read_text(lib.system_describe, options)
