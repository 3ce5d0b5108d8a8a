"""Draws a report's records, from a run or from its saved JSON."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, NullFormatter

from ..files import replacing
from ..text import one_line
from .rows import OURS

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
_MARKERS = "osD^vP"
_MAX_INCHES = 100

# Text stays text and identifiers repeat, so an SVG is small, and equal results draw equal files.
_SVG_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "fp8rt"}
_TIME = f"{OURS}_us"

Record = dict[str, Any]


def draw(path: Path, kind: str, device: str, records: list[Record]) -> None:
    gains = [record for record in records if kind == "step" and record["over_bf16"]]
    figure = _gains_by_size(gains) if gains else _dots(kind, records)
    figure.suptitle(f"fp8rt {one_line(kind)} on {one_line(device)}", parse_math=False)
    metadata = {"Date": None} if path.suffix.lower() == ".svg" else None
    with replacing(path) as draft, matplotlib.rc_context(_SVG_STYLE):  # type: ignore[arg-type]
        figure.savefig(draft, dpi=130, metadata=metadata)


def _style(index: int) -> dict[str, Any]:
    marker, colour = _MARKERS[index % len(_MARKERS)], _COLOURS[index % len(_COLOURS)]
    return {"marker": marker, "color": colour, "markersize": 5}


def _gains_by_size(records: list[Record]) -> Figure:
    """A panel for each recipe, with a line over the tokens for each size of weight."""
    points: dict[tuple[str, tuple[int, int]], list[tuple[int, float]]] = {}
    for record in records:
        m, n, k = map(int, record["shape"].split("x"))
        points.setdefault((record["case"], (n, k)), []).append((m, record["over_bf16"]))
    recipes = list(dict.fromkeys(recipe for recipe, _ in points))
    weights = sorted({weight for _, weight in points})
    figure = Figure((max(3 * len(recipes), 5) + 2, 3.6), layout="constrained")
    axes = figure.subplots(1, len(recipes), sharex=True, sharey=True, squeeze=False)[0]
    lines = {}
    for axis, recipe in zip(axes, recipes, strict=True):
        for index, weight in enumerate(weights):
            if line := sorted(points.get((recipe, weight), [])):
                (lines[weight],) = axis.plot(*zip(*line, strict=True), **_style(index))
        axis.axhline(1, color="0.3", linewidth=1)
        axis.set_xscale("log", base=2)
        axis.xaxis.set_major_formatter(FormatStrFormatter("%d"))
        axis.set_title(one_line(recipe), parse_math=False)
        axis.set_xlabel("tokens")
        axis.grid(color="0.9")
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("speedup over bfloat16")
    axes[0].set_ylim(bottom=0)
    names = [f"weight {n}x{k}" for n, k in lines]
    figure.legend(lines.values(), names, loc="outside right center", frameon=False)
    return figure


def _panels(kind: str, records: list[Record]) -> list[tuple[str, str, bool]]:
    """Each panel's title, the key of its measure, and whether that is a ratio."""
    if kind in ("startup", "update", "host"):
        panels = [("microseconds", _TIME, False)]
    else:
        panels = [("TB/s", "tbps", False) if kind == "quantize" else ("TFLOP/s", "tflops", False)]
    if kind == "padding":
        return [*panels, ("time over the aligned shape's", "cost", True)]
    if kind == "quantize":
        panels.append(("time over the static cast's", "cost", True))
    if any(record["speedup"] for record in records):
        panels.append(("speedup over the fastest peer", "speedup", True))
    return panels


def _dots(kind: str, records: list[Record]) -> Figure:
    """A row of dots for each shape, and a colour for each series."""
    places: dict[tuple[str, str, str], int] = {}
    series: dict[str, list[tuple[int, Record]]] = {}
    for record in records:
        # Padding's ragged cases follow their aligned one, and share its row.
        if kind != "padding" or record["case"] == "aligned" or not places:
            place = places.setdefault((record["set"], record["name"], record["shape"]), len(places))
        name = " ".join(filter(None, (record["scales"], record["mode"], record["case"])))
        series.setdefault(name or kind, []).append((place, record))
    panels = _panels(kind, records)
    height = 1.8 + len(places) * (0.25 + 0.04 * len(series))
    figure = Figure((3 + 4 * len(panels), min(height, _MAX_INCHES)), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axis, (title, key, is_ratio) in zip(axes, panels, strict=True):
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
        if is_ratio:
            axis.axvline(1, color="0.3", linewidth=1)
        elif kind == "startup":
            axis.set_xscale("log")
            axis.xaxis.set_major_formatter(FormatStrFormatter("%.0f"))
            axis.xaxis.set_minor_formatter(NullFormatter())
        else:
            axis.set_xlim(0, axis.get_xlim()[1] * 1.05)
        axis.set_xlabel(title)
        axis.grid(axis="x", color="0.85")
        axis.spines[["top", "right"]].set_visible(False)
    # A dollar sign in a name is not the start of a formula.
    labels = [one_line(f"{name[:30]} {shape}").strip() for _, name, shape in places]
    axes[0].set_yticks(range(len(places)), labels, parse_math=False)
    axes[0].set_ylim(len(places) - 0.5, -0.5)
    handles, names = axes[0].get_legend_handles_labels()
    figure.legend(handles, names, loc="outside lower center", ncols=3, frameon=False)
    return figure
