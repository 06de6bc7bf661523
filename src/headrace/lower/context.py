"""The state of lowering one kernel, and the table of rules that it follows."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple, Protocol, TypeVar

from headrace.analysis import Alignment
from headrace.analysis.observers import divergent_control
from headrace.analysis.uses import merges
from headrace.ir import U32, Block, Buffer, Dot, Kernel, Limits, Location, Mma, Op, Remarks, Trait, Value
from headrace.layout import Bits, Layout, Spread, axis_bits, blocked, log2, span
from headrace.targets import Options, Target
from headrace.thread import Code, Operand, Region, ThreadBuilder

Offsets = Mapping[int, int]
"""Where each index bit puts an element in shared memory. An element is at the XOR of the offsets of its bits."""

ROOMY_EXCHANGE = Limits.exchange_bytes

Rule = Callable[["Lowering", Any], None]
RuleT = TypeVar("RuleT", bound=Rule)


class Rules(dict[type[Op], Rule]):
    """How each kind of op is lowered. A rule reads its operands from the `Lowering`, and binds its results there."""

    def rule(self, *kinds: type[Op]) -> Callable[[RuleT], RuleT]:
        def register(function: RuleT) -> RuleT:
            self.update(dict.fromkeys(kinds, function))
            return function

        return register

    def extended(self, *modules: ModuleType) -> Rules:
        """These rules, and then the `RULES` of each module, which may replace them."""
        return Rules(rule for rules in (self, *(module.RULES for module in modules)) for rule in rules.items())


@dataclass(frozen=True)
class View:
    """What a value of `Buffer` type lowers to."""

    region: Region
    address: Operand
    type: Buffer


class Sweep(NamedTuple):
    """How a warp's accesses to a tile in shared memory fall, kept so that bank conflicts can be reported."""

    location: Location | None
    steps: list[int]  # the bytes that each bit of a thread's number adds
    width: int  # bytes that one thread moves at once


class Machine(Protocol):
    """What lowering needs from a back end."""

    rules: Rules
    options: Options
    declarations: dict[str, str]  # what the module needs besides the kernel, by name
    matrix_loads: bool  # whether a tile is worth arranging for loads of `layout.matrices`

    def load_matrices(
        self, cx: Lowering, base: Operand, offsets: Offsets, layout: Layout, bits: int, order: Bits
    ) -> list[Operand] | None:
        """Read a tile from shared memory with instructions that a whole warp runs together. None if none fits."""

    def store_matrices(
        self,
        cx: Lowering,
        base: Operand,
        offsets: Offsets,
        layout: Layout,
        bits: int,
        values: Sequence[Operand],
        when: Operand,
    ) -> bool:
        """Write one likewise, and say whether that was done."""

    def trim_fences(self, code: Code) -> None:
        """Remove those of its own waits and fences that the touches and the barriers show to be needless."""


def in_order(by_register: Mapping[int, Operand]) -> list[Operand]:
    """A tile whose registers were made in some other order."""
    return [by_register[register] for register in range(len(by_register))]


