"""Barriers at which warps are counted: the numbered barriers of a block, and the barrier of a cluster."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..errors import BarrierError
from .lanes import Lanes, numbered

if TYPE_CHECKING:
    from .block import Block


@dataclass(slots=True)
class Meeting:
    """One use of a barrier, from the first arrival to the last."""

    expected: int | None
    """How many warps it takes; None stands for all that have not ended."""
    clock: np.ndarray
    arrived_at: np.ndarray
    """The tick of each warp's arrival, or zero."""
    over: bool = False
    voters: int = 0
    ayes: int = 0


class Barrier:
    def __init__(self, name: str, blocks: Sequence[Block]) -> None:
        self.name = name
        self.latest: dict[int, Meeting] = {}
        """For a barrier that is waited for apart: the meeting of each warp that has arrived but not yet waited."""
        self._blocks = blocks
        self._order = blocks[0].order
        self._meeting: Meeting | None = None
        self._previous: Meeting | None = None

    def arrive(self, block: Block, lanes: Lanes, expected: int | None) -> Meeting:
        order, warps = self._order, block.rows(lanes)
        if self._meeting is None or self.is_over(self._meeting):
            self._previous = self._meeting
            self._meeting = Meeting(expected, order.blank(), np.zeros(len(order.clocks), np.int32))
        meeting = self._meeting
        self._check_arrival(block, warps, meeting, expected)
        meeting.arrived_at[warps] = block.tick()
        np.maximum(meeting.clock, order.release(warps), out=meeting.clock)
        return meeting

    def is_over(self, meeting: Meeting) -> bool:
        if not meeting.over:
            if meeting.expected is None:
                meeting.over = all(meeting.arrived_at[block.rows(block.live)].all() for block in self._blocks)
            else:
                meeting.over = bool(np.count_nonzero(meeting.arrived_at) == meeting.expected)
        return meeting.over

    def leave(self, block: Block, lanes: Lanes, meeting: Meeting) -> bool:
        """If the meeting is over, orders these threads after everything that came before it."""
        if self.is_over(meeting):
            self._order.acquire(block.rows(lanes), meeting.clock)
        return meeting.over

    def describe(self, meeting: Meeting) -> str:
        needed = "every warp" if meeting.expected is None else f"{meeting.expected} warps"
        present = numbered("warp", meeting.arrived_at.nonzero()[0].tolist())
        return f"{self.name}, which needs {needed} and has {present}"

    def _check_arrival(self, block: Block, warps: np.ndarray, meeting: Meeting, expected: int | None) -> None:
        order, arrived_at = self._order, meeting.arrived_at
        present = np.count_nonzero(arrived_at)
        everyone = sum(len(each.live.warps) for each in self._blocks) if present else 0
        if present and (expected or everyone) != (meeting.expected or everyone):
            raise BarrierError(
                f"{order.name(warps[0])} expects {expected or everyone} warps at {self.describe(meeting)}",
                ("an earlier arrival", order.site_at(arrived_at.max())),
            )
        if present and arrived_at[warps].any():
            warp = warps[arrived_at[warps].argmax()]
            raise BarrierError(
                f"{order.name(warp)} arrives a second time at {self.describe(meeting)}",
                ("its first arrival", order.site_at(arrived_at[warp])),
            )
        if expected is not None and present + len(warps) > expected:
            raise BarrierError(f"{present + len(warps)} warps arrive at {self.name}, which is to count {expected}")
        if self._previous and block.checks.races and (unseen := order.first_unseen(warps, self._previous.arrived_at)):
            warp, other, tick = unseen
            raise BarrierError(
                f"{order.name(warp)} may arrive at {self.name} before its previous use is over, and be counted there",
                (f"the arrival of {order.name(other)} at that use", order.site_at(tick)),
            )
