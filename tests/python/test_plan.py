"""Contexts, plans, tuning and the cache. An offline context stands in for a GPU."""

import logging
import os
import signal
import threading

import pytest

import fp8rt
from fp8rt import _abi, placeholder
from fp8rt._library import lib
from frameworks import require_gpu
from oracle import exact, relative_error, sample


def planned(context):
    plan = fp8rt.Plan(context)
    x = plan.quantize(placeholder((2, 32, 256), "bfloat16"), "e4m3fn")
    y = plan.matmul(x, placeholder((128, 256), "e4m3fn").T, out_dtype="bfloat16")
    assert (y.shape, y.dtype.name) == ((2, 32, 128), "bfloat16")
    return plan


def test_a_with_block_chooses_the_context():
    default, limited = fp8rt.Context.current("cpu"), fp8rt.Context("cpu", cpu_threads=1)
    assert (limited.info.device, limited.info.processors) == ("cpu", 1)
    a = fp8rt.quantize(sample(8, 8))
    with limited:
        assert fp8rt.Context.current() is fp8rt.Context.current("cpu") is limited
        y = fp8rt.matmul(a, a.T)
    assert fp8rt.Context.current("cpu") is default
    assert limited._thread.calls
    assert relative_error(y, exact(a) @ exact(a).T) < 1e-5


@pytest.mark.parametrize("name", ["batch_invariant", "exclusive_device"])
def test_a_switch_reaches_the_library(name, monkeypatch):
    create, seen = lib.context_create, []
    monkeypatch.setattr(lib, "context_create", lambda *it: seen.append(it[0]) or create(*it))
    fp8rt.Context("cpu")
    fp8rt.Context("cpu", **{name: True})
    assert [getattr(options, name) for options in seen] == [0, 1]


def test_make_default_reaches_other_threads():
    default, other = fp8rt.Context.current("cpu"), fp8rt.Context("cpu")
    seen = []
    other.make_default()
    thread = threading.Thread(target=lambda: seen.append(fp8rt.Context.current("cpu")))
    thread.start()
    thread.join()
    default.make_default()
    assert seen == [other]


def test_real_arrays_plan_as_placeholders_do_and_do_not_run(kind):
    x, scaler = kind.put(sample(64, 256)), fp8rt.Scaler.delayed()
    w = fp8rt.quantize(kind.put(sample(128, 256)))
    real, imagined = fp8rt.Plan(), fp8rt.Plan(fp8rt.Context.current(kind.device))
    real.matmul(real.quantize(x, scaler=scaler), w.T)
    a = imagined.quantize(placeholder((64, 256), "float32"), scaler=scaler)
    imagined.matmul(a, placeholder((128, 256), "e4m3fn").T)
    assert real.context is imagined.context
    assert "matmul" in real.explain()
    assert (real.explain(), real.workspace_bytes) == (imagined.explain(), imagined.workspace_bytes)
    assert scaler.pending == 0


def test_placeholders_have_the_layouts_of_real_arrays():
    x = sample(24, 1368)
    q = fp8rt.quantize(x, block="row")
    pairs = [
        (q, {}),
        (q.packed("column_major"), {"order": "column_major"}),
        (fp8rt.from_codes(q.codes(), q.scales(), "e4m3fn"), {"padded": False}),
    ]
    for real, options in pairs:
        assert (
            placeholder(x.shape, "e4m3fn", "row", **options)._matrix.layout == real._matrix.layout
        )


def test_an_offline_plan_takes_arrays_from_the_cpu(tmp_path):
    context = fp8rt.Context(offline="sm_90", cache_dir=tmp_path / "cache")
    plan, w = fp8rt.Plan(context), fp8rt.quantize(sample(128, 256))
    a = plan.quantize(fp8rt.Array.empty((2, 32, 256), "bfloat16", "cpu"))
    plan.matmul(a, w.T, out_dtype="bfloat16")
    assert plan.explain() == planned(context).explain()


def test_an_offline_context_compiles_into_its_cache(tmp_path, caplog):
    folder = tmp_path / "cache"
    with caplog.at_level(logging.INFO, "fp8rt"):
        context = fp8rt.Context(offline="sm_90", cache_dir=folder)
        line = context.kernels()[0]
        context.compile([line])
    assert any(record.name == "fp8rt" for record in caplog.records)
    assert context.info.kernels_compiled == 1
    (entry,) = fp8rt.cache_entries(folder)
    assert (entry.contents, entry.damage, entry.is_tuning) == (line, "", False)
    assert entry.bytes == entry.path.stat().st_size
    fp8rt.clear_cache(folder, part="tuning")
    assert fp8rt.cache_entries(folder) == [entry]
    fp8rt.clear_cache(folder)
    assert fp8rt.cache_entries(folder) == []


def test_a_warning_reaches_logging(tmp_path, caplog):
    (tmp_path / "file").touch()
    context = fp8rt.Context(offline="sm_90", cache_dir=tmp_path / "file" / "cache")
    context.compile(context.kernels()[0])
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


def test_the_system_description_names_the_cache(tmp_path):
    assert str(tmp_path) in fp8rt.describe_system(cache_dir=tmp_path)


def test_the_cpu_has_nothing_to_tune():
    plan = planned(fp8rt.Context("cpu"))
    plan.prepare()
    result = plan.tune("exhaustive")
    assert (plan.configs(), result.timed, result.cancelled) == ([], 0, False)


