"""Turns a command's arguments into shapes: sizes, named sets and files."""

from __future__ import annotations

import math
import random
from pathlib import Path

from .problems import CommandError, Shape
from .shape_files import read_shapes
from .sizes import looks_like_product, parse_product, quoted

SETS = {
    "large": [
        (1024, 1024, 1024),
        (2048, 2048, 2048),
        (4096, 4096, 4096),
        (8192, 8192, 8192),
        (8192, 6144, 4096),
        (8192, 28672, 4096),
        (8192, 4096, 14336),
        (4096, 7168, 2048),
        (4096, 2112, 7168),
    ],
    "skinny": [
        (512, 4096, 4096),
        (256, 14336, 4096),
        (128, 4096, 14336),
        (64, 7168, 16384),
        (32, 28672, 4096),
        (16, 6144, 4096),
        (1, 4096, 4096),
        (1, 4096, 14336),
    ],
    "ragged": [(4096, 4096, 4096), (4099, 4093, 4091), (8192, 50257, 768)],
    "training": [
        (1024, 1024, 1024),
        (2048, 2048, 2048),
        (4096, 4096, 4096),
        (8192, 14336, 4096),
        (8192, 50257, 768),
        (4099, 4093, 4091),
    ],
    "layers": [
        (tokens, width, width)
        for width in (1024, 2048, 4096, 8192)
        for tokens in (256, 512, 1024, 2048, 4096, 8192, 16384)
    ],
    "cpu": [(2048, 2048, 2048), (1, 4096, 14336)],
}
SET_NAMES = (*SETS, "random")


def random_shapes(seed: int, count: int) -> list[Shape]:
    """Log-uniform sizes. Python promises random() the same sequence in every version."""
    generator = random.Random(seed)

    def draw(low: int, high: int) -> int:
        return round(low * math.pow(high / low, generator.random()))

    return [
        Shape(draw(1, 16384), draw(512, 16384), draw(512, 16384), "random") for _ in range(count)
    ]


def resolve(words: list[str], seed: int, count: int, *, matrices: bool = False) -> list[Shape]:
    """With `matrices`, MxK is a shape too, for the commands that have no use for N."""
    shapes: list[Shape] = []
    for word in words:
        if word.lower() == "random":
            shapes += random_shapes(seed, count)
        elif word.lower() in SETS:
            shapes += [Shape(m, n, k, word.lower()) for m, n, k in SETS[word.lower()]]
        elif looks_like_product(word) and not Path(word[:255]).is_file():
            shapes.append(_parse(word, matrices))
        elif word and Path(word).exists():
            shapes += read_shapes(Path(word))
        else:
            raise CommandError(
                f"{word!r} is not a shape (MxNxK), a set ({', '.join(SET_NAMES)}) or a file"
            )
    return shapes


def _parse(word: str, matrices: bool) -> Shape:
    try:
        if matrices and sum(char not in "0123456789.,_+- " for char in word) == 1:
            m, k = parse_product(word, "MK")
            return Shape(m, 1, k)
        m, n, k = parse_product(word)
    except ValueError as error:
        raise CommandError(f"shape {quoted(word)}: {error}") from None
    return Shape(m, n, k)
