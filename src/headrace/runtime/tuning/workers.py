"""Compiling many kernels at once, in processes that leave their results in the disk cache.

Nothing depends on a worker: whatever it has not done, or has failed at, is done again when the kernel is needed. The
workers are fresh interpreters, since a process that uses CUDA or threads cannot be forked safely.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from headrace import knobs
from headrace.ir import HeadraceError
from headrace.runtime.kernels import code
from headrace.runtime.kernels.build import Build

_SERVE = "import sys; sys.path[:] = sys.argv[1:]; from headrace.runtime.tuning.workers import serve; serve()"
_idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()


def precompile(builds: Sequence[Build], done: Callable[[], object] = bool) -> None:
    """Compile and assemble, calling `done` after each kernel."""
    jobs = min(knobs.compilation.workers or _cores(), len(builds))
    with ThreadPoolExecutor(max(jobs, 1)) as pool:
        for _ in pool.map(partial(_compile, elsewhere=jobs > 2), builds):
            done()


def _cores() -> int:
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 16)


def _compile(build: Build, elsewhere: bool) -> None:
    def prepare(candidate: Build) -> None:
        if elsewhere and candidate.is_portable and code.stored_code(candidate.hash) is None:
            job = candidate.tile_ir(), candidate.target, candidate.options, candidate.refused
            _delegate(knobs.cache.dir, candidate.hash, *job)

    with contextlib.suppress(HeadraceError):
        _ = build.vetted(prepare).binary


def _delegate(*job: Any) -> None:
    with contextlib.suppress(OSError, RecursionError, pickle.PicklingError):
        request = pickle.dumps(job)
        try:
            worker = _idle.get_nowait()
        except queue.Empty:
            command = [sys.executable, "-c", _SERVE, *sys.path]
            pipe = subprocess.PIPE
            worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        assert worker.stdin and worker.stdout
        worker.stdin.write(request)
        worker.stdin.flush()
        if worker.stdout.readline():
            _idle.put(worker)


def serve() -> None:
    """Take jobs from the parent until it closes the pipe."""
    answers, sys.stdout = sys.stdout, sys.stderr
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        knobs.cache.dir, key, kernel, target, options, refused = pickle.load(sys.stdin.buffer)
        with contextlib.suppress(HeadraceError):
            compiled = code.cached_code(key, partial(code.translate, kernel, target, options, refused))
            code.cached_binary(compiled.texts[target.language], target, options.enable_fp_fusion)
        print(file=answers, flush=True)


@atexit.register
def dismiss() -> None:
    while not _idle.empty():
        worker = _idle.get()
        worker.kill()
        worker.communicate()


def _disown() -> None:
    while not _idle.empty():
        _idle.get()


os.register_at_fork(after_in_child=_disown)
