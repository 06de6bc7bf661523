"""Happens-before, by vector clocks.

An *agent* is anything whose accesses are in order among themselves: a warp, or a queue of asynchronous operations.
Every access takes the next tick of one counter. A warp's clock holds, for each agent, the latest tick that is known
to be over. Barriers merge clocks, and waiting for a queue advances that queue's entry. An access at tick `t` by
agent `a` happens before whatever a warp does next if `clock[a] >= t`. None of this depends on the order in which
the simulator happened to run the warps, which is why it may run them all as one vector.

A clock has a second half: the ticks that are over *and* have a proxy fence after them. It is merged in the same way,
so the fence may stand anywhere on the chain from the write to the asynchronous read.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..errors import Site

_ALWAYS = np.iinfo(np.int32).max


@dataclass(frozen=True, slots=True)
class Family:
    """Agents of one kind, such as the warps of a block. They have consecutive entries in a clock."""

    first: int
    count: int
    title: str
    """Names a member, once formatted with its number."""
    async_proxy: bool = False


@dataclass(slots=True)
class Party:
    """Who makes an access. `members` and `rows` are single numbers, or columns with a row for each address."""

    family: Family
    members: np.ndarray | int
    clocks: np.ndarray
    rows: np.ndarray | int
    """Which of `clocks` says what is over before the access begins."""
    tick: int
    threads: np.ndarray | None = None
    """A column of the threads, numbered across the cluster, if each may be out of step with the rest of its warp."""


class Order:
    """The clocks of the warps of one cluster of blocks."""

    def __init__(self, warps: int, other_agents: int) -> None:
        self.width = warps + other_agents
        self.clocks = np.zeros((warps, 2 * self.width), np.int32)
        np.fill_diagonal(self.clocks, _ALWAYS)  # a warp's own accesses are in program order
        self.converged_at = np.zeros(warps, np.int32)
        """When the threads of each warp were last ordered among themselves."""
        self.needs_proxy_fence = np.ones(self.width, bool)
        self._families: list[Family] = []
        self._sites: list[Site | None] = [None]  # tick 0 stands for "never"

    @property
    def now(self) -> int:
        return len(self._sites) - 1

    def enlist(self, count: int, title: str, async_proxy: bool = False) -> Family:
        """Makes room for more agents. The warps of all blocks come first, so that warp `w` has row and entry `w`."""
        first = sum(family.count for family in self._families)
        assert first + count <= self.width, "the kernel declared too few agents"
        self.needs_proxy_fence[first : first + count] = not async_proxy
        self._families.append(Family(first, count, title, async_proxy))
        return self._families[-1]

    def tick(self, site: Site) -> int:
        self._sites.append(site)
        return len(self._sites) - 1

    def site_at(self, tick: int) -> Site:
        site = self._sites[tick]
        assert site is not None
        return site

    def name(self, agent: int) -> str:
        family = next(family for family in self._families if agent < family.first + family.count)
        return family.title.format(agent - family.first)

    def blank(self) -> np.ndarray:
        return np.zeros(2 * self.width, np.int32)

    def release(self, warps: np.ndarray) -> np.ndarray:
        """A clock that holds all that these warps have done, and all that they know to be over."""
        clock = self.clocks[warps].max(axis=0)
        clock[warps] = self.now
        return clock

    def acquire(self, warps: np.ndarray, clock: np.ndarray) -> None:
        self.clocks[warps] = np.maximum(self.clocks[warps], clock)
        self.converged_at[warps] = self.now

    def observe(self, warps: np.ndarray, agents: np.ndarray, tick: int) -> None:
        """Each warp learns that its agent has finished everything up to `tick`."""
        self.clocks[warps, agents] = np.maximum(self.clocks[warps, agents], tick)

    def fence_proxy(self, warps: np.ndarray) -> None:
        self.clocks[warps, self.width :] = np.minimum(self.clocks[warps, : self.width], self.now)

    def first_unseen(self, warps: np.ndarray, ticks: np.ndarray) -> tuple[int, int, int] | None:
        """One of `warps`, an agent and that agent's entry in `ticks`, which does not happen before the warp."""
        unseen = self.clocks[warps, : len(ticks)] < ticks
        if not unseen.any():
            return None
        row, agent = np.argwhere(unseen)[0]
        return int(warps[row]), int(agent), int(ticks[agent])
