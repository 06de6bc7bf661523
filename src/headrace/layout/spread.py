"""Partial results on their way to being combined, which belong to no tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from headrace.layout.bits import Bits, span
from headrace.layout.distributed import Layout


@dataclass(frozen=True)
class Spread:
    """Who holds which row: a `Layout` whose index bits are only names, and whose registers may be in any order."""

    threads: Bits
    registers: Bits

    @staticmethod
    def of(layout: Layout) -> Spread:
        return Spread(layout.threads, layout.registers)

    def groups(self, bits: Sequence[int]) -> list[list[int]]:
        """As `Layout.groups`."""
        number = {bit: 1 << i for i, bit in enumerate(self.registers)}
        inner = span(number[bit] for bit in bits)
        return [[first + step for step in inner] for first in span(n for bit, n in number.items() if bit not in bits)]

    @property
    def copies(self) -> int:
        """As `Layout.copies`."""
        return sum(1 << i for i, bit in enumerate(self.threads) if not bit)

    def sliced(self, fixed: Sequence[int]) -> Spread:
        """As `Layout.sliced`, but the other bits keep their names."""
        threads = tuple(0 if bit in fixed else bit for bit in self.threads)
        return Spread(threads, tuple(bit for bit in self.registers if bit not in fixed))

    def registers_in(self, fixed: Sequence[int], chosen: int) -> list[int]:
        """The registers that hold the slice in which, of the index bits `fixed`, just those in `chosen` are set."""
        known = sum(bit for bit in fixed if bit in self.registers)
        return [register for register, index in enumerate(span(self.registers)) if not (index ^ chosen) & known]

    def copy_with(self, chosen: int) -> int:
        """The bits that are set in the numbers of the threads that hold such a slice."""
        return sum(1 << i for i, bit in enumerate(self.threads) if bit & chosen)
