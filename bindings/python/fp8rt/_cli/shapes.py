"""Turns a command's arguments into shapes: sizes, named sets and files."""

import argparse
import math
import random
from collections.abc import Callable
from itertools import pairwise, product
from pathlib import Path
from typing import Any

from .output import CommandError
from .problems import ITEM_BYTES, WEIGHT_ONLY, Grouped, Shape, round_up
from .shape_files import read_shapes
from .sizes import looks_like_product, names_for, parse_product, quoted

SETS = {
    "large": "1024x1024x1024 2048x2048x2048 4096x4096x4096 8192x8192x8192 8192x6144x4096 "
    "8192x28672x4096 8192x4096x14336 4096x7168x2048 4096x2112x7168",
    "skinny": "512x4096x4096 256x14336x4096 128x4096x14336 64x7168x16384 32x28672x4096 "
    "16x6144x4096 1x4096x4096 1x4096x14336",
    "ragged": "4096x4096x4096 4099x4093x4091 8192x50257x768",
    "training": "1024x1024x1024 2048x2048x2048 4096x4096x4096 8192x14336x4096 8192x50257x768 "
    "4099x4093x4091",
    "layers": " ".join(f"{2**m}x{2**n}x{2**n}" for n in range(10, 14) for m in range(8, 15)),
    "cpu": "2048x2048x2048 1x4096x14336",
    # Both projections of Qwen3-30B-A3B, 32 of DeepSeek-V3's experts and Mixtral 8x7B.
    "moe": "128x512x1536x2048 128x512x2048x768 32x512x4096x7168 32x512x7168x2048 "
    "8x128x28672x4096 8x128x4096x14336 128x65536x1536x2048 128x65536x2048x768 "
    "32x16384x4096x7168 32x16384x7168x2048 8x16384x28672x4096 8x16384x4096x14336",
}
SET_NAMES = (*SETS, "random", "moe-random", "models")
# The widths of the hidden state, of all query heads, of all key heads, and of the MLP.
_MODELS = {
    "Qwen2.5-1.5B": (1536, 1536, 256, 8960),
    "Qwen3-4B": (2560, 4096, 1024, 9728),
    "Qwen2.5-7B": (3584, 3584, 512, 18944),
    "Llama3-8B": (4096, 4096, 1024, 14336),
    "Gemma2-9B": (3584, 4096, 2048, 14336),
    "Qwen2.5-14B": (5120, 5120, 1024, 13824),
    "Qwen3-32B": (5120, 8192, 1024, 25600),
    "Llama3-70B": (8192, 8192, 1024, 28672),
}
# From decoding to prefill, and closest together where servers batch.
_BATCH_EDGES = (0, 16, 64, 128, 192, 256, 320, 448, 640, 896, 1280, 2048, 4096)


def _log_uniform(seed: int) -> Callable[[int, int], int]:
    """Python promises random() the same sequence in every version."""
    generator = random.Random(seed)
    return lambda low, high: round(low * math.pow(high / low, generator.random()))


def random_shapes(seed: int, count: int) -> list[Shape]:
    draw = _log_uniform(seed)
    return [
        Shape(draw(1, 16384), draw(512, 16384), draw(512, 16384), "random") for _ in range(count)
    ]


def random_grouped_shapes(seed: int, count: int) -> list[Shape]:
    """For decoding and for training in turn, with stacks of up to about 2^30 weights."""
    draw, shapes = _log_uniform(seed), []
    for index in range(count):
        experts, k = draw(8, 256), round_up(draw(512, 8192), 128)
        n = round_up(draw(512, min(16384, 2**30 // (experts * k))), 128)
        m = draw(max(8192, 128 * experts), 65536) if index % 2 else draw(2 * experts, 32 * experts)
        shapes.append(Shape(m, n, k, "moe-random", experts=experts))
    return shapes


def over_batch_sizes(
    n: int, k: int, seed: int, group: str = "given", name: str = ""
) -> list[Shape]:
    """One weight, with an M drawn from each band of batch sizes."""
    draw = random.Random(f"{seed} {n}x{k}").random
    sizes = [high - int(draw() * (high - low)) for low, high in pairwise(_BATCH_EDGES)]
    return [Shape(m, n, k, group, name) for m in sizes]


def model_shapes(seed: int) -> list[Shape]:
    """One weight of each model, and each kind of projection twice. The seed pairs them up."""
    draw, shapes = random.Random(seed).random, []
    for index, model in enumerate(sorted(_MODELS, key=lambda _: draw())):
        hidden, queries, keys, mlp = _MODELS[model]
        projection, n, k = (
            ("qkv", queries + 2 * keys, hidden),
            ("out", hidden, queries),
            ("up", mlp, hidden),
            ("down", hidden, mlp),
        )[index % 4]
        shapes += over_batch_sizes(n, k, seed, "models", f"{model} {projection}")
    return shapes


def resolve(
    words: list[str], seed: int, count: int, pair: Callable[[int, int], list[Shape]] | None = None
) -> list[Shape]:
    """`pair` gives the meaning of two sizes, for the commands that take them."""
    shapes: list[Shape] = []
    for word in words:
        name = word.lower()
        if name == "random":
            shapes += random_shapes(seed, count)
        elif name == "moe-random":
            shapes += random_grouped_shapes(seed, count)
        elif name == "models":
            shapes += model_shapes(seed)
        elif name in SETS:
            shapes += [
                Shape.of(parse_product(it, names_for(it)), name) for it in SETS[name].split()
            ]
        elif looks_like_product(word) and not Path(word[:255]).is_file():
            shapes += _parse(word, pair)
        elif word and Path(word).exists():
            shapes += read_shapes(Path(word))
        else:
            raise CommandError(
                f"{word!r} is not a shape (MxNxK), a set ({', '.join(SET_NAMES)}) or a file"
            )
    return shapes


def _parse(word: str, pair: Callable[[int, int], list[Shape]] | None) -> list[Shape]:
    try:
        if pair and sum(char not in "0123456789.,_+- " for char in word) == 1:
            return pair(*parse_product(word, ("rows", "columns")))
        return [Shape.of(parse_product(word, names_for(word)))]
    except ValueError as error:
        raise CommandError(f"shape {quoted(word)}: {error}") from None


def grouped_problems(
    options: argparse.Namespace, shapes: list[Shape], *lists: Any
) -> list[Grouped]:
    """What `--grouped` makes of the grouped shapes.

    `lists` has the pairings of scales and modes, those of dtypes and epilogues, and the formats.
    """
    grouped = [shape for shape in shapes if shape.experts]
    if options.grouped and not grouped:
        raise CommandError("--grouped describes GxMxNxK shapes, but none is given")
    problems = [
        Grouped(shape, call, scales, mode, dtype, formats, epilogue)
        for shape, call, (scales, mode), (dtype, epilogue), formats in product(
            grouped, options.grouped or ["forward"], *lists
        )
    ]
    for each in problems:
        if each.dtype not in ITEM_BYTES:
            raise CommandError(f"{each.shape} is grouped, so --out-dtypes cannot have {each.dtype}")
        if each.scales == "mx":
            raise CommandError(f"{each.shape} is grouped, so --scales cannot have mx")
        if each.mode == WEIGHT_ONLY and each.call != "forward":
            raise CommandError(f"--grouped {each.call} has no {WEIGHT_ONLY} mode")
        if each.call == "experts" and (each.shape.n % 2 or each.scales == "block1d"):
            raise CommandError(
                f"{each.shape} with {each.scales} scales is no experts layer: N is twice its inner "
                "width, and its recipe is tensor, row or block"
            )
    return problems
