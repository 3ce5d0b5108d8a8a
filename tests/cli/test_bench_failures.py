"""What `bench` does when a GPU refuses a call or is lost. The CPU plays the GPU's part."""

import json
from pathlib import Path

import pytest

import fp8rt
from fp8rt._cli.bench import command, runner
from fp8rt._cli.bench.backends import NumpyBackend

pytestmark = pytest.mark.usefixtures("few_copies")

MATMUL = "bench matmul --time 0 --peers none"


def fail_for_two_rows(monkeypatch, error, *, good_calls=0, is_fatal):
    calls = []

    def lost(_):
        raise fp8rt.Error("cannot wait for the stream", fp8rt.Status.DEVICE_FAILED)

    def matmul(a, b, **options):
        calls.extend([a] * (a.shape[0] == 2))
        if a.shape[0] != 2 or len(calls) <= good_calls:
            return fp8rt.matmul(a, b, **options)
        if is_fatal:
            monkeypatch.setattr(NumpyBackend, "synchronize", lost)
        raise error

    monkeypatch.setattr("fp8rt._cli.bench.matmul.matmul", matmul)


def test_a_refused_launch_fails_only_its_row(run, monkeypatch):
    fail_for_two_rows(monkeypatch, fp8rt.Error("too many threads"), is_fatal=False)
    outcome = run(f"{MATMUL} 2x8x8 3x8x8 --format json")
    assert "first 2x8x8 tensor default: fp8rt failed: too many threads" in outcome.refusal()
    assert [bool(row["fp8rt_us"]) for row in json.loads(outcome.out)["rows"]] == [False, True]


@pytest.mark.parametrize(("good_calls", "when"), [(0, "on its first call"), (1, "under timing")])
def test_a_fault_that_pytorch_notices_names_our_kernel(run, monkeypatch, good_calls, when):
    error = RuntimeError("CUDA error: an illegal memory access\nFor debugging, consider")
    fail_for_two_rows(monkeypatch, error, good_calls=good_calls, is_fatal=True)
    message = run(f"{MATMUL} 1x8x8 2x8x8 3x8x8 -o rows.json").refusal()
    assert message.startswith("fp8rt: 2x8x8 tensor default: fp8rt (cpu matmul 2x8x8")
    assert message.endswith(f"failed {when}: CUDA error: an illegal memory access\n")
    assert [row["shape"] for row in json.loads(Path("rows.json").read_text())["rows"]] == ["1x8x8"]


@pytest.mark.parametrize("config", ["tile=3", "tile=1024x1024x128"])
def test_a_configuration_that_suits_nothing_is_refused_before_any_work(run, monkeypatch, config):
    def plans_for_hopper(options, context):
        options.dtype, hopper = "bfloat16", fp8rt.Context(offline="sm_90")
        return runner.Runner(options, NumpyBackend("cpu"), {"fp8rt": hopper}, [])

    monkeypatch.setattr(command, "_open", plans_for_hopper)
    monkeypatch.setattr(command, "describe_system", lambda *_, **__: "")
    Path("rows.json").write_text("{}")
    outcome = run(f"{MATMUL} 256x256x256 -o rows.json --config {config}")
    assert "--config suits none of the problems" in outcome.refusal()
    assert config in outcome.err
    assert Path("rows.json").read_text() == "{}"
