"""Processes that fill Inductor's cache on disk, since each first call takes seconds."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator

from .inductor import Job, compile_job, tuning_in_turns


class Workers:
    """Starts on the jobs at once, in their order. `close` ends whatever is still running."""

    def __init__(self, jobs: list[Job], count: int, device: str, lock_path: str) -> None:
        self._jobs = jobs
        self._command = [sys.executable, "-m", __name__, device, lock_path]
        self._waiting = deque(jobs)
        self._done: queue.SimpleQueue[tuple[Job, str]] = queue.SimpleQueue()
        self._processes: list[subprocess.Popen[str]] = []
        self._lock = threading.Lock()
        self._threads = [threading.Thread(target=self._feed) for _ in jobs[:count]]
        self._start = time.monotonic()
        for thread in self._threads:
            thread.start()

    def results(self, seconds: float | None) -> Iterator[tuple[Job, str]]:
        """Each job that ends within the time, with the reason if it failed."""
        for _ in self._jobs:
            left = None if seconds is None else max(self._start + seconds - time.monotonic(), 0)
            try:
                yield self._done.get(timeout=left)
            except queue.Empty:
                return

    def close(self) -> None:
        with self._lock:
            self._waiting.clear()
            for process in self._processes:
                process.kill()
        for thread in self._threads:
            thread.join()

    def _feed(self) -> None:
        """A process that dies costs only the job that it had."""
        while True:
            with self._lock:
                if not self._waiting:
                    return
                job: Job | None = self._waiting.popleft()
                process = subprocess.Popen(
                    self._command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    text=True,
                )
                self._processes.append(process)
            with contextlib.suppress(BrokenPipeError), process:
                while job and (failure := _ask(process, job)) is not None:
                    self._done.put((job, failure))
                    with self._lock:
                        job = self._waiting.popleft() if self._waiting else None
            if job:
                self._done.put((job, f"its compiler's process ended with status {process.wait()}"))


def _ask(process: subprocess.Popen[str], job: Job) -> str | None:
    assert process.stdin
    assert process.stdout
    print(json.dumps(job), file=process.stdin, flush=True)
    reply = process.stdout.readline()
    return str(json.loads(reply)) if reply.endswith("\n") else None


def _serve(device: str, lock_path: str) -> None:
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


if __name__ == "__main__":
    _serve(*sys.argv[1:])
