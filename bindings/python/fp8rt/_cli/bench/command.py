"""fp8rt bench: the run from set-up to report."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import json
import platform
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from ... import __version__, describe_system
from .. import options as shared
from ..files import check_output
from ..problems import CommandError, Shape, pairings
from ..shapes import resolve
from ..text import first_line, warn
from .arguments import KINDS, add_kind
from .arrays import Arrays, NumpyArrays, TorchArrays
from .device import Device
from .operands import ROTATE_BYTES
from .report import Report
from .rows import BF16, OURS, TUNED, Row
from .session import Session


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
    kind = KINDS[options.kind]

    def shapes_of(words: list[str]) -> list[Shape]:
        return resolve(words, options.seed, options.count, matrices=kind.matrices)

    shapes = shapes_of(options.shapes)
    _check_outputs(options)
    session = _open(options)
    shapes = shapes or shapes_of(kind.on_gpu if session.device.is_gpu else kind.on_cpu)
    about = _about(options.kind, session, options.cache_dir)
    report = Report(about, session.contenders, shapes, options.format, options.output)
    complete = False
    try:
        for row in _rows(options.kind, session, shapes):
            report.add(row)
        complete = True
    except RuntimeError as error:
        if not isinstance(session.arrays, TorchArrays):
            raise
        raise CommandError(f"PyTorch failed: {first_line(error)}") from None
    finally:
        report.finish(complete)
        if options.plot and any(OURS in row.seconds for row in report.rows):
            from .plot import draw

            draw(options.plot, options.kind, session.device.info.name, report.records)
    if failed := [row for row in report.rows if row.failure]:
        first = f"{failed[0].label} {failed[0].series}: {failed[0].failure}"
        raise CommandError(f"{len(failed)} of {len(report.rows)} rows failed, first {first}")


def _rows(kind: str, session: Session, shapes: list[Shape]) -> Iterator[Row]:
    # Startup's processes run its module as a script, which must not have been imported before.
    rows: Iterator[Row] = importlib.import_module(f".{kind}", __package__).run(session, shapes)
    return rows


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


def _check_outputs(options: argparse.Namespace) -> None:
    for path in options.output:
        check_output(path, (".csv", ".json"), options.shapes)
    if options.plot:
        _check_plot(options.plot, options.shapes)


def _check_plot(path: Path, inputs: list[str]) -> None:
    check_output(path, (".png", ".svg", ".pdf"), inputs)
    if importlib.util.find_spec("matplotlib") is None:
        raise CommandError("a plot needs matplotlib: pip install matplotlib")


def _torch(device: Device) -> Any:
    try:
        torch = importlib.import_module("torch")
    except (ImportError, OSError) as error:
        raise CommandError(f"PyTorch cannot be imported: {error}") from None
    if device.is_gpu and not torch.cuda.is_available():
        raise CommandError(f"PyTorch {torch.__version__} cannot use {device.label}")
    return torch


def _peers_and_arrays(options: argparse.Namespace, device: Device) -> tuple[list[str], Arrays]:
    on_cpu = "numpy" if "numpy" in KINDS[options.kind].peers else "none"
    peers = options.peers or ("torch" if device.is_gpu or options.bf16 else on_cpu)
    if peers == "numpy" and device.is_gpu:
        raise CommandError(f"--peers numpy is for the CPU, but the device is {device.label}")
    if options.bf16 and peers != "torch":
        raise CommandError(f"--bf16 times PyTorch, but --peers is {peers}")
    names = {
        "torch": ["torch", BF16] if options.bf16 or options.kind == "step" else ["torch"],
        "bf16": [BF16],
        "numpy": ["ml_dtypes"] if options.kind == "quantize" else ["numpy", "ml_dtypes"],
        "none": [],
    }[peers]
    needs_torch = peers in ("torch", "bf16")
    # These check every code of large matrices, which takes NumPy far longer than the timing takes.
    if needs_torch or (device.is_gpu and options.kind in ("quantize", "step")):
        try:
            return names, TorchArrays(device, _torch(device))
        except CommandError as absence:
            if needs_torch and (options.peers or options.bf16):
                raise
            if needs_torch:
                warn(f"{absence}, so there is no peer")
            names = []
    return names, NumpyArrays(device)


def _open(options: argparse.Namespace) -> Session:
    device = Device(options.device, options.cache_dir, ignore_tuning=True)
    if (options.tuned or options.config) and not device.is_gpu:
        raise CommandError("--tuned and --config are for GPUs: the CPU has no configurations")
    if options.compile_limit is not None and not options.workers:
        raise CommandError("--compile-limit stops the workers, but --workers is 0")
    peers, arrays = _peers_and_arrays(options, device)
    tuned = None
    if options.tuned:
        tuned = Device(device.label, options.cache_dir, ignore_tuning=False)
        tuned.stream = device.stream
    milliseconds = (40 if device.is_gpu else 500) if options.time is None else options.time
    return Session(
        device,
        tuned,
        arrays,
        contenders=[OURS, *[TUNED] * options.tuned, *peers],
        pairings=pairings(options.scales, options.modes),
        configs=options.config,
        dtype=options.dtype or ("bfloat16" if device.is_gpu else "float32"),
        budget=milliseconds / 1e3,
        seed=options.seed,
        cases=options.cases,
        compile_workers=options.workers,
        compile_limit=options.compile_limit,
    )


def _about(kind: str, session: Session, cache_dir: str | None) -> dict[str, Any]:
    device = session.device
    versions = {"fp8rt": __version__, "python": platform.python_version(), "numpy": np.__version__}
    if "ml_dtypes" in session.contenders:
        versions["ml_dtypes"] = ml_dtypes.__version__
    if isinstance(session.arrays, TorchArrays):
        versions["torch"] = str(session.arrays.torch.__version__)
    method: dict[str, Any] = {
        "data": "normal, as e4m3fn",
        "dtype": session.dtype,
        "seed": session.seed,
        "error": f"relative, against float64, on up to {session.checked_rows} rows and both ends",
    }
    if kind in ("quantize", "step", "host"):
        method["data"] = "normal"
    elif kind == "update":
        method = {"data": "uniform", "seed": session.seed, "error": "none: states must be exact"}
    if kind == "host":
        method["timing"] = "median wall time until a call returns, contenders taking turns"
    elif kind == "startup":
        method["timing"] = "median wall time of the first call and its wait, over fresh processes"
    else:
        clock = "graph replays between events" if device.is_gpu else "batches by the wall clock"
        method["timing"] = f"median of {clock}, contenders taking turns in alternating order"
        method["milliseconds"] = session.budget * 1e3
        method["rotated_bytes"] = ROTATE_BYTES
    return {
        "kind": kind,
        "date": datetime.now().astimezone().isoformat(timespec="seconds"),
        "device": {
            "name": device.info.name,
            "label": device.label,
            "architecture": device.info.architecture,
            "processors": device.info.processors,
            "system": describe_system(device.label, cache_dir=cache_dir).splitlines(),
        },
        "versions": versions,
        "method": method,
    }
