"""Grouped shapes in bench, tune and precompile."""

from itertools import pairwise
from pathlib import Path

import pytest

import fp8rt
from fp8rt._cli.bench.grouped import group_sizes
from fp8rt._cli.problems import Shape, kernel_lines
from fp8rt._cli.shapes import resolve

pytestmark = pytest.mark.usefixtures("few_copies", "no_naps")

BENCH = "bench grouped --time 0 --format json"
# The first leaves experts without rows.
SHAPES = "8x6x24x140 2x300x144x32"


def test_shapes_come_from_words_files_and_seeds():
    Path("layers.csv").write_text("name,shape\nup,8x64x32x16\ndense,64x32x16\n")
    found = resolve(["8x64x32x16", "layers.csv"], 0, 0)
    assert [(it.experts, it.m, it.n, it.k) for it in found] == [(g, 64, 32, 16) for g in (8, 8, 0)]
    drawn = resolve(["moe-random"], 1, 50)
    assert drawn == resolve(["moe-random"], 1, 50) != resolve(["moe-random"], 2, 50)
    assert all(it.experts * it.n * it.k < 1.3 * 2**30 for it in drawn)


def test_routing_is_seeded_and_skewed():
    shape = Shape(65536, 1, 1, experts=128)
    sizes = group_sizes(shape, 0)
    assert sizes.tolist() == group_sizes(shape, 0).tolist() != group_sizes(shape, 1).tolist()
    assert sizes.sum() == shape.m
    assert sizes.max() > 3 * sizes.mean()


def test_every_case_is_right_and_timed(run, graphs):
    rows = run(f"{BENCH} {SHAPES} --scales tensor,row,block,block1d").json["rows"]
    assert [row["case"] for row in rows[::4]] == ["decode", "train", "wgrad"]
    assert all(row["fp8rt_us"] and row["fp8rt_error"] < 1e-5 for row in rows)


@pytest.mark.parametrize("case", ["forward", "wgrad"])
def test_wrong_groups_are_a_wrong_answer(run, monkeypatch, case):
    def shifted(a, w, ends, **options):
        ends = fp8rt.Array.from_numpy(ends.numpy() - 1, "cpu")
        fp8rt.grouped_matmul(a, w, ends, **options)

    monkeypatch.setattr("fp8rt._cli.bench.grouped.grouped_matmul", shifted)
    assert "wrong answer from fp8rt" in run(f"{BENCH} 3x40x16x16 --cases {case}").refusal()


def by_cudas_rules(a, b, scale_a, scale_b, *, offs, out_dtype, use_fast_accum):
    """`torch._scaled_grouped_mm`, which on a GPU asserts some of this in a kernel."""
    import torch

    bounds, (m, k), n = list(pairwise([0, *offs.tolist()])), a.shape, b.shape[-1]
    assert (a.dtype, b.dtype, offs.dtype) == (*[torch.float8_e4m3fn] * 2, torch.int32)
    assert (a.stride(1), b.stride(-2), out_dtype, use_fast_accum) == (1, 1, torch.bfloat16, True)
    assert not any(size % 16 for size in (k, n, a.stride(0), b.stride(-1)))
    assert all(each.is_contiguous() and each.dtype == torch.float32 for each in (scale_a, scale_b))
    assert bounds[-1][1] == (m if b.ndim == 3 else k)
    a, b, count = a.float(), b.float(), len(bounds)
    if b.ndim == 3:
        assert (scale_a.shape, scale_b.shape) == ((m,), (count, n))
        a, b = a * scale_a[:, None], b * scale_b[:, None]
        return torch.cat([a[slice(*it)] @ w for it, w in zip(bounds, b, strict=True)]).to(out_dtype)
    assert (scale_a.shape, scale_b.shape) == ((count * m,), (count * n,))
    assert all(start < end and end % 16 == 0 for start, end in bounds)
    sums = torch.stack([a[:, slice(*it)] @ b[slice(*it)] for it in bounds])
    return (sums * scale_a.view(count, m, 1) * scale_b.view(count, 1, n)).to(out_dtype)


def test_pytorch_gets_what_it_requires(run, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("torch"), "_scaled_grouped_mm", by_cudas_rules)
    rows = run(f"{BENCH} {SHAPES} --peers torch --cases forward,wgrad").json["rows"]
    assert all(row["speedup"] and row["over_bf16"] for row in rows), rows
    assert ["padded beforehand" in row["note"] for row in rows] == [True, True, False, False]


@pytest.mark.parametrize("fault", ["refuses", "is wrong"])
def test_a_failing_peer_costs_only_its_column(run, monkeypatch, fault):
    def peer(*arguments, **options):
        if fault == "refuses":
            raise RuntimeError("not on this device")
        return 2 * by_cudas_rules(*arguments, **options)

    monkeypatch.setattr(pytest.importorskip("torch"), "_scaled_grouped_mm", peer)
    (row,) = run(f"{BENCH} 2x9x16x16 --peers torch").json["rows"]
    assert (row["torch_us"], row["failure"]) == (None, "")
    assert row["over_bf16"]
    assert "torch refused" in row["note"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("bench grouped 8x8x8", "8x8x8 has no groups"),
        ("bench matmul 4x8x8x8", "4x8x8x8 has 4 groups"),
        ("bench grouped 0x8x8x8", "G is '0'"),
        ("tune 8x8x8 --grouped wgrad", "none is given"),
        ("tune 4x8x9x8 --grouped experts", "N is twice"),
        ("precompile --arch sm_90 4x8x8x8 --out-dtypes e4m3fn", "cannot have e4m3fn"),
    ],
)
def test_refusals(run, line, words):
    assert words in run(line).refusal()


def test_tune_searches_each_grouped_call(run, monkeypatch):
    searched = {}
    monkeypatch.setattr("fp8rt._cli.tune.Context", lambda *_, **__: fp8rt.Context(offline="sm_90"))
    monkeypatch.setattr("fp8rt._cli.tune.search_all", lambda plans, *_: searched.update(plans))
    assert run("tune 8x999x512x256 --scales block --grouped forward,wgrad,experts").status == 0
    products = [plan.explain().count("matmul_sm90_grouped") for plan in searched.values()]
    assert products == [1, 1, 8]
    assert all(plan.configs() for plan in searched.values())


@pytest.mark.parametrize("recipe", ["tensor", "row", "block"])
def test_precompile_plans_the_kernels_of_an_experts_layer(run, monkeypatch, recipe):
    planned = []
    monkeypatch.setattr(fp8rt.Plan, "prepare", lambda plan: planned.extend(kernel_lines(plan)))
    monkeypatch.setattr(fp8rt.Context, "kernels", lambda _: [])
    line = f"precompile --arch sm_90 16x8192x1024x512 --grouped experts --scales {recipe}"
    assert run(line).status == 0
    plan, layer = fp8rt.Plan(fp8rt.Context(offline="sm_90")), fp8rt.Experts(recipe, "gelu")
    shapes = (2048, 512), (2048, 4), (2048, 4), (16, 1024, 512), (16, 512, 512)
    inputs = list(map(fp8rt.placeholder, shapes, ["bfloat16", "int32", *["bfloat16"] * 3]))
    plan.experts_backward(layer, *plan.experts_forward(layer, *inputs), *inputs)
    assert set() < set(kernel_lines(plan)) <= set(planned)
