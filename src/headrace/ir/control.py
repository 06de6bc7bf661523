"""Loops, branches and promises. Conditions and bounds are scalars: only inline assembly makes threads part ways."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from headrace.ir.core import Block, Effect, Op, Value, op
from headrace.ir.types import I1, Tile, Type


def _types(values: Sequence[Value]) -> list[Type]:
    return [value.type for value in values]


@dataclass(frozen=True)
class Partitions:
    """How a loop is specialised. Partition `p` may run `lags[p] - lags[q]` iterations behind partition `q`. The `tag`
    names the loop, and stays on each team's copy of it."""

    tag: int
    lags: tuple[int, ...]


@op("for")
class For(Op):
    """Python's `range`, for a step of either sign; a step of zero makes no trips. The index never overflows.

    The body takes the index and the carried values, and yields the next carried values. The attributes are hints,
    except for those that passes set: `entered`, if there is at least one trip; `independent`, if each trip is a whole
    program, so that none may rely on another's effects; `partitions`, once it has been specialised; `unrolled`, if its
    bounds are constants and lowering is to write out each trip; and `batched`, if a trip does several iterations.
    """

    start: Value
    stop: Value
    step: Value
    inits: tuple[Value, ...]
    body: Block
    num_stages: int | None = None
    unroll: int | None = None
    flatten: bool = False
    warp_specialize: bool = False
    entered: bool = False
    independent: bool = False
    partitions: Partitions | None = None
    unrolled: bool = False
    batched: bool = False

    @property
    def index(self) -> Value:
        return self.body.args[0]

    @property
    def carried(self) -> list[Value]:
        return self.body.args[1:]

    @property
    def is_innermost(self) -> bool:
        return not any(isinstance(op, For | While) for op in self.body.walk())

    def infer(self) -> Iterable[Type]:
        bound = self.start.type
        self.require(bound == self.stop.type == self.step.type, "needs bounds of one type")
        self.require(bound.dtype.is_integer and not bound.shape, "needs scalar integer bounds")
        self.require(_types(self.body.args) == [bound, *_types(self.inits)], "needs a body that takes its inits")
        self.require(_types(self.body.yields) == _types(self.inits), "must yield the types of its inits")
        return _types(self.inits)


@op("while", Effect.VISIBLE)
class While(Op):
    """Both blocks take the carried values. `test` yields whether to go on, and `body` the next values."""

    inits: tuple[Value, ...]
    test: Block
    body: Block

    def infer(self) -> Iterable[Type]:
        types = _types(self.inits)
        self.require(_types(self.test.args) == _types(self.body.args) == types, "needs blocks that take its inits")
        self.require(_types(self.test.yields) == [Tile((), I1)], "needs a test that yields one boolean")
        self.require(_types(self.body.yields) == types, "must yield the types of its inits")
        return types


@op("if")
class If(Op):
    condition: Value
    then: Block
    otherwise: Block

    def infer(self) -> Iterable[Type]:
        self.require(self.condition.type == Tile((), I1), "needs one boolean")
        self.require(_types(self.then.yields) == _types(self.otherwise.yields), "needs arms that yield the same types")
        return _types(self.then.yields)


Control = For | While | If


@op("copy")
class Copy(Op):
    """The same value under a new name, so that it can have a place of its own in a schedule."""

    source: Value

    def infer(self) -> Iterable[Type]:
        return (self.source.type,)


@op("promise", Effect.VISIBLE)
class Promise(Op):
    """A fact about `subject` from the user or the launcher, with one amount for each axis (one in all for a scalar).

    Along an axis, "contiguous" says that aligned groups of that many elements count up by one, and "constant" that they
    are equal. "multiple_of" is about the first element of each contiguous group; for a pointer it counts bytes.
    """

    subject: Value
    fact: Literal["multiple_of", "contiguous", "constant"]
    amounts: tuple[int, ...]

    def infer(self) -> Iterable[Type]:
        self.require(len(self.amounts) == max(len(self.subject.shape), 1), "needs an amount for each axis")
        return ()


@op("hint")
class Hint(Op):
    """The same value, of which these promises are made. An empty tuple promises nothing."""

    source: Value
    multiple_of: tuple[int, ...] = ()
    contiguous: tuple[int, ...] = ()
    constant: tuple[int, ...] = ()

    def infer(self) -> Iterable[Type]:
        return (self.source.type,)


@op("team", Effect.VISIBLE)
class Team(Op):
    """Some of a CTA's warps run `body` and then end. Teams run side by side, so they are the last ops of a kernel.

    Each thread has `registers`, if that is set. A team's barriers and layouts involve its own warps alone.
    """

    first_warp: int
    warps: int
    body: Block
    registers: int | None = None
    paired: bool = False  # whether CTAs come in pairs that arrive at each other's mbarriers
    packed: bool = False  # whether it may share a warpgroup with the next, which then has the same registers

    @property
    def next_warp(self) -> int:
        """Where the next team may start. Registers are shared out by the warpgroup, so a team takes whole ones."""
        return self.first_warp + (self.warps if self.packed else -(-self.warps // 4) * 4)
