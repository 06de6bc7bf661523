"""What one program asks of a multiprocessor, as a function of its warps.

This looks at the kernel before any guard is assumed, so that every variant gets the same warps, and sums in one order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from math import prod

from headrace import ir
from headrace.analysis import Alignment, Uses
from headrace.analysis.pressure import Live, Pressure
from headrace.analysis.ranges import Ranges
from headrace.analysis.work import addressing, bytes_moved, is_special, per_element
from headrace.ir import Block, Dot, For, Kernel, Op, Shape
from headrace.layout import Layout, axis_bits, blocked
from headrace.optimize.dots.units import unit_for
from headrace.optimize.layouts.dots import layouts_of_shapes
from headrace.targets import WIDEST_ACCESS, Target


@dataclass
class Demand:
    """Counts of instructions are for one warp, and cycles and bytes for the whole program."""

    warps: int
    has_dots: bool
    arithmetic: float = 0
    indexing: float = 0  # and scalars, which every warp computes for itself
    special: float = 0
    accesses: float = 0
    shuffles: float = 0
    operand_reads: float = 0  # from shared memory, and the dots' own instructions
    barriers: float = 0
    reductions: float = 0  # one after the other
    waits: float = 0  # for memory, where no pipeline hides them
    tensor_cycles: float = 0
    shared_traffic: float = 0
    global_traffic: float = 0
    tile_registers: float = 0  # of a thread
    looping_accesses: float = 0


class Survey:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target, self.uses = kernel, target, Uses(kernel.body)
        unknown_trips = target.tuning.costs.unknown_trips
        trips = _known_trips(kernel, unknown_trips)
        self.ops = list(_weighted(kernel.body, 1, lambda loop: trips.get(loop, unknown_trips)))
        self.dots = kernel.find(Dot)
        self.is_open_ended = any(isinstance(op, For | ir.While) and op not in trips for op in kernel.body.walk())

    @cached_property
    def live(self) -> Live:
        return Pressure(self.kernel.body).peak()

    @cached_property
    def indexing(self) -> set[Op | ir.Value]:
        return addressing((op for op, _ in self.ops), self.uses)

    @cached_property
    def vectors(self) -> dict[Shape, ir.Vector]:
        alignment, vectors = Alignment(self.kernel), dict[Shape, ir.Vector]()
        for access in self.kernel.find(ir.Access):
            known = vectors.get(access.pointer.shape)
            if (vector := alignment.vector(access)) and (not known or vector.run > known.run):
                width = min(vector.run, WIDEST_ACCESS // ir.pointee_of(access.pointer).itemsize)
                vectors[access.pointer.shape] = ir.Vector(vector.axis, width, vector.run)
        return vectors

    def demand(self, warps: int) -> Demand:
        demand, threads = Demand(warps, bool(self.dots)), warps * self.target.lanes
        demand.tile_registers = self.live.registers(threads)
        layouts = {dot.result.shape: self._dot_layouts(dot, warps)[0] for dot in self.dots}
        waiting: dict[Block, float] = {}
        for op, times in self.ops:
            shape = max((value.shape for value in (*op.operands, *op.results)), key=prod, default=())
            if shape not in layouts:
                layouts[shape] = self._blocked(shape, warps)
            held = 1 << len(layouts[shape].registers)
            if isinstance(op, Dot):
                self._add_dot(demand, op, times)
            elif size := bytes_moved([op]):
                count = -(-size // (threads * WIDEST_ACCESS))
                demand.accesses += times * count
                demand.global_traffic += times * size
                demand.looping_accesses += count * bool(self.uses.loop_depth(op))
                if op.results:
                    waiting[self.uses.block[op]] = times
            elif op in self.indexing or not shape:
                demand.indexing += times * per_element(op) * -(-held // 8)
            else:
                demand.arithmetic += times * per_element(op) * held
                demand.special += times * is_special(op) * held
                if isinstance(op, ir.Combining):
                    self._add_exchange(demand, op, layouts[shape], times)
        demand.waits = sum(times for block, times in waiting.items() if not (block.args and block.find(Dot)))
        return demand

    def _blocked(self, shape: Shape, warps: int) -> Layout:
        vector, share = self.vectors.get(shape, ir.Vector(-1, 4, 4)), prod(shape) // (warps * self.target.lanes)
        run = min(vector.width, max(share, 1), shape[vector.axis] if shape else 1)
        return blocked(shape, self.target.lanes, warps, vector.axis, run)

    def _dot_layouts(self, dot: Dot, warps: int) -> tuple[Layout, Layout, Layout]:
        unit, itemsize = unit_for(dot, self.target, warps), dot.a.dtype.itemsize
        found = layouts_of_shapes(
            unit, dot.a.shape, dot.b.shape, itemsize, self.target.lanes, warps, len(self.dots) > 1
        )
        return found.result, found.a, found.b

    def _add_dot(self, demand: Demand, dot: Dot, times: float) -> None:
        target, warps, depth, itemsize = self.target, demand.warps, dot.a.shape[-1], dot.a.dtype.itemsize
        result, a, b = (1 << len(layout.registers) for layout in self._dot_layouts(dot, warps))
        unit, products = unit_for(dot, target, warps), result * warps * target.lanes * depth
        demand.barriers += times * (warps > 1)
        if unit == "fma":
            demand.arithmetic += times * result * depth
        else:
            slowdown = 1 if unit == "wgmma" else target.tuning.costs.warp_mma_slowdown
            demand.tensor_cycles += times * products * itemsize / target.rates.product_bytes * slowdown
        if unit == "wgmma":
            demand.shared_traffic += times * products * itemsize / 64
        else:
            demand.shared_traffic += times * (a + b) * itemsize * warps * target.lanes
            demand.operand_reads += times * ((a + b) * itemsize / WIDEST_ACCESS + result * depth * itemsize / 128)

    @staticmethod
    def _add_exchange(demand: Demand, op: ir.Combining, layout: Layout, times: float) -> None:
        axis = axis_bits(layout.shape, op.axis)
        rows = len(op.sources) << sum(bit not in axis for bit in layout.registers)
        steps, across = (sum(bit in axis for bit in bits) for bits in (layout.lanes, layout.warps))
        demand.shuffles += times * (rows * min(steps, 2) + max(steps - 2, 0) + bool(across) * (rows + across + 2))
        demand.barriers += times * bool(across)
        demand.reductions += times


def _known_trips(kernel: Kernel, few: int) -> dict[Op, int]:
    """Of the loops whose bounds are constants, or allow only a `few` trips, as `min(rest, CHUNK)` does."""
    trips, ranges = dict[Op, int](), cache(partial(Ranges, kernel))
    for loop in kernel.find(For):
        if (indices := ir.constant_range(loop)) is not None:
            trips[loop] = len(indices[: 1 << 16])
        elif step := ir.constant_of(loop.step):
            first, last = ranges()[loop.index]
            if (most := (last - first) // abs(int(step)) + 1) <= few:
                trips[loop] = most
    return trips


def _weighted(block: Block, times: float, trips_of: Callable[[Op], int]) -> Iterator[tuple[Op, float]]:
    """Each op that does something, and how often it is likely to run."""
    for op in block.ops:
        if isinstance(op, ir.Control):
            each = (0.5 if op.otherwise.ops and op.then.ops else 1) if isinstance(op, ir.If) else trips_of(op)
            for region in op.regions:
                yield from _weighted(region, times * each, trips_of)
        elif per_element(op) or op.effects or isinstance(op, Dot):
            yield op, times
