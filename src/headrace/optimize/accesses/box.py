"""A pointer access as a box of a strided tensor, and what both ways of finding one have in common."""

from __future__ import annotations

from dataclasses import dataclass, field

from headrace import ir
from headrace.analysis import Alignment
from headrace.analysis.affine import Affine, Coordinate, NotAffine
from headrace.analysis.launch import Condition
from headrace.analysis.polynomial import Polynomial
from headrace.ir import Value
from headrace.ir.plan import Guard, Within

BOUNDLESS = 0x7FFF0000  # the extent of an axis that no mask bounds
ONE = Polynomial.constant(1)


@dataclass
class Axis:
    stride: Polynomial
    side: int = 1
    of_tile: int | None = None
    origin: Polynomial = field(default_factory=Polynomial)
    extent: Polynomial | None = None
    unbounded: bool = False  # whether its origin comes from memory, so that no launch can check it
    clips_below: bool = False  # whether the mask, like TMA, drops negative indices


@dataclass
class Box:
    root: Value
    start: Polynomial
    axes: list[Axis]
    conditions: list[Condition]
    later: list[Polynomial] = field(default_factory=list)  # as in `load_box`
    guards: list[Guard] = field(default_factory=list)  # those that are no bounds on integers


class Finder:
    def __init__(self, affine: Affine, alignment: Alignment) -> None:
        self.affine, self.alignment = affine, alignment

    def fixed(self, polynomial: Polynomial) -> Polynomial:
        """The terms that the launcher can compute."""
        return polynomial.where(lambda atoms: all(map(self.affine.is_fixed, atoms)))

    def multiple(self, polynomial: Polynomial) -> int:
        return self.affine.factor(polynomial, self.alignment)

    def tile_axes(self, address: Polynomial, shape: ir.Shape) -> tuple[list[Axis], Polynomial]:
        """The tile's own axes, with the contiguous one last, and the part of the address that is none of theirs."""
        axes = []
        for number, side in enumerate(shape):
            if side > 1:
                stride, address = address.divided(Polynomial.of(Coordinate(number, side)))
                if not stride or self.fixed(stride) != stride or any(coefficient < 0 for coefficient, _ in stride):
                    raise NotAffine(
                        f"along axis {number} its stride is not positive, or does not follow from arguments"
                    )
                axes.append(Axis(stride, side, number))
        axes.sort(key=lambda axis: axis.stride == ONE)
        if not axes or axes[-1].stride != ONE:
            raise NotAffine("it is not contiguous along any axis")
        return axes, address

    def aligned(self, box: Box, unit: int, reading: bool) -> list[Within]:
        """The conditions under which every row starts at a multiple of 16 bytes, which is `unit` elements."""
        *outer, inner = box.axes
        if self.alignment[box.root][0].multiple < unit or self.multiple(inner.origin) % unit:
            raise NotAffine("its rows are not known to start at multiples of 16 bytes")
        lengths = [box.start, *(axis.stride for axis in outer)]
        if inner.extent is not None and not reading:  # TMA clips a store's rows only to the next 16 bytes
            lengths.append(inner.extent)
        return [self.affine.multiple(length, unit) for length in lengths if self.multiple(length) % unit]
