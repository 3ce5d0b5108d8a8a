"""The linear layer as a primitive: its two passes as custom calls, and its derivative.

The forward pass is three calls where the C ABI offers one. XLA can then quantize an input once for
all the layers that read it, and `remat` recomputes only what the backward pass needs.

Under `jax.custom_vjp`, a `vmap` would add up the amaxes of a shared scaler, and hold a gradient of
the weight for each member of the batch. A primitive becomes a loop before it is differentiated, so
both accumulate as they do in any other loop.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._abi import SCALING_DELAYED, SCALING_DYNAMIC
from .._errors import Error, Status
from .._linear import Encoding, LayerRecipe
from .._quantize import Recipe
from ._custom_call import LINEAR_BACKWARD, MATMUL, Call, custom_call
from ._operands import ArrayType, Operand, aligned_fp8, reading, writing
from ._sharding import aval_beside, loop_over_batch, maximum_over_replicas
from ._state import Arrays, run_quantize, run_with_scaler

# Its operands are the leaves of (inputs, states, probes).
linear_p = Primitive("fp8rt_linear")
# y's tangent, which is only ever transposed. Its operands are the leaves of (residuals, tangents).
tangent_p = Primitive("fp8rt_linear_tangent")
# For the input, the weight and the gradient.
PerScaler = tuple[jax.Array | None, ...]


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

    def collecting(self, probes: PerScaler) -> "Layer":
        """Makes each delayed scaler dynamic unless its probe carries the amax back."""
        scalers = tuple(
            each._replace(scaling=SCALING_DYNAMIC, history=0, algorithm=0)
            if each and each.scaling == SCALING_DELAYED and probe is None
            else each
            for each, probe in zip(self.recipe.scalers, probes, strict=True)
        )
        return self._replace(recipe=self.recipe._replace(scalers=scalers))


class Inputs(NamedTuple):
    """x [M, K], w [K, N] and bias [N]; or their gradients, or those gradients' types."""

    x: Any
    w: Any
    bias: Any


class Saved(NamedTuple):
    """x^T [K, M] and w [K, N] in FP8, each if its gradient needs it."""

    input: Arrays
    weight: Arrays


def _forward(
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
        Operand(b.layout).T,
        None if bias is None else reading(bias),
        writing((m, n), layer.out_dtype),
    )
    product = Call(MATMUL, operands, options=(("fast_accum", layer.recipe.fast_accum),))
    (y,) = custom_call(product, *rows, *cols, *([] if bias is None else [bias]))
    return y, Saved(saved_input, saved_weight), (x_amax, w_amax)


def _backward(
    layer: Layer, grad_y: jax.Array, saved: Saved, state: jax.Array | None, wanted: Inputs
) -> tuple[Inputs, jax.Array | None]:
    """Gives the `wanted` gradients, and grad_y's amax."""
    scaler = layer.recipe.scalers[2]
    operands = (
        reading(grad_y),
        wanted.w and _saved((wanted.w.shape[0], grad_y.shape[0]), layer.input),
        wanted.x and _saved((wanted.x.shape[1], grad_y.shape[1]), layer.weight),
        wanted.x and writing(*wanted.x),
        # The library's weight is [N, K], so JAX's is a column-major one.
        wanted.w and writing(*wanted.w).T,
        wanted.bias and writing(*wanted.bias),
    )
    call = Call(LINEAR_BACKWARD, operands, scaler, (("recipe", layer.recipe.code),))
    written, amax = run_with_scaler(call, [grad_y, *saved.input, *saved.weight], state)
    if scaler and call.writes_state and not (wanted.x or wanted.w):
        # Without a product, the call did not look at grad_y's magnitudes.
        amax = run_quantize(scaler, state, grad_y, None, None)[2]
    return Inputs(*[arrays[0] if arrays else None for arrays in written[3:]]), amax


def _saved(shape: tuple[int, int], encoding: Encoding) -> Operand:
    return Operand(aligned_fp8(shape, *encoding).layout)


def apply_layer(layer: Layer, inputs: Inputs, states: PerScaler, probes: PerScaler) -> jax.Array:
    leaves, tree = jax.tree.flatten((inputs, states, probes))
    return linear_p.bind(*leaves, layer=layer, tree=tree)


