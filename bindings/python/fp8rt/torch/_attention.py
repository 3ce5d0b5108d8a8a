"""`nn.MultiheadAttention` with its projections in FP8.

PyTorch's own forward hands the weights to one function that does everything, so there is no layer
to stand in for. This one does the same around FP8 products.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._errors import Error
from ._layers import TrainableLayer
from ._state import LayerState, is_sharded


class AttentionState(LayerState):
    """Serves the projections of query, key and value, which may have a weight each."""

    def _look(self) -> tuple[int, int | None, int]:
        layer, steps = self._layer(), super()._look()[2]
        if layer is None or is_sharded(layer):
            return 0, None, steps
        weights = [it for it in map(layer._parameters.get, layer._weight_names) if it is not None]
        version = sum(it._version for it in weights if not it.is_inference())
        return hash(tuple(map(id, weights))), version, steps


class Fp8MultiheadAttention(TrainableLayer, torch.nn.MultiheadAttention):
    """The input projections use this module's scalers, and `out_proj` has its own."""

    _state_type = AttentionState
    _weight_names = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> Any:
        if query.is_nested:
            # Only PyTorch's fused kernel takes these.
            options = key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            return super().forward(query, key, value, *options)
        is_batched = functional._mha_shape_check(
            query, key, value, key_padding_mask, attn_mask, self.num_heads
        )
        if is_causal and attn_mask is None:
            raise Error("is_causal is only a hint that attn_mask is causal, so it needs attn_mask")
        q, k, v = (self._split_heads(it) for it in self._project(query, key, value))
        if k.shape != v.shape or k.shape[0] != q.shape[0]:
            raise Error(
                f"query, key and value have shapes {[list(it.shape) for it in (query, key, value)]}"
                ", but must have one batch size, and key and value one length"
            )
        is_causal = is_causal and key_padding_mask is None and not need_weights
        mask = None if is_causal else _merged_mask(attn_mask, key_padding_mask, q, k, query.dtype)
        k, v, mask = self._with_extra_keys(k, v, mask)

        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.mT
            weights = (scores if mask is None else scores + mask.to(scores.dtype)).softmax(-1)
            weights = functional.dropout(weights, dropout) if dropout else weights
            heads = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if is_batched else weights[0]
        else:
            heads = functional.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal)

        x = heads.transpose(1, 2) if self.batch_first else heads.permute(2, 0, 1, 3)
        x = x.flatten(2) if is_batched else x.flatten(2).flatten(0, 1)
        # As in PyTorch, `out_proj` lends its parameters and is not called.
        out = self.out_proj
        multiply = out._multiply if isinstance(out, TrainableLayer) else functional.linear
        return multiply(x, out.weight, out.bias), weights

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> Any:
        """Projections that read one input are one product, so it is quantized and saved once."""
        size, bias = self.embed_dim, self.in_proj_bias
        if not self._qkv_same_embed_dim:
            weights = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        elif key is not value:
            weights = self.in_proj_weight.chunk(3)
        elif query is not key:
            weights = self.in_proj_weight.split([size, 2 * size])
        else:
            return self._multiply(query, self.in_proj_weight, bias).chunk(3, -1)
        biases = [None] * 3 if bias is None else bias.split([it.shape[0] for it in weights])
        products = zip((query, key, value), weights, biases, strict=False)
        return [part for each in products for part in self._multiply(*each).split(size, -1)]

    def _split_heads(self, x: Tensor) -> Tensor:
        """As [batch, heads, length, features]."""
        x = x[None] if x.dim() == 2 else x if self.batch_first else x.transpose(0, 1)
        return x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)

    def _with_extra_keys(self, k: Tensor, v: Tensor, mask: Tensor | None) -> Any:
        extras = [] if self.bias_k is None else [(self.bias_k, self.bias_v)]
        if self.add_zero_attn:
            extras.append((k.new_zeros(1, 1, self.embed_dim),) * 2)
        for extra in extras:
            key, value = (self._split_heads(it).expand(k.shape[0], -1, -1, -1) for it in extra)
            k, v = torch.cat([k, key], 2), torch.cat([v, value], 2)
            mask = None if mask is None else functional.pad(mask, (0, 1))
        return k, v, mask

    def _reset_parameters(self) -> None:
        super()._reset_parameters()
        self._fp8.reset()

    def extra_repr(self) -> str:
        return str(self._fp8)


def _merged_mask(
    attn_mask: Tensor | None, padding: Tensor | None, q: Tensor, k: Tensor, dtype: torch.dtype
) -> Tensor | None:
    """What to add to the scores, which are [batch, heads, queries, keys]."""
    (batch, heads, queries, _), keys, mask = q.shape, k.shape[2], None
    if attn_mask is not None:
        is_shared = attn_mask.dim() == 2
        shape = (*(() if is_shared else (batch * heads,)), queries, keys)
        mask = _additive("attn_mask", attn_mask, shape, dtype)
        mask = mask[None, None] if is_shared else mask.unflatten(0, (batch, heads))
    if padding is not None:
        shape = (batch, keys)[-padding.dim() :]
        padding = _additive("key_padding_mask", padding, shape, dtype).view(batch, 1, 1, keys)
        mask = padding if mask is None else mask + padding
    return mask


def _additive(name: str, mask: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if mask.shape != shape:
        raise Error(f"{name} has shape {list(mask.shape)}, but must have {list(shape)}")
    return functional._canonical_mask(mask, name, None, "", dtype, check_other=False)
