"""Transposing the accumulators that loops carry.

A permutation moves nothing, but it is a use: one between a dot and the next would make the trip wait for the dot. So
they are all pushed out of the loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from headrace import ir
from headrace.analysis.uses import merges
from headrace.ir import Builder, Dot, Edits, Kernel, Value
from headrace.optimize.dots.accumulations import Accumulation, follows_layout


def transposed(b: Builder, tile: Value) -> Value:
    return b(ir.Permute(tile, (1, 0)))


def transpose_accumulation(kernel: Kernel, accumulation: Accumulation) -> None:
    """Transpose its tiles in place, which swaps its dots' operands, and permute whatever enters it or leaves."""
    tiles, edits = accumulation.tiles, Edits(kernel.body)

    def entering(b: Builder, value: Value) -> Value:
        return value if value in tiles or not value.shape else transposed(b, value)

    def leaving(b: Builder, value: Value) -> Value:
        return transposed(b, value) if value in tiles else value

    def inflows(b: Builder, control: ir.Control, values: Sequence[Value]) -> list[Value]:
        pairs = zip(values, merges(control), strict=True)
        return [entering(b, value) if names[0] in tiles else value for value, (names, _) in pairs]

    for tile in tiles:
        tile.type = ir.Tile(tile.shape[::-1], tile.dtype)
    for op in list(kernel.body.walk()):
        if isinstance(op, ir.If):
            for arm in op.regions:
                arm.yields = inflows(Builder(arm.ops, like=op), op, arm.yields)
        elif isinstance(op, ir.For | ir.While):
            op.inits = tuple(inflows(edits.before(op), op, op.inits))
            op.body.yields = inflows(Builder(op.body.ops, like=op), op, op.body.yields)
        else:
            is_inside = follows_layout(op) and op.result in tiles
            op.map_operands(partial(entering if is_inside else leaving, edits.before(op)))
    for dot in accumulation.dots:
        dot.a, dot.b = dot.b, dot.a
    edits.apply()


def carry_as_multiplied(kernel: Kernel) -> bool:
    """An author who swaps by hand may transpose the accumulator before the dot and after it. Have the loop carry what
    the dot gives instead. Gives whether any now does."""
    edits, found = Edits(kernel.body), False
    for loop in kernel.find(ir.For):
        for i, (arg, yielded, result) in enumerate(zip(loop.carried, loop.body.yields, loop.results, strict=True)):
            dot = (_before_transposing(yielded) or yielded).op
            if yielded.op is dot or not isinstance(dot, Dot) or _before_transposing(dot.acc) is not arg:
                continue
            loop.inits = (*loop.inits[:i], transposed(edits.before(loop), loop.inits[i]), *loop.inits[i + 1 :])
            loop.body.yields[i], found = dot.result, True
            for name, b in (arg, edits.before(loop.body.ops[0])), (result, edits.after(loop)):
                as_written, name.type = name.like(), dot.result.type
                kernel.body.substitute({name: as_written})
                edits.rename(as_written, transposed(b, name))
    edits.apply()
    return found


def _before_transposing(value: Value) -> Value | None:
    return value.op.source if isinstance(value.op, ir.Permute) and value.op.order == (1, 0) else None
