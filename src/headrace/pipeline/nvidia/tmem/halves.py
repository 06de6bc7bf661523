"""Cutting a kernel into two halves of its rows, each with a team of its own, so that the two can ping-pong.

    mma %q, %k, %s                 256 rows        mma %q0, %k, %s0;  mma %q1, %k, %s1      128 rows each
    write_tmem %p, exp2 (read_tmem %s)       ->    write_tmem %p0, exp2 (read_tmem %s0)     in partition 0
    mma %p, %v, %o                                 write_tmem %p1, exp2 (read_tmem %s1)     in partition 3
                                                   mma %p0, %v, %o0;  mma %p1, %v, %o1

It pays where threads work between two MMAs of a trip: the tensor cores run one half while a team works on the other.
What has no rows, such as the right operands, is not cut, and serves both.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

from headrace import ir
from headrace.analysis import Guards, Uses
from headrace.analysis.hazards import Hazard, Hazards, describe, is_access, overwrites
from headrace.analysis.pieces import Piece, PieceWriter
from headrace.analysis.shares import Axis, Demand, Demands
from headrace.analysis.uses import needed_by
from headrace.ir import Effect, Kernel, Mma, Op, Remarks, Value
from headrace.ir.plan import Disjoint
from headrace.ir.slices import add_slice
from headrace.pipeline.nvidia.teams.partitions import DEFAULT, MMA, PRODUCER, stops_no_team
from headrace.pipeline.nvidia.tmem.buffers import TmemAccess
from headrace.pipeline.nvidia.tmem.reads import read_one_at_a_time
from headrace.targets import WARPGROUP

_TEAMS = (DEFAULT, MMA + 1)
_ROWS = 0  # the axis of a buffer in TMEM
_LANES = 128  # an MMA of fewer rows leaves part of the tensor cores idle


def cut_into_halves(kernel: Kernel, warps: int, guards: Guards, remarks: Remarks) -> None:
    uses = Uses(kernel.body)
    chained = next((mma for mma in kernel.find(Mma) if _follows_another(mma, uses)), None)
    if chained is None or chained.acc.shape[_ROWS] < len(_TEAMS) * _LANES:
        return
    halves = _Halves(kernel)
    verdict = _obstacle(kernel, warps) or halves.obstacle() or _guards_for_teams(kernel, uses, halves, guards)
    if isinstance(verdict, str):
        remarks.missed(chained.location, "halves in ping-pong", verdict)
        return
    guards.assume(*verdict)
    read_one_at_a_time(kernel)
    cutter = _Cutter(kernel, halves, written=len(_TEAMS))
    cutter.write(kernel.body)
    kernel.body.ops = cutter.b.ops
    _leave_addresses_to_the_producer(kernel)
    kernel.launch.warps, kernel.launch.halves = WARPGROUP, True
    rows = chained.acc.shape[_ROWS] // len(_TEAMS)
    how = f"two teams take {rows} rows each, and share the other loads and the MMA warp"
    remarks.done(chained.location, "halves in ping-pong", how)


def _follows_another(mma: Mma, uses: Uses) -> bool:
    """Whether threads compute its left operand from an accumulator, on each trip of a loop."""
    loop = uses.innermost_loop(mma)
    written = [op.value for op in uses.users[mma.a] if isinstance(op, ir.WriteTmem)]
    reads = any(isinstance(op, ir.ReadTmem) for op in needed_by(uses.block[mma].ops, written))
    return reads and isinstance(loop, ir.For) and not loop.independent


def _obstacle(kernel: Kernel, warps: int) -> str | None:
    if warps > len(_TEAMS) * WARPGROUP:
        return f"each half gets {WARPGROUP} warps, and {warps} were asked for"
    if any(mma.scales or mma.acc.shape[_ROWS] < len(_TEAMS) * _LANES for mma in kernel.find(Mma)):
        return f"every MMA needs {len(_TEAMS) * _LANES} rows, and no scales"
    for op in kernel.body.walk():
        if op.placement or op.partition not in (None, MMA if isinstance(op, Mma) else PRODUCER):
            return "the kernel has a schedule or partitions of its own"
    return None


class _Halves(Demands):
    """All of TMEM is cut along its rows. Each write to global memory is cut along the axis, if any, that suits that."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel, len(_TEAMS))
        self.record(self.reach((op, _ROWS) for op in self.ops if isinstance(op, Mma | ir.WriteTmem)))
        for op in self.ops:
            if op in self.once:
                choices = [self.reach([(op, axis)]) for axis in (None, *self.axes_of(op))]
                self.record(
                    next((choice for choice in choices if not any(map(_cuts_rows_wrongly, choice))), choices[0])
                )
            elif not isinstance(op, TmemAccess | ir.AllocTmem):
                self.record(self.reach(self.needed_whole(op)))

    def operand_axes(self, op: Op, axis: Axis) -> list[Axis] | None:
        if isinstance(op, TmemAccess | ir.AllocTmem):
            uncut = (op.b, op.accumulate, op.when) if isinstance(op, Mma) else ()
            axes = [None if value in uncut else axis for value in op.operands]
            if isinstance(op, Mma):
                axes[0] = axis  # even if it is `b` too
            return axes
        return super().operand_axes(op, axis)

    def obstacle(self) -> str | None:
        for op, axes in self.of_op.items():
            if any(_cuts_rows_wrongly((op, axis)) for axis in axes):
                return "the rows of an accumulator are not independent of each other"
            if axes != [None] and op.all_effects() & Effect.VISIBLE:
                return f"{describe(op)} has side effects"
            if any(axis not in axes for result in op.results for axis in self.of_value.get(result, ())):
                return f"{describe(op)} cannot be cut into halves"
        return None


