"""Ops on shared memory, asynchronous copies and mbarriers. The compiler makes these, or a Gluon kernel has them.

An op with a `when` does nothing unless that scalar is true. No op here implies a barrier between threads: lowering
places those. The `buffers` of a wait are the ones whose accesses it completes, and it keeps them alive.
"""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from typing import Literal

from headrace.ir.core import Effect, Kernel, Op, Value, op
from headrace.ir.memory import Access, Eviction, Reduction, Vector
from headrace.ir.plan import TensorMap
from headrace.ir.types import I1, I32, U64, Buffer, Shape, Tile, TmemBuffer, Type
from headrace.layout import Swizzle


def buffer_of(value: Value) -> Buffer:
    assert isinstance(value.type, Buffer)
    return value.type


def is_tile_buffer(value: Value) -> bool:
    return isinstance(value.type, Buffer) and value.type.slots is None


def is_mbarrier(value: Value) -> bool:
    return is_tile_buffer(value) and value.shape == (1,) and value.dtype.bits == 64


_INDEX, _FLAG, _ADDRESS = Tile((), I32), Tile((), I1), Tile((), U64)


def check_condition(op: Op, when: Value | None) -> None:
    op.require(when is None or when.type == _FLAG, "needs one boolean for its condition")


def check_mbarrier(op: Op, mbarriers: Value, slot: Value, when: Value | None) -> None:
    op.require(isinstance(mbarriers.op, AllocMbarriers) or is_mbarrier(mbarriers), "needs a ring of mbarriers")
    op.require(slot.type == _INDEX, "needs an i32 for the slot")
    check_condition(op, when)


def _check_allocations(op: Op, buffers: tuple[Value, ...]) -> None:
    whole = all(not isinstance(buffer.type, Tile) and allocation_of(buffer) is buffer for buffer in buffers)
    op.require(whole, "needs whole allocations for its buffers")


def _check_wait(op: WaitCopies | WaitWgmma | WaitTmaStores) -> None:
    op.require(op.pending >= 0, "cannot leave fewer than none in flight")
    _check_allocations(op, op.buffers)


def _check_tma(op: TmaLoad | TmaStore) -> None:
    op.require(is_tile_buffer(op.view), "needs a buffer in shared memory")
    op.require(op.map.type == _ADDRESS, "needs the address of a tensor map")
    op.require(len(op.origin) == len(op.shape) == len(op.box), "needs an origin, a shape and a box of one rank")
    op.require(all(at.type == _INDEX for at in op.origin), "needs an i32 for each coordinate")
    op.require(prod(op.shape) == prod(op.view.shape), "needs a buffer as large as its shape")
    op.require(all(side % part == 0 for side, part in zip(op.shape, op.box, strict=True)), "needs whole boxes")


@op("convert")
class Convert(Op):
    """The same tile in another layout."""

    source: Value

    def infer(self) -> Iterable[Type]:
        return (self.source.type,)


@op("alloc", Effect.SHARED)
class Alloc(Op):
    """The writer of a ring is `lead` iterations ahead of its reader, or a whole round if that is not given.

    Accesses to one that is `mbarrier_ordered` are ordered by mbarriers, and need no barriers.
    """

    type: Buffer
    purpose: str = "a tile"
    lead: int | None = None
    mbarrier_ordered: bool = False
    by_warps: bool = False  # whether each byte is only ever one warp's
    stages: int = 1  # of the pipeline that a ring serves: a shallower one would need fewer slots

    def infer(self) -> Iterable[Type]:
        return (self.type,)


@op("slot")
class Slot(Op):
    ring: Value
    index: Value

    def infer(self) -> Iterable[Type]:
        self.require(isinstance(self.ring.type, Buffer) and self.ring.type.slots, "needs a ring")
        self.require(self.index.type == _INDEX, "needs an i32 for the slot")
        ring = buffer_of(self.ring)
        return (Buffer(ring.shape, ring.dtype, ring.swizzle),)


@op("permute_view")
class PermuteView(Op):
    source: Value
    order: tuple[int, ...]

    def infer(self) -> Iterable[Type]:
        self.require(is_tile_buffer(self.source), "needs a buffer")
        old = buffer_of(self.source)
        return (Buffer(tuple(old.shape[axis] for axis in self.order), old.dtype, old.swizzle.permuted(self.order)),)


@op("view")
class View(Op):
    """What lies `offset` bytes into an allocation, as a tile of this `type`. In TMEM, the offset counts columns."""

    allocation: Value
    offset: Value
    type: Buffer | TmemBuffer

    def infer(self) -> Iterable[Type]:
        self.require(type(self.allocation.type) is type(self.type), "needs an allocation in the same memory")
        self.require(self.offset.type == _INDEX, "needs an i32 for the offset")
        return (self.type,)


def allocation_of(view: Value) -> Value:
    """The whole buffer that `view` is part of."""
    while isinstance(view.op, Slot | PermuteView | View):
        view = view.op.operands[0]
    return view


