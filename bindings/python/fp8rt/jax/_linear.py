"""The differentiable linear layer."""

import functools
import math
from typing import Literal, TypeAlias

import jax

from .._arguments import AnyArray, DTypeLike, choice, flag, refuse
from .._errors import Error
from .._linear import RECIPES, LayerRecipe, encodings
from ._custom_call import default_context
from ._layer import Inputs, Layer, PerScaler, apply_layer
from ._operands import checked_bias, float_dtype, floats
from ._scaler import Scalers, check_single
from ._sharding import check_not_split, vary_alike
from ._tracking import check_amax_can_return

RecipeName: TypeAlias = Literal["tensor", "row", "block"]


def linear(
    x: AnyArray,
    w: AnyArray,
    bias: AnyArray = None,
    *,
    recipe: RecipeName | None = None,
    scalers: Scalers | None = None,
    out_dtype: DTypeLike = None,
    fast_accum: bool = False,
) -> jax.Array:
    """`x @ w + bias` in FP8, for x [..., K], w [K, N] and bias [N]; its gradients are FP8 too.

    The result has x's dtype unless `out_dtype` is given, and each gradient has its operand's.
    Scaling is dynamic unless `scalers` says otherwise. The default recipe is "row", or "tensor"
    with a delayed or a static scaler, which no other recipe takes.
    """
    x, w = floats("x", x), floats("w", w)
    if w.ndim != 2 or x.shape[-1] != w.shape[0]:
        raise Error(
            f"x is {list(x.shape)} and w is {list(w.shape)}, but they must be [..., K] and [K, N]"
        )
    inputs = Inputs(x, w, checked_bias(bias, w.shape[1]))
    for name, array in inputs._asdict().items():
        if array is not None:
            check_not_split(name, array)
    scalers = _checked_scalers(scalers)
    states = tuple(each and each.state for each in scalers)
    if recipe is None:
        recipe = "row" if all(each is None for each in states) else "tensor"
    layer_recipe = LayerRecipe(
        choice("recipe", recipe, RECIPES),
        flag("fast_accum", fast_accum),
        tuple(None if each is None else each._recipe for each in scalers),
    )
    dtype = x.dtype if out_dtype is None else float_dtype("out_dtype", out_dtype)
    layer = Layer(layer_recipe, *encodings(default_context(), layer_recipe), dtype)
    return _fp8_linear(layer, inputs, states, tuple(each and each._probe for each in scalers))


def _checked_scalers(scalers: Scalers | None) -> Scalers:
    if scalers is None:
        return Scalers()
    if isinstance(scalers, dict):
        raise Error(
            "scalers is a dict, but must be an fp8rt.jax.Scalers. A checkpoint holds scalers' "
            "states without their options, so restore it with new scalers as its target"
        )
    if not isinstance(scalers, Scalers):
        raise refuse("scalers", scalers, "an fp8rt.jax.Scalers, or None")
    for role, scaler in scalers._asdict().items():
        if scaler is not None:
            check_single(f"scalers.{role}", scaler)
            check_amax_can_return(f"scalers.{role}", scaler)
    return scalers


@functools.partial(jax.jit, static_argnums=0)
def _fp8_linear(layer: Layer, inputs: Inputs, states: PerScaler, probes: PerScaler) -> jax.Array:
    # The probes keep their types, so that nothing sums their cotangents over devices.
    (x, w, bias), states = vary_alike((inputs, states))
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    y = apply_layer(layer, Inputs(rows, w, bias), states, probes)
    return y.reshape(*x.shape[:-1], w.shape[1])
