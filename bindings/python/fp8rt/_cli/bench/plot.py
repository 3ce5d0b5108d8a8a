"""Draws a report's records, from a run or from its saved JSON."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, NullFormatter

from ..output import one_line, replacing
from .results import OURS

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
_MARKERS = "osD^vP"
_MAX_INCHES = 100

# Text stays text and identifiers repeat, so an SVG is small, and equal results draw equal files.
_SVG_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "fp8rt"}
_TIME = f"{OURS}_us"
# The axis of each measure. Those that are not in `_AMOUNTS` are ratios.
_AXES = {
    _TIME: "microseconds",
    "tflops": "TFLOP/s",
    "tbps": "TB/s",
    "cost": "time over the baseline's",
    "speedup": "speedup over the fastest peer",
    "over_bf16": "speedup over bfloat16",
    "invariant_cost": "batch-invariant time over the default's",
    "slowdown": "time beside held SMs over time alone",
}
_AMOUNTS = ("tflops", "tbps", _TIME)

Record = dict[str, Any]


def draw(path: Path, kind: str, device: str, records: list[Record]) -> None:
    found = [key for key in _AXES if any(record.get(key) for record in records)]
    amount = next(key for key in _AMOUNTS if key in found and (kind != "update" or key == _TIME))
    ratios = [key for key in found if key not in _AMOUNTS]
    if kind == "sweep":
        figure = _lines_over_m(ratios or [amount], records)
    elif kind == "step" and "over_bf16" in ratios:
        figure = _lines_over_m(["over_bf16"], records)
    else:
        figure = _dots(kind, [amount, *ratios], records)
    figure.suptitle(f"fp8rt {one_line(kind)} on {one_line(device)}", parse_math=False)
    metadata = {"Date": None} if path.suffix.lower() == ".svg" else None
    with replacing(path) as draft, matplotlib.rc_context(_SVG_STYLE):  # type: ignore[arg-type]
        figure.savefig(draft, dpi=130, metadata=metadata)


def _style(index: int) -> dict[str, Any]:
    marker, colour = _MARKERS[index % len(_MARKERS)], _COLOURS[index % len(_COLOURS)]
    return {"marker": marker, "color": colour, "markersize": 5}


def _series(record: Record) -> str:
    return one_line(" ".join(filter(None, (record["scales"], record["mode"], record["case"]))))


def _lines_over_m(measures: list[str], records: list[Record]) -> Figure:
    """A panel for each measure and series, with a line over the tokens for each weight."""
    points: dict[tuple[str, tuple[int, int]], dict[int, Record]] = {}
    for record in records:
        m, n, k = map(int, record["shape"].split("x"))
        points.setdefault((_series(record), (n, k)), {})[m] = record
    series = list(dict.fromkeys(name for name, _ in points))
    weights = sorted({weight for _, weight in points})
    figure = Figure((max(3 * len(series), 5) + 2, 3.6 * len(measures)), layout="constrained")
    grid = figure.subplots(len(measures), len(series), sharex=True, sharey="row", squeeze=False)
    lines = {}
    for axes, key in zip(grid, measures, strict=True):
        for axis, name in zip(axes, series, strict=True):
            for index, weight in enumerate(weights):
                line = sorted(points.get((name, weight), {}).items())
                if values := [(m, record[key]) for m, record in line if record[key]]:
                    (lines[weight],) = axis.plot(*zip(*values, strict=True), **_style(index))
            if key not in _AMOUNTS:
                axis.axhline(1, color="0.3", linewidth=1)
            axis.set_xscale("log", base=2)
            axis.xaxis.set_major_formatter(FormatStrFormatter("%d"))
            axis.set_title(name, parse_math=False)
            axis.set_xlabel("tokens")
            axis.grid(color="0.9")
            axis.spines[["top", "right"]].set_visible(False)
        axes[0].set_ylabel(_AXES[key])
        axes[0].set_ylim(bottom=0)
    names = [f"weight {n}x{k}" for n, k in lines]
    figure.legend(lines.values(), names, loc="outside right center", frameon=False)
    return figure


def _dots(kind: str, measures: list[str], records: list[Record]) -> Figure:
    """A row of dots for each shape, and a colour for each series."""
    places: dict[tuple[str, str, str], int] = {}
    series: dict[str, list[tuple[int, Record]]] = {}
    for record in records:
        # Padding's ragged cases follow their aligned one, and share its row.
        if kind != "padding" or record["case"] == "aligned" or not places:
            place = places.setdefault((record["set"], record["name"], record["shape"]), len(places))
        series.setdefault(_series(record) or kind, []).append((place, record))
    height = 1.8 + len(places) * (0.25 + 0.04 * len(series))
    figure = Figure((3 + 4 * len(measures), min(height, _MAX_INCHES)), layout="constrained")
    axes = figure.subplots(1, len(measures), sharey=True, squeeze=False)[0]
    for axis, key in zip(axes, measures, strict=True):
        for index, (name, members) in enumerate(series.items()):
            shift = 0.6 * ((index + 0.5) / len(series) - 0.5)
            axis.plot(
                [record[key] for _, record in members if record[key]],
                [place + shift for place, record in members if record[key]],
                linestyle="none",
                label=name,
                **_style(index),
            )
        for place in range(0, len(places), 2):
            axis.axhspan(place - 0.5, place + 0.5, color="0.95", zorder=0)
        if key not in _AMOUNTS:
            axis.axvline(1, color="0.3", linewidth=1)
        elif kind == "startup":
            axis.set_xscale("log")
            axis.xaxis.set_major_formatter(FormatStrFormatter("%.0f"))
            axis.xaxis.set_minor_formatter(NullFormatter())
        else:
            axis.set_xlim(0, axis.get_xlim()[1] * 1.05)
        axis.set_xlabel(_AXES[key])
        axis.grid(axis="x", color="0.85")
        axis.spines[["top", "right"]].set_visible(False)
    # A dollar sign in a name is not the start of a formula.
    labels = [one_line(f"{name[:30]} {shape}").strip() for _, name, shape in places]
    axes[0].set_yticks(range(len(places)), labels, parse_math=False)
    axes[0].set_ylim(len(places) - 0.5, -0.5)
    handles, names = axes[0].get_legend_handles_labels()
    figure.legend(handles, names, loc="outside lower center", ncols=3, frameon=False)
    return figure
