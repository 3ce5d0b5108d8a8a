"""fp8rt bench: the run from set-up to report."""

import argparse
import importlib
import importlib.util
import json
import platform
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from ... import Context, __version__, describe_system
from .. import options as shared
from ..output import CommandError, check_output, first_line, warn
from ..problems import Shape
from ..shapes import over_batch_sizes, resolve
from .backends import Backend, NumpyBackend, TorchBackend
from .grouped import SKEW
from .kinds import KINDS, add_kind
from .reference import checked_rows
from .report import Report
from .results import BF16, BF16_BUSY, BUSY, INVARIANT, OURS, TUNED
from .runner import Runner
from .timing import ROTATE_BYTES


def add_to(commands: shared.Commands) -> None:
    summary = "check and time an operation"
    bench = commands.add_parser("bench", help=summary, description=summary)
    kinds = bench.add_subparsers(required=True, metavar="KIND")
    for name in KINDS:
        add_kind(kinds, name, run)
    parser = shared.add_command(kinds, "plot", "draw the results of an earlier run", _plot_saved)
    parser.add_argument("results", type=Path, help="a .json file that -o saved")
    parser.add_argument("picture", type=Path, help="the .png, .svg or .pdf file to draw")


def run(options: argparse.Namespace) -> None:
    shapes = _shapes(options, options.shapes)
    for shape in shapes:
        if bool(shape.experts) != (options.kind == "grouped"):
            raise CommandError(
                f"{shape} has {shape.experts or 'no'} groups, but bench grouped takes GxMxNxK, "
                "moe or moe-random, and the other kinds do not"
            )
    for path in options.output:
        check_output(path, (".csv", ".json"), options.shapes)
    if options.plot:
        _check_plot(options.plot, options.shapes)
    with Context(options.device, cache_dir=options.cache_dir, ignore_tuning=True) as context:
        runner, kind = _open(options, context), KINDS[options.kind]
        defaults = kind.on_gpu if runner.backend.is_gpu else kind.on_cpu
        with runner.backend.stream:
            _measure(runner, shapes or _shapes(options, defaults.split()))


def _shapes(options: argparse.Namespace, words: list[str]) -> list[Shape]:
    if options.kind in ("quantize", "fused", "update"):
        return resolve(words, options.seed, options.count, lambda m, k: [Shape(m, 1, k)])
    weight = partial(over_batch_sizes, seed=options.seed) if options.kind == "sweep" else None
    return resolve(words, options.seed, options.count, weight)


def _measure(runner: Runner, shapes: list[Shape]) -> None:
    options, about, complete = runner.options, _about(runner), False
    columns = (
        [OURS, BUSY, BF16, BF16_BUSY]
        if options.kind == "overlap"
        else [*runner.contexts, *runner.peers]
    )
    report = Report(about, columns, options, shapes)
    try:
        for row in KINDS[options.kind].run(runner, shapes):
            report.add(row)
        complete = True
    except RuntimeError as error:
        if not isinstance(runner.backend, TorchBackend):
            raise
        raise CommandError(f"PyTorch failed: {first_line(error)}") from None
    finally:
        report.finish(complete)
        if options.plot and any(OURS in row.seconds for row in report.rows):
            from .plot import draw

            draw(options.plot, options.kind, about["device"]["name"], report.records)
    if failed := [row for row in report.rows if row.failure]:
        first = f"{failed[0]}: {failed[0].failure}"
        raise CommandError(f"{len(failed)} of {len(report.rows)} rows failed, first {first}")


def _plot_saved(options: argparse.Namespace) -> None:
    _check_plot(options.picture, [])
    from .plot import draw

    try:
        saved = json.loads(options.results.read_bytes())
        if not any(record[f"{OURS}_us"] for record in saved["rows"]):
            raise CommandError(f"{options.results} has no timed row to draw")
        draw(options.picture, saved["kind"], saved["device"]["name"], saved["rows"])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise CommandError(f"{options.results} is not JSON from fp8rt bench: {cause}") from None


def _check_plot(path: Path, inputs: list[str]) -> None:
    check_output(path, (".png", ".svg", ".pdf"), inputs)
    if importlib.util.find_spec("matplotlib") is None:
        raise CommandError("a plot needs matplotlib: pip install matplotlib")


def _torch_backend(device: str) -> TorchBackend:
    try:
        torch = importlib.import_module("torch")
    except (ImportError, OSError) as error:
        raise CommandError(f"PyTorch cannot be imported: {error}") from None
    if device != "cpu" and not torch.cuda.is_available():
        raise CommandError(f"PyTorch {torch.__version__} cannot use {device}")
    return TorchBackend(device, torch)


