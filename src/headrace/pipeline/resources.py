"""A model of what one trip of a loop costs a multiprocessor, by which orders of its ops are compared.

Threads issue in order. Arithmetic and special functions keep them busy; a dot only joins the tensor cores' queue, and
stalls whatever first needs its result. Copies proceed by themselves, but a trip is never quicker than its bytes.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import prod

from headrace import ir
from headrace.ir import Dot, For, Op, Value

# What a multiprocessor does in one cycle.
_PRODUCT_BYTES = 4096  # multiply-adds, times the size of an operand
_SPECIAL = 16
_ARITHMETIC = 128
_COPIED_BYTES = 64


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
    for trip in range(4):
        start = max(threads, tensor)
        for op in order:
            iteration, cost = trip - (op in late), cost_of(op)
            needs = [value for value in op.inputs() if not (isinstance(op, Dot) and value is op.acc)]
            instances = [(previous[v], iteration - 1) if v in previous else (v, iteration) for v in needs]
            threads = max([threads, *(ready.get(instance, 0) for instance in instances)]) + cost.issue
            if isinstance(op, Dot):
                tensor = ready[op.result, iteration] = max(tensor, threads) + cost.tensor
    return max(max(threads, tensor) - start, cost_of(*order).copy)


def tile_registers(tiles: Collection[Value], threads: int) -> int:
    return sum(prod(tile.shape) * tile.dtype.itemsize for tile in tiles) // (4 * threads)
