"""The two passes of a norm and the layer after it, and of an MLP, as custom calls.

A norm or an activation writes FP8 directly, and what it wrote is not saved: backward reads its
inputs anyway, and makes the transpose from them.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .. import _abi
from .._linear import Encoding, LayerRecipe, gradient_recipe
from .._quantize import Recipe
from ._custom_call import (
    ACTIVATION_BACKWARD,
    ACTIVATION_FORWARD,
    MATMUL,
    NORM_BACKWARD,
    NORM_FORWARD,
    Call,
    Options,
    custom_call,
)
from ._layer import Inputs, Layer, Saved, reading_fp8
from ._operands import ArrayType, aligned_fp8, reading, writing
from ._primitive import PerScaler
from ._state import Arrays, run_quantize, run_with_scaler


class FusedInputs(NamedTuple):
    """x [M, K], the norm's weight and bias, and each layer's. Or their gradients, or types."""

    x: Any
    norm: tuple[Any, Any]
    weights: tuple[Any, ...]
    biases: tuple[Any, ...]

    @property
    def has_input(self) -> bool:
        """Of types: whether a gradient must pass through the layers that read x."""
        return any((self.x, *self.norm))


class _Saved(NamedTuple):
    # The norm's three inputs, or without a norm x^T in FP8.
    source: tuple[Any, ...]
    # The activation's inputs.
    hidden: Sequence[jax.Array]
    weights: Sequence[Arrays]
    states: PerScaler


class _Gradient(NamedTuple):
    """That of a layer's result, in whichever forms its own gradients need."""

    shape: tuple[int, int]
    values: Arrays
    rows: Arrays
    columns: Arrays


