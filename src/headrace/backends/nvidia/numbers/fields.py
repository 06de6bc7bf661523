"""Turning small fields of a word into 16-bit floats, two at a time, as quantised weights need.

A field is put in the low bits of the mantissa of a power of two, which is then subtracted, along with any zero point.
So `((word >> 4 * i) & 15) - 8` takes three or four instructions for a pair, where one by one it would take nine.
"""

from __future__ import annotations

from typing import NamedTuple

from headrace.backends.nvidia.numbers.packing import Pair, instruction
from headrace.backends.nvidia.text.spelling import type_name
from headrace.ir import BF16, I8, DType, integer
from headrace.thread import Kind, Operand, Reg, ThreadBuilder
from headrace.thread.floats import FORMATS, encode
from headrace.thread.integers import ones, split, widened_from


class _Field(NamedTuple):
    """`(word >> shift & mask) ^ flip`"""

    word: Operand
    shift: Operand
    mask: int
    flip: int


class _Level(NamedTuple):
    """`field - zero + constant`"""

    field: _Field
    zero: _Field | None
    constant: int


def fields_to_halves(b: ThreadBuilder, pair: Pair, source: DType, dtype: DType) -> Operand | None:
    """The word that has both integers as floats, if they are small enough to be converted so."""
    limit = 1 << FORMATS[dtype].mantissa
    low, high = (_level(b, value, source, limit) for value in pair)
    if not (low and high) or bool(low.zero) != bool(high.zero):
        return None
    if max(low.field.mask, high.field.mask) >= limit:
        return _with_one_bit_more(b, low, high, dtype) if dtype is BF16 else None
    biased, powers = _biased(b, low.field, high.field, dtype)
    if not (low.zero and high.zero):
        return _minus(b, biased, _pair(powers[0] - low.constant, powers[1] - high.constant, dtype), dtype)
    zeros, own = _biased(b, low.zero, high.zero, dtype)
    if own != powers:
        zeros = _minus(b, zeros, _pair(own[0] - powers[0], own[1] - powers[1], dtype), dtype)
    return _minus(b, biased, zeros, dtype)


def _with_one_bit_more(b: ThreadBuilder, low: _Level, high: _Level, dtype: DType) -> Operand:
    """A byte is a bit too long for bf16. So its top bit, inverted, goes into the exponent of what is subtracted, which
    it doubles. That gives the field less half its range."""
    power = 1 << FORMATS[dtype].mantissa
    gathered, _ = _gathered(b, low.field, high.field, room=0)
    masks, flips = low.field.mask | high.field.mask << 16, low.field.flip | high.field.flip << 16
    tops, powers = power * 0x1_0001, _pair(power, power, dtype)
    biased = _and_xor(b, gathered, masks & ~tops, powers ^ flips & ~tops)
    centred = _minus(b, biased, _and_xor(b, gathered, masks & tops, powers ^ ~flips & tops), dtype)
    rest = _pair(-power - low.constant, -power - high.constant, dtype)
    return _minus(b, centred, rest, dtype) if rest else centred


def _pair(low: int, high: int, dtype: DType) -> int:
    return encode(low, dtype) | encode(high, dtype) << 16


def _minus(b: ThreadBuilder, left: Operand, right: Operand, dtype: DType) -> Operand:
    """As a multiply-add, which every chip with bf16 has. None of these differences rounds."""
    return instruction(b, f"fma.rn.{type_name(dtype)}x2", (right, _pair(-1, -1, dtype), left))


def _and_xor(b: ThreadBuilder, word: Operand, mask: int, flip: int) -> Operand:
    return b.asm("lop3.b32 $0, $1, $2, $3, 0x6a;", (word, mask, flip), (32,), kind=Kind.PURE)[0]


# What an integer is made of


def _level(b: ThreadBuilder, value: Operand, dtype: DType, limit: int) -> _Level | None:
    """If its fields are under twice the `limit`, and so is its magnitude. With a zero point, they are under that."""
    base, offset = split(value)
    if not isinstance(base, Reg) or not 1 < dtype.bits <= 32:
        return None
    constant, source = dtype.wrap(offset), base.source
    highest = base.ones + constant
    if base.ones < 2 * limit and -limit <= constant <= 0 and dtype.wrap(highest) == highest:
        return _Level(_field(b, base, base.ones), None, constant)
    if (
        dtype.is_signed
        and not constant
        and source
        and source.op == "sub"
        and source.dtype is integer(dtype.bits, False)
    ):
        level, zero = source.args
        if ones(level) | ones(zero) < min(limit, 1 << dtype.bits - 1):
            return _Level(_field(b, level, ones(level)), _field(b, zero, ones(zero)), 0)
    half = 1 << _width(value, dtype) - 1
    if half > limit:
        return None
    field = _field(b, value, 2 * half - 1)  # flipping its sign adds half its range
    return _Level(field._replace(flip=field.flip ^ half), None, -half) if dtype.is_signed else _Level(field, None, 0)


