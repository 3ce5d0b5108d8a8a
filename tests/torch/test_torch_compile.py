"""torch.compile and the custom operators. Inductor is slow to start, so most use aot_eager."""

import itertools
import runpy
import sys
import weakref

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch._inductor import config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_support import assert_same, batch, check_layer, mlp, pending, sample, steps_seen, train

import fp8rt
from fp8rt import _abi
from fp8rt._matrix import aligned_layout
from fp8rt.torch import Linear, QuantizedLinear, Scalers, _operators, _passes, _state, convert
from fp8rt.torch._passes import packed_bytes


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    # A cached graph would hide a change in the operators, and workers are slow to start.
    with config.patch(fx_graph_cache=False, compile_threads=1):
        yield


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def linear_layers(device, recipe):
    """Nothing is left for Inductor to generate, which would need a compiler for the device."""
    return mlp(device, recipe)[::2]


def test_a_forward_that_slices_its_layers_makes_no_new_graph_and_no_new_group(device):
    model = linear_layers(device, "delayed")
    scalers, counter = Scalers(model), CompileCounterWithBackend("aot_eager")
    groups = scalers._groups

    def forward(x):
        for layer in model[:2]:  # As the models of transformers do. It makes a new module.
            x = layer(x)
        return x

    for call in (forward, compiled(forward, counter)):
        train(model, range(3), call, scalers)
    assert counter.frame_count == 1
    assert scalers._groups is groups


@pytest.mark.parametrize("recipe", ["block", "delayed"])
def test_inductor_changes_no_bit_and_records_every_amax(device, recipe):
    model = linear_layers(device, recipe)
    found = train(model, range(3), compiled(model, "inductor"))
    assert_same(found, train(linear_layers(device, recipe), range(3)))
    assert steps_seen(model[0]) == ([3, 3, 3] if recipe == "delayed" else [])


def test_a_compiled_graph_skips_the_dispatcher_unless_it_is_profiled(device):
    call, x = compiled(linear_layers(device, "row"), "inductor"), batch(0, device)
    operators, callers = {"fp8rt::linear", "fp8rt::linear_backward"}, set()
    call(x).sum().backward()

    def note(frame, event, function):
        if event == "call" and frame.f_code.co_filename == _passes.__file__:
            callers.add(frame.f_back.f_code.co_filename)
        elif event == "c_call":
            callers.add(function.__module__)

    with torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(note)
        try:
            call(x).sum().backward()
        finally:
            sys.setprofile(None)
    assert _operators.__file__ in callers
    assert "torch._ops.fp8rt" not in callers
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call(x).sum().backward()
    assert operators <= {event.name for event in profile.events()}


def test_inductors_cuda_graphs_change_no_bit(cuda):
    counters.clear()
    model = linear_layers(cuda, "delayed")
    found = train(model, range(5), compiled(model, "inductor", mode="reduce-overhead"))
    assert not counters["inductor"]["cudagraph_skips"]
    assert_same(found, train(linear_layers(cuda, "delayed"), range(5)))


def test_checkpointed_calls_in_flight_and_offloaded_change_no_bit(device):
    def twice(model, compile):
        call = compile(lambda x: checkpoint(model, x, use_reentrant=False))
        return train(model, range(3), lambda x: call(call(x)))

    expected = twice(mlp(device, "delayed"), lambda function: function)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        assert_same(twice(mlp(device, "delayed"), compiled), expected)


def test_a_reentrant_checkpoint_of_compiled_layers_changes_no_bit(device):
    call = compiled(model := mlp(device, "delayed"))
    found = train(model, range(3), lambda x: checkpoint(call, x, use_reentrant=True))
    assert_same(found, train(mlp(device, "delayed"), range(3)))


