"""The linear layer as a primitive, and its derivative.

Under `jax.custom_vjp`, a `vmap` would add up the amaxes of a shared scaler, and hold a gradient of
the weight for each member of the batch. A primitive becomes a loop before it is differentiated, so
both accumulate as they do in any other loop.
"""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .. import _abi
from .._errors import Error, Status
from ._description import ArrayType
from ._layer import Inputs, Layer, PerScaler, backward, forward
from ._loop import loop_over_batch
from ._maximum import to_maximum
from ._sharding import aval_beside, maximum_over_replicas

# Its operands are the leaves of (inputs, states, probes).
linear_p = Primitive("fp8rt_linear")
# y's tangent, which is only ever transposed. Its operands are the leaves of (residuals, tangents).
tangent_p = Primitive("fp8rt_linear_tangent")
_NOTHING = Inputs(None, None, None)


def apply_layer(layer: Layer, inputs: Inputs, states: PerScaler, probes: PerScaler) -> jax.Array:
    leaves, tree = jax.tree.flatten((inputs, states, probes))
    return linear_p.bind(*leaves, layer=layer, tree=tree)


def _evaluate(*leaves: jax.Array, layer: Layer, tree: Any) -> jax.Array:
    inputs, states, _ = tree.unflatten(leaves)
    return forward(layer, inputs, states, _NOTHING)[0]


def _result_type(x: Any, w: Any, *_: Any, layer: Layer, tree: Any) -> Any:
    return aval_beside(x, ArrayType((x.shape[0], w.shape[1]), layer.out_dtype))


def _differentiate(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, layer: Layer, tree: Any
) -> tuple[jax.Array, Any]:
    inputs, states, _ = tree.unflatten(primals)
    nonzero = [None if isinstance(each, ad.Zero) else each for each in tangents]
    of_inputs, of_states, of_probes = tree.unflatten(nonzero)
    for scaler, of_state in zip(layer.recipe.scalers, of_states, strict=True):
        if scaler and scaler.scaling == _abi.SCALING_DELAYED and of_state is not None:
            raise Error(
                "a delayed scaler is being differentiated without fp8rt.jax.track, so its amaxes "
                "would be added up; write jax.grad(fp8rt.jax.track(loss), ...)"
            )
    y, saved, amaxes = forward(layer, inputs, states, _types_of(of_inputs))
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
    gradients, gradient_amax = backward(layer, grad_y, saved, state, _types_of(of_inputs))
    seen = [
        to_maximum(maximum_over_replicas(amax, _aval_of(probe)))
        for amax, probe in zip((*amaxes, gradient_amax), of_probes, strict=True)
        if probe is not None
    ]
    cotangents = [*[None] * len(jax.tree.leaves(residuals)), *jax.tree.leaves(gradients), *seen]
    pairs = zip(cotangents, leaves, strict=True)
    return [cotangent if ad.is_undefined_primal(leaf) else None for cotangent, leaf in pairs]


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
