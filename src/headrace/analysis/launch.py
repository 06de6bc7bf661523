"""Integers that follow from a launch's arguments and grid, so that the launcher can compute or bound them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from headrace import ir
from headrace.analysis.guards import Guards
from headrace.analysis.polynomial import Polynomial
from headrace.analysis.ranges import Ranges
from headrace.ir import Kernel, Value
from headrace.ir.intervals import bounds, limits
from headrace.ir.plan import Expression, Within

DIVISOR = 16  # a launcher promises it of each integer that it divides, so the others are `ragged`
_LARGEST = 400  # nodes; an expression is a tree, so shared operands could make one grow without bound
_VARYING = ("program", "either", "index")

_Sized = tuple[Expression, int]  # with the number of its nodes


@dataclass(frozen=True)
class Fits:
    """A condition that only the running kernel can test: that `start + steps` nowhere leaves the range of `dtype`."""

    start: Polynomial  # a scalar of that type
    steps: Polynomial  # what each element adds, which is nothing for the first
    dtype: ir.DType


Condition = Within | Fits


class LaunchExpressions:
    def __init__(self, kernel: Kernel, given: Mapping[Value, Expression] | None = None) -> None:
        self._kernel = kernel
        self._loops = {loop.index: loop for loop in kernel.find(ir.For)}
        self._known: dict[Value, _Sized | None] = {
            param: (("param", i), 1) for i, param in enumerate(kernel.params) if not param.dtype.is_float
        }
        self._known |= {value: (expression, 1) for value, expression in (given or {}).items()}
        promised = {op.subject for op in kernel.body.ops if isinstance(op, ir.Promise)}
        self.ragged = [param for param in kernel.params if param.dtype.is_integer and param not in promised]

    @cached_property
    def ranges(self) -> Ranges:
        return Ranges(self._kernel)

    def covering(self, value: Value) -> Expression | None:
        """An expression that takes every value that any element of `value` takes, in any program."""
        found = self._sized(value, 0)
        return found[0] if found else None

    def exact(self, value: Value) -> Expression | None:
        """An expression for a scalar that is the same throughout a launch."""
        expression = self.covering(value)
        return expression if expression and _is_fixed(expression) else None

    def is_natural(self, value: Value, guards: Guards) -> bool:
        """Whether `value` is never negative, by its type or under a guard."""
        if self.ranges[value][0] >= 0:
            return True
        expression = self.covering(value)
        needed = None if expression is None else unproved([Within(expression, 0, limits(value.dtype)[1])])
        return needed is not None and guards.assume(*needed)

    def _sized(self, value: Value, depth: int) -> _Sized | None:
        if value not in self._known:
            self._known[value] = None if value.dtype.is_float or depth > 100 else self._derive(value, depth + 1)
        return self._known[value]

    def _derive(self, value: Value, depth: int) -> _Sized | None:
        name = "u64" if value.dtype.pointee else value.dtype.name

        def node(kind: str, *operands: Value) -> _Sized | None:
            parts = [part for operand in operands if (part := self._sized(operand, depth))]
            size = 1 + sum(part[1] for part in parts)
            if len(parts) < len(operands) or size > _LARGEST:
                return None
            return (kind, name, *(part[0] for part in parts)), size

        match op := value.op:
            case None if loop := self._loops.get(value):
                return node("index", loop.start, loop.stop, loop.step)
            case ir.Constant():
                return ("constant", op.value), 1
            case ir.CtaRank():
                return ("either", name, ("constant", 0), ("constant", op.ctas - 1)), 3
            case ir.ProgramId():
                return ("program", op.axis), 1
            case ir.NumPrograms():
                return ("grid", op.axis), 1
            case ir.Arange():
                return ("either", name, ("constant", op.start), ("constant", op.start + op.size - 1)), 3
            case ir.Broadcast() | ir.Reshape() | ir.Permute() | ir.Copy() | ir.Hint():
                return self._sized(op.source, depth)
            case ir.Binary(kind="add" | "sub" | "mul" | "div" | "rem" | "min" | "max"):
                return node(op.kind, op.left, op.right)
            case ir.Cast() | ir.Bitcast() if value.dtype is not ir.I1:
                return node("cast", op.source)
            case ir.Select():
                return node("either", op.if_true, op.if_false)
            case ir.Offset() if parts := node("add", op.pointer, op.offset):
                _, _, pointer, offset = parts[0]
                step = ("constant", ir.pointee_of(value).itemsize)
                return ("add", name, pointer, ("mul", "i64", ("cast", "i64", offset), step)), parts[1] + 3
        return None


def _mentions(expression: Expression, kinds: tuple[str, ...]) -> bool:
    return expression[0] in kinds or any(isinstance(part, tuple) and _mentions(part, kinds) for part in expression)


def _is_fixed(expression: Expression) -> bool:
    return not _mentions(expression, _VARYING)


def unproved(conditions: Iterable[Condition]) -> list[Within] | None:
    """The conditions that only a launch can decide, or None if another is false whatever the launch, or beyond it."""
    remaining = []
    for condition in dict.fromkeys(conditions):
        if isinstance(condition, Fits):
            return None
        if _mentions(condition.expression, ("param", "grid", "program")):
            remaining.append(condition)
        else:
            least, most = bounds(condition.expression, (), ())
            if least < condition.low or most > condition.high:
                return None
    return remaining
