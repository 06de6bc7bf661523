"""Removing what nothing needs, carried values that only feed themselves included."""

from __future__ import annotations

from headrace import ir
from headrace.analysis import Uses
from headrace.ir import Effect, Kernel, Op, Value

_ONLY_READS = Effect.READS | Effect.READS_SHARED


def remove_dead_code(kernel: Kernel) -> None:
    uses = Uses(kernel.body)
    needed: set[Op | Value] = set()
    pending: list[Op | Value] = [op for op in kernel.body.walk() if op.effects & ~_ONLY_READS]
    while pending:
        item = pending.pop()
        if item not in needed:
            needed.add(item)
            pending += _needs(item, uses)
    for block in kernel.body.blocks():
        block.ops = [op for op in block.ops if op in needed]
        for op in block.ops:
            if isinstance(op, ir.For | ir.While | ir.If):
                _drop_unneeded_results(op, needed)


def _needs(item: Op | Value, uses: Uses) -> list[Op | Value]:
    owner = uses.owner.get(uses.block[item])
    needs: list[Op | Value | None] = [owner]
    match item:
        case Value():
            needs += [item.op, *uses.inflows.get(item, ())]
        case ir.For():
            needs += [item.start, item.stop, item.step]
        case ir.While():
            needs += item.test.yields
        case ir.If():
            needs.append(item.condition)
        case Op():
            needs += [*item.operands, *(value for region in item.regions for value in region.yields)]
    return [need for need in needs if need is not None]


def _drop_unneeded_results(op: ir.For | ir.While | ir.If, needed: set[Op | Value]) -> None:
    count = len(op.results)
    names = [op.results, *(region.args[len(region.args) - count :] for region in op.regions if region.args)]
    kept = [i for i in range(count) if any(column[i] in needed for column in names)]
    if len(kept) == count:
        return
    op.results = tuple(op.results[i] for i in kept)
    if not isinstance(op, ir.If):
        op.inits = tuple(op.inits[i] for i in kept)
    for region in op.regions:
        if region.args:
            first = len(region.args) - count
            region.args = region.args[:first] + [region.args[first + i] for i in kept]
        if not (isinstance(op, ir.While) and region is op.test):
            region.yields = [region.yields[i] for i in kept]
