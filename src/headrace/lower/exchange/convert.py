"""Changing a tile's layout: by selects within a thread, by shuffles within a warp, or through shared memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod

from headrace import ir
from headrace.layout import Layout, Spread, span
from headrace.layout.banks import conflict_free_offsets
from headrace.lower.context import Lowering, Rules, in_order
from headrace.lower.exchange.shared import read_tile, write_tile
from headrace.thread import Operand, Use

RULES = Rules()


@RULES.rule(ir.Convert)
def convert(cx: Lowering, op: ir.Convert) -> None:
    old, new, bits = cx.layout(op.source), cx.layout(op.result), op.source.dtype.bits
    values = cx[op.source]
    for position, bit in enumerate(new.threads):
        if bit in old.registers and not old.threads[position]:
            values, old = _trade(cx, values, old, position, bit, bits)
    if old != new and _shuffles_pay(old, new, bits):
        values = _by_shuffles(cx, values, old, new, bits)
    elif old != new:
        values = _by_memory(cx, values, old, op.result)
    cx[op.result] = values


def _with_bit(layout: Layout, position: int, bit: int) -> Layout:
    threads, lanes = (*layout.threads[:position], bit, *layout.threads[position + 1 :]), len(layout.lanes)
    return Layout(layout.shape, threads[:lanes], threads[lanes:])


def _trade(
    cx: Lowering, values: Sequence[Operand], old: Layout, position: int, bit: int, bits: int
) -> tuple[list[Operand], Layout]:
    """Make a bit of the thread's number stand for `bit`, which is in registers. What it stood for moves there."""
    b, new, evicted, upper = cx.b, _with_bit(old, position, bit), old.threads[position], cx.thread_bit(position)
    indices = span(other for other in old.packing if other != bit)
    lows, highs = ([values[old.register_of[index | half]] for index in indices] for half in (0, bit))
    width = min(bits * len(indices), 32) if bits in (8, 16) else bits  # narrow neighbours move together
    pairs = list(zip(b.repack(lows, bits, width), b.repack(highs, bits, width), strict=True))

    def chosen(pairs: Iterable[tuple[Operand, Operand]]) -> dict[int, Operand]:
        words = [b.select(upper, high, low, width) for low, high in pairs]
        return dict(zip(indices, b.repack(words, width, bits), strict=True))

    if evicted:
        sent = [b.select(upper, low, high, width) for low, high in pairs]
        others = b.shuffle(sent, width, 1 << position, xor=True)
        found = chosen((low, other) for (low, _), other in zip(pairs, others, strict=True))
        upper_halves = chosen((other, high) for (_, high), other in zip(pairs, others, strict=True))
        found |= {index | evicted: value for index, value in upper_halves.items()}
    else:
        found = chosen(pairs)
    return [found[index] for index in new.elements], new


def _trades(old: Layout, new: Layout) -> tuple[list[tuple[int, int]], Layout]:
    """The trades after which no lane of `new` needs what is in registers, and the layout that they leave."""
    trades = []
    while step := next(((i, bit) for i, bit in enumerate(new.lanes) if bit in old.registers), None):
        trades.append(step)
        old = _with_bit(old, *step)
    return trades, old


def _shuffles_pay(old: Layout, new: Layout, bits: int) -> bool:
    """A trip through memory costs about an instruction for each element, and a barrier that is worth eight words."""
    if old.warps != new.warps:
        return False
    trades, traded = _trades(old, new)
    count = len(trades) * len(old.elements) / 2 + (traded != new) * len(new.elements)
    return count <= max(len(old.elements), len(new.elements)) + 8 * 32 / max(bits, 8)


def _by_shuffles(cx: Lowering, values: Sequence[Operand], old: Layout, new: Layout, bits: int) -> Sequence[Operand]:
    for position, bit in _trades(old, new)[0]:
        values, old = _trade(cx, values, old, position, bit, bits)
    if old == new:
        return values
    lane_of = {bit: 1 << i for i, bit in enumerate(old.lanes) if bit}
    own, found = cx.linear([lane_of.get(bit, 0) for bit in new.lanes]), dict[int, Operand]()
    from_lanes = [bit for bit in new.registers if bit in lane_of]
    for index, lane in zip(span(from_lanes), span(lane_of[bit] for bit in from_lanes), strict=True):
        moved = cx.b.shuffle(values, bits, cx.b.xor(own, lane))
        found.update(zip((index | element for element in old.elements), moved, strict=True))
    return [found[index] for index in new.elements]


def _round_bits(cx: Lowering, old: Layout, new: Layout, itemsize: int) -> list[int]:
    """The index bits that tell the rounds of a large tile apart. They are all in the reader's registers.

    Those that are in the writer's too cost only barriers. With any other, some writers sit each round out and keep
    their registers meanwhile, so that is done only once memory is short. It can leave as little as an element a thread.
    """
    shared = [bit for bit in new.registers if bit in old.registers]
    others = [bit for bit in new.packing if bit not in shared] if cx.is_short_of_memory else []
    others.sort(key=lambda bit: (bit not in new.vector, bit in old.warps))
    best_first = [*others, *shared][::-1]
    return best_first[: cx.halvings(prod(old.shape) * itemsize)]


def _by_memory(cx: Lowering, values: Sequence[Operand], old: Layout, result: ir.Value) -> Sequence[Operand]:
    new, bits, itemsize = cx.layout(result), result.dtype.bits, result.dtype.itemsize
    fixed = _round_bits(cx, old, new, itemsize)
    writer, reader = old.sliced(fixed), new.sliced(fixed)
    stores_matrices = cx.target.stmatrix and all(writer.lanes)
    offsets = conflict_free_offsets(
        writer, reader, itemsize, stores_matrices and bits >= 8, cx.machine.matrix_loads and bits >= 8
    )
    region = cx.scratch(prod(reader.shape) * itemsize, f"changing the layout of a tile of {list(old.shape)}", 128)
    base, found = cx.b.address(region), dict[int, Operand]()
    for chosen in span(fixed):
        cx.b.touch(region, Use.WRITE)
        write_tile(cx, base, offsets, old, bits, values, fixed, chosen)
        cx.b.touch(region, Use.READ)
        part = read_tile(cx, base, offsets, reader, bits, () if fixed else cx.order(result))
        found.update(zip(Spread.of(new).registers_in(fixed, chosen), part, strict=True))
    return in_order(found)
