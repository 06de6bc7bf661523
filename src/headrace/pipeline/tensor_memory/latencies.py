"""Running an MMA a stage ahead of what reads its sums, and giving tensor memory the buffers that this takes.

An MMA has a latency of one stage if the next can be issued before its sums are read. Those are then read from one
buffer while the next MMA fills another. A buffer's index advances at each restart.
"""

from __future__ import annotations

from dataclasses import replace

from headrace import ir
from headrace.analysis import Uses
from headrace.ir import Edits, For, Kernel, Op, Remarks, Value
from headrace.pipeline.body import Dependences, is_scheduled, name_yields, normalize_schedule, place_of, trip_order
from headrace.pipeline.tensor_memory.buffers import make_ring, tensor_buffers, use_slot
from headrace.pipeline.tensor_memory.restarts import Restart, restarts_in


def overlap_mmas(kernel: Kernel, rings_of_sums: bool, remarks: Remarks) -> None:
    """Sums that are read in a later stage get a ring. So do scales, which are written while an MMA runs."""
    if kernel.find(ir.Team) or not kernel.find(ir.Mma):
        return
    plans = {loop: restarts_in(loop) if rings_of_sums else [] for loop in kernel.find(For) if is_scheduled(loop)}
    for loop, candidates in plans.items():
        late = [found for found in candidates if _read_where_used(loop, found)]
        if candidates and not late:
            _hold_back(loop, candidates, remarks)
    rings = _Rings(kernel)
    for loop, candidates in plans.items():
        position = {op: i for i, op in enumerate(trip_order(loop))}
        for found in candidates:
            mma, restart = found.mma, found.writer or found.mma
            if (distance := place_of(found.reader).stage - place_of(mma).stage) > 0:
                restarts_at_once = position[restart] > position[mma]
                slots = distance + (position[restart] < position[found.reader]) + restarts_at_once
                rings.add(mma.acc, slots, restart, found)
                remarks.done(mma.location, "tensor memory", f"{slots} buffers for the sums")
        for op in loop.body.ops:
            if isinstance(op, ir.WriteTensor) and ir.tensor_buffer_of(op.view).holds == "scales":
                rings.add(op.view, 2, op)
    rings.edits.apply()


def _read_where_used(loop: For, found: Restart) -> bool:
    """If a schedule already has the users of the sums in a later stage, read them only there."""
    ops, read = loop.body.ops, found.reader
    if not isinstance(read, ir.ReadTensor) or read.result in loop.body.yields:
        return False
    first = min(
        (op for op in ops if read.result in op.inputs()), key=lambda op: (place_of(op).stage, place_of(op).cluster)
    )
    if place_of(first).stage == place_of(read).stage:
        return False
    ops.remove(read)
    ops.insert(ops.index(first), read)
    read.placement = first.placement
    return True


def _hold_back(loop: For, candidates: list[Restart], remarks: Remarks) -> None:
    """Put off by one stage all but the MMAs that have a latency, and what those need."""
    name_yields(loop)
    graph, early = Dependences(loop), set()
    for found in candidates:
        stage, buffers = place_of(found.mma).stage, set(tensor_buffers(found.mma))
        fills = [op for op in loop.body.ops if isinstance(op, ir.WriteTensor) and op.view in buffers]
        issue = {found.mma, *fills, *([found.writer] if found.writer else [])}
        needs = graph.upstream(*issue) - issue
        if any(op.all_effects() for op in needs if place_of(op).stage >= stage):
            remarks.missed(found.mma.location, "overlap", "the next MMA needs what this iteration reads or loads")
        elif not found.writer or all(not op.effects or found.mma.acc in op.operands for op in found.writer.walk()):
            early |= issue | needs
            remarks.done(found.mma.location, "overlap", "the next MMA runs while this one's sums are read")
    if early:
        for op in loop.body.ops:
            op.placement = replace(place_of(op), stage=place_of(op).stage + (op not in early))
        normalize_schedule(loop)


class _Rings:
    def __init__(self, kernel: Kernel) -> None:
        self.uses, self.edits = Uses(kernel.body), Edits(kernel.body)

    def add(self, buffer: Value, slots: int, restart: Op, late: Restart | None = None) -> None:
        if slots == 1:
            return
        counter = self.edits.after(make_ring(buffer, slots))(ir.Counter(slots))
        restarting, slot_of = set(restart.walk()), dict[Op, Value]()
        for op in sorted(self.uses.users[buffer], key=self.uses.order.__getitem__):
            b = self.edits.before(op)
            if op in restarting:
                keeps = op.accumulate if isinstance(op, ir.Mma) else None
                b.add(ir.Advance(counter, keeps and b.binary("xor", keeps, 1)))
            is_late = late is not None and op in late.reader.walk()
            slot_of[op] = slot_of[late.mma] if late and is_late else b.add(ir.Peek(counter)).results[0]
            use_slot(b, op, buffer, slot_of[op])
