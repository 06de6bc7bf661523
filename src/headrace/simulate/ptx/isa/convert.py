"""`cvt`, between any two of the integer and floating-point types."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...engine import floats
from ...engine.floats import Rounding
from ..instruction import Formula, Instruction, handles
from ..syntax import Malformed
from ..types import F32, F64, FLOATS, HALVES, INTEGERS, S32, U32, Type
from .floating import ROUNDINGS, finisher
from .integer import saturate

Vector = np.ndarray
_TYPES = ("u8", "s8", *INTEGERS, *FLOATS, *HALVES, "tf32", "e4m3x2", "e5m2x2")
_TO_INTEGER = {f"{name}i": floats.TO_INTEGER[ROUNDINGS[name]] for name in ("rn", "rz", "rm", "rp")}


@handles("cvt")
def _convert(instruction: Instruction) -> Formula:
    target, source = instruction.type(*_TYPES), instruction.type(*_TYPES)
    pair = target.packed and source is F32
    if target.packed != source.packed and not pair:
        raise Malformed(f"there is no conversion from .{source.name} to .{target.name}")
    if source.float_format:
        function = (_between_floats if target.float_format else _float_to_integer)(instruction, source, target)
    elif target.float_format:
        function = _integer_to_float(instruction, target)
    else:
        function = _between_integers(instruction, target)
    if pair:
        return Formula(lambda high, low: function(_interleave(low, high)), target, (F32, F32))
    return Formula(function, target, (source,), loose=True)


def _interleave(even: Vector, odd: Vector) -> Vector:
    both = np.empty(2 * len(even), even.dtype)
    both[::2], both[1::2] = even, odd
    return both


def _between_integers(instruction: Instruction, target: Type) -> Callable[[Vector], Vector]:
    return (lambda a: saturate(a, target)) if instruction.flag("sat") else lambda a: a.astype(target.dtype)


def _integer_to_float(instruction: Instruction, target: Type) -> Callable[[Vector], Vector]:
    rounding = ROUNDINGS[instruction.choice("rn", "rz", "rm", "rp")]
    instruction.ignore("ftz")
    finish = finisher(instruction, target.format, rounding, flush=False)
    return lambda a: finish(floats.from_integer(a, target.format, rounding)).view(target.dtype)


def _float_to_integer(instruction: Instruction, source: Type, target: Type) -> Callable[[Vector], Vector]:
    to_integer, form = _TO_INTEGER[instruction.choice(*_TO_INTEGER)], source.format
    flush, limits = instruction.flag("ftz"), np.iinfo(target.dtype)
    instruction.ignore("sat")  # it always saturates
    top_bit = np.array(1 << target.bits - 1).astype(target.dtype)
    for_nan = top_bit if source is F64 or target.size == 8 else np.zeros_like(top_bit)

    def function(a: Vector) -> Vector:
        whole = to_integer(form.flush(form.widen(a)) if flush else form.widen(a)).astype(np.float64)
        result = np.maximum(whole, limits.min).astype(target.dtype)
        return np.where(whole >= float(limits.max), limits.max, np.where(whole == whole, result, for_nan))

    return function


def _between_floats(instruction: Instruction, source: Type, target: Type) -> Callable[[Vector], Vector]:
    before, after, flush = source.format, target.format, instruction.flag("ftz")
    if (before, after) == (floats.BF16, floats.F32) and not flush and not instruction.modifiers:
        return lambda a: a.astype(np.uint32) << 16
    to_integer = _TO_INTEGER.get(instruction.option(*_TO_INTEGER)) if before is after else None
    if after.precision < before.precision and before is not floats.F16:
        rounding = ROUNDINGS[instruction.choice(*ROUNDINGS)]
    else:
        rounding = ROUNDINGS.get(instruction.option(*ROUNDINGS), Rounding.NEAREST_EVEN)
    if after.dtype.itemsize == 1 and "satfinite" not in instruction.modifiers:
        raise Malformed(f"a conversion to .{target.name} needs .satfinite")
    finish = finisher(instruction, after, rounding, flush and target is F32)

    def function(a: Vector) -> Vector:
        values = before.flush(a) if flush and source is F32 else before.widen(a)
        return finish(to_integer(values) if to_integer else values).view(target.dtype)

    return function


@handles("cvt.pack.sat")
def _pack_saturated(instruction: Instruction) -> Formula:
    name = instruction.choice("u16", "s16", "u8", "s8", "u4", "s4", "u2", "s2")
    instruction.type("s32")
    bits = int(name[1:])
    least = -(1 << bits - 1) if name[0] == "s" else 0

    def function(high: Vector, low: Vector, *rest: Vector) -> Vector:
        upper, lower = (x.clip(least, least + 2**bits - 1).view(np.uint32) % 2**bits for x in (high, low))
        return upper << bits | lower | (rest[0] << 2 * bits if rest else 0)

    return Formula(function, U32, (S32, S32) if bits == 16 else (S32, S32, instruction.type("b32")))