@op("read_shared", Effect.READS_SHARED)
class ReadShared(Op):
    view: Value

    def infer(self) -> Iterable[Type]:
        self.require(is_tile_buffer(self.view), "needs a buffer")
        return (Tile(self.view.shape, self.view.dtype),)


@op("write_shared", Effect.SHARED)
class WriteShared(Op):
    """Write the tile or, if `view` is narrower, the `part`-th slice of it along the last axis."""

    view: Value
    value: Value
    part: int = 0
    feeds: int | None = None  # as for a load

    def infer(self) -> Iterable[Type]:
        self.require(is_tile_buffer(self.view) and self.view.dtype is self.value.dtype, "needs a buffer of its type")
        return ()


@op("counter", Effect.SHARED)
class Counter(Op):
    """A position in a ring of `slots`, starting at the first slot with phase zero. It is no number to compute with."""

    slots: int

    def infer(self) -> Iterable[Type]:
        return (Tile((), I32),)


@op("advance", Effect.SHARED)
class Advance(Op):
    """Give a counter's slot and phase, then step it. The phase flips each time that the slot wraps."""

    counter: Value
    when: Value | None = None

    def infer(self) -> Iterable[Type]:
        self.require(isinstance(self.counter.op, Counter), "needs a counter")
        check_condition(self, self.when)
        return _INDEX, _INDEX


@op("peek", Effect.SHARED)
class Peek(Advance):
    """Give a counter's slot and phase, and leave it where it is."""


@op("copy_async", Effect.READS | Effect.SHARED)
class CopyAsync(Access):
    """`cp.async`, or AMD's direct copy: start to copy a tile from global memory.

    Masked-off elements become zero.
    """

    view: Value
    pointer: Value
    mask: Value | None = None
    when: Value | None = None
    eviction: Eviction | None = None
    vector: Vector | None = None
    feeds: int | None = None  # these two as for a load
    wild: bool = False

    def infer(self) -> Iterable[Type]:
        tile = self.element()
        self.require(is_tile_buffer(self.view) and self.view.shape == tile.shape, "needs a buffer of its shape")
        return ()


@op("commit_copies", Effect.SHARED)
class CommitCopies(Op):
    """`cp.async.commit_group`: close a group of asynchronous copies, which may be empty."""


@op("wait_copies", Effect.SHARED)
class WaitCopies(Op):
    """`cp.async.wait_group`: wait until no more than the latest `pending` groups are in flight."""

    pending: int
    buffers: tuple[Value, ...] = ()

    def infer(self) -> Iterable[Type]:
        _check_wait(self)
        return ()


@op("wait_wgmma", Effect.SHARED)
class WaitWgmma(Op):
    """`wgmma.wait_group`: wait until no more than the latest `pending` dots are in flight."""

    pending: int
    buffers: tuple[Value, ...] = ()

    def infer(self) -> Iterable[Type]:
        _check_wait(self)
        return ()


@op("alloc_mbarriers", Effect.SHARED)
class AllocMbarriers(Op):
    """`mbarrier.init`, for a ring of them. A phase of one ends after `arrivals` arrivals and all the bytes expected."""

    slots: int
    arrivals: int = 1
    mbarrier_ordered: bool = False
    passes_tmem: bool = False  # whether threads hand tensor memory over by arriving at them
    paired: bool = False  # whether, in a pair of CTAs, each makes that many arrivals

    def infer(self) -> Iterable[Type]:
        self.require(self.slots > 0 and 0 < self.arrivals < 1 << 20, "needs a slot, and from 1 to 2**20 - 1 arrivals")
        return (Buffer((1,), U64, Swizzle((0,), 8), self.slots),)


@op("expect_tx", Effect.SHARED)
class ExpectTx(Op):
    """`mbarrier.arrive.expect_tx`: arrive once, and have the phase wait for `size` bytes of TMA copies as well."""

    mbarriers: Value
    slot: Value
    size: int
    when: Value | None = None
    buffers: tuple[Value, ...] = ()  # those about to be filled, if dots should be waited for first

    def infer(self) -> Iterable[Type]:
        check_mbarrier(self, self.mbarriers, self.slot, self.when)
        self.require(0 < self.size < 1 << 20, "can count from 1 to 2**20 - 1 bytes")
        _check_allocations(self, self.buffers)
        return ()


@op("mbarrier_wait", Effect.SHARED)
class MbarrierWait(Op):
    """`mbarrier.try_wait.parity`: wait for the end of the phase of this parity.

    With `fence`, tensor cores may then read what threads copied.
    """

    mbarriers: Value
    slot: Value
    phase: Value
    buffers: tuple[Value, ...] = ()
    when: Value | None = None
    first_warp: bool = False  # whether the others go straight on
    fence: bool = False

    def infer(self) -> Iterable[Type]:
        check_mbarrier(self, self.mbarriers, self.slot, self.when)
        self.require(self.phase.type == _INDEX, "needs an i32 for the phase")
        _check_allocations(self, self.buffers)
        return ()


