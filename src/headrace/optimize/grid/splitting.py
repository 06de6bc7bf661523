"""Splitting the tiles of a product whose grid would leave half the chip idle, or whose registers would spill.

    program p:  acc[128, 256]      ->      programs 2p and 2p + 1:  acc[128, 128] each

The launcher doubles the grid's first axis, and every later pass sees an ordinary kernel with smaller tiles. The depth
is never split, and each dot keeps its unit, so no bit changes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod

from headrace import ir
from headrace.analysis import Guards, Uses, observer_of
from headrace.analysis.duration import crowded_or_brief
from headrace.analysis.hazards import Hazard, Hazards, is_access
from headrace.analysis.pressure import Pressure, would_spill
from headrace.analysis.shares import Shares
from headrace.ir import Block, Builder, Dot, Effect, Kernel, Op, Remarks, Value
from headrace.ir.plan import Disjoint
from headrace.optimize.accesses.vectors import foresee_vectors
from headrace.optimize.accesses.wraps import wraps_need_round_sizes
from headrace.optimize.dots.units import WARP_ROWS, unit_for
from headrace.optimize.grid.clusters import one_share
from headrace.optimize.grid.order import PLACEMENT
from headrace.optimize.grid.persistence import may_want_rounds
from headrace.targets import WARPGROUP, WIDEST_ACCESS, Target

_PARTS = 2


def split_tiles(kernel: Kernel, target: Target, warps: int, guards: Guards, remarks: Remarks) -> bool:
    """Gives whether they were."""
    uses, dots = Uses(kernel.body), kernel.find(Dot)
    if guards.assumed:  # they may speak of the grid as it was
        return False
    if warps < WARPGROUP:  # only the whole tile might get more, and with them another unit
        return False
    if not all(uses.loop_depth(dot) == 1 and _is_large(dot, warps, target) for dot in dots):
        return False
    apart = _guards_to_part(kernel, uses, guards)
    if apart is None or kernel.find(ir.Combining) or observer_of(kernel, PLACEMENT):
        return False
    part = Kernel(kernel.name, Block(kernel.params, one_share(kernel, Shares(kernel, _PARTS, target), Remarks())))
    halves = part.find(Dot)
    if len(halves) != len(dots) or len(part.find(ir.Gather)) > len(kernel.find(ir.Gather)):
        return False
    if not all(_is_half(half, dot, warps, target) for half, dot in zip(halves, dots, strict=True)):
        return False
    why = _reason_to_split(kernel, uses, warps, target, guards)
    if not why or not guards.assume(*apart):
        return False
    ir.rewrite(part.body, _in_doubled_grid)
    kernel.body.ops, kernel.launch.parts = part.body.ops, _PARTS
    reason = f"{why}, so {_PARTS} CTAs compute {list(halves[0].result.shape)} each"
    remarks.done(dots[0].location, "split tiles", reason)
    return True


def _reason_to_split(kernel: Kernel, uses: Uses, warps: int, target: Target, guards: Guards) -> str | None:
    wants_round_sizes, vectors = foresee_vectors(kernel, guards)
    if _narrow_loads_would_spill(kernel, vectors, uses, warps * target.lanes, target):
        return "its narrow loads need more registers than a whole tile leaves"
    if wants_round_sizes or wraps_need_round_sizes(kernel) or may_want_rounds(kernel, target):
        return None  # those preferences are worth more than this one
    # Thin halves may share a multiprocessor at no cost, so their variant can serve every grid that wants a deep ring.
    waves = 1 if all(_is_thin(dot, warps, target) for dot in kernel.find(Dot)) else 1 / _PARTS
    return "the grid is small" if guards.grid_is_small(crowded_or_brief(kernel, waves, target)) else None


def _narrow_loads_would_spill(
    kernel: Kernel, vectors: Mapping[ir.Access, ir.Vector | None], uses: Uses, threads: int, target: Target
) -> bool:
    """Each piece of an operand that is under 16 bytes waits in a register of its own."""
    pieces = 0
    for load in kernel.find(ir.Load):
        is_operand = any(isinstance(user, Dot) for user in uses.users_through_views(load.result))
        width = vector.width if (vector := vectors[load]) else 1
        if is_operand and uses.loop_depth(load) and width * load.result.dtype.itemsize < WIDEST_ACCESS:
            pieces += prod(load.result.shape) // (width * threads)
    return bool(pieces) and would_spill(Pressure(kernel.body).peak().registers(threads) + pieces, threads, target)


def _is_large(dot: Dot, warps: int, target: Target) -> bool:
    """Whether half of it is still worth a CTA. With few columns it is the loads that are shared out."""
    if len(dot.result.shape) > 2 or dot.scales or unit_for(dot, target, warps) == "fma":
        return False
    return _is_thin(dot, warps, target) or prod(dot.result.shape) >= target.tuning.smallest_split_product


def _is_thin(dot: Dot, warps: int, target: Target) -> bool:
    rows, columns = dot.result.shape
    return columns <= target.tuning.streamed_rows and rows >= _PARTS * WARP_ROWS * warps


def _is_half(half: Dot, dot: Dot, warps: int, target: Target) -> bool:
    is_alike = unit_for(half, target, warps) == unit_for(dot, target, warps)
    return is_alike and _PARTS * prod(half.result.shape) == prod(dot.result.shape)


def _guards_to_part(kernel: Kernel, uses: Uses, guards: Guards) -> list[Disjoint] | None:
    """The parts run in any order, so each store must run once, and touch nothing that another access does."""
    ops = [
        op for op in kernel.body.walk() if op.effects and not isinstance(op, ir.Promise) and not ir.is_grid_control(op)
    ]
    stores = [op for op in ops if op.effects != Effect.READS]
    if not all(isinstance(op, ir.Store | ir.StoreBox) and op.value.shape and not uses.loop_depth(op) for op in stores):
        return None
    pairs = [(store, op) for store in stores for op in ops if op is not store and is_access(op)]
    meeting = [(store, op) for store, op in pairs if uses.may_precede(store, op) or uses.may_precede(op, store)]
    needed = Hazards(kernel, guards).guards_to_swap(meeting)
    return None if isinstance(needed, Hazard) else needed


def _in_doubled_grid(b: Builder, op: Op) -> Sequence[Value] | None:
    if isinstance(op, ir.CtaRank):
        return [b.binary("rem", b(ir.ProgramId(0)), _PARTS)]
    if isinstance(op, ir.ProgramId | ir.NumPrograms) and op.axis == 0:
        return [b.binary("div", b(op.changed()), _PARTS)]
    return None
