"""Who acts for the others: a team's first warp, one elected lane, and a block by its rank in a cluster."""

from __future__ import annotations

from headrace.ir import U32, Value
from headrace.lower.context import Lowering
from headrace.thread import Kind, Operand, Reg


def first_warp(cx: Lowering, when: Value | None = None) -> Operand:
    return cx.b.and_(cx.b.compare("eq", U32, cx.warp, 0), cx.scalar(when) if when else 1, 1)


def elected(cx: Lowering) -> Operand:
    return cx.b.asm("elect.sync _|$0, 0xffffffff;", (), (1,), kind=Kind.READ)[0]


def issuing_thread(cx: Lowering, when: Value | None = None) -> Operand:
    return cx.b.and_(elected(cx), first_warp(cx, when), 1)


def cta_rank(cx: Lowering) -> Reg:
    (rank,) = cx.b.asm("mov.u32 $0, %cluster_ctarank;", (), (32,), kind=Kind.PURE)
    assert isinstance(rank, Reg)
    return rank


def is_paired(cx: Lowering) -> Operand:
    """Whether this CTA is one of a pair. For multicast, each launch decides that."""
    if cx.kernel.launch.mma_pairs:
        return 1
    return cx.b.compare("eq", U32, cx.b.special("cluster_size", None), 2)


def cta_group(cx: Lowering) -> str:
    """Every `tcgen05` instruction of a kernel must name the same."""
    return f"cta_group::{1 + cx.kernel.launch.mma_pairs}"


def in_block(cx: Lowering, address: Operand, rank: Operand) -> Operand:
    """The same place in the shared memory of a block of the cluster."""
    return cx.b.asm("mapa.shared::cluster.u32 $0, $1, $2;", [address, rank], [32], kind=Kind.PURE)[0]
