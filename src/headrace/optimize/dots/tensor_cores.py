"""Which dots go to the tensor cores that sum in tensor memory, and the layouts in which threads reach that memory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from headrace import ir
from headrace.ir import Builder, Dot, Kernel, Op, Remarks, ScaledDot, TensorBuffer, Value
from headrace.layout import Layout, axis_bits
from headrace.layout.distributed import deal
from headrace.optimize.dots.units import tensor_core_type
from headrace.targets import Target

_STORED = {"e4m3": ir.E4M3, "e5m2": ir.E5M2, "e2m1": ir.U8}
_SCALE_OF_ONE = {ir.U8: 127, ir.E4M3: 1.0}


def place_scaled_dots(kernel: Kernel, target: Target, warps: int, remarks: Remarks) -> None:
    """Each scaled dot becomes a dot with `scales` if the tensor cores can apply them, and otherwise its plain form."""

    def rule(b: Builder, op: Op) -> Sequence[Value] | None:
        if not isinstance(op, ScaledDot):
            return None
        if target.scaled_depth:
            if not (obstacle := _matrix_core_obstacle(op, target)):
                return [b(scaled_in_hardware(b, op).changed(unit=None))]
            remarks.missed(op.location, "block-scaled MFMA", obstacle)
        if obstacle := _obstacle(op, target, warps) or _scaling_obstacle(op):
            if target.tensor_columns:
                remarks.missed(op.location, "block-scaled tcgen05", obstacle)
            b.ops += op.plain.ops
            return op.plain.yields
        remarks.done(op.location, "block-scaled tcgen05", "the tensor cores apply the scales")
        return [b(scaled_in_hardware(b, op))]

    if kernel.find(ScaledDot):
        ir.rewrite(kernel.body, rule)


def scaled_in_hardware(b: Builder, op: ScaledDot) -> Dot:
    """The dot for `op`, with each operand in the type of its format, and a scale of one where there is none."""
    given = op.a_scale or op.b_scale
    assert given is not None
    dtype = ir.U8 if given.dtype.is_integer else given.dtype
    scales = tuple(
        _as(b, scale, dtype) if scale else b.constant(_SCALE_OF_ONE[dtype], dtype, (side, given.shape[1]))
        for scale, side in zip((op.a_scale, op.b_scale), op.acc.shape, strict=True)
    )
    left, right = (_as(b, value, _STORED[name]) for value, name in zip((op.a, op.b), op.formats, strict=True))
    return Dot(left, right, op.acc, unit="tensor", scales=scales)


def _as(b: Builder, value: Value, dtype: ir.DType) -> Value:
    return value if value.dtype is dtype else b(ir.Bitcast(value, dtype))


def _matrix_core_obstacle(op: ScaledDot, target: Target) -> str | None:
    scale = op.a_scale or op.b_scale
    if scale is None or not scale.dtype.is_integer or len(scale.shape) > 2 or 32 * scale.shape[1] < target.scaled_depth:
        return f"it needs two matrices, scales that are powers of two, and a depth of {target.scaled_depth}"
    return _format_obstacle(op)


def _scaling_obstacle(op: ScaledDot) -> str | None:
    if op.acc.shape[0] < 128 or op.acc.shape[1] < 32:
        return _format_obstacle(op) or f"it needs 128 rows and 32 columns, not {list(op.acc.shape)}"
    return _format_obstacle(op)


def _format_obstacle(op: ScaledDot) -> str | None:
    kinds = {scale.dtype.is_integer for scale in (op.a_scale, op.b_scale) if scale}
    if not set(op.formats) <= _STORED.keys() or op.formats.count("e2m1") == 1:
        return f"it takes two 8-bit formats or two 4-bit ones, not {' and '.join(op.formats)}"
    if len(kinds) != 1 or (kinds == {False} and "e2m1" not in op.formats):
        return "it needs scales of one kind: powers of two, or e4m3 for 4-bit operands"
    if "e2m1" in op.formats and not op.packed_along_depth:
        return "4-bit elements must be packed along the depth"
    return None


def choose_tensor_dots(kernel: Kernel, target: Target, warps: int, remarks: Remarks) -> None:
    """Give the unit "tensor" to each dot that can have it. It sums fp8 products in full precision."""

    def rule(b: Builder, op: Op) -> Sequence[Value] | None:
        if not isinstance(op, Dot) or op.unit or (dtype := tensor_core_type(op, native_fp8=True)) is None:
            return None
        if obstacle := _obstacle(op, target, warps):
            remarks.missed(op.location, "tcgen05", obstacle)
            return None
        acc = b.cast(op.acc, ir.F32) if op.acc.dtype.bits == 16 else op.acc
        left, right = (value if dtype is op.a.dtype else b.cast(value, dtype) for value in (op.a, op.b))
        return [b.cast(b(op.changed(a=left, b=right, acc=acc, unit="tensor", imprecise_run=None)), op.acc.dtype)]

    if target.tensor_columns:
        ir.rewrite(kernel.body, rule)


def _obstacle(dot: Dot | ScaledDot, target: Target, warps: int) -> str | None:
    shape = dot.acc.shape
    if not target.tensor_columns:
        return f"{target.name} has no tensor memory"
    if warps % 4:
        return f"it takes four warps to reach all of tensor memory, and there are {warps}"
    if len(shape) > 2:
        return "the dot is batched"
    if shape[0] < 64 or shape[1] < 16 or dot.a.shape[1] * dot.a.dtype.itemsize < 32:
        return f"it needs 64 rows, 16 columns and 32 bytes of depth, not {list(dot.a.shape)} by {list(dot.b.shape)}"
    if TensorBuffer(shape, ir.F32, "sums").slot_columns > target.tensor_columns:
        return f"sums of {list(shape)} do not fit in tensor memory"
    return None


@cache
def tensor_layout(buffer: TensorBuffer, warps: int, by_rows: bool) -> Layout:
    """Each warp of four reaches its own quarter of the lanes, and a thread holds part of one row.

    Further warps take further rows and then halve the columns. With `by_rows` they first halve a warp's 32 rows, and
    the two halves of a warp share each row, so that a reduction along it involves no other warp.
    """
    rows, columns = axis_bits(buffer.shape, 0), axis_bits(buffer.shape, 1)[:1:-1]
    if buffer.holds == "scales":
        bits = rows[:5]
    elif len(rows) == 6:
        bits = (*rows[:4], columns[0], *rows[4:], *columns[1:])
    elif by_rows and 32 * warps > buffer.shape[0]:
        bits = (*rows[:4], columns[0], *rows[5:], rows[4], *columns[1:])
    else:
        bits = (*rows, *columns)
    return deal(buffer.shape, bits, 32, warps)
