"""Signals, which are mbarriers. One lane arrives for its warp; `lower/memory/warp_barriers.py` makes that safe."""

from __future__ import annotations

from headrace import ir
from headrace.backends.nvidia.roles import block_rank, first_warp, in_block, issuing_thread
from headrace.ir import U32, Value
from headrace.lower.context import Lowering, Rules, View
from headrace.lower.memory.warp_barriers import SIGNAL
from headrace.thread import Operand, Region, Use

RULES = Rules()

PROXY_FENCE = "fence.proxy.async.shared::cta;"
_WAIT = """{
\t.reg .pred done;
waiting:
\tmbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;
\t@!done bra waiting;
\t}"""


def signal_address(cx: Lowering, signals: Value, slot: Value) -> Operand:
    return cx.b.add(cx.views[signals].address, cx.b.mul(cx.scalar(slot), 8))


@RULES.rule(ir.AllocSignals)
def alloc_signals(cx: Lowering, op: ir.AllocSignals) -> None:
    b, region = cx.b, Region(8 * op.slots, 8, "the signals of a ring", op.location, signalled=op.signalled)
    cx.views[op.result] = View(region, b.address(region), ir.buffer_of(op.result))
    b.touch(region, Use.WRITE, SIGNAL)
    for slot in range(op.slots):
        text = f"mbarrier.init.shared::cta.b64 [$0+{8 * slot}], {op.arrivals};"
        b.asm(text, [b.address(region)], when=b.compare("eq", U32, cx.thread, 0))


@RULES.rule(ir.Expect)
def expect(cx: Lowering, op: ir.Expect) -> None:
    cx.b.touch(cx.views[op.signals].region, Use.ENGINE_WRITE)
    text = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {op.size};"
    cx.b.asm(text, [signal_address(cx, op.signals, op.slot)], when=issuing_thread(cx, op.when))


@RULES.rule(ir.WaitSignal)
def wait_signal(cx: Lowering, op: ir.WaitSignal) -> None:
    b = cx.b
    b.touch(cx.views[op.signals].region, Use.READ, SIGNAL)  # it is not armed again until every thread has seen it
    operands = [signal_address(cx, op.signals, op.slot), cx.scalar(op.phase)]
    when = first_warp(cx, op.when) if op.first_warp else cx.scalar(op.when) if op.when else 1
    b.branch(when, lambda: b.asm(_WAIT, operands))
    if op.fence:
        b.asm(PROXY_FENCE)
    for buffer in op.buffers:
        if buffer in cx.views:  # tensor memory is shared out before this
            b.touch(cx.views[buffer].region, Use.RESERVE)


@RULES.rule(ir.Arrive)
def arrive(cx: Lowering, op: ir.Arrive) -> None:
    b, signal, when = cx.b, signal_address(cx, op.signals, op.slot), cx.scalar(op.when) if op.when else 1
    if op.after_copies:
        b.asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", [signal], when=when)
        return
    if op.fence:
        b.asm(PROXY_FENCE)
    b.touch(cx.views[op.signals].region, Use.WRITE, SIGNAL)
    speaker = b.and_(b.compare("eq", U32, cx.lane, 0), when, 1)
    b.asm("mbarrier.arrive.shared::cta.b64 _, [$0];", [signal], when=speaker)
    if op.paired:  # second, or the peer could refill, and its readers be counted here before we are
        theirs = in_block(cx, signal, b.xor(block_rank(cx), 1))
        # With a `.release.cluster` here, a whole GEMM is slower by two fifths.
        b.asm("mbarrier.arrive.shared::cluster.b64 _, [$0];", [theirs], when=speaker)
