"""Choosing how many stages the pipelines have, by their footprint in shared memory. That changes no bit.

    num_stages=1, small tiles              ->     launch stages=2     to hide latency
    num_stages=4, 128 x 128 x 64, 4 warps  ->     launch stages=3     for two resident CTAs

`channels.py` does the same for a kernel with a producer.
"""

from __future__ import annotations

from headrace import ir
from headrace.analysis import Aspect, Guards, observer_of
from headrace.analysis.duration import crowded_or_brief
from headrace.analysis.footprint import Footprint, stored_tiles
from headrace.ir import For, Kernel, Remarks
from headrace.ir.plan import at_least_waves
from headrace.optimize.counts import model
from headrace.optimize.counts.demand import Survey
from headrace.targets import WARPGROUP, Target


def deepen_pipelines(kernel: Kernel, warps: int, target: Target, remarks: Remarks) -> None:
    """Where too few bytes would be on their way to hide the latency of memory. Users often turn pipelining off because
    Triton's needed too much memory."""
    asked, footprint = kernel.launch.stages, Footprint.of(kernel, target)
    loops = list(filter(is_long, footprint.trips))
    trip = max((footprint.trips[loop] for loop in loops), default=0)
    if asked > 2 or not trip or (asked == 2 and any(map(stored_tiles, loops))):
        return
    demand, stages = Survey(kernel, target).demand(warps), max(asked, 1) + 1
    before, after = (model.residents(demand, footprint.total(n), target) for n in (stages - 1, stages))
    starved = before * (stages - 2) * trip < target.tuning.bytes_in_flight * (1 + (before > 1))
    affordable = after >= before / 2 if stages == 2 else after >= before
    if starved and affordable and target.ctas_that_fit(footprint.total(stages)):
        if after < before and observer_of(kernel, Aspect.RESIDENCY):
            return
        kernel.launch.stages = stages
        remarks.done(kernel.location, "more stages", f"{stages} in place of {asked}, to hide the latency of memory")


def deepen_streams(kernel: Kernel, target: Target, guards: Guards, remarks: Remarks) -> None:
    """A product of few rows is as quick as its bytes arrive. With a large grid, many resident CTAs keep enough of those
    in flight. With a small one, each CTA has a multiprocessor to itself, and must do so alone.

    This is for a kernel without a producer.
    """
    launch, footprint, tuning = kernel.launch, Footprint.of(kernel, target), target.tuning
    if not footprint.trips or not all(trip and is_stream(loop, target) for loop, trip in footprint.trips.items()):
        return
    stages = min(tuning.lone_ring_bytes // max(footprint.trips.values()), tuning.deepest_ring, launch.limits.stages)
    if stages <= launch.stages or not target.ctas_that_fit(footprint.total(stages)):
        return
    if is_alone_by_grid(kernel, target, guards):
        reason = f"{stages} in place of {launch.stages}, since the grid is too small for CTAs to share a multiprocessor"
        remarks.done(kernel.location, "more stages", reason)
        launch.stages = stages


def is_alone_by_grid(kernel: Kernel, target: Target, guards: Guards) -> bool:
    """Whether a launch has shown that there is a multiprocessor for each program, whose memory it may then fill."""
    return not observer_of(kernel, Aspect.RESIDENCY) and guards.grid_is_small(crowded_or_brief(kernel, 1, target))


def is_stream(loop: For, target: Target) -> bool:
    """Whether it is one dot of so few rows or columns that memory, and not the tensor cores, sets its pace."""
    dots = loop.body.find(ir.Dot)
    if len(dots) > 1 or stored_tiles(loop) or not is_long(loop):
        return False
    return min(dots[0].result.shape[-2:]) <= target.tuning.streamed_rows


def make_room_for_two(kernel: Kernel, warps: int, target: Target, guards: Guards, remarks: Remarks) -> None:
    """For a kernel without a producer. Only loops that name no depth of their own lose a stage."""
    asked, footprint = min(kernel.launch.stages, kernel.launch.limits.stages), Footprint.of(kernel, target)
    before, after = (target.ctas_that_fit(footprint.total(stages)) for stages in (asked, asked - 1))
    helps = asked > 2 and warps <= WARPGROUP and before < 2 <= after
    if helps and trade_stage_for_cta(kernel, asked - 1, target, guards, remarks):
        kernel.launch.stages = asked - 1


def report_shallower(kernel: Kernel, deepest: int, stages: int, remarks: Remarks) -> None:
    reason = f"{deepest} stages do not fit in shared memory, so there are {stages}"
    remarks.missed(kernel.location, "full depth", reason, "smaller tiles leave room for more")


def trade_stage_for_cta(kernel: Kernel, stages: int, target: Target, guards: Guards, remarks: Remarks) -> bool:
    """A lone warpgroup leaves the multiprocessor idle whenever it waits, so a second CTA is worth a stage, if the
    grid has one to offer."""
    if not guards.checked or guards.grid_is_small(at_least_waves(target.tuning.two_resident_waves)):
        return False
    remarks.done(kernel.location, "occupancy", f"{stages} stages, so that two CTAs share a multiprocessor")
    return True


def is_long(loop: For) -> bool:
    trips = ir.constant_range(loop)
    return loop.num_stages is None and (trips is None or bool(trips[3:]))
