"""Box stores as TMA copies that do not stall their loop.

    store_box %tile, ...    ->    wait_tma_stores 1               until the copy before last has read this slot
                                  write_shared %slot, %tile
                                  tma_store %slot, ...

Only what must see the stored values in global memory waits until they have been *written*.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from functools import cache
from math import prod

from headrace import ir
from headrace.analysis import Guards, Uses
from headrace.analysis.depth import slots_for_lag
from headrace.analysis.hazards import Hazard, Hazards, overwrites
from headrace.ir import Block, Buffer, Builder, Edits, Effect, Kernel, Op, Remarks, Shape, StoreBox, Value
from headrace.pipeline.nvidia.buffers.tensor_maps import Boxing, MapSupplier, buffer_for_box
from headrace.pipeline.ring import Position, Ring
from headrace.targets import Target

STAGING = "a tile being stored"


class _StagingRing(Ring):
    """Its reader is TMA. Each store is a group, and threads wait until few enough groups have yet to read."""

    def acquire(self, b: Builder, when: Value | None = None, first_lap: bool = False) -> Position:
        if not first_lap:
            b.add(ir.WaitTmaStores(self.depth - 1, self.buffers))
        return super().acquire(b, when)


def make_stores_asynchronous(kernel: Kernel, target: Target, guards: Guards, remarks: Remarks) -> None:
    """A tile that is larger than the kernel's limit is stored in slices, through two buffers that together are not.

    Without `lasting_staging`, each store has its buffer only until the copy has read it, and waits for that at once.
    """
    stores, limits = kernel.find(StoreBox), kernel.launch.limits
    if not stores:
        return
    uses, edits = Uses(kernel.body), Edits(kernel.body)
    maps = MapSupplier(kernel, uses, edits, guards, remarks)
    waiting = _needing_written(kernel, stores, guards)
    for op in waiting:
        edits.before(op).add(ir.WaitTmaStores(0, written=True))
    rings: dict[Hashable, _StagingRing] = {}
    for store in stores:
        shape, dtype = store.value.shape, store.value.dtype
        piece = _piece(shape, dtype.itemsize, limits.staging_bytes, target)
        buffer = buffer_for_box(piece, dtype)
        loop = uses.innermost_loop(store) if limits.lasting_staging else None
        key = loop or store, buffer
        if key not in rings:
            # A copy may still run while the next slice is written or, if the tile is small, the next trip's.
            is_small = prod(shape) * dtype.itemsize <= target.tuning.double_staging_bytes
            outlasts_trip = loop is not None and is_small and not _drained_each_trip(store, waiting, uses)
            depth = slots_for_lag(1 if piece != shape or outlasts_trip else 0)
            b = edits.before(loop or store)
            b.location = store.location
            rings[key] = _StagingRing(b, depth, (b(ir.Alloc(replace(buffer, slots=depth), STAGING)),))
            last = (loop or _last_before_reuse(store, uses)) if limits.lasting_staging else store
            edits.after(last).add(ir.WaitTmaStores(0, rings[key].buffers))
        address = maps.address(store, Boxing.of(piece, buffer, store.rows))
        _stage_and_copy(edits.before(store), store, piece, buffer, rings[key], address, repeats=loop is not None)
        edits.replace(store)
        slices = f"in {shape[-1] // piece[-1]} slices " if piece != shape else ""
        remarks.done(store.location, "TMA store", f"{slices}through a staging ring of depth {rings[key].depth}")
    edits.apply()


def _stage_and_copy(
    b: Builder, store: StoreBox, piece: Shape, buffer: Buffer, ring: _StagingRing, address: Value, repeats: bool
) -> None:
    tile, box = store.value, Boxing.of(piece, buffer, store.rows).box
    sides = (*buffer.shape[:-1], tile.shape[-1])
    if sides != tile.shape:
        tile = b(ir.Reshape(tile, sides))
    for part in range(tile.shape[-1] // piece[-1]):
        at = ring.acquire(b, first_lap=not repeats and part < ring.depth)
        view = b(ir.Slot(ring.buffers[0], at.slot))
        b.add(ir.WriteShared(view, tile, part))
        origin = (*store.origin[:-1], b.binary("add", store.origin[-1], part * piece[-1]))
        copy = ir.TmaStore(view, address, origin, piece, box, store.base, store.reduce, store.rows)
        b.add(copy.changed(eviction=store.eviction, check_start=store.check_start))


def _drained_each_trip(store: StoreBox, waiting: list[Op], uses: Uses) -> bool:
    """Whether something else waits for the store before the next trip's, which leaves a second buffer of no use."""
    rebuilds_map = uses.outermost_site(store, (store.base, *store.extents, *store.strides)) is store
    return rebuilds_map or any(uses.block[op] is uses.block[store] for op in waiting)


def _piece(shape: Shape, itemsize: int, most_bytes: int | None, target: Target) -> Shape:
    """The slice of a tile that is stored at a time. Two halves would need as much room as the whole."""
    piece = shape
    if most_bytes is not None and prod(shape) * itemsize > most_bytes:
        while 2 * prod(piece) * itemsize > most_bytes and piece[-1] * itemsize > target.tuning.narrowest_slice:
            piece = (*piece[:-1], piece[-1] // 2)
    return piece if 2 * piece[-1] < shape[-1] else shape


def _last_before_reuse(store: Op, uses: Uses) -> Op:
    """The last op that a lone store's copy may overlap: the wait must come before anything else needs much memory."""
    ops = uses.block[store].ops
    last = store
    for op in ops[ops.index(store) + 1 :]:
        if op.regions or isinstance(op, StoreBox | ir.Alloc):
            break
        last = op
    return last


def _needing_written(kernel: Kernel, stores: list[StoreBox], guards: Guards) -> list[Op]:
    """The ops that must wait until earlier stores are written.

    Only the wait of an op that orders memory serves those after it too, as no schedule moves them past that.
    """
    hazards = Hazards(kernel, guards)
    waiting: dict[Op, None] = {}

    def must_see(op: Op, store: StoreBox) -> bool:
        if isinstance(op, StoreBox) and not overwrites(op, store):
            return False
        needed = hazards.guards_to_swap([(store, op)])
        return isinstance(needed, Hazard) or not guards.assume(*needed)

    @cache  # or a nest would take time exponential in its depth
    def follow(block: Block, unwritten: frozenset[StoreBox]) -> frozenset[StoreBox]:
        """Given the stores that may be in flight at the start of a block, give those that may be at its end."""
        for op in block.ops:
            touches = op.effects & (Effect.READS | Effect.WRITES | Effect.ORDERS)
            if touches and any(must_see(op, store) for store in stores if store in unwritten):
                waiting[op] = None
            if op.effects & Effect.ORDERS:
                unwritten = frozenset()
            elif isinstance(op, StoreBox):
                unwritten = unwritten | {op}
            repeats = isinstance(op, ir.While) or (isinstance(op, ir.For) and not op.independent)
            for _ in range(2 if repeats else 1):
                ends = [follow(region, unwritten) for region in op.regions]
                if not isinstance(op, ir.Team):
                    unwritten = unwritten.union(*ends)
        return unwritten

    follow(kernel.body, frozenset())
    return list(waiting)
