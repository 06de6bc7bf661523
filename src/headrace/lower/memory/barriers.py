"""Placing barriers, from the touches that lowering left.

The pass follows which accesses no barrier has yet covered, and puts one just before the first access that conflicts
with them. An asynchronous access conflicts when it starts, but counts as made only at its wait. Which slot of a ring is
meant makes no difference here: that a slot is free at all is the pipeliner's promise.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from headrace.analysis.hazards import separation
from headrace.ir.plan import Disjoint
from headrace.lower.memory.warp_barriers import BARRIERS, MBARRIER, place_warp_barriers
from headrace.thread import Branch, Code, Instr, Kind, Loop, Node, Region, Touch, Use

WRITING = (Use.WRITE, Use.COPY_IN, Use.ASYNC_WRITE)
READING = (Use.READ, Use.ASYNC_READ)
_BY_ASYNC_PROXY = (Use.ASYNC_READ, Use.ASYNC_WRITE)
_RECORDED = {Use.READ: False, Use.READ_DONE: False, Use.WRITE: True, Use.WRITE_DONE: True, Use.ASYNC_DONE: True}

Apart = Callable[[list[Disjoint], bool], bool]
"""Whether arguments are guarded against overlapping. It is also told whether a loop's every trip would pay if not."""


@dataclass(frozen=True)
class PerTrip:
    """An owner that means nothing once its loop has gone round, as it stands for addresses that may then change."""

    key: Hashable


@dataclass(frozen=True)
class OwnLanes:
    """An owner in TMEM: each warp keeps to some lanes, whatever the columns hold."""

    offsets: tuple[int, ...]


class Access(NamedTuple):
    region: Region
    wrote: bool
    owner: Hashable


class Unfenced(NamedTuple):
    """An access by threads that the async proxy may still overtake. A barrier alone does not stop it, even from
    overwriting what threads are still reading."""

    region: Region
    wrote: bool
    barrier: Instr | None = None  # the first since, which can be given the fence


class State(NamedTuple):
    uncovered: frozenset[Access] = frozenset()
    unfenced: frozenset[Unfenced] = frozenset()

    def join(self, other: State) -> State:
        return State(self.uncovered | other.uncovered, self.unfenced | other.unfenced)

    def after(self, barrier: Instr) -> State:
        remaining = (entry for entry in self.unfenced if barrier.detail not in ("global", _space(entry.region)))
        return State(frozenset(), frozenset(entry._replace(barrier=entry.barrier or barrier) for entry in remaining))


def _aged(state: State) -> State:
    """The state once a loop has gone round."""
    aged = (old._replace(owner=None) if isinstance(old.owner, PerTrip) else old for old in state.uncovered)
    return State(frozenset(aged), state.unfenced)


def _if_all_were_apart(needed: list[Disjoint], in_loop: bool) -> bool:
    return True


def _space(region: Region) -> str:
    return "shared" if region.roots is None else "global"


def _first_of_its_op(code: Code, node: Node) -> Node:
    """A TMA copy or an MMA touches several regions before it does anything. One barrier in front serves them all."""
    for earlier in reversed(code.nodes[: code.nodes.index(node)]) if isinstance(node, Touch) else ():
        if isinstance(earlier, Touch) and earlier.use in _BY_ASYNC_PROXY:
            node = earlier
        elif not isinstance(earlier, Instr) or earlier.kind is not Kind.PURE:
            break
    return node


def place_barriers(code: Code, known_apart: Apart) -> None:
    """Shared memory must have been allocated."""
    Placer(code, known_apart).follow(code, State())
    place_warp_barriers(code)


