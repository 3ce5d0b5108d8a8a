"""The on-disk cache of kernels and tuning results."""

import dataclasses
import os
from pathlib import Path
from typing import Any, Literal

from . import _abi
from ._arguments import PathLike, choice, text
from ._library import call, lib, record_of

_PARTS = {
    "kernels": [_abi.CACHE_KERNELS],
    "tuning": [_abi.CACHE_TUNING],
    "all": [_abi.CACHE_KERNELS, _abi.CACHE_TUNING],
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class CacheEntry:
    """One file of a cache. `damage` says what is wrong with it, or is empty."""

    path: Path
    is_tuning: bool
    bytes: int
    contents: str
    target: str
    compiler: str
    damage: str


def cache_entries(cache_dir: PathLike | None = None) -> list[CacheEntry]:
    """Reads and verifies every file of a cache, by default the one that contexts use."""
    entries = []

    def visit(_user: int | None, pointer: Any) -> None:
        entry = pointer.contents
        path = Path(os.fsdecode(entry.path))
        entries.append(record_of(CacheEntry, entry, path=path, is_tuning=bool(entry.is_tuning)))

    call(lib.cache_visit, text("cache_dir", cache_dir), _abi.CacheFn(visit), None)
    return entries


def clear_cache(
    cache_dir: PathLike | None = None, *, part: Literal["kernels", "tuning", "all"] = "kernels"
) -> None:
    """Deletes the cache's own files of one part, and nothing else in its folder."""
    for code in choice("part", part, _PARTS):
        call(lib.cache_clear, text("cache_dir", cache_dir), code)
