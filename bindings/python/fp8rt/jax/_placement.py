"""Whether a call runs on one device's arrays, or on a mesh's.

A trace does not always know: `jit` may be given its shardings apart from its arguments. Both forms
are then traced, lowering picks one, and XLA removes the other with all that it would have saved.
"""

import enum
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import NamedSharding, PartitionSpec

from .._arguments import refuse
from .._errors import Error, Status
from ._custom_call import default_device
from ._sharding import batch_first, spans_devices, unsharded

# Its first operand in a program for one device, and its second in one for several.
either_p = Primitive("fp8rt_either")
# Its operand, once for each form. This is the transpose of `either_p`.
both_p = Primitive("fp8rt_both")
both_p.multiple_results = True


class Placement(enum.Enum):
    DEVICE = enum.auto()
    MESH = enum.auto()
    UNKNOWN = enum.auto()


def mesh_of(arrays: Any) -> Any:
    of_arrays = (jax.typeof(each).sharding.mesh for each in jax.tree.leaves(arrays))
    meshes = jax.sharding.get_abstract_mesh(), *of_arrays
    return next((mesh for mesh in meshes if not mesh.empty), None)


def placement_of(arrays: Any) -> Placement:
    for aval in map(jax.typeof, jax.tree.leaves(arrays)):
        spec = aval.sharding.spec
        if spec.unreduced or spec.reduced or aval.manual_axis_type.unreduced:
            raise Error(
                f"an operand is an unreduced sum, or asks for one as its gradient ({aval}); "
                "reshard it first",
                Status.UNSUPPORTED,
            )
    if (mesh := mesh_of(arrays)) is not None:
        is_split = any(mesh.shape[axis] > 1 for axis in (*mesh.auto_axes, *mesh.explicit_axes))
        return Placement.MESH if is_split else Placement.DEVICE
    is_staged = any(
        isinstance(each, jax.core.Tracer) and each.to_concrete_value() is None
        for each in jax.tree.leaves(arrays)
    )
    has_others = default_device().client.device_count() > 1
    return Placement.UNKNOWN if is_staged and has_others else Placement.DEVICE


def run_placed(
    placement: Placement, on_device: Callable[..., Any], on_mesh: Callable[..., Any], *arrays: Any
) -> Any:
    """`on_mesh` is first told whether it is only a standby."""
    if placement is Placement.DEVICE:
        if (mesh := mesh_of(arrays)) is None or not mesh.explicit_axes:
            return on_device(*arrays)
        # Axes of one device split nothing, but the result's type must name them as on any mesh.
        typed = jax.eval_shape(functools.partial(on_mesh, False), *arrays)
        return jax.sharding.reshard(on_device(*jax.tree.map(unsharded, arrays)), typed.sharding)
    if placement is Placement.MESH:
        return on_mesh(False, *arrays)
    leaves, tree = jax.tree.flatten(arrays)
    first, second = map(tree.unflatten, zip(*map(both_p.bind, leaves), strict=True))
    return jax.tree.map(either_p.bind, on_device(*first), on_mesh(True, *second))


def on_automatic_axes(function: Callable[..., Any], arrays: Sequence[Any], specs: Any) -> Any:
    """Lets XLA partition `function` along explicit axes too. `specs` are its results' types.

    It must not be differentiated: JAX loses track of the mesh of what it would save.
    """
    mesh = mesh_of(arrays)
    if mesh is None or not mesh.explicit_axes:
        return function(*arrays)

    def pinned(array: Any, typed: Any) -> Any:
        spec = PartitionSpec(*(axes or PartitionSpec.UNCONSTRAINED for axes in axes_of(typed)))
        return jax.lax.with_sharding_constraint(array, spec)

    def run(*automatic: Any) -> Any:
        # A `shard_map` of other axes leaves these shardings in the types alone.
        return function(
            *(jax.tree.map(pinned, automatic, (*arrays,)) if mesh.manual_axes else automatic)
        )

    shardings = jax.tree.map(functools.partial(NamedSharding, mesh), specs)
    return jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=shardings)(*arrays)


def axes_of(array: Any) -> tuple[Any, ...]:
    """The explicit axes of each dimension."""
    partitions = tuple(jax.typeof(array).sharding.spec.partitions)
    return *partitions, *[None] * (array.ndim - len(partitions))


def chosen_spec(out_sharding: Any) -> PartitionSpec | None:
    spec = getattr(out_sharding, "spec", out_sharding)
    if spec is None:
        return None
    if not isinstance(spec, PartitionSpec) or spec.unreduced or spec.reduced:
        raise refuse("out_sharding", out_sharding, "a NamedSharding or a spec, with no sum pending")
    return spec


def result_spec(dimensions: Iterable[Any]) -> PartitionSpec:
    """Each axis goes to the first of `dimensions` that has it."""
    taken: list[Any] = []
    partitions = []
    for axes in dimensions:
        named = axes if isinstance(axes, tuple) else (axes,)
        partitions.append(tuple(it for it in named if it is not None and it not in taken) or None)
        taken += named
    return PartitionSpec(*partitions)


def _batch_either(arrays: Any, axes: Any) -> tuple[Any, int]:
    arrays, in_axes, size = batch_first(arrays, axes)
    pairs = zip(arrays, in_axes, strict=True)
    whole = [it if axis == 0 else jnp.broadcast_to(it, (size, *it.shape)) for it, axis in pairs]
    return either_p.bind(*whole), 0


either_p.def_impl(functools.partial(xla.apply_primitive, either_p))
either_p.def_abstract_eval(lambda first, second: first)
mlir.register_lowering(either_p, lambda context, *forms: [forms[spans_devices(context)]])
ad.primitive_jvps[either_p] = lambda primals, tangents: (
    either_p.bind(*primals),
    either_p.bind(*map(ad.instantiate_zeros, tangents)),
)
ad.primitive_transposes[either_p] = lambda cotangent, *forms: [
    cotangent if ad.is_undefined_primal(form) else None for form in forms
]
batching.primitive_batchers[either_p] = _batch_either

both_p.def_impl(lambda array: [array, array])
both_p.def_abstract_eval(lambda aval: [aval, aval])
mlir.register_lowering(both_p, lambda _, array: [array, array])
# The values pass as they are, so that `scan` knows a saved weight for its own operand.
ad.primitive_jvps[both_p] = lambda primals, tangents: ([*primals] * 2, both_p.bind(*tangents))
ad.primitive_transposes[both_p] = lambda cotangents, _: [
    None
    if all(isinstance(each, ad.Zero) for each in cotangents)
    else either_p.bind(*map(ad.instantiate_zeros, cotangents))
]
batching.primitive_batchers[both_p] = lambda arrays, axes: (both_p.bind(*arrays), [*axes] * 2)
