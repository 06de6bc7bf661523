"""Ops that make or rearrange tiles. With layouts chosen to match, they only rename registers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from headrace import ir
from headrace.layout import Layout, bits_of, span
from headrace.layout.distributed import collapsed_bits, permuted_bits
from headrace.lower.context import Lowering, Rules
from headrace.thread import Operand

RULES = Rules()

_GRID_BITS = (31, 16, 16)


def renamed(values: Sequence[Operand], old: Layout, new: Layout, old_bit: Mapping[int, int]) -> list[Operand]:
    """The registers of `new`, whose index bits are `old_bit` of `old`'s; those that it lacks are repeats."""
    return [values[old.register_of[index]] for index in span(old_bit.get(bit, 0) for bit in new.registers)]


@RULES.rule(ir.ProgramId, ir.NumPrograms)
def grid(cx: Lowering, op: ir.ProgramId | ir.NumPrograms) -> None:
    cx[op.result] = [cx.b.special(op.mnemonic, op.axis, 32, (1 << _GRID_BITS[op.axis]) - 1)]


@RULES.rule(ir.CtaId, ir.NumCtas)
def blocks(cx: Lowering, op: ir.CtaId | ir.NumCtas) -> None:
    cx[op.result] = [cx.b.special(op.mnemonic, op.axis, 32, (1 << 16) - 1)]


@RULES.rule(ir.Arange)
def arange(cx: Lowering, op: ir.Arange) -> None:
    indices = cx.mapped(cx.layout(op.result), {bit: bit for bit in bits_of(op.size - 1)})
    cx[op.result] = [cx.b.add(index, op.start % (1 << 32)) for index in indices]


@RULES.rule(ir.Broadcast)
def broadcast(cx: Lowering, op: ir.Broadcast) -> None:
    old_bit = collapsed_bits(op.shape, op.source.shape)
    cx[op.result] = renamed(cx[op.source], cx.layout(op.source), cx.layout(op.result), old_bit)


@RULES.rule(ir.Reshape, ir.Copy)
def reshape(cx: Lowering, op: ir.Reshape | ir.Copy) -> None:
    cx[op.result] = cx[op.source]


@RULES.rule(ir.Permute)
def permute(cx: Lowering, op: ir.Permute) -> None:
    old_bit = {new: old for old, new in permuted_bits(op.source.shape, op.order).items()}
    cx[op.result] = renamed(cx[op.source], cx.layout(op.source), cx.layout(op.result), old_bit)


@RULES.rule(ir.Join)
def join(cx: Lowering, op: ir.Join) -> None:
    layout, pairs = cx.layout(op.result), list(zip(cx[op.left], cx[op.right], strict=True))
    if 1 in layout.registers:
        cx[op.result] = [value for pair in pairs for value in pair]
    else:
        is_right = cx.thread_bit(layout.threads.index(1))
        cx[op.result] = [cx.b.select(is_right, right, left, op.left.dtype.bits) for left, right in pairs]


@RULES.rule(ir.Split)
def split(cx: Lowering, op: ir.Split) -> None:
    for half, result in enumerate(op.results):
        cx[result] = cx[op.source][half::2]
