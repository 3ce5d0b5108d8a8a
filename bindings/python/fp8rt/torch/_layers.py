"""Layers that keep a real-valued weight and multiply in FP8."""

from collections.abc import Callable
from typing import Any

import torch

from .._arguments import flag
from .._scaler import Scaler
from ._autograd import linear
from ._formats import is_fp8
from ._state import LayerState, Recipe, template_of


class TrainableLayer(torch.nn.Module):
    """Keeps a layer's scalers in step with its device, its mode and its weights."""

    def _adopt(self, state: LayerState, keep_weight: bool | None) -> None:
        state.freeze(not self.training)
        self._fp8, self._keep_weight = state, keep_weight

    @property
    def scalers(self) -> dict[str, Scaler]:
        """Those that the recipe names, under "input", "weight" and "gradient"."""
        return self._fp8.scalers

    def _multiply(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        keep = self._keep_weight
        if keep is None:
            # FSDP frees a gathered weight after forward, and a whole FP8 copy would defeat that.
            keep = "_is_fsdp_managed_module" not in self.__dict__
        return linear(x, weight, self.bias, self._fp8, keep)

    def _follow_weight(self) -> None:
        # Not `self.weight`, which a parametrization would compute.
        parameter = next(self.parameters(), None)
        if parameter is not None:
            self._fp8.move(parameter.device)

    def train(self, mode: bool = True) -> Any:
        super().train(mode)
        self._fp8.freeze(not mode)
        return self

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._follow_weight()
        return self

    def _replicate_for_data_parallel(self) -> Any:
        self._fp8.check_replicable()
        return super()._replicate_for_data_parallel()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        *_, errors = rest
        if is_fp8(state_dict.get(f"{prefix}weight")):
            # `copy_` would take the codes for values.
            errors.append(f"{prefix}weight is FP8, so it needs fp8rt.torch.load_checkpoint")
            return
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._follow_weight()
        # Even without a key of its own: its weight may be tied, and its input comes from others.
        self._fp8.reset()


class Linear(TrainableLayer, torch.nn.Linear):
    """A `torch.nn.Linear` whose output and both gradients are products in FP8.

    `recipe` is "tensor", "row", "block", "delayed", or an `fp8rt.Linear` whose options and scalers
    this layer copies. With `keep_weight`, forward saves the weight in FP8; without, backward
    quantizes it again. By default it is kept, except under FSDP.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe = "tensor",
        keep_weight: bool | None = None,
    ) -> None:
        template = template_of(recipe)
        keep_weight = None if keep_weight is None else flag("keep_weight", keep_weight)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._adopt(LayerState(template, self.weight.device), keep_weight)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._multiply(input, self.weight)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        # The base class calls this before there are scalers.
        if "_fp8" in self.__dict__:
            self._fp8.reset()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._fp8}"


class TransposedLayer(TrainableLayer):
    """For the Conv1D of transformers, a linear layer whose weight is [K, N]."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._multiply(x, self.weight.t())

    def __repr__(self) -> str:
        return f"{type(self).__name__}(nf={self.nf}, nx={self.nx}, {self._fp8})"
