"""Passing tensor memory between the warp that issues MMAs and the teams that read and write it.

That warp owns every buffer, and *lends* one out with a commit, which arrives once its MMAs are over. The borrower
arrives at a second signal to give it back, and the owner waits for that only when it next needs the buffer. Sums that
are never added to once read go round a ring of two, so the next MMA need not wait. An operand starts with its writer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby

from headrace import ir
from headrace.analysis import Uses
from headrace.analysis.foresight import is_false_at_first
from headrace.ir import Builder, Edits, For, Kernel, Mma, Op, Placement, Remarks, Value
from headrace.pipeline.body import Dependences, name_yields
from headrace.pipeline.teams.partitions import DEFAULT, PRODUCER
from headrace.pipeline.tensor_memory.accumulators import nested, tensor_buffers
from headrace.pipeline.tensor_memory.columns import lifetimes
from headrace.pipeline.tensor_memory.latencies import handovers, make_ring, use_slot
from headrace.pipeline.tensor_memory.partitions import MMA


@dataclass(frozen=True)
class _Channel:
    """Between the owner of a buffer and one team. Each steps its own copy of the counter, once for each loan."""

    lent: Value
    returned: Value
    counter: Value
    slots: int


def hand_over_tensor_memory(
    kernel: Kernel, warps: int, rings: bool, depth_of: Callable[[For], int], remarks: Remarks
) -> None:
    """Runs once ops have partitions, and before they are split into teams. Without `rings`, sums have one slot."""
    if not kernel.find(Mma):
        return
    uses = Uses(kernel.body)
    slots = {op.result: _slots(op.result, rings, uses) for op in kernel.find(ir.AllocTensor)}
    _share_between_loops(kernel, slots, uses)
    for loop in kernel.find(For):
        if depth_of(loop) > 1:
            _issue_ahead(loop, slots, remarks)
    _Lender(kernel, warps, slots, remarks).run()


def _team(op: Op) -> int:
    return op.partition or DEFAULT


def _slots(buffer: Value, rings: bool, uses: Uses) -> int:
    match ir.tensor_buffer_of(buffer).holds, sorted(uses.users[buffer], key=uses.order.__getitem__):
        case "scales", [_, mma] if uses.loop_depth(mma):
            return 2
        case "sums", [Mma() as mma, ir.ReadTensor() as read] if rings and (repeating := uses.innermost_loop(read)):
            loop = uses.innermost_loop(mma)
            if loop is repeating:
                restarts = isinstance(loop, For) and mma in [found.mma for found in handovers(loop)]
                return 1 + (restarts or ir.constant_of(mma.accumulate) == 0)
            if isinstance(loop, For) and uses.innermost_loop(loop) is repeating and uses.block[mma] is loop.body:
                return 1 + is_false_at_first(loop, mma.accumulate)
    return 1


def _share_between_loops(kernel: Kernel, slots: dict[Value, int], uses: Uses) -> None:
    """Teams keep their buffers for the whole kernel, so loops that follow each other use the same ones."""
    lives, groups = lifetimes(kernel), defaultdict[Hashable, list[list[ir.AllocTensor]]](list)

    def is_over(first: ir.AllocTensor, second: ir.AllocTensor) -> bool:
        loops = [{uses.innermost_loop(user) for user in uses.users[op.result]} for op in (first, second)]
        return lives[first].stop < lives[second].start and not loops[0] & loops[1]

    for op in lives:
        candidates = groups[op.type, slots[op.result], frozenset(map(_team, uses.users[op.result]))]
        group = next((group for group in candidates if all(is_over(other, op) for other in group)), None)
        if group is None:
            candidates.append([op])
        else:
            group.append(op)
            del slots[op.result]
            kernel.body.substitute({op.result: group[0].result})
        uses.block[op].ops.remove(op)


def _issue_ahead(loop: For, slots: dict[Value, int], remarks: Remarks) -> None:
    """Give an MMA that needs only the producer a stage of its own, so that it does not queue behind one that waits."""
    ops = loop.body.ops
    if any(loop.body.find(kind) for kind in (For, ir.While)) or any(op.placement and op.placement.stage for op in ops):
        return
    mmas = [op for op in ops if isinstance(op, Mma)]
    if len(mmas) < 2:
        return
    name_yields(loop)
    graph, loads = Dependences(loop), [op for op in ops if op.partition == PRODUCER]

    def needs_only_loads(*roots: Op) -> bool:
        inner = [op for top in graph.upstream(*roots) for op in nested(top)]
        return all(op.partition in (None, PRODUCER) and not tensor_buffers(op) for op in inner)

    def is_leading(mma: Mma) -> bool:
        reads = [top for top in ops for op in nested(top) if mma.acc in tensor_buffers(op) and op is not mma]
        plainly_read = [type(op) for op in reads] == [ir.ReadTensor]
        return tensor_buffers(mma) == [mma.acc] and slots[mma.acc] > 1 and plainly_read and needs_only_loads(mma)

    leading = list(filter(is_leading, mmas))
    in_branches = any(op.partition == PRODUCER for op in loop.body.walk() if op not in ops)
    if 0 < len(leading) < len(mmas) and not in_branches:
        early = {*leading, *loads, *graph.upstream(*leading, *loads)}
        for position, op in enumerate(ops):
            op.placement = Placement(int(op not in early), 1 + position)  # loans go first
        ops.sort(key=lambda op: op not in early)
        remarks.done(loop.location, "overlap", f"{len(leading)} of its MMAs are issued an iteration ahead")


class _Lender:
    def __init__(self, kernel: Kernel, warps: int, slots: dict[Value, int], remarks: Remarks) -> None:
        self.kernel, self.warps, self.slots, self.remarks = kernel, warps, slots, remarks
        self.uses, self.edits, self.end = Uses(kernel.body), Edits(kernel.body), Builder()
        self.end.partition = MMA

    def run(self) -> None:
        for buffer, slots in self.slots.items():
            assert isinstance(buffer.op, ir.AllocTensor)
            accesses = sorted(self.uses.users[buffer], key=self.uses.order.__getitem__)
            top = self.edits.first(buffer.op)
            top.add(make_ring(buffer, slots))
            teams = sorted({_team(op) for op in accesses} - {MMA})
            channels = {team: self.open(top, slots, team) for team in teams}
            if buffer.op.type.holds == "sums":
                self.lend_sums(buffer, accesses, channels)
            else:
                self.feed(buffer, accesses, channels[teams[0]])
            if slots > 1:
                self.remarks.done(
                    buffer.op.location, "tensor memory", f"{slots} buffers for the {buffer.op.type.holds}"
                )
        over, first = top(ir.AllocSignals(1, signalled=True)), self.end.constant(0, ir.I32)
        self.end.add(ir.CommitMmas(over, first))
        self.end.add(ir.WaitSignal(over, first, first))
        self.edits.apply()
        self.kernel.body.ops += self.end.ops

    def open(self, b: Builder, slots: int, team: int) -> _Channel:
        lent, returned = (b(ir.AllocSignals(slots, count, signalled=True)) for count in (1, 4 if team else self.warps))
        return _Channel(lent, returned, b(ir.Counter(slots)), slots)

    def at(self, b: Builder, team: int) -> Builder:
        return b.in_partition(team)

    def feed(self, buffer: Value, accesses: list[Op], channel: _Channel) -> None:
        """Writes and MMAs take turns. The first loan of each slot needs no commit: it is there from the start."""
        for op in accesses:
            before, after = self.at(self.edits.before(op), _team(op)), self.at(self.edits.after(op), _team(op))
            slot, phase = before.add(ir.Advance(channel.counter)).results
            if isinstance(op, Mma):
                before.add(ir.WaitSignal(channel.returned, slot, phase))
                after.add(ir.CommitMmas(channel.lent, slot))
            else:
                before.add(ir.WaitSignal(channel.lent, slot, before.binary("xor", phase, 1)))
                after.add(ir.Arrive(channel.returned, slot))
            use_slot(before, op, buffer, slot)

    def lend_sums(self, buffer: Value, accesses: list[Op], channels: dict[int, _Channel]) -> None:
        def reclaim(b: Builder) -> Value:
            """Wait until the current slot is back from every team, and give it."""
            slot = b.constant(0, ir.I32)
            for channel in channels.values():
                slot, phase = b.add(ir.Peek(channel.counter)).results
                b.add(ir.WaitSignal(channel.returned, slot, b.binary("xor", phase, 1)))
            return slot

        runs = [list(run) for _, run in groupby(accesses, key=lambda op: (_team(op), self.uses.block[op]))]
        for run, lender in [(run, self.lending_point(buffer, run[0])) for run in runs]:
            if (team := _team(run[0])) == MMA:
                for mma in run:
                    b = self.edits.before(mma)
                    use_slot(b, mma, buffer, reclaim(b))
                continue
            channel = channels[team]
            reclaim(lender)
            lender.add(ir.CommitMmas(channel.lent, lender.add(ir.Advance(channel.counter)).results[0]))
            b = self.at(self.edits.before(run[0]), team)
            slot, phase = b.add(ir.Advance(channel.counter)).results
            b.add(ir.WaitSignal(channel.lent, slot, phase))
            for op in run:
                use_slot(b, op, buffer, slot)
            self.at(self.edits.after(run[-1]), team).add(ir.Arrive(channel.returned, slot))
        for _ in range(self.slots[buffer]):
            reclaim(self.end)
            for channel in channels.values():
                self.end.add(ir.Advance(channel.counter))

    def lending_point(self, buffer: Value, access: Op) -> Builder:
        """As early in its block as the buffer can be lent for `access`, so that the commit waits for no other MMA."""
        ops = self.uses.block[access].ops
        earlier = [top for top in ops[: ops.index(access)] if any(buffer in tensor_buffers(op) for op in nested(top))]
        stage = access.placement.stage if access.placement else 0
        first = next(op for op in ops if not op.placement or op.placement.stage == stage)
        b = self.edits.after(earlier[-1]) if earlier else self.edits.before(first)
        b.location, b.placement = access.location, b.placement if earlier else first.placement and Placement(stage, 0)
        return self.at(b, MMA)


def release_by_commits(kernel: Kernel) -> None:
    """Once teams are split: a ring that MMAs read in place is handed back by a commit, which nobody need wait for."""
    for team in kernel.find(ir.Team):
        read = {ir.allocation_of(view) for mma in team.body.find(Mma) for view in (mma.a, mma.b)}

        def rule(b: Builder, op: Op, read: set[Value] = read) -> Sequence[Value] | None:
            if not isinstance(op, ir.Release) or read.isdisjoint(op.buffers):
                return None
            b.add(ir.CommitMmas(op.signals, b.add(ir.Advance(op.counter, op.when)).results[0], op.when))
            return ()

        if read:
            ir.rewrite(team.body, rule)
