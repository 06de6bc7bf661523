"""Running scripts side by side, each worker in a process that is replaced if it hangs, dies or faults the GPU."""

from __future__ import annotations

import math
import multiprocessing
import os
import re
import time
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

from differential import run_script
from pairing import pairings

SECONDS_FOR_A_KERNEL = 60


class Failure(NamedTuple):
    kind: str  # the same for failures that probably have one cause
    report: str


class Job(NamedTuple):
    seed: int
    script: str
    verify: bool = True  # the IR after every pass


class Outcome(NamedTuple):
    failure: Failure | None
    fired: frozenset[str] = frozenset()  # the topics of the optimisations in the code that ran


def _attempt(job: Job) -> Outcome:
    os.environ["HEADRACE_VERIFY"] = str(int(job.verify))
    try:
        with pairings() as paired:
            ran = run_script(job.script)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        words = re.sub(r"\S*\d\S*|`.*?`", "_", str(error).partition("\n")[0])[:50]
        kind = f"{type(error).__name__} in {Path(frame.filename).stem}.{frame.name}: {words}"
        return Outcome(Failure(kind, "".join(traceback.format_exception(error, limit=-4))))
    topics = [remark.topic for remark in ran.remarks if remark.outcome == "done"]
    unused = set() if any(paired) else {"multicast"}  # its code is there, but this launch did not take it
    return Outcome(None, frozenset(topics + ["variant"] * bool(ran.refused)) - unused)


def _serve(pipe: Connection) -> None:
    while True:
        pipe.send(_attempt(pipe.recv()))


@dataclass
class _Worker:
    job: Job | None = None
    since: float = 0

    def __post_init__(self) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def give(self, job: Job) -> None:
        self.job, self.since = job, time.monotonic()
        self.pipe.send(job)

    def outcome(self) -> Outcome | None:
        """None while it may yet come."""
        try:
            if self.pipe.poll():
                return self.pipe.recv()
        except (EOFError, ConnectionError):
            return Outcome(Failure("the process died", ""))
        return Outcome(Failure("a hang", "")) if time.monotonic() - self.since > SECONDS_FOR_A_KERNEL else None

    def end(self) -> None:
        self.process.kill()
        self.process.join()


def outcomes(jobs: Iterable[Job], width: int, seconds: float = math.inf) -> Iterator[tuple[Job, Outcome]]:
    """No job is started after so many `seconds`. Every one that was started gets an outcome."""
    deadline, left = time.monotonic() + seconds, iter(jobs)
    idle, busy = [_Worker() for _ in range(width)], list[_Worker]()
    try:
        while True:
            while idle and time.monotonic() < deadline and (job := next(left, None)):
                busy.append(idle.pop())
                busy[-1].give(job)
            if not busy:
                return
            wait([worker.pipe for worker in busy], timeout=1)
            for worker in list(busy):
                if (outcome := worker.outcome()) and worker.job:
                    busy.remove(worker)
                    if outcome.failure:
                        worker.end()
                    idle.append(_Worker() if outcome.failure else worker)
                    yield worker.job, outcome
    finally:
        for worker in idle + busy:
            worker.end()


def attempt_apart(script: str) -> Failure | None:
    ((_, outcome),) = outcomes([Job(0, script)], 1)
    return outcome.failure
