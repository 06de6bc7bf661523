"""The tiles of pointers that sweep through memory: no trip of their loop meets an address that another has met."""

from __future__ import annotations

from headrace import ir
from headrace.analysis.affine import Affine, Coordinate, Form, NotAffine
from headrace.analysis.launch import LaunchExpressions
from headrace.analysis.polynomial import Polynomial
from headrace.analysis.ranges import Ranges
from headrace.analysis.uses import Uses
from headrace.ir import For, Kernel, Value

_WRAP = 1 << 32


class _Modular(Affine):
    """Its forms hold modulo 2**32 whatever the launch, so their conditions can be ignored."""

    def _in_range(self, form: Form, dtype: ir.DType) -> Form:
        if dtype.bits < 32:
            raise NotAffine("it may wrap sooner")
        return form

    def _remainder(self, op: ir.Binary, depth: int) -> None:
        return None


def sweeping_pointers(kernel: Kernel) -> set[Value]:
    """Of the stores in loops that are in no other. Only constant strides are tried, so that no guard is needed."""
    if not any(store.pointer.shape for loop in kernel.find(For) for store in loop.body.find(ir.Store)):
        return set()
    uses, ranges, found = Uses(kernel.body), Ranges(kernel), set()
    affine = _Modular(uses, LaunchExpressions(kernel))
    for store in kernel.find(ir.Store):
        loop = uses.innermost_loop(store)
        if isinstance(loop, For) and uses.loop_depth(store) == 1 and _sweeps(store.pointer, loop, affine, ranges):
            found.add(store.pointer)
    return found


def _sweeps(pointer: Value, loop: For, affine: Affine, ranges: Ranges) -> bool:
    try:
        offset = affine.form(pointer).polynomial
    except NotAffine:
        return False
    rate, rest = offset.divided(Polynomial.of(loop.index))
    step, (first, last), width = ir.constant_of(loop.step), ranges[loop.index], 1
    for slope, atoms in rest:
        match atoms:
            case (Coordinate(side=side),):
                width += abs(slope) * (side - 1)
            case _ if any(isinstance(atom, Coordinate) or affine.varies_in(loop, atom) for atom in atoms):
                return False
    if rate.atoms or step is None:
        return False
    speed = abs(sum(coefficient for coefficient, _ in rate))
    return width <= speed * abs(step) and speed * (last - first) + width <= _WRAP
