"""Tensor cores: `mma.sync`, which one warp runs on registers, and `wgmma`, which four run asynchronously."""

from __future__ import annotations

from collections.abc import Sequence

from headrace import ir
from headrace.analysis.pressure import wgmma_registers
from headrace.backends.nvidia.accesses.memory import vector_operand
from headrace.backends.nvidia.tensor_cores.fragments import Fragments, Words
from headrace.backends.nvidia.tensor_cores.scaled import scaled_mma_sync
from headrace.layout import axis_bits, combine, log2
from headrace.lower.context import Lowering, Rules, View
from headrace.lower.ops.dots import scalar_dot
from headrace.thread import Operand, ThreadBuilder, Use

RULES = Rules()

_SWIZZLE_CODES = {16: 0, 128: 1, 64: 2, 32: 3}


@RULES.rule(ir.Dot, ir.StartWgmma)
def dot(cx: Lowering, op: ir.Dot) -> None:
    by_warps = scaled_mma_sync if op.scales else _mma_sync
    {"fma": scalar_dot, "mma_sync": by_warps, "wgmma": _wgmma}[op.unit or "fma"](cx, op)


def _mma_sync(cx: Lowering, op: ir.Dot) -> None:
    b, fragments = cx.b, Fragments(cx, op)
    multiply = _whole_fragments if cx.target.warp_mma_bytes == 32 else _half_fragments
    acc, tiles = fragments.starting_accumulator(), fragments.instruction_tiles()
    for depth in range(0, fragments.depth, fragments.step):
        for tile in tiles:
            left, right = fragments.a_words(tile[0], depth), fragments.b_words(tile[0], depth)
            addends = [b.register(acc[index], 32) for index in tile]
            acc.update(zip(tile, multiply(fragments, left, right, addends), strict=True))
    cx[op.result] = list(acc.values())


def _whole_fragments(fragments: Fragments, left: Words, right: Words, acc: Words) -> Words:
    return fragments.instruction(f"m16n8k{fragments.step}", left, right, acc)


def _half_fragments(fragments: Fragments, left: Words, right: Words, acc: Words) -> Words:
    """Turing takes half the depth at a time, and of bytes also half the rows."""
    depth = fragments.step // 2
    for (upper, lower), word in zip((left[:2], left[2:]), right, strict=True):
        if fragments.bits == 16:
            acc = fragments.instruction(f"m16n8k{depth}", [upper, lower], [word], acc)
        else:
            above = fragments.instruction(f"m8n8k{depth}", [upper], [word], acc[:2])
            acc = [*above, *fragments.instruction(f"m8n8k{depth}", [lower], [word], acc[2:])]
    return acc


