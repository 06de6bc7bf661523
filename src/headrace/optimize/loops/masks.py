"""Skipping a mask on the trips for which it is true everywhere, as a causal mask is away from the diagonal."""

from __future__ import annotations

from collections.abc import Hashable

from headrace import ir
from headrace.analysis import Guards, LaunchExpressions, Uses
from headrace.analysis.affine import Affine, Bound, Coordinate, NotAffine
from headrace.analysis.launch import unproved
from headrace.analysis.polynomial import Polynomial
from headrace.ir import I64, U64, Builder, Edits, Kernel, Remarks, Value


def skip_true_masks(kernel: Kernel, guards: Guards, remarks: Remarks) -> None:
    """A select on the result of a dot in a loop is dropped if it is always true, and else put behind a scalar test."""
    uses, edits = Uses(kernel.body), Edits(kernel.body)
    affine = Affine(uses, LaunchExpressions(kernel))
    shapes = {(uses.innermost_loop(dot), dot.result.shape) for dot in kernel.find(ir.Dot) if uses.loop_depth(dot)}
    for select in kernel.find(ir.Select):
        if (uses.innermost_loop(select), select.result.shape) not in shapes:
            continue
        try:
            bounds = affine.bounds(select.condition)
            margins = [_least_margin(bound) for bound in bounds]
        except NotAffine:
            continue
        needed = unproved(condition for bound in bounds for condition in bound.conditions)
        never = any(not margin.atoms and sum(c for c, _ in margin) <= 0 for margin in margins)
        if never or needed is None or not guards.assume(*needed):
            continue
        b = edits.before(select)
        everywhere = _all_positive(b, affine, margins)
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


def _least_margin(bound: Bound) -> Polynomial:
    """The least of `greater - lesser` over a tile, which is at one of its corners."""

    def is_scalar(atoms: tuple[Hashable, ...]) -> bool:
        return not any(isinstance(atom, Coordinate) for atom in atoms)

    margin = bound.greater - bound.lesser
    least = margin.where(is_scalar)
    for term in margin - least:
        match term:
            case slope, (Coordinate(side=side),):
                least += Polynomial.constant(min(slope, 0) * (side - 1))
            case _:
                raise NotAffine("a slope of its mask is not constant")
    return least
