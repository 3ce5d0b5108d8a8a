"""A layer on a mesh: each device runs an ordinary layer on its shards, and partial sums are added.

Dynamic scales are each shard's own, as under `shard_map`, so no amax is exchanged before a GEMM
and no block straddles shards. What is saved cannot be FP8, since its shape is fixed before XLA
picks the shards. So backward quantizes the operands again, and FSDP holds no gathered weight.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from .. import _abi
from .._quantize import Recipe
from ._custom_call import Options
from ._fused import Fused, FusedInputs
from ._layer import Inputs, Layer
from ._operands import FLOAT32, ArrayType
from ._partition import Labels, Partitioned, Result, Shard, batch_of, numbered, with_batch
from ._placement import axes_of, mesh_of, on_automatic_axes, result_spec
from ._primitive import PerScaler, apply_layer
from ._ragged import Ragged, RaggedInputs, ends_of

_ACTIVATIONS: dict[float, Callable[[jax.Array], jax.Array]] = {
    _abi.ACTIVATION_SILU: jax.nn.silu,
    _abi.ACTIVATION_GELU: functools.partial(jax.nn.gelu, approximate=False),
    _abi.ACTIVATION_GELU_TANH: jax.nn.gelu,
    _abi.ACTIVATION_RELU: jax.nn.relu,
    _abi.ACTIVATION_RELU_SQUARED: lambda x: jax.nn.relu(x) ** 2,
}


@dataclasses.dataclass(frozen=True)
class Dense:
    """x [*B, *M, *K] by w [*B, *K, *N], after any norm or activation.

    Its inputs are x, w, the bias, the activation's up, and the norm's weight and bias.
    """

    layer: Layer
    contracted: int = 1
    norm: Options | None = None
    activation: Options = ()
    batch: int = 0

    def __call__(self, shard: Shard, inputs: Any, states: PerScaler, probes: PerScaler) -> Any:
        if self.batch:
            member = functools.partial(dataclasses.replace(self, batch=self.batch - 1), shard)
            return jax.vmap(member, (0, None, None))(inputs, states, probes)
        x, w, bias, up, *affine = inputs
        leading, trailing = x.shape[: x.ndim - self.contracted], w.shape[self.contracted :]
        m, k, n = map(math.prod, (leading, w.shape[: self.contracted], trailing))
        x = _activated(self.activation, x, up) if self.activation else x
        x, w, bias = x.reshape(m, k), w.reshape(k, n), shard.once(bias, "k0")
        if self.norm and not shard.splits("k0"):
            fused = FusedInputs(x, tuple(affine), (w,), (bias,))
            y = apply_layer(Fused(self.norm, self.layer), fused, states, probes)
        else:
            x = _normalized(self.norm, shard, x, *affine) if self.norm else x
            y = apply_layer(self.layer, Inputs(x, w, bias), states, probes)
        return y.reshape(*leading, *trailing)

    def labels(self, x: Any, w: Any, *_: Any) -> tuple[tuple[Labels, ...], Result]:
        b, k = numbered("d", self.batch), numbered("k", self.contracted)
        m, n = numbered("m", x.ndim - len(b + k)), numbered("n", w.ndim - len(b + k))
        y = ArrayType((*x.shape[: len(b + m)], *w.shape[len(b + k) :]), self.layer.out_dtype)
        return (b + m + k, b + k + n, n, m + k, k, k), Result(b + m + n, y)


@dataclasses.dataclass(frozen=True)
class Grouped:
    """x [T, K] by w [G, K, N]. Its inputs are those and the groups' sizes."""

    layer: Layer
    rows: int

    def __call__(self, shard: Shard, inputs: Any, states: PerScaler, probes: PerScaler) -> Any:
        x, w, sizes = inputs
        if shard.splits("t", "g"):
            ends = jnp.minimum(jax.lax.cummax(ends_of(sizes, self.rows)), self.rows)
            bounds = jnp.clip(jnp.pad(ends, (1, 0)) - shard.position("t") * len(x), 0, len(x))
            bounds = jax.lax.dynamic_slice(bounds, [shard.position("g") * len(w)], [len(w) + 1])
            first, sizes = bounds[0], jnp.diff(bounds)
        # The rows of this device's experts go first. The others are then in no group, and give 0.
        x = jnp.roll(x, -first, 0) if shard.splits("g") else x
        y = apply_layer(Ragged(self.layer), RaggedInputs(x, w, sizes), states, probes)
        return jnp.roll(y, first, 0) if shard.splits("g") else y

    def labels(self, x: Any, w: Any, _: Any) -> tuple[tuple[Labels, ...], Result]:
        y = ArrayType((len(x), w.shape[2]), self.layer.out_dtype)
        return (("t", "k"), ("g", "k", "n"), (None,)), Result(("t", "n"), y)


