"""The benchmarks of quantizing, of a training step, of an update and of the host's time."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from fp8rt._cli.bench import timing
from fp8rt._cli.bench.cases import CASES, RECIPES
from fp8rt._cli.bench.device import Device
from fp8rt._cli.bench.scalers import Delayed
from fp8rt._library import lib

pytestmark = pytest.mark.usefixtures("few_copies", "no_naps")

QUICK = "--time 0 --format json"


@pytest.fixture
def graphs(monkeypatch):
    """Times as on a GPU, by replaying the library's graphs."""
    monkeypatch.setattr(timing, "_race_on_cpu", timing._race_on_gpu)


def failures(outcome):
    assert outcome.status == 1
    return {
        row["case"]: row["failure"] for row in json.loads(outcome.out)["rows"] if row["failure"]
    }


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_case_is_exactly_as_accurate_as_ml_dtypes(run, dtype):
    result = run(f"bench quantize 137x304 --dtype {dtype} {QUICK}").json
    rows = result["rows"]
    assert [row["case"] for row in rows] == list(CASES)
    static = min(rows[0]["fp8rt_us"], rows[0]["ml_dtypes_us"])
    for row, summary in zip(rows, result["summary"], strict=True):
        assert row["fp8rt_error"] == row["ml_dtypes_error"] > 0
        traffic = 137 * 304 * ((5 if dtype == "float32" else 3) + row["case"].endswith("+T"))
        assert row["tbps"] == pytest.approx(traffic / row["fp8rt_us"] / 1e6)
        assert row["cost"] == summary["cost_maximum"] == pytest.approx(row["fp8rt_us"] / static)
        assert summary["minimum"] == row["speedup"]


def test_an_odd_width_is_compared_with_the_nearest_round_shape(run, graphs):
    line = f"bench quantize 131x251 128x256 --cases DELAYED+t --peers none {QUICK}"
    odd, aligned = run(line).json["rows"]
    twin_rate = float(odd["note"].rpartition("; ")[2].removesuffix(" TB/s on 128x256"))
    assert odd["of_aligned"] == pytest.approx(odd["tbps"] / twin_rate, rel=0.01)
    assert (odd["case"], aligned["of_aligned"]) == ("delayed+T", None)
    assert aligned["cost"] > 0


def test_a_missing_transpose_is_a_wrong_answer(run, monkeypatch):
    bind = Device.bind
    monkeypatch.setattr(
        Device, "bind", lambda self, call, *rest: bind(self, replace(call, transposed=False), *rest)
    )
    found = failures(run(f"bench quantize 20x32 --peers none {QUICK}"))
    assert set(found) == {case for case in CASES if case.endswith("+T")}


def test_an_unseeded_scaler_is_a_wrong_answer(run, monkeypatch):
    monkeypatch.setattr(Delayed, "seed", lambda self: None)
    found = failures(run(f"bench quantize 20x32 --cases dynamic,delayed --peers none {QUICK}"))
    assert found == {
        "delayed": "wrong answer from fp8rt: 1 of the scales differ from the reference's"
    }


def test_a_step_has_a_row_for_each_recipe(run, graphs):
    rows = run(f"bench step 33x131x259 {QUICK}").json["rows"]
    assert [row["case"] for row in rows] == list(RECIPES)
    for row in rows:
        assert 0 < row["fp8rt_error"] < 2**-8
        assert row["tflops"] == pytest.approx(6 * 33 * 131 * 259 / row["fp8rt_us"] / 1e6)


@pytest.mark.parametrize(("skipped", "name"), [(3, "grad_x"), (4, "grad_weight")])
def test_each_gradient_is_checked(run, monkeypatch, skipped, name):
    backward = lib.linear_backward

    def without_one(*arguments):
        return backward(*arguments[:skipped], None, *arguments[skipped + 1 :])

    monkeypatch.setattr(lib, "linear_backward", without_one)
    assert f"in {name}, some" in failures(run(f"bench step 8x8x8 --recipes row {QUICK}"))["row"]


def test_a_delayed_step_must_include_its_update(run, monkeypatch):
    monkeypatch.setattr(lib, "group_update", lambda *_: 0)
    found = failures(run(f"bench step 8x8x8 --recipes dynamic,delayed {QUICK}"))
    assert list(found) == ["delayed"]
    assert "recorded an amax of 0" in found["delayed"]


def test_an_update_is_timed_only_if_every_state_is_right(run, monkeypatch, graphs):
    rows = run(f"bench update 50x1024 3x1 {QUICK}").json["rows"]
    assert [row["shape"] for row in rows if row["fp8rt_us"]] == ["50x1024", "3x1"]
    group = Device.group
    monkeypatch.setattr(Device, "group", lambda self, scalers: group(self, scalers[::-1]))
    assert "50 of the scalers have the wrong state" in run("bench update 50x16").refusal()


def test_host_times_each_call_and_the_matmuls_peer(run):
    pytest.importorskip("torch")
    rows = run(f"bench host --dtype bfloat16 {QUICK}").json["rows"]
    assert [row["case"] for row in rows] == ["matmul", "quantize", "scaler", "forward", "backward"]
    assert all(row["fp8rt_us"] for row in rows)
    assert rows[0]["speedup"] == pytest.approx(rows[0]["torch_us"] / rows[0]["fp8rt_us"])


def test_saved_results_draw_the_same_small_file_as_their_run(run):
    pytest.importorskip("torch")
    pytest.importorskip("matplotlib")
    line = f"bench step 4x16x16 8x16x16 4x32x32 --recipes row --peers bf16 {QUICK}"
    for row in run(f"{line} -o run.json --plot first.svg").json["rows"]:
        assert row["over_bf16"] == pytest.approx(row["bf16_us"] / row["fp8rt_us"])
    assert run("bench plot run.json second.svg").status == 0
    picture = Path("first.svg").read_text()
    assert picture == Path("second.svg").read_text()
    assert "weight 32x32" in picture
    assert len(picture) < 30_000


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("M,N,K", "not JSON from fp8rt bench: Expecting value"),
        ("{}", "it has no 'rows'"),
        ('{"rows": [{"fp8rt_us": null}]}', "no timed row"),
    ],
)
def test_other_files_are_not_drawn(run, text, cause):
    pytest.importorskip("matplotlib")
    Path("run.json").write_text(text)
    assert cause in run("bench plot run.json plot.svg").refusal()
    assert not Path("plot.svg").exists()
