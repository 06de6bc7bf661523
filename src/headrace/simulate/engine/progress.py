"""A progress bar for launches that take long, when there is a terminal to draw it on."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import rich.progress

QUIET_SECONDS = 2.0


class Progress:
    def __init__(self, name: str, programs: int) -> None:
        self.done = 0
        self._name, self._programs = name, programs
        self._due = time.monotonic() + QUIET_SECONDS if sys.stderr and sys.stderr.isatty() else None
        self._bar: rich.progress.Progress | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def refresh(self, steps: int) -> None:
        """`steps` is how many instructions the running program has run."""
        if self._due is None or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + 0.1
        self._bar = bar = self._bar or self._start()
        status = f"{self.done}/{self._programs} programs, instruction {steps:,}"
        bar.update(bar.task_ids[0], completed=self.done, status=status, refresh=True)

    def _start(self) -> rich.progress.Progress:
        from rich import console, progress  # most launches are over before they would have been imported

        bar = progress.Progress(
            progress.TextColumn("simulating {task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[status]}"),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
        )
        bar.add_task(self._name, total=self._programs, status="")
        bar.start()
        return bar
