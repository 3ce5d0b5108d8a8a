"""Runs scenarios on several ranks: `ranks.py FOLDER DEVICE [PATTERN]`.

Importing PyTorch costs seconds, so this process imports everything, starts no thread, and forks the
ranks. A failure would leave the others waiting in a collective, so it ends them all, and new ranks
take the remaining scenarios. FOLDER gets a file for each scenario, which is empty if it passed.
"""

import faulthandler
import functools
import importlib
import itertools
import os
import re
import signal
import sys
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import fp8rt.torch

MODULES = ["scenarios_data_parallel", "scenarios_fsdp", "scenarios_tensor_parallel"]
# Four gloo ranks or one under NCCL, whose time goes into compiling kernels.
RANKS, SECONDS = {"cpu": 4, "cuda": 1}, {"cpu": 90, "cuda": 300}


def scenario(**cases):
    """Marks a function of a `World`, to be run with each combination of these arguments."""

    def mark(function):
        function.cases = [*itertools.product(*cases.values())]
        return function

    return mark


def scenarios():
    return {
        "-".join([name, *map(str, case)]): (function, case)
        for module in map(importlib.import_module, MODULES)
        for name, function in vars(module).items()
        for case in getattr(function, "cases", ())
    }


class World:
    def __init__(self, rank, device, folder):
        self.rank, self.size, self.device, self.folder = rank, RANKS[device], device, folder

    @functools.cached_property
    def line(self):
        return init_device_mesh(self.device, (self.size,))

    @functools.cached_property
    def square(self):
        side = round(self.size**0.5)
        return init_device_mesh(self.device, (side, side), mesh_dim_names=("dp", "tp"))

    def gathered(self, value):
        dist.all_gather_object(values := [None] * self.size, value)
        return values


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def run_rank(world, store, todo):
    os.environ.update(RANK=str(world.rank), LOCAL_RANK=str(world.rank), WORLD_SIZE=str(world.size))
    torch.set_num_threads(1)
    fp8rt.Context("cpu", cpu_threads=1).make_default()
    warnings.filterwarnings("error", "fp8rt")
    warnings.filterwarnings("ignore", "fp8rt emulates")  # As Hopper does the recipe "mx".
    if world.device == "cuda":
        torch.cuda.set_device(0)
    backend, limit = "nccl" if world.device == "cuda" else "gloo", SECONDS[world.device]
    store = dist.FileStore(str(store), world.size)
    dist.init_process_group(backend, None, timedelta(seconds=limit), world.size, world.rank, store)
    for name, (function, case) in todo.items():
        faulthandler.dump_traceback_later(limit, exit=True)
        torch.manual_seed(0)
        start = time.process_time()
        try:
            function(world, *case)
        except BaseException:
            # In one step, since this rank may be killed at any moment.
            (draft := world.folder / f"draft-{world.rank}").write_text(traceback.format_exc())
            draft.rename(world.folder / name)
            if world.size > 1:
                raise
        dist.barrier()
        if world.rank == 0:
            (world.folder / name).touch()
            print(f"{time.process_time() - start:5.1f} s  {name}", flush=True)
        dist.barrier()


def fork_ranks(folder, device, todo):
    running = set()
    for rank in range(RANKS[device]):
        if not (pid := os.fork()):
            try:
                run_rank(World(rank, device, folder), folder / f"store-{len(todo)}", todo)
                os._exit(0)
            finally:
                os._exit(1)
        running.add(pid)
    while running:
        pid, status = os.wait()
        running.remove(pid)
        for other in running if status else ():
            os.kill(other, signal.SIGKILL)


@torch.no_grad()
def warm_up():
    """What every rank would otherwise import for itself. Autograd would forbid a later fork."""
    layer = fp8rt.torch.Linear(8, 8, device="meta")
    torch.compile(layer, backend="aot_eager")(torch.ones(8, 8, device="meta"))
    torch.compiler.reset()


def main(folder, device, pattern=""):
    folder, todo = (
        Path(folder),
        {key: it for key, it in scenarios().items() if re.search(pattern, key)},
    )
    # So that one rank runs all that several would.
    importlib.import_module("fp8rt.torch._fsdp").FEWEST_RANKS = 1
    if RANKS[device] == 1:  # CUDA does not survive a fork.
        run_rank(World(0, device, folder), folder / "store-0", todo)
        dist.destroy_process_group()
        return
    warm_up()
    while todo:
        fork_ranks(folder, device, todo)
        ended = [name for name in todo if (folder / name).exists()]
        left = [name for name in todo if name not in ended]
        if left and not (ended and (folder / ended[-1]).read_text()):
            (folder / left.pop(0)).write_text("a rank hung or crashed; its stack is in stderr")
        todo = {name: todo[name] for name in left}


if __name__ == "__main__":
    main(*sys.argv[1:])