def _normalized(norm: Options, shard: Shard, x: jax.Array, weight: Any, bias: Any) -> jax.Array:
    """The library's norm, for rows that span devices."""
    options, y = dict(norm), x.astype(FLOAT32)

    def mean(values: jax.Array) -> jax.Array:
        return shard.sum(values.mean(1, keepdims=True), ["k0"]) / jax.lax.psum(1, shard.axes["k0"])

    y = y - mean(y) if options["norm"] == _abi.NORM_LAYER else y
    y *= jax.lax.rsqrt(mean(y * y) + options["epsilon"])
    y = y if weight is None else y * (weight.astype(FLOAT32) + int(options["zero_centered"]))
    return (y if bias is None else y + bias).astype(x.dtype)


def _activated(activation: Options, x: jax.Array, up: jax.Array | None) -> jax.Array:
    """The library's activation. Its fused form cannot start from saved inputs alone."""
    options = dict(activation)
    if limit := options["clamp"]:
        x = jnp.where(x > limit, limit, x)
        up = up if up is None else jnp.where(up > limit, limit, jnp.where(up < -limit, -limit, up))
    y = _ACTIVATIONS[options["activation"]](x.astype(FLOAT32))
    return (y if up is None else y * up).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class _EachMember:
    function: Callable[..., jax.Array]
    in_axes: Any

    def __call__(self, shard: Shard, *arguments: Any) -> jax.Array:
        return jax.vmap(functools.partial(self.function, shard), self.in_axes)(*arguments)


@dataclasses.dataclass(frozen=True)
class Sharded:
    """It has the methods of `Passes`. Its inputs are a flat tuple, as `function` takes them."""

    function: Callable[..., jax.Array]
    scalers: tuple[Recipe | None, ...]
    # For the inputs, the states and the probes.
    labels: tuple[tuple[Labels, ...], ...]
    y: Result
    # y's, if the mesh has explicit axes.
    sharding: NamedSharding | None
    is_standby: bool
    # Which scalers report an amax.
    tracked: tuple[bool, ...] = (False,) * 3

    def collecting(self, probes: PerScaler) -> "Sharded":
        tracked = tuple(
            each is not None and each.scaling == _abi.SCALING_DELAYED and probe is not None
            for each, probe in zip(self.scalers, probes, strict=True)
        )
        return dataclasses.replace(self, tracked=tracked)

    def result_type(self, inputs: Any) -> ArrayType:
        return self.y.type

    def batched(self, array: jax.Array, in_axes: Any) -> "Sharded":
        """`array` is one of those that have the batch, as their first dimension."""
        label, sharding = f"b{len(self.y.labels)}", self.sharding
        return dataclasses.replace(
            self,
            function=_EachMember(self.function, in_axes),
            labels=tuple(map(functools.partial(with_batch, label), self.labels, in_axes)),
            y=batch_of(label, len(array), self.y),
            sharding=sharding and sharding.update(spec=jax.P(axes_of(array)[0], *sharding.spec)),
        )

    def forward(self, inputs: Any, states: PerScaler, wanted: Any) -> tuple[Any, Any, PerScaler]:
        labels, operands = self._operands(inputs, states)
        function = _Forward(self, jax.tree.structure(operands))
        call = Partitioned(function, labels, (self.y,), len(labels), is_standby=self.is_standby)
        specs = [self.sharding and self.sharding.spec]
        (y,) = on_automatic_axes(call, jax.tree.leaves(operands), specs)
        return y, (inputs, states), (None,) * 3

    def backward(self, grad_y: jax.Array, saved: Any, wanted: Any) -> tuple[Any, PerScaler]:
        labels, operands = self._operands(*saved)
        amaxes: Any = tuple(
            it if it is None else ArrayType(it.shape, FLOAT32) for it in operands[2]
        )
        # Each array's place among the operands, which start with grad_y.
        places = itertools.accumulate(it is not None for it in saved[0])
        every = *map(Result, self.labels[0], wanted, places), *map(Result, self.labels[2], amaxes)
        results = tuple(each for each in every if each.type)
        if not results:
            return wanted, amaxes
        function = _Backward(self, jax.tree.structure(operands), tuple(map(bool, wanted)))
        labels = self.y.labels, *labels
        call = Partitioned(function, labels, results, 0, is_standby=self.is_standby)
        specs = [jax.P(*axes_of(it)) for it, like in zip(saved[0], wanted, strict=True) if like]
        specs += [
            jax.P(*axes_of(it)[:-1]) for it, like in zip(saved[1], amaxes, strict=True) if like
        ]
        found = iter(on_automatic_axes(call, [grad_y, *jax.tree.leaves(operands)], specs))
        return tuple(it and next(found) for it in wanted), tuple(
            it and next(found) for it in amaxes
        )

    def _operands(self, inputs: Any, states: PerScaler) -> tuple[tuple[Labels, ...], Any]:
        """The leaves' labels, and the arguments of `function` with zeros for its probes."""
        sizes = dict(zip(self.y.labels, self.y.type.shape, strict=True))
        probes = tuple(
            jnp.zeros([sizes[label] for label in labels], FLOAT32) if is_tracked else None
            for labels, is_tracked in zip(self.labels[2], self.tracked, strict=True)
        )
        pairs = zip(sum(self.labels, ()), (*inputs, *states, *probes), strict=True)
        return tuple(labels for labels, it in pairs if it is not None), (inputs, states, probes)


