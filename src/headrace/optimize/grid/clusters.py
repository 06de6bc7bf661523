"""Spreading a program over a cluster of CTAs, by rewriting it as what one CTA does.

Tiles shrink to the shares that the CTA needs, so every later pass sees an ordinary kernel with smaller tiles. Only
reductions across the shares, and the results of atomics, travel from CTA to CTA.
"""

from __future__ import annotations

from collections.abc import Sequence

from headrace import ir
from headrace.analysis import Aspect, observer_of
from headrace.analysis.pieces import Piece, PieceWriter
from headrace.analysis.pressure import Live
from headrace.analysis.shares import Axis, Shares
from headrace.ir import I32, Kernel, Op, Remarks, Value
from headrace.ir.slices import add_slice, sliced, with_item
from headrace.targets import Options, Target


def _enough_ctas(kernel: Kernel, options: Options, target: Target, remarks: Remarks) -> int:
    """The CTAs to a program: those asked for or, for a row too long for one CTA's registers, enough to hold it."""
    longest = max((Live(frozenset(op.sources[:1])).registers(threads=1) for op in kernel.find(ir.Reduce)), default=0)
    plain = options.num_ctas == 1 and options.spread_rows and options.guards and not kernel.find(ir.Dot)
    if not plain or longest <= target.tuning.longest_row or target.max_cluster == 1:
        return options.num_ctas
    if observer := observer_of(kernel, Aspect.CTAS):
        remarks.missed(observer.location, "more CTAs", observer.reason)
        return 1
    ctas = min(longest // (target.registers // 4), target.max_cluster)
    remarks.done(kernel.location, "more CTAs", f"{ctas} to a program, so that a row has its {longest} registers")
    return ctas


def spread_over_cluster(kernel: Kernel, options: Options, target: Target, remarks: Remarks) -> None:
    asked = _enough_ctas(kernel, options, target, remarks) if kernel.launch.limits.cluster else 1
    ctas = min(asked, target.max_cluster)
    if ctas < asked:
        limit = f"clusters of at most {ctas} CTAs" if ctas > 1 else "no clusters"
        remarks.missed(kernel.location, f"cluster of {asked}", f"{target.name} has {limit}")
    if ctas == 1:
        return
    if scaled := next((dot for dot in kernel.find(ir.Dot) if dot.scales), None):
        remarks.missed(scaled.location, f"cluster of {ctas}", "the tensor cores scale only whole groups of rows")
        return
    if obstacle := _obstacle(kernel):
        reason = f"the {obstacle.mnemonic} has effects that cannot be shared out, so one CTA runs each program"
        remarks.missed(obstacle.location, f"cluster of {ctas}", reason)
        return
    kernel.body.ops = one_share(kernel, Shares(kernel, ctas, target), remarks)
    remarks.done(kernel.location, "cluster", f"each program is spread over {ctas} CTAs")
    kernel.launch.ctas = ctas


def one_share(kernel: Kernel, shares: Shares, remarks: Remarks) -> list[Op]:
    """The code of one of the CTAs, which `cta_rank` tells apart. The kernel is left as it is."""
    spreader = _Spreader(shares, kernel, remarks)
    spreader.write(kernel.body)
    return spreader.b.ops


def _obstacle(kernel: Kernel) -> Op | None:
    for op in kernel.body.walk():
        holds_code = isinstance(op, ir.InlineAsm | ir.Map | ir.Combining) and not ir.is_grid_control(op)
        if holds_code and op.all_effects() & ~ir.Effect.READS:
            return op
    return None


class _Spreader(PieceWriter):
    def __init__(self, shares: Shares, kernel: Kernel, remarks: Remarks) -> None:
        super().__init__(kernel, shares, written=1)
        self.ctas, self.remarks = shares.count, remarks
        self.b.location = kernel.location
        self.rank = self.b(ir.CtaRank(self.ctas))
        self.is_first = self.b.compare("eq", self.rank, 0)

    def write_op(self, op: Op) -> None:
        super().write_op(op)
        for result in op.results:
            self.complete(op, result)

    def add(self, op: Op, twin: Op, piece: Piece) -> Sequence[Value]:
        if piece is None:
            return self.whole(twin, reduced_together=self.demands.folded_axis(op) is not None)
        return add_slice(self.b, twin, piece[0], self.ctas, self.start)

    def whole(self, op: Op, reduced_together: bool) -> Sequence[Value]:
        """What the world can see is left to the first CTA."""
        b = self.b
        match op:
            case ir.Reduce() if reduced_together:
                partials = [b(ir.Exchange(partial, self.ctas)) for partial in b.add(op.changed()).results]
                return b.add(ir.Reduce(tuple(partials), 0, op.combine.clone({}))).results
            case ir.Store() | ir.Atomic():
                op.mask = b.both(op.mask, b.broadcast(self.is_first, op.pointer.shape))
            case ir.StoreBox():  # the others aim beyond the tensor's last column
                beyond = b.binary("and", b.binary("add", b.binary("max", op.extents[-1], 0), 15), -16)
                op.origin = with_item(op.origin, len(op.origin) - 1, b.select(self.is_first, op.origin[-1], beyond))
            case ir.Print():
                return b.branch(self.is_first, lambda: b.add(op).results)
        return b.add(op).results

    def complete(self, op: Op, result: Value) -> None:
        """Make the shares of a result that its op could not."""
        made, needed = self.made[result], self.demands.of_value.get(result, [])
        if op in self.demands.once and None in needed:
            ((piece, own),) = made.items()
            made[None] = self.gathered(own, piece[0] if piece else None)
        for axis in needed:
            if axis is not None and (axis, 0) not in made:
                made[axis, 0] = self.cut(made[None], axis)
                if op not in self.demands.once:
                    reason = f"this {op.mnemonic} cannot be cut along axis {axis}, so each CTA computes all of it"
                    self.remarks.missed(op.location, "sharing among CTAs", reason)

    def gathered(self, own: Value, axis: Axis) -> Value:
        """The whole of a tile of which each CTA has a share, or else that only the first has."""
        b, rank = self.b, len(own.shape)
        every = b(ir.Exchange(own, self.ctas))
        if axis is None:
            return b(ir.Reshape(b(ir.Gather(every, b.constant(0, I32, (1, *own.shape)), 0)), own.shape))
        side_by_side = b(ir.Permute(every, (*range(1, axis + 1), 0, *range(axis + 1, rank + 1))))
        return b(ir.Reshape(side_by_side, with_item(own.shape, axis, own.shape[axis] * self.ctas)))

    def cut(self, whole: Value, axis: int) -> Value:
        b, shape = self.b, sliced(whole.shape, axis, self.ctas)
        index = b.binary("add", b(ir.Arange(0, shape[axis])), self.start(shape[axis]))
        index = b(ir.Reshape(index, with_item((1,) * len(shape), axis, shape[axis])))
        return b(ir.Gather(whole, b.broadcast(index, shape), axis))

    def start(self, side: int) -> Value:
        """Where this CTA's share begins, if it is this long."""
        return self.b.binary("mul", self.rank, side)
