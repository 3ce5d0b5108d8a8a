"""What commands print and write. A file is checked before the work, and never left in part."""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


class CommandError(Exception):
    """Something that the user can put right. It is shown as one line."""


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


def named_cache(cache_dir: str | None) -> Path | None:
    """The cache's folder, if the user chose one."""
    name = cache_dir or os.environ.get("FP8RT_CACHE_DIR")
    return Path(name) if name else None


def check_cache_writable(cache_dir: str | None) -> None:
    if folder := named_cache(cache_dir):
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise CommandError(
                f"cannot write {folder}: {nearest} is not a folder that you may write to"
            )


def check_output(path: Path, suffixes: tuple[str, ...], inputs: list[str]) -> None:
    """Finds a bad path before the run, and leaves what is there as it was."""
    if path.suffix.lower() not in suffixes:
        raise CommandError(f"cannot write {path}: its name must end in {' or '.join(suffixes)}")
    with _draft_of(path) as draft:
        if path.exists():
            if any(os.path.exists(word) and path.samefile(word) for word in inputs):
                raise CommandError(f"cannot write {path}: the shapes come from that file")
            if not path.is_file():
                raise CommandError(f"cannot write {path}: it is not an ordinary file")
            path.open("a").close()
        draft.touch()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write. It takes the place of `path` only once it is complete."""
    with _draft_of(path) as draft:
        yield draft
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(os.path.realpath(path))


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    # A rename cannot leave its file system, and a symbolic link must stay one.
    draft = Path(os.path.realpath(path)).with_name(f".fp8rt-{os.urandom(6).hex()}{path.suffix}")
    try:
        yield draft
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        if os.path.exists(draft):
            draft.unlink()
