"""FP8 layers for Flax NNX, and a gradient that keeps their scalers up."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
from flax import nnx, serialization
from flax.nnx.nn.dtypes import promote_dtype

from .._arguments import choice
from .._errors import Error
from .._linear import DENSE_RECIPES
from ._dot import dot_general
from ._flax import ScalersInit, apply_dense, check_options
from ._linear import RecipeName
from ._scaler import Scalers
from ._tracking import track, update

__all__ = ["DelayedDotGeneral", "Linear", "ScalerState", "value_and_grad"]


class _ListedScalers(Scalers):
    """`Scalers` whose pytree keys are positions, so that Orbax restores them as a list.

    `nnx.replace_by_pure_dict` hands a list to its variable, but takes a dict for a submodule.
    """

    @property
    def _fields(self) -> Any:  # type: ignore[override]
        raise AttributeError("_fields")  # Flax saves any tuple that has them as a dict.

    def _asdict(self) -> Any:
        return Scalers(*self)._asdict()


def _from_state_dict(held: _ListedScalers, saved: Any) -> _ListedScalers:
    saved = [saved[role] for role in Scalers._fields] if isinstance(saved, Mapping) else saved
    return _ListedScalers(*map(serialization.from_state_dict, held, saved))


serialization.register_serialization_state(
    _ListedScalers, lambda it: list(map(serialization.to_state_dict, it)), _from_state_dict
)
jax.tree_util.register_pytree_with_keys(
    _ListedScalers,
    lambda scalers: ([(jax.tree_util.SequenceKey(i), s) for i, s in enumerate(scalers)], None),
    lambda _, scalers: _ListedScalers(*scalers),
)


class ScalerState(nnx.Variable):
    """Holds a layer's `Scalers`. It is no `nnx.Param`, so optimizers leave it alone."""

    def get_value(self, **options: Any) -> Any:
        value = super().get_value(**options)
        return _ListedScalers(*value) if isinstance(value, Scalers) else value

    def set_raw_value(self, value: Any, **options: Any) -> None:
        super().set_raw_value(self._restored(value), **options)

    def replace(self, *value: Any, **options: Any) -> Any:
        return super().replace(*map(self._restored, value), **options)

    @classmethod
    def from_metadata(cls, value: Any, attributes: dict[str, Any]) -> Any:
        if isinstance(value, (list, Mapping)):
            raise Error(
                "a checkpoint holds scalers' states without their options, which nnx.merge cannot "
                "supply; load it with nnx.update or nnx.replace_by_pure_dict"
            )
        value = Scalers(*value) if isinstance(value, Scalers) else value
        return super().from_metadata(value, attributes)

    def _restored(self, value: Any) -> Any:
        """Puts a checkpoint's bare states into scalers with the options of those held now."""
        if isinstance(value, Mapping):
            value = [value.get(role) for role in Scalers._fields]
        if not isinstance(value, list):
            return Scalers(*value) if isinstance(value, Scalers) else value
        scalers = []
        for role, held, saved in zip(Scalers._fields, self.get_raw_value(), value, strict=True):
            state = saved.get("state") if saved else None
            shapes = [getattr(each, "shape", None) for each in (state, held and held.state)]
            if shapes[0] != shapes[1]:
                raise Error(
                    f"the checkpoint's {role} scaler has a state of shape {shapes[0]}, but the "
                    f"layer's has {shapes[1]}; give the layer the scalers that it was saved with"
                )
            scalers.append(held and dataclasses.replace(held, state=state))
        return Scalers(*scalers)


class Linear(nnx.Linear):
    """`nnx.Linear` in FP8, with the same arguments and parameters.

    Scaling is dynamic, unless `scalers_init` makes the layer's scalers, as `Scalers.delayed` does.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        recipe: RecipeName | None = None,
        scalers_init: ScalersInit | None = None,
        fast_accum: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, **options)
        check_options(
            self, scalers_init, dot_general=jax.lax.dot_general, promote_dtype=promote_dtype
        )
        if recipe is not None:
            choice("recipe", recipe, DENSE_RECIPES)
        self.recipe = recipe
        self.fast_accum = fast_accum
        self.scalers = nnx.data(None if scalers_init is None else ScalerState(scalers_init()))

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        bias = None if self.bias is None else self.bias[...]
        scalers = None if self.scalers is None else self.scalers.get_value()
        y = apply_dense(self, inputs, self.kernel[...], bias, scalers, self.preferred_element_type)
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)


class DelayedDotGeneral(nnx.Module):
    """A `dot_general` with delayed scalers of its own, for any NNX layer that takes one."""

    def __init__(
        self,
        history: int = 1024,
        *,
        algorithm: Literal["max", "most_recent"] = "max",
        margin: int = 0,
        fast_accum: bool = False,
    ) -> None:
        self.scalers = ScalerState(Scalers.delayed(history, algorithm=algorithm, margin=margin))
        self.fast_accum = fast_accum

    def __call__(self, *arguments: Any, **options: Any) -> jax.Array:
        options = {"scalers": self.scalers.get_value(), "fast_accum": self.fast_accum, **options}
        return dot_general(*arguments, **options)


def value_and_grad(
    function: Callable[..., Any], *, has_aux: bool = False, wrt: Any = nnx.Param
) -> Callable[..., Any]:
    """`nnx.value_and_grad` of a function of a model, which also ends a step for its scalers.

    They are updated in place, as a batch norm's statistics are. The gradients are those of the
    variables that the filter `wrt` picks.
    """

    def tracked(model: Any, *args: Any, **kwargs: Any) -> Any:
        def apply(scalers: Any) -> Any:
            nnx.update(model, scalers)
            return function(model, *args, **kwargs)

        plain = nnx.clone(nnx.state(model, ScalerState))
        result = track(apply)(plain)
        nnx.update(model, plain)
        return result

    wanted = nnx.DiffState(0, nnx.Any(wrt, ScalerState))
    differentiated = nnx.value_and_grad(tracked, argnums=wanted, has_aux=has_aux)

    @functools.wraps(function)
    def step(model: Any, *args: Any, **kwargs: Any) -> Any:
        value, gradients = differentiated(model, *args, **kwargs)
        seen, gradients = nnx.split_state(gradients, ScalerState, ...)
        nnx.update(model, update(nnx.state(model, ScalerState), seen))
        return value, gradients

    return step
