"""Checks where a command will write before it starts, and never leaves half a file there."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .problems import CommandError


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
