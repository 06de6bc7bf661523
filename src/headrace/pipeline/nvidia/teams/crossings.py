"""Which team runs each op of a partitioned kernel, and which values must therefore cross from team to team.

An op with no partition is recomputed by every team that needs it, unless it has side effects: then it is the default
team's.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from headrace import ir
from headrace.analysis import Uses
from headrace.analysis.depth import slots_for_lag
from headrace.ir import Block, Buffer, Effect, For, Kernel, Op, Placement, Value
from headrace.layout import Swizzle
from headrace.pipeline.nvidia.buffers.copies import buffer_for_load, can_copy_asynchronously, unswizzled_buffer
from headrace.pipeline.nvidia.buffers.operands import CopiedScales, DotOperand, operands_by_tile
from headrace.pipeline.nvidia.teams.partitions import DEFAULT, is_for_every_team, lag_of
from headrace.targets import WARPGROUP, Target


@dataclass
class Reader:
    """One team's use of a value from another. The ops are those of the value's own block."""

    first: Op | None  # to run; None if only the block's yield needs the value
    leading: Op | None  # the first in the text, which a schedule may run after `first`
    last: Op | None  # to read it in place
    in_place: list[DotOperand]
    in_registers: bool  # whether anything else needs it


@dataclass
class Crossing:
    value: Value
    source: Op
    sender: int
    buffer: Buffer
    load: ir.Load | ir.LoadBox | None  # the source, if it can be copied straight from global memory
    readers: dict[int, Reader]

    @property
    def wait(self) -> int:
        """The stages of its loop's schedule for which the value keeps its slot."""
        holders = [op for reader in self.readers.values() for op in (reader.first, reader.last) if op]
        return max(_moment(op).stage for op in (self.source, *holders)) - _moment(self.source).stage


