"""Choosing the warps. `num_warps` was tuned for another compiler, if at all, so it is where the search starts."""

from __future__ import annotations

from math import log, log2

from headrace import ir
from headrace.analysis import Aspect, observer_of
from headrace.analysis.footprint import Footprint
from headrace.ir import Kernel, Remarks
from headrace.optimize.counts import model
from headrace.optimize.counts.demand import Survey
from headrace.optimize.dots.units import unit_for
from headrace.optimize.grid.sharing import is_small
from headrace.targets import Options, Target


def weigh_warps(kernel: Kernel, target: Target, options: Options, remarks: Remarks) -> None:
    """The grid plays no part, since a row's bits must not depend on it."""
    asked, costs = kernel.launch.warps, target.tuning.costs
    survey = Survey(kernel, target)
    if not (others := _candidates(survey, asked, target)):
        return
    shared = Footprint.of(kernel, target).rings(options.num_stages)
    sharers = target.tuning.sharers if options.share_ctas and is_small(kernel, target) and not survey.dots else 1
    times = {w: model.cycles(survey.demand(w), shared, target, sharers if w == 1 else 1) for w in (asked, *others)}
    streams = survey.is_open_ended and not survey.dots
    if streams:  # which is how recurrences and persistent kernels are written, whose grids are small
        others = [w for w in others if times[w].alone <= times[asked].alone * (1 + costs.least_gain)]

    def gain(warps: int) -> float:
        chance, (old, new) = costs.alone_if_streaming if streams else costs.alone, (times[asked], times[warps])
        return (1 - chance) * log(old.crowded / new.crowded) + chance * log(old.alone / new.alone)

    def net_gain(warps: int) -> float:
        return gain(warps) - costs.least_gain - costs.step_gain * abs(log2(warps / asked))

    best = max(others, key=net_gain, default=asked)
    if net_gain(best) <= 0:
        return
    topic = "more warps" if best > asked else "fewer warps"
    if observer := observer_of(kernel, Aspect.THREADS | Aspect.RESIDENCY):
        remarks.missed(observer.location, topic, observer.reason, f"num_warps={best} should be quicker")
        return
    kernel.launch.warps = best
    before, after = (round(times[w].crowded) for w in (asked, best))
    reason = f"{best} in place of {asked}: {after} cycles a program in the model, not {before}"
    remarks.done(kernel.location, topic, reason)


def _candidates(survey: Survey, asked: int, target: Target) -> list[int]:
    """Only where the model has been checked. A loop of wgmma dots is for the pipeliner, which may add teams to it."""
    in_loops = [dot for dot in survey.dots if survey.uses.loop_depth(dot)]
    if survey.dots and (not target.wgmma or any(unit_for(dot, target, asked) == "wgmma" for dot in in_loops)):
        return []
    if any(dot.a.dtype.is_fp8 or dot.scales for dot in survey.dots):  # the units sum these to different precisions
        return []
    if asked > target.max_warps or any(isinstance(op, ir.Print | ir.Assert) for op, _ in survey.ops):
        return []
    varies = survey.is_open_ended or any(ir.constant_range(loop) is None for loop in survey.kernel.find(ir.For))
    fewest = max(asked // (2 if survey.dots or varies else 8), 1)
    most = min(2 * asked, target.tuning.costs.most_warps)
    return [1 << bits for bits in range(most.bit_length()) if fewest <= 1 << bits != asked]
