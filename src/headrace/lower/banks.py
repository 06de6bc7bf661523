"""Arranging a tile in shared memory so that one layout can write it, and another read it, without bank conflicts.

Memory serves 128 bytes at a time, provided that they lie in different banks: that is, at different offsets modulo 128.
The index bits that one access covers go lowest. Those that vary within one such serving must then reach the remaining
bank bits independently, for the writer and for the reader. A bit of each can share a bank bit, if one of the two is
also given an offset of its own above the banks.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from itertools import takewhile, zip_longest
from math import prod

from headrace.layout import Layout, bits_of, log2

Bits = tuple[int, ...]
MatrixRows = tuple[tuple[Bits, Bits], ...]

_SERVING = 128


@cache
def conflict_free_offsets(
    writer: Layout, reader: Layout, itemsize: int, stores: MatrixRows, loads: MatrixRows
) -> dict[int, int]:
    """The byte offset of each index bit. `stores` and `loads` are the patterns of the machine's matrix instructions."""
    common = [bit for bit in writer.registers if bit in reader.registers]
    candidates = [tuple(dict.fromkeys((*common, *more))) for more in ((), reader.registers, writer.registers)]
    candidates += [reader.registers, writer.registers, *(contiguous for contiguous, _ in stores + loads)]
    choices = []
    for candidate in candidates:
        low = candidate[: log2(16 // itemsize)]
        sides = [_access(writer, low, itemsize, stores), _access(reader, low, itemsize, loads)]
        offsets = _arrange(bits_of(prod(writer.shape) - 1), low, itemsize, sides[0][1], sides[1][1])
        choices.append((sum(count * _conflicts(offsets, serving) for count, serving in sides), offsets))
    return min(choices, key=lambda choice: choice[0])[1]


def _access(layout: Layout, low: Bits, itemsize: int, matrices: MatrixRows) -> tuple[float, Bits]:
    """With `low` contiguous: roughly what a warp's accesses cost, and the bits that vary within one serving."""
    size = len(layout.elements) * itemsize
    for contiguous, rows in matrices:
        if contiguous == low:
            return size / 4 + size / 16, rows
    width = itemsize << len(list(takewhile(layout.registers.__contains__, low)))
    return size / min(width, 4) + size / width, layout.lanes[: log2(_SERVING // max(width, 4))]


def _arrange(bits: Bits, low: Bits, itemsize: int, written: Bits, read: Bits) -> dict[int, int]:
    offsets = {bit: itemsize << i for i, bit in enumerate(low)}
    free = [itemsize << i for i in range(len(low), len(bits))]
    banks = [offset for offset in free if offset < _SERVING]
    both = [bit for bit in read if bit and bit in written and bit not in low]
    only_read, only_written = ([bit for bit in side if bit and bit not in (*low, *both)] for side in (read, written))
    sharing: dict[int, int] = {}
    pairs = [*((bit, 0) for bit in both), *zip_longest(only_read, only_written, fillvalue=0)]
    for bank, (first, second) in zip(reversed(banks), pairs, strict=False):
        offsets[first or second] = bank
        free.remove(bank)
        if first and second:
            sharing[second] = bank
    rest = sorted((bit for bit in bits if bit not in offsets), key=sharing.__contains__)
    return offsets | {bit: offset ^ sharing.get(bit, 0) for bit, offset in zip(rest, free, strict=True)}


def _conflicts(offsets: dict[int, int], serving: Bits) -> int:
    """How many different words the fullest bank is asked for."""
    return ways([offsets[bit] for bit in serving if bit], _SERVING)


def ways(steps: Iterable[int], serving_bytes: int) -> int:
    """The same, for threads whose addresses are the XORs of these steps."""
    words = [step >> 2 for step in steps]
    return 1 << (_rank(words) - _rank(word % (serving_bytes // 4) for word in words))


def _rank(vectors: Iterable[int]) -> int:
    basis: list[int] = []
    for vector in vectors:
        for known in basis:
            vector = min(vector, vector ^ known)
        basis += [vector] * (vector != 0)
    return len(basis)
