"""DDP and FSDP2 on two ranks. Processes are slow to start, so one pair serves every test."""

import os
import subprocess
import sys

import pytest
import torch
import two_ranks
from torch_support import assert_near, assert_same


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    path = os.pathsep.join(sys.path)
    env = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, two_ranks.__file__]
    processes = [subprocess.Popen([*command, str(rank), folder], env=env) for rank in range(2)]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("kind", two_ranks.WRAPPERS)
@pytest.mark.parametrize("recipe", two_ranks.RECIPES)
def test_gradients_and_scalers_are_those_of_one_process(ranks, kind, recipe):
    gradients, state = two_ranks.shared_step(two_ranks.RECIPES[recipe], lambda it: it, slice(None))
    for results in ranks:
        averaged, found = results[kind, recipe]
        for half, expected in zip(averaged, gradients, strict=True):
            assert_near(2 * half, expected)
        assert_same(found, state)


@pytest.mark.parametrize("kind", two_ranks.WRAPPERS)
def test_ranks_agree_on_amaxes_and_discards_with_one_all_reduce(ranks, kind):
    for results in ranks:
        history, state, collectives = results[kind, "uneven"]
        assert history == [100, 100, 0]
        assert collectives == [["c10d::allreduce_"]] * 3
        assert_same(state, ranks[0][kind, "uneven"][1])


def test_only_the_named_group_takes_part(ranks):
    assert [results["own group"] for results in ranks] == [1, 2]


def test_fsdp_resumes_bit_for_bit_from_a_distributed_checkpoint(ranks):
    for results in ranks:
        assert_same(*results["resumed"])


def test_fsdp_holds_no_whole_weight_between_the_passes_unless_asked(ranks):
    (by_default, first_weight), (kept, _) = ranks[0]["held"]
    assert first_weight == [0]
    assert by_default < 2 * 24 * (40 + 136)
    assert kept >= by_default + 2 * 40 * 136


def test_ddp_shares_a_frozen_weight_once_with_its_default_options(ranks):
    for results in ranks:
        assert_near(results["frozen"], torch.full((2, 40), 16.0))


def test_ranks_with_different_layers_are_refused(ranks):
    assert "another rank has other delayed scalers" in ranks[1]["pipeline"]
