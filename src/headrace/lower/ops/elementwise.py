"""Ops that work element by element. Operands and results share a layout, so each register is on its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from headrace.ir import (
    Binary,
    Bitcast,
    Cast,
    Constant,
    Fma,
    Map,
    Offset,
    Op,
    Promise,
    Select,
    Unary,
    Value,
    pointee_of,
)
from headrace.lower.context import Lowering, Rules
from headrace.thread import Operand, Reg
from headrace.thread.floats import encode

RULES = Rules()


def each(cx: Lowering, op: Op, compute: Callable[..., Operand]) -> None:
    """Bind the result of `op` to `compute` of its operands, register by register."""
    registers = list(zip(*(cx[value] for value in op.operands), strict=True))
    computed = {args: compute(*args) for args in dict.fromkeys(registers)}  # a broadcast repeats its registers
    cx[op.result] = [computed[args] for args in registers]


def in_packs(
    cx: Lowering, op: Op, pack: int, compute: Callable[[list[Sequence[Operand]]], Sequence[Sequence[Operand]]]
) -> None:
    """Bind the results of `op` to `compute`, which takes `pack` registers of each operand and gives as many of each
    result. If a thread holds fewer, zeros fill the pack."""
    count = register_count(cx, op.results[0]) if op.results else 1
    tiles = [[*cx[value], *[0] * (-count % pack)] for value in op.operands]
    packs = [compute([tile[start : start + pack] for tile in tiles]) for start in range(0, count, pack)]
    for i, result in enumerate(op.results):
        cx[result] = [operand for computed in packs for operand in computed[i]][:count]


def register_count(cx: Lowering, value: Value) -> int:
    return len(cx.layout(value).elements)


@RULES.rule(Constant)
def constant(cx: Lowering, op: Constant) -> None:
    bits = encode(op.value, op.dtype) if op.dtype.is_float else int(op.value) % (1 << op.dtype.bits)
    cx[op.result] = [bits] * register_count(cx, op.result)


@RULES.rule(Promise)
def promise(cx: Lowering, op: Promise) -> None:
    subject = cx.scalar(op.subject)
    if op.fact == "multiple_of" and op.subject.dtype.is_integer and isinstance(subject, Reg):
        subject.ones &= -(op.amounts[0] & -op.amounts[0])


@RULES.rule(Binary)
def binary(cx: Lowering, op: Binary) -> None:
    if op.natural:
        each(cx, op, lambda left, right: cx.b.divide(op.kind, left, right, op.left.dtype, natural=True))
    else:
        each(cx, op, lambda left, right: cx.b.binary(op.kind, op.left.dtype, left, right))


@RULES.rule(Unary)
def unary(cx: Lowering, op: Unary) -> None:
    dtype = op.source.dtype
    if dtype.is_float or dtype.is_signed:
        each(cx, op, lambda value: cx.b.compute(op.kind, dtype, value))
    else:  # abs, of a number with no sign
        cx[op.result] = cx[op.source]


@RULES.rule(Fma)
def fma(cx: Lowering, op: Fma) -> None:
    each(cx, op, lambda *args: cx.b.compute("fma", op.left.dtype, *args))


@RULES.rule(Select)
def select(cx: Lowering, op: Select) -> None:
    each(cx, op, lambda condition, if_true, if_false: cx.b.select(condition, if_true, if_false, op.result.dtype.bits))


@RULES.rule(Cast)
def cast(cx: Lowering, op: Cast) -> None:
    each(cx, op, lambda value: cx.b.cast(value, op.source.dtype, op.dtype, op.toward_zero))


@RULES.rule(Bitcast)
def bitcast(cx: Lowering, op: Bitcast) -> None:
    cx[op.result] = cx[op.source]


@RULES.rule(Offset)
def offset(cx: Lowering, op: Offset) -> None:
    b, itemsize = cx.b, pointee_of(op.pointer).itemsize
    each(cx, op, lambda pointer, by: b.add(pointer, b.mul(b.resize(by, op.offset.dtype, 64), itemsize, 64), 64))


@RULES.rule(Map)
def map_elements(cx: Lowering, op: Map) -> None:
    def compute(packs: list[Sequence[Operand]]) -> list[Sequence[Operand]]:
        yielded = cx.call(op.body, [operand for pack in packs for operand in pack])
        return [yielded[start : start + op.pack] for start in range(0, len(yielded), op.pack)]

    in_packs(cx, op, op.pack, compute)
