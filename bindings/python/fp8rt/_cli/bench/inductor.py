"""Compiles one of PyTorch's programs under one of torch.compile's settings."""

from __future__ import annotations

import fcntl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..text import first_line

_DESCENT = {"coordinate_descent_tuning": True}
SETTINGS: dict[str, dict[str, bool]] = {
    "default": {},
    "descent": _DESCENT,
    "cooperative": _DESCENT | {"triton.cooperative_reductions": True},
}


class Job(NamedTuple):
    # A case with the sizes M and K, or a recipe with M, N and K.
    name: str
    sizes: tuple[int, ...]
    dtype: str
    setting: str


def compile_job(job: Job, device: str) -> Callable[..., Any] | str:
    """The program after a first call, which compiles and tunes it, or else why that failed."""
    import torch
    from torch._inductor import config

    from .torch_programs import program_and_inputs

    # Processes already share the cores, so none needs a pool of its own. And kernels that come back
    # from a bundle can forget that they were tuned, while those from their own files do not.
    config.compile_threads = 1
    config.bundle_triton_into_fx_graph_cache = False
    try:
        program, inputs = program_and_inputs(job.name, job.sizes, job.dtype, device)
        # Dynamo keeps only a few compiles for each code object.
        program.__code__ = program.__code__.replace()
        compiled: Callable[..., Any] = torch.compile(
            program, fullgraph=True, dynamic=False, options=SETTINGS[job.setting]
        )
        compiled(*inputs)
    except Exception as error:  # A compiler's bug can raise anything.
        cause = getattr(error, "inner_exception", error)
        return f"{type(cause).__name__}: {first_line(cause)[:120]}"
    return compiled


@contextmanager
def tuning_in_turns(lock_path: str) -> Iterator[None]:
    """Makes Inductor time a kernel only while no other process that shares the lock does."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    bench = CachingAutotuner.bench

    def bench_alone(*arguments: Any, **options: Any) -> Any:
        with open(lock_path) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return bench(*arguments, **options)

    CachingAutotuner.bench = bench_alone
    try:
        yield
    finally:
        CachingAutotuner.bench = bench
