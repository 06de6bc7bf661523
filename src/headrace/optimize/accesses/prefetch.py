"""Asking for the next trip's data early, in loops that nothing pipelines.

A prefetch only moves lines into the L2 cache. It takes no registers and no shared memory, and may cross any store or
barrier, so it needs no guard.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod

from headrace import ir
from headrace.analysis.effects import can_run_early
from headrace.analysis.pressure import Pressure
from headrace.ir import Builder, Effect, For, Kernel, Remarks, Value
from headrace.targets import WIDEST_ACCESS, Target

_DEEPEST = 32  # ops in a chain that computes an address or a mask
_INDEXING = ir.Elementwise, ir.Constant, ir.Arange, ir.Broadcast, ir.Reshape, ir.Permute


def prefetch_loads(kernel: Kernel, target: Target, warps: int, remarks: Remarks) -> None:
    """Runs once loops have their schedules."""
    for loop in kernel.find(For):
        busy = any(op.placement or isinstance(op, For | ir.While | ir.Dot | ir.Mma) for op in loop.body.walk())
        if busy or loop.unrolled or loop.batched:
            continue
        loads = [op for op in loop.body.ops if isinstance(op, ir.Load) and _is_stream(op, target)]
        size = sum(load.result.dtype.itemsize * prod(load.result.shape) for load in loads)
        future, trips = _Future(loop), 2 if size <= target.tuning.short_trip_bytes else 1
        # Other programs hide the latency of wide loads, unless trips are short or carried tiles leave room for few.
        exposed = size <= target.tuning.short_trip_bytes or any(value.shape for value in loop.carried)
        for load in loads if exposed else filter(_is_narrow, loads):
            if prefetch := future.prefetch(load, trips, target):
                # Where memory is already busy, this trip's requests must not queue behind the next one's.
                if exposed:
                    future.b.add(prefetch)
                else:
                    loop.body.ops.insert(loop.body.ops.index(load) + 1, prefetch)
                distance = "one trip" if trips == 1 else "two trips"
                remarks.done(load.location, "prefetch", f"into the L2 cache, {distance} ahead")
        ops = future.b.ops
        if ops and exposed and _is_light(kernel, warps, target):
            b = Builder(like=loop)
            b.add(ir.If(_is_sparse(b, warps, target), ir.Block(ops=ops), ir.Block()))
            ops = b.ops
        loop.body.ops[:0] = ops


def _is_light(kernel: Kernel, warps: int, target: Target) -> bool:
    return Pressure(kernel.body).peak().registers(warps * target.lanes) <= target.tuning.light_tile_registers


def _is_sparse(b: Builder, warps: int, target: Target) -> Value:
    """Whether the grid leaves half the GPU's places for warps empty. If it does not, they hide each other's latency."""
    x, y, z = (b.cast(b(ir.NumPrograms(axis)), ir.I64) for axis in range(3))
    programs = b.binary("mul", x, b.binary("mul", y, z))
    return b.compare("lt", programs, target.multiprocessors * target.resident_warps // (2 * warps))


def _is_stream(load: ir.Load, target: Target) -> bool:
    """Where neighbours do not fill a sector, a prefetch costs as much as the load does."""
    contiguous = load.vector and load.vector.run * load.result.dtype.itemsize >= target.sector_bytes
    return load.effects == Effect.READS and bool(contiguous or not load.result.shape)


def _is_narrow(load: ir.Load) -> bool:
    return load.vector is not None and load.vector.width * load.result.dtype.itemsize < WIDEST_ACCESS


class _Unforeseeable(Exception):
    pass


class _Future:
    """Computes, at the top of a loop's body, what values will be some trips later."""

    def __init__(self, loop: For) -> None:
        self.loop, self.b, self.inside = loop, Builder(), set(loop.body.ops)
        self.yielded = dict(zip(loop.carried, loop.body.yields, strict=True))
        self.known: dict[tuple[Value, int], Value] = {}

    def prefetch(self, load: ir.Load, trips: int, target: Target) -> ir.Prefetch | None:
        b, loop = self.b, self.loop
        b.location = load.location
        try:
            pointer, mask = self.value(load.pointer, trips), load.mask and self.value(load.mask, trips)
        except _Unforeseeable:
            return None
        if pointer is load.pointer:
            return None
        index = self.value(loop.index, trips)
        rising = b.compare("gt", loop.step, 0)
        comes = b.select(rising, b.compare("lt", index, loop.stop), b.compare("gt", index, loop.stop))
        # A wide load's layout shares its address arithmetic.
        spacing = target.sector_bytes if _is_narrow(load) else WIDEST_ACCESS
        vector = load.vector and replace(load.vector, width=min(load.vector.run, spacing // load.result.dtype.itemsize))
        prefetch = ir.Prefetch(pointer, b.both(mask, b.broadcast(comes, pointer.shape)), vector)
        prefetch.location = load.location
        return prefetch

    def value(self, value: Value, trips: int, depth: int = 0) -> Value:
        if (value, trips) not in self.known:
            self.known[value, trips] = self._computed(value, trips, depth)
        return self.known[value, trips]

    def _computed(self, value: Value, trips: int, depth: int) -> Value:
        loop, op = self.loop, value.op
        if depth > _DEEPEST or (value.shape and not isinstance(op, _INDEXING)):  # which any layout can have for free
            raise _Unforeseeable
        if value is loop.index and trips:
            return self.b.binary("add", self.value(value, trips - 1), loop.step)
        if value in self.yielded and trips:
            return self.value(self.yielded[value], trips - 1, depth + 1)
        if op is None or not (op in self.inside or value.shape):
            return value
        if op in self.inside and not can_run_early(op):
            raise _Unforeseeable
        operands = {operand: self.value(operand, trips, depth + 1) for operand in op.operands}
        if op not in self.inside:
            return value
        return self.b.add(op.clone(operands)).results[op.results.index(value)]