class Lowering:
    """A tile is a list of operands, one for each of its layout's `elements`. A scalar is a list of one."""

    def __init__(self, kernel: Kernel, machine: Machine, target: Target, warps: int, remarks: Remarks) -> None:
        self.kernel, self.machine, self.target, self.warps, self.remarks = kernel, machine, target, warps, remarks
        self.b = ThreadBuilder()
        self.tiles: dict[Value, Sequence[Operand]] = {}
        self.views: dict[Value, View] = {}
        self.regions: dict[Value, Region] = {}  # of the buffers in tensor memory, whose addresses are scalars
        self.owners: dict[Region, Hashable] = {}  # for the touches of the asynchronous copies that fill each
        self.sweeps: list[Sweep] = []
        self.exchange_bytes = ROOMY_EXCHANGE  # a larger exchange goes through shared memory in rounds
        self.announce: Callable[[Op], None] = lambda op: None  # called before each op's rule
        self.divergent = False  # whether the scalar code being lowered differs from thread to thread
        self.nonuniform = divergent_control(kernel, Trait.PER_THREAD | Trait.PER_CTA | Trait.POLLS | Trait.LOADS)
        self._by_thread = divergent_control(kernel, Trait.PER_THREAD)  # where no barrier may stand
        self.thread: Operand = self.b.special("thread_id", None, 32, (1 << (warps * target.lanes - 1).bit_length()) - 1)
        self.warp = self._uniform_warp()

    def __getitem__(self, value: Value) -> Sequence[Operand]:
        return self.tiles[value]

    def __setitem__(self, value: Value, operands: Sequence[Operand]) -> None:
        self.tiles[value] = operands

    def scalar(self, value: Value) -> Operand:
        return self.tiles[value][0]

    def layout(self, value: Value) -> Layout:
        """The layout of `value`. Every thread holds a copy of a scalar."""
        return value.layout or blocked((), self.target.lanes, self.warps)

    def order(self, value: Value) -> Bits:
        """The index bits in `value`'s registers, in the order that its user would have them in consecutive ones.

        Any other costs a move for each register. A warp's dot takes a word of its left operand and then the one eight
        rows on, and two words along the depth of its right operand.
        """
        layout = self.layout(value)
        first: Bits = ()
        if self._warp_operands.get(value) == "a":
            first = layout.held_along(-2)[:1]
        elif value in self._warp_operands:
            first = layout.held_along(-2)[: log2(8 // value.dtype.itemsize)]
        return tuple(dict.fromkeys((*first, *layout.packing)))

    @cached_property
    def _warp_operands(self) -> dict[Value, str]:
        dots = [dot for dot in self.kernel.find(Dot) if dot.unit in ("mma_sync", "wgmma")]
        return {dot.b: "b" for dot in dots} | {dot.a: "a" for dot in dots}

    def carried_order(self, value: Value) -> list[int]:
        """A tile's registers, in the order in which a loop or a branch packs them into words: a matrix core's right
        operand along its depth, as it is read and used, and any other as they are numbered."""
        layout = self.layout(value)
        depth = axis_bits(value.shape, -2) if value in self._right_operands else ()
        return [register for group in layout.groups([b for b in depth if b in layout.registers]) for register in group]

    @cached_property
    def _right_operands(self) -> set[Value]:
        """Of MFMAs, under every name that a loop or a branch gives them."""
        found = {dot.b for dot in self.kernel.find(Dot) if dot.fragment}
        merged = [merge for op in self.kernel.body.walk() for merge in merges(op)] if found else []
        while fresh := {v for names, sources in merged if found & set(names) for v in (*names, *sources)} - found:
            found |= fresh
        return found

    @cached_property
    def has_mmas(self) -> bool:
        return bool(self.kernel.find(Mma))

    @cached_property
    def alignment(self) -> Alignment:
        """What the builder cannot know of a carried value, since it sees the loop's body only afterwards."""
        return Alignment(self.kernel)

    def is_used(self, value: Value) -> bool:
        return value in self._used

    @cached_property
    def _used(self) -> set[Value]:
        blocks = list(self.kernel.body.blocks())
        yielded = {value for block in blocks for value in block.yields}
        return yielded.union(value for block in blocks for op in block.ops for value in op.operands)

    def run(self, block: Block) -> None:
        """Lower the ops of a block whose arguments are bound."""
        outer, divergent = self.b.location, self.divergent
        for op in block.ops:
            self.b.location = op.location or outer
            self.announce(op)
            self.divergent = divergent or op in self._by_thread
            self.machine.rules[type(op)](self, op)
            self.divergent = divergent
        self.b.location = outer

    def is_uniform(self, control: Op) -> bool:
        """Whether all the lanes of a warp surely go the same way through a loop or a branch."""
        return not self.divergent and control not in self.nonuniform

    def call(self, block: Block, args: Sequence[Operand]) -> list[Operand]:
        """Lower a block of scalar code, such as a reduction's, on this thread's own values."""
        self.tiles.update((arg, [operand]) for arg, operand in zip(block.args, args, strict=True))
        outer, self.divergent = self.divergent, True
        self.run(block)
        self.divergent = outer
        return [self.scalar(value) for value in block.yields]

    def scratch(self, size: int, purpose: str, alignment: int = 16) -> Region:
        """Shared memory for the op being lowered."""
        return Region(size, alignment, purpose, self.b.location)

    @property
    def is_short_of_memory(self) -> bool:
        """Whether the kernel has already failed to fit with roomy scratch."""
        return self.exchange_bytes < ROOMY_EXCHANGE

    def halvings(self, size: int) -> int:
        """How often an exchange of so many bytes must be halved, if it is to go in rounds that fit."""
        return ((size - 1) // self.exchange_bytes).bit_length()

    @property
    def lane(self) -> Operand:
        return self.b.and_(self.thread, self.target.lanes - 1)

    def _uniform_warp(self) -> Operand:
        """The warp's number, in a form that the assembler can tell is the same for all its lanes."""
        if self.warps == 1:
            return 0
        number = self.b.shr(self.thread, log2(self.target.lanes))
        (uniform,) = self.b.pure("shuffle", U32, (number, 0), (32,))
        uniform.ones &= (1 << (self.warps - 1).bit_length()) - 1
        return uniform

    def linear(self, bases: Sequence[int], number: Operand | None = None) -> Operand:
        """The XOR of the `bases` that the bits of `number`, by default the thread's, pick."""
        b, number = self.b, self.thread if number is None else number
        moves: dict[int, int] = {}  # the bits of the number that move by each distance
        for i, basis in enumerate(bases):
            for j in range(basis.bit_length()):
                if basis >> j & 1:
                    moves[j - i] = moves.get(j - i, 0) | 1 << i
        total: Operand = 0
        for distance, mask in moves.items():
            picked = b.and_(number, mask)
            total = b.xor(total, b.shl(picked, distance) if distance >= 0 else b.shr(picked, -distance))
        return total

    def mapped(self, layout: Layout, image: Mapping[int, int]) -> list[Operand]:
        """A linear function of the index of each element that this thread holds; `image` gives it on each index bit."""
        own = self.linear([image.get(bit, 0) for bit in layout.threads])
        return [self.b.xor(own, constant) for constant in span(image.get(bit, 0) for bit in layout.registers)]

    def is_writer(self, layout: Layout | Spread, copy: int = 0) -> Operand:
        """True in exactly one of the threads that hold an element: the one whose `layout.copies` bits are `copy`."""
        return self.b.compare("eq", U32, self.b.and_(self.thread, layout.copies), copy)

    def thread_bit(self, position: int) -> Operand:
        """Whether this bit of the thread's number is set."""
        return self.b.compare("ne", U32, self.b.and_(self.thread, 1 << position), 0)
