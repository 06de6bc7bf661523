"""Rewriting an op so that it makes one of several equal slices of its tile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from headrace.ir.builder import Builder
from headrace.ir.control import Hint
from headrace.ir.core import Op, Value
from headrace.ir.memory import Access, LoadBox, StoreBox, Vector
from headrace.ir.tiles import Arange, Broadcast, Constant, Reshape
from headrace.ir.tmem import AllocTmem
from headrace.ir.types import Shape


def add_slice(b: Builder, op: Op, axis: int, count: int, start: Callable[[int], Value]) -> Sequence[Value]:
    """Add `op`, whose operands are slices already. `start` gives where a slice of some length begins."""
    if isinstance(op, Arange):
        size = op.size // count
        return [b.binary("add", b(Arange(op.start, size)), start(size))]
    if isinstance(op, Hint) and op.multiple_of:
        # A slice may start inside a contiguous group, and is then aligned only to its own length.
        unit = op.source.dtype.pointee.itemsize if op.source.dtype.pointee else 1
        op.multiple_of = with_item(op.multiple_of, axis, min(op.multiple_of[axis], op.source.shape[axis] * unit))
    if isinstance(op, Access) and op.vector and op.vector.axis == axis:
        side = op.pointer.shape[axis]
        op.vector = Vector(axis, min(op.vector.width, side), min(op.vector.run, side))
    if isinstance(op, Constant | Broadcast | Reshape | LoadBox):
        op.shape = sliced(op.shape, axis, count)
    if isinstance(op, AllocTmem):
        op.type = replace(op.type, shape=sliced(op.type.shape, axis, count))
    if isinstance(op, LoadBox | StoreBox) and (axis or op.rows is None):
        side = (op.shape if isinstance(op, LoadBox) else op.value.shape)[axis]
        op.origin = with_item(op.origin, axis, b.binary("add", op.origin[axis], start(side)))
    return b.add(op.changed()).results


def sliced(shape: Shape, axis: int | None, count: int) -> Shape:
    return shape if axis is None else with_item(shape, axis, shape[axis] // count)


def with_item(items: tuple[Any, ...], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])
