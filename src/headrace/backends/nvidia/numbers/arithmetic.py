"""Arithmetic that does better on whole tiles than register by register, or for which PTX has no instruction."""

from __future__ import annotations

import math

from headrace.backends.nvidia.numbers import casts, libdevice
from headrace.backends.nvidia.numbers.packing import Pair, by_pairs, instruction, is_packed, origin, permute_bytes
from headrace.backends.nvidia.text.spelling import as_bf16_fma, float_opcode, type_name
from headrace.ir import BF16, F16, F32, F64, U32, Binary, Compare, DType, Fma, Select, Unary
from headrace.lower.context import Lowering, Rules
from headrace.lower.ops import comparisons, elementwise, float8
from headrace.thread import Operand, ThreadBuilder
from headrace.thread.floats import encode

RULES = Rules()

_ON_BYTES = ("and", "or", "xor", "shl", "shr", "add", "sub")
_IN_LIBDEVICE = {
    F32: ("log", "log2", "sin", "cos", "erf"),
    F64: ("log", "log2", "sin", "cos", "erf", "exp", "exp2", "rsqrt"),
}


@RULES.rule(Binary)
def binary(cx: Lowering, op: Binary) -> None:
    dtype = op.left.dtype
    if dtype.is_float and op.kind == "rem":
        libdevice.apply_function(cx, op, "__nv_fmod" if dtype is F64 else "__nv_fmodf", flush=False)
    elif dtype in (F16, BF16):
        _on_halves(cx, op, op.kind)
    elif op.kind in ("add", "sub", "mul") and _pays_to_pack(cx, op):
        _on_f32_pairs(cx, op, op.kind)
    elif dtype.bits == 8 and op.kind in _ON_BYTES and isinstance(cx[op.right][0], int):
        elementwise.each(cx, op, lambda left, right: _on_byte(cx.b, op.kind, dtype, left, right))
    else:
        elementwise.binary(cx, op)


def _on_byte(b: ThreadBuilder, kind: str, dtype: DType, value: Operand, constant: Operand) -> Operand:
    """Work on the whole word that a byte came in, as unpacking quantised weights does. Its neighbours share that."""
    half, inner = origin(value)
    word, outer = origin(half)
    if inner is None or outer is None or not isinstance(constant, int):
        return b.binary(kind, dtype, value, constant)

    def repeated(byte: int) -> int:
        return (byte & 0xFF) * 0x0101_0101

    if kind in ("add", "sub"):  # the top bits are added by XOR, so that no carry leaves a byte
        addend = repeated(constant if kind == "add" else -constant)
        tops = b.and_(b.xor(word, addend), repeated(0x80))
        result = b.xor(b.add(b.and_(word, repeated(0x7F)), addend & repeated(0x7F)), tops)
    elif kind == "shl":
        result = b.and_(b.shl(word, constant), repeated(0xFF << constant))
    elif kind == "shr":
        result = b.and_(b.shr(word, constant), repeated(0xFF >> constant))
        if dtype.is_signed:
            result = b.or_(result, b.and_(permute_bytes(b, word, 0, (8, 9, 10, 11)), repeated(~(0xFF >> constant))))
    else:
        result = b.binary(kind, U32, word, repeated(constant))
    return b.repack([result], 32, 8)[2 * outer + inner]


@RULES.rule(Fma)
def fma(cx: Lowering, op: Fma) -> None:
    if op.left.dtype in (F16, BF16):
        _on_halves(cx, op, "fma")
    elif _pays_to_pack(cx, op):
        _on_f32_pairs(cx, op, "fma")
    else:
        elementwise.fma(cx, op)


@RULES.rule(Unary)
def unary(cx: Lowering, op: Unary) -> None:
    b, dtype = cx.b, op.source.dtype
    if op.kind in _IN_LIBDEVICE.get(dtype, ()):
        libdevice.apply_function(cx, op, f"__nv_{op.kind}{'f' * (dtype is F32)}")
    elif op.kind == "exp":
        elementwise.each(cx, op, lambda value: _exp(cx.b, value))
    elif dtype in (F16, BF16):
        _on_halves(cx, op, op.kind)
    elif dtype.is_fp8:
        elementwise.each(cx, op, lambda value: float8.magnitude(b, value, dtype))
    else:
        elementwise.unary(cx, op)


