"""Times forward plus backward in eager PyTorch by the wall clock, in bf16 and with each recipe.

It runs single layers and a Llama-style block. Every answer is first checked against bf16's. The
contenders then take turns, so that all meet the same clocks and temperature, and medians are shown.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from llama import Block, rotary_table
from torch import Tensor, nn

import fp8rt.torch

RECIPES: dict[str, dict[str, Any]] = {
    "tensor": {"recipe": "tensor"},
    "delayed": {"recipe": "delayed"},
    "row": {"recipe": "row"},
    "block": {"recipe": "block"},
    "tensor, weight not kept": {"recipe": "tensor", "keep_weight": False},
}
# Rounding normal values to e4m3 and e5m2 moves one product by 6%. A block chains several.
LAYER_LIMIT, BLOCK_LIMIT = 0.1, 0.25


class Contender:
    """A model of its own, and one training step without the optimizer's."""

    def __init__(self, model: nn.Module, inputs: tuple[Any, ...], grad_y: Tensor) -> None:
        self.model, self.grad_y = model, grad_y
        self.x, self.rest = inputs[0].detach().requires_grad_(), inputs[1:]
        self.leaves = [self.x, *model.parameters()]
        self.scalers = fp8rt.torch.Scalers(model)
        self.seconds: list[float] = []
        self.host_seconds: list[float] = []

    def step(self) -> list[Tensor]:
        y = self.model(self.x, *self.rest)
        y.backward(self.grad_y)
        self.scalers.update()
        results = [y.detach(), *(leaf.grad for leaf in self.leaves)]
        for leaf in self.leaves:
            leaf.grad = None
        return results

    def wait(self) -> None:
        if self.x.is_cuda:
            torch.cuda.synchronize(self.x.device)

    def warm_up(self) -> None:
        """Compiles on the calling thread, so that contenders can do it side by side."""
        with torch.autograd.set_multithreading_enabled(False):
            self.step()

    def take_turn(self, steps: int) -> None:
        self.wait()
        start = time.perf_counter()
        for _ in range(steps):
            self.step()
        self.host_seconds.append((time.perf_counter() - start) / steps)
        self.wait()
        self.seconds.append((time.perf_counter() - start) / steps)

    def peak_memory(self) -> str:
        """Of its weights, activations, workspaces and gradients."""
        if not self.x.is_cuda:
            return "-"
        device = self.x.device
        torch.cuda.reset_peak_memory_stats(device)
        others = torch.cuda.memory_allocated(device) - sum(leaf.nbytes for leaf in self.leaves)
        self.step()
        return f"{(torch.cuda.max_memory_allocated(device) - others) / 2**20:.0f}"


def worst_error(found: list[Tensor], expected: list[Tensor]) -> float:
    pairs = zip(found, expected, strict=True)
    errors = [(a.float() - b.float()).norm() / b.float().norm() for a, b in pairs]
    return float(torch.stack(errors).max())


def race(
    title: str,
    model: nn.Module,
    inputs: tuple[Any, ...],
    grad_y: Tensor,
    limit: float,
    options: argparse.Namespace,
) -> None:
    bf16 = Contender(model, inputs, grad_y)
    contenders = {"bf16": bf16}
    for name, recipe in RECIPES.items():
        converted = fp8rt.torch.convert(copy.deepcopy(model), **recipe)
        contenders[name] = Contender(converted, inputs, grad_y)
    expected = bf16.step()
    with ThreadPoolExecutor() as pool:
        list(pool.map(Contender.warm_up, list(contenders.values())[1:]))

    errors = {name: worst_error(each.step(), expected) for name, each in contenders.items()}
    for name, error in errors.items():
        if not error <= limit:
            raise SystemExit(f"{title}: {name} is {error:.3g} from bf16, and the limit is {limit}")
    del expected

    bf16.take_turn(3)
    steps = max(2, round(options.turn / bf16.seconds.pop()))
    bf16.host_seconds.clear()
    order = list(contenders.values())
    for index in range(options.rounds):
        first = index % len(order)
        for each in order[first:] + order[:first]:
            each.take_turn(steps)

    print(f"\n{title}: {options.rounds} turns of {steps} steps")
    print(f"{'':24} {'us a step':>10} {'speedup':>8} {'host us':>8} {'error':>6} {'peak MiB':>9}")
    for name, each in contenders.items():
        seconds, host = statistics.median(each.seconds), statistics.median(each.host_seconds)
        print(
            f"{name:24} {seconds * 1e6:10.0f} {statistics.median(bf16.seconds) / seconds:7.2f}x "
            f"{host * 1e6:8.0f} {errors[name]:6.3f} {each.peak_memory():>9}",
            flush=True,
        )


def sizes(count: int) -> Callable[[str], list[int]]:
    def parse(text: str) -> list[int]:
        parts = text.split("x")
        if len(parts) != count or not all(part.isdecimal() and int(part) for part in parts):
            raise argparse.ArgumentTypeError(f"{text!r} is not {count} positive sizes joined by x")
        return [int(part) for part in parts]

    return parse


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    layers, block = [[4096, 4096, 4096], [8192, 14336, 4096]], [2, 4096, 4096, 14336]
    parser.add_argument("--layers", nargs="*", type=sizes(3), default=layers, metavar="MxNxK")
    parser.add_argument(
        "--block", type=sizes(4), default=block, metavar="BATCHxLENGTHxWIDTHxHIDDEN"
    )
    parser.add_argument("--rounds", type=int, default=12, help="turns for each contender")
    parser.add_argument("--turn", type=float, default=0.04, help="seconds that bf16's turn lasts")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args(arguments)
    device, (batch, length, width, hidden) = torch.device(options.device), options.block
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; pass --device cpu, with small sizes")
    if options.rounds < 1 or width % 64:
        parser.error("--rounds must be positive, and the block's width a multiple of 64")

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    torch.manual_seed(0)
    print(f"{fp8rt.Context.current(device).info.name}, PyTorch {torch.__version__}")
    for m, n, k in options.layers:
        layer = nn.Linear(k, n, bias=False, device=device, dtype=torch.bfloat16)
        race(f"layer {m}x{n}x{k}", layer, (normal(m, k),), normal(m, n), LAYER_LIMIT, options)

    with device:
        model = Block(width, hidden, heads=32, key_heads=8).bfloat16()
    x = normal(batch, length, width)
    inputs = x, rotary_table(length, model.head_width, x)
    title = f"block of width {width} and {hidden}, on {batch}x{length} tokens"
    race(title, model, inputs, normal(*x.shape), BLOCK_LIMIT, options)


if __name__ == "__main__":
    main()
