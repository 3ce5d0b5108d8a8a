"""Trains a small decoder in FP8 on a mesh of two dimensions: FSDP2 by tensor parallelism.

    torchrun --standalone --nproc-per-node 4 examples/torch/sharded.py --tp 2

It uses a GPU for each rank if there are enough, and otherwise the CPU.
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional

import fp8rt.torch

WIDTH, HEAD, LAYERS, LENGTH, BATCH = 128, 16, 2, 32, 4


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        # Each rank gets its own heads, however many those are.
        q, k, v = (
            it(x).unflatten(2, (-1, HEAD)).transpose(1, 2) for it in (self.q, self.k, self.v)
        )
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(heads.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


def make_model(mesh: DeviceMesh, recipe: fp8rt.torch.Recipe) -> nn.Module:
    torch.manual_seed(0)
    blocks = [Block() for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(128, WIDTH), *blocks, nn.Linear(WIDTH, 128))
    model.to(mesh.device_type)

    # This line and the scalers' update are all that FP8 adds.
    fp8rt.torch.convert(model, recipe, filter=lambda layer, _: layer is not model[-1])

    sequence = Shard(1)  # Between the layers, each rank holds a part of each sequence.
    whole_input = PrepareModuleInput(input_layouts=sequence, desired_input_layouts=Replicate())
    plan = {
        "*.*_norm": SequenceParallel(),
        "*.attention": whole_input,
        "*.attention.[qkv]": ColwiseParallel(),
        "*.attention.out": RowwiseParallel(output_layouts=sequence),
        "*.up": ColwiseParallel(input_layouts=sequence),
        "*.down": RowwiseParallel(output_layouts=sequence),
    }
    embedding = RowwiseParallel(input_layouts=Replicate(), output_layouts=sequence)
    parallelize_module(model[0], mesh["tp"], embedding)
    parallelize_module(nn.ModuleList(blocks), mesh["tp"], plan)
    head = ColwiseParallel(input_layouts=sequence, output_layouts=Replicate())
    parallelize_module(model[-1], mesh["tp"], head)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for part in (*blocks, model):
        fully_shard(part, mesh=mesh["dp"], mp_policy=policy)
    return model


def train(mesh: DeviceMesh, recipe: fp8rt.torch.Recipe, steps: int) -> list[float]:
    """Each step's loss on this rank's batch of Python's own manual."""
    model = make_model(mesh, recipe)
    optimizer, scalers = torch.optim.AdamW(model.parameters(), 3e-3), fp8rt.torch.Scalers(model)
    text = torch.tensor([*topics["specialnames"].encode("ascii", "ignore")])
    windows, losses = text.unfold(0, LENGTH + 1, 1), []
    # The ranks that share a layer's features read the same batch.
    generator = torch.Generator().manual_seed(mesh["dp"].get_local_rank())
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (BATCH,), generator=generator)]
        batch = batch.to(mesh.device_type)
        loss = functional.cross_entropy(model(batch[:, :-1]).float().mT, batch[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scalers.update()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tp", type=int, default=1, help="ranks that share each layer")
    parser.add_argument("--recipe", default="row", choices=["row", "block", "tensor", "delayed"])
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start it with torchrun")
    ranks = int(os.environ["WORLD_SIZE"])
    if options.tp < 1 or ranks % options.tp or WIDTH // HEAD % options.tp:
        parser.error(f"--tp must divide the {ranks} ranks and the {WIDTH // HEAD} heads")
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (ranks // options.tp, options.tp), mesh_dim_names=("dp", "tp"))
    losses = train(mesh, options.recipe, options.steps)
    if dist.get_rank() == 0:
        for step in range(0, len(losses), 10):
            print(f"step {step:3}: loss {losses[step]:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
