"""Tiles spread over the registers, lanes and warps of a program."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import takewhile
from math import prod

from headrace.layout.bits import Bits, axis_bits, bits_of, log2, padded, span


@dataclass(frozen=True)
class Layout:
    """Says, for each bit of a lane's and a warp's number, which bit of an element's row-major index it is.

    The 16 x 8 accumulator of one warp's `mma` has the index `row * 8 + column`. Lane `l` holds columns `2 * (l % 4)`
    and the next, of rows `l // 4` and eight further on. So its five bits stand for 2 and 4 (columns), then 8, 16 and
    32 (rows), which is `Layout((16, 8), lanes=(2, 4, 8, 16, 32), warps=())`.

    The bits that no thread stands for, here 1 and 64, count through a thread's registers, lowest first. Register order
    is thus no part of a layout: two that differ only in it are equal, and converting between them is nothing at all.
    A zero in `lanes` or `warps` means that threads which differ in that bit hold copies of the same elements.
    """

    shape: tuple[int, ...]
    lanes: Bits
    warps: Bits

    def __post_init__(self) -> None:
        used = [bit for bit in self.threads if bit]
        if len(set(used)) != len(used) or any(bit & (bit - 1) or not 0 < bit < prod(self.shape) for bit in used):
            raise ValueError(f"lanes and warps must be distinct bits of an index into {self.shape}, not {self.threads}")

    @property
    def threads(self) -> Bits:
        """What each bit of a thread's number stands for."""
        return self.lanes + self.warps

    @cached_property
    def registers(self) -> Bits:
        """What each bit of a register's number stands for."""
        return bits_of(prod(self.shape) - 1 - sum(self.threads))

    @cached_property
    def elements(self) -> list[int]:
        """The index in each register of thread 0. Any other thread's are these plus its own bits."""
        return span(self.registers)

    @cached_property
    def register_of(self) -> dict[int, int]:
        """The inverse of `elements`."""
        return {index: register for register, index in enumerate(self.elements)}

    @property
    def copies(self) -> int:
        """The bits of a thread's number that make no difference to what it holds."""
        return sum(1 << i for i, bit in enumerate(self.threads) if not bit)

    def holds(self, bits: Iterable[int]) -> bool:
        """Whether elements that differ only in these index bits are one thread's."""
        return all(bit in self.registers for bit in bits)

    def leading(self, bits: Iterable[int]) -> Bits:
        """These index bits, up to the first that is not in registers."""
        return tuple(takewhile(self.registers.__contains__, bits))

    def held_along(self, axis: int) -> Bits:
        """The index bits of `axis` that are in registers."""
        return tuple(bit for bit in axis_bits(self.shape, axis) if bit in self.registers)

    def run(self, axis: int) -> int:
        """How many neighbours along `axis` a thread holds."""
        return 1 << len(self.leading(axis_bits(self.shape, axis)))

    @cached_property
    def vector(self) -> Bits:
        """The run that memory or a tensor core is likely to have packed, or to want packed: if there are several, the
        one that the first lanes continue."""
        axes = [axis_bits(self.shape, axis) for axis in reversed(range(len(self.shape)))]
        runs = map(self.leading, sorted(axes, key=lambda bits: self.lanes[0] not in bits))
        return next(filter(None, runs), ())

    @cached_property
    def packing(self) -> Bits:
        """The bits in registers, in the order in which they are best packed into words and vectors."""
        return tuple(dict.fromkeys((*self.vector, *self.registers)))

    def groups(self, bits: Sequence[int]) -> list[list[int]]:
        """The registers, in groups within which only the index bits `bits` vary, `bits[0]` fastest."""
        inner = span(bits)
        outer = span(bit for bit in self.registers if bit not in bits)
        return [[self.register_of[first + step] for step in inner] for first in outer]

    def moved(self, shape: tuple[int, ...], new_bit: Mapping[int, int]) -> Layout:
        """The layout of a tile whose index bits are these, renamed. Threads whose bit is gone hold copies."""
        lanes, warps = (tuple(new_bit.get(bit, 0) for bit in bits) for bits in (self.lanes, self.warps))
        return Layout(shape, lanes, warps)

    def reshaped(self, shape: tuple[int, ...]) -> Layout:
        return Layout(shape, self.lanes, self.warps)

    def permuted(self, order: tuple[int, ...]) -> Layout:
        return self.moved(tuple(self.shape[axis] for axis in order), permuted_bits(self.shape, order))

    def collapsed(self, shape: tuple[int, ...]) -> Layout:
        """The layout of a tile that broadcasts to this one without moving; `shape` has some sides cut to one."""
        return self.moved(shape, collapsed_bits(self.shape, shape))

    def without(self, axis: int) -> Layout:
        """The layout that a reduction along `axis` leaves."""
        before, after = self.shape[:axis], self.shape[axis + 1 :]
        return self.collapsed((*before, 1, *after)).reshaped(before + after)

    def sliced(self, fixed: Sequence[int]) -> Layout:
        """The layout of a slice in which these index bits do not vary. Threads that stood for them now hold copies."""
        axes = (axis_bits(self.shape, axis) for axis in range(len(self.shape)))
        shape = tuple(1 << sum(bit not in fixed for bit in bits) for bits in axes)
        others = bits_of(prod(self.shape) - 1 - sum(fixed))
        return self.moved(shape, {bit: 1 << i for i, bit in enumerate(others)})

    def paired(self) -> Layout:
        """This layout with a last axis of two added, inside each thread."""
        return self.moved((*self.shape, 2), {bit: 2 * bit for bit in self.threads})


@cache
def permuted_bits(shape: tuple[int, ...], order: tuple[int, ...]) -> dict[int, int]:
    """Where each index bit of a tile goes when its axes are put in `order`."""
    new_shape = tuple(shape[axis] for axis in order)
    return {
        old: new
        for new_axis, axis in enumerate(order)
        for old, new in zip(axis_bits(shape, axis), axis_bits(new_shape, new_axis), strict=True)
    }


@cache
def collapsed_bits(shape: tuple[int, ...], smaller: tuple[int, ...]) -> dict[int, int]:
    """Where each index bit of a tile goes in one that broadcasts to it. Those of a broadcast axis go nowhere."""
    return matching_bits(shape, smaller, range(len(smaller)))


def matching_bits(shape: tuple[int, ...], other: tuple[int, ...], axes: Iterable[int]) -> dict[int, int]:
    """For each index bit of a tile along these axes, the same bit of the coordinate in a tile of the `other` shape."""
    return {old: new for axis in axes for old, new in zip(axis_bits(shape, axis), axis_bits(other, axis), strict=False)}


def deal(shape: tuple[int, ...], bits: Iterable[int], lanes: int, warps: int) -> Layout:
    """Hand `bits` to the lanes, then to the warps. If they run out, the remaining threads hold copies."""
    threads = padded(bits, log2(lanes * warps))
    return Layout(shape, threads[: log2(lanes)], threads[log2(lanes) :])


@cache
def blocked(shape: tuple[int, ...], lanes: int, warps: int, axis: int = -1, run: int = 1) -> Layout:
    """The layout for memory that is contiguous along `axis`: `run` neighbours to a thread, the next to the next."""
    if not shape:
        return deal(shape, (), lanes, warps)
    axis %= len(shape)
    others = [bit for other in reversed(range(len(shape))) if other != axis for bit in axis_bits(shape, other)]
    return deal(shape, [*axis_bits(shape, axis)[log2(run) :], *others], lanes, warps)
