"""fp8rt tune"""

import argparse
import signal
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from threading import Event
from typing import Literal

from tqdm import tqdm

from .. import Context, Plan, TuneProgress, TuneResult, cache_entries
from . import options as shared
from .output import CommandError, check_cache_writable, count_of, one_line
from .problems import ITEM_BYTES, Layout, Matmul, Quantize, pairings, plan_of
from .shapes import grouped_problems, resolve

Space = Literal["default", "exhaustive"]
_QUANTIZINGS = ("dynamic", "dynamic+T", "delayed", "delayed+T")
_DROPS = {
    "dropped_k_block": "K block too short",
    "dropped_transfer": "tile too large for TMA",
    "dropped_shared_memory": "too much shared memory",
    "dropped_registers": "too many registers",
    "dropped_unsuited": "unsuited to the problem",
}


def add_to(commands: shared.Commands) -> None:
    summary = "time a GPU's configurations and store the winners"
    parser = shared.add_command(commands, "tune", summary, run)
    shared.add_shapes(parser, required=True)
    shared.add_scales(parser, ["tensor", "row"])
    shared.add_modes(parser, ["default"])
    shared.add_epilogues(parser, ["plain"])
    shared.add_grouped(parser)
    shared.add_formats(parser, [("e4m3fn", "e4m3fn")])
    shared.add_list(parser, "--out-dtypes", ITEM_BYTES, ["bfloat16"], "of the product")
    summary = "also tunes these ways to quantize both operands; +T adds the transposed output"
    shared.add_list(parser, "--quantize", _QUANTIZINGS, [], summary)
    shared.add_list(parser, "--in-dtypes", ITEM_BYTES, ["bfloat16"], "of what is quantized")
    parser.add_argument(
        "--space",
        choices=("default", "exhaustive"),
        default="default",
        help="the likely configurations, or every valid one",
    )
    parser.add_argument("--verbose", action="store_true", help="list every candidate's time")
    shared.add_device(parser)


@contextmanager
def _interruption() -> Iterator[Event]:
    """The first Ctrl-C ends the search in good order, so that its result can still be shown."""
    asked = Event()

    def on_signal(*_: object) -> None:
        asked.set()
        signal.signal(signal.SIGINT, previous)

    previous = signal.signal(signal.SIGINT, on_signal)
    try:
        yield asked
    finally:
        signal.signal(signal.SIGINT, previous)


def run(options: argparse.Namespace) -> None:
    shapes = resolve(options.shapes, options.seed, options.count)
    pairs = pairings(options.scales, options.modes)
    outputs = product(options.out_dtypes, options.epilogues)
    grouped = grouped_problems(options, shapes, pairs, outputs, options.formats)
    shapes = [shape for shape in shapes if not shape.experts]
    check_cache_writable(options.cache_dir)
    context = Context(options.device, cache_dir=options.cache_dir)
    plans = {
        f"{shape} {scales} {mode} {':'.join(formats)} {dtype} {epilogue}": plan_of(
            context, Matmul.of(shape, scales, mode, dtype, formats).with_epilogue(epilogue)
        )
        for shape in shapes
        for scales, mode in pairs
        for formats in options.formats
        for dtype in options.out_dtypes
        for epilogue in options.epilogues
    }
    plans |= {
        f"{rows}x{shape.k} {way} {dtype} {format}": plan_of(
            context,
            Quantize(
                Layout(rows, shape.k, dtype),
                Layout(rows, shape.k, format),
                way.removesuffix("+T"),
                way.endswith("+T"),
            ),
        )
        for shape in shapes
        for formats in options.formats
        for rows, format in zip((shape.m, shape.n), formats, strict=True)
        for way in options.quantize
        for dtype in options.in_dtypes
    }
    plans |= {
        f"{it.shape} {it.call} {it.scales} {it.mode} {':'.join(it.formats)} {it.dtype} "
        f"{it.epilogue}": plan_of(context, it)
        for it in grouped
    }
    if not any(plan.configs(options.space) for plan in plans.values()):
        raise CommandError(
            f"nothing to tune: {context.device} has no configurations to choose from"
        )
    search_all(plans, options.space, options.verbose, options.cache_dir)


