"""The first matmul of a fresh process, with an empty kernel cache and with a warm one."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from ... import Error
from ..calls import Matmul
from ..problems import CommandError, Shape
from . import matmul
from .accuracy import WrongAnswerError
from .arrays import NumpyArrays
from .device import Device
from .rows import OURS, Row
from .session import Session

_REPEATS = 3
_CASES = ("empty", "warm")


def run(session: Session, shapes: list[Shape]) -> Iterator[Row]:
    matmul.check_fits(session, shapes)
    for shape in shapes:
        for scales, mode in session.pairings:
            yield from _rows(session, shape, scales, mode)


def _rows(session: Session, shape: Shape, scales: str, mode: str) -> Iterator[Row]:
    problem = [shape.m, shape.n, shape.k, scales, mode, session.dtype, session.seed]
    results: dict[str, list[dict[str, Any]]] = {case: [] for case in _CASES}
    for _ in range(_REPEATS):
        with tempfile.TemporaryDirectory(prefix="fp8rt-") as cache:
            for case in _CASES:
                results[case].append(_in_new_process([session.device.label, cache, *problem]))
    for case, runs in results.items():
        row = Row(shape, str(shape), scales, mode, case, config=runs[0]["config"])
        row.notes.append("{compiled} kernels compiled, {cached} from the cache".format(**runs[0]))
        row.failure = next((each["failure"] for each in runs if "failure" in each), "")
        if not row.failure:
            row.seconds[OURS] = statistics.median(each["seconds"] for each in runs)
            row.errors[OURS] = max(each["error"] for each in runs)
        yield row


def _in_new_process(arguments: list[object]) -> dict[str, Any]:
    done = subprocess.run(
        [sys.executable, "-m", __name__, json.dumps(arguments)],
        # NVRTC has a cache of its own, which would make an empty one of ours look quick.
        env=os.environ | {"CUDA_CACHE_DISABLE": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode != 0:
        cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise CommandError(f"the timed process failed: {cause}")
    result: dict[str, Any] = json.loads(done.stdout)
    return result


def _first_matmul(
    label: str, cache: str, m: int, n: int, k: int, scales: str, mode: str, dtype: str, seed: int
) -> dict[str, Any]:
    device, shape = Device(label, cache, ignore_tuning=True), Shape(m, n, k)
    session = Session(device, None, NumpyArrays(device), [OURS], [], [], dtype, 0, seed)
    operands = session.operands(shape)
    operands.copies = 1
    call, row = Matmul.laid_out(shape, scales, mode, dtype), Row(shape, str(shape), scales, mode)
    contender = matmul.ours(session, device, operands, row, call)
    contender.poison()
    device.synchronize()
    start = time.perf_counter()
    contender.calls[0]()
    device.synchronize()
    result: dict[str, Any] = {"seconds": time.perf_counter() - start}
    info = device.context.info
    result["compiled"], result["cached"] = info.kernels_compiled, info.kernels_from_cache
    result["config"] = device.explain(call)
    try:
        result["error"] = contender.check()
    except WrongAnswerError as wrong:
        result["failure"] = f"wrong answer from {OURS}: {wrong}"
    return result


if __name__ == "__main__":
    try:
        print(json.dumps(_first_matmul(*json.loads(sys.argv[1]))))
    except Error as failure:
        sys.exit(" ".join(str(failure).split()))
