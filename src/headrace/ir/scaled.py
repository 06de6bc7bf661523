"""The product of block-scaled matrices."""

from __future__ import annotations

from collections.abc import Iterable

from headrace.ir.core import Block, Op, Value, op
from headrace.ir.types import Type


@op("scaled_dot")
class ScaledDot(Op):
    """`acc + a @ b`, where each group of elements along the depth shares a scale. A scale is [rows or columns, groups].

    `plain` computes the same with ordinary ops, and is what the op means. The other fields are there for tensor cores
    that can do it all themselves: `formats` name those of `a` and `b`, whose four-bit elements come two to a byte.
    """

    a: Value
    b: Value
    acc: Value
    a_scale: Value | None
    b_scale: Value | None
    formats: tuple[str, str]
    packed_along_depth: bool
    plain: Block

    def infer(self) -> Iterable[Type]:
        self.require(not self.plain.args, "needs a region with no arguments")
        self.require([value.type for value in self.plain.yields] == [self.acc.type], "must yield the product")
        return (self.acc.type,)
