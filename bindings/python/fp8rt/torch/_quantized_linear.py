"""A layer whose weight exists only in FP8."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook

from .. import _abi
from .._dtypes import scales_shape
from .._errors import Error, Status
from .._matrix import GPU_ALIGNMENT, round_up
from .._quantized import from_codes
from . import _formats
from ._operators import linear
from ._passes import as_static_state, weight_block

# Despite its name, the second is not to be inverted.
SCALE_NAMES = ("weight_scale", "weight_scale_inv")
_SQUARES = _abi.BLOCK_128X128
_SCALE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-126, 2.0**126
_NOT_VALUES = (
    "this weight holds FP8 codes, which are not its values without their scales. Read "
    "layer.dequantize(), write with load_state_dict, or keep this layer out of FP8"
)


class Fp8Weight(NamedTuple):
    """A layer's tensors as a checkpoint has them."""

    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None

    @property
    def has_blocks(self) -> bool:
        """Whether the scales fit blocks of 128x128, which those of a small weight all do."""
        rows, cols = self.weight.shape
        return bool(self.weight_scale.numel() == math.prod(scales_shape(rows, cols, _SQUARES)))

    def check(self, prefix: str = "", scale_name: str = "weight_scale") -> None:
        weight, scale, input_scale = self
        if weight.dtype != torch.float8_e4m3fn or weight.dim() != 2:
            raise Error(
                f"{prefix}weight is {weight.dtype} {list(weight.shape)}, but must be "
                "torch.float8_e4m3fn [N, K]"
            )
        if weight_block(weight.shape, scale.shape) is None:
            rows, cols = weight.shape
            raise Error(
                f"{prefix}{scale_name} has shape {list(scale.shape)}, but a weight of [{rows}, "
                f"{cols}] needs [] or [1], [{rows}, 1], or [{-(-rows // 128)}, {-(-cols // 128)}] "
                "for blocks of 128x128"
            )
        # Some quantizers give a row of zeros a scale of 0, which multiplies correctly.
        _check_scales(prefix + scale_name, scale, 0)
        if input_scale is not None:
            if input_scale.numel() != 1:
                raise Error(
                    f"{prefix}input_scale has shape {list(input_scale.shape)}, but must be one "
                    "scale for the whole input"
                )
            _check_scales(f"{prefix}input_scale", input_scale, _SMALLEST_SCALE)


def _check_scales(name: str, scales: Tensor, smallest: float) -> None:
    if scales.dtype not in _SCALE_DTYPES:
        raise Error(f"{name} is {scales.dtype}, but must be float32, float16 or bfloat16")
    values = scales.float()
    unsound = values[~((values >= smallest) & (values <= _LARGEST_SCALE))]
    if len(unsound):
        raise Error(f"{name} holds {unsound[0].item()}, but must be from {smallest:.3g} to 2^126")


def _aligned(weight: Tensor) -> Tensor:
    rows, cols = weight.shape
    if weight.stride(1) == 1 and (weight.data_ptr() | weight.stride(0)) % GPU_ALIGNMENT == 0:
        return weight
    padded = weight.new_zeros((rows, round_up(cols, GPU_ALIGNMENT)), dtype=torch.uint8)
    return padded[:, :cols].copy_(weight.view(torch.uint8)).view(weight.dtype)


