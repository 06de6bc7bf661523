"""Which hardware runs each dot, and the layouts that it then asks for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import prod

from headrace import ir
from headrace.analysis import Uses
from headrace.ir import Builder, Dot, Kernel, Op, Remarks, Shape, Value
from headrace.layout import Fragment, Layout, axis_bits, log2
from headrace.layout.distributed import deal
from headrace.targets import Target

_ACCUMULATORS = 176  # for one thread; much more, and the assembler runs out of registers


def fuse_dot_sums(kernel: Kernel) -> None:
    """Turn `x + dot(a, b)` into `dot(a, b, x)`. Not for fp8, where tensor cores add less precisely than `+` does."""
    uses = Uses(kernel.body)
    position: dict[Op | None, int] = {op: i for i, op in enumerate(kernel.body.walk())}

    def rule(b: Builder, op: Op) -> Sequence[Value] | None:
        if not isinstance(op, ir.Binary) or op.kind != "add":
            return None
        for product, other in sorted([op.operands, op.operands[::-1]], key=lambda pair: -position.get(pair[0].op, 0)):
            dot = product.op
            fresh = isinstance(dot, Dot) and ir.constant_of(dot.acc) == 0 and not _is_fp8(dot)
            if fresh and dot and uses.users[product] == [op] and uses.block[dot] is uses.block[op]:
                return [b(dot.changed(acc=other))]
        return None

    ir.rewrite(kernel.body, rule)


def enough_warps(kernel: Kernel, warps: int, target: Target, remarks: Remarks) -> int:
    """The number of warps to use: those asked for, unless the accumulators would not fit in their registers."""
    if warps > target.max_warps:
        remarks.done(kernel.location, "fewer warps", f"{target.max_warps}, the most that {target.name} allows")
        return target.max_warps
    asked = warps
    for block in kernel.body.blocks():
        dots = [op for op in block.ops if isinstance(op, Dot)]
        kept = sum(prod(dot.acc.shape) for dot in dots if dot.result in block.yields)
        passing = max((prod(dot.acc.shape) for dot in dots if dot.result not in block.yields), default=0)
        while warps < 8 and kept + passing > _ACCUMULATORS * warps * target.lanes:
            warps *= 2
    if warps != asked:
        remarks.done(kernel.location, "more warps", f"{warps} in place of {asked}, so that the accumulators fit")
    return warps


def choose_dot_units(kernel: Kernel, target: Target, warps: int, remarks: Remarks) -> None:
    """Give each dot its `unit`, widening the operands that the unit cannot take. Every unit sums in 32 bits or more."""

    def rule(b: Builder, op: Op) -> Sequence[Value] | None:
        if not isinstance(op, Dot) or op.unit:
            return None
        obstacle = _warpgroup_obstacle(op, target, warps)
        dtype = tensor_core_type(op, native_fp8=obstacle is None)
        acc = b.cast(op.acc, ir.F32) if op.acc.dtype.bits == 16 else op.acc
        unit = "scalar" if dtype is None else "warp" if obstacle else "warpgroup"
        if dtype is None:
            remarks.missed(op.location, "tensor cores", f"they cannot multiply {op.a.dtype} exactly at this size")
        elif obstacle and target.warpgroup_dots:
            remarks.missed(op.location, "wgmma", obstacle)
        left, right = (value if dtype is op.a.dtype else b.cast(value, dtype or acc.dtype) for value in (op.a, op.b))
        run = op.imprecise_run if _is_fp8(op) and dtype is op.a.dtype else None
        return [b.cast(b(op.changed(a=left, b=right, acc=acc, unit=unit, imprecise_run=run)), op.acc.dtype)]

    ir.rewrite(kernel.body, rule)


def _is_fp8(dot: Dot) -> bool:
    return dot.a.dtype.is_float and dot.a.dtype.bits == 8


def tensor_core_type(dot: Dot, native_fp8: bool) -> ir.DType | None:
    """The type in which tensor cores take the operands of `dot`."""
    dtype = dot.a.dtype
    if _is_fp8(dot) and not (native_fp8 and {dtype, dot.b.dtype} <= {ir.E4M3, ir.E5M2}):
        dtype = ir.F16
    native = dtype.bits == 8 or dtype in (ir.F16, ir.BF16) or (dtype is ir.F32 and dot.tf32)
    return dtype if native and dot.acc.dtype.bits <= 32 and dot.a.shape[-1] * dtype.itemsize >= 32 else None


def _warpgroup_obstacle(dot: Dot, target: Target, warps: int) -> str | None:
    if not target.warpgroup_dots:
        return f"{target.name} has none"
    if warps % 4:
        return f"it needs four warps or more, and there are {warps}"
    if len(dot.acc.shape) > 2:
        return "the dot is batched"
    if dot.acc.shape[0] < 64 or dot.acc.shape[1] < 16 or dot.a.shape[1] * dot.a.dtype.itemsize < 32:
        return f"it needs 64 rows, 16 columns and 32 bytes of depth, not {list(dot.a.shape)} by {list(dot.b.shape)}"
    per_thread = min(dot.acc.shape[1] // max(warps * 16 // dot.acc.shape[0], 1), 256) // 2
    if per_thread + 32 > target.registers // (warps * target.lanes):
        return f"with {warps} warps, a thread has too few registers for one instruction's accumulators"
    return None


@dataclass(frozen=True)
class DotLayouts:
    result: Layout
    a: Layout
    b: Layout


def dot_layouts(dot: Dot, lanes: int, warps: int, by_rows: bool) -> DotLayouts:
    """With `by_rows`, each warp gets whole rows if it can, so that the result can be the next dot's left operand."""
    return _dot_layouts(dot.unit, dot.a.shape, dot.b.shape, dot.a.dtype.itemsize, lanes, warps, by_rows, dot.fragment)


