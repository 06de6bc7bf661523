"""Integer arithmetic."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..instruction import Formula, Instruction, handles
from ..syntax import Malformed
from ..types import INTEGERS, PRED, S32, U32, Type, integer_type, raw

Vector = np.ndarray
Binary = Callable[[Vector, Vector], Vector]
_PAIRS = ("u16x2", "s16x2")


def saturate(values: Vector, kind: Type) -> Vector:
    """Integers of any type, clamped to the range of another."""
    source, target = np.iinfo(values.dtype), np.iinfo(kind.dtype)
    return values.clip(max(source.min, target.min), min(source.max, target.max)).astype(kind.dtype)


def _on_elements(function: Binary, kind: Type) -> Formula:
    if not kind.packed:
        return Formula(function, kind, (kind, kind))
    half = integer_type(2, kind.signed).dtype
    return Formula(lambda a, b: function(a.view(half), b.view(half)).view(np.uint32), kind, (kind, kind))


def _with_carry(instruction: Instruction, kind: Type, terms: Callable[..., tuple[Vector, Vector]], n: int) -> Formula:
    """The sum or difference of two terms made from `n` operands, with the carry flag read, written or both."""
    carry_in, carry_out = instruction.opcode.endswith("c"), instruction.flag("cc")
    subtract, unsigned = instruction.opcode.startswith("sub"), raw(kind.size)

    def function(*operands: Vector) -> Vector | tuple[Vector, Vector]:
        a, b = (term.view(unsigned) for term in terms(*operands[:n]))
        carry = operands[n] if carry_in else np.False_
        if subtract:
            total, overflow = a - b - carry, (a < b) | (a == b) & carry
        else:
            total = a + b + carry
            overflow = (total < a) | (total == a) & carry
        return (total, overflow) if carry_out else total

    return Formula(function, (kind, PRED) if carry_out else kind, (kind,) * n + (PRED,) * carry_in, carry_in, carry_out)


@handles("add", "sub", "addc", "subc")
def _add(instruction: Instruction) -> Formula:
    kind, function = instruction.type(*INTEGERS, *_PAIRS), np.add if instruction.opcode[0] == "a" else np.subtract
    if "cc" in instruction.modifiers or instruction.opcode.endswith("c"):
        return _with_carry(instruction, kind, lambda a, b: (a, b), 2)
    if kind is S32 and instruction.flag("sat"):
        return Formula(lambda a, b: saturate(function(a, b, dtype=np.int64), S32), S32, (S32, S32))
    return _on_elements(function, kind)


def _high_product_64(a: Vector, b: Vector) -> Vector:
    x, y, low = a.view(np.uint64), b.view(np.uint64), np.uint64(0xFFFF_FFFF)
    first = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    second = (x & low) * (y >> 32) + (first & low)
    high = ((x >> 32) * (y >> 32) + (first >> 32) + (second >> 32)).view(a.dtype)
    return high - (a < 0) * b - (b < 0) * a


def _product(instruction: Instruction, kind: Type) -> tuple[Binary, Type]:
    part = instruction.choice("lo", "hi", "wide")
    if instruction.opcode.endswith("24"):
        shift = 16 if part == "hi" else 0
        return lambda a, b: (np.multiply(a << 8 >> 8, b << 8 >> 8, dtype=np.int64) >> shift).astype(a.dtype), kind
    if part == "lo":
        return np.multiply, kind
    if kind.size == 8:
        if part == "wide":
            raise Malformed("there is no wide product of 64-bit integers")
        return _high_product_64, kind
    wide = integer_type(2 * kind.size, kind.signed)
    if part == "wide":
        return lambda a, b: a.astype(wide.dtype) * b.astype(wide.dtype), wide
    return lambda a, b: (np.multiply(a, b, dtype=wide.dtype) >> kind.bits).astype(kind.dtype), kind


@handles("mul", "mul24")
def _multiply(instruction: Instruction) -> Formula:
    kind = instruction.type(*INTEGERS)
    product, result = _product(instruction, kind)
    return Formula(product, result, (kind, kind))


@handles("mad", "mad24", "madc")
def _multiply_add(instruction: Instruction) -> Formula:
    kind = instruction.type(*INTEGERS)
    product, result = _product(instruction, kind)
    if result is kind and ("cc" in instruction.modifiers or instruction.opcode == "madc"):
        return _with_carry(instruction, kind, lambda a, b, c: (product(a, b), c), 3)
    if result is S32 and instruction.flag("sat"):
        return Formula(lambda a, b, c: saturate(np.add(product(a, b), c, dtype=np.int64), S32), S32, (kind, kind, S32))
    return Formula(lambda a, b, c: product(a, b) + c, result, (kind, kind, result))


@handles("div", "rem")
def _divide(instruction: Instruction) -> Formula:
    """The quotient is rounded toward zero. Dividing by zero sets every bit of either result."""
    kind, quotient = instruction.type(*INTEGERS), instruction.opcode == "div"

    def function(a: Vector, b: Vector) -> Vector:
        remainder = np.fmod(a, b)
        result = (a - remainder) // b if quotient else remainder
        return result if np.count_nonzero(b) == len(b) else np.where(b == 0, ~b, result)

    return Formula(function, kind, (kind, kind))


@handles("abs", "neg")
def _sign(instruction: Instruction) -> Formula:
    kind = instruction.type("s16", "s32", "s64")
    return Formula(np.abs if instruction.opcode == "abs" else np.negative, kind, (kind,))


@handles("min", "max")
def _extreme(instruction: Instruction) -> Formula:
    kind, pick = instruction.type(*INTEGERS, *_PAIRS), np.minimum if instruction.opcode == "min" else np.maximum
    return _on_elements((lambda a, b: np.maximum(pick(a, b), 0)) if instruction.flag("relu") else pick, kind)


@handles("sad")
def _absolute_difference(instruction: Instruction) -> Formula:
    kind = instruction.type(*INTEGERS)
    return Formula(lambda a, b, c: c + np.where(a < b, b - a, a - b), kind, (kind, kind, kind))


@handles("dp4a", "dp2a")
def _dot_product(instruction: Instruction) -> Formula:
    a_type, b_type = instruction.type("u32", "s32"), instruction.type("u32", "s32")
    count = int(instruction.opcode[2])
    first = 2 if count == 2 and instruction.choice("lo", "hi") == "hi" else 0
    a_part, b_part = integer_type(4 // count, a_type.signed).dtype, integer_type(1, b_type.signed).dtype

    def function(a: Vector, b: Vector, c: Vector) -> Vector:
        left, right = a.view(a_part).reshape(-1, count), b.view(b_part).reshape(-1, 4)[:, first : first + count]
        return np.multiply(left, right, dtype=np.int64).sum(axis=1).astype(np.uint32) + c

    return Formula(function, U32, (U32, U32, U32))


_ON_PARTS: dict[str, Binary] = {
    "vadd": np.add,
    "vsub": np.subtract,
    "vavrg": lambda a, b: a + b + (a + b >= 0) >> 1,
    "vabsdiff": lambda a, b: np.abs(a - b),
    "vmin": np.minimum,
    "vmax": np.maximum,
}


@handles(*(name + count for name in _ON_PARTS for count in "24"))
def _on_halves_or_bytes(instruction: Instruction) -> Formula:
    """The video instructions, without selectors. With `.add`, the results are summed into the third operand."""
    operation, count = _ON_PARTS[instruction.opcode[:-1]], int(instruction.opcode[-1])
    result, a_part, b_part = (integer_type(4 // count, instruction.type("u32", "s32").signed) for _ in range(3))
    ending = instruction.option("sat", "add")

    def function(a: Vector, b: Vector, c: Vector) -> Vector:
        parts = operation(a.view(a_part.dtype).astype(np.int32), b.view(b_part.dtype).astype(np.int32))
        if ending == "add":
            return c + parts.reshape(-1, count).sum(axis=1).astype(np.uint32)
        return (saturate(parts, result) if ending else parts.astype(result.dtype)).view(np.uint32)

    return Formula(function, U32, (U32, U32, U32))
