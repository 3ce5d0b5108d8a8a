"""The words that the commands share: shapes, scale kinds, and the error that ends a command."""

from __future__ import annotations

from dataclasses import dataclass

MAX_SIZE = 2**31 - 1024
MODES = ("default", "fast")
EPILOGUES = ("plain", "bias", "accumulate", "bias+accumulate")
FORMATS = ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")
ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}


class CommandError(Exception):
    """Something that the user can put right. It is shown as one line."""


@dataclass(frozen=True)
class Shape:
    """out[m, n] = a[m, k] @ w[n, k].T, with the set that it came from and the user's name."""

    m: int
    n: int
    k: int
    group: str = "given"
    name: str = ""

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k


@dataclass(frozen=True)
class Scales:
    """The blocks of a[m, k] and of the weight w[n, k]."""

    a: str
    w: str

    @property
    def change_along_k(self) -> bool:
        return "128" in self.a


SCALES = {
    "tensor": Scales("tensor", "tensor"),
    "row": Scales("row", "row"),
    "block": Scales("1x128", "128x128"),
    "block1d": Scales("1x128", "1x128"),
}


def pairings(scales: list[str], modes: list[str]) -> list[tuple[str, str]]:
    """Each scale kind with each mode. Scales that change along K have only the default one."""
    return [
        (kind, mode)
        for kind in scales
        for mode in (["default"] if SCALES[kind].change_along_k else modes)
    ]


def block_extent(block: str, rows: int, cols: int) -> tuple[int, int]:
    """The height and width of the rectangle that one scale covers."""
    return {
        "tensor": (rows, cols),
        "row": (1, cols),
        "1x128": (1, 128),
        "128x128": (128, 128),
    }[block]


def block_counts(block: str, rows: int, cols: int) -> tuple[int, int]:
    height, width = block_extent(block, rows, cols)
    return ceil_div(rows, height), ceil_div(cols, width)


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step
