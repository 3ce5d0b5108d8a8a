"""A policy for `jax.checkpoint`. JAX's own do not know that a custom call is a matmul."""

from typing import Any

import jax
from jax import checkpoint_policies
from jax.ad_checkpoint import checkpoint_name

_NAME = "fp8rt_product"
_policy = checkpoint_policies.save_from_both_policies(
    checkpoint_policies.save_only_these_names(_NAME),
    checkpoint_policies.dots_with_no_batch_dims_saveable,
)


def named_product(y: jax.Array) -> jax.Array:
    return checkpoint_name(y, _NAME)


def products_saveable(*operation: Any, **params: Any) -> bool:
    """JAX's policy `dots_with_no_batch_dims_saveable`, which here saves FP8 layers' results too."""
    return bool(_policy(*operation, **params))