def _is_real(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.itemsize > 1


class _Codes(Tensor):
    """An FP8 weight as other modules see it, which cannot be mixed up with real values."""

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(cls.__torch_function__)(func, _types, args, kwargs)
        name = getattr(func, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            if name.startswith(("new_", "_scaled_mm")) or name.endswith(("_like", ".default")):
                return func(*args, **(kwargs or {}))  # It reads no values, or takes scales too.
            if name == "__repr__":
                return repr(_plain(args[0]))
            if func == Tensor._base.__get__:
                return func(*args)  # As a new view, it would have a base again, without end.
            if name not in ("item", "tolist", "__set__") and not any(_is_real(it) for it in args):
                result = func(*args, **(kwargs or {}))
                if not _is_real(result):
                    return _as_codes(result)
        raise Error(_NOT_VALUES, Status.UNSUPPORTED)

    @classmethod
    def __torch_dispatch__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """`torch.tensor` and its kin go around the above: they detach, and then copy."""
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            if func.overloadpacket.__name__ not in ("detach", "to", "_to_copy"):
                return result
            if _is_real(result):
                raise Error(_NOT_VALUES, Status.UNSUPPORTED)
            return _as_codes(result)


def _plain(codes: Tensor) -> Tensor:
    return codes.detach().view(torch.uint8).view(codes.dtype)


def _as_codes(result: Any) -> Any:
    if type(result) in (tuple, list):  # As from `chunk` and `unbind`.
        return type(result)(map(_as_codes, result))
    is_new = _formats.is_fp8(result) and not isinstance(result, _Codes)
    return result.as_subclass(_Codes) if is_new else result


class QuantizedLinear(torch.nn.Module):
    """A linear layer with a frozen e4m3fn weight [N, K], which is used as it is.

    `weight_scale` has one scale, one for each row, or one for each 128x128 block. Inputs are scaled
    by `input_scale` if there is one, and otherwise dynamically. Gradients reach the input and bias.
    """

    weight_scale: Tensor
    input_scale: Tensor | None
    _buffers: dict[str, Any]
    # The scales' key in the `state_dict`, and the bound that a checkpoint puts on inputs.
    _scale_name = "weight_scale"
    _input_limit: float | None = None

    def __init__(
        self,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None = None,
        input_scale: Tensor | None = None,
    ) -> None:
        super().__init__()
        tensors = Fp8Weight(weight, weight_scale, input_scale)
        for name, each in {**tensors._asdict(), "bias": bias}.items():
            if not isinstance(each, Tensor) and (each is not None or name.startswith("weight")):
                raise Error(f"{name} is of type {type(each).__name__}, but must be a torch.Tensor")
        tensors.check()
        if bias is not None and bias.shape != weight.shape[:1]:
            raise Error(f"bias has shape {list(bias.shape)}, but must have [{len(weight)}]")
        self.out_features, self.in_features = weight.shape
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias)
        self.register_parameter("bias", bias)
        self._install(tensors)

    @property
    def weight(self) -> Tensor:
        """The codes. Converting them to a real dtype raises an error."""
        if torch.compiler.is_dynamo_compiling():
            # It would drop the subclass at its next graph break.
            return torch.compiler.disable(lambda: self.weight)()
        return self._buffers["weight"].as_subclass(_Codes)

    @property
    def weight_scale_inv(self) -> Tensor:
        return self.weight_scale

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and (isinstance(value, torch.nn.Parameter) or _is_real(value)):
            raise Error(
                "this layer's weight is a buffer of FP8 codes, and cannot be replaced by real "
                "values or tied to a parameter; replace the layer, or keep it out of FP8"
            )
        value = _plain(value) if isinstance(value, _Codes) else value
        super().__setattr__("weight_scale" if name in SCALE_NAMES else name, value)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weight's real values."""
        return from_codes(*self._tensors()[:2], copy=False).dequantize(dtype)

    def forward(self, input: Tensor) -> Tensor:
        # Straight from the tables, since a module's attributes take a microsecond each.
        buffers, bias = self._buffers, self._parameters["bias"]
        if self._input_limit is not None:
            input = input.clamp(-self._input_limit, self._input_limit)
        input_scale = buffers["input_scale"]
        scales = self._scales if input_scale is None else "tensor"
        return linear(input, buffers["weight"], bias, scales, buffers["weight_scale"], input_scale)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, scales={list(self.weight_scale.shape)}, "
            f"inputs={self._scales if self.input_scale is None else 'static'}"
        )

    def _install(self, tensors: Fp8Weight) -> None:
        """Takes a checkpoint's tensors, into the form that their device reads in place."""
        weight, device = _plain(tensors.weight), tensors.weight.device
        scale, input_scale = (_float32(each, device) for each in tensors[1:])
        if _formats.is_fnuz(device):
            weight, scale = _formats.to_fnuz(weight, scale)
            input_scale = None if input_scale is None else 2 * input_scale
        self._scales = "block" if weight_block(weight.shape, scale.shape) == _SQUARES else "row"
        self._buffers.update(
            weight=_aligned(weight) if weight.is_cuda else weight,
            weight_scale=scale,
            input_scale=None if input_scale is None else as_static_state(input_scale),
        )

    def _tensors(self) -> Fp8Weight:
        return Fp8Weight(*(self._buffers[name] for name in Fp8Weight._fields))

    def _portable(self) -> Fp8Weight:
        weight, scale, input_scale = self._tensors()
        if weight.dtype != torch.float8_e4m3fnuz:
            return Fp8Weight(weight, scale, input_scale)
        halved = None if input_scale is None else input_scale / 2
        return Fp8Weight(*_formats.from_fnuz(weight, scale), halved)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # `fn` may cast floats, so it gets no buffer, and only shows where it would send one.
        buffers, self._buffers = self._buffers, {}
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers = buffers
        device = fn(self.weight.new_empty(0, dtype=torch.uint8)).device
        if device != self.weight.device:
            self._install(Fp8Weight(*(_moved(each, device) for each in self._portable())))
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *rest)
        weight, scale, input_scale = self._portable()
        del destination[f"{prefix}weight_scale"]
        destination[f"{prefix}weight"] = weight.contiguous()
        destination[prefix + self._scale_name] = scale
        if input_scale is not None:
            # safetensors refuses a tensor that is only part of its storage.
            destination[f"{prefix}input_scale"] = input_scale.clone()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        *_, errors = rest
        if f"{prefix}weight_scale_inv" in state_dict and f"{prefix}weight_scale" not in state_dict:
            # Otherwise `strict=False` would put new codes under the old scales.
            state_dict[f"{prefix}weight_scale"] = state_dict.pop(f"{prefix}weight_scale_inv")
        held, current = self._tensors(), self._portable()
        tensors = Fp8Weight(
            *(state_dict.get(prefix + name, each) for name, each in current._asdict().items())
        )
        is_given = any(new is not old for new, old in zip(tensors, current, strict=True))
        try:
            if is_given:
                # `copy_` would round real values to FP8 without a scale, and say nothing.
                tensors.check(prefix)
        except Error as problem:
            errors.append(str(problem))
            return
        if is_given:
            self._buffers.update(current._asdict())
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
        if not is_given:
            return
        self._install(self._portable())
        weight = self.weight
        if held.weight.dtype == weight.dtype == torch.float8_e4m3fnuz:
            # A change of format makes new tensors, but a graph may hold the old ones' addresses.
            for name, old in held._asdict().items():
                if old is not None and old.device == weight.device:
                    self._buffers[name] = old.copy_(self._buffers[name])


