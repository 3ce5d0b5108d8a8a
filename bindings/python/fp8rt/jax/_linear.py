"""The differentiable linear layer, MLP and grouped matmul."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from .._activation import Activation, ActivationName
from .._arguments import AnyArray, DTypeLike, choice, flag, refuse
from .._errors import Error, Status
from .._linear import DENSE_RECIPES, LayerRecipe, encodings, grouped_recipe
from ._custom_call import default_context
from ._frozen import frozen_linear
from ._fused import Fused, FusedInputs
from ._layer import Layer
from ._norm import Norm, checked_norm
from ._operands import check_array, checked_bias, float_dtype, floats
from ._partition import Shard
from ._placement import Placement, chosen_spec, placement_of, run_placed
from ._primitive import PerScaler, apply_layer
from ._quantize import Quantized
from ._remat import named_product
from ._scaler import Scalers, check_single
from ._sharded import Dense, Grouped, apply_sharded
from ._sharding import vary_alike
from ._tracking import check_amax_can_return

RecipeName: TypeAlias = Literal["tensor", "row", "block", "mx"]


def linear(
    x: AnyArray,
    w: AnyArray,
    bias: AnyArray = None,
    *,
    recipe: RecipeName | None = None,
    scalers: Scalers | None = None,
    out_dtype: DTypeLike = None,
    fast_accum: bool = False,
    norm: Norm | None = None,
) -> jax.Array:
    """`x @ w + bias` in FP8, for x [..., K], w [K, N] and bias [N]; its gradients are FP8 too.

    The result has x's dtype unless `out_dtype` is given, and each gradient has its operand's.
    Scaling is dynamic unless `scalers` says otherwise. The default recipe is "row", or "tensor"
    with a delayed or a static scaler, which no other recipe takes. A `norm` is applied to x first,
    fused with quantizing it. w may be a `Quantized`, which is frozen: gradients pass through it.
    """
    x, w = floats("x", x), w if isinstance(w, Quantized) else floats("w", w)
    if len(w.shape) != 2 or x.shape[-1] != w.shape[0]:
        raise Error(
            f"x is {list(x.shape)} and w is {list(w.shape)}, but they must be [..., K] and [K, N]"
        )
    bias = checked_bias(bias, w.shape[1])
    dtype = x.dtype if out_dtype is None else float_dtype("out_dtype", out_dtype)
    if isinstance(w, Quantized):
        refuse_beside_frozen(scalers=scalers, norm=norm)
        return frozen_linear(x, w, bias, recipe, dtype, fast_accum)
    layer, scalers = checked_layer(recipe, scalers, fast_accum, dtype)
    options, affine = checked_norm(norm, x.shape[-1])
    return apply_product(Dense(layer, norm=options), (x, w, bias, None, *affine), scalers)


def mlp(
    x: AnyArray,
    weights: Sequence[AnyArray],
    biases: Sequence[AnyArray] | None = None,
    *,
    norm: Norm | None = None,
    activation: ActivationName = "silu",
    clamp: float | None = None,
    packed: bool = False,
    recipe: RecipeName | None = None,
    scalers: Sequence[Scalers | None] | None = None,
    out_dtype: DTypeLike = None,
    fast_accum: bool = False,
) -> jax.Array:
    """An MLP in FP8, with its `norm` and its activation fused with quantizing, in both passes.

    With the `weights` (gate, up, down) it is `(activation(x @ gate) * (x @ up)) @ down`. With (up,
    down) it is `activation(x @ up) @ down`, unless `packed` says that the first holds the gate's
    columns and then up's. `biases` has one, or None, for each. `scalers` is a pair: for the weights
    that read x, and for the last. The rest is as for `linear` and `fp8rt.Activation`.
    """
    x, gating = floats("x", x), Activation(activation, clamp=clamp, packed=packed)
    weights = _sequence("weights", weights, (2,) if packed else (2, 3))
    weights = tuple(floats(f"weights[{at}]", it) for at, it in enumerate(weights))
    _check_sizes(x, weights, packed)
    count = len(weights)
    given = (None,) * count if biases is None else _sequence("biases", biases, (count,))
    biases = tuple(
        checked_bias(given[at], w.shape[1], f"biases[{at}]") for at, w in enumerate(weights)
    )
    options, affine = checked_norm(norm, x.shape[-1])
    pair = (None, None) if scalers is None else _sequence("scalers", scalers, (2,))
    first, last = (_checked_scalers(f"scalers[{at}]", it) for at, it in enumerate(pair))
    recipe = _default_recipe(first + last) if recipe is None else recipe
    dtype = x.dtype if out_dtype is None else float_dtype("out_dtype", out_dtype)
    layers = _layer(recipe, first, fast_accum, x.dtype), _layer(recipe, last, fast_accum, dtype)
    fused = _Mlp(Fused(options, layers[0], gating._fields, layers[1]))
    return apply_product(fused, FusedInputs(x, affine, weights, biases), first + last)


def ragged_dot(
    lhs: AnyArray,
    rhs: AnyArray,
    group_sizes: AnyArray,
    precision: object = None,
    preferred_element_type: DTypeLike = None,
    group_offset: None = None,
    out_sharding: Any = None,
    *,
    recipe: RecipeName | None = None,
    scalers: Scalers | None = None,
    fast_accum: bool = False,
) -> jax.Array:
    """`jax.lax.ragged_dot` in FP8, with its gradients: the grouped matmul of a mixture of experts.

    The rows of lhs [T, K] are sorted by group, and the `group_sizes[g]` rows of group g meet
    `rhs[g]` of [G, K, N]. The host never reads the sizes. A negative one counts as 0, and groups
    end at row T. Rows past the last group affect nothing, give 0, and get a gradient of 0.

    The result has lhs's dtype unless `preferred_element_type` is given. `precision` has no effect.
    The keywords are those of `linear`, but the recipe cannot be "mx".
    """
    if group_offset is not None:
        raise Error(
            "group_offset is given, but must be None; shard rhs by group instead",
            Status.UNSUPPORTED,
        )
    x, w, sizes = floats("lhs", lhs), floats("rhs", rhs), _checked_sizes(group_sizes)
    if x.ndim != 2 or w.shape[:-1] != (*sizes.shape, x.shape[1]):
        raise Error(
            f"lhs is {list(x.shape)}, rhs is {list(w.shape)} and group_sizes is "
            f"{list(sizes.shape)}, but they must be [T, K], [G, K, N] and [G]"
        )
    if recipe is not None:
        grouped_recipe(recipe)
    asked = preferred_element_type
    dtype = x.dtype if asked is None else float_dtype("preferred_element_type", asked)
    layer, scalers = checked_layer(recipe, scalers, fast_accum, dtype)
    return apply_product(Grouped(layer, len(x)), (x, w, sizes), scalers, out_sharding)


def refuse_beside_frozen(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise Error(f"{name} is given, but a Quantized weight takes none", Status.UNSUPPORTED)


def checked_layer(
    recipe: RecipeName | None, scalers: Scalers | None, fast_accum: bool, dtype: Any
) -> tuple[Layer, Scalers]:
    scalers = _checked_scalers("scalers", scalers)
    recipe = _default_recipe(scalers) if recipe is None else recipe
    return _layer(recipe, scalers, fast_accum, dtype), scalers


def _checked_sizes(group_sizes: AnyArray) -> jax.Array:
    check_array("group_sizes", group_sizes)
    sizes = jnp.asarray(group_sizes)
    if not jnp.issubdtype(sizes.dtype, jnp.integer) or sizes.ndim != 1 or not sizes.size:
        raise Error(
            f"group_sizes is {sizes.dtype} {list(sizes.shape)}, but must hold an integer for each "
            "of at least one group"
        )
    return sizes


def _sequence(name: str, value: object, lengths: tuple[int, ...]) -> tuple[Any, ...]:
    if not isinstance(value, (tuple, list)) or len(value) not in lengths:
        raise refuse(name, value, f"a tuple of {' or '.join(map(str, lengths))}")
    return tuple(value)


def _check_sizes(x: jax.Array, weights: Sequence[jax.Array], packed: bool) -> None:
    *firsts, last = weights
    if last.ndim != 2 or any(
        w.shape != (x.shape[-1], last.shape[0] * (1 + packed)) for w in firsts
    ):
        raise Error(
            f"x is {list(x.shape)} and the weights are {[list(w.shape) for w in weights]}, but x "
            f"must be [..., K], the last weight [H, N] and any other [K, {'2H' if packed else 'H'}]"
        )


def _checked_scalers(name: str, scalers: Scalers | None) -> Scalers:
    if scalers is None:
        return Scalers()
    if isinstance(scalers, dict):
        raise Error(
            f"{name} is a dict, but must be an fp8rt.jax.Scalers. A checkpoint holds scalers' "
            "states without their options, so restore it with new scalers as its target"
        )
    if not isinstance(scalers, Scalers):
        raise refuse(name, scalers, "an fp8rt.jax.Scalers, or None")
    for role, scaler in scalers._asdict().items():
        if scaler is not None:
            check_single(f"{name}.{role}", scaler)
            check_amax_can_return(f"{name}.{role}", scaler)
    return scalers


def _default_recipe(scalers: Sequence[Any]) -> RecipeName:
    return "row" if all(each is None or each.state is None for each in scalers) else "tensor"


def _layer(recipe: RecipeName, scalers: Scalers, fast_accum: bool, dtype: Any) -> Layer:
    layer_recipe = LayerRecipe(
        choice("recipe", recipe, DENSE_RECIPES),
        flag("fast_accum", fast_accum),
        tuple(None if each is None else each._recipe for each in scalers),
    )
    return Layer(layer_recipe, *encodings(default_context(), layer_recipe), dtype)


@dataclasses.dataclass(frozen=True)
class _Mlp:
    fused: Fused

    def __call__(self, _: Shard, inputs: FusedInputs, *scaling: PerScaler) -> jax.Array:
        *leading, k = inputs.x.shape
        rows = inputs.x.reshape(math.prod(leading), k)
        y = apply_layer(self.fused, inputs._replace(x=rows), *scaling)
        return y.reshape(*leading, y.shape[1])

    def on_mesh(self, is_standby: bool, inputs: FusedInputs, *scaling: PerScaler) -> jax.Array:
        """Layer by layer, since a sum over devices may come between them."""
        (norm, first, activation, last), (x, affine, weights, biases) = self.fused, inputs
        assert last is not None
        of_first, of_last = [it[:3] for it in scaling], [it[3:] for it in scaling]
        up, down = Dense(first, norm=norm), Dense(last, activation=activation)
        # These are never standbys: backward reads them, and may be another program, on a mesh.
        hidden = [
            named_product(apply_sharded(up, None, False, (x, w, bias, None, *affine), *of_first))
            for w, bias in zip(weights[:-1], biases, strict=False)
        ]
        gate, *gated = jnp.split(hidden[0], 2, -1) if dict(activation)["packed"] else hidden
        operands = gate, weights[-1], biases[-1], gated[0] if gated else None, None, None
        return apply_sharded(down, None, is_standby, operands, *of_last)


Product: TypeAlias = Dense | Grouped | _Mlp


def apply_product(
    product: Product, inputs: Any, scalers: Sequence[Any], out_sharding: Any = None
) -> jax.Array:
    states = tuple(each and each.state for each in scalers)
    probes = tuple(each and each._probe for each in scalers)
    how = product, placement_of((inputs, states)), chosen_spec(out_sharding)
    y = _fp8_linear(*how, inputs, states, probes)
    # This refuses automatic axes, as JAX's own products do.
    return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _fp8_linear(
    product: Product, placement: Placement, spec: Any, inputs: Any, states: Any, probes: Any
) -> jax.Array:
    # The probes keep their types, so that nothing sums their cotangents over devices.
    inputs, states = vary_alike((inputs, states))
    on_device = functools.partial(product, Shard())
    on_mesh = (
        product.on_mesh
        if isinstance(product, _Mlp)
        else functools.partial(apply_sharded, product, spec)
    )
    # Named here too, since a layer that has no tangent stays one primitive.
    return named_product(run_placed(placement, on_device, on_mesh, inputs, states, probes))
