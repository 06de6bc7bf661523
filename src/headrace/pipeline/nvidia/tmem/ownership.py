"""Passing TMEM between the team that issues MMAs, which *owns* it, and the teams that read and write it.

    owner                                       reader
    mbarrier_wait %empty, ...      acquire      mbarrier_wait %full, ...       wait
    mma ..., %acc                               %sum = read_tmem %acc
    commit_mmas %full, %slot       commit       mbarrier_arrive %empty         release

An operand goes the other way: its writer commits it, and the owner releases it with a `tcgen05.commit`.

A warp reaches only 32 of TMEM's 128 lanes. So the owner's team has four warps if it resets an accumulator, and then
waits for that as any other team would.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from headrace import ir
from headrace.analysis import Uses
from headrace.analysis.depth import start_of
from headrace.analysis.hazards import buffers_read, run_in_order
from headrace.ir import Builder, Edits, Kernel, Mma, Op, Value
from headrace.pipeline.nvidia.mbarrier_ring import Arrival, MbarrierRing, Mbarriers, allocate_mbarriers
from headrace.pipeline.nvidia.teams.partitions import DEFAULT, team_of
from headrace.pipeline.nvidia.tmem.buffers import make_ring, use_slot
from headrace.pipeline.nvidia.tmem.overlays import Relay
from headrace.pipeline.ring import step
from headrace.targets import WARPGROUP


def pass_between_teams(
    kernel: Kernel, slots: dict[Value, int], overlays: dict[Value, list[Relay]], owner: int, warps: int
) -> None:
    """Allocate the overlays, and each other buffer with so many slots, for the whole kernel.

    `warps` is the size of the default team.
    """
    handover = _Handover(kernel, owner, warps)
    for buffer, depth in slots.items():
        handover.add(buffer, depth)
    for relays in overlays.values():
        handover.add_overlay(relays)
    handover.wait_for_all_mmas(handover.end)
    handover.edits.apply()
    kernel.body.ops += handover.end.ops


class _Handover:
    def __init__(self, kernel: Kernel, owner: int, warps: int) -> None:
        self.owner = owner
        self.warps = warps
        self.uses = Uses(kernel.body)
        self.edits = Edits(kernel.body)
        self.end = Builder().in_partition(owner)  # for what the owner does last of all
        top = self.edits.first(kernel.find(Mma)[0])
        self._completions = MbarrierRing(top, 1, allocate_mbarriers(top, 1, Arrival.MMAS, teams=True))

    def wait_for_all_mmas(self, b: Builder) -> None:
        at = self._completions.acquire(b)
        self._completions.commit(b, at)
        self._completions.wait(b, at=at, first_warp=True)

    def add(self, buffer: Value, depth: int) -> None:
        accesses = sorted(self.uses.users[buffer], key=self.uses.order.__getitem__)
        allocation = make_ring(buffer, depth)
        top = self.edits.first(allocation)
        top.add(allocation)
        teams = sorted({team_of(op) for op in accesses if not isinstance(op, Mma)})
        is_accumulator = allocation.type.holds == "accumulator"
        # Handing a buffer to the owner's own team does not move on to another slot.
        rings = {team: self._ring(top, 1 if team == self.owner else depth, team, is_accumulator) for team in teams}
        if is_accumulator:
            _Accumulator(self, buffer, rings).run(accesses)
        elif teams:
            self._feed(buffer, accesses, rings[teams[0]])
        else:  # scales, which each MMA copies for itself
            for mma in accesses:
                b = self.edits.before(mma)
                use_slot(b, mma, buffer, b.constant(0, ir.I32))

    def add_overlay(self, relays: list[Relay]) -> None:
        """Neither side waits for the columns to be free. The owner has heard that of the team before the second MMA,
        and the team hears it of the second MMA with the next trip's first."""
        accumulator, operand, team = relays[0].read.view, relays[0].write.view, team_of(relays[0].read)
        top = self.edits.first(relays[0].first)
        top.add(make_ring(accumulator, 1))
        top.add(make_ring(operand, 1)).over = accumulator
        sums = MbarrierRing(top, 1, allocate_mbarriers(top, 1, Arrival.MMAS, teams=True), teams=True)
        factors = MbarrierRing(top, 1, self._arrivals_of(top, 1, team), teams=True)
        for first, read, write, second in relays:
            b = self.edits.after(first)
            sums.commit(b, sums.acquire(b))
            sums.wait(self.edits.before(read).in_partition(team))
            b = self.edits.after(write).in_partition(team)
            factors.commit(b, factors.acquire(b))
            factors.wait(self.edits.before(second), first_warp=True)
            for op, buffer in (first, accumulator), (read, accumulator), (write, operand), (second, operand):
                b = self.edits.before(op)
                use_slot(b, op, buffer, b.constant(0, ir.I32))

    def _arrivals_of(self, top: Builder, depth: int, team: int) -> Mbarriers:
        return allocate_mbarriers(top, depth, Arrival.WARPS, self.warps if team == DEFAULT else WARPGROUP, teams=True)

    def _ring(self, top: Builder, depth: int, team: int, filled_by_mmas: bool) -> MbarrierRing:
        """The ring between the owner and one team."""
        from_mmas = allocate_mbarriers(top, depth, Arrival.MMAS, teams=True)
        from_team = self._arrivals_of(top, depth, team)
        if filled_by_mmas:
            return MbarrierRing(top, depth, full=from_mmas, empty=from_team, teams=True)
        return MbarrierRing(top, depth, full=from_team, empty=from_mmas, teams=True)

    def _feed(self, buffer: Value, accesses: list[Op], ring: MbarrierRing) -> None:
        """Pass an operand, or scales. Its writes and its MMAs alternate."""
        for op in accesses:
            before = self.edits.before(op).in_partition(team_of(op))
            after = self.edits.after(op).in_partition(team_of(op))
            if isinstance(op, Mma):
                at = ring.wait(before, first_warp=True)
                ring.release(after, at)
            else:
                at = ring.acquire(before)
                ring.commit(after, at)
            use_slot(before, op, buffer, at.slot)


