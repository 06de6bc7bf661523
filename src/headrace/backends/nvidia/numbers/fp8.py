"""8-bit floats in software, for the formats and roundings that a chip lacks. Results are those of the hardware."""

from __future__ import annotations

from headrace.backends.nvidia.numbers.packing import instruction, permute_bytes, place_of
from headrace.ir import E4M3, E4M3_BIAS15, E5M2, F16, U32, DType
from headrace.lower.ops.float8 import to_f32
from headrace.thread import Operand, ThreadBuilder
from headrace.thread.floats import FORMATS, encode

_BOTH = 0x1_0001  # times a 16-bit constant: that constant in both halves


def widen(b: ThreadBuilder, both: Operand, dtype: DType) -> Operand:
    """Two 8-bit floats, in 16 bits, as two f16 in 32. Each format fits in f16 exactly."""
    if not FORMATS[dtype].signed_zero:
        low, high = (to_f32(b, byte, dtype) for byte in b.halves(both, 8))
        return instruction(b, "cvt.rn.f16x2.f32", (high, low))
    word, half = place_of(b, both)
    first, second = 2 * half, 2 * half + 1
    if dtype is E5M2:
        return permute_bytes(b, word, 0, (4, first, 4, second))
    # Sign-extend each byte and move its mantissa to where an f16 has it. That is the same number with a bias of 15.
    moved = b.and_(b.shl(permute_bytes(b, word, 0, (first, first + 8, second, second + 8)), 7), 0xBF80 * _BOTH)
    if dtype is E4M3_BIAS15:
        return moved
    # Only NaN, whose seven bits are all set, carries into the top bit of the exponent, and so stays a NaN.
    moved = b.or_(moved, b.and_(b.add(moved, 0x0080 * _BOTH), 0x4000 * _BOTH))
    return instruction(b, "mul.rn.f16x2", (moved, encode(2.0 ** (15 - FORMATS[E4M3].bias), F16) * _BOTH))


def round_to_odd(b: ThreadBuilder, value: Operand) -> Operand:
    """An f32 that rounds to any narrower type as this f64 would: of its two neighbours, the one with an odd code."""
    below, above = (instruction(b, f"cvt.{rounding}.f32.f64", (value,), 64) for rounding in ("rm", "rp"))
    return b.select(b.compare("ne", U32, b.and_(below, 1), 0), below, above)
