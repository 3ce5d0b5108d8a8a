"""FP8 layers for Flax Linen."""

import dataclasses
from typing import Any, Literal

import jax
from flax import linen
from flax.linen.dtypes import promote_dtype
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT

from ._dot import dot_general
from ._flax import ScalersInit, apply_dense, check_options
from ._linear import RecipeName
from ._scaler import Scalers
from ._tracking import overwritten_by_gradient

__all__ = ["DelayedDotGeneral", "Dense"]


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


class DelayedDotGeneral(linen.Module):
    """A `dot_general_cls` with delayed scaling, in place of Flax's `Fp8DirectDotGeneralOp`.

    Its states are in the collection "_overwrite_with_gradient". Their gradients are the next
    step's states, which `TrainState.apply_gradients` puts in their place.
    """

    history: int = 1024
    algorithm: Literal["max", "most_recent"] = "max"
    margin: int = 0
    fast_accum: bool = False

    @linen.compact
    def __call__(self, *arguments: Any, **options: Any) -> jax.Array:
        fresh = Scalers.delayed(self.history, algorithm=self.algorithm, margin=self.margin)
        scalers = []
        for role, new in fresh._asdict().items():
            state = self.variable(OVERWRITE_WITH_GRADIENT, role, getattr, new, "state").value
            scalers.append(overwritten_by_gradient(dataclasses.replace(new, state=state)))
        options = {"scalers": Scalers(*scalers), "fast_accum": self.fast_accum, **options}
        return dot_general(*arguments, **options)
