"""Pairs of CTAs (`cta_group::2`). Neighbouring programs of a GEMM have the same B, so each CTA loads only half of it.

    %b = load_box (%k, %n), shape=(64, 256)     ->     %b = load_box (%k, %n + 128 * %rank), shape=(64, 128)
    mma %a, %b, %acc                                   mma %a, %b, %acc, paired=true

The first CTA, the *leader*, issues the MMAs of both. So copies and the accumulator's readers signal its mbarriers, and
its commits go to both. That neighbours do have the same B is a guard, for which the launcher tries every pair.
"""

from __future__ import annotations

from collections.abc import Iterable

from headrace import ir
from headrace.analysis import Guards, LaunchExpressions, Uses
from headrace.ir import Builder, Edits, For, Kernel, LoadBox, Mma, Op, Remarks, Value
from headrace.ir.plan import PROGRAMS, Expression, Pairable, at_least_waves, multiple_of
from headrace.pipeline.nvidia.buffers.operands import DotOperand, dot_operands
from headrace.pipeline.nvidia.tmem.operands import load_in_place
from headrace.targets import Target

_ROWS, _WIDEST = 128, 256  # of one instruction, in each CTA


def pair_ctas(kernel: Kernel, target: Target, guards: Guards, remarks: Remarks) -> None:
    """For a persistent kernel that is one large product."""
    mma, *others = kernel.find(Mma)
    rows, columns = mma.acc.shape
    if others or rows < _ROWS or not target.tuning.narrowest_pair <= columns <= _WIDEST:
        return
    uses = Uses(kernel.body)
    (programs,) = (loop for loop in kernel.find(For) if loop.independent)
    operands = list(dot_operands(kernel))
    loads = [load for load in map(load_in_place, operands) if isinstance(load, LoadBox)]
    if reason := _obstacle(kernel, mma, loads, programs, uses):
        remarks.missed(mma.location, "pairs of CTAs", reason)
        return
    shared = _guards_to_share(loads[1], kernel, programs, uses)
    fills_chip = Pairable(at_least_waves(target.tuning.pair_waves).expression, 0, 1 << 62)
    if shared is None or not guards.assume(fills_chip, multiple_of(PROGRAMS, 2, Pairable), *shared):
        reason = "it takes an even number of programs, enough to fill the GPU, of which neighbours load the same B"
        remarks.missed(mma.location, "pairs of CTAs", reason)
        return
    edits = Edits(kernel.body)
    _halve(edits.before(loads[1]), loads[1], operands[1])
    edits.apply()
    kernel.launch.mma_pairs = mma.paired = True
    remarks.done(mma.location, "pairs of CTAs", "one MMA serves two programs, each of which loads half of B")


def _obstacle(kernel: Kernel, mma: Mma, loads: list[LoadBox], programs: For, uses: Uses) -> str | None:
    if mma.scales:
        return "the dot has scales"
    if len(loads) < 2 or any(
        load.when or load.rows or load.later or len(uses.users_through_views(load.result)) > 1 for load in loads
    ):
        return "its operands must go straight from TMA to the tensor cores, and nowhere else"
    launch = LaunchExpressions(kernel)
    if not all(launch.exact(value) for load in loads for value in (load.base, *load.extents, *load.strides)):
        return "the kernel builds its own tensor maps, and only the leader would know when one is free"
    partitioned = {op for op in uses.order if op.partition}
    if partitioned != {*loads} or kernel.find(ir.WriteTmem):
        return "the producer loads more than the operands, or threads write the accumulator"
    around = [outer for op in (mma, *loads, *kernel.find(ir.ReadTmem)) for outer in uses.enclosing(op)]
    if _varies([*around, *filter(None, (mma.accumulate, mma.when))], programs, uses):
        return "two programs might not keep in step"
    return None


def _varies(roots: Iterable[Op | Value], programs: For, uses: Uses) -> bool:
    """Whether any of these may differ from one program to another, or is known only to the team that has tiles."""
    needs = uses.closure(roots, stop={programs.index})
    has_effects = any(isinstance(op, Op) and op.effects and not op.regions for op in needs)
    return programs.index in needs or has_effects or any(isinstance(value, Value) and value.is_tile for value in needs)


def _guards_to_share(load: LoadBox, kernel: Kernel, programs: For, uses: Uses) -> list[Pairable] | None:
    """That programs 2i and 2i + 1 load the same boxes. None if no launch could check that."""
    even: Expression = ("mul", "i32", ("number",), ("constant", 2))
    numbers = even, ("add", "i32", even, ("constant", 1))
    pair = [LaunchExpressions(kernel, {programs.index: number}) for number in numbers]
    found = []
    for start in (value for value in load.origin if _varies([value], programs, uses)):
        first, second = (program.exact(start) for program in pair)
        if first is None or second is None:
            return None
        count = "div", "i64", PROGRAMS, ("constant", 2)
        found.append(Pairable(("each", "i64", count, ("sub", "i64", first, second)), 0, 0))
    return found


def _halve(b: Builder, load: LoadBox, operand: DotOperand) -> None:
    """Cut B along its columns, in the load and in the views that lead from that to the MMA."""
    axis = [axis for axis, side in enumerate(load.shape) if side > 1][operand.order[1]]
    half = load.shape[axis] // 2
    b.partition = None
    start = b.binary("add", load.origin[axis], b.binary("mul", b(ir.CtaRank(2)), half))
    load.origin = (*load.origin[:axis], start, *load.origin[axis + 1 :])
    load.shape = (*load.shape[:axis], half, *load.shape[axis + 1 :])

    def retype(value: Value) -> None:
        op = value.op
        assert op is not None
        if isinstance(op, ir.Permute | ir.Reshape):
            retype(op.source)
        if isinstance(op, ir.Reshape):
            op.shape = tuple(side for side in op.source.shape if side > 1)
        (value.type,) = op.infer()

    retype(operand.dot.b)


def signal_leader(kernel: Kernel) -> None:
    """Once the kernel is split. The other CTA's MMA team then only waits for the last commit."""
    committed = {commit.mbarriers for commit in kernel.find(ir.CommitMmas)}
    for team in kernel.find(ir.Team):
        team.paired = True
    (issuing,) = (team for team in kernel.find(ir.Team) if team.body.find(Mma))
    leaders = {wait.mbarriers for wait in issuing.body.find(ir.MbarrierWait)} - committed
    b = Builder(like=issuing)
    is_leader = b.compare("eq", b(ir.CtaRank(2)), 0)
    kernel.body.ops[:0] = b.ops

    edits = Edits(kernel.body)
    for op in kernel.body.walk():
        if not isinstance(op, Mma | ir.CommitMmas) and getattr(op, "mbarriers", None) not in leaders:
            continue
        if isinstance(op, ir.TmaLoad | ir.MbarrierArrive):
            op.to_leader = True
        elif isinstance(op, Mma | ir.CommitMmas | ir.MbarrierWait | ir.ExpectTx):
            op.when = edits.before(op).both(op.when, is_leader)
        assert not isinstance(op, ir.TmaLoad) or isinstance(op.map.op, ir.HostTensorMap)
        if isinstance(op, ir.ExpectTx):
            op.size *= 2
    for mbarriers in {op.mbarriers.op for op in kernel.find(ir.MbarrierArrive) if op.to_leader}:
        assert isinstance(mbarriers, ir.AllocMbarriers)
        mbarriers.arrivals *= 2
    edits.apply()
