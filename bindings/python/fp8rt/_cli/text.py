"""Text for terminals and spreadsheets."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence


def one_line(text: object) -> str:
    """Control characters in a name must not move the cursor or start a new line."""
    lines = " ".join(line.strip() for line in str(text).splitlines())
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in lines)


def first_line(error: Exception) -> str:
    """PyTorch follows the cause with pages of advice."""
    return str(error).strip().partition("\n")[0]


def spreadsheet_text(text: str) -> str:
    """A leading quote keeps a spreadsheet from running a name as a formula."""
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


def aligned(rows: Iterable[Sequence[object]]) -> str:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def count_of(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def size_of(nbytes: int) -> str:
    for unit, step in (("GiB", 30), ("MiB", 20)):
        if nbytes >> step:
            return f"{nbytes / (1 << step):.1f} {unit}"
    return f"{nbytes / 1024:.1f} KiB"


def warn(message: object) -> None:
    print(f"fp8rt: {one_line(message)}", file=sys.stderr)
