"""Ops on tensor memory (TMEM), and the tensor cores that keep their accumulators there.

Reads and writes are over when their op is. An `mma` is not: all its operands stay in use until an mbarrier that
a later `commit_mmas` arrives at has been waited for.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from headrace.ir.core import Effect, Op, Value, op
from headrace.ir.shared import Slot, check_condition, check_mbarrier, is_tile_buffer
from headrace.ir.types import I32, Tile, TmemBuffer, Type


def tmem_buffer_of(value: Value) -> TmemBuffer:
    assert isinstance(value.type, TmemBuffer)
    return value.type


def _holds(value: Value, what: str | None = None) -> bool:
    return isinstance(value.type, TmemBuffer) and value.type.slots is None and what in (None, value.type.holds)


@op("reserve_tmem", Effect.SHARED)
class ReserveTmem(Op):
    """`tcgen05.alloc`: one warp takes all the tensor memory that the program will use. Gives its address."""

    columns: int
    warp: int = 0

    def infer(self) -> Iterable[Type]:
        self.require(self.columns >= 32 and self.columns & (self.columns - 1) == 0, "needs a power of two from 32 up")
        return (Tile((), I32),)


@op("free_tmem", Effect.SHARED)
class FreeTmem(Op):
    """`tcgen05.dealloc`: the warp that reserved them gives them back. It is the first of those that run this op."""

    base: Value
    columns: int


@op("alloc_tmem", Effect.SHARED)
class AllocTmem(Op):
    """It has no `base` and no `column` until tensor memory is shared out. It may lie `over` another's columns."""

    type: TmemBuffer
    base: Value | None = None
    column: int = 0
    over: Value | None = None

    def infer(self) -> Iterable[Type]:
        return (self.type,)


@op("tmem_slot")
class TmemSlot(Slot):
    def infer(self) -> Iterable[Type]:
        self.require(isinstance(self.ring.type, TmemBuffer) and self.ring.type.slots, "needs a ring")
        return (replace(tmem_buffer_of(self.ring), slots=None),)


@op("read_tmem", Effect.READS_SHARED)
class ReadTmem(Op):
    """`tcgen05.ld`, and its wait."""

    view: Value

    def infer(self) -> Iterable[Type]:
        self.require(_holds(self.view) and not _holds(self.view, "scales"), "needs a matrix in TMEM")
        return (Tile(self.view.shape, self.view.dtype),)


@op("write_tmem", Effect.SHARED)
class WriteTmem(Op):
    """`tcgen05.st`, and its wait."""

    view: Value
    value: Value

    def infer(self) -> Iterable[Type]:
        fits = self.value.type == Tile(self.view.shape, self.view.dtype)
        self.require(_holds(self.view) and fits, "needs tensor memory of the value's type")
        return ()


@op("mma", Effect.SHARED)
class Mma(Op):
    """`tcgen05.mma`: start to add `a @ b` to `acc`, which counts as zero unless `accumulate`. The rest is as in `dot`.

    Before lowering, `b` must be in shared memory, and `a` there or in tensor memory. An `acc` of u32 beside floats
    has a sum in fp16 in the low half of each word.

    With `a_scales` and `b_scales`, it first copies those from shared memory to its `scales`, by `tcgen05.cp`. They are
    stored in blocks of 128 rows by 4, and `blocks` has, for each of the two, the offsets of those, row by row.

    If `paired`, it does the same for the next CTA, which has an `a` and an `acc` of its own, and the other half of `b`.
    """

    a: Value
    b: Value
    acc: Value
    accumulate: Value | None = None
    scales: tuple[Value, ...] = ()
    when: Value | None = None
    a_scales: Value | None = None
    b_scales: Value | None = None
    blocks: tuple[tuple[int, ...], ...] = ()
    paired: bool = False

    def infer(self) -> Iterable[Type]:
        a, b = self.a.shape, self.b.shape
        self.require(len(a) == len(b) == 2 and a[1] == b[0], "needs matrices")
        self.require(_holds(self.acc, "accumulator"), "needs an accumulator in TMEM")
        self.require(self.acc.shape == (a[0], b[1] << self.paired), "needs an accumulator of the product's shape")
        self.require(all(_holds(scale, "scales") for scale in self.scales), "needs its scales in tensor memory")
        copied = [source for source in (self.a_scales, self.b_scales) if source]
        self.require(len(copied) == len(self.blocks) in (0, len(self.scales)), "needs to copy all its scales, or none")
        check_condition(self, self.accumulate)
        check_condition(self, self.when)
        return ()


@op("copy_tmem", Effect.SHARED)
class CopyTmem(Op):
    """`tcgen05.cp`: start to copy `source`, in order with MMAs. For scales, `blocks` is as in `mma`."""

    view: Value
    source: Value
    blocks: tuple[int, ...] = ()

    def infer(self) -> Iterable[Type]:
        self.require(_holds(self.view) and is_tile_buffer(self.source), "needs tensor memory and shared memory")
        self.require(self.view.shape == self.source.shape, "needs one shape")
        self.require(bool(self.blocks) == _holds(self.view, "scales"), "needs blocks for scales, and only then")
        return ()


@op("commit_mmas", Effect.SHARED)
class CommitMmas(Op):
    """`tcgen05.commit`: arrive at an mbarrier, once, when every `mma` that these warps have started is over.

    Where CTAs pair their MMAs, it arrives in both.
    """

    mbarriers: Value
    slot: Value
    when: Value | None = None

    def infer(self) -> Iterable[Type]:
        check_mbarrier(self, self.mbarriers, self.slot, self.when)
        return ()
