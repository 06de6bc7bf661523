"""Reading TMEM as late as may be, so that the MMA has time to finish and a branch not taken reads nothing.

    %sum = read_tmem %acc            if %is_last {
    if %is_last {             ->       %sum = read_tmem %acc
      store %out, %sum                 store %out, %sum
    }                                }

A read stays in its stage.
"""

from __future__ import annotations

from headrace import ir
from headrace.analysis import Uses
from headrace.analysis.hazards import buffers_read, contested
from headrace.analysis.uses import needed_by
from headrace.ir import Block, Kernel, Op, Value
from headrace.pipeline.nvidia.tmem.buffers import accesses_in


def sink_tmem_reads(kernel: Kernel) -> None:
    """Only before TMEM passes between teams: a read knows nothing of the mbarriers around it."""
    uses = Uses(kernel.body)
    for read in kernel.find(ir.ReadTmem):
        _sink(read, uses.block[read], uses)


def _sink(read: ir.ReadTmem, block: Block, uses: Uses) -> None:
    """Move a read down to its first user, and into a branch that holds them all, but past no change to the buffer."""
    users = uses.users[read.result]
    stage = read.placement and read.placement.stage
    at = block.ops.index(read)
    del block.ops[at]
    for op in block.ops[at:]:
        if (op.placement and op.placement.stage) != stage:
            break
        inside = set(op.walk())
        arms = [arm for arm in op.regions if isinstance(op, ir.If) and set(arm.walk()).issuperset(users)]
        if arms:
            read.placement = None
            arms[0].ops.insert(0, read)
            _sink(read, arms[0], uses)
            return
        changes = any(contested(buffers_read(read), (), inner) for inner in inside)
        read.placement = op.placement
        if changes or not inside.isdisjoint(users):
            break
        at += 1
    block.ops.insert(at, read)


def read_one_at_a_time(kernel: Kernel) -> None:
    """Finish with what has been read of TMEM before reading more, so that a thread need not hold both.

    For a kernel that has no schedule yet.
    """
    for block in kernel.body.blocks():
        for read in [op for op in block.ops if isinstance(op, ir.ReadTmem)]:
            at = block.ops.index(read)
            before, after = block.ops[:at], block.ops[at:]
            early = _work_in_hand(_made_from_reads(before), after)
            block.ops = [*before, *(op for op in after if op in early), *(op for op in after if op not in early)]


def _made_from_reads(ops: list[Op]) -> set[Value]:
    found: set[Value] = set()
    for op in ops:
        if isinstance(op, ir.ReadTmem) or found.intersection(op.inputs()):
            found.update(op.results)
    return found


def _work_in_hand(held: set[Value], ops: list[Op]) -> set[Op]:
    """Those of `ops` that use what is `held`, and what they need, if they may pass all the others."""
    movable: list[Op] = []
    staying: list[Op] = []
    unavailable: set[Value] = set()
    for op in ops:
        if isinstance(op, ir.WriteTmem):
            is_free = not any(accesses_in(other, op.view) for other in staying)
        else:
            is_free = not op.all_effects() and not isinstance(op, ir.Control)
        if is_free and unavailable.isdisjoint(op.inputs()):
            movable.append(op)
        else:
            staying.append(op)
            unavailable.update(op.results)
    users = []
    for op in movable:
        if isinstance(op, ir.WriteTmem) or held.intersection(op.inputs()):
            users.append(op)
            held = held.union(op.results)
    return {*users, *needed_by(movable, (value for op in users for value in op.inputs()))}
