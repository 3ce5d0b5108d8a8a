"""FSDP2's gathers in FP8, of trained weights and of frozen ones."""

import collections
import contextlib
import functools
import sys
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from decoders import assert_close, decoder, step
from ranks import scenario, whole
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_param
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint
from torch_support import RECIPES, assert_same, batch

import fp8rt
from fp8rt import Scaler
from fp8rt.torch import Scalers, convert, quantize
from fp8rt.torch._layers import extend_fsdp

BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
DYNAMIC = ["tensor", "row", "block"]
# Before the ranks are forked.
_ = transformers.LlamaModel, transformers.GPT2Model, transformers.MixtralModel
_ = transformers.GptOssModel, transformers.AutoModel, transformers.AutoConfig


class Stack(nn.Module):
    """Four ranks divide no weight's rows, and cut blocks. The last has none of the head's."""

    def __init__(self, device, hidden=261):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(40, hidden), nn.GELU(), nn.Linear(hidden, 40)) for _ in range(2)
        )
        self.head, self.call = nn.Linear(40, 9), lambda block, x: block(x)
        for weight in (it for it in self.parameters() if it.dim() == 2):
            # So that a scale in the wrong place shows.
            weight.data *= torch.linspace(0.2, 2, len(weight))[:, None] * torch.rand(
                weight.shape[1]
            )
        self.to(device)

    def forward(self, x):
        for block in self.blocks:
            x = x + self.call(block, x)
        return self.head(x)


