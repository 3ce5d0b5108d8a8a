"""A function that XLA partitions: each device runs it on its own shards.

Dimensions have labels, as in an einsum. XLA propagates shardings along them, and only when it has
done so is the function traced, at a shard's shapes.

`custom_partitioning` does that work, but puts an address in the program, which defeats JAX's
persistent cache, and has no rule for `vmap` or for dead results. So it is wrapped in a primitive,
which takes three of JAX's private names.
"""

import dataclasses
import functools
import hashlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import custom_partitioning, dispatch
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir, partial_eval, xla
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from .._library import lib
from ._custom_call import lend_contexts, refuse_derivative
from ._operands import ArrayType
from ._primitive import linear_p
from ._sharding import aval_beside, batch_first, spans_devices, vary_alike

# One for each dimension. A dimension whose label is None is never split.
Labels: TypeAlias = tuple[str | None, ...]
_NO_MESH = AbstractMesh((), ())

partitioned_p = Primitive("fp8rt_partitioned")
partitioned_p.multiple_results = True


class Shard(NamedTuple):
    """One device's part: the mesh axes that split each label. By default, it is the whole."""

    axes: Mapping[str, tuple[str, ...]] = {}

    def splits(self, *labels: str | None) -> bool:
        return any(label in self.axes for label in labels)

    def position(self, *labels: str | None) -> Any:
        axes = self._along(labels)
        return jax.lax.axis_index(axes) if axes else 0

    def sum(self, array: jax.Array, labels: Iterable[str | None]) -> jax.Array:
        return jax.lax.psum(array, axes) if (axes := self._along(labels)) else array

    def max(self, array: jax.Array, labels: Iterable[str | None]) -> jax.Array:
        return jax.lax.pmax(array, axes) if (axes := self._along(labels)) else array

    def besides(self, labels: Labels) -> list[str]:
        return [label for label in self.axes if label not in labels]

    def once(self, term: jax.Array | None, *labels: str | None) -> jax.Array | None:
        """A term that must count once in a sum along `labels`."""
        if term is None or not self.splits(*labels):
            return term
        return jnp.where(self.position(*labels) == 0, term, 0)

    def _along(self, labels: Iterable[str | None]) -> tuple[str, ...]:
        return tuple(axis for label in labels if label for axis in self.axes.get(label, ()))


class Result(NamedTuple):
    labels: Labels
    type: ArrayType
    # For a gradient, the operand whose sharding it should have.
    like: int | None = None


@dataclasses.dataclass(frozen=True)
class Partitioned:
    """`function(shard, *operands)` gives the results' shards, and calls its own collectives.

    Its `repr` must say all that it does, since that is its name in the persistent cache.
    """

    function: Callable[..., Sequence[Any]]
    operands: tuple[Labels, ...]
    results: tuple[Result, ...]
    # Of the operands and then the results, the array that should move least: an activation.
    anchor: int
    # Labels that are split only at multiples of some length.
    blocks: tuple[tuple[str, int], ...] = ()
    # Whether nothing reads the results in a program for one device.
    is_standby: bool = False

    def __call__(self, *operands: Any) -> list[jax.Array]:
        return list(partitioned_p.bind(*vary_alike(operands), call=self))

    @property
    def labels(self) -> list[Labels]:
        return [*self.operands, *(each.labels for each in self.results)]


def numbered(letter: str, count: int) -> Labels:
    return tuple(f"{letter}{i}" for i in range(count))


def _run(call: Partitioned, kept: Sequence[bool], shard: Shard, *operands: Any) -> list[Any]:
    """Leaves out what no kept result needs, even within a call of the library."""
    with jax.sharding.use_abstract_mesh(_NO_MESH):
        traced = jax.make_jaxpr(functools.partial(call.function, shard))(*operands)
        live, _ = partial_eval.dce_jaxpr(traced.jaxpr, list(kept), instantiate=True)
        return list(jax.core.eval_jaxpr(live, traced.consts, *operands))