def _exp(b: ThreadBuilder, value: Operand) -> Operand:
    """In f32, and unlike `exp2` it keeps subnormal results. The negation in a sigmoid moves into the constant."""
    factor, source = math.log2(math.e), None if isinstance(value, int) else value.source
    if source and (source.op, source.dtype, source.args[:1]) == ("sub", F32, (0,)):
        factor, value = -factor, source.args[1]
    return instruction(b, "ex2.approx.f32", [b.compute("mul", F32, value, encode(factor, F32))])


def _on_halves(cx: Lowering, op: Binary | Unary | Fma, kind: str) -> None:
    """One instruction for two elements, where they come packed anyway."""
    b, dtype = cx.b, op.result.dtype
    opcode = float_opcode(kind, dtype, cx.target, cx.machine.options.enable_fp_fusion)

    has_pairs = kind not in ("div", "div_rn") and (opcode is not None or cx.target.ampere_arithmetic)

    def compute(*pairs: Pair) -> Pair:
        if not has_pairs or not _are_packed(*pairs):
            return [b.compute(kind, dtype, *args) for args in zip(*pairs, strict=True)]
        words = [b.pair(low, high, 16) for low, high in pairs]
        if opcode is None:
            return b.halves(instruction(b, "fma.rn.bf16x2", as_bf16_fma(kind, words[0], words[1], 0x1_0001)), 16)
        return b.halves(instruction(b, f"{opcode}.{type_name(dtype)}x2", words), 16)

    by_pairs(cx, op, compute)


def _pays_to_pack(cx: Lowering, op: Binary | Fma) -> bool:
    """Packing saves issue slots, which are scarce beside MMAs. ptxas may contract packed instructions whatever
    rounding they name, so there are none where that is forbidden."""
    is_possible = cx.target.packed_f32 and op.result.dtype is F32 and cx.machine.options.enable_fp_fusion
    return is_possible and bool(op.result.shape) and cx.has_mmas


def _on_f32_pairs(cx: Lowering, op: Binary | Fma, kind: str) -> None:
    b, opcode = cx.b, "fma.rn.f32x2" if kind == "fma" else f"{kind}.f32x2"

    def compute(*pairs: Pair) -> Pair:
        if all(low == high for low, high in pairs) or all(isinstance(x, int) for pair in pairs for x in pair):
            return [b.compute(kind, F32, *args) for args in zip(*pairs, strict=True)]
        return b.halves(instruction(b, opcode, [b.pair(low, high, 32) for low, high in pairs], 64, 64), 32)

    by_pairs(cx, op, compute)


def _are_packed(*pairs: Pair) -> bool:
    """Whether some of these are words, and the others repeat one value, which any instruction can read twice."""
    return any(map(is_packed, pairs)) and all(is_packed(pair) or pair[0] == pair[1] for pair in pairs)


@RULES.rule(Select)
def select(cx: Lowering, op: Select) -> None:
    b = cx.b

    def compute(conditions: Pair, if_true: Pair, if_false: Pair) -> Pair:
        if conditions[0] is conditions[1] and _are_packed(if_true, if_false):
            words = [b.pair(low, high, 16) for low, high in (if_true, if_false)]
            return b.halves(b.select(conditions[0], words[0], words[1]), 16)
        return [b.select(*args, 16) for args in zip(conditions, if_true, if_false, strict=True)]

    if op.result.dtype.bits == 16:
        by_pairs(cx, op, compute)
    else:
        elementwise.select(cx, op)


@RULES.rule(Compare)
def compare(cx: Lowering, op: Compare) -> None:
    def as_f16(*pairs: Pair) -> Pair:
        widened = [casts.Caster(cx.b, cx.target).convert(pair, op.left.dtype, F16) for pair in pairs]
        return [cx.b.compare(op.predicate, F16, left, right) for left, right in zip(*widened, strict=True)]

    if op.left.dtype.is_fp8:
        by_pairs(cx, op, as_f16)
    else:
        comparisons.compare(cx, op)
