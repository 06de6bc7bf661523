"""The ops that make tiles, rearrange them and multiply them."""

from __future__ import annotations

import operator

import numpy as np

from headrace import ir
from headrace.interpret.numbers import bits, convert, held_as, number, widen
from headrace.interpret.rules import Array, Function, Launch, rule
from headrace.simulate.errors import OutOfBoundsError


@rule.register
def _constant(op: ir.Constant, launch: Launch) -> Function:
    value = number(op.value, op.dtype)
    return lambda: value


@rule.register
def _program_id(op: ir.ProgramId, launch: Launch) -> Function:
    return lambda: np.int32(launch.program[op.axis])


@rule.register
def _num_programs(op: ir.NumPrograms, launch: Launch) -> Function:
    return lambda: np.int32(launch.grid[op.axis])


@rule.register
def _arange(op: ir.Arange, launch: Launch) -> Function:
    values = np.arange(op.start, op.start + op.size).astype(np.int32)
    return lambda: values


@rule.register
def _reshape(op: ir.Reshape, launch: Launch) -> Function:
    return operator.methodcaller("reshape", op.shape)


@rule.register
def _permute(op: ir.Permute, launch: Launch) -> Function:
    return operator.methodcaller("transpose", op.order)


@rule.register
def _join(op: ir.Join, launch: Launch) -> Function:
    return lambda left, right: np.stack([left, right], axis=-1)


@rule.register
def _split(op: ir.Split, launch: Launch) -> Function:
    return lambda pairs: (pairs[..., 0], pairs[..., 1])


@rule.register
def _gather(op: ir.Gather, launch: Launch) -> Function:
    side = op.source.shape[op.axis]

    def gather(source: Array, index: Array) -> Array:
        if (outside := index[index.astype(np.uint64) >= side]).size:
            raise OutOfBoundsError(f"gathers element {outside[0]} along an axis of {side}")
        return np.take_along_axis(source, index.astype(np.intp), op.axis)

    return gather


@rule.register
def _histogram(op: ir.Histogram, launch: Launch) -> Function:
    def histogram(source: Array, mask: Array | None) -> Array:
        values = (source if mask is None else source[mask]).astype(np.uint64)
        return np.bincount(values[values < op.bins].astype(np.intp), minlength=op.bins).astype(np.int32)

    return histogram


@rule.register
def _dot(op: ir.Dot, launch: Launch) -> Function:
    """Sums are kept in 32 bits or more, and in NumPy's order: a tensor core's own rounding is not modelled."""
    if op.scales:
        raise ir.InvalidIR("the interpreter runs a `scaled_dot`, but not the `dot` that a chip makes of one")
    dtype = op.acc.dtype

    def factor(values: Array, source: ir.DType) -> Array:
        if source.is_integer:  # float64 is exact for bytes, and only floats have a fast product
            return values.astype(np.float64 if source.bits <= 8 else np.int64)
        if op.tf32 and source is ir.F32:
            return (bits(values) & 0xFFFF_E000).view(np.float32)
        return widen(values, source)

    def dot(a: Array, b: Array, acc: Array, accumulate: Array | None, scales: Array = ()) -> Array:
        product = factor(a, op.a.dtype) @ factor(b, op.b.dtype)
        if dtype.is_integer:
            product = product.astype(np.int64)
        total = product + widen(acc, dtype) if accumulate is None or accumulate else product
        return total if total.dtype == held_as(dtype) else convert(total, ir.I64 if dtype.is_integer else ir.F64, dtype)

    return dot
