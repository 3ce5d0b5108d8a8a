"""Shows and saves rows as they arrive, so that an interrupted run keeps them."""

from __future__ import annotations

import csv
import io
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..files import replacing
from ..problems import Shape
from ..text import aligned, one_line, spreadsheet_text
from .rows import BF16, OURS, PEERS, TUNED, Row, summarize


@dataclass(frozen=True)
class _Column:
    key: str
    title: str
    width: int
    number: str = ""

    def cell(self, value: object) -> str:
        if not self.number:
            return one_line(value).ljust(self.width)
        text = (
            "-" if value is None else value if isinstance(value, str) else f"{value:{self.number}}"
        )
        return text.rjust(self.width)


def _columns(kind: str, contenders: list[str], shapes: list[Shape], row: Row) -> list[_Column]:
    """The table's columns. Widths are fixed beforehand, since rows are printed one by one."""

    def words(key: str, texts: list[str]) -> list[_Column]:
        widest = max(len(one_line(text)) for text in texts)
        return [_Column(key, key, max(widest, len(key)))] if widest else []

    def number(key: str, title: str, form: str, width: int = 7) -> _Column:
        return _Column(key, title, max(width, len(title)), form)

    columns = words("set", [shape.group for shape in shapes])
    columns += words("name", [shape.name for shape in shapes])
    columns += words("shape", [str(shape) for shape in shapes])
    columns += [_Column("scales", "scales", 7)] if row.scales else []
    columns += [_Column("mode", "mode", 7)] if row.mode else []
    columns += [_Column("case", "case", 16 if kind == "padding" else 9)] if row.case else []
    for name in contenders:
        columns += [number(f"{name}_us", f"{name} us", ".2f" if kind == "quantize" else ".1f", 9)]
        if name == OURS:
            columns += [number("tflops", "TFLOP/s", ".4g")] if row.flops else []
            columns += [number("tbps", "TB/s", ".3g")] if row.traffic else []
        columns += [number(f"{name}_error", "error", ".1e")]
    if set(contenders) & set(PEERS):
        columns += [number("speedup", "speedup", ".3f")]
        columns += [number("tuned_speedup", "tuned", ".3f")] if TUNED in contenders else []
    columns += [number("over_bf16", "over bf16", ".3f")] if BF16 in contenders else []
    columns += [number("cost", "cost", ".3f", 6)] if kind in ("padding", "quantize") else []
    return columns + ([number("of_aligned", "of aligned", ".3f")] if kind == "quantize" else [])


class Report:
    def __init__(
        self,
        about: dict[str, Any],
        contenders: list[str],
        shapes: list[Shape],
        style: str,
        outputs: list[Path],
    ) -> None:
        self.about = about
        self.rows: list[Row] = []
        self._contenders = contenders
        self._shapes = shapes
        self._style = style
        self._outputs = outputs
        self._columns: list[_Column] = []

    @property
    def records(self) -> list[dict[str, Any]]:
        return [row.record(self._contenders) for row in self.rows]

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self._save(complete=False)
        if self._style == "table":
            self._print_row(row)
        elif self._style == "csv":
            print(self._csv([row], header=len(self.rows) == 1), end="", flush=True)

    def finish(self, complete: bool) -> None:
        if not self.rows:
            return
        self._save(complete)
        if self._style == "json":
            print(self._json(complete), end="")
        elif self._style == "table":
            self._print_summary()
        sys.stdout.flush()

    def _save(self, complete: bool) -> None:
        for path in self._outputs:
            is_json = path.suffix.lower() == ".json"
            text = self._json(complete) if is_json else self._csv(self.rows, header=True)
            with replacing(path) as draft:
                draft.write_text(text, encoding="utf-8", errors="replace")

    def _json(self, complete: bool) -> str:
        results = {"complete": complete, "rows": self.records, "summary": summarize(self.rows)}
        return json.dumps(self.about | results, indent=1) + "\n"

    def _csv(self, rows: list[Row], header: bool) -> str:
        def cell(value: object) -> object:
            if isinstance(value, float):
                return f"{value:.6g}"
            return spreadsheet_text(one_line(value)) if isinstance(value, str) else value

        device = {"device": self.about["device"]["name"]}
        records = [row.record(self._contenders) | device for row in rows]
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        if header:
            writer.writerow(records[0])
        writer.writerows(map(cell, record.values()) for record in records)
        return text.getvalue()

    def _print_row(self, row: Row) -> None:
        if not self._columns:
            self._columns = _columns(self.about["kind"], self._contenders, self._shapes, row)
            versions = ", ".join(" ".join(pair) for pair in self.about["versions"].items())
            print(f"{self.about['device']['name']}; {versions}")
            print(*(column.cell(column.title) for column in self._columns), "details", sep="  ")
        record = row.record(self._contenders)
        details = [row.failure and f"FAILED: {row.failure}", row.config]
        details += (
            [f"tuned: {row.tuned_config}"] if row.tuned_config not in ("", row.config) else []
        )
        cells = [column.cell(record[column.key]) for column in self._columns]
        cells.append(one_line("; ".join(filter(None, details + row.notes))))
        print("  ".join(cells).rstrip(), flush=True)

    def _print_summary(self) -> None:
        summary = summarize(self.rows)
        if not summary:
            return
        keys = [key for key in summary[0] if any(entry[key] for entry in summary)]

        def cell(value: object) -> object:
            return f"{value:.3f}" if isinstance(value, float) else "-" if value is None else value

        lines = [[cell(entry[key]) for key in keys] for entry in summary]
        print("\nSpeedup over the fastest peer" if "geomean" in keys else "\nSummary")
        print(aligned([[key.replace("_", " ") for key in keys], *lines]))
