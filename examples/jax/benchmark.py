"""Times forward plus backward under jax.jit, by the wall clock: one layer, then a Llama block.

    python examples/jax/benchmark.py [--shapes MxNxK ...] [--block WIDTHxHIDDENxBATCHxLENGTH]

Each program's results are checked against bf16's first. The programs then take turns, so that all
meet the same clocks and temperatures, and a row gives the median of its rounds.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen, nnx
from transformer import LAYERS, Block, Config

import fp8rt.jax
from fp8rt.jax.nnx import ScalerState

BASELINE, PEER = "bf16", "Flax FP8"
HEAD_SIZE = 128
# FP8 keeps 2 or 3 bits, so one product errs by 4 to 6%. A block's gradients pass through several.
LAYER_ERROR_LIMIT, BLOCK_ERROR_LIMIT = 0.08, 0.25


class Program(NamedTuple):
    """`step(state, x, weights, grad_y)` gives the next state, and (y, grad_x, grad_weights)."""

    step: Callable[..., Any]
    state: Any = None


def differentiated(apply: Callable[..., jax.Array], advance: Callable[..., Any]) -> Any:
    def step(state: Any, x: jax.Array, weights: Any, grad_y: jax.Array) -> Any:
        y, pull_back = jax.vjp(fp8rt.jax.track(apply), state, x, weights)
        seen, *gradients = pull_back(grad_y)
        return advance(state, seen), (y, *gradients)

    return step


def layer_programs(x: jax.Array, w: jax.Array) -> dict[str, Program]:
    def ours(recipe: Any, scalers: Any = None) -> Program:
        def apply(scalers: Any, x: jax.Array, w: jax.Array) -> jax.Array:
            return fp8rt.jax.linear(x, w, recipe=recipe, scalers=scalers)

        return Program(differentiated(apply, fp8rt.jax.update), scalers)

    dense = linen.Dense(
        w.shape[1], use_bias=False, dtype=x.dtype, dot_general_cls=linen.Fp8DirectDotGeneralOp
    )

    def flax_layer(state: Any, x: jax.Array, w: jax.Array) -> jax.Array:
        return dense.apply({"params": {"kernel": w}, **state}, x)

    @jax.jit
    def flax_state() -> Any:
        variables = dense.init(jax.random.key(0), jnp.zeros_like(x))
        return {name: each for name, each in variables.items() if name != "params"}

    return {
        BASELINE: Program(differentiated(lambda _, x, w: x @ w, lambda *_: None)),
        # Flax gives its next state as that state's gradient.
        PEER: Program(differentiated(flax_layer, lambda _, seen: seen), flax_state()),
        "tensor": ours("tensor"),
        "delayed": ours("tensor", fp8rt.jax.Scalers.delayed()),
        "row": ours("row"),
        "block": ours("block"),
    }


def block_program(config: Config, layer: str) -> Program:
    outline = nnx.eval_shape(lambda: Block(config, layer, nnx.Rngs(0)))
    graph, _, scalers = nnx.split(outline, nnx.Param, ScalerState)

    def apply(scalers: nnx.State, x: jax.Array, params: nnx.State) -> jax.Array:
        return nnx.merge(graph, params, scalers)(x)

    fresh = jax.tree.map(jnp.zeros_like, scalers)
    return Program(differentiated(apply, fp8rt.jax.update), fresh)


@functools.partial(jax.jit, static_argnums=1)
def normal(seed: int, shape: tuple[int, ...], deviation: float = 1.0) -> jax.Array:
    return (jax.random.normal(jax.random.key(seed), shape) * deviation).astype(jnp.bfloat16)


@jax.jit
def largest_error(found: Any, expected: Any) -> jax.Array:
    def error(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return jnp.sqrt(jnp.sum((a - b) ** 2) / jnp.sum(b**2))

    return jnp.stack(jax.tree.leaves(jax.tree.map(error, found, expected))).max()


def compile_all(programs: dict[str, Program], inputs: tuple[Any, ...]) -> dict[str, Any]:
    lowered = {
        name: jax.jit(step).lower(state, *inputs) for name, (step, state) in programs.items()
    }
    # XLA times its own matmuls as it compiles them, so those programs go one at a time.
    with ThreadPoolExecutor(1) as in_turn, ThreadPoolExecutor() as at_once:
        jobs = {
            name: (in_turn if name in (BASELINE, PEER) else at_once).submit(each.compile)
            for name, each in lowered.items()
        }
    return {name: job.result() for name, job in jobs.items()}


def peak_bytes(compiled: Any) -> int:
    sizes = compiled.memory_analysis()
    return int(sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes)


def compare(
    programs: dict[str, Program], inputs: tuple[Any, ...], limit: float, rounds: int, calls: int
) -> None:
    compiled = compile_all(programs, inputs)
    expected = compiled[BASELINE](programs[BASELINE].state, *inputs)[1]
    states, errors = {}, {}
    for name, step in compiled.items():
        # The first step seeds delayed scales.
        states[name], results = step(step(programs[name].state, *inputs)[0], *inputs)
        errors[name] = float(largest_error(results, expected))
        if name != PEER and not errors[name] < limit:
            raise SystemExit(f"{name} differs from bf16 by {errors[name]:.3g}, over {limit}")

    seconds: dict[str, list[float]] = {name: [] for name in compiled}
    names = list(compiled)
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            start = time.perf_counter()
            for _ in range(calls):
                states[name], results = compiled[name](states[name], *inputs)
            jax.block_until_ready(results)
            seconds[name].append((time.perf_counter() - start) / calls)

    print(f"  {'':9} {'us':>9} {'x bf16':>7} {'error':>7} {'peak MiB':>9}")
    for name in names:
        median, memory = statistics.median(seconds[name]), peak_bytes(compiled[name]) / 2**20
        speedup = statistics.median(seconds[BASELINE]) / median
        figures = f"{median * 1e6:9.0f} {speedup:7.2f} {errors[name]:7.3f} {memory:9.0f}"
        print(f"  {name:9} {figures}", flush=True)


def time_layer(m: int, n: int, k: int, rounds: int, calls: int) -> None:
    print(f"One layer, M={m} N={n} K={k}", flush=True)
    x, w, grad_y = normal(0, (m, k)), normal(1, (k, n), k**-0.5), normal(2, (m, n))
    compare(layer_programs(x, w), (x, w, grad_y), LAYER_ERROR_LIMIT, rounds, calls)


def time_block(
    width: int, hidden: int, batch: int, length: int, attention: str, rounds: int, calls: int
) -> None:
    print(f"Llama block, width {width}, hidden {hidden}, {batch} x {length} tokens", flush=True)
    heads = width // HEAD_SIZE
    kv_heads = heads // 4 if heads % 4 == 0 else heads
    config = Config(width, hidden, heads, kv_heads, param_dtype="bfloat16", attention=attention)
    outline = nnx.state(nnx.eval_shape(lambda: Block(config, BASELINE, nnx.Rngs(0))))
    leaves, structure = jax.tree.flatten(outline)
    params = structure.unflatten(
        normal(seed, each.shape, each.shape[0] ** -0.5) if each.ndim == 2 else jnp.ones_like(each)
        for seed, each in enumerate(leaves, start=2)
    )
    inputs = (normal(0, (batch, length, width)), params, normal(1, (batch, length, width)))
    programs = {layer: block_program(config, layer) for layer in LAYERS}
    compare(programs, inputs, BLOCK_ERROR_LIMIT, rounds, calls)


def sizes(count: int) -> Callable[[str], list[int]]:
    def parse(text: str) -> list[int]:
        parts = text.split("x")
        if len(parts) != count or not all(part.isdigit() and int(part) for part in parts):
            raise argparse.ArgumentTypeError(f"{text!r} is not {count} positive sizes joined by x")
        return [int(part) for part in parts]

    return parse


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    shapes = [[4096, 4096, 4096], [8192, 14336, 4096]]
    parser.add_argument("--shapes", type=sizes(3), nargs="*", default=shapes, metavar="MxNxK")
    parser.add_argument("--block", type=sizes(4), nargs="*", default=[[4096, 14336, 4, 2048]])
    parser.add_argument("--attention", choices=["cudnn", "xla"], help="default: cudnn on NVIDIA")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--calls", type=int, default=10, help="queued before each wait")
    arguments = parser.parse_args(argv)
    if min(arguments.rounds, arguments.calls) < 1:
        parser.error("--rounds and --calls must be at least 1")
    if any(block[0] % HEAD_SIZE for block in arguments.block):
        parser.error(f"a block's width must be a multiple of {HEAD_SIZE}")

    device = jax.devices()[0]
    print(f"{device.device_kind}, JAX {jax.__version__}, fp8rt {fp8rt.__version__}")
    for m, n, k in arguments.shapes:
        time_layer(m, n, k, arguments.rounds, arguments.calls)
    attention = arguments.attention or ("cudnn" if "NVIDIA" in device.device_kind else "xla")
    for width, hidden, batch, length in arguments.block:
        # A block has seven layers, so fewer calls fill a round.
        calls = -(-arguments.calls // 4)
        time_block(width, hidden, batch, length, attention, arguments.rounds, calls)


if __name__ == "__main__":
    main()
