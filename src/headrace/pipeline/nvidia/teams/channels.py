"""Channels: rings in shared memory between teams, with a full and an empty mbarrier for each slot.

    sender                                    reader
    mbarrier_wait %empty, %slot, ...          mbarrier_wait %full, %slot, ...
    expect_tx %full, %slot, 32768             dot (slot %ring, %slot), ...
    tma_load (slot %ring, %slot), ...         release %empty

Every team keeps the program's order, and that order is itself a way to run them all. So no ring is too shallow to make
progress.
"""

from __future__ import annotations

from dataclasses import replace

from headrace import ir
from headrace.ir import Builder, Edits, Value
from headrace.pipeline.nvidia.buffers.copies import box_bytes, box_copy, loaded_tile, pointer_copy
from headrace.pipeline.nvidia.buffers.tensor_maps import Boxing, MapSupplier
from headrace.pipeline.nvidia.mbarrier_ring import Arrival, MbarrierRing, allocate_mbarriers
from headrace.pipeline.nvidia.teams.crossings import Crossing
from headrace.pipeline.ring import step


class Channel:
    """It carries groups of values like `group`. Unless it is `reused`, its one slot is never released."""

    def __init__(
        self, top: Builder, group: list[Crossing], depth: int, reused: bool, warps: dict[int, int], lanes: int
    ) -> None:
        buffers = tuple(_allocate(top, crossing, depth) for crossing in group)
        arrival, count = _filling(group, warps[group[0].sender], lanes)
        full = allocate_mbarriers(top, depth, arrival, count, teams=True)
        readers = sum(warps[team] for team in group[0].readers)
        empty = allocate_mbarriers(top, depth, Arrival.WARPS, readers, teams=True) if reused else None
        self.ring = MbarrierRing(top, depth, full, empty, buffers, teams=True)

    def leave_no_slack(self) -> None:
        """Say that a loop needs every slot at once, so that a trip must make its releases itself.

        Were they put off until the next, that might wait for a tile which the sender, stuck at this ring, has not begun
        to load.
        """
        for buffer in self.ring.buffers:
            assert isinstance(buffer.op, ir.Alloc)
            buffer.op.lead = None

    def send(self, group: list[Crossing], edits: Edits, maps: MapSupplier) -> None:
        ring, when = self.ring, _condition(group)
        b = edits.after(group[-1].source).in_partition(group[0].sender)
        at = ring.acquire(b, when, first_warp=ring.full.arrival is Arrival.TMA)
        if boxes := _boxes(group):
            ring.expect(b, at, box_bytes(boxes), when)
        for crossing, buffer in zip(group, ring.buffers, strict=True):
            b.location = crossing.source.location
            view = b(ir.Slot(buffer, at.slot))
            match load := crossing.load:
                case ir.LoadBox():
                    boxing = Boxing.of(load.run_shape, crossing.buffer, load.rows)
                    address = maps.address(load, boxing, ring.depth, self.drain)
                    b.add(box_copy(load, view, address, boxing, ring.full.ring, at.slot))
                case ir.Load():
                    b.add(pointer_copy(load, view))
                case None:
                    b.add(ir.WriteShared(view, b(ir.Reshape(crossing.value, view.shape))))
        ring.commit(b, at)

    def drain(self, b: Builder) -> None:
        """Have the sender wait until all that it has sent has landed."""
        head = step(b, self.ring.head, when=b.constant(0, ir.I1))
        for number in range(self.ring.depth):
            slot = b.constant(number, ir.I32)
            in_previous_lap = b.cast(b.compare("ge", slot, head.slot), ir.I32)
            phase = b.binary("xor", head.phase, in_previous_lap)
            b.add(ir.MbarrierWait(self.ring.full.ring, slot, phase, first_warp=True))

    def receive(self, group: list[Crossing], team: int, edits: Edits) -> dict[Value, Value]:
        """Give the team's own name for each value that it needs in registers."""
        reader, last_sent, when = group[0].readers[team], group[-1].source, _condition(group)
        b = edits.before(reader.leading) if reader.leading else edits.after(last_sent)
        b.placement = (reader.first or last_sent).placement
        b.partition = team
        # Between what threads do to some bytes and what TMA or a tensor core does to them, there must be a fence.
        dots_read_copies = any(isinstance(each.load, ir.Load) and each.readers[team].in_place for each in group)
        threads_read_tma = any(isinstance(each.load, ir.LoadBox) and each.readers[team].in_registers for each in group)
        at = self.ring.wait(b, when, fence=dots_read_copies)
        received = {}
        for crossing, buffer in zip(group, self.ring.buffers, strict=True):
            view = b(ir.Slot(buffer, at.slot))
            for operand in crossing.readers[team].in_place:
                operand.read_from(edits.before(operand.dot).in_partition(team), view)
            if crossing.readers[team].in_registers:
                received[crossing.value] = _read(b, crossing, view)
        if reader.last:
            if threads_read_tma and self.ring.empty:  # now, rather than between one dot and the next
                b.add(ir.ProxyFence())
            b = edits.after(reader.last).in_partition(team)
        self.ring.release_oldest(b, when, fence=threads_read_tma and not reader.last)
        return received


def _boxes(group: list[Crossing]) -> list[ir.LoadBox]:
    return [crossing.load for crossing in group if isinstance(crossing.load, ir.LoadBox)]


def _condition(group: list[Crossing]) -> Value | None:
    """The one under which all the boxes of a group are loaded."""
    return next((box.when for box in _boxes(group)), None)


def _filling(group: list[Crossing], warps: int, lanes: int) -> tuple[Arrival, int]:
    """How a sender of so many warps says that a slot is full, and how many arrivals that makes."""
    if group[0].load is None:
        return Arrival.WRITES, warps
    expecting = 1 if _boxes(group) else 0
    if any(isinstance(crossing.load, ir.Load) for crossing in group):
        return Arrival.COPIES, warps * lanes + expecting
    return Arrival.TMA, expecting


def _allocate(b: Builder, crossing: Crossing, depth: int) -> Value:
    b.location = crossing.source.location
    buffer = replace(crossing.buffer, slots=depth)
    if crossing.load:
        return b(ir.Alloc(buffer, "a loaded tile", lead=depth - 1, mbarrier_ordered=True, stages=depth))
    return b(ir.Alloc(buffer, "a value that changes teams", lead=depth - 1, mbarrier_ordered=True))


def _read(b: Builder, crossing: Crossing, view: Value) -> Value:
    if crossing.load:
        return loaded_tile(b, crossing.load, view)
    return b(ir.Reshape(b(ir.ReadShared(view)), crossing.value.shape))
