import statistics
from pathlib import Path

import pytest

import fp8rt
from fp8rt._cli.shapes import resolve

pytestmark = pytest.mark.usefixtures("few_copies", "no_naps")

SWEEP = "bench sweep 16x32 --time 0 --format json"


def test_a_seed_draws_the_weights_and_a_batch_size_from_every_band():
    shapes = resolve(["models"], 5, 0)
    assert shapes == resolve(["models"], 5, 0)
    weights = {shape.name: (shape.n, shape.k) for shape in shapes}
    assert sorted(name.split()[1] for name in weights) == sorted(["qkv", "out", "up", "down"] * 2)
    for name in weights:
        sizes = [shape.m for shape in shapes if shape.name == name]
        assert sizes == sorted(set(sizes))
        assert 1 <= sizes[0] <= 16 < 2048 < sizes[-1] <= 4096
        assert sum(128 < m <= 1280 for m in sizes) == 7
    assert len(set(shapes) & set(resolve(["models"], 6, 0))) < 5
    seen = {
        each.name: (each.n, each.k) for seed in range(30) for each in resolve(["models"], seed, 0)
    }
    assert (seen["Llama3-8B qkv"], seen["Qwen2.5-7B down"]) == ((6144, 4096), (3584, 18944))


def test_each_scale_kind_gets_a_geometric_mean_a_worst_case_and_a_panel(run):
    pytest.importorskip("matplotlib")
    result = run(f"{SWEEP} --plot sweep.svg").json
    series = [(entry["scales"], entry["mode"]) for entry in result["summary"]]
    assert series == [("tensor", "default"), ("row", "fast"), ("block", "default")]
    for entry in result["summary"]:
        found = {
            row["shape"]: row["speedup"]
            for row in result["rows"]
            if row["scales"] == entry["scales"]
        }
        assert len(found) == entry["compared"] == 12
        assert entry["geomean"] == pytest.approx(statistics.geometric_mean(found.values()))
        assert entry["minimum"] == found[entry["minimum_at"]] == min(found.values())
    picture = Path("sweep.svg").read_text()
    assert all(text in picture for text in ("weight 16x32", "row fast", "over the fastest peer"))


def test_batch_invariance_is_timed_in_a_context_that_has_it(run, monkeypatch, graphs):
    invariant, used = [], set()

    def context(*arguments, **options):
        made = fp8rt.Context(*arguments, **options)
        invariant.extend([made] * options.get("batch_invariant", False))
        return made

    def matmul(a, b, **options):
        used.add((a.block, fp8rt.Context.current("cpu") in invariant))
        return fp8rt.matmul(a, b, **options)

    monkeypatch.setattr("fp8rt._cli.bench.command.Context", context)
    monkeypatch.setattr("fp8rt._cli.bench.matmul.matmul", matmul)
    line = "bench sweep 3x16x32 --scales tensor,row --batch-invariant --peers none"
    result = run(f"{line} --time 0 --format json").json
    assert used == {("tensor", False), ("row", False), ("row", True)}
    tensor, row = result["rows"]
    assert tensor["invariant_cost"] is None
    assert row["invariant_cost"] == pytest.approx(row["invariant_us"] / row["fp8rt_us"])
    assert result["summary"][0]["invariant_cost_maximum"] == row["invariant_cost"]
