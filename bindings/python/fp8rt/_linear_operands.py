"""The matrices of a linear layer's two passes, which layers and plans share."""

from collections.abc import Collection
from typing import Any, NamedTuple, TypeAlias

from . import _abi
from ._arguments import (
    DTYPE_NAMES,
    FLOATS,
    AnyArray,
    DTypeLike,
    dtype_code,
    flag,
    instance,
    refuse,
)
from ._context import Context
from ._errors import Error
from ._frameworks import as_floats, as_operand, as_output
from ._linear_recipe import Encoding, LayerRecipe, encodings
from ._matrix import Matrix
from ._place import Place
from ._quantize import quantized_output
from ._quantized import Quantized, check_agrees

Wanted: TypeAlias = str | Collection[str] | None
# The shape and the dtype of an array that is still to be made.
_Like: TypeAlias = tuple[tuple[int, ...], int]


class Gradients(NamedTuple):
    """What `Linear.backward` gives. A gradient that was not wanted is None."""

    x: AnyArray
    weight: AnyArray
    bias: AnyArray


class Outline(NamedTuple):
    """All that `Saved` knows besides its two matrices."""

    wanted: tuple[str, ...]
    owns_weight: bool
    y_shape: tuple[int, ...]
    # Of the three gradients.
    likes: tuple[_Like, _Like, _Like]


class Saved:
    """What `Linear.forward` leaves for `Linear.backward`. It refers to no real-valued array.

    `input` is x.T in FP8, if the weight's gradient is wanted, and `weight` is weight.T in FP8, if
    x's is. `wanted` names the gradients.
    """

    __slots__ = ("_outline", "input", "weight")

    def __init__(self, input: Quantized | None, weight: Quantized | None, outline: Outline) -> None:
        """Internal: use `Linear.forward`."""
        self.input = input
        self.weight = weight
        self._outline = outline

    @property
    def wanted(self) -> tuple[str, ...]:
        return self._outline.wanted

    def __repr__(self) -> str:
        return f"<fp8rt.Saved for y of {list(self._outline.y_shape)}, wanted={self.wanted}>"


def reusable(reuse: Saved) -> tuple[Quantized | None, Quantized | None]:
    """Its input and weight. A weight that arrived in FP8 is the caller's, and stays as it is."""
    return instance(
        "reuse", reuse, Saved
    ).input, reuse.weight if reuse._outline.owns_weight else None


def real_weight(weight: AnyArray) -> Matrix:
    if isinstance(weight, Quantized):
        raise Error(f"weight is already {weight.format}; give it to forward as it is")
    return _two_dimensional(as_floats("weight", weight))


def _two_dimensional(weight: Matrix) -> Matrix:
    if len(weight.shape) != 2:
        raise Error(f"weight has shape {list(weight.shape)}, but must be [N, K]")
    return weight


def weight_and_transpose(weight: Any) -> tuple[Matrix, Quantized | None]:
    """The transpose is None for a real weight, which forward quantizes."""
    if isinstance(weight, Quantized):
        return _two_dimensional(weight._matrix), weight.T
    if not (isinstance(weight, (tuple, list)) and Quantized in map(type, weight)):
        return real_weight(weight), None
    if len(weight) != 2:
        raise refuse("weight", weight, "an array, a Quantized or a pair of Quantized")
    matrix = _two_dimensional(instance("weight[0]", weight[0], Quantized)._matrix)
    transpose = instance("weight[1]", weight[1], Quantized)
    if transpose.shape != matrix.shape[::-1]:
        raise Error(
            f"weight[1] has shape {list(transpose.shape)}, but must be the transpose of "
            f"weight[0], which has {list(matrix.shape)}"
        )
    return matrix, transpose


def _gradient_names(wanted: Wanted) -> tuple[str, ...]:
    names = (wanted,) if isinstance(wanted, str) else wanted
    if not isinstance(names, (tuple, list, set, frozenset)) or not all(
        isinstance(name, str) and name in Gradients._fields for name in names
    ):
        raise refuse("wanted", wanted, "a tuple of any of 'x', 'weight' and 'bias'")
    return tuple([name for name in Gradients._fields if name in names])


def _result(name: str, out: AnyArray, dtype: DTypeLike, place: Place, like: _Like) -> Matrix:
    """The memory of `out`, or else new memory whose dtype is `like`'s unless one is asked for."""
    shape, default = like
    code = None if dtype is None else dtype_code(f"{name}_dtype", dtype, FLOATS)
    if out is None:
        return place.dense(shape, code or default)
    matrix = as_output(name, out, shape)
    check_agrees(f"{name}_dtype", code, matrix.layout.dtype, DTYPE_NAMES, name)
    return matrix


