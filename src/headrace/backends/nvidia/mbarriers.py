"""Mbarriers, which are mbarriers. One lane arrives for its warp; `lower/memory/warp_barriers.py` makes that safe."""

from __future__ import annotations

from headrace import ir
from headrace.backends.nvidia.roles import cta_rank, first_warp, in_block, is_paired, issuing_thread
from headrace.ir import U32, Value
from headrace.lower.context import Lowering, Rules, View
from headrace.lower.memory.warp_barriers import MBARRIER
from headrace.thread import Operand, Region, Use

RULES = Rules()

PROXY_FENCE = "fence.proxy.async.shared::cta;"
_WAIT = """{
\t.reg .pred done;
waiting:
\tmbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;
\t@!done bra waiting;
\t}"""


def mbarrier_address(cx: Lowering, mbarriers: Value, slot: Value) -> Operand:
    return cx.b.add(cx.views[mbarriers].address, cx.b.mul(cx.scalar(slot), 8))


@RULES.rule(ir.AllocMbarriers)
def alloc_mbarriers(cx: Lowering, op: ir.AllocMbarriers) -> None:
    """A block's first ring is initialised together with all its others, in one branch of an elected lane.

    ptxas then puts one fence before them all. Under a predicate it puts one before every second, which takes a kernel
    with 16 mbarriers half a microsecond longer.
    """
    if op.result in cx.views:
        return
    b, block = cx.b, next(block for block in cx.kernel.body.blocks() if op in block.ops)
    rings = [ring for ring in block.ops if isinstance(ring, ir.AllocMbarriers)]
    for ring in rings:
        region = Region(
            8 * ring.slots, 8, "the mbarriers of a ring", ring.location, mbarrier_ordered=ring.mbarrier_ordered
        )
        region.passes_tmem = ring.passes_tmem
        cx.views[ring.result] = View(region, b.address(region), ir.buffer_of(ring.result))
        b.touch(region, Use.WRITE, MBARRIER)

    def initialise() -> None:
        for ring in rings:
            arrivals = b.mul(b.special("cluster_size", None) if ring.paired else 1, ring.arrivals)
            for slot in range(ring.slots):
                b.asm(f"mbarrier.init.shared::cta.b64 [$0+{8 * slot}], $1;", [cx.views[ring.result].address, arrivals])

    b.branch(issuing_thread(cx), initialise, uniform=False)


@RULES.rule(ir.ExpectTx)
def expect_tx(cx: Lowering, op: ir.ExpectTx) -> None:
    cx.b.touch(cx.views[op.mbarriers].region, Use.ASYNC_WRITE)
    text = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {op.size};"
    cx.b.asm(text, [mbarrier_address(cx, op.mbarriers, op.slot)], when=issuing_thread(cx, op.when))


@RULES.rule(ir.MbarrierWait)
def mbarrier_wait(cx: Lowering, op: ir.MbarrierWait) -> None:
    b = cx.b
    b.touch(cx.views[op.mbarriers].region, Use.READ, MBARRIER)  # it is not armed again until every thread has seen it
    operands = [mbarrier_address(cx, op.mbarriers, op.slot), cx.scalar(op.phase)]
    when = first_warp(cx, op.when) if op.first_warp else cx.scalar(op.when) if op.when else 1
    b.branch(when, lambda: b.asm(_WAIT, operands))
    if op.fence:
        b.asm(PROXY_FENCE)
    for buffer in op.buffers:
        if buffer in cx.views:
            b.touch(cx.views[buffer].region, Use.RESERVE)
        elif not cx.kernel.launch.explicit:  # for the fences of tensor memory
            b.touch(cx.regions[buffer], Use.RESERVE)


@RULES.rule(ir.MbarrierArrive)
def arrive(cx: Lowering, op: ir.MbarrierArrive) -> None:
    b, mbarrier, when = cx.b, mbarrier_address(cx, op.mbarriers, op.slot), cx.scalar(op.when) if op.when else 1
    if op.after_copies:
        b.asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", [mbarrier], when=when)
        return
    if op.fence:
        b.asm(PROXY_FENCE)
    b.touch(cx.views[op.mbarriers].region, Use.WRITE, MBARRIER)
    speaker = b.and_(b.compare("eq", U32, cx.lane, 0), when, 1)
    space, mbarrier = ("cluster", in_block(cx, mbarrier, 0)) if op.to_leader else ("cta", mbarrier)
    b.asm(f"mbarrier.arrive.shared::{space}.b64 _, [$0];", [mbarrier], when=speaker)
    if op.paired:  # second, or the peer could refill, and its readers be counted here before we are
        theirs = in_block(cx, mbarrier, b.xor(cta_rank(cx), 1))
        # With a `.release.cluster` here, a whole GEMM is slower by two fifths.
        b.asm("mbarrier.arrive.shared::cluster.b64 _, [$0];", [theirs], when=b.and_(speaker, is_paired(cx), 1))
