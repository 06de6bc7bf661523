"""Tiles that are gathered in runs of neighbouring rows, as a paged cache's are. Each run is a window of its own.

    %page = load %table + %tokens / 16                %page0, %page1 = load %table + ..., load %table + ...
    %k = load %cache + %page * ... + %tokens % 16  ->  %k = load_box %cache, <origin of run 0>, later=<that of run 1>

The tile of pointers is cut into runs. Whatever is the same throughout a run, or counts up by one, is then a scalar.
"""

from __future__ import annotations

from math import prod

from headrace import ir
from headrace.analysis import Alignment, LaunchExpressions, Uses
from headrace.analysis.affine import NotAffine
from headrace.analysis.alignment import Axis as Facts
from headrace.analysis.running import RunningAffine
from headrace.ir import Builder, Edits, Kernel, Shape, Value
from headrace.optimize.accesses.box import Box
from headrace.optimize.accesses.windows import WindowFinder
from headrace.targets import Target

_FEWEST_ROWS = 8  # a swizzle repeats every eight
_DEEPEST = 64  # ops in a chain that computes an address or a mask


def is_gathered(access: ir.Access, uses: Uses) -> bool:
    """Whether it loads a matrix from addresses that depend on a loaded tile."""
    shape = access.pointer.shape
    if not isinstance(access, ir.Load) or len(shape) != 2 or min(shape) < _FEWEST_ROWS or not access.vector:
        return False
    scalars = {value for value in uses.users if not value.shape}
    return any(isinstance(op, ir.Load) and op.result.shape for op in uses.closure([access.pointer], stop=scalars))


