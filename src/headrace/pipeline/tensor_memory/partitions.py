"""Partitioning a kernel whose sums are in tensor memory, once its loads have a producer.

One warp issues every MMA. In a loop that asks to be specialised, the rest is *seeded*: heavy arithmetic and the users
of loads go to the default partition, and the users of each MMA but the first get one of their own. What is left
over then follows the partitions around it. An op that gets none is recomputed by each team that needs it, and that
is how index arithmetic, views and broadcasts are cloned.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable
from math import prod

from headrace import ir
from headrace.analysis import Uses
from headrace.ir import Edits, For, Kernel, Op, Value
from headrace.pipeline.rings.loads import buffer_for_load
from headrace.pipeline.rings.operands import DotOperand, dot_operands
from headrace.pipeline.teams.partitions import DEFAULT, PRODUCER, give_stages
from headrace.pipeline.tensor_memory.accumulators import TENSOR_ACCESSES

MMA = 2
_MOST_WARPS = 16  # that compute; with two warpgroups for the producer and the MMAs, more would have too few registers
_HEAVY = 256  # elements
_VIEWS = (ir.Permute, ir.Reshape, ir.Broadcast)
_CONTROL = (ir.For, ir.While, ir.If)


def assign(op: Op, partition: int) -> None:
    op.partition = partition


def partition_around_mmas(kernel: Kernel, warps: int) -> None:
    """Partitions that are already there stand, and are renumbered to make room for that of the MMAs."""
    if not kernel.find(ir.Mma):
        return
    for op in kernel.body.walk():
        if isinstance(op, ir.Mma):
            assign(op, MMA)
        elif (given := op.partition or DEFAULT) >= MMA:
            assign(op, given + 1)
    highest = max(op.partition or DEFAULT for op in kernel.body.walk())
    uses = Uses(kernel.body)
    producers = uses.closure(op for op in uses.order if op.partition == PRODUCER)
    for op in uses.order:
        # Global memory is accessed in the program's order, by one team; and the warp of the MMAs should see no tile.
        touches = op.effects and not isinstance(op, (*TENSOR_ACCESSES, ir.AllocTensor, *_CONTROL))
        folds = op.results and not op.results[0].shape and any(value.is_tensor for value in op.operands)
        if (touches or folds) and not isinstance(op, _CONTROL) and op not in producers and op.partition is None:
            assign(op, DEFAULT)
    fresh = list(range(highest + 1, MMA + 1 + (_MOST_WARPS - warps) // 4))
    for loop in kernel.find(For):
        if loop.warp_specialize and not any(getattr(outer, "warp_specialize", False) for outer in uses.enclosing(loop)):
            give_stages(loop, kernel, _Partitioner(loop, uses, producers, fresh).run())
    _supply_operands(kernel)


class _Partitioner:
    def __init__(self, loop: For, uses: Uses, untouchable: Container[Op | Value], fresh: list[int]) -> None:
        self.uses, self.fresh, self.stages = uses, fresh, dict[int, int]()
        self.ops = [
            op
            for op in loop.body.walk()
            if not isinstance(op, _CONTROL) and all(isinstance(outer, _CONTROL) for outer in uses.enclosing(op))
        ]
        self.sources: dict[Op, list[Op]] = {op: [] for op in self.ops}  # across iterations too, and through views
        self.users: dict[Op, list[Op]] = {op: [] for op in self.ops}
        for op in self.ops:
            for source in () if isinstance(op, _VIEWS) else self.makers(op.inputs()):
                self.sources[op].append(source)
                self.users[source].append(op)
        self.partition = {op: found for op in self.ops if (found := op.partition) is not None}
        reads = [op for op in self.ops if isinstance(op, ir.ReadTensor) and op not in self.partition]
        self.free = {op for op in self.ops if op not in untouchable and op not in self.partition}
        self.free &= {*reads, *self.reach([*self.partition, *reads], self.users)}  # all else is the root's

    def makers(self, values: list[Value]) -> list[Op]:
        seen, found = set(values), dict[Op | None, None]()
        for value in values:
            if value.op in self.sources and not isinstance(value.op, _VIEWS):
                found[value.op] = None
            else:
                behind = value.op.operands if isinstance(value.op, _VIEWS) else self.uses.inflows.get(value, [])
                values += [source for source in behind if source not in seen]
                seen.update(behind)
        return [op for op in found if op]

    def reach(self, starts: Iterable[Op], *edges: dict[Op, list[Op]]) -> set[Op]:
        """The free ops that can be reached along these edges, without passing one that has a partition."""
        found, pending = set[Op](), list(starts)
        for op in pending:
            fresh = {other for table in edges for other in table[op] if other in self.free} - found
            found |= fresh
            pending += fresh
        return found

    def claim(self, ops: Iterable[Op], partition: int) -> None:
        for op in list(ops):
            self.partition[op] = partition
            self.free.discard(op)
            assign(op, partition)

    def new_partition(self, stage: int = 0) -> int:
        if not self.fresh:
            return DEFAULT
        self.stages[self.fresh[0]] = stage
        return self.fresh.pop(0)

    def run(self) -> dict[int, int]:
        self.seed()
        for op in self.ops:
            if op in self.free:
                self.propagate({op, *self.reach([op], self.sources, self.users)})
        return self.stages

    def seed(self) -> None:
        heavy = [op for op in self.ops if op in self.free and _is_heavy(op)]
        self.claim([*heavy, *self.reach(heavy, self.sources)], DEFAULT)
        self.claim(self.reach([op for op in self.ops if isinstance(op, ir.Load | ir.LoadBox)], self.users), DEFAULT)
        mmas = [op for op in self.ops if isinstance(op, ir.Mma)]
        for k, mma in reversed(list(enumerate(mmas))):
            reads = [op for op in self.free if isinstance(op, ir.ReadTensor) and op.view is mma.acc]
            users = self.reach(reads, self.users)
            # Sums that only the default partition uses would just cross over to it, through shared memory.
            self.claim([*reads, *users], self.new_partition(k) if k and users else DEFAULT)

    def propagate(self, cluster: set[Op]) -> None:
        def around(edges: dict[Op, list[Op]]) -> set[int]:
            return {self.partition.get(other, MMA) for op in cluster for other in edges[op]} - {MMA, PRODUCER}

        sources, sinks = around(self.sources) or {DEFAULT}, around(self.users)
        if len(sources) > 1 or len(sinks) > 1:
            self.claim(cluster, self.new_partition())
            return
        (source,) = sources
        ends = [op for op in self.ops if self.partition.get(op) in sinks - sources]
        path = self.reach(ends, self.sources) & cluster
        cloned = set() if path == cluster or any(op.all_effects() for op in path) else path
        self.claim(cluster - cloned, source)
        self.free -= cloned


def _is_heavy(op: Op) -> bool:
    special = isinstance(op, ir.InlineAsm) or (isinstance(op, ir.Unary) and op.kind == "exp2")
    return special and prod(op.results[0].shape) > _HEAVY


def _supply_operands(kernel: Kernel) -> None:
    """An operand that no ring of the producer's can supply is sent by a team that computes, laid out to be read."""
    uses, edits = Uses(kernel.body), Edits(kernel.body)
    sent: dict[Hashable, Value] = {}
    for operand in list(dot_operands(kernel)):
        if isinstance(operand.dot, ir.Mma) and not _is_loaded_in_place(operand, uses):
            tile, site = operand.tile, uses.outermost_site(operand.dot, [operand.tile])
            turned = operand.depth_axis == 0 and not (
                operand.may_transpose and tile.shape[1] * tile.dtype.itemsize > 16
            )
            key = tile, turned, uses.block[site]
            if key not in sent:
                b = edits.before(site).in_partition(None)
                sent[key] = b(ir.Copy(b(ir.Permute(tile, (1, 0))) if turned else tile))
                maker = tile.op.partition if tile.op else None
                assign(b.ops[-1], DEFAULT if maker in (None, PRODUCER) else maker)
            value = sent[key]
            if turned != (operand.order == (1, 0)):
                value = edits.before(operand.dot).in_partition(None)(ir.Permute(value, (1, 0)))
            setattr(operand.dot, operand.role, value)
    edits.apply()


def _is_loaded_in_place(operand: DotOperand, uses: Uses) -> bool:
    load = operand.tile.op.source.op if isinstance(operand.tile.op, ir.Reshape) else operand.tile.op
    if not isinstance(load, ir.Load | ir.LoadBox) or load.partition != PRODUCER:
        return False
    return operand.can_read(buffer_for_load(load)) and not (isinstance(load, ir.Load) and load.mask and load.other)
