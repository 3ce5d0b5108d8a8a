"""The benchmarks of quantizing, of a training step, of an update and of the host's time."""

import json
from pathlib import Path

import pytest

import fp8rt
from fp8rt._cli.bench import timing
from fp8rt._cli.bench.recipes import CASES, FUSED_CASES, RECIPES
from fp8rt._cli.bench.scalers import Delayed

pytestmark = pytest.mark.usefixtures("few_copies", "no_naps")

QUICK = "--time 0 --format json"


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
    quantize = fp8rt.Scaler.quantize

    def without_it(scaler, x, transposed, out):
        return quantize(scaler, x, out=out[0] if transposed else out)

    monkeypatch.setattr(fp8rt.Scaler, "quantize", without_it)
    found = failures(run(f"bench quantize 20x32 --peers none {QUICK}"))
    assert set(found) == {case for case in CASES if case.endswith("+T")}


def test_a_fused_call_is_checked_against_its_formula(run, monkeypatch):
    line = f"bench fused 21x264 --dtype bfloat16 {QUICK}"
    rows = run(line).json["rows"]
    assert [row["case"] for row in rows] == list(FUSED_CASES)
    for row, size in zip(rows, (3, 3, 5, 5), strict=True):
        assert row["tbps"] == pytest.approx(21 * 264 * size / row["fp8rt_us"] / 1e6)
    bandwidths = [row["tbps"] * row["cost"] for row in rows]
    assert bandwidths == pytest.approx(bandwidths[:1] * 4)

    monkeypatch.setattr("fp8rt._cli.bench.fused.Activation", lambda: fp8rt.Activation("relu"))
    assert set(failures(run(line))) == {"swiglu+row", "swiglu+1x128"}


def test_an_unseeded_scaler_is_a_wrong_answer(run, monkeypatch):
    monkeypatch.setattr(Delayed, "seed", lambda self: None)
    found = failures(run(f"bench quantize 20x32 --cases dynamic,delayed --peers none {QUICK}"))
    assert found == {
        "delayed": "wrong answer from fp8rt: 1 of the scales differ from the reference's"
    }


@pytest.mark.parametrize("timer", [timing.time_on_cpu, timing.time_graphs])
def test_a_delayed_scaler_never_goes_stale_under_timing(run, monkeypatch, timer):
    calls, quantize, update = [0], fp8rt.Scaler.quantize, fp8rt.Group.update

    def counted(scaler, *arguments, **options):
        calls[-1] += scaler.scaling == "delayed"
        return quantize(scaler, *arguments, **options)

    monkeypatch.setattr(fp8rt.Scaler, "quantize", counted)
    monkeypatch.setattr(fp8rt.Group, "update", lambda *each: (calls.append(0), update(*each)))
    monkeypatch.setattr(timing, "time_on_cpu", timer)
    monkeypatch.setattr(timing, "_GPU_MIN_CALLS", 1500)
    monkeypatch.setattr(timing, "_MIN_ROUNDS", 20)
    line = "bench quantize 2x16 --cases delayed --peers none --time 20 --format json"
    assert run(line).json["rows"][0]["fp8rt_us"]
    assert max(calls) < 1024 < sum(calls)


def test_a_step_has_a_row_for_each_recipe(run, graphs):
    rows = run(f"bench step 33x131x259 {QUICK}").json["rows"]
    assert [row["case"] for row in rows] == list(RECIPES)
    for row in rows:
        assert 0 < row["fp8rt_error"] < 2**-8
        assert row["tflops"] == pytest.approx(6 * 33 * 131 * 259 / row["fp8rt_us"] / 1e6)


@pytest.mark.parametrize("name", ["grad_x", "grad_weight"])
def test_each_gradient_is_checked(run, monkeypatch, name):
    backward = fp8rt.Linear.backward
    monkeypatch.setattr(
        fp8rt.Linear, "backward", lambda *each, **outs: backward(*each, **outs | {name: None})
    )
    assert f"in {name}, some" in failures(run(f"bench step 8x8x8 --recipes row {QUICK}"))["row"]


def test_a_delayed_step_must_include_its_update(run, monkeypatch):
    update = fp8rt.Group.update
    monkeypatch.setattr(fp8rt.Group, "update", lambda group, *seed: seed and update(group, *seed))
    found = failures(run(f"bench step 8x8x8 --recipes dynamic,delayed {QUICK}"))
    assert list(found) == ["delayed"]
    assert "recorded an amax of 0" in found["delayed"]


def test_an_update_is_timed_only_if_every_state_is_right(run, monkeypatch, graphs):
    rows = run(f"bench update 50x1024 3x1 {QUICK}").json["rows"]
    assert [row["shape"] for row in rows if row["fp8rt_us"]] == ["50x1024", "3x1"]
    update = fp8rt.Group.update
    monkeypatch.setattr(fp8rt.Group, "update", lambda group, *each, **given: update(group, *each))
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
