"""Keeping the tensor cores and the arithmetic units busy at once, in loops that hold several dots.

The graph decides. A *leading* dot needs nothing but loaded tiles. A *trailing* dot needs a leading one's result, by way
of arithmetic, and feeds nothing but its own accumulator. Leading dots are issued back to back; trailing ones are put off
for a stage, so that they run under the next iteration's arithmetic, if registers can hold what then waits for them.
"""

from __future__ import annotations

from math import prod

from headrace import ir
from headrace.analysis import Uses
from headrace.analysis.uses import needed_by
from headrace.ir import Builder, Dot, Effect, For, Kernel, Op, Placement, Remarks
from headrace.pipeline.body import is_scheduled, name_yields
from headrace.pipeline.producer import partition_of

_MOST_REGISTERS = 184  # for tiles; addresses, row statistics and temporaries need the rest
_ISSUE, _TRAIL, _ARITHMETIC, _OPERANDS = range(4)


def _is_asynchronous(op: Op) -> bool:
    return isinstance(op, Dot) and op.unit == "warpgroup" and op.imprecise_run is None


def overlap_dots(kernel: Kernel, threads: int, remarks: Remarks) -> None:
    """For loops whose loads a producer does. Runs before the kernel is split into teams."""
    for loop in kernel.find(For):
        ops = loop.body.ops
        straight = not any(isinstance(op, ir.For | ir.While) or (op.regions and op.all_effects()) for op in ops)
        if straight and sum(map(_is_asynchronous, ops)) > 1 and any(map(partition_of, ops)) and not is_scheduled(loop):
            leading = _gather_leading_dots(loop)
            if leading:
                _put_off_trailing_dots(loop, leading, threads, remarks)


def _gather_leading_dots(loop: For) -> list[Op]:
    """Move them to the top, with what they need, and give all of those."""
    ops = loop.body.ops
    plain = []
    for dot in filter(_is_asynchronous, ops):
        needs = needed_by(ops, dot.operands)
        uses_carried = any(value in loop.carried and value.shape for op in (*needs, dot) for value in op.inputs())
        if not uses_carried and not any(
            isinstance(op, Dot) or (op.all_effects() and not partition_of(op)) for op in needs
        ):
            plain.append(dot)
    front = needed_by(ops, [dot.result for dot in plain])
    loop.body.ops = front + [op for op in ops if op not in front]
    return front


def _trailing(loop: For, leading: list[Op]) -> list[Op]:
    """Each trailing dot, and whatever else happens to its accumulator on the way round the loop."""
    ops, found = loop.body.ops, set()
    for arg, yielded in zip(loop.carried, loop.body.yields, strict=True):
        dot, reached, chain = yielded.op, {arg}, []
        if (
            dot not in ops
            or not _is_asynchronous(dot)
            or not set(leading).intersection(filter(_is_asynchronous, needed_by(ops, dot.operands)))
        ):
            continue
        for op in ops:
            if reached.intersection(op.inputs()):
                chain.append(op)
                reached.update(op.results)
        private = set(chain) <= set(needed_by(ops, [yielded])) and sum(v in reached for v in loop.body.yields) == 1
        if dot in chain and private and not any(op.all_effects() for op in chain):
            found.update(chain)
    return [op for op in ops if op in found]


def _put_off_trailing_dots(loop: For, leading: list[Op], threads: int, remarks: Remarks) -> None:
    trailing = _trailing(loop, leading)
    dots = [op for op in trailing if isinstance(op, Dot)]
    if not dots:
        return
    ops = loop.body.ops
    waiting = {
        v for dot in dots for v in (dot.a, dot.b) if v.op in ops and v.op not in trailing and _follows_dot(ops, v)
    }
    tiles = [op.result for op in ops if isinstance(op, Dot)] + list(waiting)
    registers = sum(prod(value.shape) * value.dtype.itemsize for value in tiles) // (4 * threads)
    if registers > _MOST_REGISTERS:
        remarks.missed(loop.location, "overlap", f"two iterations at once would need {registers} registers for tiles")
        return
    name_yields(loop)
    users = Uses(loop.body).users
    last = {
        value.op
        for value in waiting
        if all(user in trailing for user in users[value]) and value not in loop.body.yields
    }
    for op in loop.body.ops:
        cluster = (
            _ISSUE
            if op in leading or partition_of(op)
            else _TRAIL
            if op in trailing
            else _OPERANDS
            if op in last
            else _ARITHMETIC
        )
        op.placement = Placement(int(op in trailing), cluster, partition_of(op))
    for op in needed_by(loop.body.ops, [result for op in loop.body.ops if partition_of(op) for result in op.results]):
        op.placement = Placement(0, _ISSUE, partition_of(op))
    remarks.done(loop.location, "overlap", f"{len(dots)} of its dots run under the next iteration's arithmetic")


def _follows_dot(ops: list[Op], value: ir.Value) -> bool:
    return any(isinstance(op, Dot) for op in needed_by(ops, [value]))


def take_turns(kernel: Kernel) -> None:
    """Have two warpgroups issue their dots in turn, so that one does its arithmetic while the other's dots run.

    Runs after waits are placed. It pays only where the arithmetic is long: where it takes exponentials, say.
    """
    for team in kernel.find(ir.Team):
        loops = [loop for loop in team.body.find(For) if team.warps == 8 and _alternates(loop)]
        for loop in loops:
            ops, loop.body.ops, holding = loop.body.ops, [], False
            b = Builder(loop.body.ops, like=loop)
            for op in ops:
                if holding != (_is_asynchronous(op) or (holding and not _ends_turn(op))):
                    holding = not holding
                    b.add(ir.Turn("take" if holding else "pass"))
                loop.body.ops.append(op)
            if holding:
                b.add(ir.Turn("pass"))
        if loops:
            team.body.ops[:] = [ir.Turn("begin"), *team.body.ops, ir.Turn("end")]


def _alternates(loop: For) -> bool:
    ops = loop.body.ops
    sizes = [prod(op.result.shape) for op in ops if _is_asynchronous(op)]
    special = sum(prod(op.result.shape) for op in ops if isinstance(op, ir.Unary | ir.Extern))
    # A dot that reads what the team itself put in shared memory needs a barrier, which would come inside its turn.
    fills = any(isinstance(op, ir.WriteShared | ir.Convert | ir.CopyAsync | ir.CopyBoxIn) for op in loop.body.walk())
    return len(sizes) > 1 and special >= min(sizes) and not fills


def _ends_turn(op: Op) -> bool:
    """A turn is not held across anything that may need a barrier, as the other warpgroup would never get there."""
    if isinstance(op, ir.WaitDots | ir.Combining | ir.Gather | ir.Histogram):
        return True
    inner = (inner for region in op.regions for inner in region.ops)
    return bool(op.effects & (Effect.READS | Effect.WRITES | Effect.ORDERS)) or any(map(_ends_turn, inner))