class Placer:
    opcode = "barrier"
    sufficient: tuple[str, ...] = BARRIERS  # the instructions that do what this one does

    def __init__(self, top: Code, known_apart: Apart) -> None:
        self.known_apart = known_apart
        self.has_engines = any(isinstance(node, Touch) and node.use in _BY_ASYNC_PROXY for node in top.walk())
        self.dry, self.wanted = False, 0
        self.relevant: dict[Code, list[Node]] = {}
        # How each loop was found to change a state, since it last got a barrier. Each level of a nest is followed
        # several times, so without this the time would be exponential in its depth.
        self.settled: dict[Loop, dict[State, State]] = {}
        self.open: list[Loop] = []

    def follow(self, code: Code, state: State) -> State:
        if code not in self.relevant:
            self.relevant[code] = [
                node for node in code.nodes if not isinstance(node, Instr) or node.op in self.sufficient
            ]
        for node in list(self.relevant[code]):
            if isinstance(node, Instr):
                state = state.after(node)
            elif isinstance(node, Touch):
                state = state if node.region.mbarrier_ordered else self.touch(code, node, state)
            elif isinstance(node, Branch):
                ends = self.follow(node.then, state).join(self.follow(node.otherwise, state))
                state = state if node.final else ends
            else:
                state = self.loop(code, node, state)
        return state

    def insert(self, code: Code, before: Node, state: State) -> State:
        barrier = Instr(self.opcode, None, (), kind=Kind.EFFECT, location=getattr(before, "location", None))
        self.wanted += 1
        if not self.dry:
            for loop in self.open:
                self.settled.pop(loop, None)
            before = _first_of_its_op(code, before)
            for nodes in code.nodes, self.relevant[code]:
                nodes.insert(nodes.index(before), barrier)
        return state.after(barrier)

    def touch(self, code: Code, touch: Touch, state: State) -> State:
        overtaken = any(entry.barrier is None for entry in self.stale(state, touch))
        if overtaken or self.needs_barrier(state, touch):
            state = self.insert(code, touch, state)
        stale = self.stale(state, touch)
        for region, _, barrier in stale:
            if barrier and not self.dry and barrier.detail != "global":
                barrier.detail = _space(region)
        uncovered, unfenced = state.uncovered, state.unfenced.difference(stale)
        if touch.use in _RECORDED:
            uncovered |= {Access(touch.region, _RECORDED[touch.use], touch.owner)}
        if self.has_engines and not (touch.region.by_warps or touch.region.tensor or touch.owner == MBARRIER):
            if touch.use in (Use.WRITE, Use.WRITE_DONE, Use.ACQUIRE):
                unfenced |= {Unfenced(touch.region, True)}
            elif touch.use is Use.READ and touch.region.roots is None:
                unfenced |= {Unfenced(touch.region, False)}
        return State(uncovered, unfenced)

    def needs_barrier(self, state: State, touch: Touch) -> bool:
        """Asking about two arguments may assume a guard. So none is asked about if a barrier is needed anyway, and
        otherwise all are: the guards must not depend on the order of a set."""
        if any(self.conflict(old, touch, _if_all_were_apart) for old in state.uncovered):
            return True
        conflicts = [self.conflict(old, touch, self.known_apart) for old in state.uncovered]
        return any(conflicts)

    def stale(self, state: State, touch: Touch) -> list[Unfenced]:
        exposed = (entry for entry in state.unfenced if entry.wrote or touch.use is Use.ASYNC_WRITE)
        if touch.use not in _BY_ASYNC_PROXY:
            return []
        return [entry for entry in exposed if self.overlap(entry.region, touch, self.known_apart, True)]

    def loop(self, code: Code, loop: Loop, state: State) -> State:
        """First place what every trip needs. If what came before needs more, one barrier in front serves instead."""
        if self.dry:
            return self.follow(loop.body, state)
        settled = self.settled.setdefault(loop, {})
        if state not in settled:
            own = _aged(self.around(loop, State()))
            self.dry, self.wanted = True, 0
            self.follow(loop.body, state)
            self.dry = False
            entry = self.insert(code, loop, state) if self.wanted else state
            settled[state] = self.around(loop, entry.join(own))
        return settled[state]

    def around(self, loop: Loop, state: State) -> State:
        while True:
            self.open.append(loop)
            end = self.follow(loop.body, state)
            self.open.pop()
            merged = state.join(_aged(end))
            if merged == state:
                return end
            state = merged

    def conflict(self, old: Access, touch: Touch, known_apart: Apart) -> bool:
        if touch.use not in WRITING and not (old.wrote and touch.use in READING):
            return False
        if isinstance(old.owner, OwnLanes) and old.owner == touch.owner:
            return False
        if old.region is touch.region and not (old.wrote and old.owner == MBARRIER):
            same_threads = old.owner is not None and old.owner == touch.owner
            another_slot = old.wrote and touch.use in (Use.COPY_IN, Use.ASYNC_WRITE) and old.region.roots is None
            if same_threads or another_slot or old.region.by_warps:
                return False
        return self.overlap(old.region, touch, known_apart, old.wrote, old.owner is None)

    def overlap(self, earlier: Region, touch: Touch, known_apart: Apart, wrote: bool, copied: bool = False) -> bool:
        """Different arguments are taken to overlap only where that could keep a program from seeing its own stores, or
        let threads that each read a copy of an element (`copied`) disagree about it."""
        later = touch.region
        if earlier.roots is None or later.roots is None:
            apart = earlier.start + earlier.size <= later.start or later.start + later.size <= earlier.start
            return earlier.roots is later.roots and earlier.tensor == later.tensor and not apart
        guards = separation(earlier.roots, later.roots, across_arguments=touch.use in READING if wrote else copied)
        return guards is None or not known_apart(guards, bool(self.open))
