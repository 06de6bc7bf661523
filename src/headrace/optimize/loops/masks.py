"""Skipping a mask on the trips for which it is true everywhere, as a causal mask is away from the diagonal."""

from __future__ import annotations

from math import prod

from headrace import ir
from headrace.analysis import Alignment, Guards, LaunchExpressions, Uses
from headrace.analysis.affine import Affine, Bound, NotAffine
from headrace.analysis.launch import Fits, unproved
from headrace.analysis.polynomial import Polynomial
from headrace.analysis.running import RunningAffine, scalar_part, span_of
from headrace.ir import I64, U64, Builder, Edits, Kernel, Remarks, Value
from headrace.ir.intervals import Interval, limits
from headrace.targets import Target


def skip_true_masks(kernel: Kernel, target: Target, threads: int, guards: Guards, remarks: Remarks) -> None:
    """A select on the result of a dot in a loop is dropped if it is always true, and else put behind a scalar test."""
    uses, edits = Uses(kernel.body), Edits(kernel.body)
    shapes = {(uses.innermost_loop(dot), dot.result.shape) for dot in kernel.find(ir.Dot) if uses.loop_depth(dot)}
    selects = [op for op in kernel.find(ir.Select) if (uses.innermost_loop(op), op.result.shape) in shapes]
    if not selects:
        return
    affine = RunningAffine(uses, LaunchExpressions(kernel), Alignment(kernel))
    for select in selects:
        try:
            bounds = affine.bounds(select.condition)
            margins = [_least_margin(bound) for bound in bounds]
            conditions = [condition for bound in bounds for condition in bound.conditions]
            spans = {each: _span(each.steps) for each in conditions if isinstance(each, Fits)}
        except NotAffine:
            continue
        needed = unproved(each for each in conditions if each not in spans)
        never = any(not margin.atoms and sum(c for c, _ in margin) <= 0 for margin in margins)
        is_tested = bool(spans) or any(margin.atoms for margin in margins)
        is_small = prod(select.result.shape) < threads * target.tuning.smallest_skipped_mask
        if never or (is_tested and is_small) or needed is None or not guards.assume(*needed):
            continue
        b = edits.before(select)
        everywhere = _all_positive(b, affine, margins)
        for fits, span in spans.items():
            everywhere = b.both(everywhere, _does_not_wrap(b, affine, fits, span))
        masked = ir.Block(ops=[twin := select.clone({})], yields=[twin.result])
        edits.replace(select, b(ir.If(everywhere, ir.Block(yields=[select.if_true]), masked)))
        remarks.done(select.location, "mask", "skipped on the trips for which it is true everywhere")
    edits.apply()


def _all_positive(b: Builder, affine: Affine, margins: list[Polynomial]) -> Value:
    """False too if a 64-bit number is so large, or negative, that a margin might overflow."""
    positive = b.constant(1, ir.I1)
    for margin in margins:
        positive = b.both(positive, b.compare("gt", affine.emit(b, margin, I64), 0))
        for atom in margin.atoms:
            if isinstance(atom, Value) and atom.dtype.bits == 64:
                positive = b.both(positive, b.compare("lt", affine.emit(b, Polynomial.of(atom), U64), 1 << 61))
    return positive


def _does_not_wrap(b: Builder, affine: Affine, fits: Fits, span: Interval) -> Value:
    least, most = limits(fits.dtype)
    if span[1] - span[0] > most - least:
        return b.constant(0, ir.I1)
    start = affine.emit(b, fits.start, fits.dtype)
    return b.both(b.compare("ge", start, least - span[0]), b.compare("le", start, most - span[1]))


def _least_margin(bound: Bound) -> Polynomial:
    """The least of `greater - lesser` over a tile, which is at one of its corners."""
    margin = bound.greater - bound.lesser
    first = scalar_part(margin)
    return first + Polynomial.constant(_span(margin - first)[0])


def _span(steps: Polynomial) -> Interval:
    if (span := span_of(steps)) is None:
        raise NotAffine("a slope of its mask is not constant")
    return span
