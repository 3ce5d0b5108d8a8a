"""Measures how time and memory grow with ten times the work. Both should grow tenfold at most.

Each size runs in a process of its own. Time is that process's CPU time, and memory its peak.
The exit status is 1 if either grows far more than the work does.
"""

from __future__ import annotations

import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import fp8rt
from fp8rt import placeholder

Work = Callable[[], object]

# Caches and doubling containers account for up to twice the work's growth. A square gives 100.
MOST_GROWTH = 20
# Below this a peak says more of the allocator than of the work.
LEAST_MEBIBYTES = 2


def layer_rows(rows: int) -> Work:
    layer, weight = fp8rt.Linear("block"), np.ones((512, 1024), np.float32)
    x = np.ones((rows, 1024), np.float32)
    return lambda: layer.backward(*layer.forward(x, weight))


def matmul_depth(depth: int) -> Work:
    a = fp8rt.quantize(np.ones((256, depth), np.float16))
    return lambda: fp8rt.matmul(a, a.T)


def scalers_in_a_group(count: int) -> Work:
    return lambda: fp8rt.Group([fp8rt.Scaler.delayed(history=16) for _ in range(count)]).update()


def steps_of_history(steps: int) -> Work:
    def work() -> None:
        scaler = fp8rt.Scaler.delayed(history=steps)
        for _ in range(100):
            fp8rt.update([scaler])
            scaler.restore(scaler.save())

    return work


def live_arrays(count: int) -> Work:
    return lambda: [fp8rt.Array.empty((4, 4), "float32") for _ in range(count)]


def calls_in_a_graph(count: int) -> Work:
    x, out = fp8rt.Array.empty((4, 4), "float32"), fp8rt.Array.empty((1, 1), "float32")

    def work() -> None:
        with fp8rt.Graph(fp8rt.Stream()) as graph:
            for _ in range(count):
                fp8rt.amax(x, out=out)
        graph.launch()

    return work


def shapes_in_a_plan(count: int) -> Work:
    def work() -> object:
        plan = fp8rt.Plan(fp8rt.Context(offline="sm_90"))
        for index in range(count):
            a, w = (placeholder((rows, 4096), "e4m3fn") for rows in (index + 1, 4096))
            plan.matmul(a, w.T)
        return plan.explain(), plan.workspace_bytes

    return work


def files_in_a_cache(count: int) -> Work:
    """The files are empty, so they are listed, opened and found damaged."""

    def work() -> None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernels").mkdir(mode=0o700)
            for index in range(count):
                Path(folder, "kernels", f"{index:016x}-{0:016x}.kernel").touch(mode=0o600)
            fp8rt.cache_entries(folder)
            fp8rt.clear_cache(folder)

    return work


USUAL: dict[Callable[[int], Work], int] = {
    layer_rows: 4096,
    matmul_depth: 16384,
    scalers_in_a_group: 3000,
    steps_of_history: 100_000,
    live_arrays: 20_000,
    calls_in_a_graph: 10_000,
    shapes_in_a_plan: 500,
    files_in_a_cache: 2500,
}


def measure(case: Callable[[int], Work], size: int) -> tuple[float, float]:
    """Seconds, and the mebibytes that the peak grows by."""
    fp8rt.Context.current("cpu")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    work = case(size)
    start = time.process_time()
    work()
    seconds = time.process_time() - start
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def main() -> None:
    os.environ["FP8RT_DEVICE"] = "cpu"
    outgrown = []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for case, size in USUAL.items():
            usual, tenfold = (pool.apply(measure, (case, each)) for each in (size, 10 * size))
            print(
                f"{case.__name__:20} {size:7}: {usual[0]:6.3f} s, {usual[1]:5.1f} MiB;",
                f"tenfold: {tenfold[0]:6.3f} s ({tenfold[0] / usual[0]:4.1f}x),",
                f"{tenfold[1]:.1f} MiB",
            )
            growth = max(tenfold[0] / usual[0], tenfold[1] / max(usual[1], LEAST_MEBIBYTES))
            if growth > MOST_GROWTH:
                outgrown.append(case.__name__)
    if outgrown:
        raise SystemExit(f"grew more than {MOST_GROWTH} times: {', '.join(outgrown)}")


if __name__ == "__main__":
    main()