class _Accumulator:
    """The owner keeps it, but for each run of reads and writes that one team makes in one block.

    There is a ring to each such team. The owner acquires the current slot whenever it needs the buffer, which it may do
    many times over, and moves on only when it commits.
    """

    def __init__(self, handover: _Handover, buffer: Value, rings: dict[int, MbarrierRing]) -> None:
        self.handover = handover
        self.owner, self.uses, self.edits = handover.owner, handover.uses, handover.edits
        self.buffer = buffer
        self.rings = rings
        accesses = self.uses.users[buffer]
        self.around_accesses = self.around(accesses)
        self.around_handovers = self.around([op for op in accesses if not isinstance(op, Mma)])
        self.slot_at: dict[Op, Value] = {}  # for the ops before which the owner has acquired the buffer

    def run(self, accesses: list[Op]) -> None:
        mmas = [op for op in accesses if isinstance(op, Mma)]
        for mma in mmas:
            self.issue(mma, in_order=all(run_in_order(mma, other) for other in mmas))
        for (_, _, are_mmas), run in groupby(accesses, lambda op: (team_of(op), self.uses.block[op], op in mmas)):
            if not are_mmas:
                self.hand_over(list(run))
        end = self.handover.end
        for ring in self.rings.values():  # TMEM is not freed until every slot is back
            for _ in range(ring.depth):
                ring.acquire(end, at=ring.peek(end), first_warp=True)
                step(end, ring.head)

    def around(self, ops: list[Op]) -> set[Op]:
        """These, and the loops and branches that they are in."""
        return {outer for op in ops for outer in (op, *self.uses.enclosing(op))}

    def acquire(self, b: Builder) -> Value:
        """Wait until every team has released the buffer. Give the current slot, which is that of the deepest ring."""
        rings = sorted(self.rings.values(), key=lambda ring: ring.depth)
        positions = [ring.acquire(b, at=ring.peek(b), first_warp=True) for ring in rings]
        return positions[-1].slot if positions else b.constant(0, ir.I32)

    def issue(self, mma: Mma, in_order: bool) -> None:
        """Acquire the buffer for `mma`: just once, before the outermost loop in which no other team has it."""
        *_, site = (op for op in (mma, *self.uses.enclosing(mma)) if op not in self.around_handovers)
        if site not in self.slot_at:
            self.slot_at[site] = self.acquire(self.edits.before(site).in_partition(self.owner))
        if not in_order:
            self.handover.wait_for_all_mmas(self.edits.before(mma))
        use_slot(self.edits.before(mma), mma, self.buffer, self.slot_at[site])

    def hand_over(self, run: list[Op]) -> None:
        team = team_of(run[0])
        ring = self.rings[team]
        owner, slot = self.commit_point(run[0])
        at = step(owner, ring.head)
        ring.commit(owner, at)
        b = self.edits.before(run[0]).in_partition(team)
        if team == self.owner:
            ring.wait(b, at=at)
        else:
            at = ring.wait(b)
            slot = at.slot
        for op in run:
            use_slot(b, op, self.buffer, slot)
        ring.release(self.edits.after(run[-1]).in_partition(team), at)

    def commit_point(self, access: Op) -> tuple[Builder, Value]:
        """Where the owner commits the buffer for `access`, and the slot that it has acquired by then.

        That is as early in the block as may be, so that the commit waits for no other MMA.
        """
        ops = self.uses.block[access].ops
        if previous := self.previous(access):
            b = self.edits.after(previous)
        elif at := access.placement:
            b = self.edits.before(next(op for op in ops if op.placement and op.placement.stage == at.stage))
            b.placement = start_of(at.stage)
        else:
            b = self.edits.before(ops[0])
        b.location = access.location
        b.partition = self.owner
        while not previous and isinstance(branch := next(self.uses.enclosing(access), None), ir.If):
            access = branch
            previous = self.previous(branch)
        return b, self.slot_at[previous] if previous in self.slot_at else self.acquire(b)

    def previous(self, op: Op) -> Op | None:
        """The last op before this one, in its block, that has to do with the buffer."""
        ops = self.uses.block[op].ops
        return next((top for top in reversed(ops[: ops.index(op)]) if top in self.around_accesses), None)


def release_by_commits(kernel: Kernel) -> None:
    """Release the channels that MMAs read in place by `tcgen05.commit`, so that the owner need not wait for them.

    In a team of several warps each still arrives as well, or those that issue nothing could be lapped.
    """
    team = next((team for team in kernel.find(ir.Team) if team.body.find(Mma)), None)
    if team is None:
        return
    read = {buffer for mma in team.body.find(Mma) for buffer in buffers_read(mma)}
    releases = [release for release in team.body.find(ir.Release) if read.intersection(release.buffers)]

    def rule(b: Builder, op: Op) -> Sequence[Value] | None:
        if not isinstance(op, ir.Release) or op not in releases:
            return None
        position = ir.Advance(op.counter, op.when) if team.warps == 1 else ir.Peek(op.counter)
        b.add(ir.CommitMmas(op.mbarriers, b.add(position).results[0], op.when))
        return () if team.warps == 1 else None

    ir.rewrite(team.body, rule)
    for mbarriers in {release.mbarriers.op for release in releases}:
        assert isinstance(mbarriers, ir.AllocMbarriers)
        if team.warps > 1:
            mbarriers.arrivals += 1
