"""Giving accesses the form of AMD's buffer instructions: one base for the whole tile, and 32-bit offsets from it.

    %p = offset (offset %x, (%start + %rows) * %n), %columns
        ->  %p = offset (offset %x, %start * %n), %rows * %n + %columns, near=true

All that is the same across the tile moves into the base, which has 64 bits. So an array may be of any size: a guard
need only show that one tile spans under 2 GB, and that no narrow sum which was taken apart would have wrapped round.
"""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

from headrace import ir
from headrace.analysis import Guards, LaunchExpressions, Uses
from headrace.analysis.affine import Affine, NotAffine
from headrace.analysis.launch import Condition, unproved
from headrace.ir import I32, I64, Builder, Edits, Kernel, Remarks, Value
from headrace.ir.intervals import limits
from headrace.ir.plan import Expression, Within
from headrace.optimize.cleanup.folding import splat_of

_DEEPEST = 48  # ops of an offset that are taken apart
_TOPIC = "buffer access"


class _Sum(NamedTuple):
    """An integer tile as a scalar plus a tile, modulo the range of its type. None is zero."""

    scalar: Value | None
    tile: Value | None


def use_buffers(kernel: Kernel, guards: Guards, remarks: Remarks) -> None:
    launch, edits = LaunchExpressions(kernel), Edits(kernel.body)
    affine = Affine(Uses(kernel.body), launch)
    for access in [op for op in kernel.body.walk() if isinstance(op, ir.Access) and _has_buffer_form(op)]:
        splitter = _Splitter(Builder(like=access), launch, affine)
        try:
            pointer = splitter.near(access.pointer)
        except NotAffine as refusal:
            remarks.missed(access.location, _TOPIC, str(refusal))
            continue
        needed = unproved(splitter.conditions)
        if needed is None or not guards.assume(*needed):
            reason = "no guard shows that its offsets go forwards from one base, by under 2 GB"
            remarks.missed(access.location, _TOPIC, reason)
            continue
        edits.before(access).ops += splitter.b.ops
        access.pointer = pointer
        remarks.done(access.location, "buffer access", "one base, and a 32-bit offset for each lane")
    edits.apply()


def _has_buffer_form(access: ir.Access) -> bool:
    """Those that must pass the caches keep their 64-bit addresses, for which LLVM knows each chip's rules."""
    match access:
        case ir.Load():
            is_plain = not access.effects & ir.Effect.ORDERS
        case ir.Store():
            is_plain = access.cache != "wt"
        case _:
            is_plain = isinstance(access, ir.CopyAsync)
    return is_plain and bool(access.pointer.shape) and not ir.is_splat(access.pointer)


class _Splitter:
    """Builds the new pointer with `b`, and collects the `conditions` under which it equals the old."""

    def __init__(self, b: Builder, launch: LaunchExpressions, affine: Affine) -> None:
        self.b, self._launch, self._affine = b, launch, affine
        self.conditions: list[Condition] = []
        self._sums: dict[Value, _Sum] = {}

    def near(self, pointer: Value) -> Value:
        b, (base, terms) = self.b, self._pointer(pointer)
        if not terms:
            raise NotAffine("all its elements have one address")
        total = reduce(lambda left, right: ("add", "i64", left, right), map(self._covering, terms))
        self.conditions.append(Within(total, 0, ir.NEAR_BYTES // ir.pointee_of(pointer).itemsize - 1))
        offsets = reduce(lambda left, right: b.binary("add", left, right), [b.cast(term, I32) for term in terms])
        return b(ir.Offset(b.broadcast(base, pointer.shape), offsets, near=True))

    def _pointer(self, pointer: Value) -> tuple[Value, list[Value]]:
        """A scalar pointer, and tiles of offsets from it."""
        steps = []
        while pointer.shape:
            if not isinstance(op := pointer.op, ir.Offset | ir.Broadcast | ir.Reshape | ir.Permute | ir.Copy):
                raise NotAffine("its pointers do not all come from one base")
            steps.append(op)
            pointer = op.operands[0]
        terms: list[Value] = []
        for step in reversed(steps):
            if isinstance(step, ir.Offset):
                scalar, tile = self._exact(step.offset, 0)
                pointer = self.b.offset(pointer, scalar) if scalar else pointer
                terms += [tile] if tile else []
            else:
                terms = [self.b(step.changed(source=term)) for term in terms]
        return pointer, terms

    def _covering(self, tile: Value) -> Expression:
        if (expression := self._launch.covering(tile)) is None:
            raise NotAffine("no launch can bound its offsets")
        return expression

    def _exact(self, value: Value, depth: int) -> _Sum:
        """Parts that add up to `value` even once they are widened."""
        scalar, tile = parts = self._sum(value, depth)
        if scalar and tile and value.dtype.bits < 64:
            form = self._affine.form(scalar)
            spread = "either", "i64", ("constant", 0), self._covering(tile)
            total = "add", "i64", self._affine.expression(form.polynomial), spread
            self.conditions += [*form.conditions, Within(total, *limits(value.dtype))]
        return parts

    def _sum(self, value: Value, depth: int) -> _Sum:
        if value not in self._sums:
            parts = self._derive(value, depth + 1) if depth < _DEEPEST else None
            self._sums[value] = parts if parts and parts.scalar else _Sum(None, value)
        return self._sums[value]

    def _derive(self, value: Value, depth: int) -> _Sum | None:
        b = self.b
        if scalar := splat_of(b, value):
            return _Sum(scalar, None)
        match op := value.op:
            case ir.Broadcast() | ir.Reshape() | ir.Permute() | ir.Copy():
                scalar, tile = self._sum(op.source, depth)
                return _Sum(scalar, tile and b(op.changed(source=tile)))
            case ir.Cast() if op.dtype is I64 and op.source.dtype.is_integer and op.source.dtype is not ir.I1:
                return _Sum(*(part and b.cast(part, I64) for part in self._exact(op.source, depth)))
            case ir.Binary(kind="add" | "sub") if value.dtype is not ir.I1:
                pairs = zip(self._sum(op.left, depth), self._sum(op.right, depth), strict=True)
                return _Sum(*(self._combined(op.kind, left, right) for left, right in pairs))
            case ir.Binary(kind="mul") if value.dtype is not ir.I1:
                for term, other in (op.left, op.right), (op.right, op.left):
                    if factor := splat_of(b, other):
                        return _Sum(*(part and b.binary("mul", part, factor) for part in self._sum(term, depth)))
        return None

    def _combined(self, kind: ir.BinaryKind, left: Value | None, right: Value | None) -> Value | None:
        if right is None or (left is None and kind == "add"):
            return left or right
        return self.b.binary(kind, left or self.b.constant(0, right.dtype, right.shape), right)
