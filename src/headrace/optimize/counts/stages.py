"""Choosing how many stages the pipelines have, by their footprint in shared memory. That changes no bit.

num_stages=1, small tiles              ->     launch stages=2                                 to hide latency
num_stages=4, 128 x 128 x 64, 4 warps  ->     limits=Limits(stages=3, staging_bytes=16384)    for two resident CTAs
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from headrace import ir
from headrace.analysis import Aspect, Guards, Uses, observer_of
from headrace.analysis.duration import crowded_or_brief
from headrace.analysis.footprint import Footprint, stored_tiles
from headrace.analysis.pressure import fewest_entry_registers
from headrace.analysis.work import tile_bytes
from headrace.ir import For, Kernel, Limits, Remarks
from headrace.ir.plan import at_least_waves
from headrace.optimize.counts import model
from headrace.optimize.counts.demand import Survey
from headrace.optimize.dots.operands import is_read_in_place
from headrace.targets import WARPGROUP, Options, Target

_PADDING = 1024  # bytes that a stage may lose to the alignment of its smallest tiles


def deepen_pipelines(kernel: Kernel, warps: int, target: Target, remarks: Remarks) -> None:
    """Where too few bytes would be on their way to hide the latency of memory. Users often turn pipelining off because
    Triton's needed too much memory."""
    asked, footprint = kernel.launch.stages, Footprint.of(kernel, target)
    loops = list(filter(_is_long, footprint.trips))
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
    in flight. With a small one, each CTA has a multiprocessor to itself, and must do so alone."""
    launch, footprint, tuning = kernel.launch, Footprint.of(kernel, target), target.tuning
    if not footprint.trips or not all(trip and is_stream(loop, target) for loop, trip in footprint.trips.items()):
        return
    stages = min(tuning.streamed_bytes // max(footprint.trips.values()), tuning.deepest_stream, launch.limits.stages)
    if stages <= launch.stages or not target.ctas_that_fit(footprint.total(stages)):
        return
    if not observer_of(kernel, Aspect.RESIDENCY) and not guards.assume(crowded_or_brief(kernel, 1, target)):
        reason = f"{stages} in place of {launch.stages}, since the grid is too small for CTAs to share a multiprocessor"
        remarks.done(kernel.location, "more stages", reason)
        launch.stages = stages


def is_stream(loop: For, target: Target) -> bool:
    """Whether it is one dot of so few rows or columns that memory, and not the tensor cores, sets its pace."""
    dots = loop.body.find(ir.Dot)
    if len(dots) > 1 or stored_tiles(loop) or not _is_long(loop):
        return False
    return min(dots[0].result.shape[-2:]) <= target.tuning.streamed_rows


def make_room_for_two(kernel: Kernel, warps: int, target: Target, guards: Guards, remarks: Remarks) -> None:
    """For a kernel without a producer. Only loops that name no depth of their own lose a stage."""
    asked, footprint = min(kernel.launch.stages, kernel.launch.limits.stages), Footprint.of(kernel, target)
    before, after = (target.ctas_that_fit(footprint.total(stages)) for stages in (asked, asked - 1))
    helps = asked > 2 and warps <= WARPGROUP and before < 2 <= after
    if helps and _trade_stage_for_cta(kernel, asked - 1, target, guards, remarks):
        kernel.launch.stages = asked - 1


def limit_channels(
    kernel: Kernel,
    warps: int,
    stages_of: Callable[[For], int],
    target: Target,
    options: Options,
    guards: Guards,
    remarks: Remarks,
) -> None:
    """For a kernel with a producer: limit its stages and staging so that two CTAs fit, or else one."""
    launch, footprint = kernel.launch, Footprint.of(kernel, target)
    if launch.limits != Limits():
        return
    if options.choose_counts and options.guards and target.wgmma:
        _fill_spare_memory(kernel, footprint, warps, target, remarks)
    deepest = max(map(stages_of, footprint.trips), default=0)

    def candidates(shallowest: int) -> Iterator[Limits]:
        """The best first."""
        for stages in range(deepest, min(deepest, max(shallowest, 2)) - 1, -1):
            for staging in (footprint.stored, 2 * target.tuning.slice_bytes, target.tuning.slice_bytes):
                yield Limits(stages, staging)

    if _wants_company(kernel, warps, target):
        shallowest = deepest - 1 if options.choose_counts else deepest
        limits = next(footprint.fitting(launch.stages, candidates(shallowest), 2, target), None)
        if limits and (
            limits.stages == deepest or _trade_stage_for_cta(kernel, limits.stages, target, guards, remarks)
        ):
            launch.limits = limits
            return
    launch.limits = next(footprint.fitting(launch.stages, candidates(2), 1, target), Limits())
    if launch.limits.stages < deepest:
        report_shallower(kernel, deepest, launch.limits.stages, remarks)


def _fill_spare_memory(kernel: Kernel, footprint: Footprint, warps: int, target: Target, remarks: Remarks) -> None:
    """Where threads read a dot's left operand, they need each tile while the dot before still holds its own. Three
    stages then leave just one on its way. So deepen such a ring as far as that costs no resident CTA."""
    launch, tuning, asked = kernel.launch, target.tuning, kernel.launch.stages
    if asked > 3 or not all(loop.num_stages is None and _is_fed_by_threads(loop) for loop in footprint.trips):
        return
    registers = fewest_entry_registers(kernel, warps, target) * (warps + WARPGROUP) * target.lanes
    resident = min(max(target.registers // registers, 1), tuning.most_resident)
    resident = min(
        resident, max(target.ctas_that_fit(footprint.total(asked)), 1 + _wants_company(kernel, warps, target))
    )
    converted = max((tile_bytes([store.value]) for store in kernel.find(ir.Store)), default=0)

    def wants_more(stages: int) -> bool:
        is_short = 0 < resident * footprint.rings(stages) < tuning.ping_pong_ring_bytes
        deeper = footprint.total(stages + 1) + min(converted, Limits.exchange_bytes) + (stages + 1) * _PADDING
        return is_short and stages < tuning.deepest_stream and target.ctas_that_fit(deeper) >= resident

    while wants_more(launch.stages):
        launch.stages += 1
    if launch.stages > asked:
        reason = f"{launch.stages} in place of {asked}, since threads read each tile a trip before its dot ends"
        remarks.done(kernel.location, "more stages", reason)


def _is_fed_by_threads(loop: For) -> bool:
    dots = loop.body.find(ir.Dot)
    return len(dots) == 1 and not is_read_in_place(dots[0].a, 1, lambda load: load.vector)


def report_shallower(kernel: Kernel, deepest: int, stages: int, remarks: Remarks) -> None:
    reason = f"{deepest} stages do not fit in shared memory, so there are {stages}"
    remarks.missed(kernel.location, "full depth", reason, "smaller tiles leave room for more")


def _trade_stage_for_cta(kernel: Kernel, stages: int, target: Target, guards: Guards, remarks: Remarks) -> bool:
    """A lone warpgroup leaves the multiprocessor idle whenever it waits, so a second CTA is worth a stage, if the
    grid has one to offer."""
    if not guards.assume(at_least_waves(target.tuning.two_resident_waves)):
        return False
    remarks.done(kernel.location, "occupancy", f"{stages} stages, so that two CTAs share a multiprocessor")
    return True


def _wants_company(kernel: Kernel, warps: int, target: Target) -> bool:
    """Whether there are registers for two CTAs, and programs: a kernel that loops over tiles has a small grid."""
    if warps != WARPGROUP or not target.wgmma:
        return False
    uses, around_dots = Uses(kernel.body), 2 if kernel.launch.persistent else 1
    if any(uses.loop_depth(dot) > around_dots for dot in kernel.find(ir.Dot)):
        return False
    threads = 2 * (warps + WARPGROUP) * target.lanes
    return fewest_entry_registers(kernel, warps, target) * threads <= target.registers


def _is_long(loop: For) -> bool:
    trips = ir.constant_range(loop)
    return loop.num_stages is None and (trips is None or bool(trips[3:]))