def _peers_and_backend(options: argparse.Namespace, device: str) -> tuple[list[str], Backend]:
    is_gpu = device != "cpu"
    on_cpu = "numpy" if "numpy" in KINDS[options.kind].peers else "none"
    peers = options.peers or ("torch" if is_gpu or options.bf16 else on_cpu)
    if peers == "numpy" and is_gpu:
        raise CommandError(f"--peers numpy is for the CPU, but the device is {device}")
    if options.bf16 and peers != "torch":
        raise CommandError(f"--bf16 times PyTorch, but --peers is {peers}")
    has_bf16 = options.bf16 or options.kind in ("step", "grouped")
    names = {
        "torch": ["torch", BF16] if has_bf16 else ["torch"],
        "bf16": [BF16],
        "numpy": ["ml_dtypes"] if options.kind == "quantize" else ["numpy", "ml_dtypes"],
        "none": [],
    }[peers]
    needs_torch = peers in ("torch", "bf16")
    # Even without peers, PyTorch checks large matrices far sooner, and lends calls their workspace.
    if needs_torch or (is_gpu and options.kind not in ("update", "startup")):
        try:
            return names, _torch_backend(device)
        except CommandError as absence:
            if needs_torch and (options.peers or options.bf16):
                raise
            if needs_torch:
                warn(f"{absence}, so there is no peer")
            names = []
    return names, NumpyBackend(device)


def _open(options: argparse.Namespace, context: Context) -> Runner:
    """Also fills in the defaults that depend on the device."""
    device, is_gpu = context.device, context.device != "cpu"
    if (options.tuned or options.config) and not is_gpu:
        raise CommandError("--tuned and --config are for GPUs: the CPU has no configurations")
    if options.compile_limit is not None and not options.workers:
        raise CommandError("--compile-limit stops the workers, but --workers is 0")
    options.dtype = options.dtype or ("bfloat16" if is_gpu else "float32")
    if options.time is None:
        options.time = KINDS[options.kind].milliseconds if is_gpu else 500
    contexts, another = {OURS: context}, partial(Context, device, cache_dir=options.cache_dir)
    if options.tuned:
        contexts[TUNED] = another()
    if options.batch_invariant:
        contexts[INVARIANT] = another(ignore_tuning=True, batch_invariant=True)
    peers, backend = _peers_and_backend(options, device)
    return Runner(options, backend, contexts, peers)


def _about(runner: Runner) -> dict[str, Any]:
    options, backend, info = runner.options, runner.backend, runner.contexts[OURS].info
    kind = options.kind
    versions = {"fp8rt": __version__, "python": platform.python_version(), "numpy": np.__version__}
    if "ml_dtypes" in runner.peers:
        versions["ml_dtypes"] = ml_dtypes.__version__
    if isinstance(backend, TorchBackend):
        versions["torch"] = str(backend.xp.__version__)
    method: dict[str, Any] = {
        "data": "normal"
        if kind in ("quantize", "fused", "step", "overlap", "host")
        else "normal, as e4m3fn",
        "dtype": options.dtype,
        "seed": options.seed,
        "error": f"relative, against float64, on up to {checked_rows(backend)} rows and both ends",
    }
    if kind == "update":
        method = {"data": "uniform", "seed": options.seed, "error": "none: states must be exact"}
    if kind == "grouped":
        method["data"] = f"normal; experts' shares of the rows are log-normal, with sigma {SKEW}"
        method["error"] = "relative, against float64, on sampled rows of the worst group"
    if kind == "overlap":
        method["held_sms"] = options.sms
    if kind == "host":
        method["timing"] = "median wall time until a call returns, contenders taking turns"
    elif kind == "startup":
        method["timing"] = "median wall time of the first call and its wait, over fresh processes"
    else:
        clock = "graph replays between events" if backend.is_gpu else "batches by the wall clock"
        method["timing"] = f"median of {clock}, contenders taking turns in alternating order"
        method["milliseconds"] = options.time
        method["rotated_bytes"] = ROTATE_BYTES
    return {
        "kind": kind,
        "date": datetime.now().astimezone().isoformat(timespec="seconds"),
        "device": {
            "name": info.name,
            "label": info.device,
            "architecture": info.architecture,
            "processors": info.processors,
            "system": describe_system(info.device, cache_dir=options.cache_dir).splitlines(),
        },
        "versions": versions,
        "method": method,
    }
