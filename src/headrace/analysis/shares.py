"""Which share of each tile a CTA of a cluster, or one of several teams, must compute.

A *share* of a tile is one of its equal slices along an axis, the one that the CTA's rank picks; with None for an axis
it is the whole tile. Each write to memory picks an axis, and demand flows backwards from there. A tile that is needed
in two ways is computed in both, so demands never conflict: at worst, CTAs repeat each other's work.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import prod

from headrace import ir
from headrace.analysis.uses import merges
from headrace.ir import Effect, Kernel, Op, Shape, Value
from headrace.targets import Target

Axis = int | None
Demand = tuple[Op | Value, Axis]

_BOX_ROW = 16  # bytes; the least that a box may be wide


def _tile_of(op: Op) -> Value | None:
    """The value whose axes are those along which `op` can be shared out."""
    if isinstance(op, ir.Store | ir.StoreBox):
        return op.value
    if isinstance(op, ir.Assert):
        return op.condition
    return op.results[0] if op.results else None


class Demands:
    """`of_op` has the axes along which each op is to be run, and `of_value` those along which each value is needed.

    A subclass records what is wanted in the end, of tiles that are cut into `count` shares.
    """

    def __init__(self, kernel: Kernel, count: int) -> None:
        self.count = count
        self.of_op: dict[Op, list[Axis]] = {}
        self.of_value: dict[Value, list[Axis]] = {}
        self.ops = list(_program_ops(kernel.body))
        self._merged = {name: merge for op in self.ops for merge in merges(op) for name in merge[0]}
        self.once = {op for op in self.ops if op.effects & Effect.WRITES}  # all others may be repeated

    def needed_whole(self, op: Op) -> list[Demand]:
        """What an op that writes no tile asks for by itself."""
        if isinstance(op, ir.Control):
            return [(value, None) for value in _controls(op)]
        return [(op, None)] if op.effects & ~Effect.READS and not isinstance(op, ir.Promise) else []

    def axes_of(self, op: Op) -> list[Axis]:
        """Those along which `op` can be shared out."""
        return [axis for axis in range(len(_shape(op))) if self.operand_axes(op, axis) is not None]

    def operand_axes(self, op: Op, axis: Axis) -> list[Axis] | None:
        """The share of each operand from which `op` makes its own along `axis`, or None if there are none."""
        operands = op.operands
        if axis is None:
            return [self.folded_axis(op)] * len(operands)
        shape = _shape(op)
        if shape[axis] < self.count:
            return None
        match op:
            case ir.Broadcast():
                return [axis if op.source.shape and op.source.shape[axis] > 1 else None]
            case ir.Reshape():
                old = op.source.shape
                leading = [i for i, side in enumerate(old) if prod(old[:i]) == prod(shape[:axis]) and side > 1]
                return [leading[0]] if leading and old[leading[0]] >= self.count else None
            case ir.Permute():
                return [op.order[axis]]
            case ir.Reduce():
                return [axis + (axis >= op.axis)] * len(operands)
            case ir.Gather() if axis == op.axis:
                return [None, axis]
            case ir.Dot() if not op.scales:
                rows, columns = len(shape) - 2, len(shape) - 1
                return [None if axis == columns else axis, None if axis == rows else axis, axis]
            case ir.BoxAccess():
                too_narrow = shape[-1] * ir.pointee_of(op.base).itemsize < _BOX_ROW * self.count
                if axis == len(shape) - 1 and too_narrow:
                    return None
                return [axis if axis < len(value.shape) else None for value in operands]
            case ir.Scan() if axis == op.axis:
                return None
            case ir.Join() if axis == len(shape) - 1:
                return None
        return [axis] * len(operands) if isinstance(op, _ALONG_ANY_AXIS) else None

    def folded_axis(self, op: Op) -> Axis:
        """For a reduction whose whole result is worked out from all shares, the axis along which those are cut."""
        return None

    def reach(self, start: Iterable[Demand]) -> list[Demand]:
        """All that `start` needs and that nothing has needed yet."""
        found: dict[Demand, None] = {}
        pending = list(start)
        while pending:
            item, axis = demand = pending.pop()
            known = self.of_op.get(item, ()) if isinstance(item, Op) else self.of_value.get(item, ())
            if demand not in found and axis not in known:
                found[demand] = None
                pending += self._needs(item, axis)
        return list(found)

    def _needs(self, item: Op | Value, axis: Axis) -> list[Demand]:
        if isinstance(item, Op):
            needs: list[Demand] = list(zip(item.operands, self.operand_axes(item, axis) or (), strict=True))
            return needs + [(value, None) for value in item.inputs() if value not in item.operands]
        if item in self._merged:
            names, sources = self._merged[item]
            return [(value, axis) for value in names + sources]
        if item.op is None:
            return []
        if item.op not in self.once and self.operand_axes(item.op, axis) is not None:
            return [(item.op, axis)]
        return [] if axis is None else [(item, None)]  # a share can be cut from the whole

    def record(self, demands: Iterable[Demand]) -> None:
        for item, axis in demands:
            axes = self.of_op.setdefault(item, []) if isinstance(item, Op) else self.of_value.setdefault(item, [])
            axes.append(axis)


class Shares(Demands):
    """Each write to memory picks the axis that leaves a CTA the least to do."""

    def __init__(self, kernel: Kernel, ctas: int, target: Target) -> None:
        super().__init__(kernel, ctas)
        self._smallest = target.tuning.smallest_cluster_reduction
        writes = [op for op in self.ops if op in self.once or isinstance(op, ir.Assert)]
        for op in self.ops:
            if op not in writes:
                self.record(self.reach(self.needed_whole(op)))
        for op in sorted(writes, key=_size, reverse=True):
            self.record(min((self.reach([(op, axis)]) for axis in self.axes_of(op) or [None]), key=self._cost))

    def folded_axis(self, op: Op) -> Axis:
        if not isinstance(op, ir.Reduce):
            return None
        shape = op.sources[0].shape
        return op.axis if shape[op.axis] > self.count and prod(shape) >= self._smallest else None

    def _cost(self, demands: Iterable[Demand]) -> float:
        """Roughly the work of one CTA."""
        return sum(_work(op) / (1 if axis is None else self.count) for op, axis in demands if isinstance(op, Op))


_ALONG_ANY_AXIS = (
    *(ir.Elementwise, ir.Access, ir.Assert, ir.Copy, ir.Hint, ir.Constant, ir.Arange),
    *(ir.Join, ir.Split, ir.Scan, ir.Gather),
)


def _program_ops(block: ir.Block) -> Iterator[Op]:
    """Every op but those in the scalar code of reductions and their like."""
    for op in block.ops:
        yield op
        for region in op.regions if isinstance(op, ir.Control) else ():
            yield from _program_ops(region)


def _controls(op: ir.Control) -> list[Value]:
    if isinstance(op, ir.For):
        return [op.start, op.stop, op.step]
    return op.test.yields if isinstance(op, ir.While) else [op.condition]


def _shape(op: Op) -> Shape:
    tile = _tile_of(op)
    return tile.shape if tile else ()


def _size(op: Op) -> int:
    return prod(_shape(op))


def _work(op: Op) -> float:
    """Counted in elements. Tensor cores do some dozens of multiplications in the time of one other op."""
    if isinstance(op, ir.Rearrangement | ir.Constant):
        return 0
    if isinstance(op, ir.Dot):
        return _size(op) * op.a.shape[-1] / 32
    return _size(op) * (4 if op.effects else 1)
