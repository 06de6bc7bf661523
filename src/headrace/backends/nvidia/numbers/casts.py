"""Conversions between number types, two elements at a time where the chip can do that.

Narrow results are handed back as the halves of a word, so that packing them again, for a store or a dot, is free.
"""

from __future__ import annotations

from collections.abc import Sequence

from headrace.backends.nvidia.numbers import fp8
from headrace.backends.nvidia.numbers.fields import fields_to_halves
from headrace.backends.nvidia.numbers.packing import (
    Pair,
    by_pairs,
    byte_of,
    instruction,
    origin,
    pair_of_bytes,
    permute_bytes,
)
from headrace.backends.nvidia.text.spelling import type_name
from headrace.ir import BF16, E4M3, E5M2, F16, F32, F64, I8, I32, U8, U32, Bitcast, Cast, DType
from headrace.lower.context import Lowering, Rules
from headrace.lower.ops import float8
from headrace.targets import Target
from headrace.thread import Operand, Reg, ThreadBuilder
from headrace.thread.floats import encode
from headrace.thread.integers import ones, split, widened_from

RULES = Rules()

_NATIVE_FP8 = {E4M3: "e4m3x2", E5M2: "e5m2x2"}


@RULES.rule(Cast)
def cast(cx: Lowering, op: Cast) -> None:
    caster, source = Caster(cx.b, cx.target), op.source.dtype
    by_pairs(cx, op, lambda pair: caster.convert(pair, source, op.dtype, op.toward_zero))


@RULES.rule(Bitcast)
def bitcast(cx: Lowering, op: Bitcast) -> None:
    """Floats that are put together in the halves of an integer are handed on as those halves, to be used in pairs."""

    def as_half(value: Operand) -> Operand:
        word, _ = widened_from(value, U32, I32) or (0, None)
        if not isinstance(word, Reg):
            return value
        if word.source and word.source.op == "shr" and word.source.args[1] == 16:
            return cx.b.halves(word.source.args[0], 16)[1]
        return cx.b.halves(word, 16)[0]

    cx[op.result] = list(map(as_half, cx[op.source])) if op.dtype in (F16, BF16) else cx[op.source]


class Caster:
    def __init__(self, b: ThreadBuilder, target: Target) -> None:
        self.b, self.target = b, target

    def convert(self, pair: Pair, source: DType, dtype: DType, toward_zero: bool = False) -> Pair:
        """Two values, as tile IR's `Cast` converts them. They are the same register where only one is wanted."""
        b = self.b
        if source is dtype:
            return pair
        if source.is_fp8:
            return self.convert(b.halves(self._fp8_to_f16(pair, source), 16), F16, dtype, toward_zero)
        if dtype.is_fp8:
            return self._to_fp8(pair, source, dtype, toward_zero)
        if source is BF16 and dtype.bits > 1:
            return self.convert([self._bf16_to_f32(value) for value in pair], F32, dtype, toward_zero)
        if pair[0] is not pair[1]:
            has_pairs = dtype is F16 or (dtype is BF16 and self.target.ampere_arithmetic)
            if source.is_integer and has_pairs and (word := fields_to_halves(b, pair, source, dtype)):
                return b.halves(word, 16)
            if source is F32 and dtype in (F16, BF16) and self.target.ampere_arithmetic:
                opcode = f"cvt.{'rz' if toward_zero else 'rn'}.{type_name(dtype)}x2.f32"
                return b.halves(instruction(b, opcode, pair[::-1]), 16)
            if source in (I8, U8) and dtype in (F16, BF16, F32):
                return self._bytes_to_floats(pair, source, dtype)
            if dtype in (F16, BF16) and _may_go_through_f32(pair, source, dtype):  # which avoids the conversion unit
                return self.convert(self.convert(pair, source, F32), F32, dtype, toward_zero)
            if dtype in (I8, U8) and source.bits == 32:  # from whole words, as ptxas masks each 16-bit register first
                opcode = f"cvt.rzi.{type_name(dtype)}.f32"
                low, high = (instruction(b, opcode, [value]) if source is F32 else value for value in pair)
                return b.halves(b.halves(permute_bytes(b, low, high, (0, 4, 0, 4)), 16)[0], 8)
        return [b.cast(value, source, dtype, toward_zero) for value in pair]

    def _bf16_to_f32(self, value: Operand) -> Operand:
        if isinstance(value, int):
            return value << 16
        word, half = origin(value)
        if half is None:
            return self.b.cast(value, BF16, F32)
        return self.b.and_(word, 0xFFFF_0000) if half else self.b.shl(word, 16)

    def _bytes_to_floats(self, pair: Pair, source: DType, dtype: DType) -> Pair:
        """A byte is put in the low bits of a power of two, which is then subtracted. That is four times as quick as
        the conversion unit. A signed byte is first made unsigned by adding 128."""
        b, bias, floats = self.b, 128 * source.is_signed, []
        for word, byte in (byte_of(b, value) for value in pair):
            raised = permute_bytes(b, b.xor(word, bias * 0x0101_0101), encode(2**23, F32), (byte, 5, 6, 7))
            floats.append(b.compute("sub", F32, raised, encode(2**23 + bias, F32)))
        return self.convert(floats, F32, dtype)

    def _fp8_to_f16(self, pair: Pair, source: DType) -> Operand:
        both = pair_of_bytes(self.b, pair)
        if source is E4M3 and self.target.fp8_casts:  # e5m2 is the high byte of an f16, which is quicker still
            return instruction(self.b, "cvt.rn.f16x2.e4m3x2", (both,), 16)
        return fp8.widen(self.b, both, source)

    def _to_fp8(self, pair: Sequence[Operand], source: DType, dtype: DType, toward_zero: bool) -> Pair:
        b = self.b
        native = self.target.fp8_casts and dtype in _NATIVE_FP8 and not toward_zero
        if native and source is F16:
            opcode = f"cvt.rn.satfinite.{_NATIVE_FP8[dtype]}.f16x2"
            return b.halves(instruction(b, opcode, (b.pair(pair[0], pair[1], 16),), width=16), 8)
        floats = [fp8.round_to_odd(b, value) for value in pair] if source is F64 else self.convert(pair, source, F32)
        if native:
            return b.halves(instruction(b, f"cvt.rn.satfinite.{_NATIVE_FP8[dtype]}.f32", floats[::-1], width=16), 8)
        return [float8.narrow(b, value, dtype, toward_zero) for value in floats]


def _may_go_through_f32(pair: Pair, source: DType, dtype: DType) -> bool:
    """Whether f32 holds exactly each of these values that is finite in `dtype`."""
    if not source.is_integer or source.bits != 32:
        return source is F16
    return dtype is F16 or all(ones(base) + abs(source.wrap(offset)) < 1 << 24 for base, offset in map(split, pair))
