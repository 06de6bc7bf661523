"""Passing TMEM between the team that issues MMAs, which *owns* it, and the teams that read and write it.

    owner                                       reader
    mbarrier_wait %empty, ...      acquire      mbarrier_wait %full, ...       wait
    mma ..., %acc                               %sum = read_tmem %acc
    commit_mmas %full, %slot       commit       mbarrier_arrive %empty         release

An operand goes the other way: its writer commits it, and the owner releases it with a `tcgen05.commit`. So does an
accumulator that one team prepares for every MMA, as attention rescales its output.

A warp reaches only 32 of TMEM's 128 lanes. So the owner's team has four warps if it resets an accumulator, and then
waits for that as any other team would.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import groupby, zip_longest

from headrace import ir
from headrace.analysis import Uses
from headrace.analysis.depth import start_of
from headrace.analysis.hazards import buffers_read, run_in_order
from headrace.ir import Builder, Edits, Kernel, Mma, Op, Value
from headrace.pipeline.nvidia.mbarrier_ring import Arrival, MbarrierRing, Mbarriers, allocate_mbarriers
from headrace.pipeline.nvidia.teams.partitions import DEFAULT, team_of
from headrace.pipeline.nvidia.tmem.buffers import make_ring, use_slot
from headrace.pipeline.nvidia.tmem.overlays import Relay
from headrace.pipeline.ring import Position, step
from headrace.targets import WARPGROUP


def pass_between_teams(
    kernel: Kernel,
    slots: dict[Value, int],
    overlays: dict[Value, list[Relay]],
    paced: set[Value],
    owner: int,
    warps: int,
) -> None:
    """Allocate each buffer with so many slots, for the whole kernel. `warps` is the size of the default team.

    The accumulators that are `paced` by their operands need no release.
    """
    handover = _Handover(kernel, owner, warps)
    for buffer, depth in slots.items():
        handover.top.add(make_ring(buffer, depth))
    for buffer, depth in slots.items():
        if ir.tmem_buffer_of(buffer).holds == "accumulator" and buffer not in overlays:
            handover.add_accumulator(buffer, depth, buffer in paced)
    for buffer, depth in slots.items():
        if buffer in overlays:
            handover.add_overlay(overlays[buffer], depth)
        elif ir.tmem_buffer_of(buffer).holds != "accumulator":
            handover.add_operand(buffer, depth)
    handover.edits.apply()
    handover.finish(Builder(kernel.body.ops), tuple(slots))


class _Handover:
    def __init__(self, kernel: Kernel, owner: int, warps: int) -> None:
        self.owner = owner
        self.warps = warps
        self.body = kernel.body
        self.uses = Uses(kernel.body)
        self.edits = Edits(kernel.body)
        self.top = self.edits.first(kernel.find(Mma)[0])
        self.signalled_after: dict[Op, Op] = {}  # for an MMA, an access that its operand's signal must also stand for
        self._readers = sorted({team_of(op) for op in kernel.body.walk() if _accesses_accumulator(op)})
        self._finished = self.from_teams(1, *self._readers, more=1)

    def finish(self, b: Builder, buffers: tuple[Value, ...]) -> None:
        """TMEM is freed once each team that uses accumulators has ended, and the last MMA and commit too."""
        slot = b.constant(0, ir.I32)
        for team in self._readers:
            self._finished.arrive(b.in_partition(team), slot)
        b.in_partition(self.owner).add(ir.CommitMmas(self._finished.ring, slot))
        b.add(ir.MbarrierWait(self._finished.ring, slot, slot, buffers, first_warp=True))

    def from_mmas(self, depth: int) -> Mbarriers:
        return allocate_mbarriers(self.top, depth, Arrival.MMAS, teams=True)

    def from_teams(self, depth: int, *teams: int, more: int = 0) -> Mbarriers:
        warps = sum(self.warps if team == DEFAULT else WARPGROUP for team in teams)
        return allocate_mbarriers(self.top, depth, Arrival.WARPS, warps + more, teams=True, tmem=True)

    def ring(self, buffer: Value, depth: int, full: Mbarriers, empty: Mbarriers | None = None) -> MbarrierRing:
        return MbarrierRing(self.top, depth, full, empty, (buffer,), teams=True)

    def order_mmas(self, accumulator: Value, mmas: list[Mma]) -> None:
        """They wait for each other, unless the tensor cores keep them in order."""
        if all(run_in_order(mmas[0], other) for other in mmas):
            return
        completions = self.ring(accumulator, 1, self.from_mmas(1))
        for mma in mmas:
            b = self.edits.before(mma)
            at = completions.acquire(b)
            completions.commit(b, at)
            completions.wait(b, at=at, first_warp=True)

    def add_accumulator(self, buffer: Value, depth: int, paced: bool) -> None:
        accesses = _Accesses(buffer, self.uses)
        if depth == 1 and (loans := _loans(accesses, self.owner)):
            _Lender(self, accesses, loans).run()
        else:
            _Accumulator(self, accesses, depth, paced).run()
        self.order_mmas(buffer, accesses.mmas)

    def add_operand(self, buffer: Value, depth: int) -> None:
        """Or scales. Its writes and its MMAs alternate."""
        accesses = _Accesses(buffer, self.uses)
        if not accesses.teams:  # scales, which each MMA copies for itself
            for mma in accesses.mmas:
                b = self.edits.before(mma)
                use_slot(b, mma, buffer, b.constant(0, ir.I32))
            return
        ring = self.ring(buffer, depth, self.from_teams(depth, accesses.teams[0]), self.from_mmas(depth))
        is_left = ir.tmem_buffer_of(buffer).holds == "operand"
        for op, following in zip_longest(accesses.ops, accesses.ops[1:]):
            before = self.edits.before(op).in_partition(team_of(op))
            if isinstance(op, Mma):
                at = ring.wait(before, first_warp=True)
                ring.release(self.edits.after(op), at)
            else:
                at = ring.acquire(before)
                ring.commit(self._signal(op, following) if is_left else self._after(op), at)
            use_slot(before, op, buffer, at.slot)

    def add_overlay(self, relays: list[Relay], depth: int) -> None:
        """Neither side waits for the columns to be free. The owner has heard that of the team before the second MMA,
        and the team hears it of the second MMA along with a later first one."""
        accumulator, operand, team = relays[0].read.view, relays[0].write.view, team_of(relays[0].read)
        self.top.add(make_ring(operand, depth)).over = accumulator
        sums = self.ring(accumulator, depth, self.from_mmas(depth))
        factors = self.ring(operand, depth, self.from_teams(depth, team))
        for first, read, write, second in relays:
            b = self.edits.before(first)
            at = sums.acquire(b)
            use_slot(b, first, accumulator, at.slot)
            sums.commit(self.edits.after(first), at)

            b = self.edits.before(read).in_partition(team)
            at = sums.wait(b)
            use_slot(b, read, accumulator, at.slot)
            use_slot(b, write, operand, at.slot)
            factors.commit(self._signal(write, second), at)

            b = self.edits.before(second)
            use_slot(b, second, operand, factors.wait(b, first_warp=True).slot)

    def _signal(self, write: Op, mma: Op) -> Builder:
        """Where a team says that it has written the left operand of `mma`."""
        return self._after(max(write, self.signalled_after.get(mma, write), key=self.uses.order.__getitem__))

    def _after(self, access: Op) -> Builder:
        return self.edits.after(access).in_partition(team_of(access))


def _accesses_accumulator(op: Op) -> bool:
    return isinstance(op, ir.ReadTmem | ir.WriteTmem) and ir.tmem_buffer_of(op.view).holds == "accumulator"


class _Accesses:
    """Those to one buffer, as they are written."""

    def __init__(self, buffer: Value, uses: Uses) -> None:
        self.buffer, self.uses = buffer, uses
        self.ops = sorted(uses.users[buffer], key=uses.order.__getitem__)
        self.mmas = [op for op in self.ops if isinstance(op, Mma)]
        self.by_threads = [op for op in self.ops if not isinstance(op, Mma)]
        self.teams = sorted(set(map(team_of, self.by_threads)))
        self.around = self._around(self.ops)
        self._around_threads = self._around(self.by_threads)

    def _around(self, ops: list[Op]) -> set[Op]:
        """These, and the loops and branches that they are in."""
        return {outer for op in ops for outer in (op, *self.uses.enclosing(op))}

    def site(self, mma: Op) -> Op:
        """The outermost loop or branch around `mma` in which only MMAs use the buffer, or else `mma` itself."""
        return [op for op in (mma, *self.uses.enclosing(mma)) if op not in self._around_threads][-1]

    def previous(self, op: Op) -> Op | None:
        """The last op before this one, in its block, that has to do with the buffer."""
        ops = self.uses.block[op].ops
        return next((top for top in reversed(ops[: ops.index(op)]) if top in self.around), None)


def _loans(accesses: _Accesses, owner: int) -> dict[Op, list[Op]] | None:
    """The sites of MMAs that follow each access by threads, if all follow one in their own block, and of one team."""
    if len(accesses.teams) != 1 or accesses.teams == [owner]:
        return None
    loans: dict[Op, list[Op]] = defaultdict(list)
    lender: dict[Op | None, Op] = {op: op for op in accesses.by_threads}
    for site in dict.fromkeys(map(accesses.site, accesses.mmas)):
        if (previous := accesses.previous(site)) not in lender:
            return None
        lender[site] = lender[previous]
        loans[lender[site]].append(site)
    return loans


class _Lender:
    """A team keeps the accumulator, as it prepares it for all MMAs, and lends it to them as it would an operand."""

    def __init__(self, handover: _Handover, accesses: _Accesses, loans: dict[Op, list[Op]]) -> None:
        self.handover, self.accesses, self.loans = handover, accesses, loans
        (self.team,) = accesses.teams
        self.returned = handover.ring(accesses.buffer, 1, handover.from_mmas(1))

    @cached_property
    def lent(self) -> MbarrierRing:
        return self.handover.ring(self.accesses.buffer, 1, self.handover.from_teams(1, self.team))

    def run(self) -> None:
        edits, owner, waiting = self.handover.edits, self.handover.owner, self.perhaps_lent()
        for op in self.accesses.ops:
            b = edits.before(op).in_partition(team_of(op))
            slot = b.constant(0, ir.I32)
            if op in waiting:  # for the latest loan. Before the first, this passes at once
                self.returned.wait(b, at=Position(slot, b.binary("xor", self.returned.peek(b).phase, 1)))
            use_slot(b, op, self.accesses.buffer, slot)
        for access, sites in self.loans.items():
            b = edits.after(access).in_partition(self.team)
            step(b, self.returned.head)
            if self.writes_operand(sites[0]):
                self.handover.signalled_after[sites[0]] = access
            else:
                self.lent.commit(b, self.lent.acquire(b))
                self.lent.wait(edits.before(sites[0]).in_partition(owner), first_warp=True)
            b = edits.after(sites[-1]).in_partition(owner)
            self.returned.full.arrive(b, b.constant(0, ir.I32))

    def writes_operand(self, site: Op) -> bool:
        """Whether the team also signals that MMA for its left operand, and so can do it once for both."""
        uses = self.accesses.uses
        if not isinstance(site, Mma) or not isinstance(site.a.type, ir.TmemBuffer):
            return False
        write = _Accesses(site.a, uses).previous(site)
        same_stage = write and (write.placement and write.placement.stage) == (site.placement and site.placement.stage)
        return isinstance(write, ir.WriteTmem) and team_of(write) == self.team and bool(same_stage)

    def perhaps_lent(self) -> set[Op]:
        """The team's accesses before which the MMAs may have had the buffer."""
        found: set[Op] = set()

        @cache
        def follow(block: ir.Block, is_lent: bool) -> bool:
            for op in block.ops:
                if op in self.accesses.by_threads:
                    found.update([op] * is_lent)
                    is_lent = op in self.loans
                elif isinstance(op, ir.If) and op in self.accesses.around:
                    is_lent = follow(op.then, is_lent) | follow(op.otherwise, is_lent)
                elif op in self.accesses.around:
                    for region in 2 * op.regions:
                        is_lent |= follow(region, is_lent)
            return is_lent

        follow(self.handover.body, False)
        return found


