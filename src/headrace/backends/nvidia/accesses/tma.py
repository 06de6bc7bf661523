"""Copies by TMA, the tensor memory accelerator.

One elected thread of the first warp issues every copy. It alone can wait for its stores.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product

from headrace import ir
from headrace.backends.nvidia.accesses.memory import braced_operands, cache_policy
from headrace.backends.nvidia.accesses.rows import copy_rows
from headrace.backends.nvidia.debug import fail_if
from headrace.backends.nvidia.mbarriers import PROXY_FENCE, mbarrier_address
from headrace.backends.nvidia.roles import elected, first_warp, in_block, issuing_thread
from headrace.ir import U32
from headrace.ir.memory import BOX_START_RULE, shape_of_run
from headrace.layout import axis_bits, combine
from headrace.lower.context import Lowering, Rules
from headrace.thread import Operand, Use

RULES = Rules()


def _boxes(cx: Lowering, op: ir.TmaLoad | ir.TmaStore) -> Iterator[tuple[Operand, list[Operand]]]:
    """Each box's place in shared memory, and its coordinates, innermost first."""
    b, view = cx.b, cx.views[op.view]
    offsets = view.type.swizzle.plain_offsets(view.type.shape, view.type.dtype.itemsize)
    steps = [[offsets[bit] for bit in axis_bits(op.shape, axis)] for axis in range(len(op.shape))]
    bands = op.bands if isinstance(op, ir.TmaStore) else ()
    rows = ir.row_axis(op.shape)
    later, rank = op.later if isinstance(op, ir.TmaLoad) else (), len(op.shape)
    origins, height = [cx.scalar(at) for at in (*op.origin, *later)], shape_of_run(op.shape, later)[rows]
    origins[rows] = b.add(origins[rows], cx.linear(bands, cx.warp))
    start = b.add(view.address, cx.linear([combine(steps[rows], band) for band in bands], cx.warp))
    for corner in product(*(range(0, side, box) for side, box in zip(op.shape, op.box, strict=True))):
        if not corner[rows] & sum(bands):
            run, row = divmod(corner[rows], height)
            in_run = zip(origins[run * rank :][:rank], (*corner[:rows], row, *corner[rows + 1 :]), strict=True)
            coordinates = [b.register(b.add(at, step), 32) for at, step in in_run]
            yield b.add(start, sum(map(combine, steps, corner))), [*reversed(coordinates)]


def _hint(cx: Lowering, op: ir.TmaLoad | ir.TmaStore, number: int) -> tuple[str, str, list[Operand]]:
    """The qualifier of a copy's cache policy, its text as operand `number`, and its value."""
    return (".L2::cache_hint", f", ${number}", [cache_policy(cx.b, op.eviction)]) if op.eviction else ("", "", [])


