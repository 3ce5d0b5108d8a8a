"""An FP8 layer for Flax NNX."""

from typing import Any

import jax
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from .._arguments import choice
from .._linear_recipe import RECIPES
from ._flax import ScalersInit, apply_dense, check_options
from ._linear import RecipeName

__all__ = ["Linear", "ScalerState"]


class ScalerState(nnx.Variable):
    """Holds a layer's `Scalers`. It is no `nnx.Param`, so optimizers leave it alone."""


class Linear(nnx.Linear):
    """`nnx.Linear` in FP8, with the same arguments and parameters.

    Scaling is dynamic, unless `scalers_init` makes the layer's scalers, as `Scalers.delayed` does.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        recipe: RecipeName = "tensor",
        scalers_init: ScalersInit | None = None,
        fast_accum: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, **options)
        check_options(
            self, scalers_init, dot_general=jax.lax.dot_general, promote_dtype=promote_dtype
        )
        choice("recipe", recipe, RECIPES)
        self.recipe = recipe
        self.fast_accum = fast_accum
        self.scalers = nnx.data(None if scalers_init is None else ScalerState(scalers_init()))

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        bias = None if self.bias is None else self.bias[...]
        scalers = None if self.scalers is None else self.scalers.get_value()
        y = apply_dense(self, inputs, self.kernel[...], bias, scalers, self.preferred_element_type)
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)
