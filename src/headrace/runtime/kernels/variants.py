"""Choosing the variant that a launch needs, without finishing any that it does not.

A kernel is first compiled when it is first launched, and each guard is tried on that launch as soon as a pass assumes
it. If one fails, the compilation is given up there. What remains of it is a *fork*: the guards that failed, which send
this launch and those like it on to a variant. The kernel itself is compiled when a launch passes them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from headrace.ir import HeadraceError
from headrace.ir.launch import Launch
from headrace.ir.plan import Guard, Preference


class Refused(HeadraceError):
    """Stops a compilation that has assumed guards which its launch fails."""

    def __init__(self, failed: frozenset[Guard], parts: int) -> None:
        self.failed, self.parts = failed, parts


@dataclass
class Trial:
    """Call it with what a compilation has decided so far."""

    failing: Callable[[Collection[Guard], int], frozenset[Guard]]  # those that the launch fails, in so many parts
    passed: set[Guard] = field(default_factory=set)

    def __call__(self, launch: Launch) -> None:
        if fresh := [guard for guard in launch.assumed if guard not in self.passed]:
            if failed := self.failing(fresh, launch.parts):
                raise Refused(failed, launch.parts)
            self.passed.update(fresh)


def refused_after(refused: frozenset[Guard], failed: frozenset[Guard]) -> frozenset[Guard]:
    """What the next variant refuses. Without its preferences the code is so different that refusals start afresh."""
    return frozenset(guard for guard in failed if isinstance(guard, Preference)) or refused | failed


def identity(refused: frozenset[Guard]) -> tuple[str, ...]:
    """The same for refusals that give the same code. Preferences fall together."""
    return tuple(sorted({type(guard).__name__ if isinstance(guard, Preference) else repr(guard) for guard in refused}))
