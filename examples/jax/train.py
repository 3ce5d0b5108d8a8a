"""Trains a small transformer on Python's manual, in bf16 and in each FP8 recipe.

    python examples/jax/train.py [--steps 300] [bf16 tensor delayed row block]

Every run starts from the same weights and sees the same batches.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from flax import nnx
from numpy.typing import NDArray
from transformer import LAYERS, Config, Transformer

import fp8rt.jax
from fp8rt.jax.nnx import ScalerState

BATCH, LENGTH, HELD_OUT_BATCHES = 8, 32, 32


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


def train(layer: str, steps: int) -> Run:
    model = Transformer(Config(), layer, nnx.Rngs(0))
    graph, params, scalers = nnx.split(model, nnx.Param, ScalerState)
    schedule = optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 10, steps)
    optimizer = optax.flatten(optax.adamw(schedule))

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
    moments, losses = optimizer.init(params), []
    for batch in batches:
        params, scalers, moments, value = step(params, scalers, moments, batch)
        losses.append(value)
    evaluate = jax.jit(loss)
    held_out_loss = np.mean([evaluate(params, scalers, batch) for batch in held_out])
    return Run(float(losses[0]), float(held_out_loss), nnx.merge(graph, params, scalers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("layers", nargs="*", help=f"any of {', '.join(LAYERS)} (default: all)")
    parser.add_argument("--steps", type=int, default=300)
    arguments = parser.parse_args()
    if unknown := set(arguments.layers) - set(LAYERS):
        parser.error(f"no such layer: {', '.join(sorted(unknown))}")
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    print(f"{'layer':8} {'first loss':>10} {'held-out loss':>14}")
    for layer in arguments.layers or LAYERS:
        run = train(layer, arguments.steps)
        print(f"{layer:8} {run.first_loss:10.4f} {run.held_out_loss:14.4f}", flush=True)


if __name__ == "__main__":
    main()
