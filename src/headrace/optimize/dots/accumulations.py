"""The tiles that share a dot's layout, where nothing else has a claim on it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from headrace import ir
from headrace.analysis import Uses
from headrace.analysis.footprint import stored_tiles
from headrace.analysis.uses import merges
from headrace.ir import Dot, Kernel, Op, Value

_READS = ir.Load | ir.LoadBox | ir.ReadShared


@dataclass(frozen=True)
class Accumulation:
    """The results of some dots, and all that is made of them element by element, through loops and branches."""

    dots: list[Dot]
    tiles: set[Value]


def free_accumulations(kernel: Kernel, uses: Uses) -> Iterator[Accumulation]:
    """Those that any thread may as well hold any part of. Their dots neither feed another nor are fed by one. No fold
    needs them, or shares a tile with their operands, since its order would follow their layout."""
    dots, found = kernel.find(Dot), list[set[Value]]()
    for dot in dots:
        if not any(dot.result in tiles for tiles in found):
            tiles = _made_from(dot.result, uses)
            meeting = [other for other in found if not other.isdisjoint(tiles)]
            found = [other for other in found if other not in meeting] + [tiles.union(*meeting)]
    operands = {dot: uses.closure([dot.a, dot.b]) for dot in dots}
    folded = uses.closure(value for fold in kernel.find(ir.Combining) for value in fold.sources)
    claimed = folded.union(*operands.values())
    data = {op.result for op in folded if isinstance(op, _READS) and op.result.shape}
    for tiles in found:
        own = [dot for dot in dots if dot.result in tiles]
        is_first = all(operands[dot].isdisjoint([*dots, *data]) for dot in own)
        if is_first and claimed.isdisjoint(tiles) and all(_only_accumulates(dot, uses) for dot in own):
            yield Accumulation(own, tiles)


def _only_accumulates(dot: Dot, uses: Uses) -> bool:
    """Whether its loop leaves all storing for later. Else the layout that suits the dot may cost more than it saves."""
    loop = uses.innermost_loop(dot)
    return isinstance(loop, ir.For) and not stored_tiles(loop) and len(dot.result.shape) == 2


def follows_layout(op: Op) -> bool:
    """Whether the result of `op` is in an accumulation as soon as an operand is."""
    return ir.is_plain(op) or isinstance(op, Dot | ir.Copy)


def _made_from(result: Value, uses: Uses) -> set[Value]:
    tiles, pending = {result}, [result]
    for value in pending:
        for user in uses.users[value]:
            names = [name for names, sources in merges(user) if value in sources for name in names]
            if follows_layout(user) and (not isinstance(user, Dot) or value is user.acc):
                names = [user.result]
            pending += [name for name in names if name not in tiles]
            tiles.update(names)
    return tiles