def _evaluate(*leaves: jax.Array, layer: Layer, tree: Any) -> jax.Array:
    inputs, states, _ = tree.unflatten(leaves)
    return _forward(layer.collecting((None,) * 3), inputs, states, Inputs(None, None, None))[0]


def _result_type(x: Any, w: Any, *_: Any, layer: Layer, tree: Any) -> Any:
    return aval_beside(x, ArrayType((x.shape[0], w.shape[1]), layer.out_dtype))


def _differentiate(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, layer: Layer, tree: Any
) -> tuple[jax.Array, Any]:
    inputs, states, _ = tree.unflatten(primals)
    nonzero = [None if isinstance(each, ad.Zero) else each for each in tangents]
    of_inputs, of_states, of_probes = tree.unflatten(nonzero)
    for scaler, of_state in zip(layer.recipe.scalers, of_states, strict=True):
        if scaler and scaler.scaling == SCALING_DELAYED and of_state is not None:
            raise Error(
                "a delayed scaler is being differentiated without fp8rt.jax.track, so its amaxes "
                "would be added up; write jax.grad(fp8rt.jax.track(loss), ...)"
            )
    layer = layer.collecting(of_probes)
    y, saved, amaxes = _forward(layer, inputs, states, _types_of(of_inputs))
    leaves, both = jax.tree.flatten(((saved, states[2], amaxes), (of_inputs, of_probes)))
    aval = jax.typeof(y).to_tangent_aval()
    if not jax.tree.leaves((of_inputs, of_probes)):
        return y, ad.Zero(aval)
    return y, tangent_p.bind(*leaves, layer=layer, tree=both, aval=aval)


def _transpose(grad_y: Any, *leaves: Any, layer: Layer, tree: Any, aval: Any) -> list[Any]:
    if isinstance(grad_y, ad.Zero):
        return [None] * len(leaves)
    residuals, (of_inputs, of_probes) = tree.unflatten(leaves)
    saved, state, amaxes = residuals
    gradients, gradient_amax = _backward(layer, grad_y, saved, state, _types_of(of_inputs))
    seen = [
        _probe_cotangent(amax, _aval_of(probe))
        for amax, probe in zip((*amaxes, gradient_amax), of_probes, strict=True)
        if probe is not None
    ]
    cotangents = [*[None] * len(jax.tree.leaves(residuals)), *jax.tree.leaves(gradients), *seen]
    pairs = zip(cotangents, leaves, strict=True)
    return [cotangent if ad.is_undefined_primal(leaf) else None for cotangent, leaf in pairs]


def _probe_cotangent(amax: jax.Array | None, aval: Any) -> jax.Array:
    if amax is None:
        return ad.instantiate_zeros(ad.Zero(aval))
    return jax.lax.convert_element_type(maximum_over_replicas(amax, aval)[None], aval.dtype)


def _aval_of(tangent: Any) -> Any:
    return tangent.aval if ad.is_undefined_primal(tangent) else jax.typeof(tangent)


def _types_of(tangents: Inputs) -> Inputs:
    avals = [None if each is None else _aval_of(each) for each in tangents]
    return Inputs(*[None if aval is None else ArrayType(aval.shape, aval.dtype) for aval in avals])


def _refuse_forward_mode(*_: Any, **params: Any) -> NoReturn:
    raise Error(
        "fp8rt.jax.linear has a derivative in reverse mode only; use jax.grad, jax.vjp or "
        "jax.jacrev",
        Status.UNSUPPORTED,
    )


linear_p.def_impl(_evaluate)
linear_p.def_abstract_eval(_result_type)
mlir.register_lowering(linear_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[linear_p] = _differentiate
batching.primitive_batchers[linear_p] = functools.partial(loop_over_batch, linear_p)

tangent_p.def_impl(_refuse_forward_mode)
tangent_p.def_abstract_eval(lambda *_, layer, tree, aval: aval)
mlir.register_lowering(tangent_p, _refuse_forward_mode)
ad.primitive_transposes[tangent_p] = _transpose
batching.primitive_batchers[tangent_p] = _refuse_forward_mode
