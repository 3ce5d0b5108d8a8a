"""Scalers and frozen weights under DDP and FSDP2."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import scenario, whole
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch_support import assert_near, assert_same, batch, mlp, saved_by, train

import fp8rt
from fp8rt.torch import QuantizedLinear, Scalers


def static():
    return fp8rt.Linear(
        input_scaler=fp8rt.Scaler.static("e4m3fn", 0.25),
        weight_scaler=fp8rt.Scaler.static("e4m3fn", 2**-11),
        gradient_scaler=fp8rt.Scaler.static("e5m2", 2**-8),
    )


def ddp(world, model):
    # With any buffer, DDP broadcasts rank 0's before each forward.
    model.register_buffer("unused", torch.zeros(1, device=world.device))
    return DistributedDataParallel(model)


def fsdp(world, model, **options):
    fully_shard(model[0], mesh=world.line, **options)
    return fully_shard(model, mesh=world.line, **options)


def compiled_fsdp(world, model):
    model[0].compile(backend="aot_eager")
    return fsdp(world, model)


WRAPPERS = {"ddp": ddp, "fsdp": fsdp, "compiled_fsdp": compiled_fsdp}


@scenario(kind=WRAPPERS, recipe=["static", "delayed"])
def gradients_and_scalers_are_those_of_one_process(world, kind, recipe):
    recipe, share = static() if recipe == "static" else recipe, 24 // world.size
    seeded = mlp(world.device, recipe)
    seeded(batch(0, world.device)).square().sum().backward()
    Scalers(seeded).update()

    def step(model, rows):
        scalers = Scalers(model)
        scalers.load_state_dict(Scalers(seeded).state_dict())
        for microbatch in (2, 3):
            model(batch(microbatch, world.device)[rows]).square().sum().backward()
        scalers.update()
        return [whole(each.grad) for each in model.parameters()], scalers.state_dict()

    gradients, state = step(mlp(world.device, recipe), slice(None))
    own = slice(share * world.rank, share * (world.rank + 1))
    averaged, found = step(WRAPPERS[kind](world, mlp(world.device, recipe)), own)
    for part, expected in zip(averaged, gradients, strict=True):
        assert_near(world.size * part, expected)
    assert_same(found, state)


@scenario(kind=WRAPPERS)
def ranks_agree_on_amaxes_and_discards_with_one_all_reduce(world, kind):
    model, is_last = mlp(world.device, "delayed"), world.rank == world.size - 1
    wrapped = WRAPPERS[kind](world, model)
    scalers = Scalers(wrapped)
    for discard in (False, torch.tensor(is_last, device=world.device), False):
        for amax in (100.0 if is_last else 1.0, 0.5):
            wrapped(torch.full((4, 40), amax, device=world.device)).sum().backward()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            scalers.update(discard)
        collectives = [each.name for each in profile.events() if "c10d::" in each.name]
        assert collectives == ["c10d::allreduce_"] * (world.size > 1)
    assert model[0].scalers["input"].history[:3].tolist() == [100, 100, 0]
    assert_same(scalers.state_dict(), world.gathered(scalers.state_dict())[0])


@scenario()
def only_the_named_group_takes_part(world):
    group, _ = dist.new_subgroups(1)
    model = mlp(world.device, "delayed")
    model(torch.full((4, 40), world.rank + 1.0, device=world.device))
    Scalers(model, group).update()
    assert model[0].scalers["input"].history[0] == world.rank + 1


@scenario()
def fsdp_resumes_bit_for_bit_from_a_distributed_checkpoint(world):
    policy, folder = MixedPrecisionPolicy(torch.bfloat16, torch.float32), world.folder / "resumed"

    def run(model, steps):
        seen, state = train(model, [world.size * step + world.rank for step in steps])
        return [whole(each) for each in seen[2:6]], state

    model = fsdp(world, mlp(world.device, "delayed"), mp_policy=policy)
    run(model, range(2))
    state = {"model": model.state_dict(), "fp8": Scalers(model).state_dict()}
    dcp.save(state, checkpoint_id=folder)
    resumed = fsdp(world, mlp("meta", "delayed"), mp_policy=policy).to_empty(device=world.device)
    state = {"model": resumed.state_dict(), "fp8": Scalers(resumed).state_dict()}
    dcp.load(state, checkpoint_id=folder)
    resumed.load_state_dict(state["model"])
    Scalers(resumed).load_state_dict(state["fp8"])
    assert_same(run(model, range(2, 4)), run(resumed, range(2, 4)))


@scenario()
def fsdp_holds_no_whole_weight_between_the_passes_unless_asked(world):
    def bytes_held(**options):
        model = fsdp(world, mlp(world.device, "row", **options))
        y, saved = saved_by(model, batch(0, world.device).requires_grad_())
        size = sum(each.untyped_storage().nbytes() for each in saved if each.dtype == torch.uint8)
        weights = [each.untyped_storage().nbytes() for each in saved if each.shape == (136, 40)]
        y.sum().backward()
        return size, weights

    (by_default, first_weight), (kept, _) = bytes_held(), bytes_held(keep_weight=True)
    assert first_weight == [0]
    assert by_default < 2 * 24 * (40 + 136)
    assert kept >= by_default + 2 * 40 * 136


@scenario()
def ddp_shares_a_frozen_weight_once_with_its_default_options(world):
    codes = torch.full((8, 40), world.rank + 1.0).to(torch.float8_e4m3fn)
    layer = QuantizedLinear(codes, torch.tensor(world.rank + 1.0), torch.zeros(8))
    model = DistributedDataParallel(layer.to(world.device))
    x = torch.ones(2, 40, device=world.device, requires_grad=True)
    (model(x) + model(x)).sum().backward()
    assert_near(x.grad, torch.full((2, 40), 16.0))


@scenario()
def ranks_with_different_layers_are_refused(world):
    """The first to reach `update` would wait in it for the others."""
    group, stage = dist.new_group(), mlp(world.device, "delayed")[: 3 if world.rank else 1]
    scalers = Scalers(stage, group)
    if world.rank == 0:
        scalers._check_peers()
    dist.barrier()
    if world.rank:
        with pytest.raises(fp8rt.Error, match="another rank has other delayed scalers"):
            scalers.update()
