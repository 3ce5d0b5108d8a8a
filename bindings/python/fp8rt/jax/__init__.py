"""FP8 layers for JAX, as XLA custom calls on the CPU, CUDA and ROCm.

    y = fp8rt.jax.linear(x, w)  # in place of x @ w, and of both products of its gradient

`fp8rt.jax.nnx` and `fp8rt.jax.linen` hold Flax layers.
"""

from . import _handlers

# First, so that an old JAX is refused before any module meets an API that it lacks.
_handlers.register()

from ._dot import dot_general, einsum  # noqa: E402
from ._frozen import matmul  # noqa: E402
from ._linear import linear, mlp, ragged_dot  # noqa: E402
from ._norm import Norm  # noqa: E402
from ._quantize import Quantized, quantize  # noqa: E402
from ._remat import products_saveable  # noqa: E402
from ._scaler import Scaler, Scalers  # noqa: E402
from ._tracking import track, update  # noqa: E402

__all__ = [
    "Norm",
    "Quantized",
    "Scaler",
    "Scalers",
    "dot_general",
    "einsum",
    "linear",
    "matmul",
    "mlp",
    "products_saveable",
    "quantize",
    "ragged_dot",
    "track",
    "update",
]

# Tracebacks and pickles then use the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__
