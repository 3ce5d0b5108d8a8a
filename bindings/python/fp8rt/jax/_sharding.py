"""How calls meet the axes of a mesh, which JAX keeps in values' types, and those of `vmap`."""

from collections.abc import Collection, Hashable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from .._errors import Error, Status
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


def check_not_split(name: str, array: jax.Array) -> None:
    aval = jax.typeof(array)
    spec = aval.sharding.spec
    if spec.unreduced or aval.manual_axis_type.unreduced:
        raise Error(f"{name} is an unreduced sum; reduce it first", Status.UNSUPPORTED)
    if spec.reduced or any(spec.partitions):
        raise Error(
            f"{name} is sharded as {spec}, but a call knows only one device's arrays; "
            "call fp8rt.jax inside jax.shard_map",
            Status.UNSUPPORTED,
        )


def aval_beside(argument: Any, result: ArrayType) -> Any:
    """The type of a result that is computed where `argument` is."""
    sharding = argument.sharding.update(spec=jax.sharding.PartitionSpec())
    return argument.update(
        shape=result.shape, dtype=result.dtype, weak_type=False, sharding=sharding
    )


def loop_over_batch(
    primitive: Any, arrays: Sequence[jax.Array], axes: Sequence[int | None], **params: Any
) -> tuple[Any, Any]:
    """`vmap` of any primitive. Folding a batch into rows would make its members share scales."""

    def apply(member: dict[int, jax.Array]) -> Any:
        return primitive.bind(*[member.get(i, each) for i, each in enumerate(arrays)], **params)

    batched = {
        i: jnp.moveaxis(array, axis, 0)
        for i, (array, axis) in enumerate(zip(arrays, axes, strict=True))
        if axis is not None
    }
    for array in batched.values():
        check_not_split("vmap's batch", array)
    results = jax.lax.map(apply, batched)
    return results, [0] * len(results) if primitive.multiple_results else 0