def search_all(plans: dict[str, Plan], space: Space, verbose: bool, cache_dir: str | None) -> None:
    gains, is_saving = [], False
    with _interruption() as interrupted:
        for title, plan in plans.items():
            start = time.perf_counter()
            result, steps = _search(title, plan, space, interrupted)
            print(f"{title} ({time.perf_counter() - start:.1f} s)")
            for line in describe(result, steps, verbose):
                print(f"  {line}", flush=True)
            for winner in _winners(plan):
                if not is_saving:
                    _check_saved(winner, cache_dir)
                    is_saving = True
                print(f"  stored    {winner}", flush=True)
            if interrupted.is_set():
                raise KeyboardInterrupt("interrupted; the best configurations so far are stored")
            if result.best_seconds and result.default_seconds:
                gains.append(result.default_seconds / result.best_seconds)
    if len(gains) > 1:
        mean = statistics.geometric_mean(gains)
        print(f"best over heuristic: {mean:.3f}x in geometric mean, at most {max(gains):.3f}x")


def _search(
    title: str, plan: Plan, space: Space, interrupted: Event
) -> tuple[TuneResult, list[TuneProgress]]:
    steps = []
    with tqdm(desc=title, unit="step", leave=False, disable=None) as bar:

        def on_step(step: TuneProgress) -> bool:
            bar.total = step.total
            bar.update(step.done - bar.n)
            if step.config:
                steps.append(step)
            return not interrupted.is_set()

        return plan.tune(space, progress=on_step), steps


def describe(result: TuneResult, steps: list[TuneProgress], verbose: bool) -> Iterator[str]:
    drops = {reason: count for key, reason in _DROPS.items() if (count := getattr(result, key))}
    yield (
        f"{count_of(result.timed, 'configuration')} timed, {result.rejected} rejected, "
        f"{sum(drops.values())} dropped before compiling"
    )
    yield from (f"dropped {count}: {reason}" for reason, count in drops.items())
    rejections = [step for step in steps if step.failure]
    if verbose:
        yield from (one_line(f"rejected {step.config}: {step.failure}") for step in rejections)
    else:
        reasons = Counter(one_line(step.failure)[:200] for step in rejections)
        yield from (f"rejected {count}: {reason}" for reason, count in reasons.most_common(5))
    if verbose:
        timed = sorted((step.seconds, step.config) for step in steps if step.seconds > 0)
        yield from (f"{seconds * 1e6:9.1f} us  {config}" for seconds, config in timed)
    if result.default_seconds:
        yield f"heuristic {result.default_seconds * 1e6:.1f} us"
    if result.best_seconds:
        gain = f" ({result.default_seconds / result.best_seconds:.3f}x)"
        yield f"best      {result.best_seconds * 1e6:.1f} us{gain * bool(result.default_seconds)}"


def _winners(plan: Plan) -> Iterator[str]:
    """The steps cannot tell: the finalists are timed again, and the quickest so far may lose."""
    for line in plan.explain().splitlines():
        if line.endswith(" (tuned)"):
            yield line.rpartition(" | ")[2].removesuffix(" (tuned)")


def _check_saved(winner: str, cache_dir: str | None) -> None:
    """The library keeps in memory what it cannot write, and this process is about to end."""
    saved = [entry for entry in cache_entries(cache_dir) if entry.is_tuning and not entry.damage]
    # Only the tile is compared: a stored line may leave the stages for each launch to choose.
    if not any(winner.partition(" ")[0] in entry.contents.split() for entry in saved):
        raise CommandError(
            f"the winner, {winner}, could not be stored in the cache; give --cache-dir a folder "
            "that only you can write to"
        )
