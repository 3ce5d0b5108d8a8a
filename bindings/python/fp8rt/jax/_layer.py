"""The linear layer's two passes as custom calls.

The forward pass is three calls where the C ABI offers one. XLA can then quantize an input once for
all the layers that read it, and `remat` recomputes only what the backward pass needs.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from .._abi import SCALING_DELAYED, SCALING_DYNAMIC
from .._linear import Encoding, LayerRecipe
from .._quantize import Recipe
from ._custom_call import LINEAR_BACKWARD, MATMUL, Call, custom_call
from ._operands import ArrayType, Operand, aligned_fp8, reading, writing
from ._primitive import PerScaler
from ._remat import named_product
from ._state import Arrays, run_quantize, run_with_scaler


class Inputs(NamedTuple):
    """x [M, K], w [K, N] and bias [N]; or their gradients, or those gradients' types."""

    x: Any
    w: Any
    bias: Any


class Saved(NamedTuple):
    """x^T [K, M] and w [K, N] in FP8, each if its gradient needs it, and that scaler's state."""

    input: Arrays
    weight: Arrays
    gradient_state: jax.Array | None


class Layer(NamedTuple):
    """All that is known of a layer while tracing. It has the methods of `Passes`."""

    recipe: LayerRecipe
    input: Encoding
    weight: Encoding
    out_dtype: np.dtype[Any]

    @property
    def scalers(self) -> tuple[Recipe | None, ...]:
        return self.recipe.scalers

    def scaler(self, index: int) -> Recipe:
        """The input's or the weight's."""
        format = (self.input, self.weight)[index].format
        return self.scalers[index] or Recipe(SCALING_DYNAMIC, format)

    def collecting(self, probes: PerScaler) -> "Layer":
        scalers = tuple(
            each._replace(scaling=SCALING_DYNAMIC, history=0, algorithm=0)
            if each and each.scaling == SCALING_DELAYED and probe is None
            else each
            for each, probe in zip(self.scalers, probes, strict=True)
        )
        return self._replace(recipe=self.recipe._replace(scalers=scalers))

    def result_type(self, inputs: Inputs) -> ArrayType:
        return ArrayType((inputs.x.shape[0], inputs.w.shape[1]), self.out_dtype)

    def forward(
        self, inputs: Inputs, states: PerScaler, wanted: Inputs
    ) -> tuple[jax.Array, Saved, PerScaler]:
        m, k = inputs.x.shape
        outs = self.inputs_like((m, k), True, bool(wanted.w))
        rows, saved_input, x_amax = run_quantize(self.scaler(0), states[0], inputs.x, *outs)
        y, saved_weight, w_amax = self.multiply(m, rows, *inputs[1:], states[1], bool(wanted.x))
        return y, Saved(saved_input, saved_weight, states[2]), (x_amax, w_amax, None)

    def inputs_like(
        self, shape: tuple[int, int], rows: bool, columns: bool
    ) -> tuple[Operand | None, Operand | None]:
        """An FP8 input and its transpose, each if it is asked for."""
        return (
            aligned_fp8(shape, *self.input) if rows else None,
            aligned_fp8(shape[::-1], *self.input) if columns else None,
        )

    def multiply(
        self, m: int, rows: Arrays, w: jax.Array, bias: Any, state: Any, saves_weight: bool
    ) -> tuple[jax.Array, Arrays, jax.Array | None]:
        """From an input of m `rows` in FP8, gives y, any saved weight, and the weight's amax."""
        k, n = w.shape
        b = aligned_fp8((n, k), *self.weight)
        for_later = aligned_fp8((k, n), *self.weight) if saves_weight else None
        saved_weight, cols, amax = run_quantize(self.scaler(1), state, w, for_later, b)
        operands = (
            reading_fp8((m, k), self.input),
            Operand(b.layout).T,
            None if bias is None else reading(bias),
            writing((m, n), self.out_dtype),
        )
        product = Call(MATMUL, operands, options=(("fast_accum", self.recipe.fast_accum),))
        (y,) = custom_call(product, *rows, *cols, *([] if bias is None else [bias]))
        return named_product(y), saved_weight, amax

    def backward(self, grad_y: jax.Array, saved: Saved, wanted: Inputs) -> tuple[Inputs, PerScaler]:
        scaler, state = self.scalers[2], saved.gradient_state
        operands = (
            reading(grad_y),
            wanted.w and reading_fp8((wanted.w.shape[0], grad_y.shape[0]), self.input),
            wanted.x and reading_fp8((wanted.x.shape[1], grad_y.shape[1]), self.weight),
            wanted.x and writing(*wanted.x),
            # The library's weight is [N, K], so JAX's is a column-major one.
            wanted.w and writing(*wanted.w).T,
            wanted.bias and writing(*wanted.bias),
        )
        call = Call(LINEAR_BACKWARD, operands, scaler, (("recipe", self.recipe.code),))
        written, amax = run_with_scaler(call, [grad_y, *saved.input, *saved.weight], state)
        if scaler and call.writes_state and not (wanted.x or wanted.w):
            # Without a product, the call did not look at grad_y's magnitudes.
            amax = run_quantize(scaler, state, grad_y, None, None)[2]
        gradients = Inputs(*[arrays[0] if arrays else None for arrays in written[3:]])
        return gradients, (None, None, amax)


def reading_fp8(shape: tuple[int, int], encoding: Encoding) -> Operand:
    return Operand(aligned_fp8(shape, *encoding).layout)