class PageFinder:
    """It trusts no hint: those on gathered rows are often untrue, and harmless only while each has its own address."""

    def __init__(self, kernel: Kernel, uses: Uses, launch: LaunchExpressions, edits: Edits, target: Target) -> None:
        self.alignment = Alignment(kernel, lambda value: launch.ranges[value][0] >= 0)
        self.affine = RunningAffine(uses, launch, self.alignment)
        self.windows = WindowFinder(self.affine, self.alignment, kernel.params)
        self.edits, self.tuning = edits, target.tuning
        self.elements: dict[tuple[Value, Shape], Value] = {}

    def box(self, load: ir.Load) -> Box:
        """With the longest runs that there are."""
        assert load.vector is not None
        axis, shape = 1 - load.vector.axis, load.pointer.shape
        row_bytes = shape[1 - axis] * load.result.dtype.itemsize
        fewest = max(_FEWEST_ROWS, self.tuning.smallest_tma_run // row_bytes, shape[axis] // self.tuning.most_tma_runs)
        fewest, rows = min(fewest, shape[axis]), shape[axis]
        while True:
            try:
                return self.in_runs(load, axis, rows)
            except NotAffine as refusal:
                if (rows := rows // 2) < fewest:
                    raise NotAffine(f"it is gathered, and even in runs of {2 * rows} rows {refusal}") from None

    def in_runs(self, load: ir.Load, axis: int, rows: int) -> Box:
        box, *later = (self.run(load, axis, start, rows) for start in range(0, load.pointer.shape[axis], rows))
        if box.axes[-1].of_tile == axis:
            raise NotAffine("its rows are not contiguous")
        for other in later:
            if [(a.stride, a.extent) for a in other.axes] != [(a.stride, a.extent) for a in box.axes]:
                raise NotAffine("they differ in more than their places")
            box.conditions += other.conditions
            box.guards += other.guards
            box.later += [each.origin for each in other.axes]
        next(each for each in box.axes if each.of_tile == axis).side = load.pointer.shape[axis]
        return box

    def run(self, load: ir.Load, axis: int, start: int, rows: int) -> Box:
        cutter = _Cutter(self, start, rows)
        mask = load.mask and cutter.cut(load.mask, axis)
        if cutter.presumed:
            raise NotAffine("its mask depends on a tile that is loaded under another")
        box = self.windows.box(ir.Load(cutter.cut(load.pointer, axis), mask))
        own = [self.windows.margin(bound, box.axes) for bound in (self.affine.bounds(mask) if mask else [])]
        margins = [margin for along, margin in own if along.of_tile == axis]
        for presumed, side in cutter.presumed:
            for bound in self.affine.bounds(presumed):
                box.conditions += bound.conditions
                if self.windows.margin_along(bound, side, rows) not in margins:
                    raise NotAffine("its addresses are loaded under a mask that is not part of its own")
        return box

    def element(self, value: Value, at: Shape, depth: int = 0) -> Value:
        """One element as a scalar, which is computed where the tile is."""
        if not value.shape:
            return value
        if (value, at) not in self.elements:
            if depth > _DEEPEST or value.op is None:
                raise NotAffine("its addresses are carried by a loop, or take too long to compute")
            self.elements[value, at] = scalar = self._element(value.op, at, depth + 1)
            if scalar not in self.alignment:
                facts = zip(self.alignment[value], at, strict=True)
                multiple = max(each.multiple_at(i & -i or each.run) for each, i in facts)
                self.alignment[scalar] = (Facts(multiple=multiple),)
        return self.elements[value, at]

    def _element(self, op: ir.Op, at: Shape, depth: int) -> Value:
        b = self.edits.after(op)
        match op:
            case ir.Constant():
                return b.constant(op.value, op.dtype)
            case ir.Arange():
                return b.constant(op.start + at[0], ir.I32)
            case ir.Broadcast():
                old_at = tuple(i % side for i, side in zip(at, op.source.shape, strict=False))
                return self.element(op.source, old_at, depth)
            case ir.Reshape():
                flat = sum(i * prod(op.shape[axis + 1 :]) for axis, i in enumerate(at))
                old = op.source.shape
                old_at = tuple(flat // prod(old[axis + 1 :]) % side for axis, side in enumerate(old))
                return self.element(op.source, old_at, depth)
            case ir.Permute():
                return self.element(op.source, tuple(at[op.order.index(axis)] for axis in range(len(at))), depth)
            case ir.Load() | ir.Binary() | ir.Compare() | ir.Select() | ir.Cast() | ir.Offset() if _only_reads(op):
                twin = op.clone({operand: self.element(operand, at, depth) for operand in op.operands})
                twin.result.type = ir.Tile((), op.result.dtype)
                if isinstance(twin, ir.Load):
                    twin.vector = None
                return b(twin)
        raise NotAffine(f"its addresses depend on a {op.mnemonic}")


def _only_reads(op: ir.Op) -> bool:
    return not op.effects & ~ir.Effect.READS


class _Cutter:
    """Builds one run of a tile, to be analysed and never to be run."""

    def __init__(self, finder: PageFinder, start: int, rows: int) -> None:
        self.finder, self.start, self.rows, self.b = finder, start, rows, Builder()
        self.known: dict[tuple[Value, int], Value] = {}
        self.presumed: list[tuple[Value, int]] = []  # masks taken to be true wherever the run is read, with their axes

    def cut(self, value: Value, axis: int, depth: int = 0) -> Value:
        if depth > _DEEPEST:
            raise NotAffine("its addresses take too long to compute")
        if (value, axis) not in self.known:
            self.known[value, axis] = self._cut(value, axis, depth + 1)
        return self.known[value, axis]

    def _cut(self, value: Value, axis: int, depth: int) -> Value:
        b, op, rows, alignment = self.b, value.op, self.rows, self.finder.alignment
        shape = tuple(rows if i == axis else side for i, side in enumerate(value.shape))
        if prod(shape) == rows and value.dtype.is_integer and value.dtype is not ir.I1:
            facts, at = alignment[value][axis], tuple(self.start * (i == axis) for i in range(len(shape)))
            if facts.same >= rows:
                return b.broadcast(self.finder.element(value, at), shape)
            if min(facts.run, facts.multiple) >= rows:
                steps = b.cast(b(ir.Reshape(b(ir.Arange(0, rows)), shape)), value.dtype)
                return b.binary("add", steps, self.finder.element(value, at))
            if isinstance(op, ir.Load) and op.mask and alignment[op.pointer][axis].same >= rows:
                self.presumed.append((self.cut(op.mask, axis, depth), axis))
                return b.broadcast(self.finder.element(value, at), shape)
        match op:
            case ir.Constant():
                return b.constant(op.value, op.dtype, shape)
            case ir.Arange():
                return b(ir.Arange(op.start + self.start, rows))
            case ir.Broadcast():
                repeats = not op.source.shape or op.source.shape[axis] == 1
                return b.broadcast(op.source if repeats else self.cut(op.source, axis, depth), shape)
            case ir.Reshape() if [*_long_sides(op.source).values()] == [*_long_sides(value).values()]:
                old = dict(zip(_long_sides(value), _long_sides(op.source), strict=True))[axis]
                return b(ir.Reshape(self.cut(op.source, old, depth), shape))
            case ir.Permute():
                return b(ir.Permute(self.cut(op.source, op.order[axis], depth), op.order))
            case ir.Binary() | ir.Compare() | ir.Cast() | ir.Offset():
                twin = op.clone({operand: self.cut(operand, axis, depth) for operand in op.operands})
                twin.result.type = ir.Tile(shape, value.dtype)
                return twin.result
        raise NotAffine("they are not known to be neighbours")


def _long_sides(value: Value) -> dict[int, int]:
    return {axis: side for axis, side in enumerate(value.shape) if side > 1}
