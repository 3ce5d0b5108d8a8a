"""Delayed scaling under `Trainer`."""

import base64
import warnings
import zlib
from typing import Any

import torch
from transformers.trainer_callback import ExportableState, TrainerCallback

from ..torch import Scalers


class ScalerCallback(TrainerCallback, ExportableState):
    """Updates a converted model's delayed scalers after each step that the optimizer did not skip.

    They are saved in each checkpoint's trainer_state.json, and restored when a run resumes.
    """

    def __init__(self) -> None:
        self._scalers: Scalers | None = None
        self._overflowed: bool | torch.Tensor = False

    def state(self) -> dict[str, Any]:
        saved = self._scalers.state_dict() if self._scalers else {}
        scalers = {name: _as_text(each) for name, each in saved.items()}
        return {"args": {}, "attributes": {}, "scalers": scalers}

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._scalers = Scalers(objects["model"])
        # Trainer expects the entry when it saves, but an earlier run may not have had one.
        saved = state.stateful_callbacks.setdefault(type(self).__name__, {}).get("scalers")
        if state.global_step and saved:
            self._scalers.load_state_dict({name: _from_text(it) for name, it in saved.items()})
        elif state.global_step and self._scalers.state_dict():
            warnings.warn("the checkpoint has no FP8 scalers, so they start afresh", stacklevel=2)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        # A fused optimizer skips an overflowed step on the device, and accelerate cannot tell.
        if args.fp16:
            gradients = [it.grad for it in objects["model"].parameters() if it.grad is not None]
            self._overflowed = ~torch.nn.utils.get_total_norm(gradients, torch.inf).isfinite()

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        assert self._scalers
        was_skipped = getattr(objects["optimizer"], "step_was_skipped", False)
        self._scalers.update(discard=bool(was_skipped) or self._overflowed)


def _as_text(data: torch.Tensor) -> str:
    return base64.b64encode(zlib.compress(data.numpy().tobytes())).decode()


def _from_text(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(text))), dtype=torch.uint8)
