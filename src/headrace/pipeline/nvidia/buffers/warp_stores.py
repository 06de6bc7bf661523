"""Letting each warp send its own rows of a TMA store, so that an epilogue needs no barrier.

    tma_store %slot, ..., box=(128, 64)     ->     tma_store %slot, ..., box=(16, 64), bands=(16, 32, 64)

An accumulator's layout gives each warp bands of whole rows. A warp can then write its bands to the staging buffer,
start their copies and wait for them all by itself, and one warpgroup's epilogue can overlap the other's dots. A lone
warpgroup has nothing to overlap, and would only pay for the smaller boxes.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from headrace import ir
from headrace.ir import Kernel, TmaStore, Value, WriteShared
from headrace.layout import Layout, axis_bits

_FEWEST_ROWS = 8  # a swizzle repeats every eight


def store_by_warps(kernel: Kernel) -> None:
    writes: dict[Value, list[WriteShared]] = defaultdict(list)
    copies: dict[Value, list[TmaStore]] = defaultdict(list)
    for op in kernel.body.walk():
        if isinstance(op, WriteShared):
            writes[ir.allocation_of(op.view)].append(op)
        elif isinstance(op, TmaStore):
            copies[ir.allocation_of(op.view)].append(op)
    bands_of = {ring: {_bands(write.value.layout) for write in writes[ring]} for ring in copies}
    # A wait counts a thread's own groups, so a kernel's stores all go by warps or none does.
    stores = [copy for group in copies.values() for copy in group]
    if any(len(found) > 1 or None in found for found in bands_of.values()):
        return
    if any(copy.rows or not isinstance(copy.map.op, ir.HostTensorMap) for copy in stores):
        return
    edits = ir.Edits(kernel.body)
    for ring, group in copies.items():
        (bands,) = bands_of[ring]
        assert bands is not None and isinstance(ring.op, ir.Alloc)
        ring.op.by_warps = True
        for copy in group:
            assert isinstance(copy.map.op, ir.HostTensorMap)
            rows = ir.row_axis(copy.shape)
            copy.bands = bands
            copy.box = tuple(min(*bands, side) if axis == rows else side for axis, side in enumerate(copy.box))
            copy.map = edits.before(copy)(ir.HostTensorMap(replace(copy.map.op.map, box=copy.box)))
    edits.apply()


def _bands(layout: Layout | None) -> tuple[int, ...] | None:
    """The number of rows that each bit of a warp's number stands for, if warps hold nothing but whole rows."""
    if layout is None or len(layout.shape) != 2 or len(layout.warps) < 3:
        return None
    rows = {bit: 1 << i for i, bit in enumerate(axis_bits(layout.shape, 0))}
    bands = tuple(rows.get(bit, 0) for bit in layout.warps)
    return bands if min(bands) >= _FEWEST_ROWS else None