@cache
def _dot_layouts(
    unit: str, a: Shape, b: Shape, itemsize: int, lanes: int, warps: int, by_rows: bool, core: Fragment | None
) -> DotLayouts:
    shape = (*a[:-1], b[-1])
    batch = axis_bits(shape, 0) if len(shape) == 3 else ()
    m, n = axis_bits(shape, -2), axis_bits(shape, -1)
    if unit == "scalar":
        result = _scalar_layout(shape, batch, m, n, lanes, warps)
    elif core:
        tiles = _warp_bits(m[log2(core.side) :], n[log2(core.side) :], core.by_rows)
        result = deal(shape, (*core.result_lanes(m, n), *batch, *tiles), lanes, warps)
    else:
        spare = _warpgroup_bits(m, n) if unit == "warpgroup" else (*batch, *_warp_bits(m[4:], n[3:], by_rows))
        fragment = (*(*n, 0, 0, 0)[1:3], *(*m, 0, 0, 0)[:3])
        result = deal(shape, (*fragment, *spare), lanes, warps)

    def operand(own: Shape, axis: int) -> Layout:
        """What each thread needs of the operand that shares `axis` with the result."""
        shared = [axis, 0] if batch else [axis]
        return result.moved(
            own, {old: new for i in shared for old, new in zip(axis_bits(shape, i), axis_bits(own, i), strict=True)}
        )

    left, right = operand(a, -2), operand(b, -1)
    if core:
        left = Layout(a, core.operand_lanes(axis_bits(a, -2), axis_bits(a, -1)), left.warps)
        right = Layout(b, core.operand_lanes(axis_bits(b, -1), axis_bits(b, -2)), right.warps)
    elif unit != "scalar":  # a lane holds four bytes of depth, and four lanes in a row hold the same row or column
        packed = log2(4 // itemsize)
        left = Layout(a, (*axis_bits(a, -1)[packed : packed + 2], *left.lanes[2:]), left.warps)
        right = Layout(b, (*axis_bits(b, -2)[packed : packed + 2], *(*axis_bits(b, -1), 0, 0, 0)[:3]), right.warps)
    return DotLayouts(result, left, right)


def _warpgroup_bits(m: tuple[int, ...], n: tuple[int, ...]) -> tuple[int, ...]:
    """Four warps share 64 rows. Further warpgroups take further rows, and then halve the columns."""
    return (*m[4:], *reversed(n[4:]))


def _warp_bits(m: tuple[int, ...], n: tuple[int, ...], by_rows: bool) -> list[int]:
    """Shares out the bits that count whole fragments. Halving the longer side each time keeps its operands small."""
    rows, columns, bits = list(m), list(n), []
    while rows or columns:
        bits.append(rows.pop(0) if rows and (by_rows or len(rows) >= len(columns)) else columns.pop())
    return bits


def _scalar_layout(shape: Shape, batch: Shape, m: Shape, n: Shape, lanes: int, warps: int) -> Layout:
    """Each thread gets a patch that is nearly square, which needs the fewest operands."""
    own = max(len(m) + len(n) - max(log2(lanes * warps) - len(batch), 0), 0)
    own_rows = max(min(own // 2, len(m)), own - len(n))
    own_columns = own - own_rows
    spread = n[min(own_columns, 2) :][: len(n) - own_columns]
    return deal(shape, (*spread, *m[own_rows:], *batch), lanes, warps)
