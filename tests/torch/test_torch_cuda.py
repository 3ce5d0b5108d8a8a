"""Streams and graphs."""

import pytest
import torch
from torch_support import assert_same, batch, mlp, sample, steps_seen, train

from fp8rt.torch import QuantizedLinear, Scalers, _state


def make_step(model):
    scalers, optimizer = Scalers(model), torch.optim.SGD(model.parameters(), 1e-3)

    def step(x, discard):
        optimizer.zero_grad()
        y = model(x)
        y.square().mean().backward()
        optimizer.step()
        scalers.update(discard)
        return y.detach()

    return step


@pytest.mark.parametrize("recipe", ["row", "delayed"])
def test_a_captured_step_replays_with_the_bits_of_eager(cuda, recipe):
    model, twin = mlp(cuda, recipe), mlp(cuda, recipe)
    step, eager = make_step(model), make_step(twin)
    x, discard = batch(0, cuda), torch.tensor(False, device=cuda)

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(x, discard)
    torch.cuda.synchronize()
    eager(x, False)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        y = step(x, discard)

    # Loading resets the scalers in place, so the graph goes on with unseeded ones.
    for each in (model, twin):
        each.load_state_dict(mlp(cuda, seed=1).state_dict())
    for index in range(1, 5):
        x.copy_(batch(index, cuda))
        discard.fill_(index == 2)
        graph.replay()
        assert_same(y, eager(x, index == 2))
    assert_same(model.state_dict(), twin.state_dict())
    assert_same(Scalers(model).state_dict(), Scalers(twin).state_dict())
    assert steps_seen(model[0]) == ([3, 3, 3] if recipe == "delayed" else [])


def test_a_captured_step_that_nobody_updates_ends_up_right(cuda):
    layer, x = mlp(cuda, "delayed")[0], batch(0, cuda)
    scalers, optimizer = Scalers(layer), torch.optim.SGD(layer.parameters(), 0)

    def step():
        optimizer.zero_grad()
        y = layer(x)
        y.square().mean().backward()
        optimizer.step()
        return y.detach()

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(2):
            step()
            scalers.update()
    with torch.cuda.graph(graph, stream=side):
        y = step()

    x *= 8
    expected = mlp(cuda, "tensor")[0](x).detach()
    for _ in range(_state.PATIENCE):
        graph.replay()
    assert not torch.equal(y, expected)
    graph.replay()
    assert_same(y, expected)
    scalers.update()
    graph.replay()
    assert layer.scalers["input"].scale is not None


def test_a_captured_step_without_an_optimizer_ends_up_right(cuda):
    layer, x = mlp(cuda, "delayed")[0], batch(0, cuda)

    def step():
        layer.zero_grad()
        y = layer(x)
        y.square().mean().backward()
        return y.detach()

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
        Scalers(layer).update()
    with torch.cuda.graph(graph, stream=side):
        y = step()

    x *= 8
    twin = mlp(cuda, "tensor")[0]
    expected = twin(x)
    expected.square().mean().backward()
    for _ in range(1024):
        graph.replay()
    assert not torch.equal(y, expected)
    graph.replay()
    assert_same([y, layer.weight.grad], [expected.detach(), twin.weight.grad])


def test_a_graph_of_an_fp8_weight_sees_what_is_loaded_later(cuda):
    def make(seed):
        weight = sample(136, 40, device=cuda, seed=seed).to(torch.float8_e4m3fn)
        scale = sample(136, 1, device=cuda, seed=seed).abs()
        return QuantizedLinear(weight, scale, input_scale=torch.tensor(0.1 + seed))

    layer, other, x = make(0), make(1), batch(0, cuda)
    expected, graph = other(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert_same(y, expected)
    layer.input_scale.fill_(0.01)
    graph.replay()
    assert_same(y, layer(x))
    assert not torch.equal(y, expected)


def test_all_work_follows_the_current_stream(cuda):
    expected = train(mlp(cuda, "delayed"), range(3))
    model, side = mlp(cuda, "delayed"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())

    def late(x):
        # A kernel on any other stream would run before its input is written.
        torch.cuda._sleep(20_000_000)
        y = model(x.clone())
        y.register_hook(lambda grad: torch.cuda._sleep(20_000_000) or grad.clone())
        return y

    with torch.cuda.stream(side):
        found = train(model, range(3), late)
    torch.cuda.synchronize()
    assert_same(found, expected)


def test_a_step_never_makes_pytorch_wait(cuda):
    model = mlp(cuda, "delayed")
    step, x, discard = make_step(model), batch(0, cuda), torch.tensor(False, device=cuda)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(x, discard)
        step(x, False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert steps_seen(model[0]) == [2, 2, 2]
