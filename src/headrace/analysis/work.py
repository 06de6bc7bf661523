"""Roughly how many instructions tile ops become."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

from headrace import ir
from headrace.analysis.uses import Uses
from headrace.ir import Op, Value
from headrace.targets import Target

_MOVES = ir.Load | ir.LoadBox | ir.Store | ir.StoreBox | ir.Atomic
_LIBRARY_CALL = 20
_SEQUENCES = {"div": 4, "div_rn": 10, "rem": 10, "exp": 4, "exp2": 2, "sqrt": 2, "rsqrt": 2, "sqrt_rn": 10}
_SEQUENCES |= dict.fromkeys(("log", "log2", "sin", "cos", "erf"), _LIBRARY_CALL)


def per_element(op: Op) -> int:
    """The instructions that `op` takes for each element that a thread holds."""
    if isinstance(op, ir.Extern):
        return _LIBRARY_CALL
    if isinstance(op, ir.Binary | ir.Unary):
        return _SEQUENCES.get(op.kind, 1)
    if isinstance(op, ir.Combining):
        return sum(map(per_element, op.combine.ops))
    return int(isinstance(op, ir.Elementwise) and not isinstance(op, ir.Bitcast))


def elements(op: Op) -> int:
    """The size of the largest tile that `op` works on."""
    return max((prod(value.shape) for value in (*op.operands, *op.results)), default=1)


def addressing(ops: Iterable[Op], uses: Uses) -> set[Op | Value]:
    """All that the addresses and masks of the accesses among `ops` need. A vector's elements share that work."""
    return uses.closure(value for op in ops if isinstance(op, ir.Access) for value in (op.pointer, op.mask) if value)


def bytes_moved(ops: Iterable[Op]) -> int:
    """To and from global memory, if each op ran once."""
    tiles = (op.result if isinstance(op, ir.Load | ir.LoadBox) else op.value for op in ops if isinstance(op, _MOVES))
    return tile_bytes(tiles)


def tile_bytes(tiles: Iterable[Value]) -> int:
    return sum(prod(tile.shape) * tile.dtype.itemsize for tile in tiles)


def is_large(dot: ir.Dot, target: Target) -> bool:
    """Whether a dot is quick enough to be worth TMA and a producer."""
    if dot.unit == "mma_sync" and target.tma_feeds_warp_mma:
        return len(dot.acc.shape) == 2 and prod(dot.acc.shape) >= target.tuning.smallest_fed_product
    return dot.unit in ("wgmma", "tcgen05")


def is_brief(loop: Op | None, uses: Uses) -> bool:
    """Whether a program runs it for two trips at most, which is too few to repay any setting up."""
    trips = ir.constant_range(loop) if isinstance(loop, ir.For) and not uses.loop_depth(loop) else None
    return trips is not None and not trips[2:]


def is_special(op: Op) -> bool:
    """Whether `op` needs the unit for reciprocals and exponentials."""
    exact = isinstance(op, ir.Binary | ir.Unary) and op.result.dtype.is_integer
    return per_element(op) > 1 and isinstance(op, ir.Elementwise) and not exact
