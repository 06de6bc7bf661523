"""The statements and intrinsics that only compute. Where LLVM says that a result is poison, it is nonsense here too."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace

import ml_dtypes
import numpy as np

from ..engine import floats
from ..engine.floats import Format, Rounding
from ..engine.memory import POISON
from .decoder import INTRINSICS, STATEMENTS, Decoder, Value, decodes, raw
from .syntax import Malformed, Tokens, Type

Function = Callable[..., np.ndarray]

FORMATS = {"half": floats.F16, "bfloat": floats.BF16, "float": floats.F32, "double": floats.F64}

_OVERFLOW_MODE = 1 | 23 << 6  # bit 23 of the MODE register
_FP8 = {
    "gfx942": {"fp8": Format.of(ml_dtypes.float8_e4m3fnuz), "bf8": Format.of(ml_dtypes.float8_e5m2fnuz)},
    "gfx950": {"fp8": floats.E4M3, "bf8": floats.E5M2},
}


def fp8_format(d: Decoder, name: str) -> Format:
    """The two chips give the same names to different formats."""
    return _FP8[d.chip][name]


def _shift(function: Function) -> Function:
    def shifted(value: np.ndarray, count: np.ndarray) -> np.ndarray:
        bits = 8 * value.itemsize
        beyond, result = count.view(raw(bits)) >= bits, function(value, count)
        return np.where(beyond, np.uint64(POISON).astype(value.dtype), result) if beyond.any() else result

    return shifted


def _extreme(pick: Function, merge_signs: Function) -> Function:
    """Minus zero is less than zero."""

    def extreme(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        words = raw(8 * a.itemsize)
        return np.where(a == b, merge_signs(a.view(words), b.view(words)).view(a.dtype), pick(a, b))

    return extreme


def _fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return floats.fma_f64(a, b, c, Rounding.NEAREST_EVEN) if a.itemsize == 8 else floats.fma_f32(a, b, c)


def _rounded_once(function: Function) -> Function:
    return lambda x: function(x.astype(np.float64)).astype(x.dtype)


_UNSIGNED: dict[str, Function] = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "udiv": np.floor_divide}
_UNSIGNED |= {"urem": np.remainder, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_UNSIGNED |= {"shl": _shift(np.left_shift), "lshr": _shift(np.right_shift), "umin": np.minimum, "umax": np.maximum}
_SIGNED: dict[str, Function] = {"sdiv": lambda a, b: (a - np.fmod(a, b)) // b, "srem": np.fmod}
_SIGNED |= {"ashr": _shift(np.right_shift), "smin": np.minimum, "smax": np.maximum}
_FLOAT: dict[str, Function] = {"fadd": np.add, "fsub": np.subtract, "fmul": np.multiply, "fdiv": np.divide}
_FLOAT |= {"frem": np.fmod, "fneg": np.negative}
_FLOAT_FUNCTIONS: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("fabs", "floor", "ceil", "trunc", "rint", "sqrt", "copysign")},
    **{name: _rounded_once(getattr(np, name)) for name in ("exp", "exp2", "log", "log2", "log10")},
    "exp10": _rounded_once(lambda x: 10.0**x),
    "round": lambda x: np.where(np.abs(x - np.trunc(x)) == 0.5, np.trunc(x) + np.sign(x), np.rint(x)),
    "fma": _fma,
    "fmuladd": _fma,
    "minnum": _extreme(np.fmin, np.bitwise_or),
    "maxnum": _extreme(np.fmax, np.bitwise_and),
    "minimum": _extreme(np.minimum, np.bitwise_or),
    "maximum": _extreme(np.maximum, np.bitwise_and),
    "amdgcn.exp2": lambda x: floats.F32.flush(_rounded_once(np.exp2)(x)),
    "amdgcn.sqrt": lambda x: np.sqrt(floats.F32.flush(x)),
    "amdgcn.rsq": _rounded_once(lambda x: 1 / np.sqrt(floats.F32.flush(x))),
    "amdgcn.rcp": lambda x: 1 / x,
    "amdgcn.frexp.mant": lambda x: np.frexp(x)[0],
}
_ON_BITS: dict[str, Callable[[int, int], int]] = {
    "ctpop": lambda number, bits: number.bit_count(),
    "ctlz": lambda number, bits: bits - number.bit_length(),
    "bitreverse": lambda number, bits: int(f"{number:0{bits}b}"[::-1], 2),
}


def _on_floats(d: Decoder, function: Function, type: Type, *args: Value) -> Value:
    """`function` sees float32 or float64, and gives the same or, if `type` is no float, that."""
    form = FORMATS.get(args[0].type.name)
    if form is None:
        raise Malformed("the operands must be floats")

    def widened(*values: np.ndarray) -> np.ndarray:
        result = function(*map(form.widen, values))
        return result.astype(form.dtype) if type.is_float else result

    return d.map(widened if form.dtype.itemsize == 2 else function, type, *((arg, form.dtype) for arg in args))


def _operands(d: Decoder, tokens: Tokens) -> list[Value]:
    values = [d.typed(tokens)]
    return [*values, d.value(tokens, values[0].type)] if tokens.accept(",") else values


@decodes(STATEMENTS, *_UNSIGNED, *_SIGNED, *_FLOAT)
def _binary(d: Decoder, opcode: str, tokens: Tokens) -> Value:
    tokens.flags()
    args = _operands(d, tokens)
    if opcode in _FLOAT:
        return _on_floats(d, _FLOAT[opcode], args[0].type, *args)
    return _on_integers(d, opcode, args[0].type, *args)


@decodes(INTRINSICS, "smin", "smax", "umin", "umax")
def _on_integers(d: Decoder, name: str, type: Type, *args: Value) -> Value:
    name = name.partition(".")[0]
    return d.map((_UNSIGNED | _SIGNED)[name], type, *((arg, raw(type.bits, name in _SIGNED)) for arg in args))


@decodes(STATEMENTS, "icmp", "fcmp")
def _compare(d: Decoder, opcode: str, tokens: Tokens) -> Value:
    predicate, args = ["", *tokens.flags()][-1], _operands(d, tokens)
    type, test = Type("i1", 1, args[0].type.count), getattr(operator, predicate[-2:], None)
    if opcode == "icmp" and test:
        return d.map(test, type, *((arg, raw(arg.type.bits, predicate[0] == "s")) for arg in args))
    if predicate in ("ord", "uno"):
        return _on_floats(d, lambda a, b: (np.isnan(a) | np.isnan(b)) == (predicate == "uno"), type, *args)
    if test is None:
        raise Malformed(f"`{predicate}` is no comparison")
    if (predicate[0] == "u") == (test is operator.ne):  # as NumPy treats a NaN
        return _on_floats(d, test, type, *args)
    return _on_floats(d, lambda a, b: np.where(np.isnan(a) | np.isnan(b), predicate[0] == "u", test(a, b)), type, *args)


@decodes(STATEMENTS, "select")
def _select(d: Decoder, opcode: str, tokens: Tokens) -> Value:
    tokens.flags()
    condition, *arms = _list(d, tokens)
    return d.map(np.where, arms[0].type, (condition, raw(1)), *((arm, raw(min(arm.type.bits, 64))) for arm in arms))


def _list(d: Decoder, tokens: Tokens) -> list[Value]:
    values = [d.typed(tokens)]
    while tokens.accept(","):
        values.append(d.typed(tokens))
    return values


@decodes(STATEMENTS, "bitcast", "inttoptr", "ptrtoint", "trunc", "zext", "sext", "freeze")
def _resize(d: Decoder, opcode: str, tokens: Tokens) -> Value:
    tokens.flags()
    value = d.typed(tokens)
    type = tokens.type() if tokens.accept("to") else value.type
    if type.bits * type.count == value.type.bits * value.type.count:
        return Value(type, value.registers)
    if opcode == "bitcast":
        raise Malformed("a bitcast cannot change the number of bits")
    source, dtype = raw(value.type.bits, opcode == "sext"), raw(type.bits)
    if opcode == "sext" and value.type.bits == 1:
        return d.map(lambda x: -x.astype(dtype), type, (value, source))
    return d.map(lambda x: x & 1 != 0 if type.bits == 1 else x.astype(dtype), type, (value, source))


@decodes(STATEMENTS, "fpext", "fptrunc", "sitofp", "uitofp", "fptosi", "fptoui")
def _convert(d: Decoder, opcode: str, tokens: Tokens) -> Value:
    tokens.flags()
    value = d.typed(tokens)
    tokens.expect("to")
    type = tokens.type()
    if not type.is_float:
        return _to_integer(d, opcode, type, value)
    into = FORMATS[type.name]
    if value.type.is_float:
        form = FORMATS[value.type.name]
        return d.map(lambda x: into.narrow(form.widen(x)), type, (value, form.dtype))
    source = raw(value.type.bits, opcode == "sitofp")
    return d.map(lambda x: into.narrow(floats.from_integer(x, into, Rounding.NEAREST_EVEN)), type, (value, source))


@decodes(INTRINSICS, "fptosi.sat", "fptoui.sat")
def _to_integer(d: Decoder, name: str, type: Type, value: Value) -> Value:
    dtype = raw(type.bits, name.startswith("fptosi"))
    least, most = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)

    def convert(x: np.ndarray) -> np.ndarray:
        x = np.trunc(x.astype(np.float64))
        inside = (x >= float(least)) & (x < float(int(most) + 1))
        beyond = np.where(x > 0, most, least * (x < 0)) if "sat" in name else np.uint64(POISON).astype(dtype)
        return np.where(inside, x.astype(dtype), beyond)

    return _on_floats(d, convert, type, value)


@decodes(STATEMENTS, "getelementptr")
def _offset(d: Decoder, opcode: str, tokens: Tokens) -> Value:
    tokens.flags()
    stride = tokens.type().size
    tokens.expect(",")
    pointer, *indices = _list(d, tokens)
    if len(indices) != 1:
        raise Malformed("the simulator takes one index")
    dtype = raw(pointer.type.bits)
    operands = (pointer, dtype), (indices[0], raw(indices[0].type.bits, True))
    if d.known.get(pointer.registers[0]) == 0 and stride == 1 and indices[0].type.bits == pointer.type.bits:
        return Value(pointer.type, indices[0].registers)
    return d.map(lambda base, index: base + index.astype(dtype) * dtype.type(stride), pointer.type, *operands)


@decodes(STATEMENTS, "extractelement", "insertelement", "shufflevector")
def _rearrange(d: Decoder, opcode: str, tokens: Tokens) -> Value:
    *values, indices = _list(d, tokens)
    type, pool = values[0].type, [register for value in values for register in d.elements(value)]
    picks = [d.immediate(Value(indices.type, [register])) % len(pool) for register in indices.registers]
    if opcode == "insertelement":
        picks = [-1 if i == picks[0] else i for i in range(type.count)]
    return Value(replace(type, count=len(picks)), [pool[pick] for pick in picks])


@decodes(STATEMENTS, "extractvalue")
def _member(d: Decoder, opcode: str, tokens: Tokens) -> Value:
    value, _, index = d.typed(tokens), tokens.take(), tokens.number()
    if not 0 <= index < len(value.type.members):
        raise Malformed(f"there is no member {index}")
    return Value(value.type.members[index], [value.registers[index]])


@decodes(INTRINSICS, *_FLOAT_FUNCTIONS)
def _float_function(d: Decoder, name: str, type: Type, *args: Value) -> Value:
    return _on_floats(d, _FLOAT_FUNCTIONS[name.rpartition(".")[0] or name], type, *args)


@decodes(INTRINSICS, "usub.sat")
def _difference(d: Decoder, name: str, type: Type, *args: Value) -> Value:
    return d.map(lambda a, b: a - np.minimum(a, b), type, *((arg, raw(type.bits)) for arg in args))


@decodes(INTRINSICS, "abs")
def _abs(d: Decoder, name: str, type: Type, value: Value, poison: Value) -> Value:
    return d.map(np.abs, type, (value, raw(type.bits, True)))


@decodes(INTRINSICS, *_ON_BITS)
def _on_bits(d: Decoder, name: str, type: Type, value: Value, *poison: Value) -> Value:
    function, dtype = _ON_BITS[name.partition(".")[0]], raw(type.bits)
    return d.map(lambda x: np.array([function(n, type.bits) for n in x.tolist()], dtype), type, (value, dtype))


@decodes(INTRINSICS, "ldexp")
def _ldexp(d: Decoder, name: str, type: Type, value: Value, exponent: Value) -> Value:
    return d.map(np.ldexp, type, (value, FORMATS[type.name].dtype), (exponent, raw(32, True)))


@decodes(INTRINSICS, "amdgcn.frexp.exp")
def _exponent(d: Decoder, name: str, type: Type, value: Value) -> Value:
    return _on_floats(d, lambda x: (np.frexp(x)[1] * np.isfinite(x)).astype(raw(type.bits, True)), type, value)


@decodes(INTRINSICS, "is.fpclass")
def _classify(d: Decoder, name: str, type: Type, value: Value, classes: Value) -> Value:
    """The bits stand for two kinds of NaN, and then for the eight kinds of number from minus to plus infinity."""
    mask, normal = d.immediate(classes), 2.0 ** FORMATS[value.type.name].least_exponent

    def test(x: np.ndarray) -> np.ndarray:
        size = (x != 0).astype(int) + (np.abs(x) >= normal) + np.isinf(x)
        return mask >> np.where(np.isnan(x), 1, np.where(np.signbit(x), 5 - size, 6 + size)) & 1 != 0

    return _on_floats(d, test, type, value)


@decodes(INTRINSICS, "amdgcn.cvt.pk.f32.fp8", "amdgcn.cvt.pk.f32.bf8")
def _widen_pair(d: Decoder, name: str, type: Type, word: Value, upper: Value) -> Value:
    form, first = fp8_format(d, name[-3:]), 2 * d.immediate(upper)
    return d.map(form.widen, type, (Value(Type("i8", 8, 2), d.elements(word, 8)[first : first + 2]), raw(8)))


@decodes(INTRINSICS, "amdgcn.cvt.pk.fp8.f32", "amdgcn.cvt.pk.bf8.f32")
def _narrow_pair(d: Decoder, name: str, type: Type, low: Value, high: Value, old: Value, upper: Value) -> Value:
    """Too large a number becomes infinity, or NaN in a format that has none."""
    form, first, result = fp8_format(d, name[-7:-4]), 2 * d.immediate(upper), list(d.elements(old, 8))
    pair = Value(Type("float", 32, 2), [*d.elements(low), *d.elements(high)])
    limit = form.largest if d.saturates else np.inf
    codes = d.map(lambda x: x.clip(-limit, limit).astype(form.dtype), Type("i8", 8, 2), (pair, floats.F32.dtype))
    return Value(type, [*result[:first], *codes.registers, *result[first + 2 :]])


@decodes(INTRINSICS, "amdgcn.cvt.scalef32.pk.f32.fp8", "amdgcn.cvt.scalef32.pk.fp8.f32")
def _unscaled_pair(d: Decoder, name: str, type: Type, *args: Value) -> Value | None:
    *values, scale, upper = args
    if d.immediate(scale) != np.float32(1).view(np.uint32):
        raise Malformed("the simulator converts only with a scale of one")
    if name.endswith("fp8"):
        return _widen_pair(d, name, type, values[0], upper)
    return _narrow_pair(d, name, type, values[1], values[2], values[0], upper)


@decodes(INTRINSICS, "amdgcn.s.setreg")
def _set_mode(d: Decoder, name: str, type: Type, field: Value, value: Value) -> None:
    if d.immediate(field) != _OVERFLOW_MODE:
        raise Malformed("the simulator has no such hardware register")
    d.saturates = bool(d.immediate(value))


@decodes(INTRINSICS, "amdgcn.perm")
def _permute_bytes(d: Decoder, name: str, type: Type, high: Value, low: Value, selector: Value) -> Value:
    pool = [*d.elements(low, 8), *d.elements(high, 8)]
    picks = d.immediate(selector).to_bytes(4, "little")
    if any(8 <= pick < 12 for pick in picks):
        raise Malformed("the simulator does not spread signs")
    return Value(type, [pool[pick] if pick < 8 else d.constant(-(pick > 12), 8) for pick in picks])