class Fused(NamedTuple):
    """It has the methods of `Passes`.

    `first` serves each weight that reads x. With an activation, `last` serves the last weight.
    """

    norm: Options | None
    first: Layer
    activation: Options = ()
    last: Layer | None = None

    @property
    def scalers(self) -> tuple[Recipe | None, ...]:
        return self.first.scalers + (self.last.scalers if self.last else ())

    def collecting(self, probes: PerScaler) -> "Fused":
        last = self.last and self.last.collecting(probes[3:])
        return self._replace(first=self.first.collecting(probes[:3]), last=last)

    def result_type(self, inputs: FusedInputs) -> ArrayType:
        return (self.last or self.first).result_type(Inputs(inputs.x, inputs.weights[-1], None))

    def forward(
        self, inputs: FusedInputs, states: PerScaler, wanted: FusedInputs
    ) -> tuple[jax.Array, _Saved, PerScaler]:
        x, first, last = inputs.x, self.first, self.last
        m, count = x.shape[0], len(inputs.weights) - bool(last)
        if self.norm is None:
            outs = first.inputs_like(x.shape, True, any(wanted.weights[:count]))
            rows, source, x_amax = run_quantize(first.scaler(0), states[0], x, *outs)
        else:
            source = x, *inputs.norm
            rows, x_amax = self._normalize(source, states[0], transposed=False)
        # Backward's barrier keeps alive whatever is saved, even if nothing reads it.
        source = source if wanted.has_input or any(wanted.weights[:count]) else ()
        products = [
            first.multiply(m, rows, w, bias, states[1], wanted.has_input)
            for w, bias in zip(inputs.weights[:count], inputs.biases, strict=False)
        ]
        hidden, weights, w_amaxes = zip(*products, strict=True)
        amaxes = x_amax, None if w_amaxes[0] is None else jnp.max(jnp.stack(w_amaxes)), None
        if last is None:
            return hidden[0], _Saved(source, (), weights, states), amaxes

        rows, h_amax = self._activate(hidden, states[3], transposed=False)
        w, bias, passes = inputs.weights[-1], inputs.biases[-1], _passes_activation(wanted)
        y, weight, w_amax = last.multiply(m, rows, w, bias, states[4], passes)
        hidden = hidden if passes or wanted.weights[-1] else ()
        saved = _Saved(source, hidden, (*weights, weight), states)
        return y, saved, (*amaxes, h_amax, w_amax, None)

    def backward(
        self, grad_y: jax.Array, saved: _Saved, wanted: FusedInputs
    ) -> tuple[FusedInputs, PerScaler]:
        # What is recomputed from saved values alone could be scheduled, and held, much earlier.
        grad_y, source, hidden = jax.lax.optimization_barrier((grad_y, *saved[:2]))
        saved = saved._replace(source=source, hidden=hidden)
        if self.last is None:
            how = saved.states[2], wanted.has_input, wanted.weights[0]
            gradient, amax = _quantize_gradient(self.first, grad_y, *how)
            return self._through_first([gradient], saved, wanted), (None, None, amax)

        last, passes = self.last, _passes_activation(wanted)
        how = saved.states[5], passes, wanted.weights[-1]
        gradient, last_amax = _quantize_gradient(last, grad_y, *how)
        if passes:
            like = ArrayType(self._activated_shape(hidden), hidden[0].dtype)
            grad_h = _input_gradient(last, gradient, saved.weights[-1], like)
            gradients, columns, amax = self._through_activation(grad_h, saved, wanted)
            found = self._through_first(gradients, saved, wanted)
        else:
            nothing = (None,) * (len(wanted.weights) - 1)
            found, amax, columns = FusedInputs(None, (None, None), nothing, nothing), None, ()
            if wanted.weights[-1]:
                columns = self._activate(hidden, saved.states[3], transposed=True)[0]
        grad_w = _weight_gradient(last, gradient, columns, wanted.weights[-1])
        grad_bias = _bias_gradient(last, gradient, wanted.biases[-1])
        found = found._replace(weights=(*found.weights, grad_w), biases=(*found.biases, grad_bias))
        return found, (None, None, amax, None, None, last_amax)

    def _normalize(self, source: Sequence[Any], state: Any, transposed: bool) -> tuple[Arrays, Any]:
        assert self.norm is not None
        outs = self.first.inputs_like(source[0].shape, not transposed, transposed)
        operands = *map(_reading, source), *outs
        call = Call(NORM_FORWARD, operands, self.first.scaler(0), self.norm)
        (*_, rows, columns), amax = run_with_scaler(call, jax.tree.leaves(source), state)
        return rows or columns, amax

    def _activated_shape(self, hidden: Sequence[jax.Array]) -> tuple[int, int]:
        m, n = hidden[0].shape
        return m, n // 2 if dict(self.activation)["packed"] else n

    def _activate(self, hidden: Sequence[Any], state: Any, transposed: bool) -> tuple[Arrays, Any]:
        assert self.last is not None
        outs = self.last.inputs_like(self._activated_shape(hidden), not transposed, transposed)
        operands = *map(_reading, (*hidden, None)[:2]), *outs
        call = Call(ACTIVATION_FORWARD, operands, self.last.scaler(0), self.activation)
        (*_, rows, columns), amax = run_with_scaler(call, hidden, state)
        return rows or columns, amax

    def _through_activation(
        self, grad_h: jax.Array, saved: _Saved, wanted: FusedInputs
    ) -> tuple[list[_Gradient], Arrays, jax.Array | None]:
        """In one call: its inputs' gradients, its own result's transpose, and the former's amax."""
        assert self.last is not None
        hidden, (scaler, encoding) = saved.hidden, _gradient_scaling(self.first)
        shape, outs = hidden[0].shape, list[Any]()
        for of_weight, of_bias in zip(wanted.weights[:-1], wanted.biases, strict=False):
            # The library takes no output without a tensor.
            needs_values = of_bias or not (wanted.has_input or of_weight)
            outs.append(writing(shape, grad_h.dtype) if needs_values else None)
            outs += _gradients_like(shape, encoding, wanted.has_input, of_weight)
        operands = (
            *map(_reading, (grad_h, *hidden, None)[:3]),
            *(*outs, None, None, None)[:6],
            self.last.inputs_like(grad_h.shape, False, bool(wanted.weights[-1]))[1],
        )
        call = Call(ACTIVATION_BACKWARD, operands, scaler, self.activation, self.last.scaler(0))
        written, amax = run_with_scaler(call, [grad_h, *hidden], *saved.states[2:4])
        gradients = [_Gradient(shape, *written[at : at + 3]) for at in (3, 6)[: len(hidden)]]
        return gradients, written[-1], amax

    def _through_first(
        self, gradients: Sequence[_Gradient], saved: _Saved, wanted: FusedInputs
    ) -> FusedInputs:
        first, source = self.first, saved.source
        columns = source
        if self.norm is not None and any(wanted.weights[: len(gradients)]):
            columns = self._normalize(source, saved.states[0], transposed=True)[0]
        weights = tuple(
            _weight_gradient(first, gradient, columns, like)
            for gradient, like in zip(gradients, wanted.weights, strict=False)
        )
        biases = tuple(map(functools.partial(_bias_gradient, first), gradients, wanted.biases))
        if not wanted.has_input:
            return FusedInputs(None, (None, None), weights, biases)

        like = wanted.x or ArrayType(source[0].shape, source[0].dtype)
        grad_x = None
        for gradient, weight in zip(gradients, saved.weights, strict=False):
            grad_x = _input_gradient(first, gradient, weight, like, grad_x)
        if self.norm is None:
            return FusedInputs(grad_x, (None, None), weights, biases)
        arrays = grad_x, *source[:2]
        outs = [it and writing(*it) for it in (like, *wanted.norm)]
        call = Call(NORM_BACKWARD, (*map(_reading, arrays), *outs), options=self.norm)
        written = run_with_scaler(call, jax.tree.leaves(arrays))[0][3:]
        grad_x, grad_weight, grad_bias = (it[0] if it else None for it in written)
        return FusedInputs(wanted.x and grad_x, (grad_weight, grad_bias), weights, biases)


