"""Announcing accesses to global memory, so that a program's threads see them in the order of its source."""

from __future__ import annotations

from functools import cache
from typing import get_args

from headrace import ir
from headrace.analysis import Effects, Guards
from headrace.analysis.effects import ANYWHERE, loads_stored_by_other_threads
from headrace.analysis.sweeps import sweeping_pointers
from headrace.ir import Effect, Kernel, Op, Trait
from headrace.ir.memory import Reduction
from headrace.lower.context import Lowering
from headrace.lower.memory.barriers import PerTrip
from headrace.thread import Region, Use


def _may_acquire(op: Op, cx: Lowering) -> bool:
    """Whether `op` may tell a program that another has stored something, or may itself be a store of any kind."""
    if isinstance(op, ir.InlineAsm):
        return bool(op.traits & (Trait.POLLS | Trait.FENCES)) or Effect.WRITES in op.effects
    if isinstance(op, ir.Atomic):
        return op.ordering in ("acquire", "acq_rel") or cx.is_used(op.result)
    return isinstance(op, ir.Barrier) or Effect.READS | Effect.ORDERS in op.effects


class GlobalTouches:
    """Called before the rule of each op."""

    def __init__(self, cx: Lowering, kernel: Kernel, guards: Guards, in_cluster: bool) -> None:
        self.cx, self.effects = cx, Effects(kernel)
        # Another block must not overwrite what this one's copies are reading, up to the time that it waits for them.
        copies = [op for op in kernel.body.walk() if isinstance(op, ir.CopyAsync | ir.TmaLoad)] if in_cluster else []
        self.copied = frozenset(root for op in copies for root in self.effects.touched(op))
        self.sweeping = sweeping_pointers(kernel, guards if cx.warps > 1 else Guards(checked=False))
        self.ownerless = loads_stored_by_other_threads(kernel)
        self.region = cache(lambda roots: Region(0, 1, "global memory", roots=roots))

    def __call__(self, op: Op) -> None:
        b = self.cx.b
        if _may_acquire(op, self.cx):
            b.touch(self.region(frozenset([ANYWHERE])), Use.ACQUIRE)
        if isinstance(op, ir.TmaLoad | ir.TmaStore):
            use = Use.ASYNC_READ if isinstance(op, ir.TmaLoad) else Use.ASYNC_WRITE
            b.touch(self.region(self.effects.touched(op)), use)
        elif isinstance(op, ir.WaitCopies | ir.MbarrierWait) and self.copied:
            b.touch(self.region(self.copied), Use.READ_DONE)
        elif isinstance(op, ir.WaitTmaStores) and op.written:
            b.touch(self.region(frozenset([ANYWHERE])), Use.ASYNC_DONE)
        elif isinstance(op, ir.Access) and not isinstance(op, ir.Prefetch) and not self.cx.divergent:
            region, layout = self.region(self.effects.touched(op)), self.cx.layout(op.pointer)
            owner = op.pointer if op.pointer in self.sweeping else PerTrip(op.pointer)
            if not op.effects & Effect.WRITES:
                b.touch(region, Use.READ, None if layout.copies or op in self.ownerless else owner)
            elif isinstance(op, ir.Atomic) and op.kind in get_args(Reduction) and not self.cx.is_used(op.result):
                b.touch(region, Use.WRITE, op.kind)  # those of one kind may happen in any order
            else:
                b.touch(region, Use.WRITE, owner if op.pointer.shape else ("thread", 0))
