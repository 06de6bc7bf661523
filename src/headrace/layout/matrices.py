"""The small matrices that a warp moves to and from shared memory at once: eight rows of 16 bytes, each from anywhere.

Four neighbouring lanes hold one row, a word each. Transposed, they hold one column of 16-bit pieces instead: lanes 4
apart hold neighbours, and a word has the pieces of two rows. A piece is an element, or a pair of bytes.
"""

from __future__ import annotations

from typing import NamedTuple

from headrace.layout.bits import Bits, log2
from headrace.layout.distributed import Layout


class Matrix(NamedTuple):
    word: Bits  # the index bits that vary within a lane's word
    rows: Bits  # those that count the rows
    transposed: bool


def matrix_for(layout: Layout, itemsize: int, along: Bits) -> Matrix | None:
    """How `layout` holds a matrix whose rows are made of the index bits `along`, lowest first, if it holds one."""
    if itemsize > 4 or itemsize << len(along) != 16:
        return None
    word = along[: log2(4 // itemsize)]
    if layout.holds(word) and along[len(word) :] == layout.lanes[:2]:
        return Matrix(word, layout.lanes[2:], transposed=False)
    piece = word[:-1]
    spare = [bit for bit in layout.packing if bit not in piece]
    if word and spare and layout.holds(piece) and along[len(piece) :] == layout.lanes[2:]:
        return Matrix((*piece, spare[0]), (spare[0], *layout.lanes[:2]), transposed=True)
    return None
