"""`vmap` as a loop. Folding a batch into rows would make its members share their scales."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ._sharding import check_not_split


def loop_over_batch(
    primitive: Any, arrays: Sequence[jax.Array], axes: Sequence[int | None], **params: Any
) -> tuple[Any, Any]:
    """The batching rule of any primitive."""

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
