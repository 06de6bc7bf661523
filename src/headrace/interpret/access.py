"""Loads, stores and atomics, by pointers and by boxes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from headrace import ir
from headrace.interpret import ramps
from headrace.interpret.arithmetic import binary
from headrace.interpret.memory import Memory
from headrace.interpret.numbers import bits, flush, held_as, number
from headrace.interpret.ramps import Ramp, dense
from headrace.interpret.rules import Array, Function, Launch, as_held, rule
from headrace.simulate.errors import MisalignedError

Positions = tuple[Array, ...]


_FEWEST_IN_ROWS = 8  # elements, below which a row is no quicker to copy than they are one by one


class _Rows(NamedTuple):
    """An access as a choice of the rows of a matrix. In the tile, those are the `live` ones, from column `first` on."""

    matrix: np.ndarray
    chosen: np.ndarray
    axis: int
    live: Array  # a mask, or an ellipsis for all
    first: int
    shape: ir.Shape  # of the tile, with `axis` last

    @property
    def place(self) -> tuple[Any, slice]:
        return self.live, slice(self.first, self.first + self.matrix.shape[1])


def _in_rows(
    memory: Memory, pointers: Array, mask: Array | None, shape: ir.Shape, dtype: np.dtype, writing: bool
) -> _Rows | None:
    """The quick form of an access of this `shape`, if its pointers step evenly along an axis and its mask is a box."""
    if pointers.__class__ is not Ramp:
        return None
    rank, start = len(pointers.steps), pointers.start
    even = [
        (step, axis - rank)
        for axis, step in enumerate(pointers.steps)
        if step > 0 and pointers.sides[axis] >= _FEWEST_IN_ROWS and not (start.ndim and start.shape[axis - rank] > 1)
    ]
    if not even:
        return None
    step, axis = min(even)
    side, live, first = shape[axis], cast(Array, ...), 0
    starts = _fitted(pointers.without(axis + rank), shape, axis, 1)[..., 0]
    count, shape = side, (*starts.shape, side)
    if mask is not None:
        mask = np.array(mask, ndmin=len(shape), copy=None).swapaxes(axis, -1)
        live = mask.any(axis=-1)
        if mask.shape[-1] > 1:
            columns = mask.any(axis=tuple(range(mask.ndim - 1)))
            first, count = int(columns.argmax()), int(np.count_nonzero(columns))
            if np.count_nonzero(mask[..., first : first + count]) != count * np.count_nonzero(live):
                return None
        live = ... if live.all() else np.broadcast_to(live, starts.shape)
    found = memory.rows(starts[live] + np.uint64(first * step), step, count, dtype, writing)
    return _Rows(*found, axis, live, first, shape) if found else None


def _fitted(held: Array, shape: ir.Shape, axis: int, side: int) -> Array:
    """Broadcast to `shape`, but to `side` along `axis`, which changes places with the last."""
    sides = list(shape)
    sides[axis] = side
    return _spread(held, tuple(sides)).swapaxes(axis, -1)


def _spread(held: Array, shape: ir.Shape) -> Array:
    return held if held.shape == shape else np.broadcast_to(held, shape)


def _shape_of(*operands: Array | None) -> ir.Shape:
    """What they broadcast to."""
    shapes = {operand.shape for operand in operands if operand is not None and operand.__class__ is not Ramp}
    shapes.update(*[(operand.start.shape, operand.sides) for operand in operands if operand.__class__ is Ramp])
    shapes.discard(())
    return np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())


def _read(memory: Memory, pointers: Array, mask: Array | None, other: Array) -> Array:
    if mask is not None and mask.all():
        mask = None
    elif mask is not None and not mask.any():
        return other
    shape = _shape_of(pointers) if mask is None else _shape_of(pointers, mask, other)
    if rows := _in_rows(memory, pointers, mask, shape, other.dtype, writing=False):
        if mask is None:
            return (
                rows.matrix[rows.chosen].swapaxes(rows.axis, -1)
                if rows.chosen.ndim
                else rows.matrix[rows.chosen].copy()
            )
        tile = np.empty(rows.shape, other.dtype)
        tile.swapaxes(rows.axis, -1)[...] = other
        tile[rows.place] = rows.matrix[rows.chosen]
        return tile.swapaxes(rows.axis, -1)
    if mask is None:
        return memory.read(dense(pointers), other.dtype)
    tile, mask = np.array(_spread(other, shape)), _spread(mask, shape)
    tile[mask] = memory.read(_spread(dense(pointers), shape)[mask], other.dtype)
    return tile


def _write(memory: Memory, pointers: Array, mask: Array | None, values: Array) -> None:
    if mask is not None and mask.all():
        mask = None
    elif mask is not None and not mask.any():
        return
    shape = _shape_of(pointers, mask, values)
    values = _spread(values, shape)
    if rows := _in_rows(memory, pointers, mask, shape, values.dtype, writing=True):
        rows.matrix[rows.chosen] = values.swapaxes(rows.axis, -1)[rows.place]
    elif mask is None:
        memory.write(_spread(dense(pointers), shape), values)
    else:
        mask = _spread(mask, shape)
        memory.write(_spread(dense(pointers), shape)[mask], values[mask])


def _update(
    launch: Launch, tile: ir.Shape, change: Function, pointers: Array, mask: Array | None, *operands: Array
) -> Array:
    """Replace each element of memory by `change(old, *operands)`, in row-major order, and give the old values."""
    memory, shape = launch.memory, launch.batch + tile  # each program has its effect, even if all are alike
    addresses, *flat = (_spread(dense(held), shape).ravel() for held in (pointers, *operands))
    mask = None if mask is None else _spread(mask, shape)
    olds, version = np.zeros_like(flat[0]), memory.version
    changed = False
    for group in _without_repeats(addresses, np.arange(addresses.size) if mask is None else np.flatnonzero(mask)):
        old = olds[group] = memory.read(addresses[group], olds.dtype)
        new = change(old, *(operand[group] for operand in flat))
        memory.write(addresses[group], new)
        changed = changed or new.tobytes() != old.tobytes()
    memory.version = version + changed  # a failed attempt to take a lock wakes nobody
    return olds.reshape(shape)


def _without_repeats(addresses: np.ndarray, chosen: np.ndarray) -> Iterator[np.ndarray]:
    """The `chosen` elements in groups: the first to name each address, then the second, and so on."""
    chosen = chosen[addresses[chosen].argsort(kind="stable")]
    ordered = addresses[chosen]
    turn = np.arange(chosen.size) - ordered.searchsorted(ordered)
    yield from np.split(chosen[turn.argsort(kind="stable")], np.bincount(turn).cumsum()[:-1])


def _change(kind: str, dtype: ir.DType) -> Function:
    if kind in ("exchange", "store"):
        return lambda old, value: value
    if kind == "cas":
        return lambda old, value, expected: np.where(bits(old) == bits(expected), value, old)
    if kind == "add" and dtype is ir.F32:  # the one atomic that does not keep subnormal numbers
        return lambda old, value: flush(flush(old) + flush(value))
    return binary(kind, dtype)


as_held(ir.Load, ir.Store)


@rule.register
def _load(op: ir.Load, launch: Launch) -> Function:
    zero = np.zeros((), held_as(op.result.dtype))
    return lambda pointers, mask, other: _read(launch.memory, pointers, mask, zero if other is None else dense(other))


@rule.register
def _store(op: ir.Store, launch: Launch) -> Function:
    return lambda pointers, values, mask: _write(launch.memory, pointers, mask, dense(values))


@rule.register
def _atomic(op: ir.Atomic, launch: Launch) -> Function:
    if op.kind == "load":
        zero = np.zeros((), held_as(op.result.dtype))
        return lambda pointers, _, mask, __: _read(launch.memory, pointers, mask, zero)
    change = _change(op.kind, op.value.dtype)

    def atomic(pointers: Array, values: Array, mask: Array | None, expected: Array | None) -> Array:
        operands = [values] if expected is None else [values, expected]
        return _update(launch, op.value.shape, change, pointers, mask, *operands)

    return atomic


@rule.register
def _barrier(op: ir.Barrier, launch: Launch) -> Function:
    """One op finishes before the next begins, so everything is in order already."""
    return lambda: None


def _box(
    tile: ir.Type, base: Array, extents: Positions, strides: Positions, origin: Positions, rows: Array | None
) -> tuple[Array, Array]:
    """The pointers to a box's elements, and which of them are inside the tensor."""
    itemsize = tile.dtype.itemsize
    if (base % 16).any() or any((stride * itemsize % 16).any() for stride in strides[:-1]):
        first, *sizes = (int(held.flat[0]) for held in (base, *(stride * itemsize for stride in strides)))
        raise MisalignedError(
            f"uses a descriptor whose base ({first:#x}) and strides ({sizes} "
            "bytes) must be multiples of 16 bytes, except for the last stride"
        )
    rank = len(tile.shape)

    def lifted(scalar: Array) -> Array:
        return scalar.reshape(-1, *[1] * rank) if scalar.ndim else scalar

    pointers, inside = lifted(base), np.True_
    for axis, (extent, stride, start) in enumerate(zip(extents, strides, origin, strict=True)):
        sides = tuple(side if at == axis else 1 for at, side in enumerate(tile.shape))
        index: Array = Ramp(np.int64(0), tuple(int(side > 1) for side in sides), sides)
        if axis == 0 and rows is not None:
            index = rows.astype(np.int64)[..., None]
        position = ramps.add(index, lifted(start).astype(np.int64))
        offsets = ramps.converted(ramps.multiply(position, lifted(stride) * itemsize), held_as(ir.U64))
        pointers, inside = (
            ramps.add(pointers, offsets),
            inside & (dense(position) >= 0) & (dense(position) < lifted(extent)),
        )
    return pointers, inside


