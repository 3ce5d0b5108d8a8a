import csv
import errno
import json
import math
from functools import partial
from pathlib import Path

import pytest

import fp8rt
from fp8rt._cli.bench import report

pytestmark = pytest.mark.usefixtures("few_copies")

MATMUL = "bench matmul --time 0"


def test_matmul_has_a_row_for_each_shape_scale_kind_and_mode(run):
    line = f"{MATMUL} 33x131x259 --scales tensor,row,block,block1d 1x16x16 --modes default,fast"
    result = run(line, "--format=json").json
    pairs = [(scales, mode) for scales in ("tensor", "row") for mode in ("default", "fast")]
    pairs += [("block", "default"), ("block1d", "default")]
    assert [(row["shape"], row["scales"], row["mode"]) for row in result["rows"]] == [
        (shape, *pair) for shape in ("33x131x259", "1x16x16") for pair in pairs
    ]
    for row in result["rows"]:
        assert max(row[f"{name}_error"] for name in ("fp8rt", "numpy", "ml_dtypes")) < 1e-5
        peer = min(row["numpy_us"], row["ml_dtypes_us"])
        assert row["speedup"] == pytest.approx(peer / row["fp8rt_us"])
        flops = 2 * math.prod(map(int, row["shape"].split("x")))
        assert row["tflops"] == pytest.approx(flops / row["fp8rt_us"] / 1e6)
        assert "matmul" in row["config"]
    assert (result["complete"], result["device"]["label"]) == (True, "cpu")
    assert len(result["summary"]) == len(pairs)


def test_weight_only_matmul_is_checked_and_timed(run):
    rows = run(f"{MATMUL} 3x131x259 --scales row,block --modes weight-only --format json").json[
        "rows"
    ]
    assert [row["mode"] for row in rows] == ["weight-only"] * 2
    for row in rows:
        assert max(row[f"{name}_error"] for name in ("fp8rt", "numpy", "ml_dtypes")) < 1e-5


def test_the_table_has_no_peer_columns_without_peers(run):
    _, header, group, row, *_ = run(
        f"{MATMUL} 3x5x7 --peers none --dtype bfloat16"
    ).out.splitlines()
    assert " ".join(header.split()) == "shape scales mode fp8rt us TFLOP/s TB/s error"
    assert (group, row.split()[:3]) == ("given:", ["3x5x7", "tensor", "default"])


def skips_the_last_row(calls, a, b, out, **options):
    fp8rt.matmul(a[:-1], b, out=out[:-1], **options)


def swaps_the_operands(calls, a, b, **options):
    fp8rt.matmul(b.T, a.T, **options)


def works_only_once(calls, a, b, **options):
    if not calls:
        calls.append(fp8rt.matmul(a, b, **options))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (skips_the_last_row, "fp8rt: some elements are unwritten"),
        (swaps_the_operands, "fp8rt: the relative error is"),
        (works_only_once, "fp8rt under timing: some elements are unwritten"),
    ],
)
def test_a_wrong_answer_gets_no_time_and_fails_the_run(run, monkeypatch, spoil, cause):
    monkeypatch.setattr("fp8rt._cli.bench.matmul.matmul", partial(spoil, []))
    outcome = run(f"{MATMUL} 200x200x64 --scales row --format json")
    assert f"wrong answer from {cause}" in outcome.refusal()
    (row,) = json.loads(outcome.out)["rows"]
    assert (row["fp8rt_us"], row["speedup"]) == (None, None)


def test_padding_compares_each_case_with_the_aligned_shape(run):
    rows = run("bench padding 8x50x64 --time 0 --peers none --format json").json["rows"]
    assert {row["case"]: row["shape"] for row in rows} == {
        "aligned": "8x64x64",
        "ragged N": "8x50x64",
        "ragged K": "8x64x59",
        "ragged N+K": "8x50x59",
        "ragged K dense": "8x64x59",
        "ragged N+K dense": "8x50x59",
    }
    for row in rows:
        assert row["cost"] == pytest.approx(row["fp8rt_us"] / rows[0]["fp8rt_us"])


