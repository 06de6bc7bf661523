"""Turning loads into asynchronous copies through rings of shared memory, as their loop's schedule asks.

    %a = load %p   @ stage=0         copy_async (slot %ring, %in), %p      @ stage=0
    dot %a, ...    @ stage=2    ->   commit_copies                         @ stage=0
                                     wait_copies 1                         @ stage=2
                                     dot (slot %ring, %out), ...           @ stage=2

A load becomes a copy at its own stage, and a wait and a read just before its first use. Pointer loads use `cp.async`,
and complete in counted groups. Box loads use TMA, complete on mbarriers, and need a buffer even outside any schedule.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace

from headrace import ir
from headrace.analysis import Guards, Uses
from headrace.analysis.depth import end_of, slots_needed
from headrace.analysis.hazards import Hazards
from headrace.ir import Buffer, Builder, Edits, For, Kernel, Op, Remarks, Value
from headrace.pipeline.body import is_scheduled, last_stage, name_yields, normalize_schedule, place_of
from headrace.pipeline.nvidia.buffers.copies import (
    box_bytes,
    box_copy,
    buffer_for_load,
    can_copy_asynchronously,
    loaded_tile,
    pointer_copy,
)
from headrace.pipeline.nvidia.buffers.operands import DotOperand, operands_by_tile
from headrace.pipeline.nvidia.buffers.tensor_maps import Boxing, MapSupplier
from headrace.pipeline.nvidia.mbarrier_ring import Arrival, MbarrierRing, allocate_mbarriers
from headrace.pipeline.ring import CopyGroups, CopyRing, describe_depth


def make_loads_asynchronous(kernel: Kernel, guards: Guards, remarks: Remarks) -> None:
    loops = [loop for loop in kernel.find(For) if is_scheduled(loop)]
    for loop in loops:
        name_yields(loop, also=filter(can_copy_asynchronously, loop.body.ops))
        normalize_schedule(loop)
    copier = _Copier(kernel, guards, remarks)
    for loop in loops:
        copier.pipeline(loop)
    for load in kernel.find(ir.LoadBox):
        if load not in copier.done:
            copier.fetch_at_once(load)
    copier.edits.apply()


@dataclass
class _Tile:
    """A load that is to be copied."""

    load: ir.Load | ir.LoadBox
    buffer: Buffer  # of one slot
    first_use: Op
    in_place: list[DotOperand]  # the dots that read it where it is
    depth: int = 1
    lead: int = 1  # these two as in `alloc`
    stages: int = 1

    @property
    def distance(self) -> int:
        return place_of(self.first_use).stage - place_of(self.load).stage


class _Copier:
    def __init__(self, kernel: Kernel, guards: Guards, remarks: Remarks) -> None:
        self.uses = Uses(kernel.body)
        self.edits = Edits(kernel.body)
        self.remarks = remarks
        self.hazards = Hazards(kernel, guards)
        self.maps = MapSupplier(kernel, self.uses, self.edits, guards, remarks)
        self.operands = operands_by_tile(kernel)
        self.done: set[Op] = set()

    def pipeline(self, loop: For) -> None:
        # Tiles that are loaded together, and wait equally long, share a ring.
        together: dict[Hashable, list[_Tile]] = defaultdict(list)
        for tile in sorted(self.tiles_of(loop), key=lambda tile: loop.body.ops.index(tile.first_use)):
            when = tile.load.when if isinstance(tile.load, ir.LoadBox) else None
            together[tile.load.mnemonic, place_of(tile.load), tile.distance, tile.depth, when].append(tile)
        if by_threads := [tiles for tiles in together.values() if isinstance(tiles[0].load, ir.Load)]:
            self.copy_by_threads(loop, by_threads)
        for tiles in together.values():
            if isinstance(tiles[0].load, ir.LoadBox):
                self.copy_by_tma(tiles, self.edits.before(loop))

    def tiles_of(self, loop: For) -> list[_Tile]:
        """The loads that run ahead of their first use, and can be copied."""
        swizzled = any(isinstance(op, ir.Dot | ir.Mma) for op in loop.body.walk())
        tiles = []
        for load in (op for op in loop.body.ops if isinstance(op, ir.Load | ir.LoadBox)):
            first_use = self.first_use(load)
            distance = place_of(first_use).stage - place_of(load).stage
            if distance > 0 and can_copy_asynchronously(load):
                tiles.append(self.sized(loop, self.plan(load, first_use, swizzled)))
            elif distance > 0 and load.result.shape:
                stages = f"across {distance} stages" if distance > 1 else "to the next stage"
                reason = f"its vectors are under 4 bytes, so it travels in registers {stages}"
                self.remarks.missed(load.location, "asynchronous copy", reason, "align its pointers and its mask")
        return tiles

    def first_use(self, load: Op) -> Op:
        """The first op of the load's block that needs its result; the load itself if only the block's yield does."""
        block = self.uses.block[load]
        users = {self.uses.ancestor_in(block, user) for user in self.uses.users[load.result]}
        return next((op for op in block.ops if op in users), load)

    def plan(self, load: ir.Load | ir.LoadBox, first_use: Op, swizzled: bool = True) -> _Tile:
        buffer = buffer_for_load(load, swizzled)
        if isinstance(load, ir.Load) and load.other is not None:  # that is filled in after the read
            return _Tile(load, buffer, first_use, [])
        return _Tile(load, buffer, first_use, [use for use in self.operands[load.result] if use.can_read(buffer)])

    def sized(self, loop: For, tile: _Tile) -> _Tile:
        filled = place_of(tile.load)
        released = place_of(tile.first_use)
        if tile.in_place:
            dots = [self.uses.ancestor_in(loop.body, operand.dot) or tile.first_use for operand in tile.in_place]
            released = end_of(max(place_of(op).stage for op in (tile.first_use, *dots)))
        depth = slots_needed(filled, released)
        how = "TMA copies" if isinstance(tile.load, ir.LoadBox) else "asynchronous copies"
        read = ", which the tensor cores read in place" if tile.in_place else ""
        self.remarks.done(tile.load.location, "prefetch", f"{how} into {describe_depth(depth)}{read}")
        return replace(tile, depth=depth, lead=released.stage - filled.stage, stages=last_stage(loop) + 1)

    def allocate(self, b: Builder, tile: _Tile) -> Value:
        b.location = tile.load.location
        return b(ir.Alloc(replace(tile.buffer, slots=tile.depth), "a loaded tile", tile.lead, stages=tile.stages))

    def copy_by_threads(self, loop: For, sharing_rings: list[list[_Tile]]) -> None:
        edits = self.edits

        def in_trip(op: Op) -> tuple[int, int]:
            return place_of(op).order, loop.body.ops.index(op)

        buffers = {tile.load: self.allocate(edits.before(loop), tile) for tiles in sharing_rings for tile in tiles}
        last_copy = max(buffers, key=in_trip)
        groups = CopyGroups(place_of(last_copy))
        for tiles in sorted(sharing_rings, key=lambda tiles: in_trip(tiles[0].first_use)):
            first, loads = tiles[0], [tile.load for tile in tiles]
            held = tuple(buffers[load] for load in loads)
            ring = CopyRing(edits.before(loop), first.depth, held, groups, place_of(first.load))
            filling = ring.acquire(edits.before(min(loads, key=loop.body.ops.index)))
            reading = ring.wait(edits.before(first.first_use))
            for tile, buffer in zip(tiles, held, strict=True):
                assert isinstance(tile.load, ir.Load)
                b = edits.before(tile.load)
                b.add(pointer_copy(tile.load, b(ir.Slot(buffer, filling.slot))))
                self.read(edits.before(tile.first_use), tile, buffer, reading.slot)
            if last_copy in loads:
                ring.commit(edits.after(last_copy))
        edits.after(loop).add(ir.WaitCopies(0))

    def copy_by_tma(self, tiles: list[_Tile], allocator: Builder, wait_after: Op | None = None) -> None:
        edits, first = self.edits, tiles[0]
        loads = [tile.load for tile in tiles if isinstance(tile.load, ir.LoadBox)]
        when = loads[0].when
        buffers = tuple(self.allocate(allocator, tile) for tile in tiles)
        top = edits.first(first.load)
        ring = MbarrierRing(top, first.depth, allocate_mbarriers(top, first.depth, Arrival.TMA), buffers=buffers)

        b = edits.before(min(loads, key=self.uses.block[first.load].ops.index))
        filling = ring.acquire(b, when)
        ring.expect(b, filling, box_bytes(loads), when)
        for tile, load, buffer in zip(tiles, loads, buffers, strict=True):
            boxing = Boxing.of(load.run_shape, tile.buffer, load.rows)
            address = self.maps.address(load, boxing, in_flight=ring.depth - 1)
            b = edits.before(load)
            b.add(box_copy(load, b(ir.Slot(buffer, filling.slot)), address, boxing, ring.full.ring, filling.slot))

        b = edits.after(wait_after) if wait_after else edits.before(first.first_use)
        reading = ring.wait(b, when)
        for tile, buffer in zip(tiles, buffers, strict=True):
            self.read(b if wait_after else edits.before(tile.first_use), tile, buffer, reading.slot)

    def fetch_at_once(self, load: ir.LoadBox) -> None:
        """Copy a box that no schedule runs ahead. Its wait still goes as late as it may, so that neighbours overlap."""
        ops = self.uses.block[load].ops
        first_use = self.first_use(load)
        between = ops[ops.index(load) + 1 : ops.index(first_use)]
        writers = (op for op in between if not self.hazards.are_independent(load, op))
        tile = self.plan(load, next(writers, first_use))
        if load.placement is not None:  # the buffer is gone by the next stage
            tile.in_place = [use for use in tile.in_place if self.stage_of(use.dot) == self.stage_of(load)]
        at_once = tile.first_use is load or load.placement is not None
        self.copy_by_tma([tile], self.edits.before(load), wait_after=load if at_once else None)

    def stage_of(self, op: Op) -> int | None:
        return next((outer.placement.stage for outer in (op, *self.uses.enclosing(op)) if outer.placement), None)

    def read(self, b: Builder, tile: _Tile, buffer: Value, slot: Value) -> None:
        b.location = tile.load.location
        view = b(ir.Slot(buffer, slot))
        for operand in tile.in_place:
            operand.read_from(self.edits.before(operand.dot), view)
        self.edits.replace(tile.load, loaded_tile(b, tile.load, view))
        self.done.add(tile.load)