class SharedOperand:
    """Makes the descriptors by which `wgmma` finds an operand in shared memory."""

    def __init__(self, cx: Lowering, view: View, depth_axis: int, warpgroups: Sequence[int]) -> None:
        b, buffer = cx.b, view.type
        width, self.b = buffer.swizzle.width, b
        self.transposed = buffer.swizzle.order[0] != depth_axis
        self.offsets = buffer.swizzle.plain_offsets(buffer.shape, buffer.dtype.itemsize)
        own = cx.linear([0, 0, *(self.offsets.get(bit, 0) >> 4 for bit in warpgroups)], cx.warp)
        along, across = (axis_bits(buffer.shape, axis) for axis in buffer.swizzle.order)
        beyond = along[log2(width // buffer.dtype.itemsize) :]
        next_slab = self.offsets[beyond[0]] if beyond else buffer.shape[depth_axis] * width
        next_rows = self.offsets[across[3]] if across[3:] else 8 * width
        if width == 16:  # with no swizzle, the first is always the step in depth
            leading, stride = (next_rows, next_slab) if self.transposed else (next_slab, next_rows)
        else:
            leading, stride = next_slab if self.transposed else 16, next_rows
        # In a cluster, the high bits of an address hold the block's rank, which must not reach the descriptor.
        address = b.shr(b.and_(view.address, 0x3FFFF), 4)
        self.low = b.add(b.add(address, own), (leading >> 4 & 0x3FFF) << 16)
        self.high = stride >> 4 | _SWIZZLE_CODES[width] << 30
        b.touch(view.region, Use.ASYNC_READ)

    def at(self, index: int) -> Operand:
        offset = combine([self.offsets[1 << i] for i in range(index.bit_length())], index)
        return self.b.pair(self.b.add(self.low, offset >> 4), self.high, 32)


def _without_repeats(b: ThreadBuilder, words: Words) -> Words:
    """Each in a register of its own. If a `wgmma` names a constant's register twice, ptxas 13.5 makes the copy just
    before the fence, and an earlier instruction with the same vector, such as a `stmatrix`, reads it unwritten."""
    return [
        b.pure("move", ir.U32, (word,), (32,), detail=place)[0] if word in words[:place] else word
        for place, word in enumerate(words)
    ]


def _wgmma(cx: Lowering, op: ir.Dot) -> None:
    b, fragments = cx.b, Fragments(cx, op)
    warpgroups = fragments.layout.warps[2:]
    right = SharedOperand(cx, cx.views[op.b], 0, [fragments.index_in_b(bit, 0) for bit in warpgroups])
    left = None
    if not op.a.is_tile:
        left = SharedOperand(cx, cx.views[op.a], 1, [fragments.index_in_a(bit, 0) for bit in warpgroups])
    wide = list(fragments.layout.leading(fragments.columns[3:8]))
    room = min(cx.machine.options.maxnreg or cx.target.registers, cx.target.registers // (cx.warps * cx.target.lanes))
    while wide and wgmma_registers(8 << len(wide), cx.target) > room:
        wide.pop()
    per_word = 32 // op.acc.dtype.bits  # a word of accumulators goes by the index of its first
    tiles = [tile[::per_word] for tile in fragments.instruction_tiles(*wide)]
    elements = fragments.layout.elements[::per_word]
    count, words = len(tiles[0]), 1 if left else 4
    scales = ", 1, 1" * op.a.dtype.is_float
    transposes = "".join(f", {int(side.transposed)}" for side in (left, right) if side and fragments.bits == 16)
    shape = f"m64n{2 * count * per_word}k{fragments.step}"
    text = (
        f"wgmma.mma_async.sync.aligned.{shape}.{fragments.types} {vector_operand(0, count)}, "
        f"{vector_operand(count, words)}, ${count + words}, ${count + words + 1}{scales}{transposes};"
    )

    def a_words(result: int, depth: int) -> Words:
        return _without_repeats(b, fragments.a_words(result, depth))

    def multiply(depths: Sequence[int], start: dict[int, Operand] | None, keep: Operand) -> dict[int, Operand]:
        """One group of instructions. All their registers are in place before the fence, as ptxas demands."""
        steps = []
        for depth in depths:
            for tile in tiles:
                a = [left.at(fragments.index_in_a(tile[0], depth))] if left else a_words(tile[0], depth)
                steps.append(
                    (tile, [*a, right.at(fragments.index_in_b(tile[0], depth)), keep if depth == depths[0] else 1])
                )
        old = start or {}
        fenced = b.asm("wgmma.fence.sync.aligned;", list(old.values()), [32] * len(old), tied=len(old))
        acc = dict(zip(old, fenced, strict=True))
        for tile, operands in steps:
            tied = [acc[index] for index in tile if index in acc]
            acc.update(zip(tile, b.asm(text, tied + operands, [32] * count, tied=len(tied)), strict=True))
        b.asm("wgmma.commit_group.sync.aligned;")
        return acc

    depths = range(0, fragments.depth, fragments.step)
    if op.imprecise_run is None:
        keep = 0 if all(value == 0 for value in cx[op.acc]) else cx.scalar(op.accumulate) if op.accumulate else 1
        start = dict(zip(elements, b.repack(cx[op.acc], op.acc.dtype.bits, 32), strict=True))
        acc = multiply(depths, start if keep != 0 else None, keep)
    else:
        acc, run = fragments.starting_accumulator(), max(op.imprecise_run // fragments.step, 1)
        for first in range(0, len(depths), run):
            partial = multiply(depths[first : first + run], None, 0)
            b.asm("wgmma.wait_group.sync.aligned 0;")
            acc = {index: b.compute("add", ir.F32, total, partial[index]) for index, total in acc.items()}
    cx[op.result] = b.repack([acc[index] for index in elements], 32, op.acc.dtype.bits)


@RULES.rule(ir.WaitWgmma)
def wait_wgmma(cx: Lowering, op: ir.WaitWgmma) -> None:
    cx.b.asm(f"wgmma.wait_group.sync.aligned {op.pending};")
    for buffer in op.buffers:
        cx.b.touch(cx.views[buffer].region, Use.READ_DONE)
