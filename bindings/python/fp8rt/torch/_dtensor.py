"""Layers and experts on DTensors: each rank multiplies its own shards, with scales of its own.

Weights stay where they are, and inputs move to suit them. So the collectives are those that
PyTorch's own layers would take, and no amax crosses between ranks.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from .._errors import Error, Status


def _split_dim(placement: Any, tensor: Tensor) -> int | None:
    """The dimension that it shards, from the end: -1 is the last."""
    dim = getattr(placement, "dim", None)
    return None if dim is None else int(dim % tensor.dim() - tensor.dim())


def _along(placement: Any, dim: int) -> Any:
    """Shards another dimension in the same way, which may be strided."""
    factor = getattr(placement, "split_factor", None)
    return Shard(dim) if factor is None else type(placement)(dim, split_factor=factor)


def _check_together(weight: Any, **others: Any) -> None:
    for name, other in others.items():
        if other is not None and isinstance(other, DTensor) != isinstance(weight, DTensor):
            one, plain = (name, "the weight")[:: 1 if isinstance(other, DTensor) else -1]
            raise Error(
                f"{one} is a DTensor, but {plain} is not. Give the layer a parallel style, or "
                "under FSDP call the module that fully_shard was given"
            )
        if other is not None and other.device_mesh != weight.device_mesh:
            raise Error(f"{name} and the weight are DTensors of different meshes")


def _is_uneven(shape: Sequence[int], mesh: Any, placements: Sequence[Any]) -> bool:
    ranks = [1] * len(shape)
    for at, placement in enumerate(placements):
        if (dim := getattr(placement, "dim", None)) is not None:
            ranks[dim] *= mesh.size(at)
    return any(count > 1 and size % count != 0 for size, count in zip(shape, ranks, strict=True))


class _UnevenShard(torch.autograd.Function):
    """`to_local` would guess the gradient's strides from each rank's, and autograd would then
    gather it on the ranks that guessed wrong."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, of_grad: Any) -> Any:
        ctx.layout = tensor.device_mesh, of_grad, tensor.shape, tensor.stride()
        ctx.is_contiguous = tensor.is_contiguous()
        return tensor.to_local().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        mesh, placements, shape, stride = ctx.layout
        grad = grad.contiguous() if ctx.is_contiguous else grad
        return DTensor.from_local(grad, mesh, placements, shape=shape, stride=stride), None


class _WholeGradient(torch.autograd.Function):
    """Each term of a sum needs the sum's whole gradient, but PyTorch 2.10 may hand it a part."""

    @staticmethod
    def forward(ctx: Any, y: Any) -> Any:
        ctx.placements = [Replicate() if it.is_partial() else it for it in y.placements]
        return y.detach()

    @staticmethod
    def backward(ctx: Any, grad_y: Any) -> Any:
        return grad_y.redistribute(placements=ctx.placements)


class _Share(torch.autograd.Function):
    """Each term of a sum has its share of the bias, and the bias's whole gradient."""

    @staticmethod
    def forward(ctx: Any, bias: Tensor, terms: int) -> Tensor:
        return bias / terms

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


def _is_sum(tensor: Any) -> bool:
    return bool(tensor.requires_grad and any(it.is_partial() for it in tensor.placements))


def _local(tensor: Any, placements: Sequence[Any], is_summed: Sequence[bool]) -> Any:
    """Its shard. Along a mesh dimension that `is_summed`, each rank has a part of its gradient."""
    if tensor is None:
        return None
    if tuple(placements) != tuple(tensor.placements):
        moved = tensor.redistribute(placements=placements)
        tensor = _WholeGradient.apply(moved) if _is_sum(tensor) else moved
    of_grad = [Partial() if on else it for it, on in zip(placements, is_summed, strict=True)]
    if tensor.requires_grad and _is_uneven(tensor.shape, tensor.device_mesh, placements):
        return _UnevenShard.apply(tensor, of_grad)
    return tensor.to_local(grad_placements=of_grad)