class _Accumulator:
    """The owner keeps it, but for each run of reads and writes that one team makes in one block.

    There is a ring to each such team. The owner acquires the current slot whenever it needs the buffer, which it may do
    many times over, and moves on only when it commits.
    """

    def __init__(self, handover: _Handover, accesses: _Accesses, depth: int, paced: bool) -> None:
        self.owner, self.uses, self.edits = handover.owner, handover.uses, handover.edits
        self.accesses, self.buffer = accesses, accesses.buffer
        self.rings: dict[int, MbarrierRing] = {}
        for team in accesses.teams:
            slots = 1 if team == self.owner else depth  # the owner's own team does not move on to another slot
            full, empty = handover.from_mmas(slots), None if paced else handover.from_teams(slots, team)
            self.rings[team] = handover.ring(self.buffer, slots, full, empty)
        self.slot_at: dict[Op, Value] = {}  # for the ops before which the owner has acquired the buffer

    def run(self) -> None:
        mmas = self.accesses.mmas
        for mma in mmas:
            self.issue(mma)
        runs = groupby(self.accesses.ops, lambda op: (team_of(op), self.uses.block[op], op in mmas))
        for (_, _, are_mmas), run in runs:
            if not are_mmas:
                self.hand_over(list(run))

    def acquire(self, b: Builder) -> Value:
        """Wait until every team has released the buffer. Give the current slot, which is that of the deepest ring."""
        rings = sorted(self.rings.values(), key=lambda ring: ring.depth)
        positions = [ring.acquire(b, at=ring.peek(b), first_warp=True) for ring in rings]
        return positions[-1].slot if positions else b.constant(0, ir.I32)

    def issue(self, mma: Mma) -> None:
        """Acquire the buffer for `mma`: just once, before the outermost loop in which no other team has it."""
        site = self.accesses.site(mma)
        if (previous := self.accesses.previous(site)) and previous in self.slot_at:
            self.slot_at[site] = self.slot_at[previous]
        elif site not in self.slot_at:
            self.slot_at[site] = self.acquire(self.edits.before(site).in_partition(self.owner))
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
        if previous := self.accesses.previous(access):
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
            previous = self.accesses.previous(branch)
        return b, self.slot_at[previous] if previous in self.slot_at else self.acquire(b)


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
