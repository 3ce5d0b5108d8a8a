"""The step beside a collective, with stand-ins for CuPy and for a GPU's clock."""

import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from fp8rt._cli.bench import overlap, timing
from fp8rt._cli.bench.backends import TorchBackend
from fp8rt._cli.output import CommandError


def runner_with(sms):
    info = SimpleNamespace(device="cuda:1", processors=132)
    return SimpleNamespace(
        contexts={"fp8rt": SimpleNamespace(info=info)}, options=SimpleNamespace(sms=sms)
    )


@pytest.fixture
def cupy(monkeypatch):
    cupy = MagicMock()
    cupy.cuda.Device.return_value.attributes = {"MaxSharedMemoryPerBlockOptin": 227 << 10}
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    return cupy


def test_sms_are_held_from_before_the_work_until_its_end(cupy):
    collective, kernel = overlap.Collective(runner_with(16)), cupy.RawKernel.return_value
    cupy.cuda.Device.assert_called_once_with(1)
    assert kernel.call_args.args[0] == (16,)
    assert 227 << 9 < kernel.call_args.kwargs["shared_mem"] <= kernel.max_dynamic_shared_size_bytes
    kernel.reset_mock()

    def work():
        assert kernel.call_count > 1
        return [SimpleNamespace(query=lambda: kernel.call_count >= 50)]

    collective.beside(work)
    assert kernel.call_count == 50
    cupy.cuda.Stream.return_value.synchronize.assert_called_once()


def test_work_that_waits_for_the_whole_gpu_gets_it_in_the_end(cupy, monkeypatch):
    monkeypatch.setattr(overlap, "_LIMIT_SECONDS", 0.01)
    starved = [SimpleNamespace(query=lambda: False)]
    assert overlap.Collective(runner_with(16)).beside(lambda: starved) is starved


def test_what_cannot_be_held_is_refused(monkeypatch):
    with pytest.raises(CommandError, match="only 132 SMs"):
        overlap.Collective(runner_with(132))
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(CommandError, match="needs CuPy"):
        overlap.Collective(runner_with(16))


def test_each_recipe_and_bf16_is_timed_alone_and_busy(run, monkeypatch, few_copies):
    pytest.importorskip("torch")
    pytest.importorskip("matplotlib")
    gpu = SimpleNamespace(now=0.0, pace=1e-3)

    def capture(_, calls):
        def replay():
            gpu.now += gpu.pace * len(calls())

        return replay

    def beside(work):
        gpu.pace *= 3
        events = work()
        gpu.pace /= 3
        return events

    monkeypatch.setattr(timing, "_MIN_ROUNDS", 2)
    monkeypatch.setattr(overlap, "Collective", lambda _: SimpleNamespace(beside=beside))
    monkeypatch.setattr(TorchBackend, "capture", capture)
    monkeypatch.setattr(TorchBackend, "event", lambda _: gpu.now)
    monkeypatch.setattr(TorchBackend, "elapsed", lambda _, start, end: end - start)
    rows = run("bench overlap 9x33x70 --time 0 --format json --plot overlap.png").json["rows"]
    assert [row["case"] for row in rows] == ["dynamic", "delayed", "row", "block", "mx"]
    for row in rows:
        times = [row[f"{name}_us"] for name in ("fp8rt", "busy", "bf16", "bf16_busy")]
        assert times == pytest.approx([1000, 3000, 1000, 3000])
        assert (row["slowdown"], row["bf16_slowdown"]) == pytest.approx((3, 3))
