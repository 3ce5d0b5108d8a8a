"""fp8rt cache list, verify and clear"""

import argparse
from pathlib import Path

from .. import CacheEntry, cache_entries, clear_cache
from . import options as shared
from .output import CommandError, aligned, count_of, named_cache, one_line, size_of


def add_to(commands: shared.Commands) -> None:
    summary = "list, verify or clear the cache"
    cache = commands.add_parser("cache", help=summary, description=summary)
    actions = cache.add_subparsers(required=True, metavar="ACTION")
    listing = shared.add_command(actions, "list", "show each kernel and tuning result", _list)
    verify = shared.add_command(actions, "verify", "fail if any file is damaged", _verify)
    clear = shared.add_command(actions, "clear", "delete the cache's own files", _clear)
    clear.add_argument(
        "part",
        nargs="?",
        choices=("kernels", "tuning", "all"),
        default="kernels",
        help="default: kernels, since tuning results take far longer to make again",
    )
    for parser in (listing, verify, clear):
        shared.add_cache_dir(parser)


def totals(entries: list[CacheEntry]) -> str:
    tunings = sum(entry.is_tuning for entry in entries)
    counts = count_of(len(entries) - tunings, "kernel"), count_of(tunings, "tuning result")
    return f"{' and '.join(counts)}, {size_of(sum(entry.bytes for entry in entries))}"


def _entries(cache_dir: str | None) -> list[CacheEntry]:
    # The library takes a missing folder for an empty cache, which would hide a mistyped name.
    if cache_dir and not Path(cache_dir).is_dir():
        raise CommandError(f"--cache-dir is {cache_dir}, which is not a folder")
    entries = cache_entries(cache_dir)
    return sorted(entries, key=lambda entry: (entry.is_tuning, entry.target, entry.contents))


def _list(options: argparse.Namespace) -> None:
    entries = _entries(options.cache_dir)
    rows = [
        (
            "tuning" if entry.is_tuning else "kernel",
            entry.target,
            entry.compiler,
            size_of(entry.bytes),
            f"DAMAGED: {entry.path}: {entry.damage}" if entry.damage else entry.contents,
        )
        for entry in entries
    ]
    if rows:
        print(aligned([("kind", "target", "compiler", "size", "contents"), *rows]))
    print(totals(entries))


def _verify(options: argparse.Namespace) -> None:
    entries = _entries(options.cache_dir)
    if (folder := named_cache(options.cache_dir)) and not folder.is_dir():
        raise CommandError(f"FP8RT_CACHE_DIR is {folder}, which is not a folder")
    damaged = [entry for entry in entries if entry.damage]
    for entry in damaged:
        print(one_line(f"{entry.path}: {entry.damage}"))
    if damaged:
        raise CommandError(f"{len(damaged)} of {count_of(len(entries), 'file')} damaged")
    print(f"{totals(entries)}, all sound")


def _clear(options: argparse.Namespace) -> None:
    before = _entries(options.cache_dir)
    clear_cache(options.cache_dir, part=options.part)
    left = _entries(options.cache_dir)
    kept = {entry.path for entry in left}
    print(f"deleted {totals([entry for entry in before if entry.path not in kept])}")
    if left:
        print(f"kept {totals(left)}")
