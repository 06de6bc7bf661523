"""Distributed shared memory. Each CTA writes to the CTAs that need its data, and then reads only its own memory."""

from __future__ import annotations

from math import prod

from headrace import ir
from headrace.backends.nvidia import roles
from headrace.ir import U32
from headrace.layout import Sharing, Spread, bits_of, span
from headrace.lower.context import Lowering, Rules
from headrace.lower.exchange.table import Table
from headrace.thread import Operand, Use

RULES = Rules()


def _rank(cx: Lowering, ctas: int) -> Operand:
    rank = roles.cta_rank(cx)
    rank.ones &= ctas - 1
    return rank


@RULES.rule(ir.CtaRank)
def cta_rank(cx: Lowering, op: ir.CtaRank) -> None:
    cx[op.result] = [_rank(cx, op.ctas)]


@RULES.rule(ir.IsPaired)
def is_paired(cx: Lowering, op: ir.IsPaired) -> None:
    cx[op.result] = [roles.is_paired(cx)]


@RULES.rule(ir.Exchange)
def exchange(cx: Lowering, op: ir.Exchange) -> None:
    b, layout, dtype = cx.b, cx.layout(op.source), op.source.dtype
    size, bits = prod(op.source.shape), 8 * dtype.itemsize
    table = Table(cx, bits_of(size * op.ctas - 1), [dtype], "what the CTAs of a cluster exchange")
    table.region.remote = True
    first, writer = b.mul(_rank(cx, op.ctas), size), cx.is_writer(layout)
    b.touch(table.region, Use.WRITE)
    for index, value in zip(cx.mapped(layout, table.stride), cx[op.source], strict=True):
        stored = b.register(b.select(value, 1, 0, bits) if dtype is ir.I1 else value, bits)
        address = table.address(b.add(first, index))
        for rank in range(op.ctas):
            b.asm(f"st.shared::cluster.b{bits} [$0], $1;", [roles.in_block(cx, address, rank), stored], when=writer)
    cx[op.result] = [value for (value,) in table.read(Spread.of(cx.layout(op.result)))]


@RULES.rule(ir.Reshare)
def reshare(cx: Lowering, op: ir.Reshare) -> None:
    """Of the CTAs that have an element, each receiver takes it from the one whose rank is most like its own."""
    b, layout, dtype = cx.b, cx.layout(op.source), op.source.dtype
    old, new, readers = Sharing(op.shape, op.old), Sharing(op.shape, op.new), Spread.of(cx.layout(op.result))
    table = Table.between(cx, readers, readers, [dtype], "a tile that is shared out anew among CTAs")
    table.region.remote, rank = op.crosses, _rank(cx, 1 << len(op.old))

    def mapped(image: dict[int, int]) -> list[Operand]:
        """A linear function of the index in the whole tile, for each of this thread's elements."""
        base = cx.linear([image.get(bit, 0) for bit in old.ctas], rank)
        within = {1 << i: image.get(bit, 0) for i, bit in enumerate(old.own_bits)}
        return [b.xor(base, part) for part in cx.mapped(layout, within)]

    places = mapped({bit: table.stride[1 << i] for i, bit in enumerate(new.own_bits)})
    receivers = mapped({bit: 1 << i for i, bit in enumerate(new.ctas) if bit})
    kept, bits = b.and_(rank, old.copies & new.copies), 8 * dtype.itemsize
    b.touch(table.region, Use.WRITE)
    for place, receiver, value in zip(places, receivers, cx[op.source], strict=True):
        is_nearest = b.compare("eq", U32, b.and_(b.xor(receiver, rank), old.copies & ~new.copies), 0)
        when, address = b.all_of(cx.is_writer(layout), is_nearest), table.address(place)
        if not op.crosses:
            b.store_shared(address, [value], dtype.bits, when)
            continue
        stored = b.register(b.select(value, 1, 0, bits) if dtype is ir.I1 else value, bits)
        for copy in span(bits_of(new.copies & ~old.copies)):
            theirs = roles.in_block(cx, address, b.add(b.add(receiver, kept), copy))
            b.asm(f"st.shared::cluster.b{bits} [$0], $1;", [theirs, stored], when=when)
    cx[op.result] = [value for (value,) in table.read(readers)]


@RULES.rule(ir.ClusterBarrier)
def cluster_barrier(cx: Lowering, op: ir.ClusterBarrier) -> None:
    if op.step == "both":
        cx.b.emit("cluster_barrier")
    else:
        cx.b.asm(f"barrier.cluster.{op.step}.aligned;")
