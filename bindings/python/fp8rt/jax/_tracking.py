"""How delayed scalers learn amaxes from a backward pass, which can give nothing but cotangents."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from .._abi import SCALING_DELAYED, STATE_PENDING
from .._arguments import refuse
from .._errors import Error, Status
from .._quantize import Recipe
from ._scaler import Scaler, check_single, check_state
from ._sharding import Axes, manual_axes, unchecked_axes
from ._state import end_step, gradient_of, intact_or_new, is_gradient, with_amax

P = ParamSpec("P")
T = TypeVar("T")


def track(function: Callable[P, T]) -> Callable[P, T]:
    """Makes the gradient of each delayed scaler among `function`'s arguments its largest amax.

        grads, seen = jax.grad(track(loss), argnums=(0, 1))(params, scalers, batch)
        scalers = update(scalers, seen)

    Wrap the very function that is differentiated. A layer uses a delayed scale only there: anywhere
    else nothing could keep that scale up, so each tensor is scaled by its own amax.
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

    `seen` is that pytree's gradient under `track`. A scaler that gets no amax, or one that was
    summed, averaged or rescaled, keeps its history, but is not used until it has a sound one.
    """
    _refuse_modules("update", scalers)
    leaves, structure = jax.tree.flatten(scalers, is_leaf=_is_scaler)
    gradients = [None] * len(leaves) if seen is None else _leaves(seen)
    if seen is not None and jax.tree.structure(seen) != jax.tree.structure(scalers):
        raise refuse("seen", seen, "the gradient of scalers, and so a pytree of the same structure")
    pairs = zip(leaves, gradients, strict=True)
    updated: T = structure.unflatten(
        [_updated(each, gradient) if _has_state(each) else each for each, gradient in pairs]
    )
    return updated


def overwritten_by_gradient(scaler: Scaler) -> Scaler:
    """Tracks a delayed scaler so that its state's gradient is its next state, as Flax expects."""
    from ._maximum import to_maximum

    check_single("a scaler", scaler)
    state = jnp.asarray(scaler.state)
    probe = to_maximum(_probe_of_step(state, scaler._recipe, unchecked_axes()))
    return Scaler(intact_or_new(jax.lax.stop_gradient(state)), scaler._recipe, probe, manual_axes())


def check_amax_can_return(name: str, scaler: Scaler) -> None:
    if scaler._probe is None or scaler._recipe.scaling != SCALING_DELAYED:
        return
    if axes := [axis for axis in unchecked_axes() if axis not in scaler._tracked_in]:
        raise Error(
            f"{name} is tracked outside a shard_map with check_vma=False, which would add up "
            f"its amaxes along {axes[0]!r}; use check_vma=True, or differentiate inside",
            Status.UNSUPPORTED,
        )


def _is_scaler(value: object) -> bool:
    return isinstance(value, Scaler)


def _leaves(tree: Any) -> list[Any]:
    return list(jax.tree.leaves(tree, is_leaf=_is_scaler))


def _has_state(leaf: Any) -> bool:
    return _is_scaler(leaf) and leaf.state is not None


def _lacks_probe(leaf: Any) -> bool:
    return _has_state(leaf) and leaf._probe is None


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

    if not any(map(_has_state, _leaves(result))):
        return result
    return jax.tree.map(plain, result, is_leaf=_is_scaler)


def _with_probe(leaf: Any) -> Any:
    if not _lacks_probe(leaf):
        return leaf
    check_state("a scaler", leaf)
    probe = _probe_of(leaf.state, leaf.state.shape[-1])
    if leaf._recipe.scaling == SCALING_DELAYED:
        # Imported late, so that a JAX whose private modules have moved breaks nothing else.
        from ._maximum import to_maximum

        probe = to_maximum(probe)
    else:
        # A static scaler has no amax. Its probe only marks its gradient as one.
        probe = probe[..., None]
    return Scaler(jax.lax.stop_gradient(leaf.state), leaf._recipe, probe, manual_axes())


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _probe_of(state: jax.Array, length: int) -> jax.Array:
    return state[..., STATE_PENDING]


_probe_of.defvjp(
    lambda state, length: (state[..., STATE_PENDING], None),
    lambda length, _, amax: (gradient_of(amax, length),),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _probe_of_step(state: jax.Array, recipe: Recipe, axes: Axes) -> jax.Array:
    return state[STATE_PENDING]


_probe_of_step.defvjp(
    lambda state, recipe, axes: (state[STATE_PENDING], state),
    lambda recipe, axes, state, amax: (
        end_step(recipe, axes, with_amax(intact_or_new(state), amax), None),
    ),
)


def _updated(scaler: Any, gradient: Any) -> Scaler:
    check_state("a scaler", scaler)
    state, seen = scaler.state, gradient and gradient.state
    if seen is not None and (seen.dtype, seen.shape) != (state.dtype, state.shape):
        raise Error(
            f"seen has {seen.dtype}{list(seen.shape)} for a scaler whose state is "
            f"float32{list(state.shape)}; do not cast it, and reduce any batch with jnp.max"
        )
    if is_gradient(state) and not is_gradient(seen):
        raise Error(
            "update's first argument is a gradient, but must be the scalers: "
            "write update(scalers, seen), which is the reverse of optax's order"
        )
    # Where types do not say which devices share a scaler, the maximum over all never clips.
    state = end_step(scaler._recipe, unchecked_axes(), state, seen)
    updated: Scaler = dataclasses.replace(scaler, state=state)
    return updated