def _factored_meshes(context: Any) -> tuple[Mesh, Mesh]:
    """The program's mesh, which collectives see, and its automatic axes, which shardings see.

    Axes are cut into primes, since XLA may split a dimension along part of one.
    """
    if hasattr(context, "manual_axes"):
        devices, sizes, manual = context.mesh.devices, context.mesh.shape, context.manual_axes
    else:
        devices, manual = np.array(context.device_assignment), ()
        sizes = context.abstract_mesh.shape if context.abstract_mesh else {"": devices.size}
    factors = [(name, prime) for name, size in sizes.items() for prime in _primes(size)]
    names = [f"axis{i}" for i in range(len(factors))]
    devices = devices.reshape([prime for _, prime in factors])
    is_automatic = [name not in manual for name, _ in factors]
    part = devices[tuple(slice(None) if each else 0 for each in is_automatic)]
    return Mesh(devices, names), Mesh(part, list(itertools.compress(names, is_automatic)))


def _primes(number: int) -> list[int]:
    least = next((each for each in range(2, number + 1) if number % each == 0), None)
    return [least, *_primes(number // least)] if least else []


def _axes_of(mesh: Mesh, array: Any) -> list[tuple[str, ...]]:
    """For each dimension, the axes along which its shards change, from major to minor."""
    sharding = array.sharding and array.sharding._to_xla_hlo_sharding(array.ndim)
    if sharding is None or not sharding.is_tiled():
        return [()] * array.ndim
    tiles = np.argsort(sharding.tile_assignment_devices()).reshape(mesh.axis_sizes)
    found = []
    for index in np.unravel_index(tiles, sharding.tile_assignment_dimensions())[: array.ndim]:
        steps = {name: index.take(1, at).flat[0] for at, name in enumerate(mesh.axis_names)}
        moving = [name for name, step in steps.items() if step > index.flat[0]]
        found.append(tuple(sorted(moving, key=lambda name: -steps[name])))
    return found


def _choose_shard(call: Partitioned, mesh: Mesh, arrays: Sequence[Any]) -> Shard:
    """Any choice is right, since XLA reshards to suit it. This one moves what its own dot would."""
    asked = [
        [pair for pair in zip(labels, _axes_of(mesh, array), strict=True) if pair[0]]
        if array is not None
        else []
        for labels, array in zip(call.labels, arrays, strict=True)
    ]
    lengths: dict[Any, int] = {}
    for labels, array in zip(call.labels, arrays, strict=True):
        for label, length in zip(labels, getattr(array, "shape", ()), strict=False):
            lengths[label] = max(length, lengths.get(label, 0))
    of_operands = list(itertools.chain(*asked[: len(call.operands)]))
    # A sum that both factors split alike stays split, as in a row-parallel layer.
    summed = [
        pair
        for pair in of_operands
        if of_operands.count(pair) > 1 and pair[0] not in call.labels[call.anchor]
    ]
    chosen: dict[Any, tuple[str, ...]] = {}
    refused, free = {}, set(mesh.axis_names)
    for label, axes in (*summed, *asked[call.anchor], *of_operands):
        if label in chosen:
            continue
        parts = block = dict(call.blocks).get(label, 1)  # type: ignore[arg-type]
        for axis in filter(free.__contains__, axes):
            if lengths[label] % (parts * mesh.shape[axis]):
                refused[axis] = f"{lengths[label]} into equal shards" + (
                    f" of whole {block}-blocks" if block > 1 else ""
                )
                break
            parts *= mesh.shape[axis]
            chosen[label] = (*chosen.get(label, ()), axis)
            free.remove(axis)
    for reason in {reason for axis, reason in refused.items() if axis in free}:
        message = f"fp8rt.jax cannot split a dimension of {reason}, so devices repeat work; pad it"
        warnings.warn(message, stacklevel=1)
    return Shard(chosen)


def _sharding_rule(call: Partitioned, kept: Sequence[bool], avals: Sequence[Any]) -> Any:
    """Shardy's. JAX cannot write one in which a dimension's blocks go with their scales."""
    count, results = len(call.operands), list(itertools.compress(call.results, kept))
    is_backward = any(each.like is not None for each in call.results)
    owners = [*range(count), *(each.like for each in results)]
    arrays = [*call.operands, *(each.labels for each in results)]
    names: dict[object, str] = {}
    sizes: dict[str, int] = {}

    def factor(owner: int | None, label: str | None, size: int) -> str:
        at = len(names)
        # Under FSDP, x's gradient must not follow w's rows.
        key = (owner, label) if is_backward and label not in call.labels[call.anchor] else label
        name = chr(ord("i") + at) if at < 18 else f"z_{at - 17}"
        name = names.setdefault(key if label else at, name)
        sizes[name] = max(size, sizes.get(name, 0))
        return name

    spelled = [
        f"[{', '.join(map(functools.partial(factor, owner), labels, aval.shape))}]"
        for owner, labels, aval in zip(owners, arrays, avals, strict=True)
    ]
    in_results = set(itertools.chain(*arrays[count:]))
    summed = [name for it, name in names.items() if isinstance(it, str) and it not in in_results]
    return ir.Attribute.parse(
        f"#sdy.op_sharding_rule<({', '.join(spelled[:count])})->({', '.join(spelled[count:])}) "
        f"{{{', '.join(f'{name}={size}' for name, size in sizes.items())}}}"
        + (f" reduction={{{', '.join(summed)}}}" if summed else "")
        + ", custom>"
    )


@functools.cache
def _build() -> bytes:
    """A shard's program is made after the cache is asked, so the key must cover what makes it."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"%d" % lib.version() + b"".join(map(Path.read_bytes, sources))).digest()


def _lower(context: Any, *operands: Any, call: Partitioned, kept: Any = None) -> Any:
    kept = kept or (True,) * len(call.results)

    def zeros(*_: Any) -> list[jax.Array]:
        return [jnp.zeros(aval.shape, aval.dtype) for aval in context.avals_out]

    if not spans_devices(context):
        whole = zeros if call.is_standby else functools.partial(_run, call, kept, Shard())
        return mlir.lower_fun(whole)(context, *operands)

    if context.module_context.lowering_parameters.for_export:
        message = (
            "fp8rt.jax cannot export a partitioned call, so devices repeat work; use shard_map"
        )
        warnings.warn(message, stacklevel=1)
        return mlir.lower_fun(functools.partial(_run, call, kept, Shard()))(context, *operands)

    whole_mesh, mesh = _factored_meshes(context.module_context.axis_context)

    def partition(_: Any, arguments: Any, results: Any) -> Any:
        given = iter(results or ())
        arrays = [*arguments, *(next(given, None) if each else None for each in kept)]
        shard = _choose_shard(call, mesh, arrays)
        specs = [PartitionSpec(*map(shard.axes.get, it)) for it in call.labels]  # type: ignore[arg-type]
        shardings = [NamedSharding(mesh, spec) for spec in specs]
        of_results = list(itertools.compress(shardings[len(arguments) :], kept))
        run = functools.partial(_run, call, kept, shard)
        return whole_mesh, run, of_results, tuple(shardings[: len(arguments)])

    wrapped = custom_partitioning.custom_partitioning(zeros)
    wrapped.def_partition(
        partition,
        # For GSPMD, which came before Shardy.
        infer_sharding_from_operands=lambda mesh, arguments, _: partition(mesh, arguments, ())[2],
        decode_shardings=False,
        sharding_rule="i -> i",
    )
    types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in context.avals_in]
    with jax.sharding.use_abstract_mesh(_NO_MESH):
        (equation,) = jax.make_jaxpr(wrapped)(*types).eqns
    params = {**equation.params, "sharding_rule": None}
    results = custom_partitioning._custom_partitioning_lowering_rule(context, *operands, **params)
    attributes = results[0].owner.attributes
    avals = [*context.avals_in, *context.avals_out]
    if getattr(jax.config, "jax_use_shardy_partitioner", True):
        attributes["sdy.sharding_rule"] = _sharding_rule(call, kept, avals)

    # XLA finds `partition` by this name, which JAX made of an address. Equal calls may share one.
    identity = call, kept, whole_mesh.shape, mesh.shape, context.module_context.platforms
    name = hashlib.sha256(_build() + repr(identity).encode()).hexdigest()
    callbacks = custom_partitioning._sharding_callbacks
    ours = callbacks[attributes["backend_config"].value.encode()]
    context.module_context.add_keepalive(callbacks.setdefault(name.encode(), ours))
    attributes["backend_config"] = ir.StringAttr.get(name)
    # JAX may be set to drop that name from its key, and two recipes would then look alike.
    attributes["fp8rt.name"] = ir.StringAttr.get(name)
    lend_contexts()
    return results


def _result_types(*operands: Any, call: Partitioned, kept: Any = None) -> list[Any]:
    results = itertools.compress(call.results, kept or itertools.repeat(True))
    return [aval_beside(operands[0], each.type) for each in results]


def _drop_unused(used: Sequence[bool], *rest: Any) -> tuple[list[bool], Any]:
    equation = rest[-1]  # JAX 0.12 passes the live inputs before it.
    reads = [any(used)] * len(equation.invars)
    if not any(used):
        return reads, None
    call, is_used = equation.params["call"], iter(used)
    before = equation.params.get("kept") or (True,) * len(call.results)
    return reads, equation.replace(
        outvars=list(itertools.compress(equation.outvars, used)),
        params={"call": call, "kept": tuple(each and next(is_used) for each in before)},
    )


@dataclasses.dataclass(frozen=True)
class _EachMember:
    function: Callable[..., Sequence[Any]]
    label: str
    in_axes: tuple[int | None, ...]

    def __call__(self, shard: Shard, *operands: Any) -> Any:
        within = Shard({label: shard.axes[label] for label in shard.besides((self.label,))})
        return jax.vmap(functools.partial(self.function, within), self.in_axes)(*operands)


def _batch(arrays: Any, axes: Any, *, call: Partitioned, **params: Any) -> tuple[Any, Any]:
    """The batch is one more label, so it may be split too."""
    arrays, in_axes, size = batch_first(arrays, axes)
    label = f"v{len(set(itertools.chain(*call.labels)))}"
    call = dataclasses.replace(
        call,
        function=_EachMember(call.function, label, in_axes),
        operands=with_batch(label, call.operands, in_axes),
        results=tuple(batch_of(label, size, each) for each in call.results),
    )
    results = partitioned_p.bind(*arrays, call=call, **params)
    return results, [0] * len(results)


def with_batch(label: str, labels: Sequence[Labels], in_axes: Sequence[Any]) -> tuple[Labels, ...]:
    pairs = zip(labels, in_axes, strict=True)
    return tuple(each if axis is None else (label, *each) for each, axis in pairs)


def batch_of(label: str, size: int, result: Result) -> Result:
    shape, dtype = result.type
    return Result((label, *result.labels), ArrayType((size, *shape), dtype), result.like)


partitioned_p.def_impl(functools.partial(xla.apply_primitive, partitioned_p))
partitioned_p.def_abstract_eval(_result_types)
mlir.register_lowering(partitioned_p, _lower)
# A layer that is not differentiated stays one primitive until it is lowered.
dispatch.prim_requires_devices_during_lowering.update((partitioned_p, linear_p))
ad.primitive_jvps[partitioned_p] = lambda *_, **params: refuse_derivative("quantize or matmul")
batching.primitive_batchers[partitioned_p] = _batch
partial_eval.dce_rules[partitioned_p] = _drop_unused
