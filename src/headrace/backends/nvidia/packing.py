"""Working on two narrow values in one register."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from headrace.ir import U16, Op
from headrace.layout import Layout, axis_bits
from headrace.lower.context import Lowering
from headrace.thread import Kind, Operand, ThreadBuilder

Pair = Sequence[Operand]
"""Two values: the low half of a word, then the high one."""


def neighbours(layout: Layout) -> list[list[int]]:
    """The registers in the pairs that memory and tensor cores are likely to pack: those next to each other along the
    axis on which the first lanes lie. A lone register is paired with itself."""
    if not layout.registers:
        return [[0, 0]]
    axes = (axis_bits(layout.shape, axis) for axis in range(len(layout.shape)))
    along = next((bits for bits in axes if layout.lanes[0] in bits and bits[0] in layout.registers), layout.registers)
    return layout.groups(along[:1])


def by_pairs(cx: Lowering, op: Op, compute: Callable[..., Pair]) -> None:
    """Bind the result of `op` to `compute`, which takes a pair of each operand."""
    tiles, computed = [cx[value] for value in op.operands], dict[int, Operand]()
    for low, high in neighbours(cx.layout(op.result)):
        computed[high], computed[low] = reversed(compute(*((tile[low], tile[high]) for tile in tiles)))
    cx[op.result] = [computed[register] for register in range(len(computed))]


def origin(value: Operand) -> tuple[Operand, int | None]:
    """The register of which `value` is a half, and which half; or else `value` itself and None."""
    if isinstance(value, int) or not value.source or value.source.op != "halves":
        return value, None
    return value.source.args[0], value.source.results.index(value)


def is_packed(pair: Pair) -> bool:
    """Whether these are the two halves of one register."""
    (low, first), (high, second) = map(origin, pair)
    return low is high and (first, second) == (0, 1)


def place_of(b: ThreadBuilder, value: Operand) -> tuple[Operand, int]:
    """A 32-bit word that has this 16-bit value in it, and the half, 0 or 1, where."""
    word, half = origin(value)
    return (b.resize(value, U16, 32), 0) if half is None else (word, half)


def instruction(b: ThreadBuilder, opcode: str, args: Sequence[Operand], bits: int = 32, width: int = 32) -> Operand:
    """The result, of this `width`, of one instruction that only computes, on registers of `bits`."""
    operands = ", ".join(f"${i}" for i in range(len(args) + 1))
    return b.asm(f"{opcode} {operands};", [b.register(arg, bits) for arg in args], (width,), kind=Kind.PURE)[0]


def permute_bytes(b: ThreadBuilder, low: Operand, high: Operand, picks: Sequence[int]) -> Operand:
    """Four of the eight bytes of two words, lowest first. Adding 8 to a pick gives that byte's sign, repeated."""
    selector = sum(pick << 4 * i for i, pick in enumerate(picks))
    return b.asm(f"prmt.b32 $0, $1, $2, {selector:#06x};", (low, high), (32,), kind=Kind.PURE)[0]
