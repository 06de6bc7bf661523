"""Leaving out the rows of a box that lie beyond its tensor, once the ring holds their zeros.

    tma_load %slot, %map, (%row, %k)    ->    %short = %trip >= slots & %row >= the last tile's first row
                                              tma_load %slot, select(%short, %edge, %map), (%row, %k), skipped=...

TMA fills in such rows more slowly than it copies real ones, so a tile with 16 of its 64 rows takes longer than a full
one. But if a loop keeps to the same rows, its first lap leaves the zeros in every slot, and nothing disturbs them. From
then on it can use a second map, whose box the launcher makes just as high as the tensor's last tile.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod

from headrace import ir
from headrace.analysis import Uses
from headrace.ir import I32, Builder, Edits, For, Kernel, Remarks, TmaLoad


def skip_edge_rows(kernel: Kernel, remarks: Remarks) -> None:
    uses, edits = Uses(kernel.body), Edits(kernel.body)
    for copy in kernel.find(TmaLoad):
        loop = uses.owner.get(uses.block[copy])
        if isinstance(loop, For) and _may_have_edge(copy) and (lap := _first_lap(copy, loop, kernel, uses)):
            _shorten(edits.before(copy), copy, loop, lap)
            remarks.done(copy.location, "edge rows", "rows beyond the tensor's last are filled with zeros only once")
    edits.apply()


def _may_have_edge(copy: TmaLoad) -> bool:
    if not copy.height or not isinstance(copy.map.op, ir.HostTensorMap) or copy.common or copy.when:
        return False
    axis, known = ir.row_axis(copy.shape), ir.constant_of(copy.height)
    return copy.box[axis] == copy.shape[axis] and (known is None or known % copy.shape[axis] != 0)


def _first_lap(copy: TmaLoad, loop: For, kernel: Kernel, uses: Uses) -> int | None:
    """How far the loop's index moves while `copy` fills each slot once. None unless the zeros would then stay."""
    ring, row = ir.allocation_of(copy.view), copy.origin[ir.row_axis(copy.shape)]
    writers = [
        op
        for op in kernel.body.walk()
        if isinstance(op, TmaLoad | ir.CopyAsync | ir.WriteShared) and ir.allocation_of(op.view) is ring
    ]
    if any(not isinstance(op, TmaLoad) or (op is not copy and uses.ancestor_in(loop.body, op)) for op in writers):
        return None
    if ring.op in loop.body.find(ir.Alloc):  # its memory could be put to other uses between trips
        return None
    if _varies(row, loop, uses) or not _takes_each_slot_in_turn(copy, loop):
        return None
    slots, step, trips = ir.buffer_of(ring).slots or 1, ir.constant_of(loop.step), ir.constant_range(loop)
    if not isinstance(step, int) or (trips is not None and not trips[slots:]):
        return None
    return slots * step if 0 < slots * step < 1 << loop.index.dtype.bits else None


def _varies(value: ir.Value, loop: For, uses: Uses) -> bool:
    needs = uses.closure([value], stop=loop.body.args)
    return any(item in needs for item in (*loop.body.args, *(op for op in loop.body.walk() if op.all_effects())))


def _takes_each_slot_in_turn(copy: TmaLoad, loop: For) -> bool:
    view, advance = copy.view.op, copy.slot.op
    if not isinstance(view, ir.Slot) or view.index is not copy.slot or type(advance) is not ir.Advance:
        return False
    counter, alike = advance.counter.op, [op for op in loop.body.find(ir.Advance) if op.counter is advance.counter]
    is_whole_lap = isinstance(counter, ir.Counter) and counter.slots == ir.buffer_of(view.ring).slots
    return is_whole_lap and alike == [advance] and advance in loop.body.ops and not advance.when


def _shorten(b: Builder, copy: TmaLoad, loop: For, lap: int) -> None:
    assert copy.height and isinstance(copy.map.op, ir.HostTensorMap)
    axis = ir.row_axis(copy.shape)
    side = copy.shape[axis]
    last_tile = b.binary("and", b.binary("sub", copy.height, 1), -side)
    spare_rows = b.binary("and", b.binary("sub", b.constant(0, I32), copy.height), side - 1)
    moved = b.cast(b.binary("sub", loop.index, loop.start), ir.dtype_named(f"u{loop.index.dtype.bits}"))
    is_short = b.both(b.compare("ge", copy.origin[axis], last_tile), b.compare("ge", moved, lap))
    row_bytes = prod(copy.shape) // side * ir.buffer_of(copy.view).dtype.itemsize
    copy.skipped = b.select(is_short, b.binary("mul", spare_rows, row_bytes), 0)
    copy.map = b.select(is_short, b(ir.HostTensorMap(replace(copy.map.op.map, edge_axis=axis))), copy.map)