def _cuts_rows_wrongly(demand: Demand) -> bool:
    item, axis = demand
    return isinstance(item, ir.ReadTmem) and axis != _ROWS


def _guards_for_teams(kernel: Kernel, uses: Uses, halves: _Halves, guards: Guards) -> list[Disjoint] | str:
    """Nothing orders the accesses of two teams, so each write must be clear of all others, and of its other trips."""
    accesses = [op for op in kernel.body.walk() if is_access(op) and not stops_no_team(op, uses)]
    writes = [op for op in accesses if op.effects != Effect.READS]
    for write in writes:
        repeats = halves.of_op.get(write) != [None] and uses.may_precede(write, write)
        if write.effects & Effect.ORDERS:
            return f"{describe(write)} orders memory for the whole program"
        if repeats and (not isinstance(write, ir.StoreBox) or overwrites(write, write)):
            return f"{describe(write)} may overwrite what it wrote on an earlier trip"
    pairs = [(other, write) for other, write in product(accesses, writes) if other is not write]
    needed = Hazards(kernel, guards).guards_to_swap(pairs)
    if isinstance(needed, Hazard):
        return f"{describe(needed.later)} may touch the same memory as {describe(needed.earlier)}"
    return needed


def _leave_addresses_to_the_producer(kernel: Kernel) -> None:
    """It recomputes what it needs, and can be sent nothing."""
    for op in Uses(kernel.body).closure(op for op in kernel.body.walk() if op.partition == PRODUCER):
        if isinstance(op, Op) and op.partition in _TEAMS:
            op.partition = None


class _Cutter(PieceWriter):
    """Writes both halves, and gives each to its team."""

    def add(self, op: Op, twin: Op, piece: Piece) -> Sequence[Value]:
        axis, half = piece or (None, 0)
        stays = axis is None or op.partition or isinstance(op, Mma | ir.AllocTmem | ir.Rearrangement)
        b = self.b.in_partition(None)
        if axis is None:
            results: Sequence[Value] = b.add(twin).results
        else:
            results = add_slice(b, twin, axis, len(_TEAMS), lambda side: b.constant(half * side, ir.I32))
        b.ops[-1].partition = op.partition if stays else _TEAMS[half]
        return results
