"""8-bit floats by way of f32 arithmetic, which must keep subnormal numbers."""

from __future__ import annotations

from headrace.ir import E4M3_BIAS15, F32, U8, U32, DType
from headrace.thread import Operand, ThreadBuilder
from headrace.thread.floats import FORMATS, encode


def to_f32(b: ThreadBuilder, byte: Operand, dtype: DType) -> Operand:
    """Not for e5m2, which has infinities, and is the high byte of an f16."""
    form, code = FORMATS[dtype], b.resize(byte, U8, 32)
    moved = b.or_(b.shl(b.and_(code, 0x7F), 23 - form.mantissa), b.shl(b.and_(code, 0x80), 24))
    scaled = b.compute("mul", F32, moved, encode(2.0 ** (127 - form.bias), F32))
    is_nan = dtype is not E4M3_BIAS15 and b.compare("eq", U32, b.and_(code, 0x7F | form.nan), form.nan)
    return b.select(is_nan, FORMATS[F32].nan, scaled)


def largest(dtype: DType) -> int:
    """The bits of the f32 that equals the largest finite number of this type."""
    form = FORMATS[dtype]
    return (form.largest << 23 - form.mantissa) + (127 - form.bias << 23)


def narrow(b: ThreadBuilder, value: Operand, dtype: DType, toward_zero: bool) -> Operand:
    """An f32 as an 8-bit float, saturated."""
    form = FORMATS[dtype]
    dropped = 23 - form.mantissa
    magnitude: Operand = b.compute("min", F32, b.compute("abs", F32, value), largest(dtype))
    if toward_zero:
        magnitude = b.and_(magnitude, 0x8000_0000 - (1 << dropped))
    else:
        # Adding a number whose last place is the result's makes the adder round, to subnormal results too.
        binade = b.compute("max", U32, b.and_(magnitude, 0x7F80_0000), encode(2.0 ** (1 - form.bias), F32))
        magic = b.add(binade, dropped << 23)
        magnitude = b.compute("sub", F32, b.compute("add", F32, magnitude, magic), magic)
    code = b.shr(b.compute("mul", F32, magnitude, encode(2.0 ** (form.bias - 127), F32)), dropped)
    signed = b.or_(code, b.and_(b.shr(value, 24), 0x80))
    if not form.signed_zero:
        signed = b.select(b.compare("eq", U32, code, 0), 0, signed)
    return b.resize(b.select(b.compare("ne", F32, value, value), form.nan, signed), U32, 8)


def magnitude(b: ThreadBuilder, value: Operand, dtype: DType) -> Operand:
    is_nan = 0 if FORMATS[dtype].signed_zero else b.compare("eq", U8, value, FORMATS[dtype].nan)
    return b.select(is_nan, value, b.and_(value, 0x7F, 8), 8)
