"""Turning very large dots on multiply-adds into loops over their depth. Each sum keeps its order, and so its bits.

    %c = dot %a, %b, %acc      ->      write_shared %left, %a;  write_shared %right, %b
                                       %c = for %i ... { dot (read_shared %left[%i]), (read_shared %right[%i]), %acc }

Written out, such a dot holds thousands of operands in each thread, and the assembler takes minutes to spill them. If
the operands are too large for shared memory, they pass through it in several portions, each with a loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from headrace import ir
from headrace.ir import Block, Buffer, Builder, Dot, Kernel, Op, Remarks, Value
from headrace.layout import Swizzle
from headrace.targets import WIDEST_ACCESS, Target

ROLLED_OPERAND = "an operand of a dot on multiply-adds"
_WORD = 4  # bytes


def roll_large_dots(kernel: Kernel, target: Target, warps: int, remarks: Remarks) -> None:
    threads, tuning = warps * target.lanes, target.tuning
    sizes = {dot: prod(dot.acc.shape) * dot.a.shape[-1] // threads for dot in kernel.find(Dot) if dot.unit == "fma"}
    if sum(size * dot.acc.dtype.itemsize // _WORD for dot, size in sizes.items()) <= tuning.unrolled_multiply_adds:
        return

    def rule(b: Builder, op: Op) -> Sequence[Value] | None:
        if not isinstance(op, Dot) or sizes.get(op, 0) <= tuning.rolled_multiply_adds:
            return None
        depth, itemsize = op.a.shape[-1], _before_widening(op)[0].dtype.itemsize
        both = (prod(op.a.shape) + prod(op.b.shape)) * itemsize
        portion = min(depth, _power_of_two_within(depth * kernel.launch.limits.exchange_bytes // both))
        step = _power_of_two_within(portion * tuning.rolled_multiply_adds // sizes[op])
        step = min(max(step, _WORD // itemsize), WIDEST_ACCESS // itemsize)
        if step >= portion:
            return None
        how = f"a loop does {step} of its {depth} steps at a time, since a thread has {sizes[op]} multiply-adds"
        remarks.done(op.location, "rolled dot", how)
        return [_in_loops(b, op, portion, step)]

    ir.rewrite(kernel.body, rule)


def _power_of_two_within(most: int) -> int:
    return 1 << max(most.bit_length() - 1, 0)


def _before_widening(dot: Dot) -> list[Value]:
    """The operands, in a narrower type if both were cast from it."""
    sources = [value.op.source for value in (dot.a, dot.b) if isinstance(value.op, ir.Cast)]
    narrower = len(sources) == 2 and sources[0].dtype is sources[1].dtype and 8 <= sources[0].dtype.bits < 32
    return sources if narrower else [dot.a, dot.b]


def _in_loops(b: Builder, dot: Dot, portion: int, step: int) -> Value:
    """Both operands are handled with the depth as their last axis, and are stored one step after the other."""
    left, right = _before_widening(dot)
    *batch, outer, depth = range(len(left.shape))
    turned, itemsize = (*batch, depth, outer), left.dtype.itemsize
    tiles = left, b(ir.Permute(right, turned))
    swizzles = (
        Swizzle((depth, outer, *batch), step * itemsize, mixing=()),
        Swizzle((outer, *batch, depth), dot.b.shape[-1] * itemsize, mixing=()),
    )
    buffers = [
        b(ir.Alloc(Buffer((*tile.shape[:-1], portion), tile.dtype, swizzle), ROLLED_OPERAND))
        for tile, swizzle in zip(tiles, swizzles, strict=True)
    ]
    acc = dot.acc if dot.accumulate is None else b.select(dot.accumulate, dot.acc, 0)
    for part in range(dot.a.shape[-1] // portion):
        for buffer, tile in zip(buffers, tiles, strict=True):
            b.add(ir.WriteShared(buffer, tile, part))
        index, partial = Value(ir.Tile((), ir.I32)), Value(acc.type)
        with b.inside(Block([index, partial])) as body:
            left, right = (b.cast(_read_step(b, buffer, index, step), dot.a.dtype) for buffer in buffers)
            body.yields = [b(dot.changed(a=left, b=b(ir.Permute(right, turned)), acc=partial, accumulate=None))]
        start, stop, stride = (b.constant(bound, ir.I32) for bound in (0, portion // step, 1))
        acc = b(ir.For(start, stop, stride, (acc,), body, num_stages=1, entered=True))
    return acc


def _read_step(b: Builder, buffer: Value, index: Value, step: int) -> Value:
    piece = replace(ir.buffer_of(buffer), shape=(*buffer.shape[:-1], step))
    offset = b.binary("mul", index, prod(piece.shape) * piece.dtype.itemsize)
    return b(ir.ReadShared(b(ir.View(buffer, offset, piece))))
