"""How a dot's operands will reach the tensor cores, as far as that can be told before there are rings."""

from __future__ import annotations

from collections.abc import Callable

from headrace import ir
from headrace.ir import Value


def is_loaded(operand: Value) -> bool:
    """Whether it is used just as memory has it."""
    while isinstance(operand.op, ir.Permute | ir.Reshape):
        operand = operand.op.source
    return isinstance(operand.op, ir.Load | ir.LoadBox)


def is_read_in_place(operand: Value, depth_axis: int, vector_of: Callable[[ir.Load], ir.Vector | None]) -> bool:
    """Whether `wgmma` can read it from the buffer that it is copied to. It transposes only 16-bit elements."""
    if not is_loaded(operand) or operand.dtype.bits == 16:
        return is_loaded(operand)
    axis = depth_axis
    while isinstance(permute := operand.op, ir.Permute):
        operand, axis = permute.source, permute.order[axis]
    vector = vector_of(operand.op) if isinstance(operand.op, ir.Load) else None
    return axis == len(operand.shape) - 1 if vector is None else axis == vector.axis or vector.run == 1
