"""The ring whose sides hear from each other through mbarriers: a `full` one for each slot, and perhaps an `empty` one.

It serves TMA loads, the channels between teams, TMEM, the completion of MMAs, and consumers in ping-pong.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from headrace import ir
from headrace.ir import Builder, Value
from headrace.pipeline.ring import Position, Ring, step


class Arrival(enum.Enum):
    """What arrives at an mbarrier."""

    WARPS = enum.auto()  # each warp, when it gets there
    WRITES = enum.auto()  # likewise, after a fence that shows its writes to TMA and the tensor cores
    COPIES = enum.auto()  # each thread, once its `cp.async` copies have landed
    TMA = enum.auto()  # nothing but the bytes of TMA copies, which the writer has told it to expect
    MMAS = enum.auto()  # one `tcgen05.commit`, once the MMAs that were issued are over


class Mbarriers(NamedTuple):
    """One for each slot."""

    ring: Value
    arrival: Arrival

    def arrive(self, b: Builder, slot: Value, when: Value | None = None, fence: bool = False) -> None:
        if self.arrival is Arrival.MMAS:
            b.add(ir.CommitMmas(self.ring, slot, when))
        elif self.arrival is not Arrival.TMA:
            after_copies = self.arrival is Arrival.COPIES
            fence |= self.arrival is Arrival.WRITES
            b.add(ir.MbarrierArrive(self.ring, slot, when, after_copies=after_copies, fence=fence))


def allocate_mbarriers(
    b: Builder, slots: int, arrival: Arrival, count: int = 1, teams: bool = False, tmem: bool = False
) -> Mbarriers:
    """A phase ends after `count` arrivals. Those between `teams` need no barrier of lowering's around them."""
    return Mbarriers(b(ir.AllocMbarriers(slots, count, teams, tmem)), arrival)


class MbarrierRing(Ring):
    """Without `empty`, it is program order or a barrier that keeps the writer from overtaking the reader.

    Between `teams`, each side steps its own copy of one counter. Mbarriers and counters last for the whole kernel, so
    a loop that runs again just carries on.
    """

    def __init__(
        self,
        top: Builder,
        depth: int,
        full: Mbarriers,
        empty: Mbarriers | None = None,
        buffers: tuple[Value, ...] = (),
        teams: bool = False,
    ) -> None:
        super().__init__(top, depth, buffers)
        self.full = full
        self.empty = empty
        self._teams = teams

    def acquire(
        self, b: Builder, when: Value | None = None, at: Position | None = None, first_warp: bool = False
    ) -> Position:
        """Wait until the slot `at`, or else the next, has been released.

        A fresh mbarrier counts as having ended a phase of parity 1, so the first lap does not block. With `first_warp`
        the other warps do not wait: one that takes no part in the handshake could be lapped, and wait for ever.
        """
        at = at or super().acquire(b, when)
        if self.empty:
            previous_lap = b.binary("xor", at.phase, 1)
            tmem = tuple(buffer for buffer in self.buffers if isinstance(buffer.type, ir.TmemBuffer))
            b.add(ir.MbarrierWait(self.empty.ring, at.slot, previous_lap, tmem, when, first_warp))
        return at

    def expect(self, b: Builder, at: Position, size: int, when: Value | None) -> None:
        """Before TMA copies of `size` bytes to the slot. A writer that is its own reader names the buffers."""
        b.add(ir.ExpectTx(self.full.ring, at.slot, size, when, () if self._teams else self.buffers))

    def commit(self, b: Builder, at: Position, when: Value | None = None) -> None:
        self.full.arrive(b, at.slot, when)

    def wait(
        self,
        b: Builder,
        when: Value | None = None,
        at: Position | None = None,
        first_warp: bool = False,
        fence: bool = False,
    ) -> Position:
        """Wait until the slot `at`, or else the next, is full. After a `fence`, dots may read what was copied."""
        at = at or step(b, self.head if self._teams else self.tail, when)
        b.add(ir.MbarrierWait(self.full.ring, at.slot, at.phase, self.buffers, when, first_warp, fence))
        return at

    def release(self, b: Builder, at: Position, fence: bool = False) -> None:
        """With `fence`, an engine may then overwrite what the threads have read."""
        if self.empty:
            self.empty.arrive(b, at.slot, fence=fence)

    def release_oldest(self, b: Builder, when: Value | None, fence: bool) -> None:
        """A release that names no slot, so that it can still be moved to wherever the dots that read it are over."""
        if self.empty:
            b.add(ir.Release(self.empty.ring, self.tail, self.buffers, when, fence=fence))
