import pytest

import fp8rt
from fp8rt._cli.output import CommandError

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu", "few_copies")]

OPTIONS = "--device cuda --time 0 --format json"


@pytest.mark.parametrize("peers", ["none", "torch"])
@pytest.mark.parametrize("kind", ["matmul", "padding"])
def test_every_contender_is_right_and_timed(run, monkeypatch, kind, peers):
    def no_torch(_):
        raise CommandError("PyTorch is not installed")

    if peers == "none":
        monkeypatch.setattr("fp8rt._cli.bench.command._torch_backend", no_torch)
    if peers == "torch" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU that PyTorch can use")
    line = f"bench {kind} 1x512x512 131x517x1000 --scales tensor,row,block --peers {peers}"
    rows = run(f"{line} {OPTIONS}").json["rows"]
    assert rows
    for row in rows:
        assert all(row[key] for key in row if key.endswith("_us")), row


@pytest.mark.parametrize(
    "line",
    [
        "quantize 131x1000 --peers none",
        "fused 131x1000 --peers none",
        "step 131x517x1000 --peers none",
        "update 100x1024",
    ],
)
def test_scaling_is_right_and_timed(run, line):
    rows = run(f"bench {line} {OPTIONS}").json["rows"]
    assert rows
    assert all(row["fp8rt_us"] for row in rows)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU that PyTorch can use")


def test_a_sweep_times_the_peer_and_batch_invariance(run, torch):
    rows = run(f"bench sweep 512x1024 --scales row --batch-invariant {OPTIONS}").json["rows"]
    assert len(rows) == 12
    assert all(row["speedup"] and row["invariant_cost"] for row in rows)


def test_grouped_matmuls_are_right_beside_their_peers(run, torch, gpu):
    rows = run(f"bench grouped 8x20x200x520 4x700x256x512 {OPTIONS}").json["rows"]
    assert [row["case"] for row in rows if row["fp8rt_us"]] == ["decode", "train", "wgrad"]
    assert gpu.architecture != "sm_90" or all(row["speedup"] and row["over_bf16"] for row in rows)


def test_every_step_is_right_beside_held_sms(run, torch):
    pytest.importorskip("cupy")
    rows = run(f"bench overlap 512x1024x1024 {OPTIONS}").json["rows"]
    assert len(rows) == 4
    assert all(row["slowdown"] and row["bf16_slowdown"] for row in rows)


def test_the_host_is_timed_on_pytorchs_tensors(run, torch):
    assert all(row["fp8rt_us"] for row in run(f"bench host {OPTIONS}").json["rows"])


def test_a_warm_start_compiles_nothing(run):
    empty, warm = run("bench startup 256x256x256 --device cuda --format json").json["rows"]
    assert empty["note"].endswith(" 0 from the cache")
    assert warm["note"].startswith("0 kernels compiled")


def test_a_tuned_winner_is_stored_and_can_be_pinned(run, gpu):
    if gpu.architecture != "sm_90":
        pytest.skip("needs a GPU that has configurations to tune")
    outcome = run("tune 256x512x512 --scales tensor --device cuda")
    assert outcome.status == 0
    assert any(entry.is_tuning for entry in fp8rt.cache_entries())
    winner = outcome.out.partition("stored")[2].strip()
    line = f"bench matmul 256x512x512 --peers none --tuned {OPTIONS}"
    heuristic, pinned = run(line, "--config", winner).json["rows"]
    assert heuristic["tuned_us"]
    assert pinned["fp8rt_us"]


def test_both_operands_get_a_strategy(run):
    outcome = run("tune 256x1024x2048 --device cuda --quantize dynamic+T")
    assert outcome.status == 0
    assert outcome.out.count("strategy=") == 2