def _width(value: Operand, dtype: DType) -> int:
    """Its low bits that matter. Above those, it only repeats its sign."""
    source = value.source if isinstance(value, Reg) and dtype.is_signed else None
    if source and source.op == "shr" and source.dtype is dtype and isinstance(count := source.args[1], int):
        return max(dtype.bits - count, 1)
    widened = widened_from(value, I8) if dtype.is_signed else None
    return 8 if widened else dtype.bits


def _field(b: ThreadBuilder, value: Operand, mask: int) -> _Field:
    """Where the bits `mask` of `value` came from."""
    shift: Operand = 0
    flip = 0
    while isinstance(value, Reg) and (source := value.source) and source.dtype and source.dtype.is_integer:
        inner, other = source.args[0], source.args[-1]
        if not isinstance(inner, Reg) or not 1 < inner.bits <= 32:
            break
        reach = _largest(shift) + mask.bit_length()
        if source.op == "and" and isinstance(other, int) and isinstance(shift, int) and other >> shift & mask == mask:
            pass
        elif source.op == "xor" and isinstance(other, int) and isinstance(shift, int):
            flip ^= other >> shift & mask
        elif source.op == "shr" and reach + _largest(other) <= inner.bits:
            shift = b.add(shift, _as_word(b, other))
        elif source.op == "shl" and isinstance(other, int) and isinstance(shift, int) and shift >= other:
            shift -= other
        elif source.op == "halves":
            shift = b.add(shift, value.bits * source.results.index(value))
        elif source.op != "cast" or not source.detail[0].is_integer or reach > inner.bits:
            break
        value = inner
    return _Field(_as_word(b, value), shift, mask, flip)


def _as_word(b: ThreadBuilder, value: Operand) -> Operand:
    return b.resize(value, integer(value.bits, False), 32) if isinstance(value, Reg) else value


def _largest(value: Operand) -> int:
    base, offset = split(value)
    return min(ones(base) + offset, ones(value))


# Bringing two fields together


def _biased(b: ThreadBuilder, low: _Field, high: _Field, dtype: DType) -> tuple[Operand, tuple[int, int]]:
    """A pair of floats that are the fields plus a power of two each, and those powers."""
    mantissa = FORMATS[dtype].mantissa
    gathered, (first, second) = _gathered(b, low, high, mantissa)
    powers = 1 << mantissa - first, 1 << mantissa - second
    masks, flips = low.mask << first | high.mask << second + 16, low.flip << first | high.flip << second + 16
    return _and_xor(b, gathered, masks, _pair(*powers, dtype) | flips), powers


def _gathered(b: ThreadBuilder, low: _Field, high: _Field, room: int) -> tuple[Operand, tuple[int, int]]:
    """A word with a field in each half, among other bits, and how far up in its half each is.

    A field stays where it is in its byte, if it then lies within the lowest `room` bits.
    """
    (base, first), (other_base, second) = split(low.shift), split(high.shift)
    if low.word is high.word and base is other_base and second - first == 16:
        return b.shr(low.word, low.shift), (0, 0)
    left, right = _by_bytes(b, low, room), _by_bytes(b, high, room)
    if left.excess == right.excess:  # then one shift serves both
        return b.shr(_two_halves(b, left.word, left.byte, right.word, right.byte), left.excess), (
            left.place,
            right.place,
        )
    words = b.shr(left.word, left.excess), b.shr(right.word, right.excess)
    return _two_halves(b, words[0], left.byte, words[1], right.byte), (left.place, right.place)


class _InByte(NamedTuple):
    """A field that is `place` bits up in a `byte` of `word`, once that is shifted down by `excess`."""

    word: Operand
    byte: Operand
    excess: Operand
    place: int


def _by_bytes(b: ThreadBuilder, field: _Field, room: int) -> _InByte:
    byte, place, width = b.shr(field.shift, 3), b.and_(field.shift, 7), field.mask.bit_length()
    if _largest(place) + width > 8:
        return _InByte(b.shr(field.word, field.shift), 0, 0, 0)
    if isinstance(place, int) and place + width <= room:
        return _InByte(field.word, byte, 0, place)
    return _InByte(field.word, byte, place, 0)


def _two_halves(b: ThreadBuilder, low: Operand, low_byte: Operand, high: Operand, high_byte: Operand) -> Operand:
    """Each half is a byte of a word, and the byte after it. After a word's last comes one that nobody needs."""
    picks = b.add(b.add(b.mul(low_byte, 0x11), b.mul(high_byte, 0x1100)), 0x5410)
    return b.asm("prmt.b32 $0, $1, $2, $3;", (low, high, picks), (32,), kind=Kind.PURE)[0]
