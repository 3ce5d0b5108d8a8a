"""The Python package, as pip installs it into environments of its own."""

import sys
import zipfile

import pytest

PRODUCT = "21 6\n6 5\n"
# Optimizing would take most of the suite's time, and changes nothing about a package.
QUICKLY = "--config-settings=cmake.build-type=None"
COMPILE = """
import fp8rt
context = fp8rt.Context(offline="sm_90", cache_dir="cache")
context.compile("fill")
print(context.info.kernels_compiled, fp8rt.describe_system())
"""


@pytest.fixture(scope="module")
def wheel(run, repository, tmp_path_factory):
    """pip makes it of the sdist, which is how it installs one."""
    dist = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--sdist", "-nx", "-o", dist, repository)
    (sdist,) = dist.glob("*.tar.gz")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", QUICKLY, "-w", dist, sdist)
    (wheel,) = dist.glob("*.whl")
    return wheel


@pytest.fixture
def install(run, tmp_path):
    def install(*requirement):
        run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
        python = tmp_path / "venv/bin/python"
        run(
            sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *requirement
        )
        return python

    return install


def test_the_wheel_is_for_any_python_and_typed(wheel):
    assert "-py3-none-linux_" in wheel.name
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {"fp8rt/py.typed", "fp8rt/libfp8rt.so", "fp8rt/libfp8rt_xla.so"} <= names
    assert {name.partition("/")[0].partition("-")[0] for name in names} == {"fp8rt"}


def test_a_wheel_from_the_sdist_multiplies_and_finds_its_extras_nvrtc(
    run, install, wheel, consumers
):
    python = install(f"{wheel}[cuda13]")
    assert run(python, "main.py", cwd=consumers) == PRODUCT
    assert run(python.with_name("fp8rt"), "--version").startswith("fp8rt 1.")
    compiled, report = run(python, "-c", COMPILE, cwd=consumers).split(maxsplit=1)
    assert compiled == "1"
    assert f"{python.parents[1]}/lib/" in report.partition("NVIDIA compiler:")[2].splitlines()[0]


def test_from_a_git_url(run, install, repository, consumers):
    python = install(QUICKLY, f"fp8rt @ git+{repository.as_uri()}")
    assert run(python, "main.py", cwd=consumers) == PRODUCT