def _joined(y: Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Any:
    sizes: dict[str, Any] = {}
    if _is_uneven(shape, mesh, placements):
        strides = [math.prod(shape[at + 1 :]) for at in range(len(shape))]
        sizes = {"shape": torch.Size(shape), "stride": tuple(strides)}
    whole = DTensor.from_local(y, mesh, placements, run_check=False, **sizes)
    return _WholeGradient.apply(whole) if _is_sum(whole) else whole


def gathered(tensor: Any) -> Any:
    """`full_tensor`, which in PyTorch 2.10 fails on the strided shards of packed weights."""
    mesh, placement = tensor.device_mesh, tensor.placements[0]
    factor = getattr(placement, "split_factor", None) if mesh.ndim == 1 else None
    if factor is None or tensor.shape[placement.dim] % (factor * mesh.size()):
        return tensor.full_tensor()
    dim = placement.dim % tensor.dim()
    by_rank = DTensor.from_local(tensor.to_local(), mesh, [Shard(dim)]).full_tensor()
    parts = by_rank.unflatten(dim, (mesh.size(), factor, -1))
    return parts.transpose(dim, dim + 1).flatten(dim, dim + 2)


def linear(multiply: Callable[..., Tensor], x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    """`multiply(x, weight, bias, *rest)` of the shards."""
    _check_together(weight, **{"the input": x, "the bias": bias})
    if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise Error(
            f"the input has shape {list(x.shape)}, but must end in the weight's "
            f"{weight.shape[1]} features"
        )
    mesh, last, whole, terms = weight.device_mesh, x.dim() - 1, Replicate(), 1
    # For each mesh dimension, the placements of x, the weight, the bias and y.
    choices: list[tuple[Any, ...]] = []
    for at, (of_x, of_weight) in enumerate(zip(x.placements, weight.placements, strict=True)):
        if _split_dim(of_weight, weight) == -2:
            choices.append((whole, of_weight, _along(of_weight, 0), _along(of_weight, last)))
        elif _split_dim(of_weight, weight) == -1:
            choices.append((_along(of_weight, last), of_weight, whole, Partial()))
            terms *= mesh.size(at)
        elif _split_dim(of_x, x) not in (None, -1):
            choices.append((of_x, whole, whole, _along(of_x, of_x.dim % x.dim())))
        else:
            choices.append((whole,) * 4)
    for_x, for_weight, for_bias, for_y = zip(*choices, strict=True)
    by_features = [_split_dim(it, weight) == -2 for it in for_weight]
    by_tokens = [_split_dim(it, x) not in (None, -1) for it in for_x]
    shape, bias = (*x.shape[:-1], weight.shape[0]), _local(bias, for_bias, by_tokens)
    if bias is not None and terms > 1:
        bias = _Share.apply(bias, terms)
    x, weight = _local(x, for_x, by_features), _local(weight, for_weight, by_tokens)
    return _joined(multiply(x, weight, bias, *rest), mesh, for_y, shape)


def by_expert(
    multiply: Callable[..., Tensor], inputs: Sequence[Any], stacks: Sequence[Any], width: int
) -> Any:
    """The sum over the ranks of `multiply(first, *inputs, *stacks)`, placed as the first input is.

    Each rank gets all tokens, and its own experts of each stack, from the one numbered `first`.
    """
    x, stack, whole = inputs[0], stacks[0], Replicate()
    others = {f"input {at}": it for at, it in enumerate(inputs)}
    _check_together(stack, **others, **{f"stack {at}": it for at, it in enumerate(stacks)})
    mesh, first, count = stack.device_mesh, 0, stack.shape[0]
    is_split = [type(it) is Shard and _split_dim(it, stack) == -3 for it in stack.placements]
    if stack.itemsize == 1 and sum(is_split) != sum(it != whole for it in stack.placements):
        raise Error("FP8 stacks that are DTensors must be sharded by expert", Status.UNSUPPORTED)
    for at in (at for at, on in enumerate(is_split) if on):
        chunk = -(-count // mesh.size(at))
        start = min(chunk * mesh.get_local_rank(at), count)
        first, count = first + start, min(chunk, count - start)
    for_stacks, never = [Shard(0) if on else whole for on in is_split], [False] * mesh.ndim
    inputs = [_local(it, [whole] * mesh.ndim, is_split) for it in inputs]
    stacks = [_local(it, for_stacks, never) for it in stacks]
    if count:
        y = multiply(first, *inputs, *stacks)
    else:  # Its backward must still take part in the collectives.
        learners = [it for it in (*inputs, *stacks) if it is not None and it.requires_grad]
        nothing = sum(it.flatten()[:0].sum() for it in learners)
        y = inputs[0].new_zeros(x.shape[0], width) + nothing
    y = _joined(y, mesh, [Partial() if on else whole for on in is_split], (x.shape[0], width))
    return y.redistribute(placements=[it if it == Shard(0) else whole for it in x.placements])
