"""Letting each warp send its own rows of a bulk store, so that an epilogue needs no barrier.

An accumulator's layout gives each warp bands of whole rows. A warp can then write its bands to the staging buffer, start
their copies and wait for them all by itself, and one warpgroup's epilogue can overlap the other's dots.
"""

from __future__ import annotations

from collections import defaultdict

from headrace import ir
from headrace.ir import CopyBoxOut, Kernel, Value, WriteShared
from headrace.layout import Layout, axis_bits
from headrace.pipeline.maps import TensorMaps

_FEWEST_ROWS = 8  # a swizzle repeats every eight


def store_by_warps(kernel: Kernel, maps: TensorMaps) -> None:
    """Runs once layouts are chosen."""
    writes: dict[Value, list[WriteShared]] = defaultdict(list)
    copies: dict[Value, list[CopyBoxOut]] = defaultdict(list)
    for op in kernel.body.walk():
        if isinstance(op, WriteShared):
            writes[ir.allocation_of(op.view)].append(op)
        elif isinstance(op, CopyBoxOut):
            copies[ir.allocation_of(op.view)].append(op)
    ways = {ring: {_bands(write.value.layout) for write in writes[ring]} for ring in copies}
    # A wait counts a thread's own groups, so a kernel's stores all go by warps or none does.
    stores = [copy for group in copies.values() for copy in group]
    if any(len(way) > 1 or None in way for way in ways.values()) or any(copy.rows for copy in stores):
        return
    if any(
        len({frozenset(ways[ir.allocation_of(copy.view)]) for copy in stores if copy.map is other.map}) > 1
        for other in stores
    ):
        return
    for ring, group in copies.items():
        (bands,) = ways[ring]
        assert bands is not None and isinstance(ring.op, ir.Alloc)
        ring.op.by_warps = True
        for copy in group:
            rows = next(axis for axis, side in enumerate(copy.shape) if side > 1)
            copy.bands = bands
            copy.box = tuple(min(*bands, side) if axis == rows else side for axis, side in enumerate(copy.box))
    for address, box in {copy.map: copy.box for copy in stores}.items():
        if isinstance(address.op, ir.BuildMap):
            address.op.box, address.op.for_all_warps = box, True
    edits = ir.Edits(kernel.body)
    for copy in stores:
        if isinstance(copy.map.op, ir.HostMap):
            copy.map = edits.before(copy)(ir.HostMap(maps.with_box(copy.map.op.index, copy.box)))
    edits.apply()


def _bands(layout: Layout | None) -> tuple[int, ...] | None:
    """The number of rows that each bit of a warp's number stands for, if warps hold nothing but whole rows."""
    if layout is None or len(layout.shape) != 2 or not layout.warps:
        return None
    rows = {bit: 1 << i for i, bit in enumerate(axis_bits(layout.shape, 0))}
    bands = tuple(rows.get(bit, 0) for bit in layout.warps)
    return bands if min(bands) >= _FEWEST_ROWS else None
