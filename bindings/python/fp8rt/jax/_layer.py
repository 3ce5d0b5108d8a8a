"""The two passes of a linear layer, as custom calls.

The forward pass is three calls where the C ABI offers one. XLA can then quantize an input once for
all the layers that read it, and `remat` recomputes only what the backward pass needs.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from .._abi import SCALING_DYNAMIC
from .._linear_recipe import Encoding, LayerRecipe
from .._quantize import Recipe
from ._custom_call import custom_call
from ._description import LINEAR_BACKWARD, MATMUL, ArrayType, Description, Operand, transposed
from ._operands import aligned_fp8, reading, writing
from ._steps import Arrays, run_quantize, run_with_scaler


class Layer(NamedTuple):
    """All that is known of a layer while tracing."""

    recipe: LayerRecipe
    input: Encoding
    weight: Encoding
    out_dtype: np.dtype[Any]

    def scaler(self, index: int) -> Recipe:
        """The input's or the weight's."""
        format = (self.input, self.weight)[index].format
        return self.recipe.scalers[index] or Recipe(SCALING_DYNAMIC, format)


class Inputs(NamedTuple):
    """x [M, K], w [K, N] and bias [N]; or their gradients, or those gradients' types."""

    x: Any
    w: Any
    bias: Any


class Saved(NamedTuple):
    """x^T [K, M] and w [K, N] in FP8, each if its gradient needs it."""

    input: Arrays
    weight: Arrays


# For the input, the weight and the gradient.
PerScaler = tuple[jax.Array | None, ...]


def forward(
    layer: Layer, inputs: Inputs, states: PerScaler, wanted: Inputs
) -> tuple[jax.Array, Saved, PerScaler]:
    """Gives y, what the `wanted` gradients need, and the input's and the weight's amaxes."""
    x, w, bias = inputs
    (m, k), n = x.shape, w.shape[1]
    a, b = aligned_fp8((m, k), *layer.input), aligned_fp8((n, k), *layer.weight)
    input_for_later = aligned_fp8((k, m), *layer.input) if wanted.w else None
    weight_for_later = aligned_fp8((k, n), *layer.weight) if wanted.x else None
    rows, saved_input, x_amax = run_quantize(layer.scaler(0), states[0], x, a, input_for_later)
    saved_weight, cols, w_amax = run_quantize(layer.scaler(1), states[1], w, weight_for_later, b)

    operands = (
        Operand(a.layout),
        Operand(transposed(b.layout)),
        None if bias is None else reading(bias),
        writing((m, n), layer.out_dtype),
    )
    product = Description(MATMUL, operands, option=layer.recipe.fast_accum)
    (y,) = custom_call(product, *rows, *cols, *([] if bias is None else [bias]))
    return y, Saved(saved_input, saved_weight), (x_amax, w_amax)


def backward(
    layer: Layer, grad_y: jax.Array, saved: Saved, state: jax.Array | None, wanted: Inputs
) -> tuple[Inputs, jax.Array | None]:
    """Gives the `wanted` gradients, and grad_y's amax."""
    scaler = layer.recipe.scalers[2]
    operands = (
        reading(grad_y),
        wanted.w and _saved((wanted.w.shape[0], grad_y.shape[0]), layer.input),
        wanted.x and _saved((wanted.x.shape[1], grad_y.shape[1]), layer.weight),
        wanted.x and writing(*wanted.x),
        wanted.w and _writing_transposed(wanted.w),
        wanted.bias and writing(*wanted.bias),
    )
    description = Description(LINEAR_BACKWARD, operands, scaler, layer.recipe.code)
    written, amax = run_with_scaler(description, [grad_y, *saved.input, *saved.weight], state)
    if scaler and description.writes_state and not (wanted.x or wanted.w):
        # Without a product, the call did not look at grad_y's magnitudes.
        amax = run_quantize(scaler, state, grad_y, None, None)[2]
    return Inputs(*[arrays[0] if arrays else None for arrays in written[3:]]), amax


def _saved(shape: tuple[int, int], encoding: Encoding) -> Operand:
    return Operand(aligned_fp8(shape, *encoding).layout)


def _writing_transposed(result: ArrayType) -> Operand:
    """The library's weight is [N, K], so JAX's is a column-major one."""
    operand = writing(*result)
    return operand._replace(layout=transposed(operand.layout))
