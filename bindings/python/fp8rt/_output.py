"""Where a norm or an activation writes a result: as real values, in FP8, or both."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ._arguments import AnyArray, DTypeLike, block_code, check_agrees, dtype_code, instance
from ._call import OUTPUT, QUANTIZED_OUTPUT, Call, Role
from ._dtypes import DTYPE_NAMES, FORMATS, Block
from ._errors import Error
from ._matrix import Matrix, matrix_shape
from ._quantize import Recipe, dynamic_recipe
from ._quantized import Quantized
from ._scaler import Scaler


class Output(NamedTuple):
    """Asks for any of three forms of a result. Each is True for a new one, or what to write into.

    The call returns an `Output` that holds them, and that can be given again to reuse their memory.
    `quantized` and `transposed` are exactly what `quantize(values, format, block)` would give, or
    with a `scaler` its `quantize`, whether or not `values` are written.
    """

    values: AnyArray = None
    quantized: Any = None
    transposed: Any = None
    format: DTypeLike = None
    block: Block | None = None
    scaler: Scaler | None = None


class _Request(NamedTuple):
    """An `Output` without its arrays and its scaler's state."""

    is_wanted: tuple[bool, ...]
    format: DTypeLike = None
    block: Block | None = None
    recipe: Recipe | None = None


_VALUES = _Request((True, False, False))


def roles_of(*names: str) -> dict[str, Role]:
    forms = {"": OUTPUT, ".quantized": QUANTIZED_OUTPUT, ".transposed": QUANTIZED_OUTPUT}
    return {name + form: role for name in names for form, role in forms.items()}


class Destinations:
    """A call's outputs as the user gave them: each an `Output`, a `Quantized`, an array or None."""

    def __init__(self, *given: Any) -> None:
        self._given, self.operands = given, list[Any]()
        requests, scalers = [], list[Scaler | None]()
        for out in given:
            scaler = None
            if isinstance(out, Quantized):
                out = Output(quantized=out)
            if isinstance(out, Output):
                if out.scaler is not None:
                    scaler = instance("an Output's scaler", out.scaler, Scaler)
                forms = [None if it is False else it for it in out[:3]]
                is_wanted = tuple(it is not None for it in forms)
                self.operands += [None if it is True else it for it in forms]
                requests.append(
                    _Request(is_wanted, out.format, out.block, scaler._recipe if scaler else None)
                )
            else:
                self.operands += out, None, None
                requests.append(_VALUES)
            # Dynamic scalers hold no state, so they need not tie the call to their context.
            scalers.append(scaler if scaler and scaler.scaling != "dynamic" else None)
        self.requests, self.scalers = tuple(requests), scalers if any(scalers) else ()

    def results(self, forms: Sequence[Any]) -> list[Any]:
        """From the three forms of each, something of the kind that the user gave."""
        found = []
        for index, out in enumerate(self._given):
            own = forms[3 * index : 3 * index + 3]
            if isinstance(out, Output):
                found.append(Output._make((*own, *out[3:])))
            else:
                found.append(own[1] if isinstance(out, Quantized) else own[0])
        return found


class TracedOutputs:
    """The same in a description, which returns `forms` once it has called `next` for each."""

    def __init__(self, call: Call, matrices: Sequence[Any], requests: Sequence[_Request]) -> None:
        self._call, self._matrices, self._requests = call, matrices, requests
        self.forms: list[Any] = []

    def next(
        self, name: str, shape: tuple[int, ...], dtype: int, is_wanted: bool = True
    ) -> dict[str, Any] | None:
        """The fields of `fp8rt_output`."""
        if not is_wanted:
            self.forms += None, None, None
            return None
        call, index = self._call, len(self.forms) // 3
        values, quantized, transposed = self._matrices[3 * index : 3 * index + 3]
        request, scaler = self._requests[index], None
        has_values, has_quantized, has_transposed = request.is_wanted
        if has_values:
            values = call.output(name, values, shape, dtype)
        if has_quantized or has_transposed:
            recipe, block = _encoding(request, quantized or transposed)
            scaler = (call.scalers and call.scalers[index]) or call.scaler(recipe)
            how = recipe.format, block
            if has_quantized:
                quantized = call.quantized_output(f"{name}.quantized", quantized, shape, *how)
            if has_transposed:
                turned = matrix_shape(shape)[::-1]
                transposed = call.quantized_output(f"{name}.transposed", transposed, turned, *how)
        elif request != _VALUES:
            what = "has a format, a block or a scaler" if has_values else "asks for no values"
            raise Error(f"{name} {what}, and neither quantized nor transposed is set")
        self.forms += values, *(it and Quantized(it) for it in (quantized, transposed))
        return {
            "values": values,
            "scaler": scaler,
            "quantized": quantized,
            "transposed": transposed,
        }


def _encoding(request: _Request, given: Matrix | None) -> tuple[Recipe, int | None]:
    """What the request leaves open follows the `given` matrix."""
    _, format, block, recipe = request
    if recipe is None:
        default = given and DTYPE_NAMES[given.layout.dtype]
        recipe = dynamic_recipe(default if format is None else format, 0, False)
    elif format is not None:
        code = dtype_code("format", format, FORMATS)
        check_agrees("format", code, recipe.format, DTYPE_NAMES, "the scaler")
    if block is not None:
        return recipe, block_code("block", block)
    return recipe, given.layout.block if given else None
