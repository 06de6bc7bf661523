"""Working on two narrow values in one register."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from headrace.ir import U8, U16, Op
from headrace.layout import Layout
from headrace.lower.context import Lowering, in_order
from headrace.thread import Code, Instr, Kind, Operand, ThreadBuilder
from headrace.thread.dead import remove_dead_code

Pair = Sequence[Operand]
"""Two values: the low half of a word, then the high one."""


def neighbours(layout: Layout) -> list[list[int]]:
    """The registers in the pairs that are likely to share a word. A lone register is paired with itself."""
    return layout.groups(layout.packing[:1]) if layout.registers else [[0, 0]]


def by_pairs(cx: Lowering, op: Op, compute: Callable[..., Pair]) -> None:
    """Bind the result of `op` to `compute`, which takes a pair of each operand."""
    tiles, computed = [cx[value] for value in op.operands], dict[int, Operand]()
    for low, high in neighbours(cx.layout(op.result)):
        computed[high], computed[low] = reversed(compute(*((tile[low], tile[high]) for tile in tiles)))
    cx[op.result] = in_order(computed)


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


def byte_of(b: ThreadBuilder, value: Operand) -> tuple[Operand, int]:
    """A 32-bit word that has this byte in it, and where."""
    piece, in_piece = origin(value)
    if in_piece is None:
        return b.resize(value, U8, 32), 0
    word, half = place_of(b, piece)
    return word, 2 * half + in_piece


def pair_of_bytes(b: ThreadBuilder, pair: Pair) -> Operand:
    """As a 16-bit value. That takes one instruction at most, whichever words they came in."""
    if is_packed(pair) or any(origin(value)[1] is None for value in pair):
        return b.pair(pair[0], pair[1], 8)
    (low, first), (high, second) = (byte_of(b, value) for value in pair)
    return b.halves(permute_bytes(b, low, high, (first, 4 + second, 0, 0)), 16)[0]


def instruction(b: ThreadBuilder, opcode: str, args: Sequence[Operand], bits: int = 32, width: int = 32) -> Operand:
    """The result, of this `width`, of one instruction that only computes, on registers of `bits`."""
    operands = ", ".join(f"${i}" for i in range(len(args) + 1))
    return b.asm(f"{opcode} {operands};", [b.register(arg, bits) for arg in args], (width,), kind=Kind.PURE)[0]


def permute_bytes(b: ThreadBuilder, low: Operand, high: Operand, picks: Sequence[int]) -> Operand:
    """Four of the eight bytes of two words, lowest first. Adding 8 to a pick gives that byte's sign, repeated."""
    return b.asm(_permutation(picks), (low, high), (32,), kind=Kind.PURE)[0]


def _permutation(picks: Iterable[int]) -> str:
    return f"prmt.b32 $0, $1, $2, {sum(pick << 4 * i for i, pick in enumerate(picks)):#06x};"


def gather_bytes(top: Code) -> None:
    """Make each word whose bytes come from just two others in one instruction. ptxas takes up to five."""
    changed = False
    for node in top.walk():
        if isinstance(node, Instr) and node.op == "pair" and node.dtype is U16 and (places := _bytes_of(node)):
            words = list(dict.fromkeys(word for word, _ in places))
            if len(words) <= 2:
                node.op, node.dtype, node.args = "asm", None, (words[0], words[-1])
                node.detail, changed = _permutation(4 * words.index(word) + byte for word, byte in places), True
    if changed:
        remove_dead_code(top)


def _bytes_of(pair: Instr) -> list[tuple[Operand, int]] | None:
    """The word that each byte of a pair of pairs was taken from, and its place there, if they all were so taken."""
    places = []
    for half in pair.args:
        if isinstance(half, int) or not half.source or half.source.op != "pair":
            return None
        for byte in half.source.args:
            piece, in_piece = origin(byte)
            word, in_word = origin(piece)
            if in_piece is None or in_word is None:
                return None
            places.append((word, 2 * in_word + in_piece))
    return places
