"""Runs clang-tidy on each of the project's files that a build folder compiles.

Nine tenths of a file's time goes into its headers, so a folder's files are joined and checked as
one. Joining can make names clash, so the files of a batch that fails are checked one by one, and
only those failures count.
"""

from __future__ import annotations

import json
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = ("src", "tests", "examples", "tools", "bindings")
# The check for a repeated #include starts afresh after a macro.
SEPARATOR = "#define FP8RT_NEXT_FILE\n#undef FP8RT_NEXT_FILE\n"


@dataclass(frozen=True)
class Batch:
    files: tuple[Path, ...]
    flags: tuple[str, ...]


def batches_in(build: str) -> list[Batch]:
    # A file that several targets compile would otherwise be checked once for each.
    commands = {
        Path(entry["file"]).resolve(): shlex.split(entry["command"])
        for entry in json.loads(Path(build, "compile_commands.json").read_text())
    }
    groups: dict[tuple[Path, tuple[str, ...]], list[Path]] = defaultdict(list)
    for file, words in commands.items():
        if any(file.is_relative_to(ROOT / name) for name in FOLDERS):
            stands_alone = file.suffix == ".c" or "int main(" in file.read_text()
            flags = tuple(words[1 : words.index("-o")])
            groups[file if stands_alone else file.parent, flags].append(file)
    batches = [Batch(tuple(files), flags) for (_, flags), files in groups.items()]
    return sorted(batches, key=lambda batch: -len(batch.files))


def failures_in(batch: Batch, clang_tidy: str) -> int:
    first, count = batch.files[0], len(batch.files)
    with tempfile.NamedTemporaryFile("w", suffix=first.suffix) as joined:
        joined.write(SEPARATOR.join(file.read_text() for file in batch.files))
        joined.flush()
        source = joined.name if count > 1 else str(first)
        # The build is GCC's, and GCC is the judge of compiler warnings.
        flags = [*batch.flags, "-w", "-iquote", str(first.parent)]
        command = [clang_tidy, "--quiet", f"--config-file={ROOT}/.clang-tidy", source, "--", *flags]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == 0:
        return 0
    if count == 1:
        print(done.stdout or done.stderr, end="", flush=True)
        return 1
    return sum(failures_in(Batch((file,), batch.flags), clang_tidy) for file in batch.files)


def main(clang_tidy: str, build: str, jobs: str) -> int:
    batches = batches_in(build)
    with ThreadPoolExecutor(int(jobs)) as pool:
        failures = sum(pool.map(lambda batch: failures_in(batch, clang_tidy), batches))
    total = sum(len(batch.files) for batch in batches)
    print(f"{total - failures} of {total} files pass")
    return 0 if total > 0 and failures == 0 else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
