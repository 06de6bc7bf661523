"""Ops on global memory, and the others that the world outside a program can see."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import Literal

from headrace.ir.core import Effect, Op, Value, op
from headrace.ir.types import I1, I32, I64, DType, Shape, Tile, Type

BOX_START_RULE = "a descriptor's offset in the last dimension must be a multiple of 16 bytes"

Ordering = Literal["relaxed", "acquire", "release", "acq_rel"]
Scope = Literal["cta", "gpu", "sys"]
Reduction = Literal["add", "and", "or", "xor", "min", "max"]
AtomicKind = Literal[Reduction, "exchange", "cas", "load", "store"]
Eviction = Literal["first", "last"]


@dataclass(frozen=True, slots=True)
class Vector:
    """What is proved of an access: along `axis`, aligned groups of `width` elements are neighbours in memory, start at
    a multiple of their size, and share their mask. `run` is the length of the groups that are merely neighbours."""

    axis: int
    width: int
    run: int


class Access(Op):
    """An op on a tile of pointers. An element whose mask is false touches no memory. Booleans are accessed as `i8`."""

    pointer: Value
    mask: Value | None
    vector: Vector | None

    def element(self, *data: Value | None) -> Tile:
        self.require(self.pointer.dtype.pointee not in (None, I1), "needs pointers, and not to i1")
        tile = Tile(self.pointer.shape, pointee_of(self.pointer))
        self.require(self.mask is None or self.mask.type == Tile(tile.shape, I1), "needs a mask of the pointers' shape")
        self.require(all(value is None or value.type == tile for value in data), "needs values that fit the pointers")
        return tile


@op("load")
class Load(Access):
    """Masked-off elements are `other`, or zero if there is none."""

    pointer: Value
    mask: Value | None = None
    other: Value | None = None
    cache: Literal["ca", "cg", "cs", "cv"] | None = None
    eviction: Eviction | None = None
    volatile: bool = False
    vector: Vector | None = None
    feeds: int | None = None  # in a loop with one dot, the index of the operand that the tile is for
    wild: bool = False  # whether a masked-off address may be less aligned than `vector` says

    @property
    def effects(self) -> Effect:
        return Effect.READS | Effect.ORDERS if self.volatile or self.cache == "cv" else Effect.READS

    def infer(self) -> Iterable[Type]:
        return (self.element(self.other),)


@op("prefetch", Effect.VISIBLE)
class Prefetch(Access):
    """A hint that these elements will soon be loaded. Of each group of `vector.width`, only the first is looked at."""

    pointer: Value
    mask: Value | None = None
    vector: Vector | None = None

    def infer(self) -> Iterable[Type]:
        self.element()
        return ()


@op("store", Effect.WRITES)
class Store(Access):
    pointer: Value
    value: Value
    mask: Value | None = None
    cache: Literal["wb", "cg", "cs", "wt"] | None = None
    eviction: Eviction | None = None
    vector: Vector | None = None

    def infer(self) -> Iterable[Type]:
        self.element(self.value)
        return ()


@op("atomic")
class Atomic(Access):
    """Gives the old values, and zero where masked off. `min` and `max` follow the type, floats included.

    `load` ignores `value`, and the result of `store` is undefined.
    `cas` writes `value` where the old bits are those of `expected`. An ordering covers the whole program: a release
    publishes the earlier writes of all its threads, and all of them see what an acquire has acquired.
    """

    kind: AtomicKind
    pointer: Value
    value: Value
    mask: Value | None = None
    expected: Value | None = None
    ordering: Ordering = "acq_rel"
    scope: Scope = "gpu"
    vector: Vector | None = None

    @property
    def effects(self) -> Effect:
        return Effect.READS | Effect.WRITES | (Effect.NONE if self.ordering == "relaxed" else Effect.ORDERS)

    def infer(self) -> Iterable[Type]:
        self.require((self.kind == "cas") == (self.expected is not None), "needs `expected` for cas, and only then")
        return (self.element(self.value, self.expected),)


class BoxAccess(Op):
    """An op on a box of a strided tensor, which is what a tensor descriptor's methods become.

    A descriptor is not a value: each access names the tensor's `base`, `extents` (i32) and `strides` (i64, in elements)
    itself. The last stride is one; the base and the other strides are multiples of 16 bytes. `origin` (i32) may lie
    outside the tensor. With `rows`, a vector, the tensor is a matrix and row `i` of the box is row
    `origin[0] + rows[i]`: a gather or a scatter. An `inferred` access was a pointer access in the source.
    """

    base: Value
    extents: tuple[Value, ...]
    strides: tuple[Value, ...]
    origin: tuple[Value, ...]
    rows: Value | None
    inferred: bool

    def box(self, shape: Shape) -> Tile:
        self.require(self.base.dtype.pointee and not self.base.shape, "needs one pointer")
        self.require(len(shape) == len(self.extents) == len(self.strides) == len(self.origin), "needs one rank")
        self.require(all(value.type == Tile((), I32) for value in self.extents + self.origin), "needs i32 positions")
        self.require(all(value.type == Tile((), I64) for value in self.strides), "needs i64 strides")
        self.require(self.rows is None or self.rows.type == Tile(shape[:-1], I32), "needs an i32 for each row")
        return Tile(shape, pointee_of(self.base))


@op("load_box", Effect.READS)
class LoadBox(BoxAccess):
    """Elements outside the tensor are zero, or NaN if `pad_nan`. Unless `when` holds, the result is undefined.

    With `later`, the box is cut into equal *runs* along its first side that is longer than one. `origin` is then that
    of the first run, and `later` has those of the others, one after the other.
    """

    base: Value
    extents: tuple[Value, ...]
    strides: tuple[Value, ...]
    origin: tuple[Value, ...]
    shape: Shape
    pad_nan: bool = False
    rows: Value | None = None
    when: Value | None = None
    inferred: bool = False
    check_start: bool = False  # whether the running kernel must test that the box starts at a multiple of 16 bytes
    eviction: Eviction | None = None
    later: tuple[Value, ...] = ()

    @property
    def run_shape(self) -> Shape:
        return shape_of_run(self.shape, self.later)

    def infer(self) -> Iterable[Type]:
        tile = self.box(self.shape)
        self.require(all(value.type == Tile((), I32) for value in self.later), "needs i32 positions")
        runs = prod(self.shape) // max(prod(self.run_shape), 1)
        self.require(len(self.later) == (runs - 1) * len(self.shape), "needs an origin for each of some equal runs")
        return (tile,)


def row_axis(shape: Shape) -> int:
    """Of a box, whose sides of one only give it its tensor's rank."""
    return next((axis for axis, side in enumerate(shape) if side > 1), 0)


