"""The transformer learns as well in FP8 as in bf16, and the benchmark and the manual run."""

import functools
import importlib.util
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from layer_oracle import assert_all_close, expected, make_mesh

from fp8rt.jax import track
from fp8rt.jax.nnx import Linear

ROOT = Path(__file__).resolve().parents[2]
STEPS = 300


def load_example(name):
    """Under a name of its own, since other frameworks' examples are called the same."""
    folder = ROOT / "examples/jax"
    spec = importlib.util.spec_from_file_location(f"jax_{name}", folder / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        spec.loader.exec_module(module)
    return module


train, benchmark = load_example("train"), load_example("benchmark")


@functools.cache
def bf16_run(device):
    return train.train("bf16", STEPS)


class Taps(nnx.Variable):
    """Zeros whose gradients carry a layer's x, y, grad_x and grad_y out of the model."""


@jax.custom_vjp
def tap(value, taps):
    return value


tap.defvjp(lambda value, _: (value, value), lambda value, grad: (grad, jnp.stack([value, grad])))


def tapped(call):
    def tapped_call(layer, x):
        before, after = layer.taps.get_value()
        return tap(call(layer, tap(x, before)), after)

    return tapped_call


def assert_every_layer_matches_the_oracle(model, monkeypatch):
    layers = {name: each for name, each in vars(model.blocks).items() if isinstance(each, Linear)}
    assert len(layers) == 7
    shape = (train.Config().depth, 2, train.BATCH, train.LENGTH)
    for layer in layers.values():
        sizes = layer.in_features, layer.out_features
        layer.taps = Taps(tuple(np.zeros((*shape, size), jnp.bfloat16) for size in sizes))
    monkeypatch.setattr(Linear, "__call__", tapped(Linear.__call__))
    graph, watched = nnx.split(model)
    batch = train.load_batches(1)[0][0]

    def loss(watched):
        return train.cross_entropy(nnx.merge(graph, watched), batch)

    grads = jax.jit(jax.grad(track(loss)))(watched)["blocks"]
    for name, layer in layers.items():
        (before, after), grad_w = grads[name]["taps"].get_value(), grads[name]["kernel"][...]
        for i, w in enumerate(layer.kernel[...]):
            amaxes = [None] * 3
            if layer.scalers is not None:
                amaxes = [np.asarray(each.history)[i].max() for each in layer.scalers.get_value()]
            (x, grad_x), (y, grad_y) = before[i], after[i]
            exact = expected(x, w, grad_y, layer.recipe or "tensor", amaxes=amaxes)
            assert_all_close([y, grad_x, grad_w[i]], exact)


@pytest.mark.parametrize("layer", ["tensor", "delayed", "row", "block"])
def test_training_follows_bf16(device, layer, monkeypatch):
    baseline, run = bf16_run(device), train.train(layer, STEPS)
    assert baseline.held_out_loss < baseline.first_loss * 2 / 3
    assert run.held_out_loss == pytest.approx(baseline.held_out_loss, rel=0.01)
    assert_every_layer_matches_the_oracle(run.model, monkeypatch)


def test_training_on_a_mesh_follows_one_device():
    with jax.set_mesh(make_mesh(data=2, model=2)):
        run = train.train("delayed", 20)
    baseline = bf16_run(jax.devices("cpu")[0])
    assert run.first_loss == pytest.approx(baseline.first_loss, rel=0.01)
    assert run.held_out_loss < 0.75 * run.first_loss
    assert run.model.blocks.down.kernel[...].sharding.spec == train.ROWS
    for scaler in run.model.blocks.down.scalers.get_value():
        copies = [np.asarray(each.data) for each in scaler.state.addressable_shards]
        assert np.array_equal(copies, [scaler.state] * 4)
        assert (np.count_nonzero(np.asarray(scaler.history), 1) == 20).all()


def test_the_benchmark_prints_a_row_for_each_program(capsys, monkeypatch):
    # Each of a block's programs takes seconds to compile, and they differ only in their layer.
    kept = {name: benchmark.LAYERS[name] for name in ("bf16", "delayed")}
    monkeypatch.setattr(benchmark, "LAYERS", kept)
    benchmark.main(["--shapes", "24x40x32", "--block", "128x32x1x8", "--rounds", "2"])
    rows = [line.rsplit(maxsplit=4) for line in capsys.readouterr().out.splitlines()]
    names = [row[0].strip() for row in rows if row[0].startswith("  ") and row[-1].isdigit()]
    assert names == ["bf16", "Flax FP8", "tensor", "delayed", "row", "block", *kept]


def test_the_benchmark_times_no_wrong_answer():
    def doubling(factor):
        return benchmark.Program(lambda state, x: (state, x * factor))

    with pytest.raises(SystemExit, match=r"row differs from bf16 by 0\.5"):
        benchmark.compare({"bf16": doubling(2), "row": doubling(3)}, (np.ones(3),), 0.1, 1, 1)


def test_the_manuals_code_runs():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/jax.md").read_text(), re.DOTALL)
    names = {}
    exec("\n".join(blocks), names)
    assert names["y"].shape == (8, 37, 50)
    assert all(each.scale > 0 for each in names["model"].layers[0].scalers.get_value())
