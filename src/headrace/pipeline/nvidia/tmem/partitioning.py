"""Partitioning a kernel whose accumulators are in TMEM, once its loads have a producer.

    mma %q, %k, %scores                                 in partition 2     the MMAs
    %p = exp2 (read_tmem %scores)                 ->    in partition 0     heavy arithmetic
    write_tmem %acc, (read_tmem %acc) * %scale          in partition 3     the users of a later MMA

One partition issues every MMA. In a loop that asks to be specialised, the rest is *seeded*: heavy arithmetic and the
users of loads go to the default partition, and the users of each MMA but the first get one of their own. What is left
over then follows the partitions around it. An op that gets none is recomputed by each team that needs it, and that
is how index arithmetic, views and broadcasts are cloned.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import cache
from itertools import count
from math import prod

from headrace import ir
from headrace.analysis import Guards, Uses
from headrace.analysis.hazards import Hazard, Hazards, is_access
from headrace.ir import Effect, For, Kernel, Mma, Op, Value
from headrace.ir.plan import Disjoint
from headrace.pipeline.nvidia.teams.partitions import DEFAULT, MMA, PRODUCER, give_lags, stops_no_team
from headrace.pipeline.nvidia.tmem.buffers import TmemAccess
from headrace.pipeline.nvidia.tmem.flow import Flow
from headrace.pipeline.nvidia.tmem.operands import supply_operands
from headrace.targets import WARPGROUP, Target


def partition_around_mmas(kernel: Kernel, warps: int, target: Target, guards: Guards) -> None:
    """Partitions that are already there stand. They are seeds like any other, unless their loop has a tag as well."""
    uses = Uses(kernel.body)
    mmas = _assign_mmas(kernel)
    producers = uses.closure(op for op in uses.order if op.partition == PRODUCER)
    unowned = [op for op in uses.order if op.partition is None and op not in producers]
    movable = _movable_accesses(kernel, uses, unowned, guards)
    _assign([op for op in unowned if _has_effects(op) and op not in movable], DEFAULT)

    taken = {op.partition for op in uses.order} - {None, DEFAULT, PRODUCER, mmas}
    unused = (number for number in count(MMA) if number != mmas and number not in taken)
    spare = [next(unused) for _ in range((target.tuning.computing_warps - warps) // WARPGROUP - len(taken))]
    # Nothing can be sent from within a `while` loop's condition, so each team works that out for itself.
    repeated = producers | set(filter(uses.is_in_condition, unowned))
    for loop in _asking_loops(kernel, uses):
        _assign(_resets(loop, uses), mmas)
        give_lags(loop, kernel, _Partitioner(Flow(loop, uses), repeated, mmas, spare, target).run())

    _assign([op for op in unowned if _needs_an_owner(op)], DEFAULT)
    _follow_written_partitions(kernel, uses, mmas)
    guards.assume(*(guard for op, needed in movable.items() if op.partition != DEFAULT for guard in needed))
    supply_operands(kernel)


def _assign(ops: Iterable[Op], partition: int) -> None:
    for op in ops:
        op.partition = partition if op.partition is None else op.partition


def _assign_mmas(kernel: Kernel) -> int:
    """Give them all the partition that some of them have, or else the first that is free."""
    mmas = kernel.find(Mma)
    taken = {op.partition for op in kernel.body.walk()}
    given = [mma.partition for mma in mmas if mma.partition is not None]
    partition = given[0] if given else next(number for number in count(MMA) if number not in taken)
    _assign(mmas, partition)
    return partition


def _asking_loops(kernel: Kernel, uses: Uses) -> list[For]:
    def speaks_for_nest(op: Op) -> bool:
        return isinstance(op, For) and (op.warp_specialize or op.partitions is not None)

    asking = [loop for loop in kernel.find(For) if loop.warp_specialize and not loop.partitions]
    outermost = [loop for loop in asking if not any(map(speaks_for_nest, uses.enclosing(loop)))]
    return [loop for loop in outermost if any(op.partition for op in loop.body.walk())]


def _follow_written_partitions(kernel: Kernel, uses: Uses, mmas: int) -> None:
    """Give each read and write of TMEM the one partition that it serves, if any. No author could have placed them."""
    for op in kernel.body.walk():
        if op.partition is None and isinstance(op, ir.ReadTmem | ir.WriteTmem):
            served = uses.users[op.result] if isinstance(op, ir.ReadTmem) else [op.value.op]
            partitions = {other.partition if other else None for other in served}
            if len(partitions) == 1 and partitions.isdisjoint((PRODUCER, mmas)):
                (op.partition,) = partitions


def _has_effects(op: Op) -> bool:
    """Whether `op` has side effects on anything but TMEM, which can pass to whichever team needs it."""
    return bool(op.effects) and not isinstance(op, TmemAccess | ir.AllocTmem | ir.Control)


def _needs_an_owner(op: Op) -> bool:
    """Whether `op` cannot be recomputed by each team that needs it.

    An effect must happen once. And the warp that issues MMAs may need a scalar, but could not get it from a tile.
    """
    folds = op.results and not op.results[0].shape and any(value.is_tile for value in op.operands)
    return _has_effects(op) or (bool(folds) and not isinstance(op, ir.Control))


def _movable_accesses(kernel: Kernel, uses: Uses, candidates: list[Op], guards: Guards) -> dict[Op, list[Disjoint]]:
    """The writes that may go to any team, each with its guards. Teams keep no order between their accesses."""
    accesses = [op for op in kernel.body.walk() if is_access(op) and not stops_no_team(op, uses)]
    hazards = Hazards(kernel, guards)
    movable = {}
    for write in (op for op in candidates if op.effects & Effect.WRITES and not op.effects & Effect.ORDERS):
        needed = hazards.guards_to_swap((other, write) for other in accesses if other is not write)
        if not isinstance(needed, Hazard):
            movable[write] = needed
    return movable


def _resets(loop: For, uses: Uses) -> Iterator[Op]:
    """The writes of loop-invariant values to accumulators that the loop never reads, changes and writes again.

    A write outside the loop that sets the accumulator up in the same way goes with them.
    """
    inside = set(loop.body.walk())

    @cache
    def is_invariant(value: Value) -> bool:
        if (op := value.op) in inside:
            return op is not None and not op.effects and not op.regions and all(map(is_invariant, op.operands))
        return uses.owner.get(uses.block[value]) not in {loop, *inside}

    for accumulator in dict.fromkeys(mma.acc for mma in loop.body.find(Mma)):
        writes = [op for op in uses.users[accumulator] if isinstance(op, ir.WriteTmem)]
        stored = [write.value for write in writes if write in inside]
        resets = set(filter(is_invariant, stored))
        if resets and inside.isdisjoint(uses.closure(stored).intersection(uses.users[accumulator])):
            yield from (write for write in writes if write.value in resets or ir.constant_of(write.value) is not None)


class _Partitioner:
    """`free` has the ops that depend on a partition and have none yet. All others that have none are the root's."""

    def __init__(self, flow: Flow, repeated: set[Op | Value], mmas: int, spare: list[int], target: Target) -> None:
        self.flow = flow
        self.mmas = mmas
        self.spare = list(spare)
        self.target = target
        self.lags: dict[int, int] = {}
        self.free = {op for op in flow.ops if op.partition is None and op not in repeated}
        reads = [op for op in self.free if isinstance(op, ir.ReadTmem)]
        seeds = [op for op in flow.ops if op.partition is not None]
        self.free = {*reads, *self.reach([*seeds, *reads], flow.users)}

    def run(self) -> dict[int, int]:
        """Partition the loop, and give the lag of each partition that was made."""
        self.seed()
        for op in self.flow.ops:
            if op in self.free:
                self.propagate({op, *self.reach([op], self.flow.sources, self.flow.users)})
        return self.lags

    def seed(self) -> None:
        flow = self.flow
        heavy = [op for op in self.free if _is_heavy(op, self.target)]
        self.claim([*heavy, *self.reach(heavy, flow.sources)], DEFAULT)
        self.claim(self.reach([op for op in flow.ops if isinstance(op, ir.Load | ir.LoadBox)], flow.users), DEFAULT)
        for k, mma in reversed(list(enumerate(op for op in flow.ops if isinstance(op, Mma)))):
            reads = [op for op in self.free if isinstance(op, ir.ReadTmem) and op.view is mma.acc]
            users = self.reach(reads, flow.users)
            # An accumulator that only the default partition uses would just cross to it, through shared memory.
            self.claim([*reads, *users], self.new_partition(lag=k) if k and users else DEFAULT)

    def propagate(self, group: set[Op]) -> None:
        """Give a connected group of free ops the partition that feeds it, or a new one if it lies between several.

        What another partition needs of it is left to be recomputed there, where that is possible.
        """

        def around(edges: dict[Op, list[Op]]) -> set[int]:
            """The partitions next to the group that could take it in."""
            partitions = {other.partition for op in group for other in edges[op]}
            return {partition for partition in partitions if partition is not None} - {self.mmas, PRODUCER}

        sources = around(self.flow.sources) or {DEFAULT}
        sinks = around(self.flow.users)
        if len(sources) > 1 or len(sinks) > 1:
            self.claim(group, self.new_partition(lag=0))
            return
        (source,) = sources
        elsewhere = [op for op in self.flow.ops if op.partition in sinks - sources]
        path = self.reach(elsewhere, self.flow.sources) & group
        clonable = path != group and not any(op.all_effects() or _needs_an_owner(op) for op in path)
        self.claim(group - path if clonable else group, source)
        self.free -= path

    def reach(self, starts: Iterable[Op], *edges: dict[Op, list[Op]]) -> set[Op]:
        """The free ops that can be reached along these edges, without passing one that has a partition."""
        found: set[Op] = set()
        pending = list(starts)
        for op in pending:
            fresh = {other for table in edges for other in table[op] if other in self.free} - found
            found |= fresh
            pending += fresh
        return found

    def claim(self, ops: Collection[Op], partition: int) -> None:
        _assign(ops, partition)
        self.free.difference_update(ops)

    def new_partition(self, lag: int) -> int:
        """A partition that is still unused, or the default one once there are no warps to spare."""
        if not self.spare:
            return DEFAULT
        self.lags[self.spare[0]] = lag
        return self.spare.pop(0)


def _is_heavy(op: Op, target: Target) -> bool:
    special = isinstance(op, ir.InlineAsm) or (isinstance(op, ir.Unary) and op.kind == "exp2")
    return special and prod(op.results[0].shape) > target.tuning.heavy_elements
