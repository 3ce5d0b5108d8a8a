"""The first matmul of a fresh process, with an empty kernel cache and with a warm one."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from ... import Context
from ..output import CommandError
from ..problems import Matmul, Shape, pairings
from . import matmul
from .backends import NumpyBackend
from .matmul_peers import Operands
from .reference import WrongAnswerError
from .results import OURS, Row
from .runner import Runner

_REPEATS = 3


def run(runner: Runner, shapes: list[Shape]) -> Iterator[Row]:
    matmul.check_fits(runner, shapes)
    for shape in shapes:
        for pair in pairings(runner.options.scales, runner.options.modes):
            yield from _rows(runner, shape, *pair)


def _rows(runner: Runner, shape: Shape, scales: str, mode: str) -> Iterator[Row]:
    dtype = runner.options.dtype
    problem = [shape.m, shape.n, shape.k, scales, mode, dtype, runner.options.seed]
    results: dict[str, list[dict[str, Any]]] = {"empty": [], "warm": []}
    for _ in range(_REPEATS):
        with tempfile.TemporaryDirectory(prefix="fp8rt-") as cache:
            for runs in results.values():
                runs.append(_in_new_process([runner.backend.device, cache, *problem]))
    for case, runs in results.items():
        row = Row(shape, str(shape), scales, mode, case)
        row.configs[OURS] = runner.explain(
            Matmul.of(shape, scales, mode, dtype).with_dense_operands()
        )
        row.notes.append(runs[0]["note"])
        row.failure = next((each["failure"] for each in runs if "failure" in each), "")
        if not row.failure:
            row.seconds[OURS] = statistics.median(each["seconds"] for each in runs)
            row.errors[OURS] = max(each["error"] for each in runs)
        yield row


def _in_new_process(arguments: list[object]) -> Any:
    done = subprocess.run(
        [sys.executable, "-c", f"from {__name__} import first_matmul; first_matmul()"],
        # NVRTC has a cache of its own, which would make an empty one of ours look quick.
        env=os.environ | {"CUDA_CACHE_DISABLE": "1"},
        input=json.dumps(arguments),
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode != 0:
        cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise CommandError(f"the timed process failed: {cause}")
    return json.loads(done.stdout)


def first_matmul() -> None:
    """Reads a problem from standard input, and prints its result."""
    device, cache, m, n, k, scales, mode, dtype, seed = json.load(sys.stdin)
    with Context(device, cache_dir=cache, ignore_tuning=True) as context:
        backend, shape = NumpyBackend(device), Shape(m, n, k)
        runner = Runner(argparse.Namespace(dtype=dtype), backend, {OURS: context}, [])
        operands = Operands(backend, shape, seed)
        operands.copies = 1
        with backend.stream:
            # Packing the operands would launch a kernel, and load the compiler before the timing.
            inputs = operands.quantized(scales, dense=True)
            contender = matmul.ours(
                runner, OURS, Row(shape, "", scales, mode), operands, inputs
            ).contender
            contender.poison()
            start = time.perf_counter()
            contender.function(*inputs[0])
            backend.synchronize()
            result: dict[str, Any] = {"seconds": time.perf_counter() - start}
            compiled, cached = context.info.kernels_compiled, context.info.kernels_from_cache
            result["note"] = f"{compiled} kernels compiled, {cached} from the cache"
            try:
                result["error"] = contender.check()
            except WrongAnswerError as wrong:
                result["failure"] = f"wrong answer from {OURS}: {wrong}"
    print(json.dumps(result))