def _check_start(cx: Lowering, op: ir.TmaLoad | ir.TmaStore, issuer: Operand) -> None:
    """The hardware traps too, but names no rule. With any call in a kernel, though, ptxas serialises its wgmmas."""
    if op.check_start and not any(dot.unit == "wgmma" for dot in cx.kernel.find(ir.Dot)):
        excess = cx.b.and_(cx.scalar(op.origin[-1]), 16 // ir.pointee_of(op.base).itemsize - 1)
        fail_if(cx, cx.b.all_of(issuer, cx.b.compare("ne", U32, excess, 0)), BOX_START_RULE)


def _by_issuer(cx: Lowering, issuer: Operand, issue: Callable[[Operand], None]) -> None:
    """Under a predicate, ptxas takes each box's map through ordinary registers, in every warp. In a branch it does not.
    That counts where the warps that copy also multiply, as they mostly do in an explicit kernel."""
    if cx.kernel.launch.explicit:
        cx.b.branch(issuer, lambda: issue(1), uniform=False)
    else:
        issue(issuer)


@RULES.rule(ir.TmaLoad)
def tma_load(cx: Lowering, op: ir.TmaLoad) -> None:
    cx.b.touch(cx.views[op.view].region, Use.ASYNC_WRITE)
    cx.views[op.view].region.remote |= op.receivers is not None
    rank, issuer, mbarrier = len(op.shape), issuing_thread(cx, op.when), mbarrier_address(cx, op.mbarriers, op.slot)
    _check_start(cx, op, issuer)
    if op.rows:
        cx.b.branch(first_warp(cx, op.when), lambda: copy_rows(cx, op, issuer, mbarrier))
        return
    space = "cluster" if cx.target.tma_multicast else "cta"  # or the driver would do the copy in software
    opcode = f"cp.async.bulk.tensor.{rank}d.shared::{space}.global.mbarrier::complete_tx::bytes"
    if op.to_leader:
        opcode, mbarrier = f"{opcode}.cta_group::2", in_block(cx, mbarrier, 0)
    b, common = cx.b, cx.scalar(op.common) if op.common else 0
    operands, both = f"[$0], [$1, {braced_operands(4, rank)}], [$2]", b.register(3, 16)
    hint, last, policy = _hint(cx, op, 4 + rank)
    multicast = f"{opcode}.multicast::cluster{hint} {operands}, $3{last};"

    def issue(issuer: Operand) -> None:
        for number, (place, coordinates) in enumerate(_boxes(cx, op)):
            receivers = b.register(cx.scalar(op.receivers), 16) if op.receivers else both if op.common else 0
            args = [place, cx.scalar(op.map), mbarrier, receivers, *coordinates, *policy]
            text = multicast if op.receivers else f"{opcode}{hint} {operands}{last};"
            b.asm(text, args, when=b.and_(issuer, b.not_(common), 1))
            if op.common:
                mine = b.compare("eq", U32, b.and_(b.special("cta_id", 0), 1), number % 2)
                b.asm(multicast, args, when=b.all_of(issuer, common, mine))

    _by_issuer(cx, issuer, issue)
    if op.skipped:
        skips = b.and_(issuer, b.compare("ne", U32, cx.scalar(op.skipped), 0), 1)
        b.asm("mbarrier.complete_tx.shared::cta.b64 [$0], $1;", [mbarrier, cx.scalar(op.skipped)], when=skips)


@RULES.rule(ir.TmaStore)
def tma_store(cx: Lowering, op: ir.TmaStore) -> None:
    cx.b.touch(cx.views[op.view].region, Use.ASYNC_READ)
    if op.bands:
        cx.b.asm(PROXY_FENCE)
        cx.b.emit("warp_barrier")
    rank, issuer = len(op.shape), elected(cx) if op.bands else issuing_thread(cx)
    _check_start(cx, op, issuer)
    verb, kind = ("cp.reduce", f".{op.reduce}") if op.reduce else ("cp", "")
    opcode = f"{verb}.async.bulk.tensor.{rank}d.global.shared::cta{kind}.bulk_group"
    if op.rows:
        cx.b.branch(first_warp(cx), lambda: copy_rows(cx, op, issuer, None))
    hint, last, policy = _hint(cx, op, 2 + rank)

    def issue(issuer: Operand) -> None:
        for place, coordinates in () if op.rows else _boxes(cx, op):
            text = f"{opcode}{hint} [$1, {braced_operands(2, rank)}], [$0]{last};"
            cx.b.asm(text, [place, cx.scalar(op.map), *coordinates, *policy], when=issuer)
        cx.b.asm("cp.async.bulk.commit_group;", when=issuer)

    _by_issuer(cx, issuer, issue)


@RULES.rule(ir.WaitTmaStores)
def wait_tma_stores(cx: Lowering, op: ir.WaitTmaStores) -> None:
    cx.b.asm(f"cp.async.bulk.wait_group{'' if op.written else '.read'} {op.pending};")
    for buffer in op.buffers:
        cx.b.touch(cx.views[buffer].region, Use.READ_DONE)
