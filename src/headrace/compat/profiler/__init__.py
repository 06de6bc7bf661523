"""`triton.profiler`: the time and the metrics of each named scope, and of each kernel that Headrace launches.

A span's time is that between two events on the current stream, so it includes any wait for the host. Other libraries'
kernels count only towards the scope that they are in. With no GPU, times are the wall clock's.
"""

from __future__ import annotations

import json
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from headrace import knobs
from headrace.compat.profiler.viewer import FORMAT
from headrace.runtime.devices.timing import Instant

__all__ = ["activate", "deactivate", "enter_scope", "exit_scope", "finalize", "scope", "start"]

_UNREAD_SPANS = 4096  # more than this, and they are waited for and added up

Metrics = Mapping[str, float]


class _Session:
    def __init__(self, name: str) -> None:
        self.name, self.is_active = name, False
        self.totals: defaultdict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        self.unread: list[tuple[tuple[str, ...], Instant, Instant]] = []

    def add(self, path: tuple[str, ...], metrics: Metrics, start: Instant, end: Instant) -> None:
        self.totals[path].update({**metrics, "count": 1})
        self.unread.append((path, start, end))
        if len(self.unread) > _UNREAD_SPANS:
            self.read()

    def read(self) -> None:
        spans, self.unread = self.unread, []
        for path, start, end in spans:
            self.totals[path].update({"time": end.milliseconds_since(start) / 1e3})


class _Scopes(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[str, Metrics, Instant | None]] = []


_sessions: dict[int, _Session] = {}
_scopes = _Scopes()


def start(name: str | None = None, **how: object) -> int:
    """Begin a profile, which `finalize` writes to `<name>.hatchet`. Options in `how` change nothing."""
    number = max(_sessions, default=-1) + 1
    _sessions[number] = _Session(name or "proton")
    activate(number)
    return number


def activate(session: int | None = None) -> None:
    _switch(session, True)


def deactivate(session: int | None = None) -> None:
    _switch(session, False)


def finalize(session: int | None = None, output_format: str = "") -> None:
    deactivate(session)
    for number in list(_sessions) if session is None else [session]:
        done = _sessions.pop(number)
        done.read()
        Path(f"{done.name}.hatchet").write_text(json.dumps({"format": FORMAT, "spans": sorted(done.totals.items())}))


def enter_scope(name: str, *, metrics: Metrics | None = None) -> None:
    _scopes.open.append((name, metrics or {}, Instant() if _active() else None))


def exit_scope() -> None:
    path = tuple(name for name, _, _ in _scopes.open)
    _, metrics, started = _scopes.open.pop()
    if started:
        ended = Instant()
        for session in _active():
            session.add(path, metrics, started, ended)


@contextmanager
def scope(name: str, metrics: Metrics | None = None) -> Iterator[None]:
    enter_scope(name, metrics=metrics)
    try:
        yield
    finally:
        exit_scope()


def _active() -> list[_Session]:
    return [session for session in _sessions.values() if session.is_active]


def _switch(session: int | None, on: bool) -> None:
    for chosen in _sessions.values() if session is None else [_sessions[session]]:
        chosen.is_active = on
    for chain, hook in (knobs.runtime.launch_enter_hook, _before), (knobs.runtime.launch_exit_hook, _after):
        (chain.add if _active() else chain.remove)(hook)


def _before(launch: Any) -> None:
    told = launch.get()
    enter_scope(told["name"], metrics={key: value for key, value in told.items() if key.startswith(("flops", "bytes"))})


def _after(launch: Any) -> None:
    exit_scope()
