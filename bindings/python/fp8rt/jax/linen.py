"""An FP8 layer for Flax Linen."""

import jax
from flax import linen
from flax.linen.dtypes import promote_dtype

from ._flax import ScalersInit, apply_dense, check_options
from ._linear import RecipeName

__all__ = ["Dense"]


class Dense(linen.Dense):
    """`linen.Dense` in FP8, with the same arguments and parameters.

    Scaling is dynamic, unless `scalers_init` makes the layer's scalers, as `Scalers.delayed` does.
    They then live in the collection "scalers".
    """

    recipe: RecipeName | None = None
    scalers_init: ScalersInit | None = None
    fast_accum: bool = False

    @linen.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        hooks = {"dot_general": None, "dot_general_cls": None, "promote_dtype": promote_dtype}
        check_options(self, self.scalers_init, **hooks)
        shape = (inputs.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        bias = scalers = None
        if self.use_bias:
            bias = self.param("bias", self.bias_init, shape[1:], self.param_dtype)
        if self.scalers_init is not None:
            scalers = self.variable("scalers", "scalers", self.scalers_init).value
        return apply_dense(self, inputs, kernel, bias, scalers)