@op("mbarrier_arrive", Effect.SHARED)
class MbarrierArrive(Op):
    """`mbarrier.arrive`, once for each warp or, `after_copies`, for each thread when its copies have landed.

    With `fence`, the warp's earlier accesses to shared memory also come before what TMA or tensor cores then do.
    """

    mbarriers: Value
    slot: Value
    when: Value | None = None
    after_copies: bool = False
    fence: bool = False
    paired: bool = False  # whether in both CTAs of a pair
    to_leader: bool = False  # whether only in the first

    def infer(self) -> Iterable[Type]:
        check_mbarrier(self, self.mbarriers, self.slot, self.when)
        return ()


@op("release", Effect.SHARED)
class Release(Op):
    """Hand the oldest slots of `buffers` back: advance `counter` and arrive there, once no dot still reads them."""

    mbarriers: Value
    counter: Value
    buffers: tuple[Value, ...]
    when: Value | None = None
    fence: bool = False
    paired: bool = False  # whether in both CTAs of a pair

    def infer(self) -> Iterable[Type]:
        check_mbarrier(self, self.mbarriers, self.counter, self.when)
        self.require(isinstance(self.counter.op, Counter), "needs a counter")
        _check_allocations(self, self.buffers)
        return ()


@op("ping_pong", Effect.SHARED)
class PingPong(Op):
    """Two halves of the warps take turns: each waits to "take" one, and lets the other go when it does "pass".

    On AMD's chips one half is a barrier behind the other from "begin" until "end".
    """

    step: Literal["begin", "take", "pass", "end"]


@op("host_tensor_map")
class HostTensorMap(Op):
    """The address of a tensor map that the launcher builds, and passes as a parameter."""

    map: TensorMap

    def infer(self) -> Iterable[Type]:
        return (_ADDRESS,)


def host_tensor_maps(kernel: Kernel) -> tuple[TensorMap, ...]:
    """The maps that a launcher must pass, in order."""
    return tuple(dict.fromkeys(op.map for op in kernel.find(HostTensorMap)))


@op("build_tensor_map", Effect.SHARED)
class BuildTensorMap(Op):
    """Write a tensor map to a ring of them, which starts `offset` bytes into the program's scratch memory."""

    base: Value
    extents: tuple[Value, ...]
    strides: tuple[Value, ...]
    slot: Value
    offset: int
    box: Shape
    swizzle: int
    pad_nan: bool = False
    when: Value | None = None

    def infer(self) -> Iterable[Type]:
        return (Tile((), U64),)


@op("tma_load", Effect.READS | Effect.SHARED)
class TmaLoad(Op):
    """`cp.async.bulk.tensor`: start the copies, each of shape `box`, that fill `view`, and count on an mbarrier.

    `shape` is the view's, with the sides of one that give it the tensor's rank. While `common` holds, the CTA's partner
    makes the same copy, so each does half of the boxes for both.
    """

    view: Value
    map: Value
    origin: tuple[Value, ...]
    mbarriers: Value
    slot: Value
    shape: Shape
    box: Shape
    base: Value  # only to say whose memory is read
    when: Value | None = None
    rows: Value | None = None  # as in `load_box`
    common: Value | None = None
    eviction: Eviction | None = None
    check_start: bool = False  # as in `load_box`
    receivers: Value | None = None  # a u16 with a bit for each CTA of the cluster that gets the boxes, and counts them
    to_leader: bool = False  # whether the mbarrier is that of the first CTA of a pair
    later: tuple[Value, ...] = ()  # as in `load_box`
    height: Value | None = None  # the tensor's extent along the rows, if `shape` is of rows and columns alone
    skipped: Value | None = None  # the bytes of `view` that the map's box leaves as they are; they are counted at once

    def infer(self) -> Iterable[Type]:
        _check_tma(self)
        check_mbarrier(self, self.mbarriers, self.slot, self.when)
        check_condition(self, self.common)
        return ()


@op("tma_store", Effect.WRITES | Effect.SHARED)
class TmaStore(Op):
    """`cp.async.bulk.tensor`: start the copies that store `view`, as one group."""

    view: Value
    map: Value
    origin: tuple[Value, ...]
    shape: Shape
    box: Shape
    base: Value  # only to say whose memory is written
    reduce: Reduction | None = None
    rows: Value | None = None  # as in `store_box`
    bands: tuple[int, ...] = ()  # if each warp copies its own rows: how many each bit of its number skips
    eviction: Eviction | None = None
    check_start: bool = False  # as in `store_box`

    def infer(self) -> Iterable[Type]:
        _check_tma(self)
        return ()


@op("wait_tma_stores", Effect.SHARED)
class WaitTmaStores(Op):
    """`cp.async.bulk.wait_group`: wait until all but the latest `pending` groups of stores have read their buffers.

    With `written`, also until global memory has their values.
    """

    pending: int
    buffers: tuple[Value, ...] = ()
    written: bool = False

    def infer(self) -> Iterable[Type]:
        _check_wait(self)
        return ()
