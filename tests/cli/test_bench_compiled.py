"""The torch.compile peer, on the CPU. Nothing here runs Inductor, which takes seconds a call."""

import fcntl
import re
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from test_bench_torch import scaled_mm_by_cudas_rules  # noqa: E402

from fp8rt._cli.bench.inductor import SETTINGS, Job, Workers, tuning_in_turns  # noqa: E402

pytestmark = pytest.mark.usefixtures("few_copies", "no_naps")

PEER = "--peers torch --time 0 --format json"


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    """Programs run as they are written, against an operator with CUDA's rules."""

    def scaled_mm(a, b, *scales, **options):
        out = torch.empty(a.shape[0], b.shape[1], dtype=options["out_dtype"])
        return scaled_mm_by_cudas_rules(a, b, *scales, **options, out=out, strict=True)

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda program, **_: program)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    # Starting threads for such small tensors would take most of the time.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield real
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "problem", ["quantize 130x272 --dtype bfloat16", "fused 9x136", "step 33x131x259"]
)
def test_the_fastest_of_three_right_settings_is_the_peer(run, problem):
    for row in run(f"bench {problem} --workers 0 {PEER}").json["rows"]:
        if row["case"] == "mx":
            assert "torch is not timed on MXFP8" in row["note"]
            continue
        times = dict(re.findall(r"torch (\w+) ([\d.]+) us", row["note"]))
        assert list(times) == list(SETTINGS), row["note"]
        assert row["torch_us"] == pytest.approx(min(map(float, times.values())), abs=0.06)
        assert row["speedup"] == pytest.approx(row["torch_us"] / row["fp8rt_us"])


def test_programs_trace_whole_and_past_dynamos_limit(run, monkeypatch, uncompiled):
    def traced(program, options, **rest):
        return uncompiled(program, backend="eager", **rest)

    monkeypatch.setattr(torch, "compile", traced)
    rows = run(f"bench quantize 5x144 --cases delayed+T,1x128+T --workers 0 {PEER}").json["rows"]
    assert all(row["torch_us"] and "FAILED" not in row["note"] for row in rows)


def test_a_setting_that_fails_or_is_wrong_is_only_noted(run, monkeypatch):
    def compile_badly(program, options, **_):
        if "triton.cooperative_reductions" in options:
            raise AssertionError("no such grid\nand pages of advice")
        return program if options else lambda x, *rest: program(x * 1.01, *rest)

    monkeypatch.setattr(torch, "compile", compile_badly)
    (row,) = run(f"bench quantize 16x64 --cases static --workers 0 {PEER}").json["rows"]
    assert re.search(r"default FAILED \(wrong answer from torch: \d+ of the codes", row["note"])
    assert "cooperative FAILED (AssertionError: no such grid)" in row["note"]
    assert f"descent {row['torch_us']:.1f} us" in row["note"]


@pytest.fixture
def stand_in_python(monkeypatch):
    """Workers become a script that dies on one setting and hangs on another."""
    script = Path("python").absolute()
    script.write_text(
        "#!/bin/sh\nwhile read job; do case $job in\n"
        "*descent*) exit 7;; *cooperative*) read never;; *) echo '\"\"';;\nesac; done\n"
    )
    script.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(script))


def test_a_dead_or_stuck_worker_costs_only_its_job(run, stand_in_python):
    line = f"bench quantize 4x16 --cases static --workers 1 --compile-limit 1 {PEER}"
    (row,) = run(line).json["rows"]
    assert row["torch_us"]
    assert "descent FAILED (its compiler's process ended with status 7)" in row["note"]
    assert "cooperative FAILED (not compiled within --compile-limit)" in row["note"]


def test_a_real_worker_answers_every_job(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    Path("lock").touch()
    jobs = [Job(name, (4, 16), "float32", "descent") for name in ("none such", "row")]
    pool = Workers(jobs, 1, "cpu", "lock")
    try:
        assert list(pool.results(None)) == [(jobs[0], "KeyError: 'none such'"), (jobs[1], "")]
    finally:
        pool.close()


def test_inductor_holds_the_lock_while_it_times_a_kernel(monkeypatch):
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    def take_the_lock(*_):
        with open("lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    Path("lock").touch()
    monkeypatch.setattr(CachingAutotuner, "bench", take_the_lock)
    with tuning_in_turns("lock"), pytest.raises(BlockingIOError):
        CachingAutotuner.bench(None)
    CachingAutotuner.bench(None)
