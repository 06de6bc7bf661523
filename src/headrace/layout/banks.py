"""Arranging a tile in shared memory so that one layout can write it, and another read it, without bank conflicts.

Memory serves 128 bytes at a time, provided that they lie in different banks: that is, at different offsets modulo 128.
The index bits that one access covers go lowest. Those that vary within one such serving must then reach the remaining
bank bits independently, for the writer and for the reader. A bit of each can share a bank bit, if one of the two is
also given an offset of its own above the banks.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import zip_longest
from math import inf, prod
from typing import NamedTuple

from headrace.layout.bits import Bits, bits_of, log2
from headrace.layout.distributed import Layout
from headrace.layout.matrices import matrix_for
from headrace.layout.shared import contiguous_bits

_SERVING = 128
_MOVE = 0.5  # what an instruction that rearranges registers costs, where an access or a serving costs 1


class _Side(NamedTuple):
    """How one layout gets at the tile."""

    cost: float  # if there are no conflicts
    serving: Bits  # the index bits that vary within one serving


@cache
def conflict_free_offsets(
    writer: Layout, reader: Layout, itemsize: int, stmatrix: bool = False, matrix_loads: bool = False
) -> dict[int, int]:
    """The byte offset of each index bit. The flags say which side may move whole matrices."""
    choices = [
        (low, _side(writer, low, itemsize, stmatrix), _side(reader, low, itemsize, matrix_loads))
        for low in dict.fromkeys(_lowest_bits(writer, reader, itemsize))
    ]
    least, best = inf, {}
    for low, written, read in sorted(choices, key=lambda choice: choice[1].cost + choice[2].cost):
        if written.cost + read.cost >= least:
            break
        offsets = _arrange(bits_of(prod(writer.shape) - 1), low, itemsize, written.serving, read.serving)
        cost = sum(side.cost * _conflicts(offsets, side.serving) for side in (written, read))
        if cost < least:
            least, best = cost, offsets
    return best


def read_cost(layout: Layout, offsets: dict[int, int], itemsize: int) -> float:
    """The accesses and servings that it takes to read a tile that is arranged already, where matrices may be loaded."""
    side = _side(layout, contiguous_bits(offsets, itemsize), itemsize, matrices=True)
    return side.cost * _conflicts(offsets, side.serving)


def _lowest_bits(writer: Layout, reader: Layout, itemsize: int) -> Iterator[Bits]:
    """What might make up 16 bytes: perhaps part of a word, and then a thread's vector or a matrix's row."""
    shared = [
        tuple(bit for bit in side.packing if writer.holds([bit]) and reader.holds([bit])) for side in (writer, reader)
    ]
    vectors = [(*first, *side.packing) for first in (*shared, ()) for side in (writer, reader)]
    rows = [lanes for side in (reader, writer) for lanes in (side.lanes[2:], side.lanes[:2]) if all(lanes)]
    for in_word in range(log2(max(4 // itemsize, 1)) + 1):
        for start in dict.fromkeys(vector[:in_word] for vector in vectors):
            yield from (tuple(dict.fromkeys((*start, *rest)))[: log2(16 // itemsize)] for rest in vectors + rows)


def _side(layout: Layout, low: Bits, itemsize: int, matrices: bool) -> _Side:
    """The best that `layout` can do if the index bits `low` are contiguous."""
    size, vector = len(layout.elements) * itemsize, layout.leading(low)
    width = itemsize << len(vector)
    if matrices and width < 16 and (matrix := matrix_for(layout, itemsize, low)):
        return _Side(size / 4 + size / 16 + _MOVE * _repacking(layout, matrix.word, itemsize), matrix.rows)
    cost = size / min(width, 4) + size / width + _MOVE * _repacking(layout, vector, itemsize)
    return _Side(cost, layout.lanes[: log2(_SERVING // max(width, 4))])


def _repacking(layout: Layout, vector: Bits, itemsize: int) -> float:
    """Roughly how many instructions put a thread's elements into vectors of these index bits, from their usual ones."""
    words, in_word = len(layout.elements) * itemsize / 4, log2(max(4 // itemsize, 1))
    if vector[:in_word] != layout.packing[:in_word]:  # each step halves the number of words that one is made of
        return words * max(2 ** sum(bit not in vector[:in_word] for bit in layout.packing[:in_word]) - 1, 1)
    return words * any(ours != usual for ours, usual in zip(vector, layout.vector, strict=False))


def _arrange(bits: Bits, low: Bits, itemsize: int, written: Bits, read: Bits) -> dict[int, int]:
    offsets = {bit: itemsize << i for i, bit in enumerate(low)}
    free = [itemsize << i for i in range(len(low), len(bits))]
    banks = [offset for offset in free if offset < _SERVING]
    both = [bit for bit in read if bit and bit in written and bit not in low]
    only_read, only_written = ([bit for bit in side if bit and bit not in (*low, *both)] for side in (read, written))
    sharing: dict[int, int] = {}
    pairs = [*((bit, 0) for bit in both), *zip_longest(only_read, only_written, fillvalue=0)]
    for bank, (first, second) in zip(banks[max(len(banks) - len(pairs), 0) :], pairs, strict=False):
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
