"""What a compilation assumes of its launches."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from headrace.ir.plan import Crowded, Guard, Preference


@dataclass
class Guards:
    """A pass may assume whatever a launcher can check, unless a launch has already shown it false.

    Of the kinds of `Preference`, the first to be assumed is the kernel's only one.
    """

    refused: frozenset[Guard] = frozenset()
    checked: bool = True  # whether anyone will check
    assumed: dict[Guard, None] = field(default_factory=dict)

    def allow(self, guards: Iterable[Guard]) -> bool:
        return all(self.checked and not self._is_barred(guard) for guard in guards)

    def _is_barred(self, guard: Guard) -> bool:
        if not isinstance(guard, Preference):
            return guard in self.refused
        rivals = [*self.refused, *(other for other in self.assumed if type(other) is not type(guard))]
        return any(isinstance(other, Preference) for other in rivals)

    def assume(self, *guards: Guard) -> bool:
        """Assume all of these, or else none."""
        if not self.allow(guards):
            return False
        self.assumed.update(dict.fromkeys(guards))
        return True

    def grid_is_small(self, guard: Crowded) -> bool:
        """Only the first pass to ask has its guard checked, and later ones share the answer, so nothing but speed may
        rest on it. A kernel with another kind of preference takes every grid to be large."""
        if not any(isinstance(other, Crowded) for other in self.assumed):
            self.assume(guard)
        return self.knows_small_grid

    @property
    def knows_small_grid(self) -> bool:
        return any(isinstance(other, Crowded) for other in self.refused)
