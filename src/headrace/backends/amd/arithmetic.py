"""The arithmetic that takes more than a statement of LLVM IR."""

from __future__ import annotations

from collections.abc import Sequence

from headrace import ir
from headrace.backends.amd import functions
from headrace.backends.amd.intrinsics import call
from headrace.ir import E4M3, E4M3_FNUZ, E5M2, F16, F32, F64, DType
from headrace.lower.context import Lowering, Rules
from headrace.lower.ops import comparisons, elementwise, float8
from headrace.thread import Operand, ThreadBuilder

RULES = Rules()


@RULES.rule(ir.Unary)
def unary(cx: Lowering, op: ir.Unary) -> None:
    dtype = op.source.dtype
    in_software = ("sin", "cos", "erf", *("exp", "exp2", "log", "log2", "rsqrt") * (dtype is F64))
    if op.kind in in_software:
        functions.apply_function(cx, op, op.kind)
    elif dtype.is_fp8:
        elementwise.each(cx, op, lambda value: float8.magnitude(cx.b, value, dtype))
    else:
        elementwise.unary(cx, op)


@RULES.rule(ir.Compare)
def compare(cx: Lowering, op: ir.Compare) -> None:
    def as_f32(left: Operand, right: Operand) -> Operand:
        return cx.b.compare(op.predicate, F32, *_widened(cx, [left, right], op.left.dtype))

    if op.left.dtype.is_fp8:
        elementwise.each(cx, op, as_f32)
    else:
        comparisons.compare(cx, op)


@RULES.rule(ir.Cast)
def cast(cx: Lowering, op: ir.Cast) -> None:
    b, source, dtype = cx.b, op.source.dtype, op.dtype

    def convert(packs: list[Sequence[Operand]]) -> list[Sequence[Operand]]:
        values, held = packs[0], source
        if source is E5M2:
            values, held = [b.pair(0, byte, 8) for byte in values], F16
        elif source.is_fp8:
            values, held = _widened(cx, values, source), F32
        if dtype.is_fp8:
            return [_narrowed(cx, [_single(b, value, held) for value in values], dtype, op.toward_zero)]
        return [[(_truncated if op.toward_zero else ThreadBuilder.cast)(b, value, held, dtype) for value in values]]

    if source.is_fp8 or dtype.is_fp8 or (op.toward_zero and source.is_float and dtype.is_float):
        elementwise.in_packs(cx, op, 2, convert)
    elif (source, dtype) == (F32, ir.BF16) and not cx.target.bf16_casts:
        elementwise.in_packs(cx, op, 2, lambda packs: [_rounded_to_bf16(b, packs[0])])
    else:
        elementwise.cast(cx, op)


def _rounded_to_bf16(b: ThreadBuilder, pair: Sequence[Operand]) -> Sequence[Operand]:
    """To nearest even. LLVM's own way keeps a NaN's payload, which costs one instruction more."""
    values = [b.select(b.compare("ne", F32, value, value), 0x7FFF_0000, value) for value in pair]
    low, high = (b.halves(b.add(b.add(x, b.and_(b.shr(x, 16), 1)), 0x7FFF), 16)[1] for x in values)
    return b.halves(b.pair(low, high, 16), 16)


def _native_name(cx: Lowering, dtype: DType) -> str | None:
    """A chip converts the two 8-bit formats that its matrix cores multiply."""
    return ("fp8" if dtype in (E4M3, E4M3_FNUZ) else "bf8") if cx.target.matrix_depths(dtype.name, 16) else None


def _widened(cx: Lowering, pair: Sequence[Operand], dtype: DType) -> Sequence[Operand]:
    b = cx.b
    if name := _native_name(cx, dtype):
        word = b.resize(b.pair(pair[0], pair[1], 8), ir.U16, 32)
        return call(b, f"amdgcn.cvt.pk.f32.{name}", "<2 x float>", ("i32", word), ("i1", 0))
    return [b.cast(b.pair(0, byte, 8), F16, F32) if dtype is E5M2 else float8.to_f32(b, byte, dtype) for byte in pair]


def _narrowed(cx: Lowering, pair: Sequence[Operand], dtype: DType, toward_zero: bool) -> Sequence[Operand]:
    b, largest, name = cx.b, float8.largest(dtype), _native_name(cx, dtype)
    if name is None or toward_zero:
        return [float8.narrow(b, value, dtype, toward_zero) for value in pair]

    def clamped(value: Operand) -> tuple[str, Operand]:
        """The instruction does not saturate."""
        beyond = b.compare("gt", F32, b.compute("abs", F32, value), largest)
        return "float", b.select(beyond, b.or_(b.and_(value, 0x8000_0000), largest), value)

    (word,) = call(b, f"amdgcn.cvt.pk.{name}.f32", "i32", *map(clamped, pair), ("i32", 0), ("i1", 0))
    return b.halves(b.halves(word, 16)[0], 8)


def _truncated(b: ThreadBuilder, value: Operand, source: DType, dtype: DType) -> Operand:
    """The nearest float or, if that is further from zero than `value`, the one before it."""
    nearest, common = b.cast(value, source, dtype), F64 if F64 in (source, dtype) else F32
    sizes = [b.compute("abs", common, b.cast(*known, common)) for known in ((nearest, dtype), (value, source))]
    return b.sub(nearest, b.select(b.compare("gt", common, sizes[0], sizes[1]), 1, 0, dtype.bits), dtype.bits)


def _single(b: ThreadBuilder, value: Operand, source: DType) -> Operand:
    """An f32 that rounds to any narrower type as `value` would: if it is inexact, its last bit is set."""
    if source is not F64:
        return b.cast(value, source, F32)
    below = _truncated(b, value, F64, F32)
    return b.or_(below, b.select(b.compare("ne", F64, b.cast(below, F32, F64), value), 1, 0))
