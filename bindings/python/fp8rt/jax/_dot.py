"""`dot_general` and `einsum`, which lay their operands out as a layer's x and w."""

import collections
import string
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._arguments import AnyArray, DTypeLike
from .._errors import Error, Status
from ._frozen import frozen_linear
from ._linear import RecipeName, apply_product, checked_layer, refuse_beside_frozen
from ._operands import float_dtype, floats
from ._placement import chosen_spec
from ._quantize import Quantized
from ._scaler import Scalers
from ._sharded import Dense


def dot_general(
    lhs: AnyArray,
    rhs: AnyArray,
    dimension_numbers: Any,
    precision: object = None,
    preferred_element_type: DTypeLike = None,
    *,
    out_sharding: Any = None,
    recipe: RecipeName | None = None,
    scalers: Scalers | None = None,
    fast_accum: bool = False,
) -> jax.Array:
    """`jax.lax.dot_general` in FP8, with its gradients. lhs is a layer's input and rhs its weight.

    Batch dimensions run as a loop. rhs may be a `Quantized` matrix, which is frozen. `precision`
    has no effect, and the other keywords are those of `linear`.
    """
    x = floats("lhs", lhs, or_scalar=True)
    w = rhs if isinstance(rhs, Quantized) else floats("rhs", rhs, or_scalar=True)
    (x_summed, w_summed), (x_batch, w_batch) = (map(tuple, pair) for pair in dimension_numbers)
    x_free, w_free = _free(x, x_batch + x_summed), _free(w, w_batch + w_summed)
    for of_x, of_w in ((x_summed, w_summed), (x_batch, w_batch)):
        if [x.shape[at] for at in of_x] != [w.shape[at] for at in of_w]:
            raise Error(
                f"lhs is {list(x.shape)} and rhs is {list(w.shape)}, but dimensions {list(of_x)} "
                f"of one must match {list(of_w)} of the other"
            )
    is_frozen, asked = isinstance(w, Quantized), preferred_element_type
    dtype = x.dtype if is_frozen else jnp.result_type(x, w)
    dtype = dtype if asked is None else float_dtype("preferred_element_type", asked)
    x = x.transpose(*x_batch, *x_free, *x_summed)
    if isinstance(w, Quantized):
        refuse_beside_frozen(scalers=scalers)
        if (len(w_summed), len(w_free), len(w_batch)) != (1, 1, 0):
            raise Error(
                "a Quantized rhs must be a matrix, with one dimension contracted and no batch",
                Status.UNSUPPORTED,
            )
        y = frozen_linear(x, w.T if w_summed[0] else w, None, recipe, dtype, fast_accum)
        return y if out_sharding is None else jax.sharding.reshard(y, out_sharding)

    layer, scalers = checked_layer(recipe, scalers, fast_accum, dtype)
    inputs = x, w.transpose(*w_batch, *w_summed, *w_free), *[None] * 4
    product = Dense(layer, len(x_summed), batch=len(x_batch))
    return apply_product(product, inputs, scalers, out_sharding)


def _free(array: Any, named: Sequence[int]) -> list[int]:
    free = [at for at in range(len(array.shape)) if at not in named]
    if len(free) + len(named) != len(array.shape):
        raise Error(
            f"dimension_numbers names {list(named)} of an array of shape {list(array.shape)}, but "
            "must name each of its dimensions at most once, counting from 0"
        )
    return free


def einsum(
    subscripts: str,
    /,
    *operands: AnyArray,
    out: None = None,
    optimize: object = "auto",
    precision: object = None,
    preferred_element_type: DTypeLike = None,
    out_sharding: Any = None,
    recipe: RecipeName | None = None,
    scalers: Scalers | None = None,
    fast_accum: bool = False,
) -> jax.Array:
    """`jnp.einsum` in FP8. Of two operands, the first is a layer's input and the second its weight.

    More are multiplied from left to right, with dynamic scales. `optimize` and `precision` have no
    effect, and the other keywords are those of `dot_general`.
    """
    if out is not None or len(operands) < 2 or (scalers is not None and len(operands) > 2):
        raise Error(
            "einsum takes no out, and two operands or more, but only two with scalers",
            Status.UNSUPPORTED,
        )
    arrays = [
        it if at and isinstance(it, Quantized) else floats(f"operand {at}", it, or_scalar=True)
        for at, it in enumerate(operands)
    ]
    (names, *terms), result = _parse(subscripts, [len(it.shape) for it in arrays])
    y: Any = arrays[0]
    for at, term in enumerate(terms):
        w, later = arrays[at + 1], "".join((*terms[at + 1 :], result))
        y, names = _reduced(y, names, w, term, later)
        w, term = _reduced(w, term, y, names, later)
        # What w has just lost by broadcasting is now y's alone.
        y, names = _reduced(y, names, w, term, later)
        summed = [name for name in names if name in term and name not in later]
        batch = [name for name in names if name in term and name in later]
        numbers = [[[*map(of.index, it)] for of in (names, term)] for it in (summed, batch)]
        names = "".join((*batch, *(it for it in names + term if it not in summed + batch)))
        sharding = chosen_spec(out_sharding) if at == len(terms) - 1 else None
        if sharding is not None:
            sharding = jax.P(*map(dict(zip(result, sharding, strict=False)).get, names))
            if isinstance(out_sharding, jax.NamedSharding):
                sharding = out_sharding.update(spec=sharding)
        options: Any = {"recipe": recipe, "scalers": scalers, "fast_accum": fast_accum}
        y = dot_general(
            y, w, numbers, None, preferred_element_type, out_sharding=sharding, **options
        )
    return jnp.transpose(y, [*map(names.index, result)])


def _parse(subscripts: object, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The operands' letters and the result's, with each ellipsis spelled out."""
    text = subscripts.replace(" ", "") if isinstance(subscripts, str) else "?"
    given, arrow, result = text.partition("->")
    terms = given.split(",")
    letters = given.replace("...", "").replace(",", "")
    hidden = [rank - len(it.replace("...", "")) for it, rank in zip(terms, ranks, strict=False)]
    spare = "".join(it for it in string.ascii_letters if it not in text)[: max(0, *hidden)]
    if not arrow:
        counts = collections.Counter(letters)
        result = "..." + "".join(sorted(it for it in counts if counts[it] == 1))
    terms = [
        it.replace("...", spare[len(spare) - hidden[at] :] if at < len(ranks) else "", 1)
        for at, it in enumerate(terms)
    ]
    result, known = result.replace("...", spare, 1), set("".join(terms))
    if (
        [*map(len, terms)] != [*ranks]
        or not set(result) <= known <= set(string.ascii_letters)
        or len(set(result)) < len(result)
    ):
        raise Error(f"subscripts is {subscripts!r}, which does not suit operands of ranks {ranks}")
    return terms, result


def _reduced(array: Any, names: str, other: Any, others: str, later: str) -> tuple[Any, str]:
    """Takes diagonals, and sums the dimensions that are broadcast or that nothing else names."""
    sizes, theirs = (
        dict(zip(*it, strict=True)) for it in ((names, array.shape), (others, other.shape))
    )
    kept = "".join(
        name
        for name, size in sizes.items()
        if (size != 1 or theirs[name] == 1 if name in theirs else name in later)
    )
    if kept == names:
        return array, names
    return jnp.einsum(f"{names}->{kept}", floats("an operand that is summed alone", array)), kept