def test_startup_runs_in_other_processes(run):
    rows = run("bench startup 8x8x8 --format json").json["rows"]
    assert [row["case"] for row in rows] == ["empty", "warm"]
    assert all(row["fp8rt_error"] < 1e-5 for row in rows)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("-o missing/rows.csv", "No such file"),
        ("-o rows.xlsx", "must end in .csv or .json"),
        ("-o shapes.csv", "the shapes come from that file"),
        ("-o shapes.csv/rows.csv", "Not a directory"),
        (f"-o {'x' * 300}.csv", "too long"),
        ("--plot missing/plot.png", "No such file"),
    ],
)
def test_a_bad_output_is_found_first_and_changes_nothing(run, option, cause):
    files = {"shapes.csv": "1,2,3\n", "old.json": "{}"}
    for name, text in files.items():
        Path(name).write_text(text)
    outcome = run(f"{MATMUL} shapes.csv -o old.json -o new.csv {option}")
    assert cause in outcome.refusal()
    assert outcome.out == ""
    assert {path.name: path.read_text() for path in Path().iterdir()} == files


def test_a_full_disk_leaves_the_earlier_results(run, monkeypatch):
    def fill_the_disk(path, text, **_):
        path.write_bytes(text[:5].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("rows.json").write_text("{}")
    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    assert "cannot write rows.json: No space" in run(f"{MATMUL} 1x1x1 -o rows.json").refusal()
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"rows.json": "{}"}


def test_an_output_keeps_its_link_and_its_permissions(run):
    Path("kept.csv").touch(0o600)
    Path("rows.csv").symlink_to("kept.csv")
    assert run(f"{MATMUL} 1x1x1 -o rows.csv").status == 0
    assert "1x1x1" in Path("kept.csv").read_text()
    assert Path("kept.csv").stat().st_mode & 0o777 == 0o600


def test_an_interrupted_run_keeps_its_rows(run, monkeypatch):
    add = report.Report.add

    def interrupt_the_third(self, row):
        if len(self.rows) == 2:
            assert len(Path("rows.csv").read_text().splitlines()) == 3
            raise KeyboardInterrupt
        add(self, row)

    monkeypatch.setattr(report.Report, "add", interrupt_the_third)
    outcome = run(f"{MATMUL} 1x1x1 2x2x2 3x3x3 -o rows.csv -o rows.json")
    assert "interrupted" in outcome.refusal(130)
    assert "geomean" in outcome.out
    result = json.loads(Path("rows.json").read_text())
    assert [row["shape"] for row in result["rows"]] == ["1x1x1", "2x2x2"]
    assert result["complete"] is False


def test_names_stay_text(run):
    pytest.importorskip("matplotlib")
    names = ["=1+1", r"$\oops$", 'a,"b"', "\x1b[2J"]
    Path("@set.json").write_text(json.dumps([{"name": name, "shape": "2x2x2"} for name in names]))
    outcome = run(f"{MATMUL} @set.json -o rows.csv --plot plot.svg")
    assert outcome.status == 0
    assert "\x1b" not in outcome.out
    rows = list(csv.DictReader(Path("rows.csv").read_text().splitlines()))
    assert [row["name"] for row in rows] == ["'=1+1", r"$\oops$", 'a,"b"', r"\x1b[2J"]
    assert rows[0]["set"] == "'@set"
    assert r"$\oops$ 2x2x2" in Path("plot.svg").read_text()


@pytest.mark.parametrize("kind", ["matmul", "padding", "quantize --cases row", "update"])
def test_each_kind_has_a_plot(run, kind):
    pytest.importorskip("matplotlib")
    assert run(f"bench {kind} 4x20x20 --time 0 --plot plot.png").status == 0
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")
