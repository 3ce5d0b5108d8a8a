import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# What would lead a consumer back to the checkout, or to the test environment's compiler.
HIDDEN = ("PYTHONPATH", "LD_LIBRARY_PATH", "FP8RT_LIBRARY", "FP8RT_NVRTC", "VIRTUAL_ENV")


@pytest.fixture(scope="session")
def run():
    def run(*command, cwd=None, **variables):
        environment = {name: value for name, value in os.environ.items() if name not in HIDDEN}
        environment |= {"FP8RT_DEVICE": "cpu", **{k: str(v) for k, v in variables.items()}}
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
        return done.stdout

    return run


@pytest.fixture(scope="session")
def prefix():
    if "FP8RT_PREFIX" not in os.environ:
        pytest.fail("FP8RT_PREFIX must name an installed library: run `make test-packaging`")
    return Path(os.environ["FP8RT_PREFIX"])


@pytest.fixture(scope="session")
def repository(run, tmp_path_factory):
    """The working tree as it stands, committed elsewhere."""
    folder = tmp_path_factory.mktemp("repository")
    run("git", "init", "-q", folder)
    git = ["git", f"--git-dir={folder}/.git", "-c", "user.name=test", "-c", "user.email="]
    run(*git, f"--work-tree={ROOT}", "add", "-A", cwd=ROOT)
    run(*git, f"--work-tree={ROOT}", "commit", "-qm", "Copy the working tree", cwd=ROOT)
    run("git", "checkout", "-q", ".", cwd=folder)
    return folder


@pytest.fixture
def consumers(tmp_path):
    return shutil.copytree(Path(__file__).with_name("consumers"), tmp_path / "consumers")
