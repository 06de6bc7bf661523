"""Ops that make tiles, rearrange them, or combine their elements."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from typing import Literal

from headrace.ir.arithmetic import Binary
from headrace.ir.core import Block, Op, Value, op
from headrace.ir.types import I1, I32, U8, DType, Shape, Tile, Type
from headrace.layout import Fragment

_COMMUTATIVE = ("add", "mul", "min", "max", "min_nan", "max_nan", "and", "or", "xor")


@op("constant")
class Constant(Op):
    """A tile full of one number: a float for float types, to be rounded to nearest, and otherwise an int in range."""

    value: int | float
    dtype: DType
    shape: Shape = ()

    def infer(self) -> Iterable[Type]:
        self.value = float(self.value) if self.dtype.is_float else self.dtype.wrap(int(self.value))
        return (Tile(self.shape, self.dtype),)


@op("program_id")
class ProgramId(Op):
    axis: int

    def infer(self) -> Iterable[Type]:
        self.require(self.axis in (0, 1, 2), "needs an axis of 0, 1 or 2")
        return (Tile((), I32),)


@op("num_programs")
class NumPrograms(Op):
    axis: int

    def infer(self) -> Iterable[Type]:
        self.require(self.axis in (0, 1, 2), "needs an axis of 0, 1 or 2")
        return (Tile((), I32),)


@op("cta_id")
class CtaId(Op):
    """In a persistent kernel, which of the blocks that share out the programs this is. Axis 1 counts their rounds."""

    axis: int = 0

    def infer(self) -> Iterable[Type]:
        return (Tile((), I32),)


@op("num_ctas")
class NumCtas(Op):
    axis: int = 0

    def infer(self) -> Iterable[Type]:
        return (Tile((), I32),)


@op("arange")
class Arange(Op):
    start: int
    size: int

    def infer(self) -> Iterable[Type]:
        return (Tile((self.size,), I32),)


@op("broadcast")
class Broadcast(Op):
    """Repeat a scalar, or a tile of the same rank along its sides of one."""

    source: Value
    shape: Shape

    def infer(self) -> Iterable[Type]:
        old = self.source.shape or (1,) * len(self.shape)
        fits = len(old) == len(self.shape) and all(side in (1, new) for side, new in zip(old, self.shape, strict=True))
        self.require(fits, f"cannot reach {self.shape}")
        return (Tile(self.shape, self.source.dtype),)


@op("reshape")
class Reshape(Op):
    """The same elements in the same row-major order. Either shape may be a scalar's."""

    source: Value
    shape: Shape

    def infer(self) -> Iterable[Type]:
        self.require(prod(self.shape) == prod(self.source.shape), f"cannot reach {self.shape}")
        return (Tile(self.shape, self.source.dtype),)


@op("permute")
class Permute(Op):
    """Axis `i` of the result is axis `order[i]` of the source."""

    source: Value
    order: tuple[int, ...]

    def infer(self) -> Iterable[Type]:
        self.require(sorted(self.order) == list(range(len(self.source.shape))), "needs each axis once")
        return (Tile(tuple(self.source.shape[axis] for axis in self.order), self.source.dtype),)


@op("join")
class Join(Op):
    """Pair two tiles along a new last axis."""

    left: Value
    right: Value

    def infer(self) -> Iterable[Type]:
        self.require(self.left.type == self.right.type, "needs one type")
        return (Tile((*self.left.shape, 2), self.left.dtype),)


@op("split")
class Split(Op):
    """Undo a join."""

    source: Value

    def infer(self) -> Iterable[Type]:
        self.require(self.source.shape[-1:] == (2,), "needs a last axis of two")
        return (Tile(self.source.shape[:-1], self.source.dtype),) * 2


class Combining(Op):
    """`combine` takes one element of each source, then a second of each, and yields one of each. It is scalar code."""

    sources: tuple[Value, ...]
    axis: int
    combine: Block
    pinned: tuple[int, int] | None  # an axis and a width: if no dot decides, each thread holds so many neighbours

    def checked_shape(self) -> Shape:
        self.require(len({source.shape for source in self.sources}) == 1, "needs one shape")
        self.require(0 <= self.axis < len(self.sources[0].shape), f"has no axis {self.axis}")
        scalars = [Tile((), source.dtype) for source in self.sources]
        self.require([arg.type for arg in self.combine.args] == 2 * scalars, "must combine two of each element")
        self.require([value.type for value in self.combine.yields] == scalars, "must yield one of each element")
        return self.sources[0].shape

    @property
    def kind(self) -> str | None:
        """The kind of `Binary` that combines, if that is all that is done and the order of operands is immaterial."""
        match self.combine.ops:
            case [Binary() as only] if only.kind in _COMMUTATIVE and self.combine.yields == [only.result]:
                return only.kind if set(only.operands) == set(self.combine.args) else None
        return None