def _float32(scale: Any, device: torch.device) -> Any:
    if scale is None:
        return None
    scale = scale.detach().to(device, torch.float32)
    # One that maps a file may start at any byte.
    return scale.clone() if scale.data_ptr() % scale.itemsize else scale


def _moved(tensor: Any, device: torch.device) -> Any:
    if tensor is None:
        return None
    # `to_empty` gives a layer memory to load into, and until then its scales must be sound.
    return torch.ones_like(tensor, device=device) if tensor.is_meta else tensor.to(device)


@register_module_module_registration_hook
def _broadcast_once(parent: Any, name: str, model: Any) -> None:
    """DDP would send frozen weights before every forward pass, in a dtype that gloo refuses."""
    if name != "module" or not isinstance(parent, torch.nn.parallel.DistributedDataParallel):
        return
    for path, layer in model.named_modules():
        if isinstance(layer, QuantizedLinear):
            for key, buffer in layer.named_buffers(path, recurse=False):
                if key not in parent.parameters_to_ignore:
                    parent.parameters_to_ignore.add(key)
                    bits = buffer.view(torch.uint8) if _formats.is_fp8(buffer) else buffer
                    dist.broadcast(
                        sent := bits.contiguous(), group=parent.process_group, group_src=0
                    )
                    bits.copy_(sent)