def test_layers_share_a_graph_but_not_their_scalers(device):
    backend = CompileCounterWithBackend("aot_eager")
    call = compiled(lambda layer, x: layer(x), backend)
    layers = [Linear(40, 24, device=device, recipe="delayed") for _ in range(3)]
    for step, layer in enumerate(layers):
        check_layer(layer, "delayed", batch(step, device), call=lambda x, it=layer: call(it, x))
    assert backend.frame_count == 1
    assert len({pending(layer)[0] for layer in layers}) == 3
    Scalers(layers[0]).update()
    call(layers[0].eval(), batch(0, device).requires_grad_())
    assert pending(layers[0]) == [0, 0, 0]


@pytest.mark.parametrize("recipe", ["block", "mx"])
def test_one_graph_serves_every_batch_size_under_autocast(device, recipe):
    layer = Linear(200, 131, device=device, recipe=recipe)
    backend = CompileCounterWithBackend("aot_eager")
    call = torch.autocast(device.type, torch.bfloat16)(compiled(layer, backend, dynamic=True))
    for tokens in (7, 600):
        y, _ = check_layer(layer, recipe, sample(tokens, 200, device=device), call=call)
        assert y.dtype == torch.bfloat16
    assert backend.frame_count == 1


def test_an_update_inside_compiled_code_runs_between_its_graphs(device):
    def run(compile):
        layer = mlp(device, "delayed")[0]
        scalers = Scalers(layer)

        def twice(x):
            first = layer(x)
            scalers.update()
            return first, layer(x), layer(3 * x)

        call = compile(twice)
        return [call(batch(step, device)) for step in range(2)], scalers.state_dict()

    assert_same(run(torch.compile(backend="aot_eager")), run(lambda function: function))


def test_cuda_graphs_would_not_copy_a_ticket():
    """Reading a copy waits for the device, which a capture forbids."""
    layer, static = Linear(40, 24, recipe="delayed"), []

    def backend(graph, inputs):
        def note(forward, _):
            indices = torch._guards.TracingContext.get().fw_metadata.static_input_indices
            static.extend(inputs[index].data_ptr() for index in indices)
            return make_boxed_func(forward)

        return aot_autograd(fw_compiler=note)(graph, inputs)

    compiled(layer, backend)(batch(0, "cpu"))
    assert layer._fp8.ticket.data_ptr() in static


@pytest.mark.parametrize("is_capturing", [False, True])
def test_only_a_captured_ticket_keeps_its_address_for_good(is_capturing, monkeypatch):
    monkeypatch.setattr(_state, "is_capturing", lambda _: is_capturing)
    layer = Linear(40, 24, recipe="delayed")
    with FlopCounterMode(display=False), torch.no_grad():  # Any mode takes the operator's path.
        layer(batch(0, "cpu"))
    memory = weakref.ref(layer._fp8.ticket.untyped_storage())
    del layer
    assert (memory() is not None) == is_capturing


def test_inductors_cuda_graphs_follow_scalers_that_left_and_came_back(cuda):
    def run(compile):
        model = linear_layers(cuda, "delayed")
        call = compile(model)
        train(model, range(4), call)
        return train(model.cpu().to(cuda), range(4), call)

    found = run(lambda model: compiled(model, "inductor", mode="reduce-overhead"))
    assert_same(found, run(lambda model: model))


def test_a_ticket_of_another_process_finds_no_layer_of_this_one():
    layer = Linear(40, 24, recipe="delayed")
    other_process = runpy.run_path(_state.__file__, run_name="fp8rt.torch.again")
    foreign = torch.tensor([next(other_process["_numbers"])])
    assert abs(foreign - layer._fp8.ticket) > 2**20
    inputs = (batch(0, "cpu"), layer.weight, None, None, foreign)
    with pytest.raises(fp8rt.Error, match="or it is in another process"):
        torch.ops.fp8rt.linear(*inputs, True, "tensor", False, torch.float32, False, False)


def test_a_dynamic_recipe_exports(device):
    model, x = mlp(device, "row"), batch(0, device)
    assert_same(torch.export.export(model, (x,)).module()(x), model(x))


