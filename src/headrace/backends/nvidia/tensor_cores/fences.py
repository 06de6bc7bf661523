"""Removing the `tcgen05` waits and fences that order nothing. Each access is lowered with all that it could need.

By the PTX manual, the two fences only order an access with those of other threads, across a barrier or an mbarrier. And
a register that `tcgen05.ld` fills may be used with no wait, which is only for whatever touches the same memory next.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product, starmap
from typing import NamedTuple

from headrace.backends.nvidia.tensor_cores.tmem import FENCE_AFTER_SYNC, FENCE_BEFORE_SYNC, WAIT_LOADS, WAIT_STORES
from headrace.lower.memory.barriers import WRITING, OwnLanes
from headrace.lower.memory.warp_barriers import BARRIERS, MBARRIER
from headrace.thread import Branch, Code, Instr, Kind, Loop, Node, Region, Touch, Use

_CLOSING = (WAIT_LOADS, WAIT_STORES, FENCE_BEFORE_SYNC)


def remove_needless_fences(top: Code) -> None:
    """Runs once barriers are placed, while the touches are still there."""
    for code in [node.then for node in top.nodes if isinstance(node, Branch) and node.final] or [top]:
        team = _Team(code)
        team.forwards(code, _Past())
        while True:  # a loop's next trip is seen only once its first ops have been
            before = len(team.kept), dict(team.next_trip)
            team.backwards(code, frozenset())
            if before == (len(team.kept), team.next_trip):
                break
        for inner in _codes(code):
            inner.nodes = [
                node for node in inner.nodes if node in team.kept or not _is(node, FENCE_AFTER_SYNC, *_CLOSING)
            ]


class _Past(NamedTuple):
    """What may have happened."""

    accessed: frozenset[Region] = frozenset()  # by this team
    heard: frozenset[Region] = frozenset()  # where, since its last fence, a thread has heard of another's access

    def join(self, other: _Past) -> _Past:
        return _Past(self.accessed | other.accessed, self.heard | other.heard)


class _Ahead(NamedTuple):
    """Something that may come before the next `closing` instruction: an access or, if None, a signal to others."""

    closing: str
    access: Touch | None


class _Team:
    def __init__(self, code: Code) -> None:
        self.kept: set[Node] = set()
        self.next_trip: dict[Loop, frozenset[_Ahead]] = {}
        self._ends: dict[tuple[Loop, _Past], _Past] = {}
        self._accesses: dict[Node, list[Touch]] = {}  # those of the op that each fence or wait belongs to
        owners, touches = set(), list[Touch]()
        for node in code.walk():
            if isinstance(node, Touch) and _is_access(node):
                owners.add(node.owner)
                touches.append(node)
            elif _is(node, FENCE_AFTER_SYNC):
                self._accesses[node] = latest = touches
                touches = []
            elif _is(node, *_CLOSING):
                self._accesses[node] = latest
        self._warps_meet = len(owners) > 1 or not all(isinstance(owner, OwnLanes) for owner in owners)

    def forwards(self, code: Code, past: _Past) -> _Past:
        for node in code.nodes:
            if isinstance(node, Branch):
                past = self.forwards(node.then, past).join(self.forwards(node.otherwise, past))
            elif isinstance(node, Loop):
                if (entry := (node, past)) not in self._ends:
                    while (joined := past.join(end := self.forwards(node.body, past))) != past:
                        past = joined
                    self._ends[entry] = end
                past = self._ends[entry]
            elif _is(node, FENCE_AFTER_SYNC):
                regions = {touch.region for touch in self._accesses[node]}
                if any(_overlap(ours, theirs) for ours in regions for theirs in past.heard):
                    self.kept.add(node)
                    past = past._replace(heard=frozenset())
                past = past._replace(accessed=past.accessed | regions)
            elif isinstance(node, Touch) and node.region.tensor and not _is_access(node):  # an mbarrier handed it over
                past = past._replace(heard=past.heard | {node.region})
            elif self._is_meeting(node):
                past = past._replace(heard=past.heard | past.accessed)
        return past

    def backwards(self, code: Code, ahead: frozenset[_Ahead]) -> frozenset[_Ahead]:
        for node in reversed(code.nodes):
            if isinstance(node, Branch):
                ahead = self.backwards(node.then, ahead) | self.backwards(node.otherwise, ahead)
            elif isinstance(node, Loop):
                ahead = self.backwards(node.body, ahead | self.next_trip.get(node, frozenset()))
                self.next_trip[node] = ahead
            elif isinstance(node, Instr) and _is(node, *_CLOSING):
                own = {each for each in ahead if each.closing == node.detail}
                if node in self.kept or any(starmap(_must_follow, product(own, self._accesses[node]))):
                    self.kept.add(node)
                    ahead -= own
            elif isinstance(node, Touch) and _is_access(node):
                ahead |= {_Ahead(closing, node) for closing in (WAIT_LOADS, WAIT_STORES)}
            elif _hands_over(node) or self._is_meeting(node):
                ahead |= {_Ahead(closing, None) for closing in _CLOSING}
        return ahead

    def _is_meeting(self, node: Node) -> bool:
        return self._warps_meet and isinstance(node, Instr) and node.op in BARRIERS


def _must_follow(later: _Ahead, earlier: Touch) -> bool:
    if later.access is None:
        return True
    return _overlap(earlier.region, later.access.region) and (earlier.use in WRITING or later.access.use in WRITING)


def _overlap(first: Region, second: Region) -> bool:
    return first.start < second.start + second.size and second.start < first.start + first.size


def _is_access(touch: Touch) -> bool:
    return touch.region.tensor and touch.use is not Use.RESERVE


def _hands_over(node: Node) -> bool:
    return isinstance(node, Touch) and node.owner == MBARRIER and node.use is Use.WRITE and node.region.passes_tmem


def _is(node: Node, *texts: str) -> bool:
    return isinstance(node, Instr) and node.detail in texts


def _codes(code: Code) -> Iterator[Code]:
    yield code
    for node in code.walk():
        yield from node.codes if isinstance(node, Loop | Branch) else ()


def merge_fences(code: Code) -> None:
    """For Gluon, whose mbarriers may all pass TMEM: accesses with no other effect between share one pair of fences."""
    needless: set[Instr] = set()
    closing: Instr | None = None
    for node in code.nodes:
        if isinstance(node, Loop | Branch):
            closing = None
            for inner in node.codes:
                merge_fences(inner)
        elif isinstance(node, Instr) and node.kind is Kind.EFFECT:
            if closing and node.detail == FENCE_AFTER_SYNC:
                needless |= {closing, node}
            closing = node if node.detail == FENCE_BEFORE_SYNC else None
    code.nodes = [node for node in code.nodes if node not in needless]
