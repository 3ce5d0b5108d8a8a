"""Loads libfp8rt_xla, and registers its handlers with a JAX that can take them."""

import ctypes
import functools
import os
import re
from pathlib import Path

from .. import _abi
from .._context import _compiler_path
from .._errors import Error, Status
from .._library import call, lib

TARGETS = (
    "fp8rt_quantize",
    "fp8rt_matmul",
    "fp8rt_linear_backward",
    "fp8rt_scaler_update",
    "fp8rt_norm_forward",
    "fp8rt_norm_backward",
    "fp8rt_activation_forward",
    "fp8rt_activation_backward",
)
_OLDEST_JAX = "0.10.2"
_GPU_STAGES = ("initialize", "execute")
_STAGES = {"cpu": ("execute",), "CUDA": _GPU_STAGES, "ROCM": _GPU_STAGES}


class UnavailableError(Error, ImportError):
    """Programs for which fp8rt.jax is optional catch it as they do any failed import."""

    def __init__(self, message: str) -> None:
        super().__init__(message, Status.UNAVAILABLE)


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _installed_jaxlib() -> str:
    try:
        import jaxlib.version
    except ImportError:
        return "none"
    return str(jaxlib.version.__version__)


def _require_jaxlib(oldest: str, reason: str) -> None:
    if _release(installed := _installed_jaxlib()) < _release(oldest):
        raise UnavailableError(
            f"{reason} jaxlib {oldest} or later, but {installed} is installed. "
            f"On Python 3.11 or later, run: pip install 'jax>={oldest}'"
        )


@functools.cache
def library() -> ctypes.CDLL:
    core = Path(os.environ.get("FP8RT_LIBRARY") or Path(__file__).parent.with_name("libfp8rt.so"))
    # With the core loaded, the handlers bind to that copy, whatever its file is called.
    lib.version()
    try:
        handlers = ctypes.CDLL(str(core.with_name("libfp8rt_xla.so")))
    except OSError as problem:
        raise UnavailableError(
            f"cannot load fp8rt's handlers for XLA: {problem}. They are built only where jaxlib "
            "is at hand: install JAX, then fp8rt again with pip's --no-build-isolation. In a "
            "source tree, give CMake FP8RT_JAXLIB_DIR"
        ) from None
    pointer, error = ctypes.c_void_p, ctypes.POINTER(_abi.ErrorRecord)
    handlers.fp8rt_xla_jaxlib_version.restype = ctypes.c_char_p
    handlers.fp8rt_xla_set_compiler_path.argtypes = [ctypes.c_char_p, error]
    handlers.fp8rt_xla_lend_context.argtypes = [pointer, error]
    handlers.fp8rt_xla_plan.argtypes = [pointer, pointer, ctypes.c_char_p, error]
    return handlers


def register() -> None:
    _require_jaxlib(_OLDEST_JAX, "fp8rt.jax needs")
    handlers = library()
    # An XLA that is older than a handler's headers may abort the process.
    built_with = handlers.fp8rt_xla_jaxlib_version().decode()
    _require_jaxlib(built_with, "this build of fp8rt's handlers needs")
    call(handlers.fp8rt_xla_set_compiler_path, _compiler_path(None) or b"")

    import jax

    for platform, stages in _STAGES.items():
        bundle = {
            stage: jax.ffi.pycapsule(handlers[f"fp8rt_xla_{platform.lower()}_{stage}"])
            for stage in stages
        }
        for target in TARGETS:
            jax.ffi.register_ffi_target(target, bundle, platform)
