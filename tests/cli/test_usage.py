import os
import subprocess
import sys
from importlib import metadata

import pytest

import fp8rt


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "COMMAND"),
        ("bench", 2, "KIND"),
        ("bench matmul --scales rows", 2, "'rows' is not one of tensor, row"),
        ("bench matmul --time nan", 2, "--time: 'nan' is not a number from"),
        ("bench matmul random --count 0", 2, "--count: '0' is not a whole number from 1"),
        ("bench matmul --fast", 2, "unrecognized arguments: --fast"),
        ("info extra", 2, "unrecognized arguments: extra"),
        ("cache clear --cache-dir=", 2, "--cache-dir: it is empty"),
        ("precompile --arch= 4x4x4", 2, "--arch: it is empty"),
        ("bench matmul 1x1x1 --device=", 2, "--device: it is empty"),
        ("bench matmul 1x1x1 --config=", 2, "--config: it is empty"),
        ("cache verify", 1, "FP8RT_CACHE_DIR is"),
        ("tune 1x1x1 --cache-dir /dev/null/cache", 1, "cannot write /dev/null/cache"),
        ("precompile", 2, "--arch"),
        ("tune 1x1x1 --formats e4m3", 2, "'e4m3' is not one of e4m3fn"),
        ("bench matmul 4x0x4", 1, "N is '0'"),
        ("bench matmul huge", 1, "'huge' is not a shape (MxNxK), a set (large,"),
        ("bench matmul .", 1, "Is a directory"),
        ("bench matmul 1x1x1 2000000000x2000000000x16", 1, "needs about"),
        ("bench quantize 2000000000x2000000", 1, "needs about"),
        ("bench matmul 1x1x1 --device tpu", 1, "tpu"),
        ("bench matmul 1x1x1 --config tile=1", 1, "the CPU has no configurations"),
        ("bench matmul 1x1x1 --bf16 --peers none", 1, "--bf16 times PyTorch"),
        ("info --dev cpu", 2, "unrecognized arguments: --dev"),
        ("bench quantize --cases row,column", 2, "'column' is not one of static, dynamic,"),
        ("bench step --workers 0 --compile-limit 9", 1, "--workers is 0"),
        ("bench update 4x2000000", 1, "history"),
        ("bench overlap 8x8x8", 1, "needs an NVIDIA GPU"),
        ("tune 1x1x1", 1, "nothing to tune"),
        ("precompile --arch pentium", 1, "pentium"),
        ("precompile --arch sm_90 --scales row", 1, "none is given"),
        ("precompile --arch sm_90 --epilogues bias", 1, "--epilogues describes shapes"),
        (
            "precompile --arch sm_90 8x8x8 --out-dtypes e5m2 --epilogues accumulate",
            1,
            "e5m2 cannot accumulate",
        ),
        ("cache verify --cache-dir nowhere", 1, "nowhere, which is not a folder"),
    ],
)
def test_bad_input_gets_one_line_and_no_work(run, line, status, message):
    outcome = run(line)
    assert message in outcome.refusal(status)
    assert outcome.out == ""


def test_info_shows_the_cpu_and_the_cache(run):
    outcome = run("info --cache-dir elsewhere")
    assert outcome.status == 0
    assert outcome.out.startswith(f"Will use cpu: {fp8rt.Context('cpu').info.name}\n")
    assert "elsewhere" in outcome.out


def test_info_says_when_fp8_is_emulated(run, monkeypatch):
    assert "emulates" not in run("info").out
    monkeypatch.setattr("fp8rt._cli.info.Context", lambda *_, **__: fp8rt.Context(offline="sm_80"))
    assert "fp8rt emulates FP8 in 16 bits on sm_80" in run("info").out


def test_info_fails_after_its_report_on_a_device_that_cannot_be_used(run):
    outcome = run("info --device tpu")
    assert "tpu" in outcome.refusal()
    assert outcome.out.startswith("No device will be used: ")
    assert "cache" in outcome.out


def test_the_module_runs_as_a_program():
    done = subprocess.run([sys.executable, "-m", "fp8rt", "--version"], capture_output=True)
    assert (done.returncode, done.stdout.decode()) == (0, f"fp8rt {fp8rt.__version__}\n")


@pytest.mark.skipif("FP8RT_LIBRARY" in os.environ, reason="the package runs from its source")
def test_the_package_installs_the_command():
    (script,) = metadata.entry_points(group="console_scripts", name="fp8rt")
    assert script.load()(["cache", "list"]) == 0


def test_a_closed_pipe_ends_the_command_quietly():
    command = [sys.executable, "-m", "fp8rt", "info"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141
