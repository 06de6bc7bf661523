"""Choosing which rows of a dot each thread takes.

An instruction gives lane `l` the rows `l // 4` and eight further on. But if the left operand is in registers, it is all
one to the tensor cores which of the tile's rows those are. A thread that takes neighbours can read them in one access
where they are contiguous, and in none at all where they are packed in one word.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

from headrace import ir
from headrace.analysis import Uses
from headrace.ir import Dot, Kernel, Remarks, Value
from headrace.layout import Layout, bits_of, log2
from headrace.layout.banks import read_cost
from headrace.optimize.dots.accumulations import free_accumulations
from headrace.optimize.dots.units import WARP_ROWS
from headrace.optimize.layouts.dots import dot_layouts
from headrace.optimize.layouts.homes import needs
from headrace.targets import Target

_LANE_BITS = 3  # those of a lane's number that count rows


class _Read(NamedTuple):
    """A tile in shared memory that an operand is computed from."""

    view: Value
    bit: dict[int, int]  # its index bit for each of the operand's; zero where it is repeated

    def cost(self, operand: Layout) -> float:
        buffer = ir.buffer_of(self.view)
        offsets = buffer.swizzle.offsets(buffer.shape, buffer.dtype.itemsize)
        return read_cost(operand.moved(buffer.shape, self.bit), offsets, buffer.dtype.itemsize)


def order_rows(kernel: Kernel, target: Target, warps: int, remarks: Remarks) -> None:
    """Another order must save a good part of the reading, as the result is then less convenient to store."""
    if not any(_may_reorder(dot, warps) and any(_reads(dot.a)) for dot in kernel.find(Dot)):
        return
    for accumulation in free_accumulations(kernel, Uses(kernel.body)):
        dots = accumulation.dots
        if not all(_may_reorder(dot, warps) for dot in dots) or not (reads := list(_reads(dots[0].a))):
            continue
        costs = {order: _cost(dots[0], order, reads, target, warps) for order in _orders(dots[0], warps)}
        usual, best = next(iter(costs)), min(costs, key=costs.__getitem__)
        if costs[best] < costs[usual] * (1 - target.tuning.row_order_gain):
            for dot in dots:
                dot.row_order = best
            saving = f"{1 - costs[best] / costs[usual]:.0%}"
            remarks.done(dots[0].location, "row order", f"threads take other rows, which saves {saving} of the reading")


def _may_reorder(dot: Dot, warps: int) -> bool:
    is_warps_own = dot.unit == "wgmma" or dot.depth_run is not None
    return is_warps_own and dot.a.is_tile and dot.a.shape[0] >= WARP_ROWS * warps


def _cost(dot: Dot, order: tuple[int, ...], reads: list[_Read], target: Target, warps: int) -> float:
    operand = dot_layouts(dot.changed(row_order=order), target.lanes, warps, by_rows=True).a
    return sum(read.cost(operand) for read in reads)


def _orders(dot: Dot, warps: int) -> Iterator[tuple[int, ...]]:
    """The usual one first. A thread holds none or some of the lowest bits, and the lanes take three of the next."""
    count = log2(dot.a.shape[0])
    for held in range(count - _LANE_BITS - log2(warps) + 1):
        for lanes in permutations(range(held, min(held + _LANE_BITS + 2, count)), _LANE_BITS):
            own, rest = list(range(held)), [bit for bit in range(held, count) if bit not in lanes]
            yield (*lanes, *own[:1], *rest, *own[1:])


def _reads(operand: Value) -> Iterator[_Read]:
    """They are found by following a layout in which each index bit has a lane's bit of its own."""
    bits = bits_of(operand.shape[0] * operand.shape[1] - 1)
    pending = [(operand, Layout(operand.shape, bits, ()))]
    for value, probe in pending:
        if isinstance(value.op, ir.ReadShared):
            yield _Read(value.op.view, dict(zip(bits, probe.lanes, strict=True)))
        elif isinstance(value.op, ir.Elementwise | ir.Rearrangement | ir.Join):
            pending += [wish for wish in needs(value.op, probe) if wish not in pending]
