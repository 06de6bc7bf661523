"""Writing a kernel again as the shares of its tiles that `Demands` has found to be needed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from headrace import ir
from headrace.analysis.shares import Axis, Demands
from headrace.ir import Block, Builder, Kernel, Op, Value
from headrace.ir.slices import sliced

Piece = tuple[int, int] | None  # an axis and which of the shares that are written along it, or the whole


class PieceWriter(ABC):
    """Writes each op once for each piece of it that is needed. Loops and branches stay whole, and carry the pieces.

    Along an axis, `written` shares are made: all of them, or just one that stands for whichever is a CTA's own.
    """

    def __init__(self, kernel: Kernel, demands: Demands, written: int) -> None:
        self.demands, self._written = demands, written
        self.b = Builder()
        self.made: dict[Value, dict[Piece, Value]] = defaultdict(dict, {p: {None: p} for p in kernel.params})

    @abstractmethod
    def add(self, op: Op, twin: Op, piece: Piece) -> Sequence[Value]:
        """Add what makes a piece of `op`, given a `twin` of it that has the operands for that."""

    def write(self, block: Block) -> None:
        for op in block.ops:
            self.b.location = op.location
            if isinstance(op, ir.Control):
                self._write_control(op)
            else:
                self.write_op(op)

    def write_op(self, op: Op) -> None:
        axes = [None] if isinstance(op, ir.Promise) else self.demands.of_op.get(op, ())  # a promise is of a parameter
        for piece in self._pieces(axes):
            for old, new in zip(op.results, self.add(op, self._twin(op, piece), piece), strict=True):
                self.made[old][piece], new.name = new, old.name

    def _pieces(self, axes: Iterable[Axis]) -> Iterator[Piece]:
        for axis in axes:
            yield from [None] if axis is None else [(axis, share) for share in range(self._written)]

    def _twin(self, op: Op, piece: Piece) -> Op:
        axis, share = piece or (None, 0)
        needed = zip(op.operands, self.demands.operand_axes(op, axis) or (), strict=True)
        operands = iter([self.made[value][None if along is None else (along, share)] for value, along in needed])
        twin = op.clone({value: self.made[value][None] for value in op.inputs() if None in self.made[value]})
        twin.map_operands(lambda _: next(operands))
        return twin

    def _write_control(self, op: ir.Control) -> None:
        """A value that is passed on in several pieces becomes several."""
        wanted = (self.demands.of_value.get(result, ()) for result in op.results)
        passed = [(i - len(op.results), piece) for i, axes in enumerate(wanted) for piece in self._pieces(axes)]

        def picked(values: Sequence[Value]) -> list[tuple[Value, Piece]]:
            return [(values[from_end], piece) for from_end, piece in passed]

        def pieces_of(values: Sequence[Value]) -> list[Value]:
            return [self.made[value][piece] for value, piece in picked(values)]

        fields: dict[str, Any] = {}
        for name in op.operand_fields:
            held = getattr(op, name)
            fields[name] = tuple(pieces_of(held)) if name == "inits" else self.made[held][None]
        for name, region in zip(op.region_fields, op.regions, strict=True):
            fields[name] = new = Block()
            index: list[tuple[Value, Piece]] = [(op.index, None)] if isinstance(op, ir.For) else []
            for arg, piece in index + picked(region.args) if region.args else ():
                shape = sliced(arg.shape, piece[0] if piece else None, self.demands.count)
                new.args.append(Value(ir.Tile(shape, arg.dtype), name=arg.name))
                self.made[arg][piece] = new.args[-1]
            with self.b.inside(new):
                self.write(region)
            new.yields = [self.made[region.yields[0]][None]] if name == "test" else pieces_of(region.yields)
        for (old, piece), result in zip(picked(op.results), self.b.add(op.changed(**fields)).results, strict=True):
            self.made[old][piece], result.name = result, old.name
