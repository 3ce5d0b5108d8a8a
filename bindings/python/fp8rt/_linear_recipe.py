"""What decides how a linear layer quantizes, and the library's answer for each operand."""

from typing import NamedTuple

from . import _abi
from ._context import Context
from ._launch import remember
from ._library import call, lib
from ._operations import set_scalers
from ._place import NOWHERE
from ._quantize import Recipe, scaler_without_state

RECIPES = {"tensor": _abi.RECIPE_TENSOR, "row": _abi.RECIPE_ROW, "block": _abi.RECIPE_BLOCK}


class LayerRecipe(NamedTuple):
    """A layer without its scalers' state. Layers that agree in this share their cached calls."""

    code: int
    fast_accum: bool
    # The input's, the weight's and the gradient's. None leaves one to the library.
    scalers: tuple[Recipe | None, ...]


class Encoding(NamedTuple):
    format: int
    block: int


def encodings(
    context: Context, recipe: LayerRecipe, weight_dtype: int = _abi.FLOAT32
) -> tuple[Encoding, Encoding]:
    """The input's and a real weight's. The library refuses scalers that do not suit the recipe."""
    answer: tuple[Encoding, Encoding] | None = context._encodings.get((recipe, weight_dtype))
    if answer is None:
        answer = _ask(context, recipe, weight_dtype)
        remember(context._encodings, (recipe, weight_dtype), answer)
    return answer


def _ask(context: Context, recipe: LayerRecipe, weight_dtype: int) -> tuple[Encoding, Encoding]:
    # The answer does not depend on the sizes.
    x = NOWHERE.dense((1, 1), _abi.FLOAT32).wrap(context)
    weight = NOWHERE.dense((1, 1), weight_dtype).wrap(context)
    scalers = [each and scaler_without_state(context, each) for each in recipe.scalers]
    options = _abi.LinearOptions(recipe=recipe.code)
    set_scalers(options, scalers)
    of_input, of_weight = _abi.TensorDesc(), _abi.TensorDesc()
    is_real = weight_dtype < _abi.E4M3FN
    call(lib.linear_describe_saved, x, weight, of_input, of_weight if is_real else None, options)
    return Encoding(of_input.dtype, of_input.block), Encoding(of_weight.dtype, of_weight.block)
