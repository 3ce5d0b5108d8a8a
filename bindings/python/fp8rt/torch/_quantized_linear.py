"""A layer whose weight exists only in FP8."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _abi
from .._errors import Error
from .._linear import Linear as Products
from .._scaler import Scaler
from . import _formats
from ._autograd import linear
from ._state import LayerState, template_of
from ._storage import round_up, weight_block

_SCALE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-126, 2.0**126
# A GPU repacks, on every call, an operand whose address or pitch is not a multiple of this.
_ALIGNMENT = 16


class Fp8Weight(NamedTuple):
    """A layer's tensors as a checkpoint has them."""

    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None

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
    if weight.stride(1) == 1 and (weight.data_ptr() | weight.stride(0)) % _ALIGNMENT == 0:
        return weight
    padded = weight.new_zeros((rows, round_up(cols, _ALIGNMENT)), dtype=torch.uint8)
    return padded[:, :cols].copy_(weight.view(torch.uint8)).view(weight.dtype)


class QuantizedLinear(torch.nn.Module):
    """A linear layer with a frozen e4m3fn weight [N, K], which is used as it is.

    `weight_scale` has one scale, one for each row, or one for each 128x128 block. Inputs are scaled
    by `input_scale` if there is one, and otherwise dynamically. Gradients reach the input and bias.
    """

    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None = None,
        input_scale: Tensor | None = None,
    ) -> None:
        super().__init__()
        given = {"weight": weight, "weight_scale": weight_scale}
        optional = {"bias": bias, "input_scale": input_scale}
        given.update({name: each for name, each in optional.items() if each is not None})
        for name, each in given.items():
            if not isinstance(each, Tensor):
                raise Error(f"{name} is of type {type(each).__name__}, but must be a torch.Tensor")
        tensors = Fp8Weight(weight, weight_scale, input_scale)
        tensors.check()
        if bias is not None and bias.shape != weight.shape[:1]:
            raise Error(f"bias has shape {list(bias.shape)}, but must have [{len(weight)}]")
        self.out_features, self.in_features = weight.shape
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias)
        self.register_parameter("bias", bias)
        self._install(tensors)

    def forward(self, input: Tensor) -> Tensor:
        if _formats.is_fp8(input):
            raise Error(
                f"the input is {input.dtype}, but must hold real values. If the model casts it to "
                "the dtype of this layer's weight, as T5 does, that weight cannot be FP8"
            )
        return linear(input, self.weight, self.bias, self._fp8, weight_scale=self.weight_scale)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, scales={list(self.weight_scale.shape)}, {self._fp8}"
        )

    def _install(self, tensors: Fp8Weight) -> None:
        """Takes a checkpoint's tensors, into the form that their device reads in place."""
        weight, device = tensors.weight.detach(), tensors.weight.device
        scale = tensors.weight_scale.detach().to(device, torch.float32)
        if scale.data_ptr() % scale.itemsize:
            scale = scale.clone()  # It maps a file, where it may start at any byte.
        input_scale = tensors.input_scale
        if input_scale is not None:
            input_scale = input_scale.detach().to(device, torch.float32)
        if _formats.is_fnuz(device):
            weight, scale = _formats.to_fnuz(weight, scale)

        if input_scale is not None and not input_scale.is_meta:
            template = Products(input_scaler=Scaler.static("e4m3fn", input_scale.item()))
        elif weight_block(weight.shape, scale.shape) == _abi.BLOCK_128X128:
            template = template_of("block")
        else:
            template = template_of("row")
        self._adopt(LayerState(template, device))
        self.register_buffer("weight", _aligned(weight) if weight.is_cuda else weight)
        self.register_buffer("weight_scale", scale)
        self.register_buffer("input_scale", input_scale)

    def _adopt(self, state: LayerState) -> None:
        old = self.__dict__.get("_fp8")
        if old is not None and state.scalers and old.device == state.device:
            # In place, because a CUDA graph may hold the scaler's address.
            old.scalers["input"].restore(state.scalers["input"].save())
        else:
            self._fp8 = state

    def _portable(self) -> Fp8Weight:
        weight, scale = self.weight, self.weight_scale
        if weight.dtype == torch.float8_e4m3fnuz:
            weight, scale = _formats.from_fnuz(weight, scale)
        return Fp8Weight(weight, scale, self.input_scale)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # `fn` may cast floats, so it gets no buffer, and only shows where it would send one.
        buffers, self._buffers = self._buffers, {}  # type: ignore[has-type]
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers = buffers
        device = fn(self.weight.new_empty(0, dtype=torch.uint8)).device
        if device != self.weight.device:
            self._install(Fp8Weight(*(_moved(each, device) for each in self._portable())))
        return self

    def _replicate_for_data_parallel(self) -> Any:
        self._fp8.check_replicable()
        return super()._replicate_for_data_parallel()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *rest)
        weight, scale, _ = self._portable()
        destination[f"{prefix}weight"] = weight.contiguous()
        destination[f"{prefix}weight_scale"] = scale

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        *_, errors = rest
        if f"{prefix}weight_scale_inv" in state_dict and f"{prefix}weight_scale" not in state_dict:
            # Otherwise `strict=False` would put new codes under the old scales.
            state_dict[f"{prefix}weight_scale"] = state_dict.pop(f"{prefix}weight_scale_inv")
        held, current = (self.weight, self.weight_scale), self._portable()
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
            self.weight, self.weight_scale = current.weight, current.weight_scale
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
        if is_given:
            self._install(self._portable())
            if held[0].dtype == self.weight.dtype == torch.float8_e4m3fnuz:
                self._return_to(*held)

    def _return_to(self, weight: Tensor, scale: Tensor) -> None:
        """Undoes the move that a change of format makes, since a graph may hold the addresses."""
        if weight.device == self.weight.device:
            self.weight = weight.copy_(self.weight)
            self.weight_scale = scale.copy_(self.weight_scale)


def _moved(tensor: Any, device: torch.device) -> Any:
    if tensor is None:
        return None
    # `to_empty` gives a layer memory to load into, and until then its scales must be sound.
    return torch.ones_like(tensor, device=device) if tensor.is_meta else tensor.to(device)
