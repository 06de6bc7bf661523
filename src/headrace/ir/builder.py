"""Appending ops to a block."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from headrace.ir.arithmetic import Binary, BinaryKind, Cast, Compare, Offset, Predicate, Select
from headrace.ir.control import If
from headrace.ir.core import Block, Op, OpT, Placement, Value
from headrace.ir.diagnostics import Location
from headrace.ir.tiles import Broadcast, Constant
from headrace.ir.types import DType, Shape

Arm = Sequence[Value] | Callable[[], Sequence[Value]]
"""What an arm of a branch yields, or a function that builds its ops and returns that."""


class Builder:
    """Appends ops to `ops`, stamped with the current `location`, `placement` and `partition`.

    The shorthands accept a Python number for their last operand, and repeat a scalar to fit a tile.
    """

    def __init__(self, ops: list[Op] | None = None, like: Op | None = None) -> None:
        self.ops: list[Op] = [] if ops is None else ops
        self.location: Location | None = like.location if like else None
        self.placement: Placement | None = like.placement if like else None
        self.partition: int | None = like.partition if like else None

    def add(self, op: OpT) -> OpT:
        op.location, op.placement, op.partition = op.location or self.location, self.placement, self.partition
        self.ops.append(op)
        return op

    def __call__(self, op: Op) -> Value:
        """Append an op that has one result, and give that."""
        return self.add(op).result

    def in_partition(self, partition: int | None) -> Self:
        """From here on. Gives the builder itself."""
        self.partition = partition
        return self

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer = self.ops, self.placement
        self.ops, self.placement = block.ops, None
        try:
            yield block
        finally:
            self.ops, self.placement = outer

    def constant(self, value: int | float, dtype: DType, shape: Shape = ()) -> Value:
        return self(Constant(value, dtype, shape))

    def broadcast(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self(Broadcast(value, shape))

    def cast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype is dtype else self(Cast(value, dtype))

    def binary(self, kind: BinaryKind, left: Value, right: Value | int | float) -> Value:
        return self(Binary(kind, *self._matched(left, right)))

    def compare(self, predicate: Predicate, left: Value, right: Value | int | float) -> Value:
        return self(Compare(predicate, *self._matched(left, right)))

    def offset(self, pointer: Value, offset: Value) -> Value:
        return self(Offset(*self._matched(pointer, offset)))

    def select(self, condition: Value, if_true: Value, if_false: Value | int | float) -> Value:
        if_true, if_false = self._matched(if_true, if_false)
        return self(Select(self.broadcast(condition, if_true.shape), if_true, if_false))

    def both(self, mask: Value | None, condition: Value) -> Value:
        return condition if mask is None else self.binary("and", mask, condition)

    def branch(self, condition: Value, then: Arm, otherwise: Arm = ()) -> tuple[Value, ...]:
        arms = Block(), Block()
        for arm, build in zip(arms, (then, otherwise), strict=True):
            with self.inside(arm):
                arm.yields = list(build() if callable(build) else build)
        return self.add(If(condition, *arms)).results

    def _matched(self, left: Value, right: Value | int | float) -> tuple[Value, Value]:
        if not isinstance(right, Value):
            return left, self.constant(right, left.dtype, left.shape)
        shape = left.shape or right.shape
        return self.broadcast(left, shape), self.broadcast(right, shape)


def constant_of(value: Value | None) -> int | float | None:
    """The number that fills `value`, if it is a constant."""
    return value.op.value if value is not None and isinstance(value.op, Constant) else None


def is_splat(value: Value) -> bool:
    """Whether `value` is a constant, or one scalar repeated."""
    return isinstance(value.op, Constant) or (isinstance(value.op, Broadcast) and not value.op.source.shape)
