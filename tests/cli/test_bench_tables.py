"""Tables with all the columns that a GPU's run can have."""

from argparse import Namespace

import pytest

from fp8rt._cli.bench.report import Report
from fp8rt._cli.bench.results import Row
from fp8rt._cli.problems import Shape


@pytest.mark.parametrize(
    ("kind", "contenders", "case", "titles"),
    [
        ("matmul", "tuned torch bf16", "heuristic", ["speedup", "tuned", "over bf16"]),
        ("matmul", "numpy ml_dtypes", "", ["speedup"]),
        ("sweep", "tuned invariant torch", "", ["speedup", "tuned", "invariant cost"]),
        ("padding", "torch", "ragged N+K dense", ["speedup", "cost"]),
        ("quantize", "tuned torch", "128x128+T", ["speedup", "cost", "of aligned"]),
        ("step", "tuned torch bf16", "delayed", ["speedup", "over bf16"]),
        ("overlap", "busy bf16 bf16_busy", "delayed", ["slowdown", "bf16 slowdown"]),
        ("host", "torch", "backward", ["speedup"]),
        ("update", "", "", []),
        ("startup", "", "empty", []),
    ],
)
@pytest.mark.parametrize(
    "shape",
    [Shape(8192, 28672, 4096), Shape(1, 2147482624, 1000000, "set " * 50, "name " * 50)],
    ids=str,
)
def test_every_table_fits_120_columns(capsys, kind, contenders, case, titles, shape):
    names = ["fp8rt", *contenders.split()]
    about = {"kind": kind, "device": {"name": "GPU " * 40}, "versions": {"torch": "2.11.0+cu130"}}
    report = Report(about, names, Namespace(format="table", output=[], verbose=True), [shape])
    series = (
        ("block1d", "default") if kind in ("matmul", "sweep", "padding", "startup") else ("", "")
    )
    for seconds in (3e-6, 5e3):
        row = Row(shape, str(shape), *series, case, shape.flops, 10**9)
        row.seconds = dict.fromkeys([*names, "baseline", "aligned"], 1e-3) | {"fp8rt": seconds}
        row.errors, row.configs = dict.fromkeys(names, 1e-3), dict.fromkeys(names, "tile=1 " * 40)
        row.notes, row.failure = ["x" * 200], "wrong " * 40
        report.add(row)
    report.finish(complete=True)
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 120
    header = next(line for line in lines if "fp8rt us" in line)
    assert all(title in header for title in titles)
    assert sum(str(shape) in line for line in lines) >= 2