def _passes_activation(wanted: FusedInputs) -> bool:
    return wanted.has_input or any(wanted.weights[:-1] + wanted.biases[:-1])


def _reading(array: jax.Array | None) -> Any:
    return None if array is None else reading(array)


def _gradient_scaling(layer: Layer) -> tuple[Recipe, Encoding]:
    """What `fp8rt_linear_backward` would use."""
    scaler = gradient_recipe(layer.recipe, layer.input)
    if scaler.scaling == _abi.SCALING_STATIC:
        scaler = scaler._replace(overflow=_abi.OVERFLOW_NAN)
    return scaler, Encoding(scaler.format, layer.input.block)


def _gradients_like(shape: Any, encoding: Encoding, for_input: Any, for_weight: Any) -> Any:
    return (
        aligned_fp8(shape, *encoding) if for_input else None,
        aligned_fp8(shape[::-1], *encoding) if for_weight else None,
    )


def _quantize_gradient(
    layer: Layer, grad_y: jax.Array, state: Any, for_input: bool, for_weight: Any
) -> tuple[_Gradient, jax.Array | None]:
    scaler, encoding = _gradient_scaling(layer)
    outs = _gradients_like(grad_y.shape, encoding, for_input, for_weight)
    rows, columns, amax = run_quantize(scaler, state, grad_y, *outs)
    return _Gradient(grad_y.shape, (grad_y,), rows, columns), amax


def _input_gradient(
    layer: Layer, gradient: _Gradient, weight: Arrays, like: ArrayType, added_to: Any = None
) -> Any:
    a = reading_fp8(gradient.shape, _gradient_scaling(layer)[1])
    b = reading_fp8((like.shape[1], gradient.shape[1]), layer.weight).T
    residual = () if added_to is None else (None, reading(added_to))
    call = Call(MATMUL, (a, b, None, writing(*like), *residual))
    return custom_call(call, *jax.tree.leaves((gradient.rows, weight, added_to)))[0]


def _weight_gradient(layer: Layer, gradient: _Gradient, columns: Arrays, like: Any) -> Any:
    if like is None:
        return None
    m, n = gradient.shape
    a = reading_fp8((like.shape[0], m), layer.input)
    b = reading_fp8((n, m), _gradient_scaling(layer)[1]).T
    return custom_call(Call(MATMUL, (a, b, None, writing(*like))), *columns, *gradient.columns)[0]


def _bias_gradient(layer: Layer, gradient: _Gradient, like: Any) -> Any:
    if like is None:
        return None
    unscaled = layer._replace(recipe=LayerRecipe(layer.recipe.code, False, (None,) * 3))
    found, _ = unscaled.backward(gradient.values[0], Saved((), (), None), Inputs(None, None, like))
    return found.bias
