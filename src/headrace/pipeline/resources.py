"""A model of what one trip of a loop costs a multiprocessor, by which orders of its ops are compared.

Threads issue in order. Arithmetic and special functions keep them busy; a dot only joins the tensor cores' queue, and
stalls whatever first needs its result. Copies proceed by themselves, but a trip is never quicker than its bytes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from math import prod

from headrace import ir
from headrace.ir import Dot, For, Op, Value

# What a multiprocessor does in one cycle.
_PRODUCT_BYTES = 4096  # multiply-adds, times the size of an operand
_SPECIAL = 16
_ARITHMETIC = 128
_COPIED_BYTES = 64

_DOT_LATENCY = 100  # cycles, from the end of a dot's turn in the tensor cores until threads have its result


@dataclass(frozen=True)
class Cost:
    """In cycles of each unit."""

    tensor: float = 0
    special: float = 0
    arithmetic: float = 0
    copy: float = 0

    @property
    def issue(self) -> float:
        return max(self.special, self.arithmetic)


def cost_of(*ops: Op) -> Cost:
    tensor = special = arithmetic = copy = 0.0
    for op in ops:
        size = max((prod(value.shape) for value in (*op.operands, *op.results)), default=1)
        if isinstance(op, Dot):
            tensor += prod(op.result.shape) * op.a.shape[-1] * op.a.dtype.itemsize / _PRODUCT_BYTES
        elif isinstance(op, ir.Load | ir.LoadBox):
            copy += size * op.result.dtype.itemsize / _COPIED_BYTES
        elif isinstance(op, ir.Extern) or (isinstance(op, ir.Unary) and op.kind not in ("abs", "floor", "ceil")):
            special += size / _SPECIAL
        elif isinstance(op, ir.Elementwise | ir.Combining | ir.If):
            arithmetic += size / _ARITHMETIC
    return Cost(tensor, special, arithmetic, copy)


def interval(loop: For, order: Sequence[Op], late: Collection[Op] = ()) -> float:
    """The cycles from one trip to the next, if a trip runs `order` and the ops in `late` are an iteration behind."""
    previous = dict(zip(loop.carried, loop.body.yields, strict=True))
    ready: dict[tuple[Value, int], float] = {}  # each dot's result, by iteration
    threads = tensor = start = 0.0
    steps = [
        (op, cost_of(op), [value for value in op.inputs() if not (isinstance(op, Dot) and value is op.acc)])
        for op in order
    ]
    for trip in range(4):
        start = max(threads, tensor)
        for op, cost, needs in steps:
            iteration = trip - (op in late)
            instances = [(previous[v], iteration - 1) if v in previous else (v, iteration) for v in needs]
            threads = max([threads, *(ready.get(instance, 0) for instance in instances)]) + cost.issue
            if isinstance(op, Dot):
                tensor = max(tensor, threads) + cost.tensor
                ready[op.result, iteration] = tensor + _DOT_LATENCY
    return max(max(threads, tensor) - start, cost_of(*order).copy)


def peak_registers(loop: For, order: Sequence[Op], threads: int) -> int:
    """The most that a thread holds at once of carried tiles, dots' results and what is computed from them."""
    held = {value for value in loop.carried if value.shape and not value.dtype.pointee}
    for op in order:
        if isinstance(op, Dot) or not held.isdisjoint(op.inputs()):
            held.update(op.results)
    live, peak = held.intersection(loop.body.yields), 0
    for op in reversed(order):
        peak = max(peak, tile_registers(live, threads))
        live = live.difference(op.results) | held.intersection(op.inputs())
    return peak


def tile_bytes(tiles: Iterable[Value]) -> int:
    return sum(prod(tile.shape) * tile.dtype.itemsize for tile in tiles)


def tile_registers(tiles: Iterable[Value], threads: int) -> int:
    return tile_bytes(tiles) // (4 * threads)
