"""Choosing the loads that a producer does, in warps of its own, for the warps that compute.

    %a = load_box ...     ->     %a = load_box ... in partition 1
    dot %a, ...                  dot %a, ...

Except on tcgen05, a dot keeps its accumulator in the registers of the warps that use it, so there are just two
partitions. The producer runs ahead through the whole kernel: across loops, and from tile to tile.
"""

from __future__ import annotations

from collections.abc import Callable

from headrace import ir
from headrace.analysis import Aspect, Guards, Uses, observer_of
from headrace.analysis.hazards import describe
from headrace.analysis.work import is_brief, is_large
from headrace.ir import Dot, For, Kernel, LoadBox, Op, Remarks
from headrace.pipeline.body import through_permutes
from headrace.pipeline.nvidia.buffers.copies import can_copy_asynchronously
from headrace.pipeline.nvidia.teams.lead import Lead
from headrace.pipeline.nvidia.teams.partitions import MMA, PRODUCER, is_partitioned
from headrace.targets import WARPGROUP, Options, Target


def choose_producer(
    kernel: Kernel,
    warps: int,
    target: Target,
    options: Options,
    stages_of: Callable[[For], int],
    guards: Guards,
    remarks: Remarks,
) -> None:
    """Serve the loops that ask for it and, with `specialize`, those with large dots. Given partitions stand."""
    if is_partitioned(kernel):
        return
    survey = _Survey(kernel, target, options.specialize, stages_of)
    if not survey.loops:
        return
    # Whoever asks for a producer has allowed for the room that it takes.
    if observer := observer_of(kernel, Aspect.THREADS if survey.asked else Aspect.THREADS | Aspect.RESIDENCY):
        remarks.missed(observer.location, "warp specialisation", observer.reason)
        return
    lead = Lead(kernel, survey.uses, guards)
    needed = survey.needed_loads()
    verdicts = {load: lead.guards_for(load) for load in needed + survey.welcome_loads(needed)}
    mmas = [dot for dot in survey.dots if dot.unit == "tcgen05" and dot in survey.asked]
    if not needed and not mmas:
        reason: str | None = "the loop has no load that could be copied asynchronously"
    else:
        refusals = (verdict for load in needed if isinstance(verdict := verdicts[load], str))
        reason = _obstacle(kernel, warps, target) or next(refusals, None) or survey.slowness()
    if reason:
        remarks.missed(survey.loops[0].location, "warp specialisation", reason)
        return
    kernel.launch.speculative = not survey.asked
    for load, verdict in verdicts.items():
        if not isinstance(verdict, str):
            guards.assume(*verdict)
            load.partition = PRODUCER
    if not needed:  # with nothing to load, the MMAs are still worth a warp of their own
        for dot in mmas:
            dot.partition = MMA


def decline_producer(kernel: Kernel, target: Target, remarks: Remarks) -> None:
    """Tell each loop that asks for one why this kernel can have none. A lack of room has been remarked on already."""
    reason = "each program spans a cluster" if target.tma else f"it needs TMA, which {target.name} lacks"
    for loop in kernel.find(For):
        if loop.warp_specialize and kernel.launch.limits.teams:
            remarks.missed(loop.location, "warp specialisation", reason)


class _Survey:
    """The loops to be served, and the loads that they could leave to a producer.

    None of those is part of another's address: what an address needs, the producer simply loads for itself.
    """

    def __init__(self, kernel: Kernel, target: Target, automatic: bool, stages_of: Callable[[For], int]) -> None:
        self.uses = uses = Uses(kernel.body)
        self.stages_of = stages_of
        self.dots = [dot for dot in kernel.find(Dot) if is_large(dot, target)]
        around_dots = (uses.innermost_loop(dot) for dot in self.dots)
        # The loops that have large dots of their own, and a depth.
        self.busy = [loop for loop in around_dots if isinstance(loop, For) and stages_of(loop) > 1]
        asking = [loop for loop in kernel.find(For) if loop.warp_specialize]
        self.loops = asking + self.busy if automatic else asking
        self.asked = {op for loop in asking for op in loop.body.walk()}
        self.served = {op for loop in self.loops for op in loop.body.walk()}
        self.loads = [op for op in uses.order if can_copy_asynchronously(op) and op.result.shape]
        self.operands = [_load_behind(value) for dot in self.dots for value in (dot.a, dot.b)]

    def needed_loads(self) -> list[Op]:
        """The loads without which there is no producer: those that feed dots or, if there is no dot, the boxes."""
        feeding = self.uses.closure(op for op in self.uses.order if isinstance(op, Dot))
        wanted = [op for op in self.loads if op in feeding or (not self.dots and isinstance(op, LoadBox))]
        wanted = [op for op in wanted if op in self.served]
        addressing = self._addressing(wanted)
        return [op for op in wanted if op not in addressing and (isinstance(op, LoadBox) or self._is_beside_dot(op))]

    def welcome_loads(self, needed: list[Op]) -> list[Op]:
        """The loads that a producer also takes, if it can.

        They are operands that stay for a whole loop, any box of a loop that asks, and whatever else a busy trip loads.
        """
        boxes = {op for op in (*self.operands, *self.asked) if isinstance(op, LoadBox)}
        welcome = [op for op in self.loads if op in boxes or self.uses.owner.get(self.uses.block[op]) in self.busy]
        addressing = self._addressing(needed + welcome)
        return [op for op in welcome if op not in needed and op not in addressing]

    def slowness(self) -> str | None:
        """Why a producer that no loop asked for would not pay."""
        if self.asked:
            return None
        for op in self.operands:
            if isinstance(op, ir.Load) and op in self.served and not can_copy_asynchronously(op):
                return f"{describe(op)} cannot be copied asynchronously"
        reasons = [self._needlessness(loop) for loop in self.busy]
        return reasons[0] if all(reasons) and all(dot.unit != "tcgen05" for dot in self.dots) else None

    def _needlessness(self, loop: For) -> str | None:
        """Why the loop is better without a producer, whose warps and rings leave room for fewer CTAs."""
        if is_brief(loop, self.uses):
            return "the loop has only two trips"
        stores = [op for op in loop.body.ops if isinstance(op, ir.Store | ir.StoreBox) and op.value.shape]
        if self.stages_of(loop) > 2 and any(not getattr(op, "reduce", None) for op in stores):
            return "a loop that stores a tile on each trip is bound by memory, and its own pipeline keeps that busy"
        return None

    def _addressing(self, loads: list[Op]) -> set[Op | ir.Value]:
        return self.uses.closure(value for op in loads for value in op.operands)

    def _is_beside_dot(self, load: Op) -> bool:
        loop = self.uses.innermost_loop(load)
        return loop is not None and any(self.uses.innermost_loop(dot) is loop for dot in loop.regions[-1].find(Dot))


def _load_behind(value: ir.Value) -> Op | None:
    source = through_permutes(value)[0].op
    return source.source.op if isinstance(source, ir.Reshape) else source


def _obstacle(kernel: Kernel, warps: int, target: Target) -> str | None:
    if warps % WARPGROUP or warps > target.tuning.computing_warps:
        return f"it needs 4, 8 or 16 warps to compute, and there are {warps}"
    if any(isinstance(op, ir.Print | ir.Assert) for op in kernel.body.walk()):
        return "the kernel prints or asserts"
    return None