@op("reduce")
class Reduce(Combining):
    """Fold `axis` away, in any order and grouping: `combine` must be associative and commute."""

    sources: tuple[Value, ...]
    axis: int
    combine: Block
    pinned: tuple[int, int] | None = None

    def infer(self) -> Iterable[Type]:
        shape = self.checked_shape()
        return [Tile(shape[: self.axis] + shape[self.axis + 1 :], source.dtype) for source in self.sources]


@op("scan")
class Scan(Combining):
    """Inclusive prefixes along `axis`, in any grouping. What the scan met earlier is the first operand of `combine`."""

    sources: tuple[Value, ...]
    axis: int
    combine: Block
    reverse: bool = False
    pinned: tuple[int, int] | None = None

    def infer(self) -> Iterable[Type]:
        return [Tile(self.checked_shape(), source.dtype) for source in self.sources]


@op("gather")
class Gather(Op):
    """Pick elements along `axis`, as NumPy's `take_along_axis` does. The other sides are equal."""

    source: Value
    index: Value
    axis: int

    def infer(self) -> Iterable[Type]:
        self.require(self.index.dtype.is_integer and 0 <= self.axis < len(self.source.shape), "needs integers, an axis")
        others = [value.shape[: self.axis] + value.shape[self.axis + 1 :] for value in (self.source, self.index)]
        self.require(others[0] == others[1], "needs the other sides equal")
        return (Tile(self.index.shape, self.source.dtype),)


@op("histogram")
class Histogram(Op):
    """Count the elements of an integer vector that equal each of 0 to `bins - 1`. Others count nowhere."""

    source: Value
    bins: int
    mask: Value | None = None

    def infer(self) -> Iterable[Type]:
        self.require(self.source.dtype.is_integer and len(self.source.shape) == 1, "needs a vector of integers")
        self.require(self.mask is None or self.mask.type == Tile(self.source.shape, I1), "needs a mask of its shape")
        return (Tile((self.bins,), I32),)


@op("dot")
class Dot(Op):
    """`acc + a @ b`, for matrices or for one batch axis of them. The types of `a` and `b` differ only among fp8.

    With `tf32` the low 13 bits of fp32 operands are ignored. `imprecise_run` is how many fp8 products a tensor core may
    add up in its own reduced precision before they join the full sum; None sets no limit. `unit` is the compiler's
    choice of hardware: "wgmma" reads operands from shared memory, and its result is not there until `wait_wgmma`.
    A "tcgen05" dot becomes an `mma`. With `scales`, one for each operand, `u8` operands are pairs of four-bit floats.
    Beside an 8-bit operand on "tcgen05" they are *padded*: only the first eight of each sixteen bytes count.
    """

    a: Value
    b: Value
    acc: Value
    tf32: bool = False
    imprecise_run: int | None = None
    unit: Literal["fma", "mma_sync", "mfma", "wgmma", "tcgen05"] | None = None
    accumulate: Value | None = None  # a scalar; while it is false, `acc` counts as zero
    fragment: Fragment | None = None  # the instruction of a "mfma"
    scales: tuple[Value, ...] = ()
    depth_run: int | None = None  # for "mma_sync": the neighbours along the depth that a lane holds, if over a word's
    row_order: tuple[int, ...] = ()  # which bit of a row's number each of an instruction's stands for, if not its own

    def infer(self) -> Iterable[Type]:
        a, b = self.a.shape, self.b.shape
        self.require(len(a) == len(b) and len(a) in (2, 3) and a[:-2] == b[:-2], "needs matrices")
        is_dense = self.scales and self.unit != "tcgen05"
        left, right = (2 if is_dense and value.dtype is U8 else 1 for value in (self.a, self.b))
        self.require(left * a[-1] == right * b[-2], "needs matrices of one depth")
        self.require(self.acc.shape == (*a[:-1], b[-1]), "needs an accumulator of the product's shape")
        return (self.acc.type,)


Rearrangement = Broadcast | Reshape | Permute
"""These give each element of their source another index, and compute nothing."""