def apply_sharded(
    function: Dense | Grouped,
    spec: Any,
    is_standby: bool,
    inputs: Any,
    states: PerScaler,
    probes: PerScaler,
) -> jax.Array:
    """Along explicit axes y has `spec`, or if that is None, follows x and then w."""
    (of_inputs, y), mesh, sharding = function.labels(*inputs), mesh_of(inputs), None
    if mesh is not None and mesh.explicit_axes:
        of_x, of_w = (dict(zip(of_inputs[i], axes_of(inputs[i]), strict=True)) for i in range(2))
        natural = result_spec(of_x.get(label) or of_w.get(label) for label in y.labels)
        sharding = NamedSharding(mesh, natural if spec is None else spec)
    labels = of_inputs, ((None,),) * 3, ((),) * 3
    layer = Sharded(function, function.layer.scalers, labels, y, sharding, is_standby)
    return apply_layer(layer, inputs, states, probes)


def _linearized(layer: Sharded, shard: Shard, operands: Any, wanted: Sequence[bool]) -> Any:
    """A shard's y, and the pullback to the `wanted` inputs and the probes."""
    inputs, states, probes = operands

    def apply(chosen: Any, probes: PerScaler) -> jax.Array:
        if any(layer.tracked):
            from ._maximum import to_maximum

            probes = jax.tree.map(to_maximum, probes)
        merged = tuple(old if new is None else new for old, new in zip(inputs, chosen, strict=True))
        return layer.function(shard, merged, states, probes)

    chosen = tuple(it if is_wanted else None for it, is_wanted in zip(inputs, wanted, strict=True))
    return jax.vjp(apply, chosen, probes)


@dataclasses.dataclass(frozen=True)
class _Forward:
    layer: Sharded
    tree: Any

    def __call__(self, shard: Shard, *leaves: jax.Array) -> list[jax.Array]:
        operands = self.tree.unflatten(leaves)
        # A delayed scale is used only where its scaler is differentiated.
        y, _ = _linearized(self.layer, shard, operands, [False] * len(operands[0]))
        return [shard.sum(y, shard.besides(self.layer.y.labels))]


@dataclasses.dataclass(frozen=True)
class _Backward:
    layer: Sharded
    tree: Any
    wanted: tuple[bool, ...]

    def __call__(self, shard: Shard, grad_y: jax.Array, *leaves: jax.Array) -> list[jax.Array]:
        # Nothing reads y, so the forward GEMM is not run again.
        _, pull_back = _linearized(self.layer, shard, self.tree.unflatten(leaves), self.wanted)
        return [
            reduce(array, shard.besides(labels))
            for reduce, arrays, all_labels in zip(
                (shard.sum, shard.max), pull_back(grad_y), self.layer.labels[::2], strict=True
            )
            for array, labels in zip(arrays, all_labels, strict=True)
            if array is not None
        ]
