"""The layouts that each unit asks of a dot's operands and gives its result, and those of tiles on their way to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache

from headrace import ir
from headrace.analysis import Uses
from headrace.ir import Dot, Op, Shape, TmemBuffer, Value
from headrace.layout import Bits, Fragment, Layout, axis_bits, log2, padded
from headrace.layout.distributed import deal, matching_bits
from headrace.layout.fragments import turning

_MADE_TO_FIT = ir.ReadShared, ir.Convert


@dataclass(frozen=True)
class DotLayouts:
    result: Layout
    a: Layout
    b: Layout


def dot_layouts(dot: Dot, lanes: int, warps: int, by_rows: bool) -> DotLayouts:
    """With `by_rows`, each warp gets whole rows if it can, so that the result can be the next dot's left operand."""
    shapes, by_rows = (dot.a.shape, dot.b.shape), by_rows or dot.depth_run is not None
    usual = layouts_of_shapes(
        dot.unit, *shapes, dot.a.dtype.itemsize, lanes, warps, by_rows, dot.fragment, dot.depth_run
    )
    if not dot.row_order:
        return usual
    return DotLayouts(_with_rows(usual.result, dot.row_order), _with_rows(usual.a, dot.row_order), usual.b)


def _with_rows(layout: Layout, order: tuple[int, ...]) -> Layout:
    rows, columns = axis_bits(layout.shape, 0), axis_bits(layout.shape, 1)
    return layout.moved(layout.shape, dict(zip(rows + columns, (*(rows[i] for i in order), *columns), strict=True)))


@cache
def layouts_of_shapes(
    unit: str,
    a: Shape,
    b: Shape,
    itemsize: int,
    lanes: int,
    warps: int,
    by_rows: bool,
    core: Fragment | None = None,
    depth_run: int | None = None,
) -> DotLayouts:
    shape = (*a[:-1], b[-1])
    result = _result_layout(unit, shape, lanes, warps, by_rows, core)
    # A thread needs the rows of one operand, and the columns of the other, in which it has results.
    batch = range(len(shape) - 2)
    left, right = (result.moved(own, matching_bits(shape, own, [*batch, axis])) for own, axis in ((a, -2), (b, -1)))
    if unit == "fma":
        return DotLayouts(result, left, right)

    def on_lanes(operand: Layout, outer_axis: int, depth_axis: int) -> Layout:
        outer, depth = (axis_bits(operand.shape, axis) for axis in (outer_axis, depth_axis))
        if core:
            return replace(operand, lanes=core.operand_lanes(outer, depth))
        # A lane holds four bytes of depth, and four lanes in a row hold the same row or column.
        # Beside an operand that is packed two to a byte, it holds as many elements, which is eight bytes.
        held = depth_run or 4 // itemsize * operand.shape[depth_axis] // min(a[-1], b[-2])
        return replace(operand, lanes=(*depth[log2(held) :][:2], *padded(outer, 3)))

    return DotLayouts(result, on_lanes(left, -2, -1), on_lanes(right, -1, -2))


def _result_layout(unit: str, shape: Shape, lanes: int, warps: int, by_rows: bool, core: Fragment | None) -> Layout:
    batch = axis_bits(shape, 0) if len(shape) == 3 else ()
    m, n = axis_bits(shape, -2), axis_bits(shape, -1)
    if unit == "fma":
        return _scalar_layout(shape, batch, m, n, lanes, warps)
    if core:
        tiles = _warp_bits(m[log2(core.side) :], n[log2(core.side) :], core.by_rows)
        return deal(shape, (*core.result_lanes(m, n), *batch, *tiles), lanes, warps)
    tiles = _warpgroup_bits(m, n) if unit == "wgmma" else (*batch, *_warp_bits(m[4:], n[3:], by_rows))
    return deal(shape, (*padded(n, 3)[1:], *padded(m, 3), *tiles), lanes, warps)


def _warpgroup_bits(m: Bits, n: Bits) -> Bits:
    """Four warps share 64 rows. Further warpgroups take further rows, and then halve the columns."""
    return (*m[4:], *reversed(n[4:]))