class Division:
    """`team` has the ops that just one team runs, and `warps` each team's size, the default team's first."""

    def __init__(self, kernel: Kernel, uses: Uses, warps: int, target: Target) -> None:
        self.uses = uses
        self._operands = operands_by_tile(kernel)
        # What all teams share is declared before they part.
        self.common = [op for op in kernel.body.ops if isinstance(op, ir.AllocTmem | ir.AllocMbarriers | ir.Counter)]
        self.team: dict[Op, int] = {}
        for op in uses.order:
            if is_for_every_team(op, uses):
                continue
            if op.partition is not None:
                self.team[op] = op.partition
            elif (outer := next(uses.enclosing(op), op)) in self.team:
                self.team[op] = self.team[outer]
            elif op.effects & ~Effect.READS and not op.regions and op not in self.common:
                self.team[op] = DEFAULT
        self._needs = {team: self._needs_of(team) for team in sorted({DEFAULT, *self.team.values()})}
        self.warps = {team: warps if team == DEFAULT else self._warps_of(team) for team in self._needs}
        if warps + WARPGROUP * (len(self.warps) - 1) > target.max_warps:
            raise ir.InvalidIR(f"a CTA has {target.max_warps} warps, too few for {len(self.warps)} partitions")

    def crossings(self) -> list[list[Crossing]]:
        """All of them, in groups that can travel together: loads, or operands, that are needed at once."""
        sent = ((value, op, sender) for op, sender in self.team.items() for value in op.results)
        crossings = [crossing for each in sent if (crossing := self._crossing(*each))]
        if len(self.warps) == 2 and all(crossing.load for crossing in crossings):
            self._widen_spans(crossings)
        groups: dict[Hashable, list[Crossing]] = defaultdict(list)
        for crossing in crossings:
            op = crossing.source
            when = op.when if isinstance(op, ir.LoadBox) else None
            spans = tuple((team, r.first, r.leading, r.last) for team, r in crossing.readers.items())
            is_operand = isinstance(op, ir.Copy) and all(r.last for r in crossing.readers.values())
            company = spans if crossing.load else (spans, op.placement) if is_operand else crossing.value
            groups[self.uses.block[op], crossing.sender, when, company].append(crossing)
        return list(groups.values())

    def _widen_spans(self, crossings: list[Crossing]) -> None:
        """In a loop of one dot, let scales and packed weights keep their slots just as long as the other operand does.

        One wait and one release then serve the whole trip. They are on the way from each dot to the next. The wait may
        now come before a load that is written later, but that cannot stop the producer: in an innermost loop it fills
        each ring once a trip, and so never needs a slot that this trip has yet to release.
        """
        by_trip: dict[Block, list[Reader]] = defaultdict(list)
        for crossing in crossings:
            reader, source = crossing.readers.get(DEFAULT), crossing.source
            is_plain = crossing.load and not (_filling(crossing.load) or getattr(source, "when", None))
            if reader and reader.leading and is_plain and not source.placement:
                by_trip[self.uses.block[source]].append(reader)
        for block, readers in by_trip.items():
            loop, dots = self.uses.owner.get(block), block.find(ir.Dot)
            if isinstance(loop, For) and loop.is_innermost and len(dots) == 1 and dots[0] in block.ops:
                leading = min((reader.leading for reader in readers if reader.leading), key=block.ops.index)
                last = dots[0] if any(reader.last for reader in readers) else None
                for reader in readers:
                    reader.first, reader.leading, reader.last = leading, leading, last

    def depth(self, crossing: Crossing, stages_of: Callable[[For], int]) -> int:
        """The slots of a value's ring, from how many trips its readers may be behind its sender."""
        source = crossing.source
        loop = self.uses.innermost_loop(source)
        if not isinstance(loop, For) or not loop.is_innermost:
            return slots_for_lag(0)  # it lasts for a whole inner loop
        sent = lag_of(crossing.sender, source, self.uses)
        lags = [lag_of(team, source, self.uses) - sent for team in crossing.readers]
        lags.append(crossing.wait)
        if isinstance(source, ir.Load | ir.LoadBox):
            lags.append(stages_of(loop) - 1)
        return slots_for_lag(max(lags))

    def _needs_of(self, team: int) -> set[Op | Value]:
        own = [op for op, owner in self.team.items() if owner == team]
        foreign = {result for op, owner in self.team.items() if owner != team for result in op.results}
        whiles = [op for op in self.uses.order if team == DEFAULT and isinstance(op, ir.While) and op not in self.team]
        return self.uses.closure([*own, *whiles, *(result for op in own for result in op.results)], stop=foreign)

    def _warps_of(self, team: int) -> int:
        """One warp is enough to issue TMA copies or MMAs. Work on tiles takes a warpgroup."""
        needs = self._needs[team]
        if any(isinstance(op, ir.Mma) for op in needs):
            return WARPGROUP if any(isinstance(op, ir.WriteTmem) for op in needs) else 1
        tiles = any(isinstance(v, Value) and v.is_tile and not isinstance(v.op, ir.LoadBox) for v in needs)
        return WARPGROUP if tiles else 1

    def _crossing(self, value: Value, source: Op, sender: int) -> Crossing | None:
        teams = [team for team, needs in self._needs.items() if team != sender and value in needs]
        if not teams:
            return None
        load = source if isinstance(source, ir.Load | ir.LoadBox) and self._can_copy(source, sender) else None
        shape = value.shape or (1,)
        plain = Buffer(shape, value.dtype, Swizzle.widest(shape, value.dtype.itemsize, len(shape) - 1))
        holds_scales = any(isinstance(use, CopiedScales) for use in self._operands[value])
        buffer = plain if not load else unswizzled_buffer(load) if holds_scales else buffer_for_load(load)
        readable = [use for use in self._operands[value] if use.can_read(buffer)]
        if load and _filling(load):  # that is applied in registers
            readable = []
        readers = {team: self._reader(value, self._needs[team], readable) for team in teams}
        return Crossing(value, source, sender, buffer, load, readers)

    def _can_copy(self, load: ir.Load | ir.LoadBox, sender: int) -> bool:
        """Whether the sender does not need the tile itself, and a reader can apply the load's `other`."""
        users = set(self.uses.users[load.result]).difference(self.uses.enclosing(load))
        unneeded = self._needs[sender].isdisjoint(users)
        fillable = self.team.keys().isdisjoint(self.uses.closure(_filling(load)))
        return can_copy_asynchronously(load) and bool(load.result.shape) and unneeded and fillable

    def _reader(self, value: Value, needs: set[Op | Value], readable: list[DotOperand]) -> Reader:
        uses = self.uses

        def sites(ops: list[Op]) -> list[Op]:
            return [site for op in ops if op in needs and (site := uses.ancestor_in(uses.block[value], op))]

        def moment(op: Op) -> tuple[int, int, int]:
            return _moment(op).stage, _moment(op).order, uses.order[op]

        in_place = [operand for operand in readable if operand.dot in needs]
        final_users = [user for user in uses.users_through_views(value) if user in needs]
        in_registers = len(final_users) != len(in_place)
        users = sites(uses.users[value] if in_registers else final_users)
        first = min(users, key=moment, default=None)
        leading = min(users, key=uses.order.__getitem__, default=None)
        last = max(sites([operand.dot for operand in in_place]), key=moment, default=None)
        return Reader(first, leading, last, in_place, in_registers)


def _moment(op: Op) -> Placement:
    return op.placement or Placement(0, 0)


def _filling(load: ir.Load | ir.LoadBox) -> list[Value]:
    return [load.mask, load.other] if isinstance(load, ir.Load) and load.mask and load.other else []
