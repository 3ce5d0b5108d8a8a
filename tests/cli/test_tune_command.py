"""What `tune` makes of a search. A script plays the GPU's part."""

import functools
import signal
import sys
from types import SimpleNamespace

import pytest
from tqdm import tqdm

import fp8rt

STEPS = [
    ("", "", 0),
    ("tile=64", "", 30e-6),
    ("tile=96", "wrong answer", 0),
    ("tile=128", "", 24e-6),
]


@pytest.fixture
def searches(monkeypatch):
    """Records each search's space. Ctrl-C comes before the step `searches.interrupt_at`."""

    class Searches(list):
        interrupt_at = None
        can_save = True
        choice = "tile=64 (heuristic)"

    searches = Searches()

    def tune(plan, space, progress):
        searches.append(space)
        times = []
        for index, (config, failure, seconds) in enumerate(STEPS):
            if index == searches.interrupt_at:
                signal.raise_signal(signal.SIGINT)
            times += [seconds] * (seconds > 0)
            step = fp8rt.TuneProgress(
                done=index + 1, total=4, config=config, failure=failure, seconds=seconds
            )
            if progress(step) is False:
                break
        cancelled = index < len(STEPS) - 1
        searches.choice = "tile=64 (tuned)" if cancelled else "tile=128 (tuned)"
        return fp8rt.TuneResult(
            timed=len(times),
            rejected=1,
            dropped_k_block=5,
            dropped_transfer=0,
            dropped_shared_memory=7,
            dropped_registers=0,
            dropped_unsuited=0,
            default_seconds=times[0],
            best_seconds=min(times),
            cancelled=cancelled,
        )

    def cache_entries(_):
        contents = f"m=1..8 -> {searches.choice.split()[0]}"
        return [SimpleNamespace(is_tuning=True, damage="", contents=contents)] * searches.can_save

    monkeypatch.setattr("fp8rt._cli.tune.cache_entries", cache_entries)
    monkeypatch.setattr(fp8rt.Plan, "tune", tune)
    monkeypatch.setattr(fp8rt.Plan, "configs", lambda *_: ["tile=64"])
    monkeypatch.setattr(fp8rt.Plan, "explain", lambda _: f"  matmul | grid 1 | {searches.choice}\n")
    return searches


def test_the_report_has_drops_rejections_and_the_gain(run, searches):
    outcome = run("tune 8x8x8 --scales row,block --modes default,fast --space exhaustive")
    assert (outcome.status, searches) == (0, ["exhaustive"] * 3)
    lines = [line.strip() for line in outcome.out.splitlines()]
    assert lines[0].startswith("8x8x8 row default e4m3fn:e4m3fn bfloat16")
    assert lines[1:8] == [
        "2 configurations timed, 1 rejected, 12 dropped before compiling",
        "dropped 5: K block too short",
        "dropped 7: too much shared memory",
        "rejected 1: wrong answer",
        "heuristic 30.0 us",
        "best      24.0 us (1.250x)",
        "stored    tile=128",
    ]
    assert lines[-1].startswith("best over heuristic: 1.250x")


def test_each_epilogue_gets_a_search_of_its_own(run, searches, monkeypatch):
    calls, matmul = [], fp8rt.Plan.matmul

    def spy(plan, a, b, bias, **options):
        calls.append((bias is not None, options["accumulate"]))
        return matmul(plan, a, b, bias, **options)

    monkeypatch.setattr(fp8rt.Plan, "matmul", spy)
    outcome = run("tune 8x24x8 --scales row --epilogues plain,bias,accumulate,bias+accumulate")
    assert (outcome.status, len(searches)) == (0, 4)
    assert calls == [(False, False), (True, False), (False, True), (True, True)]
    assert "bfloat16 bias+accumulate (" in outcome.out


def test_a_winner_that_never_reaches_the_disk_ends_the_run(run, searches):
    searches.can_save = False
    outcome = run("tune 8x8x8 16x16x16")
    assert "tile=128, could not be stored" in outcome.refusal()
    assert "stored" not in outcome.out
    assert len(searches) == 1


def test_verbose_lists_every_candidate_with_the_quickest_first(run, searches):
    lines = [line.strip() for line in run("tune 8x8x8 --verbose").out.splitlines()]
    assert lines[4:7] == ["rejected tile=96: wrong answer", "24.0 us  tile=128", "30.0 us  tile=64"]


def test_only_a_terminal_gets_a_progress_bar(run, searches, monkeypatch):
    monkeypatch.setattr("fp8rt._cli.tune.tqdm", functools.partial(tqdm, mininterval=0))
    assert run("tune 8x8x8").err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    bar = run("tune 8x8x8").err
    assert all(f"{done}/4" in bar for done in (1, 2, 3, 4))


def test_ctrl_c_ends_the_search_and_shows_what_it_found(run, searches):
    searches.interrupt_at = 2
    handler = signal.getsignal(signal.SIGINT)
    outcome = run("tune 8x8x8 16x16x16")
    assert "so far are stored" in outcome.refusal(130)
    assert searches == ["default"]
    assert "stored    tile=64" in outcome.out
    assert signal.getsignal(signal.SIGINT) == handler
