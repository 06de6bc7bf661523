"""Timing candidates: all are compiled at once, and those that come out alike are timed once."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from headrace import store
from headrace.runtime.arguments.spelling import spell
from headrace.runtime.errors import CompileTimeAssertionFailure, OutOfResources, PTXASError
from headrace.runtime.kernels.build import Build
from headrace.runtime.tuning.config import Config

UNUSABLE = OutOfResources, CompileTimeAssertionFailure, PTXASError
"""The errors for which a candidate is passed over."""

Timings = list[list[float]]  # for each candidate, its quantiles


def remembered(key: str | None, measure: Callable[[], Timings]) -> Timings:
    """From the disk cache if there is a key, and otherwise measured."""
    if key and (stored := store.read("tuning", key)):
        return json.loads(stored)
    timings = measure()
    if key:
        store.write("tuning", key, json.dumps(timings).encode())
    return timings


def time_each(name: str, candidates: Sequence[tuple[Config, Build | None]], bench: Callable[[Config], Any]) -> Timings:
    """A candidate has a build if it is known what it would load on a GPU."""
    from headrace.runtime.tuning.workers import precompile

    seen: dict[object, list[float]] = {}
    timings = []
    with _Progress(name, 2 * len(candidates)) as progress:
        precompile([build for _, build in candidates if build], progress.advance)
        for config, build in candidates:
            if (behaviour := _behaviour(config, build)) not in seen:
                found = bench(config)
                seen[behaviour] = list(map(float, found if isinstance(found, Iterable) else [found]))
            timings.append(seen[behaviour])
            progress.advance()
    return timings


def _behaviour(config: Config, build: Build | None) -> object:
    """Equal for candidates that launch the same code in the same way, as those that differ in an unused hint do."""
    with contextlib.suppress(*UNUSABLE):
        if build and not config.pre_hook:
            return spell(config.kwargs), build.vetted().code.plan, build.vetted().assembly
    return id(config)


class _Progress:
    """One line on a terminal, which is rubbed out afterwards."""

    def __init__(self, name: str, steps: int) -> None:
        self._name, self._steps, self._done = name, steps, 0

    def __enter__(self) -> _Progress:
        return self

    def advance(self) -> None:
        self._done += 1
        self._show(f"autotuning {self._name}: {self._done / self._steps:.0%}")

    def __exit__(self, *exception: object) -> None:
        self._show("")

    def _show(self, text: str) -> None:
        if sys.stderr and sys.stderr.isatty():
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
