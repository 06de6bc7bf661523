"""The tiles of pointers that sweep through memory: no trip of their loop meets an address that another has met."""

from __future__ import annotations

from headrace import ir
from headrace.analysis.affine import Affine, Coordinate, Form, NotAffine
from headrace.analysis.guards import Guards
from headrace.analysis.launch import LaunchExpressions, unproved
from headrace.analysis.polynomial import Polynomial
from headrace.analysis.ranges import Ranges
from headrace.analysis.uses import Uses
from headrace.ir import For, Kernel, Value
from headrace.ir.plan import Within

_WRAP = 1 << 32
_LONG_STRIDE = 1 << 20  # elements


class _Modular(Affine):
    """Its forms hold modulo 2**32 whatever the launch, so their conditions can be ignored."""

    def _in_range(self, form: Form, dtype: ir.DType) -> Form:
        if dtype.bits < 32:
            raise NotAffine("it may wrap sooner")
        return form

    def _remainder(self, op: ir.Binary, depth: int) -> None:
        return None


def sweeping_pointers(kernel: Kernel, guards: Guards) -> set[Value]:
    """Of the stores in loops that are in no other."""
    if not any(store.pointer.shape for loop in kernel.find(For) for store in loop.body.find(ir.Store)):
        return set()
    uses, ranges, found = Uses(kernel.body), Ranges(kernel), set()
    affine = _Modular(uses, LaunchExpressions(kernel))
    for store in kernel.find(ir.Store):
        loop = uses.innermost_loop(store)
        if isinstance(loop, For) and uses.loop_depth(store) == 1:
            needed = _guards_to_sweep(store.pointer, loop, affine, ranges)
            if needed is not None and guards.assume(*needed):
                found.add(store.pointer)
    return found


def _guards_to_sweep(pointer: Value, loop: For, affine: Affine, ranges: Ranges) -> list[Within] | None:
    """Each trip must move the tile on by its whole width, and all of them together must not take it round."""
    try:
        offset = affine.form(pointer).polynomial
    except NotAffine:
        return None
    rate, rest = offset.divided(Polynomial.of(loop.index))
    step, (first, last), width = ir.constant_of(loop.step), ranges[loop.index], 1
    for slope, atoms in rest:
        match atoms:
            case (Coordinate(side=side),):
                width += abs(slope) * (side - 1)
            case _ if any(isinstance(atom, Coordinate) or affine.varies_in(loop, atom) for atom in atoms):
                return None
    if not step or not all(map(affine.is_fixed, rate.atoms)):
        return None
    slowest, quickest = -(-width // abs(int(step))), (_WRAP - width) // max(last - first, 1)
    if not rate.atoms:
        return [] if slowest <= abs(sum(coefficient for coefficient, _ in rate)) <= quickest else None
    # A guard that fails costs a compilation, so it must leave room for the strides that tensors have.
    is_likely = pointer.shape and quickest >= _LONG_STRIDE
    return unproved([affine.within(rate, slowest, quickest)]) if is_likely else None
