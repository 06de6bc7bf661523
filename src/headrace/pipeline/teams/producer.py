"""Choosing the loads that a producer does, in warps of its own, for the warps that compute.

A warpgroup dot keeps its accumulator in the registers of the warps that use it, so on chips that have them there are
just two partitions. The producer runs ahead through the whole kernel: across loops, and from tile to tile.
"""

from __future__ import annotations

from collections.abc import Callable

from headrace import ir
from headrace.analysis import Effects, Guards, Uses
from headrace.ir import Effect, For, Kernel, Op, Remarks
from headrace.ir.plan import Disjoint
from headrace.pipeline.body import through_permutes
from headrace.pipeline.rings.loads import can_copy_asynchronously
from headrace.pipeline.teams.partitions import PRODUCER, is_partitioned


def choose_producer(
    kernel: Kernel, warps: int, unasked: bool, stages_of: Callable[[For], int], guards: Guards, remarks: Remarks
) -> None:
    """Serves the loops that ask for it and, if `unasked`, those with warpgroup dots. Partitions already there stand."""
    if is_partitioned(kernel):
        return
    uses = Uses(kernel.body)
    dots = [dot for dot in kernel.find(ir.Dot) if dot.unit in ("warpgroup", "tensor")]
    asking = [loop for loop in kernel.find(For) if loop.warp_specialize]
    busy = [loop for dot in dots if isinstance(loop := uses.innermost_loop(dot), For) and stages_of(loop) > 1]
    loops = list(dict.fromkeys(asking + busy * unasked))
    if not loops:
        return
    feeding = uses.closure(kernel.find(ir.Dot))
    inside = {op for loop in loops for op in loop.body.walk()}
    loads = [op for op in kernel.body.walk() if can_copy_asynchronously(op) and op.result.shape]
    wanted = [op for op in loads if op in inside and (op in feeding or (not dots and isinstance(op, ir.LoadBox)))]
    # What a load's own address needs is simply loaded by the producer, for itself.
    addressing = uses.closure(value for op in wanted for value in op.operands)
    wanted = [op for op in wanted if op not in addressing and (isinstance(op, ir.LoadBox) or _is_beside_dot(op, uses))]
    judge = _Judge(kernel, uses, guards)
    reason = _obstacle(kernel, warps, wanted) or next(filter(None, map(judge.obstacle, wanted)), None)
    if reason is None and not asking and (slow := _slow_operand(dots, inside)):
        reason = f"the load at line {_line(slow)} cannot be copied asynchronously"
    if reason:
        remarks.missed(loops[0].location, "warp specialisation", reason)
        return
    operands = {_load_behind(value) for dot in dots for value in (dot.a, dot.b)}
    # If they can, so do the operands that stay for a whole loop, and whatever else a trip loads for its arithmetic.
    extra = [
        op for op in loads if (op in operands and isinstance(op, ir.LoadBox)) or uses.owner.get(uses.block[op]) in busy
    ]
    addressing |= uses.closure(value for op in extra for value in op.operands)
    for load in wanted + [op for op in extra if op not in wanted and op not in addressing and not judge.obstacle(op)]:
        guards.assume(*judge.separations[load])
        load.partition = PRODUCER


def _load_behind(value: ir.Value) -> Op | None:
    source = through_permutes(value)[0].op
    return source.source.op if isinstance(source, ir.Reshape) else source


def _is_beside_dot(load: Op, uses: Uses) -> bool:
    loop = uses.innermost_loop(load)
    return loop is not None and any(uses.innermost_loop(dot) is loop for dot in loop.regions[-1].find(ir.Dot))


def _slow_operand(dots: list[ir.Dot], inside: set[Op]) -> Op | None:
    loads = (_load_behind(value) for dot in dots for value in (dot.a, dot.b))
    return next(
        (op for op in loads if isinstance(op, ir.Load) and op in inside and not can_copy_asynchronously(op)), None
    )


def _obstacle(kernel: Kernel, warps: int, wanted: list[Op]) -> str | None:
    if not wanted:
        return "the loop has no load that could be copied asynchronously"
    if warps % 4 or warps > 16:
        return f"it needs 4, 8 or 16 warps to compute, and there are {warps}"
    if any(isinstance(op, ir.Print | ir.Assert) for op in kernel.body.walk()):
        return "the kernel prints or asserts"
    return None


class _Judge:
    """Decides whether a load may run arbitrarily far ahead of everything else."""

    def __init__(self, kernel: Kernel, uses: Uses, guards: Guards) -> None:
        self.uses, self.guards, self.effects = uses, guards, Effects(kernel)
        self.hazards = [op for op in kernel.body.walk() if op.effects & (Effect.WRITES | Effect.ORDERS)]
        self.separations: dict[Op, list[Disjoint]] = {}

    def obstacle(self, load: Op) -> str | None:
        needs = self.uses.closure([*load.operands, *self.uses.enclosing(load)])
        own = [op for op in self.uses.order if op in needs]
        if any(isinstance(op, ir.Dot) or op.effects & ~(Effect.READS | Effect.VISIBLE) for op in own):
            return f"the address or the loop of the load at line {_line(load)} depends on a dot or on a side effect"
        block = self.uses.block[load]
        users = [self.uses.ancestor_in(block, user) for user in self.uses.users[load.result]]
        received = min((user or block.ops[-1] for user in users), key=self.uses.order.__getitem__, default=load)
        self.separations[load] = []
        for hazard in self.hazards:
            # The producer may also fall behind, so what it loads for itself must not change at all.
            readers = [op for op in own if op.effects & Effect.READS]
            readers += [load] * (self.uses.may_precede(hazard, received) or hazard is received)
            for reader in readers:
                separation = None if hazard.effects & Effect.ORDERS else self.effects.separation(reader, hazard)
                if separation is None or not self.guards.allow(separation):
                    what = hazard.mnemonic.removesuffix("_box")
                    return f"the load at line {_line(reader)} may not pass the {what} at line {_line(hazard)}"
                self.separations[load] += separation
        return None


def _line(op: Op) -> int | str:
    return op.location.line if op.location else "?"
