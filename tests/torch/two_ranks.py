"""What each of two gloo ranks does. test_torch_distributed.py starts and judges them."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch_support import batch, mlp, saved_by, train

import fp8rt
from fp8rt.torch import QuantizedLinear, Scalers

STATIC = fp8rt.Linear(
    input_scaler=fp8rt.Scaler.static("e4m3fn", 0.25),
    weight_scaler=fp8rt.Scaler.static("e4m3fn", 2**-11),
    gradient_scaler=fp8rt.Scaler.static("e5m2", 2**-8),
)
RECIPES = {"static": STATIC, "delayed": "delayed"}


def ddp(model):
    # With any buffer, DDP broadcasts rank 0's before each forward.
    model.register_buffer("unused", torch.zeros(1))
    return DistributedDataParallel(model)


def fsdp(model, **options):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def compiled_fsdp(model):
    model[0].compile(backend="aot_eager")
    return fsdp(model)


WRAPPERS = {"ddp": ddp, "fsdp": fsdp, "compiled-fsdp": compiled_fsdp}


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def shared_step(recipe, wrap, rows):
    """One step of two microbatches, on some rows of each, after a step that seeds the scalers."""
    seeded = mlp("cpu", recipe)
    seeded(batch(0, "cpu")).square().sum().backward()
    Scalers(seeded).update()
    model = wrap(mlp("cpu", recipe))
    scalers = Scalers(model)
    scalers.load_state_dict(Scalers(seeded).state_dict())
    for step in (2, 3):
        model(batch(step, "cpu")[rows]).square().sum().backward()
    scalers.update()
    return [whole(each.grad) for each in model.parameters()], scalers.state_dict()


def uneven_steps(wrap, rank):
    """Rank 1 meets an amax of 100 in a step's first microbatch, and rank 0 one of 1."""
    model = mlp("cpu", "delayed")
    wrapped = wrap(model)
    scalers, collectives = Scalers(wrapped), []
    for discard in (False, torch.tensor(rank == 1), False):
        for amax in ((1, 100)[rank], 0.5):
            wrapped(torch.full((4, 40), float(amax))).sum().backward()
        with torch.profiler.profile() as profile:
            scalers.update(discard)
        collectives.append([each.name for each in profile.events() if "c10d::" in each.name])
    return model[0].scalers["input"].history[:3].tolist(), scalers.state_dict(), collectives


def own_group(rank):
    group, _ = dist.new_subgroups(1)
    model = mlp("cpu", "delayed")
    model(torch.full((4, 40), rank + 1.0))
    Scalers(model, group).update()
    return float(model[0].scalers["input"].history[0])


def resumed_fsdp(folder, rank):
    """Runs in mixed precision, and goes on from a distributed checkpoint in a model from meta."""
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)

    def run(model, steps):
        seen, state = train(model, [2 * step + rank for step in steps])
        return [whole(each) for each in seen[2:6]], state

    model = fsdp(mlp("cpu", "delayed"), mp_policy=policy)
    run(model, range(2))
    dcp.save(
        {"model": model.state_dict(), "fp8": Scalers(model).state_dict()}, checkpoint_id=folder
    )
    resumed = fsdp(mlp("meta", "delayed"), mp_policy=policy).to_empty(device="cpu")
    state = {"model": resumed.state_dict(), "fp8": Scalers(resumed).state_dict()}
    dcp.load(state, checkpoint_id=folder)
    resumed.load_state_dict(state["model"])
    Scalers(resumed).load_state_dict(state["fp8"])
    return run(model, range(2, 4)), run(resumed, range(2, 4))


def bytes_held_by_fsdp(**options):
    """What the layers save, once FSDP has freed their gathered weights."""
    model = fsdp(mlp("cpu", "row", **options))
    y, saved = saved_by(model, batch(0, "cpu").requires_grad_())
    size = sum(each.untyped_storage().nbytes() for each in saved if each.dtype == torch.uint8)
    weights = [each.untyped_storage().nbytes() for each in saved if each.shape == (136, 40)]
    y.sum().backward()
    return size, weights


def frozen_weight_under_ddp(rank):
    """Each rank starts with a weight of its own, and runs two passes before its backward."""
    codes = torch.full((8, 40), rank + 1.0).to(torch.float8_e4m3fn)
    layer = QuantizedLinear(codes, torch.tensor(rank + 1.0), torch.zeros(8))
    model, x = DistributedDataParallel(layer), torch.ones(2, 40, requires_grad=True)
    (model(x) + model(x)).sum().backward()
    return x.grad


def pipeline(rank):
    """The stages differ. The first to reach `update` would wait in it for the other."""
    group, stage = dist.new_group([0, 1]), mlp("cpu", "delayed")[: 1 + 2 * rank]
    scalers, message = Scalers(stage, group), None
    if rank == 0:
        scalers._check_peers()
    dist.barrier()
    if rank == 1:
        try:
            scalers.update()
        except fp8rt.Error as error:
            message = str(error)
    return message


def main(rank, folder):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", None, timedelta(seconds=120), 2, rank, store)
    results = {
        "frozen": frozen_weight_under_ddp(rank),
        "pipeline": pipeline(rank),
        "own group": own_group(rank),
        "resumed": resumed_fsdp(folder / "checkpoint", rank),
        "held": (bytes_held_by_fsdp(), bytes_held_by_fsdp(keep_weight=True)),
    }
    for kind, wrap in WRAPPERS.items():
        results[kind, "uneven"] = uneven_steps(wrap, rank)
        for name, recipe in RECIPES.items():
            results[kind, name] = shared_step(recipe, wrap, slice(12 * rank, 12 * rank + 12))
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
