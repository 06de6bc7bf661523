"""Choosing how deep the channels of a kernel with a producer are, by how many CTAs will share a multiprocessor.

128 x 128 x 64, 4 warps, 4 stages     ->     limits=Limits(stages=3, staging_bytes=16384)     so that two fit
the same, with a small grid           ->     launch stages=6                                  since one is alone
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from headrace import ir
from headrace.analysis import Guards, Uses
from headrace.analysis.footprint import Footprint
from headrace.analysis.pressure import fewest_entry_registers
from headrace.analysis.work import tile_bytes
from headrace.ir import For, Kernel, Limits, Remarks, Value
from headrace.optimize.counts.stages import is_alone_by_grid, is_long, report_shallower, trade_stage_for_cta
from headrace.optimize.dots.operands import is_read_in_place
from headrace.targets import WARPGROUP, Options, Target

_PADDING = 1024  # bytes that a stage may lose to the alignment of its smallest tiles


def limit_channels(
    kernel: Kernel,
    warps: int,
    stages_of: Callable[[For], int],
    target: Target,
    options: Options,
    guards: Guards,
    remarks: Remarks,
) -> None:
    """Limit the stages and the staging so that two CTAs fit, or else one. What memory is left goes to the rings."""
    launch, footprint = kernel.launch, Footprint.of(kernel, target)
    if launch.limits != Limits():
        return
    deepest = max(map(stages_of, footprint.trips), default=1)

    def best_for(ctas: int, shallowest: int) -> Limits | None:
        candidates = _candidates(footprint, deepest, shallowest, target)
        return next(footprint.fitting(launch.stages, candidates, ctas, target), None)

    shallowest = deepest - 1 if options.choose_counts else deepest
    limits = best_for(2, shallowest) if _wants_company(kernel, warps, target) else None
    if limits and limits.stages < deepest and trade_stage_for_cta(kernel, limits.stages, target, guards, remarks):
        launch.limits = limits
        return
    if not limits or limits.stages < deepest:
        limits = best_for(1, 2) or Limits()
    launch.limits = limits
    if limits.stages < deepest:
        report_shallower(kernel, deepest, limits.stages, remarks)
    elif options.choose_counts and options.guards and target.wgmma:
        _fill_spare_memory(kernel, footprint, warps, target, guards, remarks)


def _candidates(footprint: Footprint, deepest: int, shallowest: int, target: Target) -> Iterator[Limits]:
    """The best first."""
    for stages in range(deepest, min(deepest, max(shallowest, 2)) - 1, -1):
        for staging in (footprint.stored, 2 * target.tuning.slice_bytes, target.tuning.slice_bytes):
            yield Limits(stages, staging)


def _wants_company(kernel: Kernel, warps: int, target: Target) -> bool:
    """Whether there are registers for two CTAs, and programs: a kernel that loops over tiles has a small grid."""
    if warps != WARPGROUP or not target.wgmma:
        return False
    uses, around_dots = Uses(kernel.body), 2 if kernel.launch.persistent else 1
    if any(uses.loop_depth(dot) > around_dots for dot in kernel.find(ir.Dot)):
        return False
    return _resident_by_registers(kernel, warps, target) >= 2


def _resident_by_registers(kernel: Kernel, warps: int, target: Target) -> int:
    registers = fewest_entry_registers(kernel, warps, target) * (warps + WARPGROUP) * target.lanes
    return min(max(target.registers // registers, 1), target.tuning.most_resident)


def _fill_spare_memory(
    kernel: Kernel, footprint: Footprint, warps: int, target: Target, guards: Guards, remarks: Remarks
) -> None:
    """Deepen the rings as far as that costs no resident CTA, in two cases.

    A CTA that has a multiprocessor to itself must hide the latency of memory alone. And where threads read a dot's left
    operand, they need each tile while the dot before still holds its own: three stages leave just one on its way.

    Only loops of one dot gain. A trip of several is long enough to hide the latency, and rings shrink the L1 cache.
    """
    launch, loops, tuning = kernel.launch, footprint.trips, target.tuning
    are_products = all(loop.num_stages is None and len(loop.body.find(ir.Dot)) == 1 for loop in loops)
    if not are_products or not any(map(is_long, loops)):
        return
    depth = _depth_for(kernel, footprint, 1, tuning.lone_ring_bytes, target)
    if depth == launch.stages:
        return
    fitting = target.ctas_that_fit(footprint.total(launch.stages, launch.limits))
    resident = min(_resident_by_registers(kernel, warps, target), fitting)
    lefts = [dot.a for loop in loops for dot in loop.body.find(ir.Dot)]
    if resident == 1 or is_alone_by_grid(kernel, target, guards):
        reason = "each CTA has a multiprocessor to itself"
    elif launch.stages <= 3 and not any(_is_in_place(left, 1) for left in lefts):
        depth = _depth_for(kernel, footprint, resident, tuning.shared_ring_bytes, target)
        reason = "threads read each tile a trip before its dot ends"
    else:
        return
    if depth > launch.stages:
        remarks.done(kernel.location, "more stages", f"{depth} in place of {launch.stages}, since {reason}")
        launch.stages, launch.limits = depth, replace(launch.limits, stages=depth)


def _depth_for(kernel: Kernel, footprint: Footprint, resident: int, enough_bytes: int, target: Target) -> int:
    """The stages with which so many CTAs have enough in their rings together, as far as they then fit."""
    stages, limits = kernel.launch.stages, replace(kernel.launch.limits, stages=Limits.stages)
    converted = max((tile_bytes([store.value]) for store in kernel.find(ir.Store)), default=0)
    staged = tile_bytes(dot.b for dot in kernel.find(ir.Dot) if not _is_in_place(dot.b, 0))
    scratch = min(converted, limits.exchange_bytes) + staged
    while stages < target.tuning.deepest_ring and resident * footprint.rings(stages) < enough_bytes:
        if target.ctas_that_fit(footprint.total(stages + 1, limits) + scratch + (stages + 1) * _PADDING) < resident:
            break
        stages += 1
    return stages


def _is_in_place(operand: Value, depth_axis: int) -> bool:
    return is_read_in_place(operand, depth_axis, lambda load: load.vector)
