"""The least and the greatest value of each integer, whatever the arguments are and whatever memory holds."""

from __future__ import annotations

from headrace import ir
from headrace.ir import Kernel, Value
from headrace.ir.intervals import Interval, combine, limits

_GRID = (1 << 31) - 1, 65535, 65535  # the most programs along each axis


class Ranges:
    """Arithmetic that may wrap round can give anything. An interval covers every element of a tile."""

    def __init__(self, kernel: Kernel) -> None:
        self._known: dict[Value, Interval] = {}
        for op in kernel.body.walk():
            if isinstance(op, ir.For):
                self._known[op.index] = self._of_index(op)
            elif len(op.results) == 1 and op.result.dtype.is_integer and (interval := self._derive(op)):
                self._known[op.result] = interval

    def __getitem__(self, value: Value) -> Interval:
        return self._known.get(value) or limits(value.dtype)

    def _of_index(self, loop: ir.For) -> Interval:
        if indices := ir.constant_range(loop):
            return min(indices[0], indices[-1]), max(indices[0], indices[-1])
        low, high = combine("index", loop.index.dtype, self[loop.start], self[loop.stop], self[loop.step])
        start, step = ir.constant_of(loop.start), ir.constant_of(loop.step)
        if isinstance(start, int) and isinstance(step, int) and step > 0:
            high -= (high - start) % step
        return low, high

    def _derive(self, op: ir.Op) -> Interval | None:
        dtype = op.result.dtype
        match op:
            case ir.Constant():
                return int(op.value), int(op.value)
            case ir.Arange():
                return combine("cast", dtype, (op.start, op.start + op.size - 1))
            case ir.ProgramId():
                return 0, _GRID[op.axis] - 1
            case ir.NumPrograms():
                return 1, _GRID[op.axis]
            case ir.Broadcast() | ir.Reshape() | ir.Permute() | ir.Copy() | ir.Hint():
                return self[op.source]
            case ir.Cast() if op.source.dtype.is_integer and dtype is not ir.I1:
                return combine("cast", dtype, self[op.source])
            case ir.Select():
                return combine("either", dtype, self[op.if_true], self[op.if_false])
            case ir.Binary() if dtype is not ir.I1:
                return self._of_binary(op, self[op.left], self[op.right])
            case ir.Compare() if op.left.dtype.is_integer:
                return _of_comparison(op.predicate, self[op.left], self[op.right])
        return None

    @staticmethod
    def _of_binary(op: ir.Binary, left: Interval, right: Interval) -> Interval | None:
        match op.kind:
            case "add" | "sub" | "mul" | "div" | "rem" | "min" | "max":
                return combine(op.kind, op.result.dtype, left, right)
            case "and" if highs := [high for low, high in (left, right) if low >= 0]:
                return 0, min(highs)
            case "shr" if right[0] == right[1] >= 0:
                return left[0] >> right[0], left[1] >> right[0]
        return None


def _of_comparison(predicate: str, left: Interval, right: Interval) -> Interval | None:
    if predicate in ("gt", "le"):
        left, right = right, left
    below, above = left[1] < right[0], left[0] > right[1]
    if predicate in ("eq", "ne"):
        answer = predicate == "ne" if below or above else None
    else:
        answer = below == (predicate in ("lt", "gt")) if below or left[0] >= right[1] else None
    return None if answer is None else (int(answer), int(answer))
