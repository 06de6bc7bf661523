"""The LLVM IR for the thread IR's arithmetic, with care where LLVM leaves a result undefined and tile IR does not."""

from __future__ import annotations

import math

from headrace.backends.amd.intrinsics import overload, type_of
from headrace.backends.amd.writer import Typed, Writer, literal
from headrace.ir import F32, DType, InvalidIR, integer
from headrace.thread import Instr, Operand, Reg
from headrace.thread.code import COMPARISONS
from headrace.thread.floats import encode
from headrace.thread.integers import ones

_APPROXIMATE = "!{float 2.5}"  # the ulps by which a quotient may be off

_ANY_FLOAT = {"abs": "fabs", "min": "minnum", "max": "maxnum", "min_nan": "minimum", "max_nan": "maximum"}
_ANY_FLOAT |= {"sqrt": "sqrt", "sqrt_rn": "sqrt", "fma": "fma", "floor": "floor", "ceil": "ceil"}
_SINGLE = {"exp2": "amdgcn.exp2", "sqrt": "amdgcn.sqrt", "rsqrt": "amdgcn.rsq", "log": "log", "log2": "log2"}


def spell(w: Writer, instr: Instr, fp_fusion: bool) -> Typed:
    """The value of an instruction that only computes."""
    op, args, dtype = instr.op, instr.args, instr.dtype
    assert dtype is not None
    if op == "cast":
        return _cast(w, w.scalar(args[0], type_of(instr.detail[0])), instr.detail[0], dtype)
    if op == "select":
        type = next((w.type_held(arg) for arg in args[1:] if isinstance(arg, Reg)), type_of(dtype))
        return _select(w, w.scalar(args[0], "i1"), w.scalar(args[1], type), w.scalar(args[2], type))
    if op == "pair":
        return _pair(w, args[0], args[1], dtype.bits)
    if op in ("move", "halves"):
        return w.scalar(args[0], f"i{dtype.bits * len(instr.results)}")
    values = [w.scalar(arg, type_of(dtype)) for arg in args]
    if op in COMPARISONS:
        return _compare(w, op, dtype, *values)
    if dtype.is_float:
        return _float(w, op, dtype, values, " contract" * (fp_fusion and instr.detail != "unfused"))
    if op in ("shl", "shr"):
        return _shift(w, op, dtype, values[0], values[1], ones(args[1]))
    return _integer(w, op, dtype, *values)


def _binary(w: Writer, opcode: str, left: Typed, right: Typed | int, metadata: str = "") -> Typed:
    right = literal(right, left.type) if isinstance(right, int) else right
    return w.compute(left.type, f"{opcode} {left}, {right.text}{metadata}")


def _function(w: Writer, name: str, *args: Typed) -> Typed:
    return w.call(f"{name}.{overload(args[0].type)}", args[0].type, *args)


def _select(w: Writer, condition: Typed, if_true: Typed, if_false: Typed) -> Typed:
    return w.compute(if_true.type, f"select {condition}, {if_true}, {if_false}")


def _compare(w: Writer, predicate: str, dtype: DType, left: Typed, right: Typed) -> Typed:
    if dtype.is_float:
        opcode = f"fcmp {'u' if predicate == 'ne' else 'o'}"
    else:
        opcode = f"icmp {'' if predicate in ('eq', 'ne') else _sign(dtype)}"
    return w.compute("i1", f"{opcode}{predicate} {left}, {right.text}")


def _sign(dtype: DType) -> str:
    return "s" if dtype.is_signed else "u"


def _pair(w: Writer, low: Operand, high: Operand, bits: int) -> Typed:
    wide = f"i{2 * bits}"
    if bits == 8:  # the chip has no vectors of bytes
        first, second = (w.convert("zext", w.scalar(byte, "i8"), wide) for byte in (low, high))
        return _binary(w, "or", first, _binary(w, "shl", second, 8))
    type = w.type_held(low) if isinstance(low, Reg) else f"i{bits}"
    return w.convert("bitcast", w.gather([w.scalar(low, type), w.scalar(high, type)]), wide)


