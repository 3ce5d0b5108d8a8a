"""Compiles PyTorch's programs with torch.compile, here or in workers that fill its disk cache."""

import contextlib
import fcntl
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from subprocess import DEVNULL, PIPE, Popen
from typing import Any, NamedTuple

from ..output import first_line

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


@contextlib.contextmanager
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


class Workers:
    """Starts on the jobs at once, in their order. `close` ends whatever is still running."""

    def __init__(self, jobs: list[Job], count: int, device: str, lock_path: str) -> None:
        script = f"from {__name__} import serve; serve()"
        self._command = [sys.executable, "-c", script, device, lock_path]
        # Each thread's process. None once the pool is closed.
        self._processes: dict[int, Any] | None = {}
        self._lock, self._pool = threading.Lock(), futures.ThreadPoolExecutor(count)
        self._futures = {self._pool.submit(self._compile, job): job for job in jobs}

    def results(self, seconds: float | None) -> Iterator[tuple[Job, str]]:
        """Each job that ends within the time, with the reason if it failed."""
        with contextlib.suppress(futures.TimeoutError):
            for future in futures.as_completed(self._futures, seconds):
                yield self._futures[future], future.result()

    def close(self) -> None:
        with self._lock:
            processes, self._processes = self._processes or {}, None
        for process in processes.values():
            process.kill()
        self._pool.shutdown()
        for process in processes.values():
            with contextlib.suppress(BrokenPipeError), process:
                pass  # Closes its pipes, and reaps it.

    def _compile(self, job: Job) -> str:
        """A process that dies costs only the job that it had."""
        with self._lock:
            if self._processes is None:
                return "cancelled"
            process: Any = self._processes.get(threading.get_ident())
            if process is None or process.poll() is not None:
                process = Popen(self._command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, text=True)
                self._processes[threading.get_ident()] = process
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(job), file=process.stdin, flush=True)
            if (reply := process.stdout.readline()).endswith("\n"):
                return str(json.loads(reply))
        return f"its compiler's process ended with status {process.wait()}"


def serve() -> None:
    device, lock_path = sys.argv[1:]
    # Compilers print what they like, so the replies take standard output away from them.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    import torch

    if device != "cpu":
        torch.cuda.set_device(device)
    with tuning_in_turns(lock_path):
        for line in sys.stdin:
            name, sizes, dtype, setting = json.loads(line)
            result = compile_job(Job(name, tuple(sizes), dtype, setting), device)
            if device != "cpu":
                # After a kernel's fault this raises, and a fresh process takes the next job.
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
            print(json.dumps(result if isinstance(result, str) else ""), file=replies, flush=True)
