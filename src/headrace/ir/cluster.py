"""Ops for a program that is spread over a cluster of CTAs. The compiler makes these, or a Gluon kernel has them."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from typing import Literal

from headrace.ir.builder import Builder
from headrace.ir.core import Effect, Op, Value, op
from headrace.ir.types import I1, I32, Shape, Tile, Type
from headrace.layout import Sharing


@op("cta_rank")
class CtaRank(Op):
    """Which of the program's `ctas` this is."""

    ctas: int

    def infer(self) -> Iterable[Type]:
        return (Tile((), I32),)


@op("is_paired")
class IsPaired(Op):
    """Whether the launcher has put the CTAs in pairs, for multicast."""

    def infer(self) -> Iterable[Type]:
        return (Tile((), I1),)


@op("exchange")
class Exchange(Op):
    """`source` as each of the program's `ctas` has it, along a new first axis. All of them must run this together."""

    source: Value
    ctas: int

    def infer(self) -> Iterable[Type]:
        return (Tile((self.ctas, *self.source.shape), self.source.dtype),)


@op("own_share")
class OwnShare(Op):
    """The elements of `source` that this CTA holds, as a tile. `ctas` are those of a `Sharing`, and of its layout."""

    source: Value
    ctas: tuple[int, ...]

    def infer(self) -> Iterable[Type]:
        return (Tile(Sharing(self.source.shape, self.ctas).own_shape, self.source.dtype),)


@op("all_shares")
class AllShares(Op):
    """Undo `own_share`: the tile of this `shape` of which each CTA has `source`. Nothing moves."""

    source: Value
    shape: Shape

    def infer(self) -> Iterable[Type]:
        return (Tile(self.shape, self.source.dtype),)


@op("reshare")
class Reshare(Op):
    """A tile of this `shape` is shared out by `old`, and `source` is this CTA's share. Gives its share by `new`."""

    source: Value
    shape: Shape
    old: tuple[int, ...]
    new: tuple[int, ...]

    @property
    def crosses(self) -> bool:
        """Whether a CTA needs what it does not have. If so, all of them must run this together."""
        return any(old not in (0, new) for old, new in zip(self.old, self.new, strict=True))

    def infer(self) -> Iterable[Type]:
        fits = len(self.old) == len(self.new) and Sharing(self.shape, self.old).own_shape == self.source.shape
        self.require(fits, f"needs a share of {list(self.shape)}")
        return (Tile(Sharing(self.shape, self.new).own_shape, self.source.dtype),)


@op("cluster_barrier", Effect.ORDERS)
class ClusterBarrier(Op):
    """All threads of all the CTAs meet, and each then sees what the others did before. It may be taken in two steps."""

    step: Literal["arrive", "wait", "both"] = "both"


def is_first(b: Builder, ctas: int, ranks: int) -> Value:
    """Whether these bits of the CTA's rank are all zero."""
    return b.compare("eq", b.binary("and", b(CtaRank(ctas)), ranks), 0)


def share_start(b: Builder, sharing: Sharing, axis: int) -> Value:
    """The first coordinate of this CTA's share along `axis`."""
    rank, start = b(CtaRank(1 << len(sharing.ctas))), b.constant(0, I32)
    for bit in sharing.along(axis):
        is_set = b.binary("and", b.binary("shr", rank, sharing.ctas.index(bit)), 1)
        start = b.binary("add", start, b.binary("mul", is_set, bit // prod(sharing.shape[axis + 1 :])))
    return start
