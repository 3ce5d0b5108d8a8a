"""Quantizing: the part that functions, scalers and plans share, and the dynamic functions."""

from typing import Any, Literal, NamedTuple, TypeAlias, overload

from . import _abi
from ._arguments import (
    BLOCKS,
    DTYPE_NAMES,
    FORMATS,
    AnyArray,
    Block,
    DTypeLike,
    block_code,
    dtype_code,
    flag,
    instance,
    integer,
    refuse,
    text,
)
from ._context import Context
from ._errors import Error
from ._frameworks import as_float32, as_floats, as_output, deliver, shaped
from ._launch import context_for, launch
from ._library import Handle, lib
from ._matrix import Matrix, scales_shape
from ._operations import AMAX, QUANTIZE
from ._place import Place
from ._quantized import Quantized, check_agrees
from ._shortcut import find_shortcut, keep_shortcut

Pair: TypeAlias = tuple[Quantized, Quantized]


class Recipe(NamedTuple):
    """The fields of `fp8rt_scaler_desc`."""

    scaling: int
    format: int
    margin: int = 0
    power_of_two: int = 0
    history: int = 0
    algorithm: int = 0
    overflow: int = 0
    scale: float = 0.0

    def desc(self) -> _abi.ScalerDesc:
        return _abi.ScalerDesc(**self._asdict())


def dynamic_recipe(
    format: DTypeLike, margin: int, power_of_two: bool, out: object = None
) -> Recipe:
    """Without a format, it is that of `out`, or else e4m3fn."""
    if format is None:
        first = out[0] if isinstance(out, (tuple, list)) and out else out
        format = first.format if isinstance(first, Quantized) else "e4m3fn"
    return Recipe(
        _abi.SCALING_DYNAMIC,
        dtype_code("format", format, FORMATS),
        integer("margin", margin, 0, 16),
        flag("power_of_two", power_of_two),
    )


def scaler_without_state(context: Context, recipe: Recipe) -> Handle:
    """A scaler that a plan can take, and that can run if it is dynamic. It allocates nothing."""
    return Handle(lib.scaler_destroy, lib.scaler_wrap, context._handle, recipe.desc(), 0)


def dynamic_scaler(context: Context, recipe: Recipe) -> Handle:
    scalers = context._stateless_scalers
    return scalers.get(recipe) or scalers.setdefault(recipe, scaler_without_state(context, recipe))


def quantized_output(
    name: str, out: object, place: Place, shape: tuple[int, ...], format: int, block: int | None
) -> Matrix:
    """The memory of `out`, checked against what was asked for, or else new memory."""
    if out is None:
        return place.quantized(shape, format, block or _abi.BLOCK_TENSOR)
    matrix = instance(name, out, Quantized)._matrix
    if not matrix.writable:
        raise Error(f"{name} cannot be written: it borrows a JAX array or a read-only one")
    if matrix.shape != shape:
        raise Error(f"{name} has shape {list(matrix.shape)}, but the result has {list(shape)}")
    check_agrees("the format", format, matrix.layout.dtype, DTYPE_NAMES, name)
    check_agrees("the block", block, matrix.layout.block, BLOCKS, name)
    return matrix


def quantize_operands(
    x: Matrix,
    place: Place,
    format: int,
    block: Block | None,
    transposed: bool,
    amax: Any,
    out: Any,
) -> tuple[Matrix, Matrix, Matrix | None, Matrix | None, Matrix | None]:
    """The matrices of `QUANTIZE`, with new outputs in `place`."""
    code = None if block is None else block_code("block", block)
    out_t = amax_t = second = None
    if flag("transposed", transposed):
        if out is not None:
            if not isinstance(out, (tuple, list)) or len(out) != 2:
                raise refuse("out", out, "a pair of Quantized when transposed is True")
            out, out_t = out
        if isinstance(amax, tuple):
            if len(amax) != 2:
                raise refuse("amax", amax, "an array, or a tuple of one for each output")
            amax, amax_t = amax
    first = quantized_output("out", out, place, x.shape, format, code)
    _, rows, cols, _, _, code, _, _ = first.layout
    if transposed:
        second = quantized_output("out[1]", out_t, place, (cols, rows), format, code)
    if amax is not None:
        amax = shaped("amax", as_float32("amax", amax, place), scales_shape(rows, cols, code))
    if amax_t is not None:
        wanted = scales_shape(cols, rows, code)
        amax_t = shaped("amax[1]", as_float32("amax[1]", amax_t, place), wanted)
    return x, first, second, amax, amax_t


def quantize_results(first: Matrix, second: Matrix | None, out: Any) -> Any:
    if out is not None:
        return out if second is None else tuple(out)
    return Quantized(first) if second is None else (Quantized(first), Quantized(second))


@overload
def quantize(
    x: AnyArray,
    format: DTypeLike = ...,
    block: Block | None = ...,
    *,
    margin: int = ...,
    power_of_two: bool = ...,
    amax: AnyArray = ...,
    transposed: Literal[False] = ...,
    out: Quantized | None = ...,
    config: str | None = ...,
) -> Quantized: ...
@overload
def quantize(
    x: AnyArray,
    format: DTypeLike = ...,
    block: Block | None = ...,
    *,
    margin: int = ...,
    power_of_two: bool = ...,
    amax: AnyArray = ...,
    transposed: Literal[True],
    out: Pair | None = ...,
    config: str | None = ...,
) -> Pair: ...
def quantize(
    x: AnyArray,
    format: DTypeLike = None,
    block: Block | None = None,
    *,
    margin: int = 0,
    power_of_two: bool = False,
    amax: AnyArray = None,
    transposed: bool = False,
    out: Any = None,
    config: str | None = None,
) -> Any:
    """Quantizes x, scaling each block by its own largest magnitude.

    The format and the block default to those of `out`, or else to "e4m3fn" and "tensor". `amax`,
    shaped like the scales, stands in for x's own. With `transposed`, the result is a pair whose
    second is exactly `quantize(x.T)`; `out` is then a pair too, and `amax` may be a tuple of two.
    `config` pins a line of `Plan.configs()`.
    """
    matrix = as_floats("x", x)
    place = matrix.place
    context = context_for(place)
    given, key = (matrix, None, None, None, None), None
    if out is None and amax is None and config is None:
        scaling = format, integer("margin", margin, 0, 16), flag("power_of_two", power_of_two)
        key = (QUANTIZE, matrix.key, scaling, block, flag("transposed", transposed))
        if shortcut := find_shortcut(context, key):
            _, first, second, _, _ = shortcut.run(given, shortcut.note)
            return first if second is None else (first, second)

    recipe = dynamic_recipe(format, margin, power_of_two, out)
    operands = quantize_operands(matrix, place, recipe.format, block, transposed, amax, out)
    scaler = dynamic_scaler(context, recipe)
    bound = launch(QUANTIZE, place, operands, (recipe, text("config", config)), context, scaler)
    if key is not None:
        keep_shortcut(context, key, bound, given, operands, scaler)
    return quantize_results(operands[1], operands[2], out)


def amax(x: AnyArray, block: Block = "tensor", *, out: AnyArray = None) -> AnyArray:
    """The largest finite magnitude in each block, as float32 [blocks down, blocks across]."""
    matrix, code = as_floats("x", x), block_code("block", block)
    shape = scales_shape(matrix.layout.rows, matrix.layout.cols, code)
    result = (
        matrix.place.dense(shape, _abi.FLOAT32) if out is None else as_output("out", out, shape)
    )
    launch(AMAX, matrix.place, (matrix, result), (code,))
    return deliver(result, out)
