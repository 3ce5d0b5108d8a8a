"""One weight's all-gather in FP8, as an extension of FSDP2.

Each rank quantizes its shard with the scales that the whole weight would get, and the gathered
codes are dequantized into FSDP's usual parameter. A layer that quantizes those values finds the
same scales and codes again. So no result changes, and nothing else sees a tensor subclass.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .. import _abi
from .._call import Call, Operation, run
from .._dtypes import BLOCKS, scales_shape
from .._matrix import Matrix, round_up
from .._quantize import Recipe
from .._scaler import Scaler
from ._passes import ANY_DTYPE, ANY_STACK


class Scaling(NamedTuple):
    """How a layer quantizes its weight, in the orientation that the parameter has."""

    recipe: Recipe
    # The blocks of y's product and of grad_x's.
    forward: int
    backward: int
    static_scaler: Scaler | None = None


def _quantized(codes: Matrix, scales: Matrix, format: int, block: int) -> Matrix:
    return codes.stacked("codes").scaled_by(scales.stacked("scales"), format, block)


def _encode(call: Call, x: Matrix, codes: Matrix, scales: Matrix, amax: Any, *how: Any) -> None:
    recipe, block = how
    scaler = call.scalers[0] if call.scalers else call.scaler(recipe)
    out = _quantized(codes, scales, recipe.format, block)
    call.invoke("quantize", scaler, x.stacked("x"), out, None, amax=amax, config=None)


def _decode(call: Call, codes: Matrix, scales: Matrix, out: Matrix, *how: Any) -> None:
    call.invoke("dequantize", _quantized(codes, scales, *how), out.stacked("out"))


def _measure(call: Call, x: Matrix, out: Matrix, block: int) -> None:
    call.invoke("amax", x, block, out)


_ENCODE = Operation(_encode, dict.fromkeys(["x", "codes", "scales", "amax"], ANY_STACK))
_DECODE = Operation(_decode, dict.fromkeys(["codes", "scales", "out"], ANY_STACK))
_MEASURE = Operation(_measure, dict.fromkeys(["x", "out"], ANY_DTYPE))


class ShardedWeight:
    """Stands for an FSDP parameter's padded shard. Its `plan` says what each gather sends."""

    def __init__(self, parameter: Any, group: Any, plan: Any) -> None:
        self.parameter, self.group, self.plan = parameter, group, plan
        self.scaling: Scaling | None = None
        # The blocks that may be sent in this pass, each with the whole weight's amaxes if needed.
        self.amaxes: dict[int, Tensor | None] = {}
        # The block of the last gather, or None if it sent real values.
        self.sent: int | None = None
        self.dim, self.shape = parameter.fsdp_placement.dim, parameter.padded_sharded_param_size
        self.dtype = parameter.param_dtype or parameter.orig_dtype
        self._ranks, self._rank = group.mesh_info.shard_mesh_size, group.mesh_info.shard_mesh_rank
        self._whole = [*self.shape]
        self._whole[self.dim] *= self._ranks
        if not parameter.all_gather_outputs:
            with torch.inference_mode(False):
                values = torch.empty(math.prod(self._whole), dtype=self.dtype, device=group.device)
            values.untyped_storage().resize_(0)
            parameter.all_gather_outputs = [values]
        (self.values,) = parameter.all_gather_outputs

    def amax_shape(self, block: int) -> tuple[int, int] | None:
        """That of the amaxes to reduce, or None if each shard has scales of its own."""
        assert self.scaling
        is_local = len(self.shape) == 3 or self.scaling.static_scaler or block == _abi.BLOCK_ROW
        if is_local and self.dim == 0:
            return None
        return scales_shape(self._whole[0], self._whole[1], block)

    def measure(self, block: int, amaxes: Tensor) -> None:
        """Writes this shard's part of the whole weight's amaxes."""
        shard, _, own = self._on_grid(self._shard(), block, amaxes)
        run(_MEASURE, (shard, own), (block,))

    def size(self) -> Any:
        return self.shape

    def fsdp_pre_all_gather(self, _mesh: Any) -> tuple[tuple[Tensor], Any]:
        shard, block = self._shard().to(self.dtype), self.plan.block_for(self)
        self.sent = block
        # FSDP makes its outputs anew if it has none, and real values go straight to their place.
        self.parameter.all_gather_outputs = [self.values] if block is None else []
        if block is None:
            return (shard,), None
        assert self.scaling
        recipe, amaxes, static = self.scaling.recipe, self.amaxes[block], self.scaling.static_scaler
        if amaxes is None:
            message = shard.new_empty(self._message_bytes(block), dtype=torch.uint8)
            operands = shard, *self._parts(message, block), None
            run(_ENCODE, operands, (recipe, block), [static] if static else [])
        else:
            shard, lead, own = self._on_grid(shard, block, amaxes)
            codes, scales = torch.empty_like(shard, dtype=torch.uint8), own.new_empty(own.shape)
            run(_ENCODE, (shard, codes, scales, own), (recipe, block))
            message = codes.narrow(self.dim, lead, self.shape[self.dim]).contiguous()
        return (message,), (recipe, block, amaxes)

    def fsdp_post_all_gather(self, outputs: Any, sent: Any, _dtype: Any, *, out: Any = None) -> Any:
        if sent is not None:
            self.parameter.all_gather_outputs = []
            if out is None:
                self.values.untyped_storage().resize_(self.values.nbytes)
            self._dequantize(outputs[0], *sent)
        return (self.values, [self.values]) if out is None else None

    def _dequantize(self, messages: Tensor, recipe: Recipe, block: int, amaxes: Any) -> None:
        if amaxes is not None:
            # A row of one element gets the scale that any block with this amax does.
            scales, column = torch.empty_like(amaxes), amaxes.view(-1, 1)
            operands = column, torch.empty_like(column, dtype=torch.uint8), scales.view(-1, 1), None
            run(_ENCODE, operands, (recipe, _abi.BLOCK_ROW))
            codes = messages.view(self._whole)
        else:
            parts = self._parts(messages.view(self._ranks, -1), block)
            codes, scales = (it.flatten(0, -3) for it in parts)
        run(_DECODE, (codes, scales, self.values.view(codes.shape)), (recipe.format, block))

    def _shard(self) -> Any:
        return self.parameter._sharded_param_data.detach().view(self.shape)

    def _on_grid(self, shard: Tensor, block: int, amaxes: Tensor) -> tuple[Tensor, int, Tensor]:
        """The shard after the zeros that start it on a block's edge, their number, and the amaxes
        of the blocks that it touches."""
        length, side = self.shape[self.dim], (BLOCKS[block].rows, BLOCKS[block].cols)[self.dim]
        if not side:
            return shard, 0, amaxes
        first, lead = divmod(self._rank * length, side)
        if lead:
            shard = functional.pad(shard, (lead, 0) if self.dim else (0, 0, lead, 0))
        return shard, lead, amaxes.narrow(self.dim, first, -(-(lead + length) // side))

    def _scales_shape(self, block: int) -> tuple[int, ...]:
        *groups, rows, cols = self.shape
        return *groups, *scales_shape(rows, cols, block)

    def _message_bytes(self, block: int) -> int:
        scales = 4 * math.prod(self._scales_shape(block))
        return round_up(self.shape.numel(), 16) + round_up(scales, 16)

    def _parts(self, message: Tensor, block: int) -> tuple[Tensor, Tensor]:
        """The codes and the scales in its last dimension."""
        size, grid = self.shape.numel(), self._scales_shape(block)
        scales = message[..., round_up(size, 16) :].view(torch.float32)[..., : math.prod(grid)]
        return message[..., :size].unflatten(-1, self.shape), scales.unflatten(-1, grid)
