import re
import stat
from pathlib import Path

import pytest

import fp8rt


def kernels(run, options=""):
    outcome = run(f"precompile --arch sm_90 --dry-run {options}")
    assert outcome.status == 0
    return set(outcome.out.splitlines())


def test_without_shapes_every_kernel_is_chosen(run):
    assert kernels(run) == set(fp8rt.Context(offline="sm_90").kernels())


def test_filters_drop_other_dtypes_and_keep_the_rest(run):
    chosen = kernels(run, "--formats e4m3fn --in-dtypes bfloat16 --out-dtypes bfloat16")
    others = ("=e5m2", "=e4m3fnuz", "=float16", "=float32", "out=e4m3fn")
    assert chosen == {line for line in kernels(run) if not any(name in line for name in others)}
    assert any("matmul" in line for line in chosen)


def test_formats_alone_keep_every_output_but_other_formats(run):
    others = ("=e5m2", "=e4m3fnuz")
    expected = {line for line in kernels(run) if not any(name in line for name in others)}
    assert kernels(run, "--formats e4m3fn") == expected


@pytest.mark.parametrize("rows", [1, 4096])
@pytest.mark.parametrize("out_block", ["tensor", "row", (1, 128)])
def test_filters_keep_all_that_an_fp8_output_needs(run, rows, out_block):
    plan = fp8rt.Plan(fp8rt.Context(offline="sm_90"))
    a, w = (fp8rt.placeholder((each, 1024), "e4m3fn") for each in (rows, 4096))
    plan.matmul(a, w.T, out_dtype="e5m2", out_block=out_block)
    needed = {line.split("|")[0].strip() for line in plan.explain().splitlines()[1:]}
    chosen = kernels(run, "--formats e4m3fn --in-dtypes bfloat16 --out-dtypes e5m2")
    assert set() < needed <= chosen
    assert not any("out=bfloat16" in line or "lhs=e5m2" in line for line in chosen)


@pytest.fixture
def planned(run, monkeypatch):
    """The kernels of the calls that `precompile` plans for a shape. None is compiled."""
    texts = []
    monkeypatch.setattr(fp8rt.Plan, "prepare", lambda plan: texts.append(plan.explain()))
    monkeypatch.setattr(fp8rt.Context, "kernels", lambda _: [])

    def planned(options):
        outcome = run(f"precompile --arch sm_90 4096x4096x1024 {options}")
        assert outcome.status == 0, outcome.err
        return texts.pop()

    return planned


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", {"plain bfloat16", "scale_bias bfloat16"}),
        ("--scales tensor", {"plain bfloat16"}),
        ("--scales tensor --epilogues plain,bias", {"plain bfloat16", "scale_bias bfloat16"}),
        ("--epilogues bias+accumulate --out-dtypes float32", {"accumulate float32"}),
        ("--scales tensor --out-dtypes e4m3fn", {"scale_bias e4m3fn", "plain float32"}),
        (
            "--scales block --epilogues bias,accumulate --out-dtypes e4m3fn,float16",
            {"scale_bias e4m3fn", "scale_bias float16", "accumulate float16"},
        ),
    ],
)
def test_shapes_get_the_epilogues_and_outputs_that_are_named(planned, options, expected):
    found = re.findall(r"epilogue=(\w+) out=(\w+)", planned(options))
    assert set(map(" ".join, found)) == expected


def test_a_baked_cache_serves_its_shapes_without_a_compiler(run, nvrtc, monkeypatch):
    line = "precompile --arch sm_90 --cache-dir baked 2x250x300 --epilogues bias"
    assert run(line).status == 0
    for entry in fp8rt.cache_entries("baked"):
        assert entry.path.stat().st_mode & stat.S_IROTH

    monkeypatch.setenv("FP8RT_NVRTC", "none")
    assert run(line).out.startswith("0 kernels compiled")
    context = fp8rt.Context(offline="sm_90", cache_dir="baked")
    plan = fp8rt.Plan(context)
    x, w = (
        plan.quantize(fp8rt.placeholder((rows, 300), "bfloat16"), "e4m3fn") for rows in (1, 250)
    )
    plan.matmul(x, w.T, fp8rt.placeholder((250,), "bfloat16"), out_dtype="bfloat16")
    plan.prepare()
    assert context.info.kernels_from_cache >= 2
    assert "NVRTC" in run(line, "--formats=e5m2").refusal()


def test_a_cache_that_cannot_be_written_is_a_failure(run, nvrtc):
    Path("file").write_text("")
    outcome = run("precompile --arch sm_90 --cache-dir file/cache")
    assert "file/cache" in outcome.refusal()


def test_list_verify_and_clear(run, nvrtc):
    fp8rt.Context(offline="sm_90").compile(["fill", "gather"])
    listing = run("cache list").out.splitlines()
    assert [line.split()[-1] for line in listing[:3]] == ["contents", "fill", "gather"]
    assert run("cache verify").out.startswith("2 kernels and 0 tuning results")

    path = fp8rt.cache_entries()[0].path
    path.write_bytes(path.read_bytes()[:-9])
    outcome = run("cache verify")
    assert "1 of 2 files damaged" in outcome.refusal()
    assert path.name in outcome.out
    assert "DAMAGED" in run("cache list").out

    stranger = path.with_name("notes.txt")
    stranger.write_text("mine")
    assert run("cache clear tuning").out.startswith("deleted 0 kernels")
    assert run("cache clear").out.startswith("deleted 2 kernels")
    assert fp8rt.cache_entries() == []
    assert stranger.read_text() == "mine"
