"""The parts of the benchmark that make it fair, on clocks that the tests control."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import fp8rt
from fp8rt._cli.bench import timing
from fp8rt._cli.bench.accuracy import WrongAnswerError, relative_error, sample_rows
from fp8rt._cli.bench.arrays import NumpyArrays
from fp8rt._cli.bench.cases import CASES, RECIPES
from fp8rt._cli.bench.device import Device
from fp8rt._cli.bench.operands import Operands
from fp8rt._cli.bench.rows import Row, summarize
from fp8rt._cli.bench.timing import Contender, race
from fp8rt._cli.calls import Layout, Matmul, Quantize, Step, kernel_lines, plan_of
from fp8rt._cli.problems import Shape


class ThrottlingGpu:
    """Each call takes a little longer than the one before."""

    is_gpu = True

    def __init__(self):
        self.now = 0.0
        self.log = []

    def contender(self, name, seconds, copies):
        def call(copy):
            self.log.append((name, copy))
            self.now += seconds * (1 + len(self.log) / 10000)

        calls = [partial(call, copy) for copy in range(copies)]
        return Contender(calls, None, None, capture=lambda calls: calls)

    def events(self, count):
        return [SimpleNamespace() for _ in range(count)]

    def record(self, event):
        event.time = self.now

    def elapsed(self, start, end):
        return end.time - start.time

    def synchronize(self):
        pass


def test_a_drifting_clock_favours_no_contender():
    gpu = ThrottlingGpu()
    first, second = race(gpu, [gpu.contender("a", 1e-5, 7), gpu.contender("b", 1e-5, 7)], 0.04)
    assert len(gpu.log) > 5000
    assert first == pytest.approx(second, rel=1e-6)


def test_a_step_of_the_clock_in_mid_round_favours_no_contender():
    early = [88, 88, 88, 88, 88, 104, 104, 104, 104, 104]
    late = [96.8] * 6 + [114.4] * 4
    first, second = timing.at_one_clock([early, late])
    assert second / first == pytest.approx(1.1)
    assert 88 <= first <= 104


def test_replays_go_through_whole_rotations():
    gpu = ThrottlingGpu()
    race(gpu, [gpu.contender("a", 1e-4, 7), gpu.contender("b", 3e-4, 3)], 0.04)
    for name, copies in (("a", 7), ("b", 3)):
        order = [copy for who, copy in gpu.log if who == name]
        assert order == list(range(copies)) * (len(order) // copies)


def test_graphs_of_the_real_library_replay_their_calls(run, monkeypatch, few_copies):
    monkeypatch.setattr(timing, "_race_on_cpu", timing._race_on_gpu)
    (row,) = run("bench matmul 9x33x70 --time 0 --peers none --format json").json["rows"]
    assert row["fp8rt_error"] < 1e-5


@pytest.mark.parametrize("shape", [Shape(16, 512, 4096), Shape(4099, 4093, 4091)], ids=str)
def test_the_kernels_compiled_beforehand_are_ones_that_the_library_lists(shape):
    context, x = fp8rt.Context(offline="sm_90"), Layout(shape.m, shape.k, "bfloat16")
    calls = [Matmul.laid_out(shape, "row", "fast", "float32").with_dense_operands()]
    for case in CASES.values():
        out = Layout(shape.m, shape.k, "e4m3fn", case.block)
        calls.append(Quantize(x, out, case.scaling, case.transposed))
    for recipe in RECIPES.values():
        calls.append(Step(shape, "bfloat16", recipe.scales, recipe.formats * recipe.delayed))
    lines = kernel_lines(plan_of(context, *calls))
    assert any(line.startswith("matmul") for line in lines)
    assert set(lines) <= set(context.kernels("exhaustive"))


def test_inputs_rotate_through_more_than_150_mb_of_equal_copies():
    arrays = NumpyArrays(Device("cpu", None, ignore_tuning=True))
    operands = Operands(arrays, Shape(300, 700, 500), 0, 64)
    assert operands.copies * (300 + 700) * 500 > 150e6
    stack = operands.codes("a", (300, 500), (512, 1))
    assert stack.address(1) - stack.address(0) >= 300 * 512
    assert np.array_equal(stack.array(operands.copies - 1), operands.scaled("a", "row").codes)
    scales = operands.scaled("w", "block").scales
    assert len(np.unique(scales)) == scales.size == 6 * 4


def test_sampled_rows_reach_both_ends_and_every_band():
    rows = sample_rows(16384, 1024)
    assert {0, 16383} <= set(rows)
    assert set(rows // 16) == set(range(1024))


def test_one_bad_element_among_a_million_is_a_wrong_answer():
    exact = np.random.default_rng(0).standard_normal(1 << 20)
    got = exact * 1.001
    assert relative_error(got, exact, 5e-3) == pytest.approx(1e-3)
    got[12345] += 1
    with pytest.raises(WrongAnswerError, match="1 of the elements"):
        relative_error(got, exact, 5e-3)


def test_the_summary_is_over_the_fastest_peer_and_counts_missing_rows():
    def row(label, **seconds):
        return Row(Shape(1, 1, 1), label, "tensor", "default", seconds=seconds)

    (entry,) = summarize(
        [
            row("quick", fp8rt=1, numpy=8, ml_dtypes=99, bf16=0.1),
            row("slow", fp8rt=2, numpy=1),
            row("wrong", numpy=1),
        ]
    )
    assert entry["geomean"] == pytest.approx(2)
    assert (entry["minimum"], entry["minimum_at"]) == (0.5, "slow")
    assert (entry["compared"], entry["rows"]) == (2, 3)
