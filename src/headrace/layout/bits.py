"""Linear algebra over GF(2), with integers as the vectors."""

from collections.abc import Iterable, Sequence
from functools import cache
from math import prod

Bits = tuple[int, ...]
"""Some of the bits of an index, each as its value: 1, 2, 4 and so on."""


def log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


def bits_of(mask: int) -> Bits:
    """The set bits of `mask`, lowest first: 0b1010 gives (2, 8)."""
    return tuple(1 << i for i in range(mask.bit_length()) if mask >> i & 1)


@cache
def axis_bits(shape: tuple[int, ...], axis: int) -> Bits:
    """The bits of a row-major index that make up the coordinate along `axis`, lowest first."""
    stride = prod(shape[axis:][1:])
    return tuple(stride << i for i in range(log2(shape[axis])))


def combine(bases: Sequence[int], selector: int) -> int:
    """Apply a linear map: the XOR of the bases that the bits of `selector` pick."""
    total = 0
    for i, basis in enumerate(bases):
        if selector >> i & 1:
            total ^= basis
    return total


def span(bases: Iterable[int]) -> list[int]:
    """`combine(bases, i)` for every i, in order."""
    vectors = [0]
    for basis in bases:
        vectors += [vector ^ basis for vector in vectors]
    return vectors


def padded(bits: Iterable[int], length: int) -> Bits:
    """Just `length` of these bits. If they run out, zeros stand for copies."""
    return (*bits, *(0,) * length)[:length]
