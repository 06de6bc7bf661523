"""Keeping the tensor cores and the arithmetic units busy at once, in loops that hold several dots.

The graph decides. A *leading* dot needs nothing but loaded tiles. A *trailing* dot needs a leading one's result, by way
of arithmetic, and feeds nothing but its own accumulator. Leading dots are issued back to back. Trailing ones are put
off for a stage, so that they run under the next iteration's arithmetic, if registers can hold what waits for them.
A model of the machine's units says whether each of the two steps pays.
"""

from __future__ import annotations

from headrace import ir
from headrace.analysis import Uses
from headrace.analysis.uses import needed_by
from headrace.ir import Dot, For, Kernel, Op, Placement, Remarks, Value
from headrace.pipeline.body import is_scheduled, name_yields
from headrace.pipeline.resources import interval, tile_registers

_MOST_REGISTERS = 184  # for tiles; addresses, row statistics and temporaries need the rest
_WORTHWHILE = 0.95  # a second stage costs a prologue and an epilogue
_ISSUE, _TRAIL, _ARITHMETIC, _OPERANDS = range(4)  # the clusters of a trip


def is_asynchronous(op: Op | None) -> bool:
    return isinstance(op, Dot) and op.unit == "warpgroup" and op.imprecise_run is None


def overlap_dots(kernel: Kernel, threads: int, remarks: Remarks) -> None:
    """For loops whose loads a producer does. Runs before the kernel is split into teams."""
    for loop in kernel.find(For):
        ops = loop.body.ops
        straight = not any(isinstance(op, ir.For | ir.While) or (op.regions and op.all_effects()) for op in ops)
        fed = any(op.partition for op in ops)
        if straight and fed and sum(map(is_asynchronous, ops)) > 1 and not is_scheduled(loop):
            _reorder(loop, threads, remarks)


def _reorder(loop: For, threads: int, remarks: Remarks) -> None:
    """Take each step that the model expects to pay."""
    ops = loop.body.ops
    leading = [op for op in ops if is_asynchronous(op) and _leads(op, loop)]
    front = needed_by(ops, [dot.result for dot in leading])
    gathered = front + [op for op in ops if op not in front]
    written, best = interval(loop, ops), interval(loop, gathered)
    if best > written:
        return
    loop.body.ops = gathered
    if trailing := _trailing(loop, leading):
        order = front + trailing + [op for op in gathered if op not in front and op not in trailing]
        if (staged := interval(loop, order, trailing)) < best * _WORTHWHILE and _put_off(
            loop, front, trailing, threads, remarks
        ):
            best = staged
    if best < written:
        remarks.done(
            loop.location,
            "overlap",
            f"its dots run under its arithmetic: {best:.0f} cycles a trip in the model, down from {written:.0f}",
        )


def _leads(dot: Op, loop: For) -> bool:
    needs = needed_by(loop.body.ops, dot.operands)
    if any(value.shape and value in loop.carried for op in (*needs, dot) for value in op.inputs()):
        return False
    return not any(isinstance(op, Dot) or (op.all_effects() and not op.partition) for op in needs)


def _trailing(loop: For, leading: list[Op]) -> list[Op]:
    """Each trailing dot, and whatever else happens to its accumulator on the way round the loop."""
    ops, found = loop.body.ops, set()
    for arg, yielded in zip(loop.carried, loop.body.yields, strict=True):
        upstream, reached, chain = needed_by(ops, [yielded]), {arg}, []
        if not is_asynchronous(yielded.op) or yielded.op in leading or set(leading).isdisjoint(upstream):
            continue
        for op in ops:
            if reached.intersection(op.inputs()):
                chain.append(op)
                reached.update(op.results)
        private = set(chain) <= set(upstream) and sum(value in reached for value in loop.body.yields) == 1
        if yielded.op in chain and private and not any(op.all_effects() for op in chain):
            found.update(chain)
    return [op for op in ops if op in found]


def _put_off(loop: For, front: list[Op], trailing: list[Op], threads: int, remarks: Remarks) -> bool:
    ops, dots = loop.body.ops, [op for op in trailing if isinstance(op, Dot)]

    def is_computed_from_a_dot(value: Value) -> bool:
        return value.op not in trailing and any(isinstance(op, Dot) for op in needed_by(ops, [value]))

    waiting = {value for dot in dots for value in (dot.a, dot.b) if is_computed_from_a_dot(value)}
    tiles = [*(op.result for op in ops if isinstance(op, Dot)), *waiting]
    registers = tile_registers(tiles, threads)
    if registers > _MOST_REGISTERS:
        remarks.missed(loop.location, "overlap", f"two iterations at once would need {registers} registers for tiles")
        return False
    name_yields(loop)
    users = Uses(loop.body).users
    # An operand is made last of all: the dot of the iteration before is still reading its registers until then.
    made_last = [v.op for v in waiting if v.op and set(users[v]) <= set(trailing) and v not in loop.body.yields]
    loading = needed_by(ops, [result for op in ops if op.partition for result in op.results])
    clusters = dict.fromkeys(made_last, _OPERANDS) | dict.fromkeys(trailing, _TRAIL)
    clusters |= dict.fromkeys(front + loading, _ISSUE)
    for op in ops:
        cluster = clusters.get(op, _ARITHMETIC)
        op.placement = Placement(int(cluster == _TRAIL), cluster)
    return True
