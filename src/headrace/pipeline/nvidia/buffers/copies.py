"""One load as an asynchronous copy: whether it can be one, the buffer that it needs, the copy, and reading it back."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from math import prod

from headrace import ir
from headrace.ir import Buffer, Builder, Op, Value
from headrace.layout import Swizzle
from headrace.pipeline.nvidia.buffers.tensor_maps import Boxing, buffer_for_box
from headrace.targets import Target


def can_copy_asynchronously(load: Op) -> bool:
    if isinstance(load, ir.Load):
        return load.vector is not None and load.vector.width * load.result.dtype.itemsize >= 4
    return isinstance(load, ir.LoadBox)


def is_copied(load: Op, target: Target) -> bool:
    """Whether a load that runs ahead waits in shared memory, and not in registers."""
    return target.async_copy and can_copy_asynchronously(load)


def buffer_for_load(load: ir.Load | ir.LoadBox, swizzled: bool = True) -> Buffer:
    shape, dtype = load.result.shape, load.result.dtype
    if isinstance(load, ir.LoadBox):
        return buffer_for_box(shape, dtype)
    assert load.vector is not None
    swizzle = Swizzle.widest(shape, dtype.itemsize, load.vector.axis)
    if not swizzled or len(shape) == 1:
        swizzle = replace(swizzle, width=shape[load.vector.axis] * dtype.itemsize)
    return Buffer(shape, dtype, swizzle)


def unswizzled_buffer(load: ir.Load | ir.LoadBox) -> Buffer:
    """One that has whole rows, one after the other."""
    buffer = buffer_for_load(load)
    order = buffer.swizzle.order
    return replace(buffer, swizzle=Swizzle(order, buffer.shape[order[0]] * buffer.dtype.itemsize, mixing=()))


def box_bytes(loads: Iterable[ir.LoadBox]) -> int:
    return sum(prod(load.shape) * load.result.dtype.itemsize for load in loads)


def box_copy(load: ir.LoadBox, view: Value, address: Value, boxing: Boxing, mbarriers: Value, slot: Value) -> Op:
    """The TMA copy that does `load`, by the tensor map at `address`."""
    copy = ir.TmaLoad(view, address, load.origin, mbarriers, slot, load.shape, boxing.box, load.base)
    copy.later = load.later
    if sum(side > 1 for side in load.shape[:-1]) == 1 and not load.later and not load.rows:
        copy.height = load.extents[ir.row_axis(load.shape)]
    return copy.changed(when=load.when, rows=load.rows, eviction=load.eviction, check_start=load.check_start)


def pointer_copy(load: ir.Load, view: Value) -> Op:
    return ir.CopyAsync(view, load.pointer, load.mask, None, load.eviction, load.vector, wild=load.wild)


def loaded_tile(b: Builder, load: ir.Load | ir.LoadBox, view: Value) -> Value:
    """What `load` gives, read from the buffer that it was copied to."""
    if isinstance(load, ir.LoadBox) and load.when is not None:
        nothing = b.constant(0, view.dtype, view.shape)
        (tile,) = b.branch(load.when, lambda: [b(ir.ReadShared(view))], [nothing])
    else:
        tile = b(ir.ReadShared(view))
    if isinstance(load, ir.Load) and load.mask is not None and load.other is not None:
        tile = b.select(load.mask, tile, load.other)
    if tile.shape != load.result.shape:
        tile = b(ir.Reshape(tile, load.result.shape))
    tile.name = load.result.name
    return tile
