"""Changing IR: one walk that replaces ops, and edits that are collected and then made at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from headrace.ir.builder import Builder
from headrace.ir.core import Block, Op, Value


def rewrite(block: Block, rule: Callable[[Builder, Op], Sequence[Value] | None]) -> None:
    """Offer each op to `rule`, inner ops first, with a builder that inserts in front of it.

    If the rule gives values, they replace the op's results and the op is dropped. If it gives None, the op stays.
    """
    replacements: dict[Value, Value] = {}

    def current(value: Value) -> Value:
        return replacements.get(value, value)

    def visit(block: Block) -> None:
        old, block.ops = block.ops, []
        for op in old:
            op.map_operands(current)
            for region in op.regions:
                visit(region)
            before = op.results
            values = rule(Builder(block.ops, like=op), op)
            if values is None:
                block.ops.append(op)
            else:
                replacements.update(zip(before, values, strict=True))
        block.yields = [current(value) for value in block.yields]

    visit(block)


class Edits:
    """Changes that take effect on `apply`, so that analyses of the old IR hold while they are planned.

    An op inserted next to another takes its location, its place in the schedule and its partition.
    """

    def __init__(self, top: Block) -> None:
        self._top = top
        self._first: list[Op] = []
        self._before: dict[Op, list[Op]] = defaultdict(list)
        self._after: dict[Op, list[Op]] = defaultdict(list)
        self._removed: set[Op] = set()
        self._replacements: dict[Value, Value] = {}

    def first(self, like: Op) -> Builder:
        """Inserts at the very top."""
        b = Builder(self._first)
        b.location = like.location
        return b

    def before(self, op: Op) -> Builder:
        return Builder(self._before[op], like=op)

    def after(self, op: Op) -> Builder:
        return Builder(self._after[op], like=op)

    def replace(self, op: Op, *values: Value) -> None:
        self._removed.add(op)
        self._replacements.update(zip(op.results, values, strict=True))

    def rename(self, old: Value, new: Value) -> None:
        self._replacements[old] = new

    def apply(self) -> None:
        for block in self._top.blocks():
            runs = ((*self._before[op], op, *self._after[op]) for op in block.ops)
            block.ops = [op for run in runs for op in run if op not in self._removed]
        self._top.ops[:0] = self._first
        self._top.substitute(self._replacements)
