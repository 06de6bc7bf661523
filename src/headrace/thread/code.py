"""The nodes of thread IR. It is SSA with structured control flow, like tile IR, but its values are registers.

A register has a width and no type: the instruction says how its bits are read. These are the instructions that every
back end prints; `dtype` is that of the operands.

    the kinds of Binary, Unary and Compare, "fma"   as in tile IR
    "move"          an immediate, or a copy of a register, into a register
    "select"        condition, if true, if false
    "cast"          to `dtype`; `detail` is (the source's dtype, toward_zero)
    "mul_wide"      two 32-bit integers to their 64-bit product
    "mulhi_signed"  the high half of a signed product
    "pair"          low, high: two registers as one of twice the width; `dtype` is the unsigned type of a half
    "halves"        the reverse, with two results
    "thread_id"; "program_id", "num_programs", "param" with the axis or index in `detail`
    "cta_id", "num_ctas", "cluster_size"
    "region"        the 32-bit address of the region of shared memory in `detail`
    "load_shared"   address; results of `dtype` from consecutive places, `detail` bytes further on
    "store_shared"  address, then the values, likewise
    "shuffle"       a 32-bit value, the lane to read it from
    "shuffle_xor"   a 32-bit value, what to XOR this lane's number with
    "add_shared"    address, value: an atomic add with no result
    "barrier"       of all the threads that run this code. With a `detail` of "shared" or "global", each first makes
                    its writes to that memory visible to the async proxy (TMA and the tensor cores)
    "cluster_barrier"   likewise, of all the threads of a cluster's blocks
    "warp_barrier"  of the lanes of one warp
    "asm"           the vendor's own text in `detail`, where $0, $1, ... are the results and then the arguments
"""

from __future__ import annotations

import enum
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from headrace.ir import Alloc, DType, Location

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Reg:
    """A register, written once. It is `base + offset`, and bits outside `ones` are known to be zero."""

    __slots__ = ("base", "bits", "code", "offset", "ones", "source")

    def __init__(self, bits: int, code: Code, source: Instr | None = None) -> None:
        self.bits, self.code, self.source = bits, code, source
        self.ones = (1 << bits) - 1
        self.base, self.offset = self, 0


Operand = Reg | int
"""An int is an immediate: the bits of a value, as an unsigned number. A predicate's is 0 or 1."""


class Kind(enum.Enum):
    PURE = enum.auto()  # may be merged with its equal, hoisted, and removed if unused
    READ = enum.auto()  # stays where it is, but is removed if unused
    EFFECT = enum.auto()  # stays


@dataclass(eq=False, slots=True)
class Instr:
    """With `when`, nothing happens unless that predicate holds. The first `tied` results are updated in place: they
    start as the first `tied` arguments. In the text of an "asm" those arguments have no number of their own."""

    op: str
    dtype: DType | None
    args: Sequence[Operand]
    detail: Any = None
    kind: Kind = Kind.PURE
    when: Reg | None = None
    tied: int = 0
    location: Location | None = None
    results: Sequence[Reg] = ()


@dataclass(eq=False, slots=True)
class Code:
    """A run of nodes. `parent` is the code around it; a loop's body lets invariants out to there."""

    parent: Code | None = None
    is_loop: bool = False
    depth: int = 0
    team: tuple[int, int] | None = None  # if only some threads run it: their barrier's number, and how many they are
    nodes: list[Node] = field(default_factory=list)
    yields: Sequence[Operand] = ()
    known: dict[Hashable, Sequence[Reg]] = field(default_factory=dict)  # its pure instructions, by what they compute

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            if isinstance(node, Loop | Branch):
                for code in node.codes:
                    yield from code.walk()

    def operands(self) -> Iterator[Operand]:
        """All that it uses or yields, at any depth. Predicates are left out."""
        for node in self.nodes:
            yield from operands_of(node)
        yield from self.yields


@dataclass(eq=False, slots=True)
class Loop:
    """Runs `body` at least once, and repeats it while `again`. Its `results` are what the body yielded last."""

    inits: Sequence[Operand]
    carried: Sequence[Reg]
    body: Code
    again: Operand = 0
    results: Sequence[Reg] = ()

    @property
    def codes(self) -> tuple[Code, ...]:
        return (self.body,)


@dataclass(eq=False, slots=True)
class Branch:
    """`uniform` promises that all the threads of a warp take the same arm."""

    condition: Reg
    then: Code
    otherwise: Code
    results: Sequence[Reg] = ()
    uniform: bool = True
    final: bool = False  # whether the threads that take it end there
    brief: bool = False  # whether it only chooses how a few values are computed

    @property
    def codes(self) -> tuple[Code, ...]:
        return self.then, self.otherwise


@dataclass(eq=False, slots=True)
class Region:
    """Memory that threads share. One in shared memory gets its `start` when memory is allocated, and is live from its
    first touch to its last. One in global memory stands for all that is reached through the parameters `roots`."""

    size: int
    alignment: int
    purpose: str
    location: Location | None = None
    start: int = 0
    roots: frozenset[int] | None = None
    tensor: bool = False  # columns of tensor memory, which already have their `start`
    by_warps: bool = False  # each byte is only ever one warp's, so that only its neighbours in time need barriers
    mbarrier_ordered: bool = False  # mbarriers order its accesses, so they need no barriers
    passes_tmem: bool = False  # of mbarriers: whether threads hand tensor memory over by arriving
    remote: bool = False  # the other blocks of a cluster write it too
    allocation: Alloc | None = None  # the op that asked for it, unless it is scratch memory


class Use(enum.Enum):
    RESERVE = enum.auto()  # no access: only keeps the region live here
    READ = enum.auto()
    WRITE = enum.auto()
    COPY_IN = enum.auto()  # threads start an asynchronous copy into it
    ASYNC_READ = enum.auto()  # a tensor core or TMA starts to read it
    ASYNC_WRITE = enum.auto()  # TMA starts to write it
    READ_DONE = enum.auto()  # this thread has waited for an asynchronous read
    WRITE_DONE = enum.auto()  # this thread has waited for its asynchronous copies
    ASYNC_DONE = enum.auto()  # this thread has waited for the writes of TMA
    FENCE = enum.auto()  # no access: this thread's earlier ones come before what the engines do next
    ACQUIRE = enum.auto()  # no access: from here on, threads may rely on what other programs have stored


@dataclass(eq=False, slots=True)
class Touch:
    """Announces the accesses that follow it. Barriers and fences are placed, and memory allocated, from these alone.

    Two touches with an equal `owner` need no barrier between them: in both, each byte belongs to the same one thread.
    """

    region: Region
    use: Use
    owner: Hashable = None
    location: Location | None = None


Node = Instr | Loop | Branch | Touch


def operands_of(node: Node) -> Iterator[Operand]:
    """Those of the code inside it too. Predicates are left out."""
    if isinstance(node, Instr):
        yield from node.args
    elif isinstance(node, Loop | Branch):
        yield from node.inits if isinstance(node, Loop) else ()
        for code in node.codes:
            yield from code.operands()
