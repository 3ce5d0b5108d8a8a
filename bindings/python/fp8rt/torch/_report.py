"""How much of a model's work `convert` takes, counted from the sizes of its weights."""

import collections
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch.nn import Module

from ._experts import is_experts, stacks_of
from ._fp8_module import Fp8Module

# Their parameters may be matrices, but are looked up or applied elementwise.
_NO_PRODUCT = (torch.nn.Embedding, torch.nn.EmbeddingBag, torch.nn.LayerNorm, torch.nn.RMSNorm)
_ADDED = re.compile("bias|embed")
# What the configs of transformers call the experts that a token visits.
_TOP_K = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


class Part(NamedTuple):
    """A layer, or a weight outside any. `reason` says why it was left, and is None in FP8."""

    name: str
    flops: int
    share: float
    reason: str | None


@dataclasses.dataclass(frozen=True)
class Report:
    """A model's weights, with the FLOPs that each costs a token in the forward pass."""

    taken: tuple[Part, ...]
    left: tuple[Part, ...]

    @property
    def share(self) -> float:
        """The fraction of the FLOPs that is in FP8."""
        return sum(part.share for part in self.taken)

    def __str__(self) -> str:
        rows = [*_grouped(self.taken), *_grouped(self.left)]
        width = max((len(row.name) for row in rows), default=0)
        lines = [
            f"{share:6.1%}  {name:{width}}  {f'left: {reason}' if reason else 'FP8'}"
            for name, _, share, reason in rows
        ]
        return "\n".join([f"{self.share:6.1%}  of the weights' FLOPs are in FP8", *lines])


def _grouped(parts: tuple[Part, ...]) -> list[Part]:
    """Largest first, with those that differ only in a block's number as one."""
    groups = collections.defaultdict(list)
    for part in parts:
        groups[re.sub(r"(?<![^.])\d+(?=\.)", "*", part.name), part.reason].append(part)
    rows = [
        Part(
            pattern if len(group) > 1 else group[0].name or "the model",
            sum(part.flops for part in group),
            sum(part.share for part in group),
            reason,
        )
        for (pattern, reason), group in groups.items()
    ]
    return sorted(rows, key=lambda row: -row.flops)


def largest_left(report: Report) -> str:
    rows = _grouped(report.left)[:3]
    return "; ".join(f"{row.name} ({row.share:.0%}, since {row.reason})" for row in rows)


def report_on(model: Module, layers: Mapping[Module, str | None]) -> Report:
    """`layers` are those that `convert` knows, each with its reason to leave it."""
    found = list(_weights("", model, layers, set(), 1.0))
    total = sum(size for _, size, _ in found) or 1
    parts = [Part(name, round(2 * size), size / total, reason) for name, size, reason in found]
    return Report(
        tuple(part for part in parts if part.reason is None),
        tuple(part for part in parts if part.reason is not None),
    )


def _weights(
    name: str, module: Module, layers: Mapping[Module, str | None], seen: set[Module], used: float
) -> Iterator[tuple[str, float, str | None]]:
    """Each one's name, the elements that a token meets, and the reason to leave it."""
    if module in seen or isinstance(module, _NO_PRODUCT):
        return
    seen.add(module)
    prefix = f"{name}." if name else ""
    if is_layer := module in layers or isinstance(module, Fp8Module):
        yield name, used * _size(module), layers.get(module)
    else:
        for key, weight in module.named_parameters(recurse=False):
            if _is_matrix(weight) and not _ADDED.search(key):
                is_stack = weight.dim() == 3 and "experts" in name.rpartition(".")[2]
                other = f"{type(module).__name__} is not a linear layer"
                reason = "its model multiplies these experts itself" if is_stack else other
                yield prefix + key, used * weight.numel(), reason
    for key, child in module.named_children():
        if not (is_layer and key == "parametrizations"):
            routed = _routed_fraction(module, child) if key == "experts" else 1
            yield from _weights(prefix + key, child, layers, seen, used * routed)


def _is_matrix(weight: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(weight) and sum(it > 1 for it in weight.shape) > 1


def _size(layer: Module) -> int:
    """From its sizes, since reading a parametrized weight would compute it."""
    if isinstance(layer, torch.nn.MultiheadAttention):
        return int(layer.embed_dim * (layer.embed_dim + layer.kdim + layer.vdim))
    if is_experts(layer):
        return sum(stack.numel() for stack in stacks_of(layer))
    is_conv1d = hasattr(layer, "nf")
    return int(layer.nf * layer.nx if is_conv1d else layer.out_features * layer.in_features)


def _routed_fraction(block: Module, experts: Module) -> float:
    """How many of the experts a token visits. It is all of them where the model does not say."""
    tensors = *experts.parameters(recurse=False), *experts.buffers(recurse=False)
    stacks = (it for it in tensors if it.dim() == 3)
    count = len(next(stacks, list(experts.children())))
    for module in (block, *block.children()):
        config = getattr(module, "config", None)
        for top_k in (getattr(module, "top_k", 0), *(getattr(config, key, 0) for key in _TOP_K)):
            if isinstance(top_k, int) and 0 < top_k <= count:
                return top_k / count
    return 1.0