def shape_of_run(shape: Shape, later: tuple[Value, ...]) -> Shape:
    cut = row_axis(shape)
    return tuple(side // (1 + len(later) // len(shape)) if axis == cut else side for axis, side in enumerate(shape))


@op("store_box", Effect.WRITES)
class StoreBox(BoxAccess):
    """Elements outside the tensor are dropped. With `reduce`, each is a relaxed atomic."""

    base: Value
    extents: tuple[Value, ...]
    strides: tuple[Value, ...]
    origin: tuple[Value, ...]
    value: Value
    reduce: Reduction | None = None
    rows: Value | None = None
    inferred: bool = False
    check_start: bool = False  # as in `load_box`
    revisits: bool = True  # whether it may write what it, or another through the same descriptor, has written
    eviction: Eviction | None = None

    def infer(self) -> Iterable[Type]:
        self.require(self.box(self.value.shape) == self.value.type, "needs values of the tensor's type")
        return ()


@op("barrier", Effect.ORDERS)
class Barrier(Op):
    """All threads of the program meet, and each then sees what the others did to memory."""


@op("print", Effect.VISIBLE)
class Print(Op):
    """Print a line for each element of each argument, or one line if there are none. `prefix` is plain text."""

    prefix: str
    args: tuple[Value, ...] = ()
    hexadecimal: bool = False


@op("assert", Effect.VISIBLE)
class Assert(Op):
    """Stop the launch with `message` if any element of `condition` is false."""

    condition: Value
    message: str

    def infer(self) -> Iterable[Type]:
        self.require(self.condition.dtype is I1, "needs booleans")
        return ()


def pointee_of(pointer: Value) -> DType:
    pointee = pointer.dtype.pointee
    assert pointee is not None
    return pointee
