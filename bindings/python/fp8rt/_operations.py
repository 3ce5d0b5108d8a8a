"""How each operation's handles and settings become a call of the library."""

import ctypes
from collections.abc import Sequence
from typing import Any

from . import _abi
from ._launch import Invoke, Operation
from ._library import Handle, lib, unchecked

# The `_recipe` settings are unused here. They keep apart calls whose workspaces may differ.


def _arguments(*tensors: Handle | None) -> list[Any]:
    return [tensor and tensor.argument for tensor in tensors]


def _quantize(
    x: Any, out: Any, out_t: Any, amax: Any, amax_t: Any, _recipe: object, config: bytes | None
) -> Invoke:
    function = unchecked.quantize
    x, out, out_t = _arguments(x, out, out_t)
    amax, amax_t = amax and amax.address, amax_t and amax_t.address
    options = ctypes.byref(_abi.QuantizeOptions(amax=amax, amax_transposed=amax_t, config=config))
    return lambda scaler, run, error: function(scaler, x, out, out_t, options, run, error)


def _matmul(
    a: Any,
    b: Any,
    out: Any,
    bias: Any,
    accumulate: bool,
    fast_accum: bool,
    config: bytes | None,
    _recipe: object,
) -> Invoke:
    function = unchecked.matmul
    a, b, out = _arguments(a, b, out)
    options = _abi.MatmulOptions(
        accumulate=accumulate, fast_accum=fast_accum, bias=bias and bias.address, config=config
    )
    pointer = ctypes.byref(options)

    def invoke(scaler: Handle | None, run: Any, error: Any) -> int:
        if scaler is not None:
            options.out_scaler = scaler._as_parameter_
        status: int = function(a, b, out, pointer, run, error)
        return status

    return invoke


def set_scalers(options: _abi.LinearOptions, scalers: Sequence[Handle | None]) -> None:
    options.input_scaler, options.weight_scaler, options.gradient_scaler = [
        scaler and scaler._as_parameter_ for scaler in scalers
    ]


def _linear(function: Any, *arguments: Any) -> Invoke:
    """Both passes take six tensors and the same options."""
    *handles, recipe, accumulate = arguments
    tensors = _arguments(*handles)
    options = _abi.LinearOptions(
        recipe=recipe.code, fast_accum=recipe.fast_accum, accumulate=accumulate
    )
    pointer = ctypes.byref(options)
    has_scalers = any(recipe.scalers)

    def invoke(scalers: Sequence[Handle | None], run: Any, error: Any) -> int:
        if has_scalers:
            set_scalers(options, scalers)
        status: int = function(*tensors, pointer, run, error)
        return status

    return invoke


def _dequantize(x: Any, out: Any) -> Invoke:
    return lambda _, run, error: lib.dequantize(x, out, run, error)


def _copy(x: Any, out: Any) -> Invoke:
    return lambda _, run, error: lib.copy(x, out, run, error)


def _scaler_update(amax: Any) -> Invoke:
    return lambda scaler, run, error: lib.scaler_update(scaler, amax, run, error)


def _group_update(amaxes: Any) -> Invoke:
    return lambda group, run, error: lib.group_update(group, amaxes, run, error)


def _group_gather(out: Any) -> Invoke:
    return lambda group, run, error: lib.group_gather(group, out, run, error)


def _amax(x: Any, out: Any, block: int) -> Invoke:
    return lambda _, run, error: lib.amax(x, block, out, run, error)


QUANTIZE = Operation("x out out[1] amax amax[1]", _quantize)
MATMUL = Operation("a b out bias", _matmul)
LINEAR_FORWARD = Operation(
    "x weight bias out reuse.input reuse.weight",
    lambda *arguments: _linear(unchecked.linear_forward, *arguments),
)
LINEAR_BACKWARD = Operation(
    "grad_y saved.input saved.weight grad_x grad_weight grad_bias",
    lambda *arguments: _linear(unchecked.linear_backward, *arguments),
)
AMAX = Operation("x out", _amax)
DEQUANTIZE = Operation("x out", _dequantize)
COPY = Operation("x out", _copy)
SCALER_UPDATE = Operation("amaxes", _scaler_update)
GROUP_UPDATE = Operation("amaxes", _group_update)
GROUP_GATHER = Operation("out", _group_gather)