@pytest.fixture
def answers(monkeypatch):
    """Replaces the tuner with five steps of nothing, and gives the callback's answers."""
    given = []

    def search(_plan, options, result, error):
        for done in range(1, 6):
            result.timed = done
            given.append(options.progress(None, _abi.TuneProgress(done=done, total=5, config=b"c")))
            if given[-1]:
                error.status = fp8rt.Status.CANCELLED
                return error.status
        return fp8rt.Status.OK

    monkeypatch.setattr(lib, "plan_tune", search)
    return given


def test_progress_can_end_a_search(answers):
    steps = []
    result = planned(None).tune(progress=lambda step: steps.append(step) or step.done < 2)
    assert steps[-1] == fp8rt.TuneProgress(done=2, total=5, config="c", failure="", seconds=0)
    assert (answers, result.timed, result.cancelled) == ([0, 1], 2, True)


def divide(step):
    return 1 / (step.done - 3)


def interrupt(step):
    if step.done == 3:
        os.kill(os.getpid(), signal.SIGINT)


@pytest.mark.parametrize(
    ("progress", "raised"), [(divide, ZeroDivisionError), (interrupt, KeyboardInterrupt)]
)
def test_an_exception_ends_a_search_and_is_raised_afterwards(answers, progress, raised):
    # A background job starts with this signal ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(raised):
        planned(None).tune(progress=progress)
    signal.signal(signal.SIGINT, previous)
    assert answers == [0, 0, 1]


@pytest.mark.gpu
def test_tuning_stores_a_winner_and_a_config_can_be_pinned(tmp_path):
    device = require_gpu()
    with fp8rt.Context(device, cache_dir=tmp_path / "cache"):
        a, w = (fp8rt.quantize(sample(rows, 512)).to(device) for rows in (64, 256))
        plan, steps = fp8rt.Plan(), []
        plan.matmul(a, w.T)
        result = plan.tune(progress=steps.append)
        y = fp8rt.matmul(a, w.T, config=plan.configs()[-1]).numpy()
    assert result.timed == sum(step.seconds > 0 for step in steps) > 0
    assert any(entry.is_tuning for entry in fp8rt.cache_entries(tmp_path / "cache"))
    assert relative_error(y, exact(a) @ exact(w).T) < 1e-3


def test_a_quantizing_strategy_can_be_pinned():
    context, x = fp8rt.Context(offline="sm_90"), placeholder((1024, 4096), "bfloat16")
    free = fp8rt.Plan(context)
    free.quantize(x)
    assert len(free.configs()) > 3
    for config in free.configs():
        pinned = fp8rt.Plan(context)
        pinned.quantize(x, config=config)
        assert f"{config} (pinned)" in pinned.explain()


@pytest.mark.gpu
def test_a_pinned_strategy_gives_the_same_bytes():
    x = fp8rt.Array.from_numpy(sample(300, 1000), require_gpu())
    pinned = fp8rt.quantize(x, config="strategy=split blocks=7")
    assert pinned.codes().tobytes() == fp8rt.quantize(x).codes().tobytes()
    with pytest.raises(fp8rt.Error, match="nonsense"):
        fp8rt.Scaler.delayed().quantize(x, config="strategy=nonsense")


def test_the_workspace_serves_a_ragged_matmul_pinned_to_another_family():
    def plan_for(architecture, config=None):
        plan = fp8rt.Plan(fp8rt.Context(offline=architecture))
        a, w = placeholder((8192, 512), "e4m3fn"), placeholder((64, 256, 512), "e4m3fn", stack=True)
        plan.grouped_matmul(a, w, placeholder((64,), "int32"), config=config)
        return plan

    pinned = plan_for("sm_90", plan_for("sm_89").configs()[0])
    assert plan_for("sm_90").workspace_bytes == pinned.workspace_bytes > 0


@pytest.mark.parametrize("tile", ["256x144x128", "256x192x128", "128x192x128"])
def test_a_tile_whose_epilogue_spills_can_be_pinned_but_is_not_offered(tile):
    def plan_for(config):
        plan, a = fp8rt.Plan(fp8rt.Context(offline="sm_90")), placeholder((4096, 4096), "e4m3fn")
        out = placeholder((4096, 4096), "bfloat16")
        plan.matmul(a, a.T, out=out, accumulate=True, fast_accum=True, config=config)
        return plan

    shape = f"tile={tile} schedule={'pingpong' if tile.startswith('128') else 'cooperative'}"
    assert (
        shape
        in plan_for(f"{shape} swap=0 stages=3 cluster=1x1 band=8 split=1 prefetch=0").explain()
    )
    assert not any(f"{shape} swap=0" in line for line in plan_for(None).configs("exhaustive"))


@pytest.mark.parametrize("block", ["row", "column"])
def test_a_plan_covers_fewer_rows_of_a_column_major_x(block, tmp_path):
    context = fp8rt.Context(offline="sm_90", cache_dir=tmp_path)
    most, fewer = fp8rt.Plan(context), fp8rt.Plan(context)
    for plan, rows in ((most, 8191), (fewer, 8184)):
        plan.quantize(placeholder((rows, 4096), "bfloat16", order="column_major"), block=block)
    assert most.workspace_bytes >= fewer.workspace_bytes