def _warp_bits(m: Bits, n: Bits, by_rows: bool) -> Bits:
    """Shares out the bits that count whole fragments. Halving the longer side each time keeps its operands small."""
    rows, columns, bits = list(m), list(n), []
    while rows or columns:
        bits.append(rows.pop(0) if rows and (by_rows or len(rows) >= len(columns)) else columns.pop())
    return tuple(bits)


def _scalar_layout(shape: Shape, batch: Bits, m: Bits, n: Bits, lanes: int, warps: int) -> Layout:
    """Each thread gets a patch that is nearly square, which needs the fewest operands.

    Shared memory serves reads of 16 bytes in half the time if each two lanes of four want the same ones. So where both
    operands are read in such vectors, four lanes in a row take two by two patches.
    """
    own = max(len(m) + len(n) - max(log2(lanes * warps) - len(batch), 0), 0)
    own_rows = max(min(own // 2, len(m)), own - len(n))
    own_columns = own - own_rows
    spread = n[min(own_columns, 2) :][: len(n) - own_columns]
    if min(own_rows, own_columns) < 2:
        return deal(shape, (*spread, *m[own_rows:], *batch), lanes, warps)
    down = m[2:][: len(m) - own_rows]
    return deal(shape, (*spread[:1], *down[:1], *spread[1:3], *down[1:], *spread[3:], *batch), lanes, warps)


@cache
def tensor_layout(buffer: TmemBuffer, warps: int, by_rows: bool) -> Layout:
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


def scale_layouts(dot: Dot, layouts: DotLayouts) -> Iterator[tuple[Value, Layout]]:
    """For an MFMA, each group of lanes holds the scales of one block of an instruction's depth. For `mma.sync`, four
    lanes share all those of a column of B, or of two rows of A that are eight apart."""
    for scale, operand, axis in zip(dot.scales, (layouts.a, layouts.b), (0, 1), strict=False):
        rows, blocks = axis_bits(scale.shape, 0), axis_bits(scale.shape, 1)
        warps = operand.moved(scale.shape, dict(zip(axis_bits(operand.shape, axis), rows, strict=True))).warps
        if dot.fragment:
            lanes = replace(dot.fragment, run=1).operand_lanes(rows, blocks)
        else:
            lanes = (padded(rows, 4)[3] if axis == 0 else 0, 0, *padded(rows, 3))
        yield scale, Layout(scale.shape, lanes, warps)


def ring_layouts(
    ops: Iterable[Op], uses: Uses, of_dot: Callable[[Dot], DotLayouts], lanes: int, warps: int
) -> Iterator[tuple[Value, Layout]]:
    """The layouts of the tiles that pass through rings, wherever a schedule has put their reads and writes.

    An operand is read as its dot needs it. A tile whose ring is contiguous along another axis than its source is turned
    within each thread.
    """
    for op in ops:
        if isinstance(op, Dot) and (op.fragment or op.depth_run or _is_rolled(op, uses)):
            wanted = (op.a, of_dot(op).a), (op.b, of_dot(op).b)
            yield from (wish for wish in wanted if any(isinstance(at, _MADE_TO_FIT) for at in _origins(wish[0], uses)))
        if isinstance(op, Dot):
            yield from scale_layouts(op, of_dot(op))
        elif isinstance(op, ir.WriteShared) and isinstance(op.view.op, ir.Slot):
            if (buffer := ir.buffer_of(op.view)).swizzle.mixing is None:
                continue
            across, itemsize = buffer.swizzle.order[0], buffer.dtype.itemsize
            for load in _origins(op.value, uses):
                if not isinstance(load, ir.Load) or not load.vector or load.vector.axis == across:
                    continue
                if layout := turning(buffer.shape, itemsize, load.vector.axis, load.vector.width, across, lanes, warps):
                    yield op.value, layout


def _is_rolled(dot: Dot, uses: Uses) -> bool:
    reads = (op for op in _origins(dot.a, uses) if isinstance(op, ir.ReadShared))
    return dot.unit == "fma" and any(isinstance(read.view.op, ir.View) for read in reads)


def _origins(value: Value, uses: Uses) -> Iterator[Op]:
    """The ops that `value` comes from by way of loops, branches, casts and views."""
    return uses.origins(value, lambda op: isinstance(op, ir.Cast | ir.Bitcast | ir.Permute | ir.Copy))