@rule.register
def _load_box(op: ir.LoadBox, launch: Launch) -> Function:
    tile = op.result.type
    padding = number(math.nan if op.pad_nan and tile.dtype.is_float else 0, tile.dtype)

    run, rank = ir.Tile(op.run_shape, tile.dtype), len(op.shape)

    def load(
        base: Array,
        extents: Positions,
        strides: Positions,
        origin: Positions,
        rows: Array,
        when: Array,
        later: Positions,
    ) -> Array:
        if when is not None and not when:
            return padding
        origins = [origin, *(later[start : start + rank] for start in range(0, len(later), rank))]
        runs = [_read(launch.memory, *_box(run, base, extents, strides, at, rows), padding) for at in origins]
        return np.stack([np.broadcast_to(each, run.shape) for each in runs]).reshape(tile.shape) if later else runs[0]

    return load


@rule.register
def _store_box(op: ir.StoreBox, launch: Launch) -> Function:
    def store(base: Array, extents: Positions, strides: Positions, origin: Positions, tile: Array, rows: Array) -> None:
        pointers, inside = _box(op.value.type, base, extents, strides, origin, rows)
        if op.reduce:
            _update(launch, op.value.shape, _change(op.reduce, op.value.dtype), pointers, inside, tile)
        else:
            _write(launch.memory, pointers, inside, tile)

    return store