def _cast(w: Writer, value: Typed, source: DType, dtype: DType) -> Typed:
    type = type_of(dtype)
    if source.is_float and dtype.is_float:
        value = w.convert("fpext", value, "float") if source.bits == dtype.bits else value
        return w.convert("fpext" if dtype.bits > source.bits else "fptrunc", value, type)
    if source.is_float:
        return w.call(f"fpto{_sign(dtype)}i.sat.{type}.{overload(value.type)}", type, value)
    if dtype.is_float:
        return w.convert(f"{_sign(source)}itofp", value, type)
    return w.convert("trunc" if dtype.bits < source.bits else "sext" if source.is_signed else "zext", value, type)


def _float(w: Writer, op: str, dtype: DType, values: list[Typed], flags: str) -> Typed:
    if op in ("add", "sub", "mul"):
        return _binary(w, f"f{op}{flags}", values[0], values[1])
    if op in ("div", "div_rn", "rem"):
        loose = f", !fpmath {_APPROXIMATE}" * (op == "div" and dtype is F32)
        return _binary(w, f"f{op[:3]}", values[0], values[1], loose)
    if dtype is F32 and op == "exp":
        return _function(w, "exp2", _binary(w, "fmul", values[0], encode(math.log2(math.e), F32)))
    if name := (dtype is F32 and _SINGLE.get(op)) or _ANY_FLOAT.get(op):
        return _function(w, name, *values)
    raise InvalidIR(f"LLVM has no instruction for {op} on {dtype}")


def _shift(w: Writer, op: str, dtype: DType, value: Typed, count: Typed, largest: int) -> Typed:
    opcode = "shl" if op == "shl" else "ashr" if dtype.is_signed else "lshr"
    if largest < dtype.bits:
        return _binary(w, opcode, value, count)
    if opcode == "ashr":
        return _binary(w, opcode, value, _function(w, "umin", count, literal(dtype.bits - 1, count.type)))
    fits = _compare(w, "lt", integer(dtype.bits, False), count, literal(dtype.bits, count.type))
    return _select(w, fits, _binary(w, opcode, value, count), literal(0, value.type))


def _integer(w: Writer, op: str, dtype: DType, left: Typed, right: Typed | None = None) -> Typed:
    if right is None:
        return w.call(f"{op}.{left.type}", left.type, left, literal(0, "i1"))
    if op in ("min", "max"):
        return _function(w, _sign(dtype) + op, left, right)
    if op in ("div", "rem"):  # a lane that is masked off may well divide by zero, and LLVM must not learn from that
        is_zero = _compare(w, "eq", dtype, right, literal(0, right.type))
        return _binary(w, _sign(dtype) + op, left, _select(w, is_zero, literal(1, right.type), right))
    if op not in ("mul_wide", "mulhi", "mulhi_signed"):
        return _binary(w, op, left, right)
    if dtype.bits == 64:
        return _high_product(w, left, right, op == "mulhi_signed")
    extend = "sext" if op == "mulhi_signed" or (op == "mul_wide" and dtype.is_signed) else "zext"
    first, second = (w.convert(extend, factor, f"i{2 * dtype.bits}") for factor in (left, right))
    product = _binary(w, "mul", first, second)
    return product if op == "mul_wide" else w.convert("trunc", _binary(w, "lshr", product, dtype.bits), left.type)


def _high_product(w: Writer, left: Typed, right: Typed, signed: bool) -> Typed:
    """From the four products of 32-bit halves, which is all that the chip has."""
    (a, b), (c, d) = ((_binary(w, "lshr", x, 32), _binary(w, "and", x, 0xFFFF_FFFF)) for x in (left, right))
    middle = _binary(w, "add", _binary(w, "mul", a, d), _binary(w, "lshr", _binary(w, "mul", b, d), 32))
    other = _binary(w, "add", _binary(w, "mul", b, c), _binary(w, "and", middle, 0xFFFF_FFFF))
    total = _binary(w, "mul", a, c)
    for carry in (middle, other):
        total = _binary(w, "add", total, _binary(w, "lshr", carry, 32))
    for factor, by in ((left, right), (right, left)) if signed else ():  # a negative factor was taken for 2**64 more
        total = _binary(w, "sub", total, _binary(w, "and", _binary(w, "ashr", factor, 63), by))
    return total
