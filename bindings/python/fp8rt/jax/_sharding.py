"""How calls meet the axes of a mesh, which JAX keeps in values' types, and those of `vmap`."""

from collections.abc import Collection, Hashable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from ._operands import ArrayType

Axes: TypeAlias = tuple[Hashable, ...]


def manual_axes() -> Axes:
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def varying_axes(aval: Any) -> frozenset[Hashable]:
    return frozenset(aval.manual_axis_type.varying)


def _in_mesh_order(axes: Collection[Hashable]) -> Axes:
    # A set's order differs between processes, and theirs must all be the same program.
    return tuple(axis for axis in manual_axes() if axis in axes)


def vary_alike(arrays: Any) -> Any:
    """Gives a pytree's arrays the same type. The cotangent of a replicated one is then summed."""
    axes = frozenset().union(*[varying_axes(jax.typeof(each)) for each in jax.tree.leaves(arrays)])

    def vary(array: jax.Array) -> jax.Array:
        missing = _in_mesh_order(axes - varying_axes(jax.typeof(array)))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(vary, arrays)


def maximum_over_replicas(amax: jax.Array, owner: Any) -> jax.Array:
    """Reduces over the devices that share one value of the type `owner`."""
    axes = _in_mesh_order(varying_axes(jax.typeof(amax)) - varying_axes(owner))
    return jax.lax.pmax(amax, axes) if axes else amax


def unchecked_axes() -> Axes:
    """Those of which types say nothing, as under `pmap` or `check_vma=False`."""
    return tuple(
        axis
        for axis in manual_axes()
        if jax.lax.axis_size(axis) > 1 and not varying_axes(jax.typeof(jax.lax.axis_index(axis)))
    )


def spans_devices(lowering: Any) -> bool:
    """Whether XLA will partition what is being lowered."""
    context = lowering.module_context.axis_context
    if not hasattr(context, "manual_axes"):
        return bool(context.num_devices > 1)
    sizes = context.mesh.shape.items()
    return any(size > 1 for axis, size in sizes if axis not in context.manual_axes)


def aval_beside(argument: Any, result: ArrayType) -> Any:
    """The type of a result that is computed where `argument` is."""
    sharding = argument.sharding.update(spec=jax.sharding.PartitionSpec())
    return argument.update(
        shape=result.shape, dtype=result.dtype, weak_type=False, sharding=sharding
    )


def unsharded(array: jax.Array) -> jax.Array:
    """With no explicit axis in its type."""
    sharding = jax.typeof(array).sharding
    whole = sharding.update(spec=jax.P())
    return jax.sharding.reshard(array, whole) if any(sharding.spec.partitions) else array


def batch_first(
    arrays: Sequence[jax.Array], axes: Sequence[int | None]
) -> tuple[list[jax.Array], tuple[int | None, ...], int]:
    """Moves `vmap`'s batch to the front. Gives the arrays, their new axes and the batch's size."""
    pairs = list(zip(arrays, axes, strict=True))
    moved = [jnp.moveaxis(array, axis, 0) if axis else array for array, axis in pairs]
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    return moved, tuple(axis and 0 for axis in axes), size


def loop_over_batch(
    primitive: Any, arrays: Sequence[jax.Array], axes: Sequence[int | None], **params: Any
) -> tuple[Any, Any]:
    """`vmap` of any primitive. Folding a batch into rows would make its members share scales."""

    def apply(member: dict[int, jax.Array]) -> Any:
        return primitive.bind(*[member.get(i, each) for i, each in enumerate(arrays)], **params)

    moved, axes, _ = batch_first(arrays, axes)
    members = {i: each for i, each in enumerate(moved) if axes[i] == 0}
    results = jax.lax.map(apply, jax.tree.map(unsharded, members))
    # JAX loops over no explicit axis, even one of a single device.
    for sharding in (jax.typeof(each).sharding for each in members.values()):
        if any(of_batch := sharding.spec.partitions[:1]):
            results = jax.sharding.reshard(results, sharding.update(spec=jax.P(*of_batch)))
    return results, [0] * len(results) if primitive.multiple_results else 0
