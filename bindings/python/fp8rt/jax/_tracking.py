"""How delayed scalers learn amaxes from a backward pass, which can give nothing but cotangents."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from .._arguments import refuse
from .._errors import Error, Status
from ._custom_call import custom_call
from ._description import SCALER_UPDATE, Description
from ._maximum import to_maximum
from ._operands import writing
from ._scaler import Scaler, check_state, is_delayed, with_amax
from ._sharding import is_unchecked, manual_axes

P = ParamSpec("P")
T = TypeVar("T")


def track(function: Callable[P, T]) -> Callable[P, T]:
    """Makes the gradient of each delayed scaler among `function`'s arguments its largest amax.

        grads, seen = jax.grad(track(loss), argnums=(0, 1))(params, scalers, batch)
        scalers = update(scalers, seen)

    Wrap the very function that is differentiated. Around it, JAX adds cotangents up as usual.
    """

    @functools.wraps(function)
    def tracked(*args: P.args, **kwargs: P.kwargs) -> T:
        if not any(map(_lacks_probe, _leaves((args, kwargs)))):
            return function(*args, **kwargs)
        named = {name: _with_probes(value) for name, value in kwargs.items()}
        apply: Callable[..., T] = function
        result: T = _without_probes(apply(*map(_with_probes, args), **named))
        return result

    return tracked


def update(scalers: T, seen: Any = None) -> T:
    """Ends a step for each delayed scaler in a pytree, and leaves its other leaves alone.

    `seen` is that pytree's gradient under `track`. A scaler that saw nothing stays as it is.
    """
    _refuse_modules("update", scalers)
    leaves, structure = jax.tree.flatten(scalers, is_leaf=_is_scaler)
    gradients = [None] * len(leaves) if seen is None else _leaves(seen)
    if seen is not None and jax.tree.structure(seen) != jax.tree.structure(scalers):
        raise refuse("seen", seen, "the gradient of scalers, and so a pytree of the same structure")
    pairs = zip(leaves, gradients, strict=True)
    updated: T = structure.unflatten(
        [_updated(each, gradient) if is_delayed(each) else each for each, gradient in pairs]
    )
    return updated


def check_amax_can_return(name: str, scaler: Scaler) -> None:
    if scaler._probe is None:
        return
    for axis in manual_axes():
        if axis not in scaler._tracked_in and is_unchecked(axis):
            raise Error(
                f"{name} is tracked outside a shard_map with check_vma=False, which would add up "
                f"its amaxes along {axis!r}; use check_vma=True, or differentiate inside",
                Status.UNSUPPORTED,
            )


def _is_scaler(value: object) -> bool:
    return isinstance(value, Scaler)


def _leaves(tree: Any) -> list[Any]:
    return list(jax.tree.leaves(tree, is_leaf=_is_scaler))


def _lacks_probe(leaf: Any) -> bool:
    return is_delayed(leaf) and leaf._probe is None


def _refuse_modules(caller: str, tree: Any) -> None:
    """An NNX module is changed in place, but mapping over a pytree makes a new one."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, nnx.Module))
    if any(isinstance(node, nnx.Module) for node in nodes):
        raise Error(
            f"{caller} would copy an NNX module and lose its changes; "
            "pass the states from nnx.split"
        )


def _with_probes(argument: Any) -> Any:
    if not any(map(_lacks_probe, _leaves(argument))):
        return argument
    _refuse_modules("track", argument)
    return jax.tree.map(_with_probe, argument, is_leaf=_is_scaler)


def _without_probes(result: Any) -> Any:
    """A scaler that is returned, as Linen's mutable variables are, must match the one passed in."""

    def plain(leaf: Any) -> Any:
        return Scaler(leaf.state, leaf._recipe) if _is_scaler(leaf) else leaf

    if not any(map(is_delayed, _leaves(result))):
        return result
    return jax.tree.map(plain, result, is_leaf=_is_scaler)


def _with_probe(leaf: Any) -> Any:
    if not _lacks_probe(leaf):
        return leaf
    check_state("a scaler", leaf)
    return dataclasses.replace(
        leaf,
        state=jax.lax.stop_gradient(leaf.state),
        _probe=to_maximum(leaf.pending),
        _tracked_in=manual_axes(),
    )


@jax.jit
def _updated(scaler: Scaler, gradient: Scaler | None) -> Scaler:
    check_state("a scaler", scaler)
    if gradient is not None:
        _check_gradient(jnp.asarray(scaler.state), jnp.asarray(gradient.state))
        scaler = with_amax(scaler, gradient.pending)
    state = jnp.asarray(scaler.state)
    description = Description(SCALER_UPDATE, (writing(state.shape, state.dtype),), scaler._recipe)
    return dataclasses.replace(scaler, state=custom_call(description, state)[0])


def _check_gradient(state: jax.Array, gradient: jax.Array) -> None:
    if (gradient.dtype, gradient.shape) != (state.dtype, state.shape):
        raise Error(
            f"seen has {gradient.dtype}{list(gradient.shape)} for a scaler whose state is "
            f"float32{list(state.shape)}; do not cast it, and reduce any batch with jnp.max"
        )
