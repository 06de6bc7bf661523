"""Sharing out the columns of TMEM. Buffers that are never live together may have the same ones.

    %acc = alloc_tmem ...          %base = reserve_tmem 256
    ...                       ->   %acc = alloc_tmem ..., base=%base, column=128
                                   ...
                                   free_tmem %base, 256

A kernel that needs more columns than there are is compiled again with less.
"""

from __future__ import annotations

from collections.abc import Mapping

from headrace import ir
from headrace.analysis import Uses
from headrace.ir import AllocTmem, Builder, Kernel, Limits, Op, OutOfResources
from headrace.targets import Target

TENSOR_MEMORY = "tensor memory"
_FEWEST_COLUMNS = 32  # `tcgen05.alloc` takes a power of two, from this up


def assign_columns(kernel: Kernel, target: Target) -> None:
    """Give each buffer its columns, reserve them all at the start, and free them at the end."""
    allocations = kernel.find(AllocTmem)
    columns = _place(kernel, {allocation: allocation.type.columns for allocation in allocations})
    needed = max(span.stop for span in columns.values())
    if needed > target.tmem_columns:
        raise OutOfResources(needed, target.tmem_columns, TENSOR_MEMORY, "\n".join(map(_describe, columns)))

    # With teams, the one that issues MMAs does the reserving and the freeing; in Gluon, the one that ends last.
    team = next((team for team in kernel.find(ir.Team) if kernel.launch.explicit or team.body.find(ir.Mma)), None)
    reserved = max(1 << (needed - 1).bit_length(), _FEWEST_COLUMNS)
    reserve = ir.ReserveTmem(reserved, team.first_warp if team else 0)
    reserve.location = allocations[0].location
    kernel.body.ops.insert(0, reserve)
    Builder((team or kernel).body.ops, like=reserve).add(ir.FreeTmem(reserve.result, reserved))
    for allocation in allocations:
        allocation.base = reserve.result
        allocation.column = columns[allocation].start


def columns_needed(kernel: Kernel, limits: Limits) -> int:
    """What the kernel's buffers would need if it were compiled again under these limits."""
    widths = {}
    for allocation in kernel.find(AllocTmem):
        buffer = allocation.type
        if buffer.holds == "accumulator" and not limits.tmem_rings:
            widths[allocation] = buffer.slot_columns
        elif buffer.holds != "operand" or limits.tmem_operands:
            widths[allocation] = buffer.columns
    return max(span.stop for span in _place(kernel, widths).values())


def _place(kernel: Kernel, widths: Mapping[AllocTmem, int]) -> dict[AllocTmem, range]:
    """First fit, the buffers with the widest slots first."""
    lives = lifetimes(kernel)
    placed: dict[AllocTmem, range] = {}
    for allocation in sorted(widths, key=lambda op: (op.over is not None, -op.type.slot_columns)):
        if allocation.over and isinstance(below := allocation.over.op, AllocTmem):
            placed[allocation] = placed[below]
            continue
        life, width, start = lives[allocation], widths[allocation], 0
        for other, taken in sorted(placed.items(), key=lambda entry: entry[1].start):
            live_together = lives[other].start <= life.stop and life.start <= lives[other].stop
            if live_together and start + width > taken.start:
                start = max(start, taken.stop)
        placed[allocation] = range(start, start + width)
    return placed


def _describe(allocation: AllocTmem) -> str:
    buffer = allocation.type
    return f"  {buffer.columns:4} columns  {buffer.holds} {list(buffer.shape)}, at {allocation.location}"


def lifetimes(kernel: Kernel) -> dict[AllocTmem, range]:
    """From the allocation to the end of the last op of its block that uses it. Teams run side by side, to the end."""
    uses = Uses(kernel.body)
    lives = {}
    for allocation in kernel.find(AllocTmem):
        users: list[Op] = [allocation, *uses.users[allocation.result]]
        users += [user for op in users[1:] if isinstance(op, AllocTmem) for user in uses.users[op.result]]
        users += [user for op in users if isinstance(op, ir.Slot | ir.View) for user in uses.users[op.result]]
        sites = (uses.ancestor_in(uses.block[allocation], op) or op for op in users)
        last = max(sites, key=uses.order.__getitem__)
        lives[allocation] = range(uses.order[allocation], max(uses.order[op] for op in last.walk()))
    return lives
