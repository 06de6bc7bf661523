"""Boxes whose place and edges only the running kernel knows, as those of sequences that lie end to end.

Such a tile gets a tensor map of its own size: a *window*. Two more axes, with steps of 16 and of 2**34 bytes, move the
window to any address, as addresses wrap at 2**64. A mask that leaves only the first rows is met by starting the box
that many rows before the window's end, so TMA itself reads the others as zero, or does not store them:

    window     |  .  .  .  .  .  0  1  2 |
    box                        | 0  1  2   3  4  5  6  7 |          `row < 3`
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from headrace import ir
from headrace.analysis import Alignment
from headrace.analysis.affine import Bound, Coordinate, NotAffine
from headrace.analysis.launch import Condition, Fits
from headrace.analysis.polynomial import Polynomial
from headrace.analysis.running import RunningAffine, scalar_part
from headrace.ir import I32, I64, Builder, Value
from headrace.ir.plan import Compact
from headrace.optimize.accesses.box import Axis, Box, Finder

_STEP_BITS = 30  # of the address, for each of the axes that move the window
_MOST_SIDES = 3  # TMA has five axes
_LARGE, _VAST = 1 << 29, 1 << 60  # a few numbers of this size add up without overflow, in 32 and in 64 bits


class WindowFinder(Finder):
    affine: RunningAffine

    def __init__(self, affine: RunningAffine, alignment: Alignment, params: Sequence[Value]) -> None:
        super().__init__(affine, alignment)
        self.params = params

    def box(self, access: ir.Access) -> Box:
        itemsize = ir.pointee_of(access.pointer).itemsize
        form, unit = self.affine.form(access.pointer), 16 // itemsize
        assert form.root is not None
        axes, first = self.tile_axes(form.polynomial, access.pointer.shape)
        if len(axes) > _MOST_SIDES or axes[-1].side < unit:
            raise NotAffine("a window needs rows of 16 bytes or more, and at most three axes")
        if self.multiple(first) % unit:
            raise NotAffine("its rows are not known to start at multiples of 16 bytes")
        bounds = self.affine.bounds(access.mask) if access.mask else []
        if any(isinstance(each, Fits) for bound in bounds for each in bound.conditions):
            raise NotAffine("an index in its mask may wrap within the tile")
        margins = [self.margin(bound, axes) for bound in bounds]
        for axis in axes:
            self.clip(axis, [margin for along, margin in margins if along is axis], unit if axis is axes[-1] else 1)

        box = Box(form.root, Polynomial(), axes, [each for bound in bounds for each in bound.conditions])
        box.conditions += self.aligned(box, unit, reading=isinstance(access, ir.Load))
        self.rule_out_wraps(box, form.conditions, itemsize)
        low, high = self.place(box, first, unit)
        axes[:0] = (
            Axis(Polynomial.constant(unit << _STEP_BITS), origin=high),
            Axis(Polynomial.constant(unit), origin=low),
        )
        return box

    def margin(self, bound: Bound, axes: list[Axis]) -> tuple[Axis, Polynomial]:
        """The axis that a bound cuts short, and how many elements it leaves, which may be more than all or negative."""
        for axis in axes:
            if axis.of_tile is not None and (margin := self.margin_along(bound, axis.of_tile, axis.side)) is not None:
                return axis, margin
        raise NotAffine("a comparison in its mask is not an upper bound along one axis")

    @staticmethod
    def margin_along(bound: Bound, axis: int, side: int) -> Polynomial | None:
        margin = bound.greater - bound.lesser
        first = scalar_part(margin)
        return first if first - margin == Polynomial.of(Coordinate(axis, side)) else None

    def clip(self, axis: Axis, margins: list[Polynomial], unit: int) -> None:
        """Give an axis its extent and its origin, which must be a multiple of `unit`."""
        constants = [sum(c for c, _ in margin) for margin in margins if not margin.atoms]
        extent, varying = min([axis.side, *constants]), tuple(margin for margin in margins if margin.atoms)
        if extent < 1:
            raise NotAffine("its mask is false everywhere")
        axis.extent = Polynomial.constant(extent)
        if not varying:
            return
        if extent % unit or any(self.multiple(margin) % unit for margin in varying):
            raise NotAffine("its mask may cut a row short within 16 bytes")

        def skipped(b: Builder) -> Value:
            whole = left = b.constant(extent, I32)
            for margin in varying:
                left = b.binary("min", left, self.narrowed(b, margin))
            return b.binary("sub", whole, b.binary("max", left, 0))

        axis.origin = self.affine.atom((extent, varying, unit), skipped)
        self.affine.note_multiple(axis.origin, unit)

    def narrowed(self, b: Builder, margin: Polynomial) -> Value:
        """A margin in 32 bits, or another large number of its sign. Those that differ by a constant share the work."""
        constant = sum(c for c, atoms in margin if not atoms and abs(c) < _LARGE // 2)
        wide = self.saturated(b, margin - Polynomial.constant(constant))
        return b.binary("add", b.cast(b.binary("max", b.binary("min", wide, _LARGE), -_LARGE), I32), constant)

    def saturated(self, b: Builder, margin: Polynomial) -> Value:
        """A margin in 64 bits, or another vast number of its sign."""
        terms = (Polynomial([term]) for term in margin)
        vast = [term for term in terms if max(map(abs, self.affine.interval(term))) > _VAST // len(margin)]
        match [term for polynomial in vast for term in polynomial]:
            case []:
                return self.affine.emit(b, margin, I64)
            case [(1 | -1 as sign, (Value(dtype=ir.I64) as atom,))]:
                whole = self.affine.emit(b, Polynomial.of(atom), I64)
                clamped = b.binary("max", b.binary("min", whole, 2 * _VAST), -2 * _VAST)
                return b.binary("add" if sign > 0 else "sub", self.affine.emit(b, margin - vast[0], I64), clamped)
        raise NotAffine("the sides of a comparison in its mask may differ by more than 64 bits hold")

    def rule_out_wraps(self, box: Box, conditions: Sequence[Condition], itemsize: int) -> None:
        """The first element's address is exact, and it is accessed if any is. Had another's wrapped, in 32 bits or
        more, the two would be further apart than the argument is long."""
        doubts = [each for each in conditions if isinstance(each, Fits)]
        box.conditions += [each for each in conditions if not isinstance(each, Fits)]
        if any(doubt.dtype.bits < 32 for doubt in doubts):
            raise NotAffine("its offsets may wrap within the tile")
        if doubts:
            box.guards.append(Compact(self.params.index(box.root), itemsize << 31))
            box.conditions += [self.affine.within(axis.stride, 1, (1 << 29) // axis.side) for axis in box.axes[:-1]]

    def place(self, box: Box, first: Polynomial, unit: int) -> tuple[Polynomial, Polynomial]:
        """The coordinates that put the box's origin at the offset `first`: in steps of 16 bytes, and of 2**34."""
        skipped = sum((axis.origin * axis.stride for axis in box.axes), Polynomial())

        def steps(offset: Polynomial, dtype: ir.DType, bits: int, b: Builder) -> Value:
            return b.binary("shr", self.affine.emit(b, offset, dtype), unit.bit_length() - 1 + bits)

        def field(bits: int, b: Builder) -> Value:
            return b.binary("and", b.cast(steps(first - skipped, I64, bits, b), I32), (1 << _STEP_BITS) - 1)

        least, most = self.affine.interval(first)
        has_short_strides = bool(box.guards)  # as `rule_out_wraps` then asks
        if has_short_strides and unit >= 4 and least >= -(1 << 31) and most < 1 << 31:
            # 32 bits will do: go 2**34 bytes too far in short steps, and all but the whole way round in long ones.
            there, back = (self.affine.atom((at, unit), partial(steps, at, I32, 0)) for at in (first, skipped))
            return there - back + Polynomial.constant(1 << _STEP_BITS), Polynomial.constant((1 << _STEP_BITS) - 1)
        low, high = (self.affine.atom((first - skipped, unit, at), partial(field, at)) for at in (0, _STEP_BITS))
        return low, high
