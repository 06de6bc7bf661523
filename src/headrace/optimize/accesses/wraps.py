"""Indices that wrap only to keep a load inside its tensor. TMA can clip such a load, as if it had a mask.

    a = load(base + rows % M * stride + ...)      ->      a = load(base + rows * stride + ..., rows < M)
    store(..., dot(a, b), rows < M & ...)

The two differ only in rows from `M` on, so it must be shown that nothing comes of that surplus. It is followed forwards
from the index, and every path must end at a store whose mask leaves it out. `where(rows < M, rows, 0)` and
`minimum(rows, M - 1)` are wraps too.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import NamedTuple

from headrace import ir
from headrace.analysis import LaunchExpressions, Uses
from headrace.analysis.affine import Affine, Bound, Coordinate, Form, NotAffine
from headrace.analysis.launch import Condition
from headrace.analysis.polynomial import Polynomial
from headrace.ir import Kernel, Op, Value
from headrace.ir.intervals import limits
from headrace.ir.plan import Round
from headrace.optimize.accesses.box import ONE

Clips = dict[ir.Access, list[Bound]]


class _Surplus(NamedTuple):
    """Where a tile has elements that stem from wrapped indices."""

    axis: int
    is_loaded: bool = False  # whether they came from memory, and so may be anything once the load is clipped


def unwrap_indices(kernel: Kernel, uses: Uses, affine: Affine) -> Clips:
    """Have `affine` see through each such wrap. Gives the bounds by which loads must then be clipped."""
    forms: dict[Value, Form] = {}
    clips: Clips = defaultdict(list)
    for op in (op for op in kernel.body.walk() if isinstance(op, ir.Binary | ir.Select)):
        with suppress(NotAffine):
            inside = _kept_range(op, affine)
            loads, conditions = _follow(op, inside, uses, affine)
            forms[op.result] = Form(inside.lesser, conditions)
            for load, axis in loads.items():
                clips[load].append(replace(_along(inside, axis), conditions=conditions))
    affine.suppose(forms)
    return clips


def wraps_need_round_sizes(kernel: Kernel) -> bool:
    """Whether some remainder cannot be seen through, but is harmless if whole tiles fit in its divisor."""
    uses = Uses(kernel.body)
    affine = Affine(uses, LaunchExpressions(kernel))
    unwrap_indices(kernel, uses, affine)
    for op in kernel.find(ir.Binary):
        with suppress(NotAffine):
            if op.kind == "rem" and any(isinstance(each, Round) for each in affine.form(op.result).conditions):
                return True
    return False


def _kept_range(op: ir.Binary | ir.Select, affine: Affine) -> Bound:
    """The bound `index < limit` within which `op` gives that index itself. The index counts up along one axis."""
    if not op.result.shape or not op.result.dtype.is_integer:
        raise NotAffine("it is no tile of indices")
    match op:
        case ir.Binary(kind="rem"):
            index, limit = map(affine.exactly, op.operands)
            is_natural = affine.within(index.polynomial, 0, limits(op.result.dtype)[1])
            inside = Bound(index.polynomial, limit.polynomial, (*index.conditions, *limit.conditions, is_natural))
        case ir.Binary(kind="min"):
            last, index = sorted(map(affine.exactly, op.operands), key=lambda form: len(_coordinates(form.polynomial)))
            inside = Bound(index.polynomial, last.polynomial + ONE, index.conditions + last.conditions)
        case ir.Select():
            index, (inside, *others) = affine.exactly(op.if_true), affine.bounds(op.condition)
            if others or inside.lesser != index.polynomial:
                raise NotAffine("it tests more than the index")
            inside = replace(inside, conditions=inside.conditions + index.conditions)
        case _:
            raise NotAffine("it is no wrap")
    along = _coordinates(inside.lesser)
    counts_up = len(along) == 1 and not _coordinates(inside.lesser - Polynomial.of(along[0]))
    if not counts_up or not all(map(affine.is_fixed, inside.greater.atoms)):
        raise NotAffine("it is no bound on one axis")
    return inside


def _follow(wrap: Op, inside: Bound, uses: Uses, affine: Affine) -> tuple[dict[ir.Load, int], tuple[Condition, ...]]:
    """The loads that the surplus reaches, each with its axis, and the conditions under which no store writes it."""
    loads, conditions = {}, inside.conditions
    # What such a loop carries to its next trip would meet another index there, and another mask.
    loops = (outer for outer in uses.enclosing(wrap) if isinstance(outer, ir.For | ir.While))
    moving = [loop for loop in loops if any(affine.varies_in(loop, atom) for atom in inside.lesser.atoms)]
    found: dict[Value, _Surplus] = {}
    pending = [(wrap.result, _Surplus(_coordinates(inside.lesser)[0].axis))]
    while pending:
        value, surplus = pending.pop()
        if value in found and found[value].axis != surplus.axis:
            raise NotAffine("the surplus lies along two axes")
        if value in found and found[value].is_loaded >= surplus.is_loaded:
            continue
        found[value] = surplus
        pending += [(name, surplus) for name, sources in uses.inflows.items() if value in sources]
        for user in uses.users[value]:
            if isinstance(user, ir.Store | ir.Atomic):
                conditions += _conditions_to_skip(user, _along(inside, surplus.axis), affine)
                pending += [(result, surplus._replace(is_loaded=True)) for result in user.results]
            elif isinstance(user, ir.Load) and not surplus.is_loaded:
                loads[user] = surplus.axis
                pending.append((user.result, surplus._replace(is_loaded=True)))
            elif not isinstance(user, ir.Control) or user in moving:
                axis = _axis_after(user, value, surplus.axis)
                pending += [(result, surplus._replace(axis=axis)) for result in user.results]
    return loads, conditions


def _axis_after(op: Op, operand: Value, axis: int) -> int:
    """The axis of `op`'s results that stands for `axis` of its operand, if indices along it do not mix."""
    shape = operand.shape
    match op:
        case ir.InlineAsm() | ir.Map():  # they may take several elements at a time
            pass
        case ir.Elementwise() | ir.Broadcast() | ir.Hint() | ir.Copy() | ir.Join() if not op.all_effects():
            return axis
        case ir.Split() if axis < len(shape) - 1:
            return axis
        case ir.Permute():
            return op.order.index(axis)
        case ir.Reshape():
            for new, side in enumerate(op.shape):
                if side == shape[axis] and prod(op.shape[:new]) == prod(shape[:axis]):
                    return new
        case ir.Reduce() if axis != op.axis and not op.all_effects():
            return axis - (axis > op.axis)
        case ir.Dot() if operand not in op.scales:
            depths = [(op.a, len(shape) - 1), (op.b, len(shape) - 2)]
            if (operand, axis) not in depths:
                return axis
    raise NotAffine("the surplus reaches other elements")


def _conditions_to_skip(store: ir.Access, inside: Bound, affine: Affine) -> tuple[Condition, ...]:
    for bound in affine.bounds_among(store.mask) if store.mask else ():
        if bound.lesser - bound.greater == inside.lesser - inside.greater:
            return bound.conditions
    raise NotAffine("the surplus is stored")


def _along(bound: Bound, axis: int) -> Bound:
    lesser = bound.lesser.renamed(lambda atom: replace(atom, axis=axis) if isinstance(atom, Coordinate) else atom)
    return replace(bound, lesser=lesser)


def _coordinates(polynomial: Polynomial) -> list[Coordinate]:
    return [atom for atom in polynomial.atoms if isinstance(atom, Coordinate)]
