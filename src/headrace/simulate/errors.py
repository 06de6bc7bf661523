"""The faults that the simulator reports, and the places in the code that they point at."""

from __future__ import annotations

import linecache
from typing import NamedTuple

_LONGEST_QUOTE = 160  # a matrix instruction names a hundred registers


class Site(NamedTuple):
    """One instruction: its line in the simulated text, and the source lines it came from, innermost first."""

    language: str
    line: int
    text: str
    sources: tuple[tuple[str, int], ...] = ()

    def describe(self) -> list[str]:
        lines = []
        for depth, (path, number) in enumerate(self.sources):
            lines.append(f"{'called from ' if depth else ''}{path}:{number}")
            if source := linecache.getline(path, number).strip():
                lines.append(f"    {source}")
        text = " ".join(self.text.split())
        if len(text) > _LONGEST_QUOTE:
            text = f"{text[: _LONGEST_QUOTE - 55]} ... {text[-50:]}"
        return [*lines, f"{self.language} line {self.line}: {text}"]


class SimulationError(Exception):
    """A fault of the simulated kernel. `sides` holds each instruction involved, after the part that it played."""

    def __init__(self, message: str, *sides: tuple[str, Site]) -> None:
        super().__init__(message)
        self.message = message
        self.sides = list(sides)

    def __str__(self) -> str:
        lines = [self.message]
        for role, site in self.sides:
            lines += [f"  {role}:", *(f"    {line}" for line in site.describe())]
        return "\n".join(lines)


class PtxSyntaxError(SimulationError):
    """Text that is not PTX, or an instruction that the simulator does not model."""

    def __init__(self, message: str, line: int = 1, text: str = "") -> None:
        super().__init__(message, ("at", Site("PTX", line, text)))
        self.line = line


class LaunchError(SimulationError):
    """A launch that does not fit the kernel or the chip."""


class OutOfBoundsError(SimulationError):
    """An access outside the memory that the kernel was given, or a write to memory that it may only read."""


class MisalignedError(SimulationError):
    """An address that is not the multiple that its instruction needs."""


class UninitializedError(SimulationError):
    """A read of shared memory that nothing wrote."""


class RaceError(SimulationError):
    """Two accesses to one place, at least one a write, of which neither happens before the other."""


class MissingFenceError(SimulationError):
    """Two accesses that are ordered, but travel by paths that only a fence keeps in that order."""


class RegisterHazardError(SimulationError):
    """A register touched while an asynchronous matrix instruction owns it."""


class BarrierError(SimulationError):
    """A barrier used against its rules."""


class DeadlockError(SimulationError):
    """Threads that wait for something that can no longer happen."""


class StepLimitError(SimulationError):
    """A program that ran more instructions than `Checks.step_limit`."""


class IllegalInstructionError(SimulationError):
    """Operands that the hardware rejects or leaves undefined, such as a malformed descriptor."""


class TrapError(SimulationError):
    """The kernel stopped itself, with a trap or a failed assertion."""
