"""A grouped matmul's two passes as custom calls, which are a linear layer's with `ends`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._matrix import SINGLE, Stacking
from .._offsets import padded_transpose
from .._quantize import Recipe
from ._custom_call import LINEAR_BACKWARD, MATMUL, Call, custom_call
from ._layer import Layer, Saved
from ._operands import ArrayType, Operand, grouped_fp8, reading, stack_of, writing
from ._primitive import PerScaler
from ._remat import named_product
from ._state import run_quantize, run_with_scaler


class RaggedInputs(NamedTuple):
    """x [T, K], w [G, K, N] and the sizes [G]; or their gradients, or those gradients' types."""

    x: Any
    w: Any
    group_sizes: Any


class Ragged(NamedTuple):
    """It has the methods of `Passes`."""

    layer: Layer

    @property
    def scalers(self) -> tuple[Recipe | None, ...]:
        return self.layer.scalers

    def collecting(self, probes: PerScaler) -> "Ragged":
        return Ragged(self.layer.collecting(probes))

    def result_type(self, inputs: RaggedInputs) -> ArrayType:
        return ArrayType((inputs.x.shape[0], inputs.w.shape[2]), self.layer.out_dtype)

    def forward(
        self, inputs: RaggedInputs, states: PerScaler, wanted: RaggedInputs
    ) -> tuple[jax.Array, tuple[Saved, jax.Array], PerScaler]:
        layer, (x, w, sizes) = self.layer, inputs
        (groups, k, n), ends = w.shape, ends_of(sizes, len(x))
        a, b = grouped_fp8(x.shape, *layer.input, SINGLE), self._stack(groups, n, k)
        padded = self._padded(len(x), k, groups) if wanted.w else None
        rows, saved_input, x_amax = run_quantize(layer.scaler(0), states[0], x, a, padded, ends)
        for_later = self._stack(groups, k, n) if wanted.x else None
        saved_weight, cols, w_amax = run_quantize(layer.scaler(1), states[1], w, for_later, b)
        operands = a.to_read, b.to_read.T, None, writing(*self.result_type(inputs)), reading(ends)
        product = Call(MATMUL, operands, options=(("fast_accum", layer.recipe.fast_accum),))
        (y,) = custom_call(product, *rows, *cols, ends)
        saved = Saved(saved_input, saved_weight, states[2])
        return named_product(y), (saved, ends), (x_amax, w_amax, None)

    def backward(
        self, grad_y: jax.Array, residuals: tuple[Saved, jax.Array], wanted: RaggedInputs
    ) -> tuple[RaggedInputs, PerScaler]:
        (saved, ends), (rows, n), scaler = residuals, grad_y.shape, self.scalers[2]
        state, groups = saved.gradient_state, len(ends)
        if not (wanted.x or wanted.w):
            amax = scaler and run_quantize(scaler, state, grad_y, None, None, ends)[2]
            return RaggedInputs(None, None, None), (None, None, amax)
        k = (wanted.x or wanted.w).shape[1]
        operands = (
            reading(grad_y),
            wanted.w and self._padded(rows, k, groups).to_read,
            wanted.x and self._stack(groups, k, n).to_read,
            wanted.x and writing(*wanted.x),
            # The library's matrices are [N, K], so JAX's are column-major ones.
            wanted.w and stack_of(writing(*wanted.w), wanted.w.shape).T,
            None,
            reading(ends),
        )
        call = Call(LINEAR_BACKWARD, operands, scaler, (("recipe", self.layer.recipe.code),))
        written, amax = run_with_scaler(call, [grad_y, *saved.input, *saved.weight, ends], state)
        grad_x, grad_w = (arrays[0] if arrays else None for arrays in written[3:5])
        return RaggedInputs(grad_x, grad_w, None), (None, None, amax)

    def _stack(self, groups: int, rows: int, cols: int) -> Operand:
        return grouped_fp8((rows, cols), *self.layer.weight, Stacking(groups))

    def _padded(self, rows: int, cols: int, groups: int) -> Operand:
        shape, like = padded_transpose(rows, cols, groups, self.layer.input.block)
        return grouped_fp8(shape, *self.layer.input, like)


def ends_of(sizes: jax.Array, rows: int) -> jax.Array:
    """The sum can overflow only after it has passed the last row, where the library holds it."""
    sizes = jnp.clip(sizes, 0, min(rows, jnp.iinfo(sizes.dtype).max))
    return jnp.cumsum(sizes, dtype=jnp.int32)
