"""Splitting a partitioned kernel into teams of warps, each with its own copy of the code that it needs.

An op with no partition is recomputed by every team that needs it, unless it has side effects: those are the default
team's. A value that crosses between partitions goes through a *channel*: a ring in shared memory, with a signal for each
slot that says it is full, and another that says it is empty. Every team keeps the program's order, and that order is
itself a way to run them all, so no ring is too shallow to make progress.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from math import prod

from headrace import ir
from headrace.analysis import Uses
from headrace.ir import Block, Buffer, Builder, Edits, Effect, For, Kernel, Op, Placement, Remarks, Value
from headrace.layout import Swizzle
from headrace.pipeline.maps import Boxing, TensorMaps
from headrace.pipeline.operands import DotOperand, operands_by_tile
from headrace.pipeline.producer import DEFAULT, is_partitioned, partition_of
from headrace.pipeline.rings import buffer_for_load, can_copy_asynchronously, loaded_tile
from headrace.targets import Target

_GROUP = 4  # warps; registers are shared out by the warpgroup


def split_into_teams(
    kernel: Kernel, warps: int, target: Target, depth_of: Callable[[For], int], maps: TensorMaps, remarks: Remarks
) -> None:
    """The default partition keeps `warps`. Each other gets a warpgroup, or one warp if it touches no tile itself."""
    if is_partitioned(kernel):
        _Splitter(kernel, warps, target, depth_of, maps, remarks).run()


@dataclass
class _Reader:
    """One team's use of a value from another."""

    first: Op | None  # None if only the block's yield needs it
    last: Op | None  # the last dot that reads it in place
    in_place: list[DotOperand]
    only_in_place: bool
    leading: Op | None  # the first in the text, which a schedule may run after `first`


@dataclass
class _Crossing:
    value: Value
    source: Op
    sender: int
    buffer: Buffer
    copied: bool  # straight from global memory
    readers: dict[int, _Reader]


@dataclass(eq=False)
class _Channel:
    rings: tuple[Value, ...]
    full: Value
    empty: Value
    counter: Value  # each team steps a copy of its own
    released: Value

    def drain(self, b: Builder) -> None:
        """Have the sender wait until all that it has sent has landed."""
        slot, phase = b.add(ir.Advance(self.counter, b.constant(0, ir.I1))).results
        for number in range(ir.buffer_of(self.full).slots or 1):
            at = b.constant(number, ir.I32)
            latest = b.binary("xor", phase, b.cast(b.compare("ge", at, slot), ir.I32))
            b.add(ir.WaitSignal(self.full, at, latest, first_warp=True))