def _room_for_transpose(
    name: str, reused: Quantized | None, place: Place, source: Matrix, encoding: Encoding
) -> Matrix:
    shape = (source.layout.cols, source.layout.rows)
    return quantized_output(name, reused, place, shape, *encoding)


def forward_operands(
    context: Context,
    recipe: LayerRecipe,
    place: Place,
    x: Matrix,
    weight: Any,
    bias: AnyArray,
    out: AnyArray,
    out_dtype: DTypeLike,
    wanted: Wanted,
    reuse: Saved | None,
) -> tuple[tuple[Matrix, Matrix, Matrix | None, Matrix, Matrix | None, Matrix | None], Saved]:
    """The matrices of `LINEAR_FORWARD`, with new outputs in `place`, and what it will save."""
    w, transpose = weight_and_transpose(weight)
    if x.layout.cols != w.layout.cols:
        raise Error(
            f"x has shape {list(x.shape)} and weight has {list(w.shape)}, but their last "
            "dimensions must agree: the weight is [N, K]"
        )
    offset = None if bias is None else as_operand("bias", bias, place)
    if wanted is None:
        names: tuple[str, ...] = ("x",) if isinstance(weight, Quantized) else ("x", "weight")
        names = names if offset is None else (*names, "bias")
    else:
        names = _gradient_names(wanted)
    old_input, old_weight = (None, None) if reuse is None else reusable(reuse)

    dtype, y_shape = x.layout.dtype, (*x.shape[:-1], w.layout.rows)
    y = _result("out", out, out_dtype, place, (y_shape, dtype))
    of_input, of_weight = encodings(context, recipe, w.layout.dtype)
    likes = (
        (x.shape, dtype),
        (w.shape, w.layout.dtype if w.layout.dtype < _abi.E4M3FN else dtype),
        (w.shape[:1], dtype) if offset is None else (offset.shape, offset.layout.dtype),
    )
    saved_input = saved_weight = None
    if "weight" in names:
        saved_input = _room_for_transpose("reuse.input", old_input, place, x, of_input)
    if "x" not in names:
        transpose = None
    elif transpose is None:
        saved_weight = _room_for_transpose("reuse.weight", old_weight, place, w, of_weight)
        transpose = Quantized(saved_weight)
    input = None if saved_input is None else Quantized(saved_input)
    saved = Saved(input, transpose, Outline(names, saved_weight is not None, y_shape, likes))
    return (x, w, offset, y, saved_input, saved_weight), saved


def backward_operands(
    recipe: LayerRecipe,
    place: Place,
    grad_y: Matrix,
    saved: Saved,
    outs: Gradients,
    accumulate: bool,
    wanted: Wanted,
    grad_weight_dtype: DTypeLike,
) -> tuple[tuple[Matrix | None, ...], tuple[LayerRecipe, bool]]:
    """The matrices and the settings of `LINEAR_BACKWARD`. The last three are the gradients."""
    outline = instance("saved", saved, Saved)._outline
    if grad_y.shape != outline.y_shape:
        raise Error(f"grad_y has shape {list(grad_y.shape)}, but y had {list(outline.y_shape)}")
    accumulate = flag("accumulate", accumulate)
    names = saved.wanted if wanted is None else _gradient_names(wanted)
    if not names:
        raise Error("no gradient is wanted; name them in forward's wanted")

    gradients: list[Matrix | None] = []
    for name, out, like in zip(Gradients._fields, outs, outline.likes, strict=True):
        if name not in names:
            if out is not None:
                raise Error(f"grad_{name} is given, but {name!r} is not among the wanted {names}")
            gradients.append(None)
            continue
        if name not in saved.wanted:
            raise Error(f"wanted has {name!r}, but forward prepared only for {saved.wanted}")
        if accumulate and out is None and name != "x":
            raise Error(f"accumulate is True, but there is no grad_{name} to add to")
        dtype = grad_weight_dtype if name == "weight" else None
        gradients.append(_result(f"grad_{name}", out, dtype, place, like))
    input = saved.input._matrix if saved.input and "weight" in names else None
    weight = saved.weight._matrix if saved.weight and "x" in names else None
    return (grad_y, input, weight, *gradients), (recipe, accumulate)
