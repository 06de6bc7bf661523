"""Comparisons. A mask's indices are a register plus many constants, so those are compared with one difference.

    base + 8 < bound,  base + 16 < bound, ...     ->     gap = bound - base;  8 < gap,  16 < gap, ...

That saves an addition and a register for each, and indices of 64 bits are then compared in 32. Bounds that are such a
progression too, as in a causal mask, share the gap of their largest.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count

from headrace.ir import I32, Compare, DType, integer
from headrace.lower.context import Lowering, Rules
from headrace.lower.ops.elementwise import each
from headrace.thread import Operand, ThreadBuilder
from headrace.thread.integers import adds_exactly, split

RULES = Rules()

_GAP_COST = 4  # as many instructions as so many additions
_WIDEST_VECTOR = 16
_FAR = (1 << 31) - 1
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}


@RULES.rule(Compare)
def compare(cx: Lowering, op: Compare) -> None:
    b, dtype, lefts, rights = cx.b, op.left.dtype, cx[op.left], cx[op.right]
    if anchors := _anchors(op, lefts, rights):
        each(cx, op, lambda index, bound: _by_gap(b, op.predicate, dtype, index, bound, anchors[bound]))
    elif anchors := _anchors(op, rights, lefts):
        each(cx, op, lambda bound, index: _by_gap(b, _MIRRORED[op.predicate], dtype, index, bound, anchors[bound]))
    else:
        each(cx, op, lambda left, right: b.compare(op.predicate, dtype, left, right))


def _anchors(op: Compare, indices: Sequence[Operand], bounds: Sequence[Operand]) -> dict[Operand, Operand]:
    """For each bound, the one whose gap it uses. Empty if gaps do not pay."""
    dtype = op.left.dtype
    if not dtype.is_integer or dtype.bits < 32 or not _is_progression(indices, dtype):
        return {}
    anchors = {bound: bound for bound in bounds}
    if _is_progression(bounds, dtype):
        anchors = dict.fromkeys(bounds, max(bounds, key=lambda bound: split(bound)[1]))
    return anchors if _needed(op, indices) > _GAP_COST * len(set(anchors.values())) else {}


def _is_progression(values: Sequence[Operand], dtype: DType) -> bool:
    bases, offsets = zip(*map(split, values), strict=True)
    return len(set(bases)) == 1 and max(offsets) < _FAR // 2 and all(adds_exactly(value, dtype) for value in values)


def _needed(op: Compare, indices: Sequence[Operand]) -> int:
    """How many of them are likely to be compared: the neighbours in a vector may share its first one's mask."""
    offsets = {split(index)[1] for index in indices}
    if op.predicate in ("eq", "ne"):
        return len(offsets)
    first = min(offsets)
    run = next(length for length in count(1) if first + length not in offsets)
    return len(offsets) // min(run, _WIDEST_VECTOR)


def _by_gap(b: ThreadBuilder, predicate: str, dtype: DType, index: Operand, bound: Operand, anchor: Operand) -> Operand:
    base, offset = split(index)
    return b.compare(predicate, I32, offset + split(anchor)[1] - split(bound)[1], _gap(b, dtype, anchor, base))


def _gap(b: ThreadBuilder, dtype: DType, bound: Operand, base: Operand) -> Operand:
    """An i32 that compares with any constant from zero to below `_FAR` as `bound - base` would, without overflow."""
    unsigned = integer(dtype.bits, False)
    distance = b.resize(b.binary("min", unsigned, b.sub(bound, base, dtype.bits), _FAR), unsigned, 32)
    return b.select(b.compare("lt", dtype, bound, base), 0xFFFF_FFFF, distance)
