"""Dequantising a dot's operand in its own 16-bit type, where that changes no bit.

    ((%q as fp32) - (%zero as fp32)) * (%scale as fp32) as bf16     ->     ((%q - %zero) as bf16) * %scale

A small integer is exact in either type, and its product with a 16-bit float is exact in fp32. So both forms round once.
The second works on two elements at a time.
"""

from __future__ import annotations

from collections.abc import Sequence

from headrace import ir
from headrace.analysis import Uses
from headrace.analysis.ranges import Ranges
from headrace.ir import BF16, F16, F32, I32, Builder, Dot, DType, Kernel, Op, Value
from headrace.ir.intervals import Interval

_LARGEST_EXACT = {F16: 2048, BF16: 256}


def narrow_dequantisation(kernel: Kernel) -> None:
    """Only for what nothing but dots use: the assembler could fuse a product of 16 bits with an addition."""
    dots = [dot for dot in kernel.find(Dot) if dot.a.dtype in _LARGEST_EXACT]
    if not dots or not any(op.source.dtype.is_integer and op.dtype.is_float for op in kernel.find(ir.Cast)):
        return
    uses, ranges = Uses(kernel.body), Ranges(kernel)

    def is_operand(op: Op) -> bool:
        users = uses.users_through_views(op.result)
        return bool(users) and all(isinstance(user, Dot) and op.result is not user.acc for user in users)

    roots = {op for op in kernel.body.walk() if isinstance(op, ir.Cast | ir.Binary) and is_operand(op)}

    def rule(b: Builder, op: Op) -> Sequence[Value] | None:
        if op not in roots or (dtype := op.result.dtype) not in _LARGEST_EXACT:
            return None
        rounds = isinstance(op, ir.Cast) and op.source.dtype is F32 and not op.toward_zero
        product = op.operands[0].op if rounds else op
        if not isinstance(product, ir.Binary) or product.kind != "mul":
            return None
        for levels, scales in product.operands, product.operands[::-1]:
            trial = Builder(like=op)
            whole, factor = _as_integer(trial, levels, ranges), _as_narrow(trial, scales, dtype)
            if whole and factor and max(map(abs, whole[1])) <= _LARGEST_EXACT[dtype]:
                b.ops += trial.ops
                return [b.binary("mul", b.cast(whole[0], dtype), factor)]
        return None

    ir.rewrite(kernel.body, rule)


def _as_integer(b: Builder, value: Value, ranges: Ranges) -> tuple[Value, Interval] | None:
    """An i32 that equals a float which was made of integers without rounding, and its range."""
    match op := value.op:
        case ir.Cast() if op.source.dtype.is_integer:
            found = b.cast(op.source, I32), ranges[op.source]
        case ir.Constant() if float(op.value).is_integer() and op.value != 0:
            found = b.constant(op.value, I32, op.shape), (int(op.value), int(op.value))
        case ir.Broadcast() | ir.Reshape() | ir.Permute() if inner := _as_integer(b, op.source, ranges):
            found = b(op.changed(source=inner[0])), inner[1]
        case ir.Binary(kind="sub"):
            left, right = (_as_integer(b, side, ranges) for side in op.operands)
            if not (left and right):
                return None
            found = b.binary("sub", left[0], right[0]), (left[1][0] - right[1][1], left[1][1] - right[1][0])
        case _:
            return None
    exact_up_to = 1 << 24 if value.dtype is F32 else _LARGEST_EXACT.get(value.dtype, 0)
    return found if max(map(abs, found[1])) <= exact_up_to else None


def _as_narrow(b: Builder, value: Value, dtype: DType) -> Value | None:
    """What `value` was widened from, if that has this type."""
    if value.dtype is dtype:
        return value
    match op := value.op:
        case ir.Cast() if op.source.dtype is dtype:
            return op.source
        case ir.Broadcast() | ir.Reshape() | ir.Permute() if inner := _as_narrow(b, op.source, dtype):
            return b(op.changed(source=inner))
    return None
