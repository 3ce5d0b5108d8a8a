"""Which of fp8rt's contexts answers for JAX's devices: when tracing, lowering and running."""

import functools

import jax

from .._context import Context, _defaults, context_of
from .._library import call
from ._handlers import library

# A GPU's need of workspace follows from shapes and layouts, so one model answers for all.
_TYPICAL_GPUS = {"cuda": "sm_90", "rocm": "gfx942"}
# Queued work and command buffers may use a context's kernels at any later time.
_lent: set[Context] = set()


def default_context() -> Context:
    """That of JAX's default device. A trace has no device, so it takes this one's formats."""
    device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    if device.platform not in ("gpu", "cuda", "rocm"):
        return context_of("cpu")
    vendor = "hip" if "rocm" in device.client.platform_version.lower() else "cuda"
    return context_of(f"{vendor}:{device.local_hardware_id}")


def planning_context(platform: str) -> Context:
    """One that can size a call's workspace, on a machine that may lack the platform."""
    return context_of("cpu") if platform == "cpu" else _offline_context(_TYPICAL_GPUS[platform])


@functools.cache
def _offline_context(architecture: str) -> Context:
    return Context(offline=architecture)


def lend_default_contexts() -> None:
    """Those of `with` blocks are not lent: XLA runs a function after its caller has moved on."""
    for context in list(_defaults.values()):
        _lent.add(context)
        call(library().fp8rt_xla_lend_context, context._handle)
