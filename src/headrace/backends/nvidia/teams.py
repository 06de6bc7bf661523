"""Warp specialisation: teams, the registers that they trade, and the named barriers by which warpgroups take turns."""

from __future__ import annotations

from headrace import ir
from headrace.backends.nvidia.roles import elected, is_paired
from headrace.ir import U32
from headrace.lower.context import Lowering, Rules

RULES = Rules()

_FIRST_TURN = 14  # the last two named barriers; each team has one of those before


@RULES.rule(ir.Team)
def team(cx: Lowering, op: ir.Team) -> None:
    """ptxas allots registers by branch, so no thread may seem able to go from one team's code into another's."""
    b, whole = cx.b, (cx.warps, cx.thread, cx.warp)
    has_spare_warps = op.first_warp + op.warps < op.next_warp

    def work() -> None:
        number = cx.kernel.find(ir.Team).index(op) if op.packed else op.first_warp // 4
        b.code.team = number + 1, op.warps * cx.target.lanes
        cx.warps, cx.warp = op.warps, b.and_(cx.warp, op.warps - 1)
        cx.thread = b.and_(cx.thread, op.warps * cx.target.lanes - 1)
        cx.run(op.body)
        if any(
            arrival.after_copies for arrival in op.body.find(ir.MbarrierArrive)
        ):  # PTX is silent on ending before them
            b.asm("cp.async.wait_all;")

    def group() -> None:
        if op.registers:
            entry = cx.machine.options.maxnreg or 0
            grows = op.registers > entry if op.first_warp else op.registers >= entry
            b.asm(f"setmaxnreg.{'inc' if grows else 'dec'}.sync.aligned.u32 {op.registers};")
        b.branch(b.compare("lt", U32, cx.warp, op.first_warp + op.warps) if has_spare_warps else 1, work)
        # A CTA must outlive the other's arrivals at it. Those come from consumers, and ended threads need not arrive.
        if any(arrival.paired for arrival in op.body.find(ir.MbarrierArrive)):
            b.branch(is_paired(cx), lambda: b.asm("barrier.cluster.arrive;\n\tbarrier.cluster.wait;"))
        b.asm("ret;")

    def prefetch_maps() -> None:
        for index in range(len(ir.host_tensor_maps(cx.kernel))):
            b.asm("prefetch.tensormap [$0];", [b.special("tensor_map", index, 64)])

    if not op.first_warp:
        if ir.host_tensor_maps(cx.kernel):  # the second warp does that while the first initialises the mbarriers
            b.branch(b.and_(elected(cx), b.compare("eq", U32, cx.warp, 1), 1), prefetch_maps, uniform=False)
        # Every team sees the mbarriers initialised. Only a `.relaxed` arrival would need a fence.mbarrier_init.
        b.branch(is_paired(cx) if op.paired else 0, lambda: b.emit("cluster_barrier"), lambda: b.emit("barrier"))
    b.branch(b.compare("lt", U32, b.sub(cx.warp, op.first_warp), op.next_warp - op.first_warp), group, final=True)
    cx.warps, cx.thread, cx.warp = whole


@RULES.rule(ir.PingPong)
def ping_pong(cx: Lowering, op: ir.PingPong) -> None:
    b = cx.b
    group = b.shr(cx.warp, 2)
    mine, others = b.add(group, _FIRST_TURN), b.add(b.xor(group, 1), _FIRST_TURN)
    text, barrier = ("bar.sync $0, 256;", mine) if op.step == "take" else ("bar.arrive $0, 256;", others)
    # The first warpgroup starts, as the second passes it a turn. The one that is left over lapses when it ends.
    when = b.compare("eq", U32, group, 1) if op.step == "begin" else 1
    b.branch(when, lambda: b.asm(text, [barrier]))
