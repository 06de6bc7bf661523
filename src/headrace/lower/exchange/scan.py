"""Scans, for any way in which a layout interleaves registers, lanes and warps along the axis.

The bits of the coordinate are cut, lowest first, into levels that each lie in one of the three. Going up, each level
scans the totals of the level below. Coming down, each passes on what precedes it. No identity element is needed: a
prefix comes with a predicate that says whether there is one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

from headrace.ir import U32, Scan
from headrace.layout import Spread, axis_bits, log2
from headrace.lower.context import Lowering, Rules
from headrace.lower.exchange.table import Row, hand_over, select_row, shuffle_rows
from headrace.thread import Operand

RULES = Rules()


@dataclass(frozen=True)
class _Prefix:
    """The combination of some elements. If `exists` is false there are none, and `row` means nothing."""

    row: Row
    exists: Operand = 1


@dataclass(frozen=True)
class _Level:
    """Prefixes within the blocks of one level, for each row. Whatever nobody uses is dropped as dead code."""

    inclusive: list[Row]
    exclusive: list[_Prefix]
    totals: list[Row]  # one for each block


class _Scanner:
    def __init__(self, cx: Lowering, op: Scan) -> None:
        self.cx, self.op = cx, op
        self.dtypes = [source.dtype for source in op.sources]
        self.layout = cx.layout(op.sources[0])
        self.axis = axis_bits(self.layout.shape, op.axis)
        # A reversed scan is a forward one in which every bit of the coordinate is flipped.
        self.flip = self._in_thread(self.axis) if op.reverse else 0
        self.thread = cx.b.xor(cx.thread, self.flip)

    def lower(self) -> None:
        cx, layout, op = self.cx, self.layout, self.op
        lines = layout.groups([bit for bit in self.axis if bit in layout.registers])
        order = [register for line in lines for register in (line[::-1] if op.reverse else line)]
        rows: list[Row] = [[cx[source][register] for source in op.sources] for register in order]
        scanned = dict(zip(order, self._scan(rows) if self.axis else rows, strict=True))
        for column, result in enumerate(op.results):
            cx[result] = [scanned[register][column] for register in range(len(order))]

    def _scan(self, rows: list[Row]) -> list[Row]:
        scans = {
            **dict.fromkeys(self.layout.registers, self._in_registers),
            **dict.fromkeys(self.layout.lanes, self._in_lanes),
            **dict.fromkeys(self.layout.warps, self._in_warps),
        }
        levels: list[_Level] = []
        for scan, bits in groupby(self.axis, scans.__getitem__):
            levels.append(scan(levels[-1].totals if levels else rows, list(bits)))
        carries = [_Prefix(total, 0) for total in levels[-1].totals]
        for level in reversed(levels):
            own = level.exclusive if level is not levels[0] else list(map(_Prefix, level.inclusive))
            block = len(own) // len(carries)
            carries = [self._join(carries[i // block], prefix) for i, prefix in enumerate(own)]
        return [carry.row for carry in carries]

    def _in_registers(self, rows: list[Row], bits: Sequence[int]) -> _Level:
        size = 1 << len(bits)
        blocks = [list(accumulate(rows[start : start + size], self._combine)) for start in range(0, len(rows), size)]
        exclusive = [_Prefix(block[i - 1], int(i > 0)) for block in blocks for i in range(size)]
        return _Level([row for block in blocks for row in block], exclusive, [block[-1] for block in blocks])

    def _in_lanes(self, rows: list[Row], bits: Sequence[int]) -> _Level:
        """Blocks double at each step: the upper half takes in what the last lane of the lower half has."""
        cx, b = self.cx, self.cx.b
        steps = [self._in_thread([bit]) for bit in bits]

        def from_lane(rows: list[Row], within: int, lane: Operand) -> list[Row]:
            others = b.and_(self.thread, cx.target.lanes - 1 - within)
            return shuffle_rows(cx, rows, self.dtypes, b.xor(b.or_(others, lane), self.flip % cx.target.lanes))

        for i, step in enumerate(steps):
            upper = b.compare("ne", U32, b.and_(self.thread, step), 0)
            lower = from_lane(rows, sum(steps[: i + 1]), sum(steps[:i]))
            rows = [self._join(_Prefix(a, upper), _Prefix(own)).row for a, own in zip(lower, rows, strict=True)]
        place = self._place(bits)
        exists = b.compare("ne", U32, place, 0)
        previous = from_lane(rows, sum(steps), cx.linear(steps, b.sub(place, 1)))
        return _Level(rows, [_Prefix(row, exists) for row in previous], from_lane(rows, sum(steps), sum(steps)))

    def _in_warps(self, rows: list[Row], bits: Sequence[int]) -> _Level:
        """Every thread reads the rows of all the warps in its block, scans them itself, and picks its own prefixes."""
        cx, size = self.cx, 1 << len(bits)
        threads = tuple(0 if bit in self.axis and bit < bits[0] else bit for bit in self.layout.threads)
        registers = self.layout.registers[: log2(len(rows))]  # any distinct names will do
        readers = Spread(tuple(0 if bit in bits else bit for bit in threads), (*bits, *registers))
        table = hand_over(cx, rows, self.dtypes, Spread(threads, registers), readers, "a scan across warps")
        flipped = size - 1 if self.op.reverse else 0
        level = self._in_registers([table[i ^ flipped] for i in range(len(table))], bits)
        place = self._place(bits)
        exclusive = []
        for start in range(0, len(table), size):
            before = level.inclusive[start]
            for warp in range(2, size):
                beyond = cx.b.compare("ge", U32, place, warp)
                before = select_row(cx, beyond, level.inclusive[start + warp - 1], before, self.dtypes)
            exclusive.append(_Prefix(before, cx.b.compare("ne", U32, place, 0)))
        inclusive = [self._join(before, _Prefix(row)).row for before, row in zip(exclusive, rows, strict=True)]
        return _Level(inclusive, exclusive, level.totals)

    def _combine(self, earlier: Row, later: Row) -> Row:
        return self.cx.call(self.op.combine, [*earlier, *later])

    def _join(self, earlier: _Prefix, later: _Prefix) -> _Prefix:
        if earlier.exists == 0 or later.exists == 0:
            return later if earlier.exists == 0 else earlier
        both = select_row(self.cx, later.exists, self._combine(earlier.row, later.row), earlier.row, self.dtypes)
        row = select_row(self.cx, earlier.exists, both, later.row, self.dtypes)
        return _Prefix(row, self.cx.b.or_(earlier.exists, later.exists, 1))

    def _in_thread(self, bits: Sequence[int]) -> int:
        """The bits of a thread's number that stand for these index bits."""
        return sum(1 << i for i, bit in enumerate(self.layout.threads) if bit in bits)

    def _place(self, bits: Sequence[int]) -> Operand:
        """This thread's position in its block, in the direction of the scan."""
        return self.cx.linear([1 << bits.index(bit) if bit in bits else 0 for bit in self.layout.threads], self.thread)


@RULES.rule(Scan)
def lower_scan(cx: Lowering, op: Scan) -> None:
    _Scanner(cx, op).lower()
