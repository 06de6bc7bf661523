"""Choosing the loops that lowering writes out in full."""

from __future__ import annotations

from headrace import ir
from headrace.analysis import Uses
from headrace.analysis.work import addressing, elements, per_element
from headrace.ir import Effect, For, Kernel, Op, Remarks
from headrace.targets import Target


def mark_unrolled_loops(kernel: Kernel, target: Target, threads: int, remarks: Remarks) -> None:
    """Unrolled, a loop's index is a constant, and the assembler can have the loads of many trips in flight.

    It moves no load past a store or a barrier. So a loop that writes is never unrolled, and one that exchanges values
    between threads only if it asks.
    """
    tuning = target.tuning
    for loop in kernel.find(For):
        trips, ops = len((ir.constant_range(loop) or ())[: tuning.unrolled_trips + 1]), list(loop.body.walk())
        if not 1 < trips <= tuning.unrolled_trips or loop.partitions or any(map(_needs_a_loop, ops)):
            continue
        if trips <= (loop.unroll or 0) or (loop.body.find(ir.Load) and not any(map(_exchanges, ops))):
            shared = addressing(ops, Uses(kernel.body))
            work = sum(per_element(op) * -(-elements(op) // threads) for op in ops if op not in shared)
            if trips * work <= tuning.unrolled_instructions:
                loop.unrolled = True
                remarks.done(loop.location, "unrolling", f"all {trips} trips")


def only_reads_and_computes(ops: list[Op]) -> bool:
    """Whether each thread does so by itself."""
    return not any(_needs_a_loop(op) or _exchanges(op) for op in ops)


def _needs_a_loop(op: Op) -> bool:
    """Barriers between writes are placed by what goes round a loop, so writes need one too."""
    is_structured = isinstance(op, For | ir.While | ir.Dot | ir.Mma | ir.BoxAccess)
    return is_structured or bool(op.placement or op.effects & ~Effect.READS)


def _exchanges(op: Op) -> bool:
    return isinstance(op, ir.Combining | ir.Gather | ir.Histogram)
