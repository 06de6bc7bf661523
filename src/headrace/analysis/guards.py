"""What a compilation assumes of its launches."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from headrace.ir.plan import Crowded, Guard, Round, fewest_waves


@dataclass
class Guards:
    """A pass may assume whatever a launcher can check, unless a launch has already shown it false."""

    refused: frozenset[Guard] = frozenset()
    checked: bool = True  # whether anyone will check
    assumed: dict[Guard, None] = field(default_factory=dict)

    def allow(self, guards: Iterable[Guard]) -> bool:
        return all(self.checked and not self._is_refused(guard) for guard in guards)

    def _is_refused(self, guard: Guard) -> bool:
        if isinstance(guard, Round):
            return any(isinstance(other, Round) for other in self.refused)
        return guard.waves >= fewest_waves(self.refused) if isinstance(guard, Crowded) else guard in self.refused

    def assume(self, *guards: Guard) -> bool:
        """Assume all of these, or else none."""
        if not self.allow(guards):
            return False
        self.assumed.update(dict.fromkeys(guards))
        return True
