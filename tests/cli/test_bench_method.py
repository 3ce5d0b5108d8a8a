"""The parts of the benchmark that make it fair, on clocks that the tests control."""

import numpy as np
import pytest

import fp8rt
from fp8rt._cli.bench import timing
from fp8rt._cli.bench.backends import NumpyBackend
from fp8rt._cli.bench.matmul_peers import Operands
from fp8rt._cli.bench.recipes import CASES, RECIPES
from fp8rt._cli.bench.reference import WrongAnswerError, relative_error, sample_rows
from fp8rt._cli.bench.results import Row, summarize
from fp8rt._cli.bench.timing import Contender, time_graphs
from fp8rt._cli.problems import Layout, Matmul, Quantize, Shape, Step, kernel_lines, plan_of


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

        return Contender(call, [[copy] for copy in range(copies)], None, None)

    def capture(self, calls):
        return calls

    def event(self):
        return self.now

    def elapsed(self, start, end):
        return end - start

    def synchronize(self):
        pass


def test_a_drifting_clock_favours_no_contender():
    gpu = ThrottlingGpu()
    first, second = time_graphs(
        gpu, [gpu.contender("a", 1e-5, 7), gpu.contender("b", 1e-5, 7)], 0.04
    )
    assert len(gpu.log) > 5000
    assert first == pytest.approx(second, rel=1e-6)


def test_a_step_of_the_clock_in_mid_round_favours_no_contender():
    early = [88, 88, 88, 88, 88, 104, 104, 104, 104, 104]
    late = [96.8] * 6 + [114.4] * 4
    order, samples = [0, 1, 1, 0] * 5, [iter(early), iter(late)]
    first, second = timing.medians(order, [next(samples[turn]) for turn in order])
    assert second / first == pytest.approx(1.1)
    assert 88 <= first <= 104


def test_replays_go_through_whole_rotations():
    gpu = ThrottlingGpu()
    time_graphs(gpu, [gpu.contender("a", 1e-4, 7), gpu.contender("b", 3e-4, 3)], 0.04)
    for name, copies in (("a", 7), ("b", 3)):
        order = [copy for who, copy in gpu.log if who == name]
        assert order == list(range(copies)) * (len(order) // copies)


def test_graphs_of_the_real_library_replay_their_calls(run, graphs, few_copies):
    (row,) = run("bench matmul 9x33x70 --time 0 --peers none --format json").json["rows"]
    assert row["fp8rt_error"] < 1e-5


@pytest.mark.parametrize("shape", [Shape(16, 512, 4096), Shape(4099, 4093, 4091)], ids=str)
def test_the_kernels_compiled_beforehand_are_ones_that_the_library_lists(shape):
    context, x = fp8rt.Context(offline="sm_90"), Layout(shape.m, shape.k, "bfloat16")
    calls = [Matmul.of(shape, "row", "fast", "float32").with_dense_operands()]
    for case in CASES.values():
        out = Layout(shape.m, shape.k, "e4m3fn", case.block)
        calls.append(Quantize(x, out, case.scaling, case.transposed))
    for recipe in RECIPES.values():
        calls.append(Step(shape, "bfloat16", recipe.scales, True, recipe.formats * recipe.delayed))
    lines = kernel_lines(plan_of(context, *calls))
    assert any(line.startswith("matmul") for line in lines)
    assert set(lines) <= set(context.kernels("exhaustive"))


def test_inputs_rotate_through_more_than_150_mb_of_equal_copies():
    operands = Operands(NumpyBackend("cpu"), Shape(300, 700, 500), 0)
    copies, (a, w) = operands.quantized("block"), operands.scaled("block")
    assert len(copies) * (300 + 700) * 500 > 150e6
    fp8rt.quantize(np.zeros((300, 500), np.float32), out=copies[0][0])
    assert all(np.array_equal(copies[index][0].codes(), a.codes) for index in (1, -1))
    scales = w.scales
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
