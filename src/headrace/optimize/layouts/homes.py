"""Choosing the layout in which each tile is computed.

Index arithmetic gets none: it is *cheap*, meaning that it is made of aranges, scalars and broadcasts of smaller tiles,
and is recomputed in the layout of each user. Every other tile gets one *home*. The ops that care most, dots and then
the widest memory accesses, state a wish; each wish spreads along the edges that cost nothing, and stops at tiles that
already have a home. Where two regions meet, and only there, a conversion will be needed.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator
from functools import cache, cached_property
from math import prod
from typing import NamedTuple

from headrace import ir
from headrace.analysis import Uses
from headrace.analysis.uses import merges
from headrace.analysis.work import addressing
from headrace.ir import Kernel, Op, Value
from headrace.layout import Layout, axis_bits, blocked, log2
from headrace.layout.distributed import deal
from headrace.optimize.layouts.dots import DotLayouts, dot_layouts, ring_layouts, tensor_layout
from headrace.targets import WIDEST_ACCESS, Target

Wish = tuple[Value, Layout]

_VIEW = ir.Reshape | ir.Permute
_DEEPEST = 48  # a longer chain of cheap ops is no longer cheap


class _Rank(NamedTuple):
    """How much an access cares about its layout."""

    elements: int
    contiguous: bool
    vectorised: bool
    written_bits: int  # of an element. In a wider layout, each instruction would write only half of every sector.
    width: int
    loop_depth: int


class Homes:
    def __init__(self, kernel: Kernel, target: Target, warps: int) -> None:
        self._target, self._lanes, self._warps = target, target.lanes, warps
        self._ops = list(kernel.body.walk())
        self._uses = Uses(kernel.body)
        defined = [value for block in kernel.body.blocks() for value in block.args]
        defined += [result for op in self._ops for result in op.results]
        self.given = {value: value.layout for value in defined if value.layout}  # these stand
        self._cheap = self._find_cheap()
        self._merged: dict[Value, list[Value]] = defaultdict(list)
        for op in self._ops:
            for names, sources in merges(op):
                for value in (*names[1:], *sources):
                    self._merged[names[0]].append(value)
                    self._merged[value].append(names[0])
        self._carried = {value for op in self._ops if isinstance(op, ir.For) for value in op.body.yields}
        self._by_rows = sum(isinstance(op, ir.Dot) for op in self._ops) > 1
        self._reduces = any(isinstance(op, ir.Reduce) for op in self._ops)
        self._homes: dict[Value, Layout] = dict(self.given)
        self._offered: set[Wish] = set()
        for wish in self._wishes():
            self._spread(wish)

    def is_cheap(self, value: Value) -> bool:
        return value in self._cheap

    def is_recomputed(self, value: Value) -> bool:
        return value in self._cheap or (isinstance(value.op, _VIEW) and value.is_tile and value not in self.given)

    def of(self, value: Value) -> Layout:
        """The layout in which `value` is to be had for nothing."""
        return self._homes.get(value) or blocked(value.shape, self._lanes, self._warps)

    def of_dot(self, dot: ir.Dot) -> DotLayouts:
        if all(value in self.given for value in (dot.result, dot.a, dot.b) if value.is_tile):
            return DotLayouts(*(self.given.get(value) or self.of(value) for value in (dot.result, dot.a, dot.b)))
        return dot_layouts(dot, self._lanes, self._warps, self._by_rows)

    def of_tensor(self, access: ir.ReadTmem | ir.WriteTmem) -> Layout:
        if written := self.given.get(access.result if isinstance(access, ir.ReadTmem) else access.value):
            return written
        return tensor_layout(ir.tmem_buffer_of(access.view), self._warps, self._reduces)

    def of_buffer(self, tile: Value, view: Value) -> Layout:
        """The layout in which `tile` is read from `view`, or written to it, in the widest accesses.

        For what narrow loads bring, that is the widest which suits them too. A conversion would go through shared
        memory itself, and a thread's neighbouring loads share the registers of one address.
        """
        axis, widest = ir.buffer_of(view).swizzle.order[0], WIDEST_ACCESS // tile.dtype.itemsize
        layouts = [self._blocked(tile.shape, axis, widest >> halvings) for halvings in range(log2(widest) + 1)]
        loads = [op for op in self._uses.origins(tile, lambda op: False) if isinstance(op, ir.Load)]
        return next((layout for layout in layouts if all(self.suits(load, layout) for load in loads)), layouts[0])

    def in_every_warp(self, vector: Value) -> Layout:
        return deal(vector.shape, axis_bits(vector.shape, 0)[: log2(self._lanes)], self._lanes, self._warps)

    def of_access(self, access: ir.Access) -> Layout:
        """The layout of an access: its data's, if that costs less than a better one and a conversion would."""
        if access.pointer in self.given:
            return self.given[access.pointer]
        data = _data_of(access)
        home = self._homes.get(data) if data else None
        # To convert a vector that a loop loads for its next trip would be to wait for it.
        travels = isinstance(access, ir.Load) and data in self._carried and max(data.shape) == prod(data.shape)
        if home and (travels or self.suits(access, home) or not self.given.keys().isdisjoint(access.results)):
            return home
        best = self._coalesced(access)
        bytewise = ir.pointee_of(access.pointer).bits == 8 and best.vector
        return _keeping_pairs(best, access.vector.axis, home) if home and access.vector and bytewise else best

    def suits(self, access: ir.Access, layout: Layout) -> bool:
        best = self._coalesced(access)
        size, line = ir.pointee_of(access.pointer).itemsize * self._lanes, self._target.line_bytes
        moved = (len(layout.elements) + len(best.elements)) * size / line
        conversion = self._target.tuning.conversion_barrier_lines + moved
        return _lines(access, layout, line) <= _lines(access, best, line) + conversion

    def _find_cheap(self) -> set[Value]:
        # Folding a tile needs one definite layout for it.
        folded = {value for op in self._ops if isinstance(op, ir.Combining) for value in op.operands}
        depth: dict[Value, int] = {}
        work: dict[Value, frozenset[Op]] = defaultdict(frozenset)
        for op in self._ops:
            if len(op.results) != 1 or not op.result.is_tile or op.result in self.given:
                continue
            plain = ir.is_plain(op) or isinstance(op, ir.Copy | _VIEW)
            if isinstance(op, ir.Constant | ir.Arange | ir.Broadcast):
                depth[op.result] = 1 + max((depth.get(value, 0) for value in op.operands), default=0)
            elif self._moves_along(op) and op.operands[0] not in depth and op.operands[1] in depth:
                depth[op.result] = 1 + depth[op.operands[1]]
            elif plain and op.result not in folded:
                below = max(depth.get(value, _DEEPEST) if value.shape else 0 for value in op.operands)
                ops = frozenset([op]).union(*(work[value] for value in op.operands)) if below < _DEEPEST else ()
                if ops and (len(ops) <= self._target.tuning.recomputed_ops or op in self._addressing):
                    depth[op.result], work[op.result] = below + 1, frozenset(ops)
        return set(depth)

    def _moves_along(self, op: Op) -> bool:
        """Whether `op` advances a vector of pointers that its loop does not change, and so would convert only once."""
        is_vector = isinstance(op, ir.Offset) and len(op.result.shape) == 1
        return is_vector and self._uses.outermost_site(op, op.operands[:1]) is not op

    @cached_property
    def _addressing(self) -> set[Op | Value]:
        return addressing(self._ops, self._uses)

    def _wishes(self) -> Iterator[Wish]:
        """What the ops would like, the most pressing first."""
        dots = sorted((op for op in self._ops if isinstance(op, ir.Dot)), key=lambda op: -self._uses.loop_depth(op))
        for dot in dots:
            self._homes[dot.result] = self.of_dot(dot).result
        reads = {op.result: self.of_tensor(op) for op in self._ops if isinstance(op, ir.ReadTmem)}
        self._homes |= reads
        yield from self.given.items()
        yield from reads.items()
        yield from ((dot.result, self.of_dot(dot).result) for dot in dots)
        yield from ((op.value, self.of_tensor(op)) for op in self._ops if isinstance(op, ir.WriteTmem))
        yield from ring_layouts(self._ops, self._uses, self.of_dot, self._lanes, self._warps)
        for dot in dots:
            if dot.a.is_tile and not self.of_dot(dot).a.copies:
                yield dot.a, self.of_dot(dot).a
        for dot in dots:
            if dot.unit == "mma_sync" and dot.b.is_tile and not self.of_dot(dot).b.copies:
                yield dot.b, self.of_dot(dot).b
        for op in self._ops:
            if isinstance(op, ir.Combining) and op.pinned:
                yield op.sources[0], self._blocked(op.sources[0].shape, *op.pinned)
        for _, wishes in sorted(self._access_wishes(), key=lambda entry: entry[0], reverse=True):
            yield from wishes
        tiles = [result for op in self._ops for result in op.results if result.is_tile and result not in self._cheap]
        for value in sorted(tiles, key=lambda value: -prod(value.shape)):
            yield value, blocked(value.shape, self._lanes, self._warps)

    def _access_wishes(self) -> Iterator[tuple[_Rank, list[Wish]]]:
        accesses = [(op, op.vector.width) for op in self._ops if isinstance(op, ir.Access) and op.vector]
        deepest = max((self._uses.loop_depth(op) for op, _ in accesses), default=0)
        widest = max((width for _, width in accesses), default=1)
        for op in self._ops:
            if isinstance(op, ir.Access) and op.pointer.shape and (vector := op.vector):
                layout, data, depth = self._coalesced(op), _data_of(op), self._uses.loop_depth(op)
                run, bits = layout.run(vector.axis), ir.pointee_of(op.pointer).bits
                busy_writer = op.effects & ir.Effect.WRITES and depth == deepest and vector.width < widest
                written = bits if busy_writer and min(run, vector.width) * bits >= 8 * WIDEST_ACCESS else 0
                rank = _Rank(prod(layout.shape), vector.run > 1, run > 1, written, vector.width, depth)
                yield rank, [(data, layout)] if data and data not in self._cheap else needs(op, layout)
            elif isinstance(op, ir.ReadShared | ir.WriteShared):
                data = op.result if isinstance(op, ir.ReadShared) else op.value
                rank = _Rank(prod(data.shape), True, True, 0, 16 // data.dtype.itemsize, -1)
                yield rank, [(data, self.of_buffer(data, op.view))]

    def _spread(self, first: Wish) -> None:
        queue = deque([first])
        while queue:
            value, layout = wish = queue.popleft()
            if not value.is_tile or wish in self._offered:
                continue
            if value in self._cheap and value.op:
                self._offered.add(wish)
                queue += needs(value.op, layout)
            elif self._homes.setdefault(value, layout) == layout:
                self._offered.add(wish)
                queue += self._neighbours(value, layout)

    def _neighbours(self, value: Value, layout: Layout) -> Iterator[Wish]:
        """The layouts that would cost nothing next to `value` in `layout`."""
        for other in self._merged[value]:
            yield other, layout
        if isinstance(value.op, ir.Dot):
            yield value.op.acc, layout
        elif value.op is not None:
            yield from needs(value.op, self.of_access(value.op) if isinstance(value.op, ir.Access) else layout)
            if isinstance(value.op, ir.Elementwise | ir.Combining | ir.Split):
                yield from ((sibling, layout) for sibling in value.op.results)
        for user in self._uses.users[value]:
            after = layout
            match user:
                case ir.Store() | ir.Atomic() if value is user.value:
                    yield from needs(user, self.of_access(user))
                    continue
                case ir.Reduce():
                    yield from ((source, layout) for source in user.sources)
                    after = layout.without(user.axis)
                case ir.Split():
                    after = layout.without(len(value.shape) - 1)
                case ir.Join():
                    after = layout.paired()
                case ir.Reshape():
                    after = layout.reshaped(user.shape)
                case ir.Permute():
                    after = layout.permuted(user.order)
                case ir.Gather() if value is user.index:
                    pass
                case _ if not isinstance(user, ir.Elementwise | ir.Scan | ir.Copy):
                    continue
            yield from ((result, after) for result in user.results)

    def _blocked(self, shape: ir.Shape, axis: int, width: int) -> Layout:
        """As wide as `width`, unless that would leave threads idle."""
        share = max(prod(shape) // (self._lanes * self._warps), 1)
        return blocked(shape, self._lanes, self._warps, axis, min(width, share, shape[axis]))

    def _coalesced(self, access: ir.Access) -> Layout:
        shape, vector = access.pointer.shape, access.vector or ir.Vector(-1, 1, 1)
        if isinstance(access, ir.CopyAsync):
            return _copy_layout(ir.buffer_of(access.view), vector.width, self._lanes, self._warps)
        return self._blocked(shape, vector.axis, vector.width)


def needs(op: Op, layout: Layout) -> list[Wish]:
    """The layouts in which `op` needs its tiles, in order to give its results in `layout`."""
    match op:
        case ir.Broadcast() if op.source.shape:
            return [(op.source, layout.collapsed(op.source.shape))]
        case ir.Reshape():
            layout = layout.reshaped(op.source.shape)
        case ir.Permute():
            layout = layout.permuted(tuple(op.order.index(axis) for axis in range(len(op.order))))
        case ir.Join():
            layout = layout.without(len(op.left.shape))
        case ir.Split():
            layout = layout.paired()
        case ir.Gather():
            return [(op.index, layout)]
        case ir.Elementwise() | ir.Access() | ir.Scan() | ir.Copy() | ir.GatherShared():
            pass
        case _:
            return []
    return [(value, layout) for value in op.operands if value.is_tile]


def _data_of(access: ir.Access) -> Value | None:
    if isinstance(access, ir.Store | ir.Atomic):
        return access.value
    return access.result if isinstance(access, ir.Load) else None


def _keeping_pairs(layout: Layout, axis: int, other: Layout) -> Layout:
    """`layout`, changed off its contiguous `axis` so that a thread keeps the pairs of bytes that it has in `other`.

    Shared memory transposes nothing smaller than 16 bits, so they would otherwise go through it one at a time.
    """
    spare = [bit for bit in layout.registers if bit not in layout.vector]
    if not (spare and other.vector) or other.vector[0] in (*axis_bits(layout.shape, axis), *layout.registers):
        return layout
    threads = [bit for bit in (*layout.threads, spare[-1]) if bit != other.vector[0]]
    return deal(layout.shape, threads, 1 << len(layout.lanes), 1 << len(layout.warps))


@cache
def _copy_layout(buffer: ir.Buffer, width: int, lanes: int, warps: int) -> Layout:
    """Threads follow the order of shared memory. A warp that spreads over several slabs copies far more slowly."""
    itemsize = buffer.dtype.itemsize
    offsets = buffer.swizzle.plain_offsets(buffer.shape, itemsize)
    run = max(min(width, prod(buffer.shape) // (lanes * warps)), 4 // itemsize, 1)
    return deal(buffer.shape, sorted(offsets, key=offsets.__getitem__)[log2(run) :], lanes, warps)


def _lines(access: ir.Access, layout: Layout, line: int) -> float:
    """How many lines of memory the instructions of one warp touch, in all. One that moves less than a word a lane
    counts three more, for packing or unpacking such pieces."""
    vector, itemsize = access.vector or ir.Vector(-1, 1, 1), ir.pointee_of(access.pointer).itemsize
    near = axis_bits(layout.shape, vector.axis)[: log2(min(vector.run, line // itemsize))]
    width = min(vector.width, layout.run(vector.axis))
    lines = 2 ** sum(bit != 0 and bit not in near for bit in layout.lanes)
    return len(layout.elements) / width * (lines + 3 * (width * itemsize < 4))
