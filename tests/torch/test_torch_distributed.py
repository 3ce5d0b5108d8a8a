"""Data, tensor and expert parallelism: on four gloo ranks, and on one under NCCL."""

import functools
import os
import re
import subprocess
import sys

import pytest
import ranks


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    chosen = (it for it in request.session.items if it.path == request.path)
    pattern = "|".join({f"^{re.escape(it.callspec.params['name'])}$" for it in chosen})

    @functools.cache
    def run_on(device):
        folder, path = tmp_path_factory.mktemp("ranks"), os.pathsep.join(sys.path)
        env = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
        env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "TQDM_DISABLE": "1"}
        env |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
        # An exception would not be cached, and each test would run all scenarios again.
        command = [sys.executable, ranks.__file__, folder, device, pattern]
        subprocess.run(command, env=env, check=False)
        return folder

    return run_on


@pytest.mark.parametrize("name", ranks.scenarios())
def test_scenario(outcomes, device, name):
    outcome = outcomes(device.type) / name
    if failure := outcome.read_text() if outcome.exists() else "the ranks ended before it did":
        pytest.fail(failure, pytrace=False)
