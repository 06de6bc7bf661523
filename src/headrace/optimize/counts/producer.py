"""Whether a producer is worth its registers. It takes them from the threads that compute, or from another CTA."""

from __future__ import annotations

from math import prod

from headrace.analysis.footprint import Footprint, dot_loops, stored_tiles
from headrace.analysis.pressure import register_limit, registers_needed
from headrace.analysis.work import elements, per_element
from headrace.ir import Dot, For, Kernel, Remarks
from headrace.optimize.counts import model
from headrace.optimize.counts.demand import Survey
from headrace.optimize.counts.stages import is_stream
from headrace.targets import Target


def weigh_producer(kernel: Kernel, warps: int, target: Target, remarks: Remarks) -> None:
    loops = [loop for loop in dot_loops(kernel) if any(dot.unit == "wgmma" for dot in loop.body.find(Dot))]
    if not loops or any(loop.warp_specialize for loop in kernel.find(For)):
        return
    survey = Survey(kernel, target)
    demand, threads = survey.demand(warps), warps * target.lanes
    halved = register_limit(2 * threads, target)  # a thread's share, if two CTAs are resident
    liked = min(model.registers(demand, target), register_limit(threads, target))
    fit_freely = 2 * threads * liked <= target.registers * target.tuning.register_slack
    fit_tightly = registers_needed(demand.tile_registers, target.tuning.overheads.consumer) <= halved
    shared_bytes = Footprint.of(kernel, target).total(kernel.launch.stages)
    two_fit = (fit_freely or fit_tightly) and target.ctas_that_fit(shared_bytes) >= 2
    if demand.tile_registers > register_limit(threads, target):
        reason = f"its tiles alone need {demand.tile_registers:.0f} registers a thread, so there are none to spare"
    elif all(is_stream(loop, target) and _only_multiplies(loop, survey) for loop in loops):
        reason = "a product of so few rows only waits for memory, so the registers are better spent on more CTAs"
    elif two_fit and all(not stored_tiles(loop) and _prepares_for_long(loop, survey, target) for loop in loops):
        reason = "its operands take longer to compute than its dots, so the registers are better spent on another CTA"
        kernel.launch.registers = None if fit_freely else halved
    else:
        return
    kernel.launch.wants_producer = False
    remarks.missed(loops[0].location, "warp specialisation", reason, "ask with tl.range(..., warp_specialize=True)")


def _only_multiplies(loop: For, survey: Survey) -> bool:
    return not any(per_element(op) and elements(op) > 1 for op in loop.body.walk() if op not in survey.indexing)


def _prepares_for_long(loop: For, survey: Survey, target: Target) -> bool:
    dots = loop.body.find(Dot)
    needs = survey.uses.closure(value for dot in dots for value in (dot.a, dot.b))
    if any(dot in needs for dot in dots):
        return False
    work = sum(per_element(op) * elements(op) for op in loop.body.walk() if op in needs and op not in survey.indexing)
    products = sum(prod(dot.result.shape) * dot.a.shape[-1] * dot.a.dtype.itemsize for dot in dots)
    return work / target.rates.arithmetic > products / target.rates.product_bytes
