"""Addresses and masks that depend on scalars which no launch can bound, such as a length that was loaded.

No guard can say that such a sum does not wrap. So the kernel computes its first element as the source does, wrapping
and all, and that becomes an atom. What is left to show is only that the other elements do not wrap past it.

    (first + n + arange(64)) * 128      ->      w + 128 * i      where w = (first + n) * 128 in 32 bits
"""

from __future__ import annotations

from collections.abc import Hashable

from headrace import ir
from headrace.analysis.affine import Affine, Coordinate, Form, NotAffine
from headrace.analysis.alignment import Alignment
from headrace.analysis.launch import Fits, LaunchExpressions
from headrace.analysis.polynomial import Polynomial
from headrace.analysis.uses import Uses
from headrace.ir import DType, Value
from headrace.ir.intervals import Interval, limits


def scalar_part(polynomial: Polynomial) -> Polynomial:
    """The value at a tile's first element."""
    return polynomial.where(lambda atoms: not any(isinstance(atom, Coordinate) for atom in atoms))


def span_of(steps: Polynomial) -> Interval | None:
    """The least and the greatest of a sum of coordinates, if their factors are constants."""
    ends = []
    for term in steps:
        match term:
            case slope, (Coordinate(side=side),):
                ends.append(slope * (side - 1))
            case _:
                return None
    return sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)


class RunningAffine(Affine):
    """Its conditions may include `Fits`."""

    def __init__(self, uses: Uses, launch: LaunchExpressions, alignment: Alignment) -> None:
        super().__init__(uses, launch)
        self._alignment = alignment
        self._multiples: dict[Hashable, int] = {}

    def multiple_of(self, atom: Hashable, alignment: Alignment) -> int:
        return self._multiples.get(atom) or super().multiple_of(atom, alignment)

    def note_multiple(self, atom: Polynomial, multiple: int) -> None:
        """Of an atom that was made here."""
        self._multiples[atom.atoms[0]] = multiple

    def interval(self, polynomial: Polynomial) -> Interval:
        """Bounds that hold in every launch."""

        def of_atom(atom: Hashable) -> Interval:
            assert isinstance(atom, Coordinate | Value)
            return (0, atom.side - 1) if isinstance(atom, Coordinate) else self._launch.ranges[atom]

        low = high = 0
        for coefficient, atoms in polynomial:
            ends = [coefficient]
            for atom in atoms:
                ends = [end * factor for end in (min(ends), max(ends)) for factor in of_atom(atom)]
            low, high = low + min(ends), high + max(ends)
        return low, high

    def _in_range(self, form: Form, dtype: DType) -> Form:
        if all(map(self.is_bounded, form.polynomial.atoms)):
            return super()._in_range(form, dtype)
        if any(isinstance(atom, Value) and atom.shape for atom in form.polynomial.atoms):
            raise NotAffine("a tile that its loop carries may wrap")
        (least, most), (low, high) = limits(dtype), self.interval(form.polynomial)
        if least <= low and high <= most:
            return form
        first = scalar_part(form.polynomial)
        steps, multiple = form.polynomial - first, self.factor(first, self._alignment)
        start = self.atom((first, dtype), lambda b: self.emit(b, first, dtype))
        # Wrapping keeps only the powers of two. A group that starts at a multiple of its size ends before any wrap.
        multiple = min(multiple & -multiple or 1, 1 << dtype.bits - 1)
        self.note_multiple(start, multiple)
        span = span_of(steps)
        is_safe = span is not None and span[0] == 0 and span[1] < multiple
        return Form(start + steps, form.conditions + (() if is_safe else (Fits(start, steps, dtype),)))

    def _remainder(self, op: ir.Binary, depth: int) -> Form | None:
        """A remainder would hide by how much a wrap had moved an element."""
        form = super()._remainder(op, depth)
        return None if form is None or any(isinstance(each, Fits) for each in form.conditions) else form
