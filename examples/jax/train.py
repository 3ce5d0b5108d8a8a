"""Trains a small transformer on Python's manual, in bf16 and in each FP8 recipe.

    python examples/jax/train.py [--steps 300] [--mesh 2x2] [bf16 tensor delayed row block]

Every run starts from the same weights and sees the same batches. A mesh is FSDP by tensor
parallelism, over as many GPUs or else host devices. The layers need no change for it.
"""

import argparse
import math
import re
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, PartitionSpec
from numpy.typing import NDArray
from transformer import LAYERS, Config, Transformer

import fp8rt.jax
from fp8rt.jax.nnx import ScalerState

BATCH, LENGTH, HELD_OUT_BATCHES = 8, 32, 32
# For stacks of weights [depth, inputs, outputs]. Any other array is replicated.
COLUMNS, ROWS = PartitionSpec(None, "data", "model"), PartitionSpec(None, "model", "data")
SPECS = dict.fromkeys(("query", "key", "value", "gate", "up"), COLUMNS) | {
    "output": ROWS,
    "down": ROWS,
}


class Run(NamedTuple):
    first_loss: float
    held_out_loss: float
    model: Transformer


def load_batches(steps: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Batches to train on, and others to hold out. The two sets are cut from different places."""
    words = " ".join(dict.fromkeys(topics.values())).split()
    text = np.frombuffer(" ".join(words).encode("ascii", "ignore"), np.uint8).astype(np.int32)
    lines = text[: len(text) - len(text) % (LENGTH + 1)].reshape(-1, LENGTH + 1)
    lines = np.random.default_rng(0).permutation(lines)
    held_out, rest = np.split(lines, [HELD_OUT_BATCHES * BATCH])
    return np.resize(rest, (steps, BATCH, LENGTH + 1)), held_out.reshape(-1, BATCH, LENGTH + 1)


def cross_entropy(model: Transformer, batch: jax.Array) -> jax.Array:
    logits = model(batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def shard(state: nnx.State) -> nnx.State:
    def place(path: tuple[str, ...], variable: nnx.Variable) -> nnx.Variable:
        spec = SPECS.get(path[-2], PartitionSpec()) if path[-1] == "kernel" else PartitionSpec()
        return jax.device_put(variable, spec)

    return nnx.map_state(place, state)


def train(layer: str, steps: int) -> Run:
    """It runs on the mesh that `jax.set_mesh` has set, if any."""
    on_mesh = not jax.sharding.get_abstract_mesh().empty
    model = Transformer(Config(), layer, nnx.Rngs(0))
    graph, params, scalers = nnx.split(model, nnx.Param, ScalerState)
    schedule = optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 10, steps)
    # One flat array compiles sooner, but could not be sharded as the weights are.
    optimizer = optax.adamw(schedule) if on_mesh else optax.flatten(optax.adamw(schedule))

    def loss(params: nnx.State, scalers: nnx.State, batch: jax.Array) -> jax.Array:
        return cross_entropy(nnx.merge(graph, params, scalers), batch)

    # With dynamic scaling there are no scalers, and `track` and `update` do nothing.
    loss_and_grads = jax.value_and_grad(fp8rt.jax.track(loss), argnums=(0, 1))

    @jax.jit
    def step(params: nnx.State, scalers: nnx.State, moments: Any, batch: jax.Array) -> Any:
        value, (grads, seen) = loss_and_grads(params, scalers, batch)
        changes, moments = optimizer.update(grads, moments, params)
        return optax.apply_updates(params, changes), fp8rt.jax.update(scalers, seen), moments, value

    batches, held_out = load_batches(steps)
    if on_mesh:
        params, scalers = shard(params), shard(scalers)
        batches, held_out = jax.device_put((batches, held_out), PartitionSpec(None, "data"))
    moments, losses = optimizer.init(params), []
    for batch in batches:
        params, scalers, moments, value = step(params, scalers, moments, batch)
        losses.append(float(value))
    evaluate = jax.jit(loss)
    held_out_loss = np.mean([float(evaluate(params, scalers, batch)) for batch in held_out])
    return Run(losses[0], float(held_out_loss), nnx.merge(graph, params, scalers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("layers", nargs="*", help=f"any of {', '.join(LAYERS)} (default: all)")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--mesh", metavar="DATAxMODEL", help="such as 2x2")
    arguments = parser.parse_args()
    if unknown := set(arguments.layers) - set(LAYERS):
        parser.error(f"no such layer: {', '.join(sorted(unknown))}")
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    if arguments.mesh:
        if not re.fullmatch(r"[1248]x[12]", arguments.mesh):
            parser.error(f"--mesh must divide a batch of {BATCH} and {Config().heads} heads")
        sizes = tuple(map(int, arguments.mesh.split("x")))
        jax.config.update("jax_num_cpu_devices", math.prod(sizes))
        jax.set_mesh(jax.make_mesh(sizes, ("data", "model"), (AxisType.Auto,) * 2))
    print(f"{'layer':8} {'first loss':>10} {'held-out loss':>14}")
    for layer in arguments.layers or LAYERS:
        run = train(layer, arguments.steps)
        print(f"{layer:8} {run.first_loss:10.4f} {run.held_out_loss:14.4f}", flush=True)


if __name__ == "__main__":
    main()
