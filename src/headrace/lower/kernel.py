"""Lowering a whole kernel."""

from __future__ import annotations

from dataclasses import dataclass

from headrace import ir
from headrace.analysis import Guards
from headrace.ir.plan import Disjoint
from headrace.lower.context import Lowering, Rules, Sweep
from headrace.lower.exchange import convert, gather, reduce, scan, shared
from headrace.lower.memory.allocate import allocate
from headrace.lower.memory.barriers import place_barriers
from headrace.lower.memory.clusters import place_cluster_barriers, place_exchange_barriers, reserve_remote_regions
from headrace.lower.memory.explicit import place_explicit_barriers, reserve_unawaited
from headrace.lower.memory.touches import GlobalTouches
from headrace.lower.ops import comparisons, control, elementwise, shapes
from headrace.thread import Code, Region, Use
from headrace.thread.dead import remove_dead_code
from headrace.thread.sink import sink_unpacking

COMMON_RULES = Rules().extended(comparisons, control, convert, elementwise, gather, reduce, scan, shapes, shared)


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
    cx.announce = GlobalTouches(cx, kernel, guards, blocks > 1)
    cx.run(kernel.body)
    for mbarriers in kernel.find(ir.AllocMbarriers):  # their memory is never invalidated, so nothing may reuse it
        b.touch(cx.views[mbarriers.result].region, Use.RESERVE)

    def known_apart(needed: list[Disjoint], in_loop: bool) -> bool:
        return guards.assume(*needed) if in_loop and cx.warps > 1 else all(guard in guards.assumed for guard in needed)

    if blocks > 1:
        reserve_remote_regions(b.top)
        if kernel.launch.explicit:
            place_exchange_barriers(b.top)
        else:
            place_cluster_barriers(b.top, guards)
    if kernel.launch.explicit:
        reserve_unawaited(b.top)
    shared_bytes, regions = allocate(b.top, cx.target.shared_bytes)
    if kernel.launch.explicit:
        place_explicit_barriers(b.top)
    else:
        place_barriers(b.top, known_apart)
        cx.machine.trim_fences(b.top)
    remove_dead_code(b.top)
    sink_unpacking(b.top)
    return Lowered(b.top, shared_bytes, regions, cx.sweeps)
