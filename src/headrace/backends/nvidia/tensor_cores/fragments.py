"""A dot's operands as the registers of tensor-core instructions.

Every instruction takes 32 bytes of depth. A lane holds four bytes of it in a register, and four more 16 bytes on.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

from headrace import ir
from headrace.backends.nvidia.accesses.memory import braced_operands
from headrace.layout import axis_bits, span
from headrace.lower.context import Lowering
from headrace.lower.ops.dots import DotOperands
from headrace.thread import Kind, Operand

Words = Sequence[Operand]

_TYPES = {ir.F16: "f16", ir.BF16: "bf16", ir.F32: "tf32", ir.E4M3: "e4m3", ir.E5M2: "e5m2", ir.I8: "s8", ir.U8: "u8"}


class Fragments(DotOperands):
    def __init__(self, cx: Lowering, op: ir.Dot) -> None:
        super().__init__(cx, op)
        self.bits = op.a.dtype.bits
        self.step = 256 // self.bits
        self.sum_type = {ir.F32: "f32", ir.F16: "f16"}.get(op.acc.dtype, "s32")
        self.types = f"{self.sum_type}.{_TYPES[op.a.dtype]}.{_TYPES[op.b.dtype]}"
        self.lower_rows = (*self.layout.held_along(-2), 0)[0]  # zero if there are none: the upper ones repeat
        self.columns = (*axis_bits(op.acc.shape, -1), 0)

    def instruction_tiles(self, *further_columns: int) -> list[list[int]]:
        """The result's indices, in the order of each instruction's registers."""
        return self.tiles((self.columns[0], self.lower_rows, *further_columns))

    def word(self, pick: Callable[[int, Sequence[int]], list[Operand]], result: int, depth: int) -> Operand:
        (word,) = self.cx.b.repack(pick(result, range(depth, depth + 32 // self.bits)), self.bits, 32)
        return self.cx.b.register(word, 32)

    def a_words(self, result: int, depth: int) -> list[Operand]:
        return [self.word(self.a, result + rows, half) for half in self._halves(depth) for rows in (0, self.lower_rows)]

    def b_words(self, result: int, depth: int) -> list[Operand]:
        return [self.word(self.b, result, half) for half in self._halves(depth)]

    def _halves(self, depth: int) -> list[int]:
        """Where a lane's two words start. Which depths it holds makes no difference, as long as both operands agree."""
        return self._words[2 * depth // self.step :][:2]

    @cached_property
    def _words(self) -> list[int]:
        return span(bit for bit in self.cx.layout(self.dot.a).registers if 32 // self.bits <= bit < self.depth)

    def instruction(self, shape: str, left: Words, right: Words, acc: Words) -> Words:
        """One `mma.sync`."""
        counts = len(acc), len(left), len(right), len(acc)
        operands = ", ".join(braced_operands(sum(counts[:i]), count) for i, count in enumerate(counts))
        text = f"mma.sync.aligned.{shape}.row.col.{self.types}.{self.sum_type} {operands};"
        return self.cx.b.asm(text, [*left, *right, *acc], [32] * len(acc), kind=Kind.READ)
