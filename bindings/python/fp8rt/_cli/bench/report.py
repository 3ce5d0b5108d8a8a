"""Shows and saves rows as they arrive, so that an interrupted run keeps them."""

import argparse
import csv
import io
import json
import sys
import textwrap
from typing import Any, NamedTuple

from ..output import aligned, one_line, replacing, spreadsheet_text
from ..problems import Shape
from .results import ALIGNED, BASELINE, OURS, RATIOS, Row, summarize

WIDTH = 120
_NAME_WIDTH = 17


class _Column(NamedTuple):
    key: str
    title: str
    width: int
    # A number's format. Without one, the column holds text.
    form: str = ""

    def cell(self, value: Any) -> str:
        if not self.form:
            return _clipped(value, self.width).ljust(self.width)
        text = "-" if value is None else f"{value:{self.form}}"
        return (text if len(text) <= self.width else f"{value:.1e}").rjust(self.width)


def _clipped(text: str, width: int) -> str:
    text = one_line(text)
    return text if len(text) <= width else text[: width - 3] + "..."


def _print_wrapped(text: str, indent: str = "") -> None:
    print(
        textwrap.fill(one_line(text), WIDTH, initial_indent=indent, subsequent_indent=indent + "  ")
    )


class Report:
    def __init__(
        self,
        about: dict[str, Any],
        contenders: list[str],
        options: argparse.Namespace,
        shapes: list[Shape],
    ) -> None:
        """`shapes` set the widths of columns, since rows are printed one by one."""
        self.rows: list[Row] = []
        self._about, self._contenders, self._options = about, contenders, options
        self._shapes = shapes
        self._columns: list[_Column] = []

    @property
    def records(self) -> list[dict[str, Any]]:
        return [row.record(self._contenders) for row in self.rows]

    def add(self, row: Row) -> None:
        self.rows.append(row)
        self._save(complete=False)
        if self._options.format == "table":
            self._print_row(row)
        elif self._options.format == "csv":
            print(self._csv([row], header=len(self.rows) == 1), end="")
        sys.stdout.flush()

    def finish(self, complete: bool) -> None:
        if not self.rows:
            return
        self._save(complete)
        if self._options.format == "json":
            print(self._json(complete), end="")
        elif self._options.format == "table":
            self._print_summary()
        sys.stdout.flush()

    def _save(self, complete: bool) -> None:
        for path in self._options.output:
            is_json = path.suffix.lower() == ".json"
            text = self._json(complete) if is_json else self._csv(self.rows, header=True)
            with replacing(path) as draft:
                draft.write_text(text, encoding="utf-8", errors="replace")

    def _json(self, complete: bool) -> str:
        results = {"complete": complete, "rows": self.records, "summary": summarize(self.rows)}
        # With an indent the encoder is pure Python, too slow to run after each row of a sweep.
        return json.dumps(self._about | results, indent=1 if complete else None) + "\n"

    def _csv(self, rows: list[Row], header: bool) -> str:
        def cell(value: object) -> object:
            if isinstance(value, float):
                return f"{value:.6g}"
            return spreadsheet_text(one_line(value)) if isinstance(value, str) else value

        device = {"device": self._about["device"]["name"]}
        records = [row.record(self._contenders) | device for row in rows]
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        if header:
            writer.writerow(records[0])
        writer.writerows(map(cell, record.values()) for record in records)
        return text.getvalue()

    def _choose_columns(self, row: Row) -> list[_Column]:
        """Those that fit. The files have the rest."""

        def number(key: str, title: str, form: str, width: int = 7) -> _Column:
            return _Column(key, title, max(width, len(title)), form)

        kind = self._about["kind"]
        widths = {
            "name": min(max(len(one_line(each.name)) for each in self._shapes), _NAME_WIDTH),
            # Rounded up, N and K can each gain a digit.
            "shape": max(len(str(each)) for each in self._shapes) + 2 * (kind == "padding"),
            "scales": 7 * bool(row.scales),
            "mode": max(7, *map(len, getattr(self._options, "modes", [""]))) * bool(row.mode),
            "case": {"padding": 16, "fused": 12}.get(kind, 9) * bool(row.case),
        }
        texts = [_Column(key, key, max(width, len(key))) for key, width in widths.items() if width]
        form = ".2f" if kind == "quantize" else ".1f"
        times = [
            number(f"{name}_us", f"{name.replace('_', ' ')} us", form, 9)
            for name in self._contenders
        ]
        extras = [number("tflops", "TFLOP/s", ".4g")] * bool(row.flops)
        extras += [number("tbps", "TB/s", ".3g")] * bool(row.traffic)
        extras += [number(f"{OURS}_error", "error", ".1e")]
        timed = {
            *self._contenders,
            *{"padding": [BASELINE], "fused": [BASELINE], "quantize": [BASELINE, ALIGNED]}.get(
                kind, []
            ),
        }
        ratios = [
            number(key, ratio.title, ".3f")
            for key, ratio in RATIOS.items()
            if ratio.under in timed and timed & set(ratio.over)
        ]
        columns, optional = [*texts, *times, *extras, *ratios], [*times[1:], *extras]
        while optional and sum(column.width + 2 for column in columns) - 2 > WIDTH:
            columns.remove(optional.pop())
        return columns

    def _print_row(self, row: Row) -> None:
        if not self._columns:
            self._columns = self._choose_columns(row)
            versions = ", ".join(" ".join(pair) for pair in self._about["versions"].items())
            _print_wrapped(f"{self._about['device']['name']}; {versions}")
            titles = (
                each.title.rjust(each.width) if each.form else each.cell(each.title)
                for each in self._columns
            )
            print(*titles, sep="  ")
        if len(self.rows) == 1 or self.rows[-2].shape.group != row.shape.group:
            _print_wrapped(f"{row.shape.group}:")
        record = row.record(self._contenders)
        print(*(column.cell(record[column.key]) for column in self._columns), sep="  ")
        details = [row.failure and f"FAILED: {row.failure}", "; ".join(row.notes)]
        if self._options.verbose or self._options.tuned or self._options.config or row.failure:
            details += [f"{name}: {config}" for name, config in row.configs.items()]
        for detail in filter(None, details):
            _print_wrapped(detail, "    ")

    def _print_summary(self) -> None:
        lines = [
            (
                _clipped(entry["set"], _NAME_WIDTH),
                " ".join(filter(None, (entry["scales"], entry["mode"], entry["case"]))),
                ratio.title,
                f"{entry[ratio.prefix + 'geomean']:.3f}",
                f"{entry[ratio.prefix + ratio.worst]:.3f}",
                entry[f"{ratio.prefix}{ratio.worst}_at"],
                f"{entry[ratio.prefix + 'compared']} of {entry['rows']}",
            )
            for ratio in RATIOS.values()
            for entry in summarize(self.rows)
            if entry[ratio.prefix + "compared"]
        ]
        if lines:
            print(
                "\n" + aligned([("set", "case", "ratio", "geomean", "worst", "at", "rows"), *lines])
            )