def shard(model, mesh, parts=None, **options):
    for part in model.blocks if parts is None else parts:
        fully_shard(part, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


@contextlib.contextmanager
def traffic():
    """Counts the bytes that FSDP gathers, and the all-reduces."""
    seen, gather, reduce = collections.Counter(), DefaultAllGather.__call__, dist.all_reduce

    def counted_gather(self, output_tensor, **named):
        seen["bytes"] += output_tensor.nbytes
        return gather(self, output_tensor, **named)

    def counted_reduce(*given, **named):
        seen["all-reduces"] += 1
        return reduce(*given, **named)

    with (
        mock.patch.object(DefaultAllGather, "__call__", counted_gather),
        mock.patch.object(dist, "all_reduce", counted_reduce),
    ):
        yield seen


def passes(world, model, seed):
    x = batch(seed, world.device).requires_grad_()
    y = model(x)
    y.float().square().mean().backward()
    return {f"y {seed}": y.detach(), f"x {seed}": x.grad}


def run(world, model, steps=2, before=lambda *_: None, **options):
    """Every output, and the last gradients."""
    optimizer, scalers, seen = torch.optim.Adam(model.parameters(), **options), Scalers(model), {}
    for at in range(steps):
        optimizer.zero_grad()
        seen |= before(model, at) or {}
        seen |= passes(world, model, at)
        optimizer.step()
        scalers.update()
    gradients = {name: it.grad.to(world.device) for name, it in model.named_parameters()}
    return seen | {name: whole(it) for name, it in gradients.items()}


@scenario(recipe=RECIPES)
def uneven_shards_give_the_results_of_an_unsharded_run(world, recipe):
    # A gathered weight has its own scale, and not the last step's.
    delayed = {"input_scaler": Scaler.delayed("e4m3fn"), "gradient_scaler": Scaler.delayed("e5m2")}
    unsharded = fp8rt.Linear(**delayed) if recipe == "delayed" else recipe
    expected = run(world, convert(Stack(world.device), unsharded))
    model = shard(convert(Stack(world.device), recipe), world.line)
    # Far less than FP8's rounding, but a float32 scale's last bit may flip a few codes.
    assert_close(run(world, model), expected, 0.01)
    assert all(type(it.to_local()) is torch.Tensor for it in model.state_dict().values())
    state = Scalers(model).state_dict()
    assert_same(state, world.gathered(state)[0])
    if recipe == "delayed":
        assert (model.head.scalers["weight"].history > 0).sum() == 2


@scenario(recipe=[*DYNAMIC, "delayed"])
def gathers_move_half_the_bytes_with_one_all_reduce(world, recipe):
    def count(model):
        shard(model, world.line, mp_policy=BF16)
        passes(world, model, 0)
        with traffic() as seen:
            passes(world, model, 1)
        return seen

    real, found = count(Stack(world.device)), count(convert(Stack(world.device), recipe))
    assert found["all-reduces"] == 1
    # Row scales are 4 bytes for as few as 40 elements, and column scales for a shard's 10.
    assert found["bytes"] <= real["bytes"] * (0.6 if recipe == "row" else 0.55)
    assert count(convert(Stack(world.device), recipe, fp8_all_gather=False)) == real


def edit_weights(world):
    def edit(model, at):
        if at == 1 and world.rank == 0:  # No version shows this, and no other rank knows of it.
            model.blocks[0][0].weight.data.to_local().data[0, 0] = 30
        if at == 2:
            model.load_state_dict({name: 3 * it for name, it in model.state_dict().items()})

    return {"steps": 3, "before": edit}


def accumulate(world):
    def first_microbatch(model, at):
        model.set_requires_gradient_sync(False)
        model.set_reshard_after_backward(at == 0)
        seen = passes(world, model, 10 + at)
        model.set_requires_gradient_sync(True)
        model.set_reshard_after_backward(True)
        return seen

    return {"before": first_microbatch}


def evaluate(world):
    def look(model, at):
        with torch.set_grad_enabled(world.rank == 1):
            seen = {f"eval {at}": model.eval()(batch(5, world.device)).detach()}
        for name, part in (("head", model), ("blocks.0.0", model.blocks[0])):
            part.unshard()
            seen[f"{name} {at}"] = model.get_submodule(name).weight.detach().clone()
        model.train()
        return seen

    return {"before": look}


def recover(world):
    def fail_and_load(model, at):
        call, model.call = model.call, mock.Mock(side_effect=MemoryError)
        with pytest.raises(MemoryError):
            model(batch(5, world.device))
        model.call = call
        model.load_state_dict({name: 3 * it for name, it in model.state_dict().items()})
        with torch.no_grad():
            return {f"after {at}": model(batch(5, world.device))}

    return {"before": fail_and_load}


def prefetch(model, _):
    model.set_modules_to_forward_prefetch([*model.blocks])
    model.unshard(async_op=True)


def checkpointed(model, reentrant):
    model.call = lambda block, x: checkpoint(block, x, use_reentrant=reentrant)


def tie(model):
    model.blocks[0].append(nn.Linear(40, 40, device=model.head.weight.device))
    model.blocks[0].append(nn.Linear(40, 40, device=model.head.weight.device))
    model.blocks[0][4].weight = model.blocks[0][3].weight


def by_columns(weight):
    return Shard(1) if weight.dim() == 2 and weight.shape[1] % 4 == 0 else None


# For a world: what to do to the model, and the options of `convert`, `fully_shard` and `run`.
VARIANTS = {
    "edits": lambda world: {"run": edit_weights(world) | {"foreach": True}},
    "accumulation": lambda world: {"run": accumulate(world)},
    "evaluation": lambda world: {"run": evaluate(world)},
    "exception": lambda world: {"run": recover(world)},
    "hsdp": lambda world: {"shard": {"mesh": world.square}, "run": {"fused": True}},
    "offload": lambda _: {"shard": {"offload_policy": CPUOffloadPolicy(pin_memory=False)}},
    "no_reshard": lambda _: {"shard": {"reshard_after_forward": False}},
    "smaller_mesh": lambda world: {"shard": {"reshard_after_forward": world.size == 1 or 2}},
    "columns": lambda _: {"shard": {"shard_placement_fn": by_columns}, "hidden": 264},
    "checkpoint": lambda _: {"edit": lambda model: checkpointed(model, False)},
    "reentrant": lambda _: {"edit": lambda model: checkpointed(model, True)},
    "prefetch": lambda _: {"run": {"before": prefetch}},
    "tied": lambda _: {"edit": tie},
    "kept": lambda _: {"convert": {"keep_weight": True}},
    "margin": lambda _: {},
}
ALSO_TRIED = {"edits": DYNAMIC, "evaluation": ["tensor", "row"]}
ALSO_TRIED["hsdp"] = ALSO_TRIED["exception"] = ["tensor"]


@scenario(variant=VARIANTS)
def fp8_gathers_change_no_bit(world, variant):
    def results(recipe, fp8_all_gather):
        options = collections.defaultdict(dict, VARIANTS[variant](world))
        model = Stack(world.device, options["hidden"] or 261)
        (options["edit"] or id)(model)
        if variant == "margin":
            scaler = Scaler.dynamic("e4m3fn", margin=1, power_of_two=True)
            recipe = fp8rt.Linear(recipe, weight_scaler=scaler)
        convert(model, recipe, fp8_all_gather=fp8_all_gather, **options["convert"])
        shard(model, **{"mesh": world.line, "mp_policy": BF16} | options["shard"])
        return run(world, model, **options["run"])

    for recipe in ALSO_TRIED.get(variant, ["row"]):
        assert_same(results(recipe, True), results(recipe, False))


@scenario(recipe=DYNAMIC)
def shards_may_be_rewritten_in_the_middle_of_a_pass(world, recipe):
    def results(fp8_all_gather):
        model = convert(Stack(world.device), recipe, fp8_all_gather=fp8_all_gather)
        shard(model, world.line, mp_policy=BF16)
        passes(world, model, 0)

        def rewrite_and_call(block, x):
            block[0].weight.data.to_local().data.mul_(30 if world.rank == 0 else 1)
            return block(x)

        model.call = rewrite_and_call
        return passes(world, model, 1)

    assert_close(results(True), results(False), 0.15)


@scenario()
def ranks_gather_alike_when_only_one_begins_to_checkpoint(world):
    model, sizes = shard(convert(Stack(world.device)), world.line, mp_policy=BF16), []
    for at in range(4):
        if at == 2 and world.rank == 0:
            block = model.blocks[0]
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        with traffic() as seen:
            passes(world, model, at)
        sizes.append(seen["bytes"])
    assert sizes[0] == sizes[3] > sizes[1] == sizes[2] or world.size == 1


@scenario()
def a_forward_of_the_users_own_sees_real_values(world):
    class Reader(fp8rt.torch.Linear):
        def forward(self, _):
            return self.weight.detach().clone()

    expected = (layer := Reader(40, 40, device=world.device, recipe="tensor"))(None)
    assert_same(fully_shard(layer, mesh=world.line)(None), expected)


@scenario()
def a_model_that_is_gathered_already_takes_no_collective(world):
    model = shard(convert(Stack(world.device), "tensor"), world.line)
    expected = passes(world, model, 0)["y 0"]
    for part in (model, *model.blocks):
        part.unshard()
    with traffic() as seen, torch.no_grad():
        assert_close({"y": model(batch(0, world.device))}, {"y": expected}, 0.01)
    assert not seen


@scenario()
def fake_tensors_pass_through(world):
    # PyTorch 2.10 has no fake all-gather, so each rank is alone.
    mesh = init_device_mesh(world.device, (world.size, 1), mesh_dim_names=("all", "own"))["own"]
    with FakeTensorMode(allow_non_fake_inputs=True):
        layer = fp8rt.torch.Linear(32, 32, device=world.device, recipe="tensor")
        assert fully_shard(layer, mesh=mesh)(torch.ones(4, 32, device=world.device)).shape == (
            4,
            32,
        )


@scenario()
def an_fsdp_whose_internals_have_moved_is_left_alone(world):
    model, x = quantize(Stack(world.device)), batch(0, world.device)
    expected, wrapped = model(x), FSDPParamGroup.lazy_init
    imported, moved = sys.modules.pop("fp8rt.torch._fsdp"), type("FSDPParam", (), {})
    extend_fsdp.cache_clear()
    try:
        with (
            mock.patch.object(_fsdp_param, "FSDPParam", moved),
            pytest.warns(UserWarning, match="FSDPParam has no"),
        ):
            shard(model, world.line)
    finally:
        sys.modules["fp8rt.torch._fsdp"] = imported
        extend_fsdp.cache_clear()
    assert FSDPParamGroup.lazy_init is wrapped
    assert "weight" in dict(model.head.named_buffers())
    assert_same(model(x), expected)


def whole_step(model, seed=0):
    found = step(model, seed).items()
    return {name.replace("_checkpoint_wrapped_module.", ""): whole(it) for name, it in found}


@scenario(case=["llama row", "gpt2 row", "mixtral row", "mixtral tensor", "gpt_oss block"])
def fused_decoders_and_experts_are_gathered_in_fp8(world, case):
    family, recipe = case.split()

    def results(fp8_all_gather):
        model = decoder(family, world.device, torch.bfloat16, max_position_embeddings=32)
        layers = model.h if family == "gpt2" else model.layers
        # In either order.
        if family == "llama":
            shard(model, world.line, layers)
        convert(model, recipe, fp8_all_gather=fp8_all_gather)
        if family != "llama":
            shard(model, world.line, layers)
        step(model)
        with traffic() as seen:
            return whole_step(model, 1), seen["bytes"]

    (found, size), (expected, real_size) = results(True), results(False)
    assert_same(found, expected)
    assert size <= 0.6 * real_size


@scenario(case=["llama row", "gpt2 tensor", "mixtral block", "mixtral mx"])
def frozen_weights_are_sharded_and_take_lora(world, case):
    family, recipe = case.split()

    def adapted():
        model = quantize(
            decoder(family, world.device, torch.bfloat16, max_position_embeddings=32), recipe
        )
        targets = ["c_attn"] if family == "gpt2" else ["q_proj", "o_proj"]
        config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
        return peft.inject_adapter_in_model(config, model).bfloat16()

    expected, model = adapted(), adapted()
    layers = model.h if family == "gpt2" else model.layers
    if family == "llama":
        layers[0] = checkpoint_wrapper(layers[0])
    shard(model, world.line, layers, mp_policy=BF16)
    state = model.bfloat16().state_dict()
    assert {name: (it.shape, it.dtype) for name, it in state.items()} == {
        name: (it.shape, it.dtype) for name, it in expected.state_dict().items()
    }
    codes = [it for it in state.values() if it.dtype == torch.float8_e4m3fn]
    assert len(codes) >= 4
    assert all(it.to_local().numel() * world.size == it.numel() for it in codes)
    model.load_state_dict(state)
    with traffic() as seen:
        assert_same(whole_step(model), step(expected))
    assert seen["bytes"] < 3 * sum(it.numel() for it in codes)
    layer = next(it for it in model.modules() if isinstance(it, fp8rt.torch.QuantizedLinear))
    with pytest.raises(fp8rt.Error, match="is sharded"):
        layer.dequantize()
    with pytest.raises(RuntimeError, match=r"must be torch\.float8_e4m3fn"):
        layer.load_state_dict({"weight": torch.ones(layer.weight.shape)}, strict=False)