@pytest.mark.parametrize("learner", ["x", "weight"])
def test_an_exported_layer_needs_only_some_of_what_it_saves(device, learner):
    layer, x = Linear(40, 24, device=device), batch(0, device).requires_grad_()
    exported = torch.export.export(layer, (x,)).module()
    learns, frozen = (x, layer.weight) if learner == "x" else (layer.weight, x)
    frozen.requires_grad_(False)
    assert_same(*(torch.autograd.grad(y := call(x), learns, y) for call in (exported, layer)))


def test_an_fp8_weight_compiles(device):
    weight = sample(24, 40, device=device).to(torch.float8_e4m3fn)
    scales = sample(24, 1, device=device).abs()
    layer = QuantizedLinear(weight, scales, sample(24, device=device), torch.tensor(0.125))
    x = batch(0, device).requires_grad_()
    results = [(y := call(x), *torch.autograd.grad(y, x, y)) for call in (layer, compiled(layer))]
    assert_same(*results)


def test_a_compiled_parent_sees_a_weights_device_but_not_its_codes(device):
    codes = sample(24, 40, device=device).to(torch.float8_e4m3fn)
    layer, x = QuantizedLinear(codes, torch.ones(1, device=device)), batch(0, device)
    parent = torch.compile(lambda x: layer(x.to(layer.weight.device)), backend="aot_eager")
    assert_same(parent(x), layer(x))
    for read in (lambda: layer.weight.float().t(), lambda: layer.weight.data.T.to(x.dtype)):
        with pytest.raises(fp8rt.Error, match="holds FP8 codes"):
            torch.compile(read, backend="aot_eager")()


@pytest.mark.parametrize("recipe", ["row", "delayed"])
def test_opcheck(device, recipe):
    # It compares every saved byte, so these sizes leave no padding, as would follow a lone scale.
    layer, keep = Linear(64, 48, device=device, recipe=recipe), recipe == "row"
    x, state = sample(32, 64, device=device).requires_grad_(), layer._fp8
    shared = (None, state.ticket, True, state.scales)
    inputs = (x, layer.weight, layer.bias, *shared, False, torch.float32, True, keep)
    torch.library.opcheck(torch.ops.fp8rt.linear.default, inputs)

    y, saved = torch.ops.fp8rt.linear(*inputs)
    operands = (y.detach(), saved, None, None if keep else layer.weight.detach())
    options = (True, keep, 64, torch.float32, torch.float32, None, recipe == "row")
    torch.library.opcheck(torch.ops.fp8rt.linear_backward.default, (*operands, *shared, *options))


@pytest.mark.parametrize("has_norm", [True, False])
def test_opcheck_of_a_block(device, has_norm):
    layers = [torch.nn.LayerNorm(64)] * has_norm
    layers += torch.nn.Linear(64, 128), torch.nn.GELU(), torch.nn.Linear(128, 64)
    model = convert(torch.nn.Sequential(*layers).to(device), keep_weight=True)
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, given=(), named=None):
            if operator.namespace == "fp8rt":
                calls.append((operator, given))
            return operator(*given, **named or {})

    with Recorder():
        model(sample(64, 64, device=device).requires_grad_()).sum().backward()
    forward, (backward, given) = calls
    torch.library.opcheck(*forward)
    torch.library.opcheck(backward, tree_map_only(torch.Tensor, torch.Tensor.detach, given))


def test_fake_sizes_are_the_librarys():
    blocks = {
        ("tensor", False): _abi.BLOCK_TENSOR,
        ("row", True): _abi.BLOCK_ROW,
        ("block", False): _abi.BLOCK_1X128,
        ("block", True): _abi.BLOCK_128X128,
        ("mx", True): _abi.BLOCK_1X32,
    }
    sizes = [0, 1, 16, 100, 129, 496, 511, 512, 513, 1030, 50257]
    for (recipe, block), rows, cols in itertools.product(blocks.items(), sizes, sizes):
        _, _, size = aligned_layout(_abi.E4M3FN, (rows, cols), block)
        assert packed_bytes(rows, cols, *recipe) == size, (recipe, rows, cols)
