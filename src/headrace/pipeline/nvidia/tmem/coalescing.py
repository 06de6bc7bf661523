"""Grouping the values that hand an accumulator on, from dot to dot and through loops and branches.

As in a register allocator, such a group is a *web*. Each gets one buffer of TMEM. Any choice of webs is
correct, and a good one needs few writes.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from headrace import ir
from headrace.analysis import Uses
from headrace.analysis.uses import merges
from headrace.ir import Dot, For, Op, TmemBuffer, Value
from headrace.pipeline.body import is_scheduled, place_of


@dataclass(eq=False)
class Web:
    members: list[Value]  # results of dots, loops and branches
    allocation: ir.AllocTmem = field(init=False)

    def __post_init__(self) -> None:
        self.allocation = ir.AllocTmem(TmemBuffer(self.members[0].shape, self.members[0].dtype, "accumulator"))

    @property
    def ops(self) -> list[Op]:
        return [value.op for value in self.members if value.op]


def find_webs(dots: list[Dot], uses: Uses) -> list[Web]:
    """The connected groups of values. Where a group cannot share a buffer, each of its dots has its own."""
    linked = _links(dots, uses)
    webs: list[Web] = []
    placed: set[Value] = set()
    for dot in dots:
        if dot.result not in placed:
            members = [dot.result]
            for value in members:
                members += [other for other in dict.fromkeys(linked[value]) if other not in members]
            placed.update(members)
            if _can_share(web := Web(members), uses):
                webs.append(web)
            else:
                webs += [Web([value]) for value in members if isinstance(value.op, Dot)]
    return webs


def _links(dots: list[Dot], uses: Uses) -> dict[Value, list[Value]]:
    """Link each result, both ways, to those that it carries on from. A loop with no dot is no part of any web, and
    nor is such a branch unless a web carries on from it."""
    result_named: dict[Value, Value] = {dot.result: dot.result for dot in dots}
    sources: dict[Value, list[Value]] = {dot.result: [dot.acc] for dot in dots}
    around_dots = {outer for dot in dots for outer in uses.enclosing(dot)}
    for op in uses.order:
        for names, inflows in merges(op) if op in around_dots or isinstance(op, ir.If) else ():
            result_named.update(dict.fromkeys(names, names[-1]))
            sources[names[-1]] = inflows
    branches = {value for value in sources if isinstance(value.op, ir.If) and value.op not in around_dots}
    while ends := branches.difference(*sources.values()):
        branches -= ends
        for value in ends:
            del sources[value], result_named[value]
    heir: dict[Value, Value] = {}  # only one value can carry on in another's place: a dot, if there is one
    for value, inflows in sources.items():
        for source in inflows:
            heir.setdefault(source, value)
    linked: dict[Value, list[Value]] = defaultdict(list)
    for value, inflows in sources.items():
        for source in inflows:
            if source in result_named and (heir[source] is value or not isinstance(value.op, Dot)):
                linked[value].append(result_named[source])
                linked[result_named[source]].append(value)
    return linked


def _can_share(web: Web, uses: Uses) -> bool:
    """Whether no loop or branch passes on two of its values, and no schedule puts them in different stages."""
    if len(set(web.ops)) < len(web.members):
        return False
    for loop in {outer for op in web.ops for outer in (op, *uses.enclosing(op))}:
        if isinstance(loop, For) and is_scheduled(loop):
            involved: list[Op | None] = list(web.ops)
            for arg, value, result in zip(loop.carried, loop.body.yields, loop.results, strict=True):
                involved += [value.op, *uses.users[arg]] if result in web.members else []
            inside = [top for op in involved if op and (top := uses.ancestor_in(loop.body, op))]
            if len({place_of(op).stage for op in inside}) > 1:
                return False
    return True
