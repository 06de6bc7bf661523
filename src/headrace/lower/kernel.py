"""Lowering a whole kernel."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from headrace import ir
from headrace.analysis import Effects, Guards
from headrace.analysis.effects import ANYWHERE, Roots, transposed_loads
from headrace.ir import Effect, Kernel, Op
from headrace.ir.plan import Disjoint
from headrace.lower.context import Lowering, Rules, Sweep
from headrace.lower.exchange import convert, gather, reduce, scan, shared
from headrace.lower.memory.allocate import allocate
from headrace.lower.memory.barriers import PerTrip, place_barriers
from headrace.lower.memory.clusters import place_cluster_barriers, reserve_remote_regions
from headrace.lower.ops import control, elementwise, shapes
from headrace.thread import Code, Region, Use
from headrace.thread.dead import remove_dead_code
from headrace.thread.sink import sink_unpacking

COMMON_RULES = Rules()
for _module in (control, convert, elementwise, gather, reduce, scan, shapes, shared):
    COMMON_RULES.update(_module.RULES)


@dataclass(frozen=True)
class Lowered:
    code: Code
    shared_bytes: int
    regions: list[Region]
    sweeps: list[Sweep]


def lower_kernel(cx: Lowering, guards: Guards, blocks: int = 1) -> Lowered:
    """`blocks` is the size of the cluster that runs each program."""
    b, kernel = cx.b, cx.kernel
    b.location = kernel.location
    for i, param in enumerate(kernel.params):
        value = b.special("param", i, max(param.dtype.bits, 8))
        cx[param] = [b.cast(value, ir.U8, ir.I1) if param.dtype is ir.I1 else value]
    cx.announce = _GlobalTouches(cx, kernel, blocks > 1)
    cx.run(kernel.body)
    for signals in kernel.find(ir.AllocSignals):  # their memory is never invalidated, so nothing may reuse it
        b.touch(cx.views[signals.result].region, Use.RESERVE)

    def known_apart(first: Roots, second: Roots) -> bool:
        return all(Disjoint(min(a, b), max(a, b)) in guards.assumed for a in first for b in second)

    if blocks > 1:
        reserve_remote_regions(b.top)
        place_cluster_barriers(b.top, guards)
    shared_bytes, regions = allocate(b.top, cx.target.shared_bytes)
    place_barriers(b.top, known_apart)
    remove_dead_code(b.top)
    sink_unpacking(b.top)
    return Lowered(b.top, shared_bytes, regions, cx.sweeps)


class _GlobalTouches:
    """Announces accesses to global memory, so that a program's threads see them in the order of its source."""

    def __init__(self, cx: Lowering, kernel: Kernel, in_cluster: bool) -> None:
        self.cx, self.effects = cx, Effects(kernel)
        # Another block must not overwrite what this one's copies are reading, up to the time that it waits for them.
        copies = [op for op in kernel.body.walk() if isinstance(op, ir.CopyAsync | ir.CopyBoxIn)] if in_cluster else []
        self.copied = frozenset(root for op in copies for root in self.effects.touched(op))
        self.transposed = transposed_loads(kernel)
        self.region = cache(lambda roots: Region(0, 1, "global memory", roots=roots))

    def __call__(self, op: Op) -> None:
        b = self.cx.b
        if isinstance(op, ir.CopyBoxIn | ir.CopyBoxOut):
            use = Use.ENGINE_READ if isinstance(op, ir.CopyBoxIn) else Use.ENGINE_WRITE
            b.touch(self.region(self.effects.touched(op)), use)
        elif isinstance(op, ir.WaitCopies | ir.WaitSignal) and self.copied:
            b.touch(self.region(self.copied), Use.READ_DONE)
        elif isinstance(op, ir.WaitStores) and op.written:
            b.touch(self.region(frozenset([ANYWHERE])), Use.ENGINE_DONE)
        elif isinstance(op, ir.Access) and not isinstance(op, ir.Prefetch) and not self.cx.divergent:
            region, layout = self.region(self.effects.touched(op)), self.cx.layout(op.pointer)
            if not op.effects & Effect.WRITES:
                b.touch(region, Use.READ, None if layout.copies or op in self.transposed else PerTrip(op.pointer))
            elif isinstance(op, ir.Atomic) and op.kind not in ("exchange", "cas") and not self.cx.is_used(op.result):
                b.touch(region, Use.WRITE, op.kind)  # those of one kind may happen in any order
            else:
                b.touch(region, Use.WRITE, PerTrip(op.pointer))