class _Splitter:
    def __init__(
        self,
        kernel: Kernel,
        warps: int,
        target: Target,
        depth_of: Callable[[For], int],
        maps: TensorMaps,
        remarks: Remarks,
    ) -> None:
        self.kernel, self.target, self.depth_of, self.remarks = kernel, target, depth_of, remarks
        self.uses, self.edits, self.top = Uses(kernel.body), Edits(kernel.body), Builder()
        self.maps = maps.supplier(kernel, self.uses, self.edits)
        self.operands = operands_by_tile(kernel)
        self.team: dict[Op, int] = {}
        self.common = [op for op in kernel.body.ops if isinstance(op, ir.AllocTensor | ir.AllocSignals | ir.Counter)]
        for op in self.uses.order:
            inherited = self.team.get(self.uses.owner.get(self.uses.block[op], op))
            own = DEFAULT if op.effects & ~Effect.READS and not op.regions and op not in self.common else None
            if (team := next((p for p in (partition_of(op), inherited, own) if p is not None), None)) is not None:
                self.team[op] = team
        self.needs = {team: self.needs_of(team) for team in sorted({DEFAULT, *self.team.values()})}
        self.warps = {team: warps if team == DEFAULT else self.warps_of(team) for team in self.needs}
        self.received: dict[int, dict[Value, Value]] = defaultdict(dict)
        self.channels: dict[Hashable, _Channel] = {}
        self.staged = {
            block
            for block in kernel.body.blocks()
            if all(op.placement for op in block.ops) and any(op.placement and op.placement.stage for op in block.ops)
        }

    def needs_of(self, team: int) -> set[Op | Value]:
        own = [op for op, owner in self.team.items() if owner == team]
        foreign = {result for op, owner in self.team.items() if owner != team for result in op.results}
        return self.uses.closure([*own, *(result for op in own for result in op.results)], stop=foreign)

    def warps_of(self, team: int) -> int:
        tiles = [
            v for v in self.needs[team] if isinstance(v, Value) and v.is_tensor and not isinstance(v.op, ir.LoadBox)
        ]
        return _GROUP if tiles and not any(isinstance(op, ir.Mma) for op in self.needs[team]) else 1

    def run(self) -> None:
        groups: dict[Hashable, list[_Crossing]] = defaultdict(list)
        for op, sender in self.team.items():
            for value in op.results:
                if crossing := self.crossing(value, op, sender):
                    when = op.when if isinstance(op, ir.LoadBox) else None
                    spans = tuple((team, r.first, r.leading, r.last) for team, r in crossing.readers.items())
                    groups[self.uses.block[op], sender, when, spans if crossing.copied else value].append(crossing)
        taken: dict[Hashable, int] = defaultdict(int)
        for group in groups.values():
            # Loops that follow each other share their channels, so the ring carries on from one to the next.
            block, kind = self.uses.block[group[0].source], self.kind_of(group)
            taken[block, kind] += 1
            key = (kind, taken[block, kind], None if self.depth(group[0].source) > 1 else block)
            if key not in self.channels:
                self.channels[key] = self.open(group)
            self.send(group, self.channels[key])
            for team in group[0].readers:
                self.receive(group, self.channels[key], team)
        self.edits.apply()
        self.separate()

    def crossing(self, value: Value, source: Op, sender: int) -> _Crossing | None:
        block, readers = self.uses.block[source], {}
        teams = [team for team, needs in self.needs.items() if team != sender and value in needs]
        if not teams:
            return None
        used_here = any(
            self.runs(sender, user) for user in self.uses.users[value] if user not in self.uses.enclosing(source)
        )
        # A reader applies a load's `other` itself, so it must be able to compute the mask.
        fill = [source.mask, source.other] if isinstance(source, ir.Load) and source.mask and source.other else []
        copied = can_copy_asynchronously(source) and bool(value.shape) and not used_here
        copied &= self.team.keys().isdisjoint(self.uses.closure(fill))
        if isinstance(source, ir.Load | ir.LoadBox) and copied:
            buffer = buffer_for_load(source)
        else:
            shape = value.shape or (1,)
            buffer = Buffer(shape, value.dtype, Swizzle.widest(shape, value.dtype.itemsize, len(shape) - 1))
        selects = copied and bool(fill)
        for team in teams:
            in_place = [
                o for o in self.operands[value] if o.can_read(buffer) and self.runs(team, o.dot) and not selects
            ]
            users = [user for user in self.uses.users_through_views(value) if self.runs(team, user)]
            direct = [user for user in self.uses.users[value] if self.runs(team, user)]
            sites = [
                site
                for user in (users if len(in_place) == len(users) else direct)
                if (site := self.uses.ancestor_in(block, user))
            ]
            dots = [site for operand in in_place if (site := self.uses.ancestor_in(block, operand.dot))]
            first, last = min(sites, key=self.moment, default=None), max(dots, key=self.moment, default=None)
            leading = min(sites, key=self.uses.order.__getitem__, default=None)
            readers[team] = _Reader(first, last, in_place, len(in_place) == len(users), leading)
        return _Crossing(value, source, sender, buffer, copied, readers)

    def runs(self, team: int, op: Op) -> bool:
        return op in self.needs[team]

    def moment(self, op: Op) -> tuple[int, int, int]:
        """When an op runs, within its iteration."""
        at = op.placement or Placement(0, 0)
        return at.stage, at.cluster, self.uses.order[op]

    def depth(self, op: Op) -> int:
        """What is sent on each trip of an innermost loop gets a deep ring. What lasts for a whole loop gets one slot."""
        loop = self.uses.innermost_loop(op)
        innermost = isinstance(loop, For) and not loop.body.find(For) and not loop.body.find(ir.While)
        return max(self.depth_of(loop), 1) if innermost and isinstance(loop, For) else 1

    def kind_of(self, group: list[_Crossing]) -> Hashable:
        ways = tuple((crossing.buffer, crossing.copied and type(crossing.source)) for crossing in group)
        return ways, group[0].sender, tuple(group[0].readers), self.depth(group[0].source)

    def open(self, group: list[_Crossing]) -> _Channel:
        b, depth, warps = self.top, self.depth(group[0].source), self.warps[group[0].sender]
        rings = []
        for crossing in group:
            b.location = crossing.source.location
            purpose = "a loaded tile" if crossing.copied else "a value that changes teams"
            rings.append(b(ir.Alloc(replace(crossing.buffer, slots=depth), purpose, int(depth > 1), signalled=True)))
        arrivals = {ir.LoadBox: 1, ir.Load: warps * self.target.lanes, False: warps}
        full = sum(arrivals[way] for way in {crossing.copied and type(crossing.source) for crossing in group})
        empty = sum(self.warps[team] for team in group[0].readers)
        signals = [b(ir.AllocSignals(depth, count, signalled=True)) for count in (full, empty)]
        return _Channel(tuple(rings), signals[0], signals[1], b(ir.Counter(depth)), b(ir.Counter(depth)))

    def in_team(self, b: Builder, team: int) -> Builder:
        b.placement = replace(b.placement or Placement(0, 0), partition=team)
        return b

    def send(self, group: list[_Crossing], channel: _Channel) -> None:
        boxes = [crossing.source for crossing in group if crossing.copied and isinstance(crossing.source, ir.LoadBox)]
        final, sender = group[-1].source, group[0].sender
        addresses = [
            self.maps.address(box, Boxing.of(box.shape, buffer_for_load(box), box.rows), self.depth(box), channel.drain)
            for box in boxes
        ]
        b, when = self.in_team(self.edits.after(final), sender), boxes[0].when if boxes else None
        slot, phase = b.add(ir.Advance(channel.counter, when)).results
        # A wait for the phase before the first passes at once. A warp that sends nothing must not wait: it could be lapped.
        b.add(
            ir.WaitSignal(channel.empty, slot, b.binary("xor", phase, 1), (), when, first_warp=len(boxes) == len(group))
        )
        if boxes:
            b.add(
                ir.Expect(channel.full, slot, sum(prod(box.shape) * box.result.dtype.itemsize for box in boxes), when)
            )
        for crossing, ring in zip(group, channel.rings, strict=True):
            b.location, load, view = crossing.source.location, crossing.source, b(ir.Slot(ring, slot))
            if isinstance(load, ir.LoadBox) and crossing.copied:
                box, address = Boxing.of(load.shape, crossing.buffer, load.rows).box, addresses[boxes.index(load)]
                copy = ir.CopyBoxIn(view, address, load.origin, channel.full, slot, load.shape, box, load.base, when)
                b.add(copy.changed(rows=load.rows, eviction=load.eviction))
            elif isinstance(load, ir.Load) and crossing.copied:
                b.add(ir.CopyAsync(view, load.pointer, load.mask, None, load.eviction, load.vector))
            else:
                b.add(ir.WriteShared(view, b(ir.Reshape(crossing.value, view.shape))))
            if crossing.copied:
                how = f"a producer fills a ring of {self.depth(load)} buffers with {'bulk' if load in boxes else 'asynchronous'} copies"
                self.remarks.done(load.location, "prefetch", how)
        if len(boxes) < len(group):
            b.add(ir.Arrive(channel.full, slot, after_copies=group[0].copied, fence=not group[0].copied))

    def receive(self, group: list[_Crossing], channel: _Channel, team: int) -> None:
        reader, final = group[0].readers[team], group[-1].source
        when = final.when if isinstance(final, ir.LoadBox) and group[0].copied else None
        b = self.edits.before(reader.leading) if reader.leading else self.edits.after(final)
        b.placement = (reader.first or final).placement
        b = self.in_team(b, team)
        slot, phase = b.add(ir.Advance(channel.counter, when)).results
        fence = any(c.copied and isinstance(c.source, ir.Load) and c.readers[team].in_place for c in group)
        b.add(ir.WaitSignal(channel.full, slot, phase, channel.rings, when, fence=fence))
        for crossing, ring in zip(group, channel.rings, strict=True):
            view = b(ir.Slot(ring, slot))
            for operand in crossing.readers[team].in_place:
                operand.read_from(self.in_team(self.edits.before(operand.dot), team), view)
            if crossing.readers[team].only_in_place:
                continue
            if isinstance(crossing.source, ir.Load | ir.LoadBox) and crossing.copied:
                self.received[team][crossing.value] = loaded_tile(b, crossing.source, view)
            else:
                self.received[team][crossing.value] = b(ir.Reshape(b(ir.ReadShared(view)), crossing.value.shape))
        b = self.in_team(self.edits.after(reader.last), team) if reader.last else b
        by_threads = any(
            c.copied and isinstance(c.source, ir.LoadBox) and not c.readers[team].only_in_place for c in group
        )
        b.add(ir.Release(channel.empty, channel.released, channel.rings, when, fence=by_threads))

    def separate(self) -> None:
        """Give each team a copy of the body, without what is another's. What it does not need dies later."""
        b, first_warp = self.top, 0
        b.ops += self.common
        self.kernel.body.ops = [op for op in self.kernel.body.ops if op not in self.common]
        for team, warps in self.warps.items():
            b.add(ir.Team(first_warp, warps, self.copy_for(team)))
            first_warp += -(-warps // _GROUP) * _GROUP
        self.kernel.body.ops = b.ops
        sizes = " + ".join(map(str, self.warps.values()))
        self.remarks.done(
            self.kernel.location, "warp specialisation", f"{sizes} warps, joined by {len(self.channels)} channels"
        )

    def copy_for(self, team: int) -> Block:
        twins: dict[Value, Value] = {}
        body = Block(ops=self.kernel.body.ops).clone(twins)
        owners = dict(
            zip(body.walk(), (self.team.get(op, partition_of(op)) for op in self.kernel.body.walk()), strict=True)
        )
        body.substitute({twins[old]: twins[new] for old, new in self.received[team].items()})

        def rule(b: Builder, op: Op) -> list[Value] | None:
            if owners[op] in (None, team):
                return None
            return [b.constant(0, v.dtype, v.shape) if isinstance(v.type, ir.Tile) else v for v in op.results]

        for block, original in zip(body.blocks(), self.kernel.body.blocks(), strict=True):
            for op in block.ops:
                op.placement = (
                    replace(op.placement, partition=None) if op.placement and original in self.staged else None
                )
        ir.rewrite(body, rule)
        return body
