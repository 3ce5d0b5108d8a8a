"""JAX arrays, in and out through DLPack.

JAX lends no stream and frees an input as soon as Python drops it, so a call waits for its inputs
and then for its own work. Results are written in the library's memory and handed over finished.
"""

import functools
from typing import Any

import jax
import jax.core
import jax.dlpack

from .. import _dlpack
from .._arguments import AnyArray
from .._dtypes import NUMPY_CODES
from .._matrix import Place
from ._foreign import ForeignPlace
from ._numpy import Strided


class _Jax(ForeignPlace):
    framework = "JAX"

    def on(self, device: str) -> Place:
        return place_on(device)

    def publish(self, array: Any) -> AnyArray:
        return jax.dlpack.from_dlpack(array)


place_on = functools.cache(_Jax)


def read(array: Any) -> Strided:
    if isinstance(array, jax.core.Tracer):
        raise BufferError("it is a JAX tracer; under jit, grad and vmap, use fp8rt.jax")
    dtype = NUMPY_CODES.get(array.dtype)
    if dtype is None:
        return place_on("cpu"), None, array.shape, None, 0, array, ""
    # The capsule also keeps the buffer from being donated or deleted under a Quantized.
    capsule = array.block_until_ready().__dlpack__()
    device, _, shape, strides, address, _ = _dlpack.read(capsule)
    return place_on(device), dtype, shape, strides, address, capsule, "JAX's arrays are immutable"
