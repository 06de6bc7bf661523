"""Keeping an accumulator in the same registers while its `wgmma` is in flight, through any loops and branches.

The pipeliner waits before paths join, so the plain naming of registers serves it. An author need not, and a move of an
accumulator in flight would cost a wait. So the registers that an accumulator flows through are coalesced, as a
register allocator would: two become one unless they are ever live together with different values.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from headrace.thread import Branch, Code, Instr, Loop, Node, Operand, Reg
from headrace.thread.code import operands_of

_Move = tuple[Reg, Operand]  # to, from


def coalesce_accumulators(top: Code, is_asynchronous: Callable[[Instr], bool]) -> list[list[Reg]]:
    """The groups of registers that are to have one name each."""
    loops = [node for node in top.walk() if isinstance(node, Loop)]
    moves = [pair for loop in loops for pair in zip(loop.carried, loop.results, strict=True)]  # these must be one
    moves += [(to, source) for to, source in _moves(top) if isinstance(source, Reg)]
    written = [reg for node in top.walk() if isinstance(node, Instr) and is_asynchronous(node) for reg in node.results]
    candidates = _connected(written, moves)
    clashes = _Liveness(candidates).clashes_in(top)
    group = {reg: [reg] for reg in candidates}
    for to, source in moves:
        ours, theirs = group.get(to), group.get(source)
        if ours and theirs and ours is not theirs and all(clashes[reg].isdisjoint(theirs) for reg in ours):
            ours += theirs
            group.update(dict.fromkeys(theirs, ours))
    return [regs for reg, regs in group.items() if regs[0] is reg]


def unpack_late(code: Code) -> None:
    """Take words apart only where the halves are used. One that holds two fp16 sums may be in flight until then."""
    nodes: list[Node] = []
    waiting: dict[Reg, Instr] = {}

    def place(operands: Iterable[Operand]) -> None:
        for operand in operands if waiting else ():
            if isinstance(operand, Reg) and (unpacking := waiting.get(operand)):
                for half in unpacking.results:
                    del waiting[half]
                place(unpacking.args)
                nodes.append(unpacking)

    for node in code.nodes:
        if isinstance(node, Instr) and node.op == "halves":
            waiting.update(dict.fromkeys(node.results, node))
            continue
        for inner in node.codes if isinstance(node, Loop | Branch) else ():
            unpack_late(inner)
        place(operands_of(node))
        nodes.append(node)
    place(code.yields)
    code.nodes = nodes


def _moves(code: Code) -> Iterator[_Move]:
    """Inner ones first, as they matter most."""
    for node in code.nodes:
        if isinstance(node, Instr):
            yield from zip(node.results[: node.tied], node.args, strict=False)
        elif isinstance(node, Loop):
            yield from _moves(node.body)
            for sources in node.body.yields, node.inits:
                yield from zip(node.carried, sources, strict=True)
        elif isinstance(node, Branch):
            for arm in node.codes:
                yield from _moves(arm)
                yield from zip(node.results, arm.yields, strict=False)


def _connected(seeds: Iterable[Reg], moves: Sequence[tuple[Reg, Reg]]) -> dict[Reg, None]:
    neighbours: dict[Reg, list[Reg]] = defaultdict(list)
    for to, source in moves:
        neighbours[to].append(source)
        neighbours[source].append(to)
    found, pending = dict[Reg, None](), list(seeds)
    for reg in pending:
        if reg not in found:
            found[reg] = None
            pending += neighbours[reg]
    return found


class _Liveness:
    """Follows some registers backwards through the code, and notes which are live where another is written."""

    def __init__(self, followed: dict[Reg, None]) -> None:
        self._followed = followed
        self._clashes: dict[Reg, set[Reg]] = defaultdict(set)

    def clashes_in(self, top: Code) -> dict[Reg, set[Reg]]:
        self._before(top, set())
        return self._clashes

    def _before(self, code: Code, live: set[Reg]) -> set[Reg]:
        for node in reversed(code.nodes):
            if isinstance(node, Instr):
                live = self._write(node.results, (), live)
                live |= self._among(node.args)
            elif isinstance(node, Branch):
                ends = ((arm, self._write(node.results, arm.yields, live)) for arm in node.codes)
                live = set().union(*(self._before(arm, end) for arm, end in ends))
            elif isinstance(node, Loop):
                outside = {reg for reg in self._among(node.body.operands()) if reg.code.depth < node.body.depth}
                end = self._write(node.results, node.carried, live) | outside | self._among(node.carried)
                self._before(node.body, self._write(node.carried, node.body.yields, end))
                live = self._write(node.carried, node.inits, end)
        return live

    def _write(self, targets: Sequence[Reg], sources: Sequence[Operand], live: set[Reg]) -> set[Reg]:
        """What is live before `targets` are written, all at once. A copy does not clash with its own source."""
        written = self._among(targets)
        if not written:
            return live | self._among(sources)
        source_of = dict(zip(targets, sources, strict=False))
        for reg in written:
            others = (live | written) - {reg, source_of.get(reg)}
            self._clashes[reg] |= others
            for other in others:
                self._clashes[other].add(reg)
        return live - written | self._among(sources)

    def _among(self, operands: Iterable[Operand]) -> set[Reg]:
        return {operand for operand in operands if isinstance(operand, Reg) and operand in self._followed}
