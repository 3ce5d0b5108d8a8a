"""A layer, or several that are fused, as a primitive with a derivative.

Under `jax.custom_vjp`, a `vmap` would add up the amaxes of a shared scaler, and hold a gradient of
the weight for each member of the batch. A primitive becomes a loop before it is differentiated, so
both accumulate as they do in any other loop.
"""

from collections.abc import Sequence
from typing import Any, NoReturn, Protocol, TypeAlias

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._abi import SCALING_DELAYED
from .._errors import Error, Status
from .._quantize import Recipe
from ._operands import ArrayType
from ._sharding import aval_beside, batch_first, loop_over_batch, maximum_over_replicas

# Its operands are the leaves of (inputs, states, probes).
linear_p = Primitive("fp8rt_linear")
# y's tangent, which is only ever transposed. Its operands are the leaves of (residuals, tangents).
tangent_p = Primitive("fp8rt_linear_tangent")
# For the input, the weight and the gradient of each layer in turn.
PerScaler: TypeAlias = tuple[jax.Array | None, ...]


class Passes(Protocol):
    """`inputs` is a pytree that starts with x. `wanted` is like it, with each gradient's type."""

    @property
    def scalers(self) -> tuple[Recipe | None, ...]: ...

    def collecting(self, probes: PerScaler) -> "Passes":
        """Makes each delayed scaler dynamic unless its probe carries the amax back."""

    def result_type(self, inputs: Any) -> ArrayType: ...

    def forward(self, inputs: Any, states: PerScaler, wanted: Any) -> tuple[Any, Any, PerScaler]:
        """Gives y, what the `wanted` gradients need, and the amaxes that it saw."""

    def backward(self, grad_y: jax.Array, saved: Any, wanted: Any) -> tuple[Any, PerScaler]:
        """Gives the `wanted` gradients, and the amaxes that forward did not see."""


def apply_layer(layer: Passes, inputs: Any, states: PerScaler, probes: PerScaler) -> jax.Array:
    leaves, tree = jax.tree.flatten((inputs, states, probes))
    return linear_p.bind(*leaves, layer=layer, tree=tree)


def _evaluate(*leaves: jax.Array, layer: Passes, tree: Any) -> jax.Array:
    inputs, states, _ = tree.unflatten(leaves)
    nothing = jax.tree.map(lambda _: None, inputs)
    return layer.collecting((None,) * len(states)).forward(inputs, states, nothing)[0]


def _result_type(*avals: Any, layer: Passes, tree: Any) -> Any:
    aval = aval_beside(avals[0], layer.result_type(tree.unflatten(avals)[0]))
    return aval.update(sharding=getattr(layer, "sharding", None) or aval.sharding)


def _differentiate(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, layer: Passes, tree: Any
) -> tuple[jax.Array, Any]:
    inputs, states, _ = tree.unflatten(primals)
    nonzero = [None if isinstance(each, ad.Zero) else each for each in tangents]
    of_inputs, of_states, of_probes = tree.unflatten(nonzero)
    for scaler, of_state in zip(layer.scalers, of_states, strict=True):
        if scaler and scaler.scaling == SCALING_DELAYED and of_state is not None:
            raise Error(
                "a delayed scaler is being differentiated without fp8rt.jax.track, so its amaxes "
                "would be added up; write jax.grad(fp8rt.jax.track(loss), ...). In Flax, use "
                "fp8rt.jax.nnx.value_and_grad, or for TrainState, fp8rt.jax.linen.DelayedDotGeneral"
            )
    layer = layer.collecting(of_probes)
    y, saved, amaxes = layer.forward(inputs, states, _types_of(of_inputs))
    leaves, both = jax.tree.flatten(((saved, amaxes), (of_inputs, of_probes)))
    aval = jax.typeof(y).to_tangent_aval()
    if not jax.tree.leaves((of_inputs, of_probes)):
        return y, ad.Zero(aval)
    return y, tangent_p.bind(*leaves, layer=layer, tree=both, aval=aval)


def _transpose(grad_y: Any, *leaves: Any, layer: Passes, tree: Any, aval: Any) -> list[Any]:
    if isinstance(grad_y, ad.Zero):
        return [None] * len(leaves)
    residuals, (of_inputs, of_probes) = tree.unflatten(leaves)
    saved, amaxes = residuals
    gradients, later_amaxes = layer.backward(grad_y, saved, _types_of(of_inputs))
    seen = [
        _probe_cotangent(later if amax is None else amax, _aval_of(probe))
        for amax, later, probe in zip(amaxes, later_amaxes, of_probes, strict=True)
        if probe is not None
    ]
    cotangents = [*[None] * len(jax.tree.leaves(residuals)), *jax.tree.leaves(gradients), *seen]
    pairs = zip(cotangents, leaves, strict=True)
    return [cotangent if ad.is_undefined_primal(leaf) else None for cotangent, leaf in pairs]


def _probe_cotangent(amax: jax.Array | None, aval: Any) -> jax.Array:
    if amax is None:
        return ad.instantiate_zeros(ad.Zero(aval))
    return jax.lax.convert_element_type(maximum_over_replicas(amax, aval)[..., None], aval.dtype)


def _aval_of(tangent: Any) -> Any:
    return tangent.aval if ad.is_undefined_primal(tangent) else jax.typeof(tangent)


def _types_of(tangents: Any) -> Any:
    avals = jax.tree.map(_aval_of, tangents, is_leaf=ad.is_undefined_primal)
    return jax.tree.map(lambda aval: ArrayType(aval.shape, aval.dtype), avals)


def _batch(arrays: Sequence[jax.Array], axes: Any, *, layer: Any, tree: Any) -> tuple[Any, int]:
    if not hasattr(layer, "batched"):
        return loop_over_batch(linear_p, arrays, axes, layer=layer, tree=tree)
    # On a mesh the batch may be split, so the loop goes inside each shard.
    arrays, in_axes, _ = batch_first(arrays, axes)
    layer = layer.batched(arrays[in_axes.index(0)], tree.unflatten(in_axes))
    return linear_p.bind(*arrays, layer=layer, tree=tree), 0


def _refuse_forward_mode(*_: Any, **params: Any) -> NoReturn:
    raise Error(
        "fp8rt.jax.linear has a derivative in reverse mode only, as have mlp and ragged_dot; use "
        "jax.grad, jax.vjp or jax.jacrev",
        Status.UNSUPPORTED,
    )


linear_p.def_impl(_evaluate)
linear_p.def_abstract_eval(_result_type)
mlir.register_lowering(linear_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[linear_p] = _differentiate
batching.primitive_batchers[linear_p] = _batch

tangent_p.def_impl(_refuse_forward_mode)
tangent_p.def_abstract_eval(lambda *_, layer, tree, aval: aval)
mlir.register_lowering(tangent_p, _refuse_forward_mode)
ad.primitive_transposes[tangent_p] = _transpose
batching.primitive_batchers[tangent_p] = _refuse_forward_mode
