"""Local identities: what one op reduces to, given the ops that define its operands."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from headrace import ir
from headrace.ir import I1, Builder, Op, Value, constant_of

_ON_INTEGERS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "min": min,
    "max": max,
}
_COMMUTATIVE = _ON_INTEGERS.keys() - {"sub"}


def splat_of(b: Builder, value: Value) -> Value | None:
    """The scalar that fills `value`, if one does."""
    if not value.shape:
        return value
    if isinstance(value.op, ir.Constant):
        return b.constant(value.op.value, value.dtype)
    return value.op.source if isinstance(value.op, ir.Broadcast) and not value.op.source.shape else None


def fold(b: Builder, op: Op) -> Value | None:
    """A simpler value that equals the result of `op`, or None. May instead simplify `op` in place."""
    match op:
        case ir.Copy():
            return op.source
        case ir.Hint() if constant_of(op.source) is not None:
            return op.source
        case ir.Arange(size=1):
            return b.constant(op.start, ir.I32, (1,))
        case ir.Join() if op.left is op.right and op.left.shape:
            return b.broadcast(b(ir.Reshape(op.left, (*op.left.shape, 1))), op.result.shape)
        case ir.Broadcast() | ir.Reshape() | ir.Permute():
            return _view(b, op)
        case ir.Load() | ir.Store() | ir.Atomic() | ir.CopyAsync():
            op.mask = None if constant_of(op.mask) == 1 else op.mask
            if isinstance(op, ir.Load) and (op.mask is None or _is_zero_bits(op.other)):
                op.other = None
        case ir.Binary() if op.left.dtype.is_integer and (folded := _integers(b, op)):
            return folded
        case ir.Binary(kind="mul" | "div" | "div_rn") if op.left.dtype.is_float and constant_of(op.right) == 1:
            return op.left
        case ir.Binary(kind="mul") if op.left.dtype.is_float and constant_of(op.left) == 1:
            return op.right
        case ir.Compare() if op.left.dtype.is_integer and None not in (pair := tuple(map(constant_of, op.operands))):
            return b.constant(getattr(operator, op.predicate)(*pair), I1, op.result.shape)
        case ir.Select() if constant_of(op.condition) is not None or op.if_true is op.if_false:
            return op.if_false if constant_of(op.condition) == 0 else op.if_true
        case ir.Offset() if constant_of(op.offset) == 0:
            return op.pointer
        case ir.Cast() | ir.Bitcast() if op.source.dtype is op.dtype:
            return op.source
        case ir.Cast() if (number := constant_of(op.source)) is not None and _casts_exactly(number, op):
            return b.constant(number != 0 if op.dtype is I1 else number, op.dtype, op.result.shape)
    if ir.is_plain(op) and op.result.shape and all(map(ir.is_splat, op.operands)):
        scalar = op.clone({value: splat_of(b, value) or value for value in op.operands})
        scalar.result.type = ir.Tile((), op.result.dtype)
        return b.broadcast(b(scalar), op.result.shape)
    return None


def _is_zero_bits(value: Value | None) -> bool:
    number = constant_of(value)
    return number is not None and number == 0 and math.copysign(1, number) > 0


def _casts_exactly(number: float, cast: ir.Cast) -> bool:
    """Whether the cast is known to round nothing. Every float type but one holds the integers up to four."""
    if not cast.source.dtype.is_float and not cast.dtype.is_float:
        return True
    if ir.E4M3_BIAS15 in (cast.source.dtype, cast.dtype):
        return False
    if not cast.dtype.is_float:
        return number in range(5)
    return number in range(-4, 5) or (math.isinf(number) and min(cast.source.dtype.bits, cast.dtype.bits) > 8)


def _view(b: Builder, op: ir.Rearrangement) -> Value | None:
    source, shape = op.source.op, op.result.shape
    if isinstance(source, ir.Constant):
        return b.constant(source.value, source.dtype, shape)
    keeps_order = not isinstance(op, ir.Permute) or op.order == tuple(range(len(shape)))
    if keeps_order and op.source.shape == shape:
        return op.source
    if isinstance(source, ir.Broadcast) and (not source.source.shape or isinstance(op, ir.Broadcast)):
        return b.broadcast(source.source, shape)
    if isinstance(op, ir.Reshape) and not op.source.shape:
        return b.broadcast(op.source, shape)
    if isinstance(op, ir.Reshape) and isinstance(source, ir.Reshape):
        return b(ir.Reshape(source.source, shape))
    if isinstance(op, ir.Permute) and isinstance(source, ir.Permute):
        return b(ir.Permute(source.source, tuple(source.order[axis] for axis in op.order)))
    return None


def _integers(b: Builder, op: ir.Binary) -> Value | None:
    if op.kind in _COMMUTATIVE and constant_of(op.left) is not None:
        op.left, op.right = op.right, op.left
    left, right, dtype = constant_of(op.left), constant_of(op.right), op.left.dtype
    if not isinstance(right, int):
        return None
    if isinstance(left, int):
        if op.kind in _ON_INTEGERS:
            return b.constant(_ON_INTEGERS[op.kind](left, right), dtype, op.result.shape)
        if op.kind in ("div", "rem") and left >= 0 and right > 0:
            return b.constant(divmod(left, right)[op.kind == "rem"], dtype, op.result.shape)
        if op.kind in ("shl", "shr") and 0 <= right < dtype.bits:
            return b.constant(left << right if op.kind == "shl" else left >> right, dtype, op.result.shape)
    neutral = {"mul": 1, "div": 1, "and": dtype.wrap(-1)} | dict.fromkeys(("add", "sub", "or", "xor", "shl", "shr"), 0)
    absorbing = {"mul": 0, "and": 0, "or": dtype.wrap(-1)}
    if neutral.get(op.kind) == right:
        return op.left
    if absorbing.get(op.kind) == right:
        return op.right
    return b.constant(0, dtype, op.result.shape) if op.kind == "rem" and right == 1 else None
