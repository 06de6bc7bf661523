"""`ldmatrix` and `stmatrix`: a warp moves up to four matrices of eight 16-byte rows, each row from anywhere.

Four neighbouring lanes hold one row, a word each. Transposed, which takes 16-bit elements, they hold one column.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from headrace.backends.nvidia.memory import braced_operands
from headrace.layout import Layout, log2
from headrace.lower.context import Lowering
from headrace.lower.shared import addresses
from headrace.targets import Target
from headrace.thread import Kind, Operand
from headrace.thread.integers import split

Bits = tuple[int, ...]


def _word_bits(layout: Layout, bits: int) -> Bits:
    """The index bits that should vary within a register: those just below the first lane's, as in a dot's operands."""
    count = log2(32 // bits)
    natural = tuple(layout.lanes[0] >> (count - i) for i in range(count))
    return natural if all(bit in layout.registers for bit in natural) else layout.registers[:count]


def matrix_rows(target: Target, layout: Layout, bits: int, storing: bool) -> list[tuple[Bits, Bits]]:
    """The plain form, then the transposed: for each, the index bits along a row and those that count the rows."""
    if not 8 <= bits <= 32 or len(layout.elements) * bits < 32:
        return []
    if storing and (not target.matrix_stores or not all(layout.lanes)):
        return []
    across, down = (*_word_bits(layout, bits), *layout.lanes[:2]), layout.lanes[2:]
    forms = [(across, down), (down, across)] if bits == 16 else [(across, down)]
    return [form for form in forms if all(form[0])]


def _are_rows(along: Bits, offsets: Mapping[int, int], bits: int) -> bool:
    """Whether the elements that differ in the index bits `along` lie side by side, in aligned pieces of 16 bytes."""
    contiguous = all(offsets[bit] == bits // 8 << i for i, bit in enumerate(along))
    return contiguous and all(offset % 16 == 0 for bit, offset in offsets.items() if bit not in along)


def move_matrices(
    cx: Lowering, base: Operand, offsets: Mapping[int, int], layout: Layout, bits: int, values: Sequence[Operand] | None
) -> list[Operand] | None:
    forms = matrix_rows(cx.target, layout, bits, values is not None)
    fitting = [(along, rows) for along, rows in forms if _are_rows(along, offsets, bits)]
    if not fitting:
        return None
    along, rows = fitting[0]
    b, word = cx.b, _word_bits(layout, bits)
    matrices = [bit for bit in layout.registers if bit not in word][:2]
    count, groups = 1 << len(matrices), layout.groups((*word, *matrices))
    form = f"sync.aligned.m8n8.x{count}{'.trans' * (along == layout.lanes[2:])}.shared.b16"
    found: dict[int, Operand] = {}
    starts = addresses(cx, base, offsets, layout, groups, (*rows, *(*matrices, 0, 0)[:2], *layout.warps), 16)
    for group, (address, offset) in zip(groups, map(split, starts), strict=True):
        if values is None:
            text = f"ldmatrix.{form} {braced_operands(0, count)}, [${count}+{offset}];"
            words = b.asm(text, [address], [32] * count, kind=Kind.READ)
            found.update(zip(group, b.repack(words, 32, bits), strict=True))
        else:
            words = [b.register(word, 32) for word in b.repack([values[register] for register in group], bits, 32)]
            b.asm(
                f"stmatrix.{form} [$0+{offset}], {braced_operands(1, count)};",
                [address, *words],
                when=cx.is_writer(layout),
            )
    return [found[register] for register in range(len(found))]
