"""Tensor memory: reserving it, and moving tiles between it and registers.

An address holds a lane in its upper 16 bits and a column in its lower. All accesses are asynchronous, so each stands
between the two `tcgen05` fences that let barriers and mbarriers order it. `fences.py` removes those that are needless.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from headrace import ir
from headrace.backends.nvidia.accesses.memory import braced_operands
from headrace.backends.nvidia.roles import cta_group
from headrace.ir import U32, TmemBuffer, Value
from headrace.layout import Layout, combine
from headrace.lower.context import Lowering, Rules
from headrace.lower.memory.barriers import OwnLanes
from headrace.thread import Kind, Operand, Region, Use
from headrace.thread.integers import split

RULES = Rules()

FENCE_AFTER_SYNC = "tcgen05.fence::after_thread_sync;"
FENCE_BEFORE_SYNC = "tcgen05.fence::before_thread_sync;"
WAIT_LOADS = "tcgen05.wait::ld.sync.aligned;"
WAIT_STORES = "tcgen05.wait::st.sync.aligned;"
_MOST_BYTES = 128  # of one thread in one instruction


@dataclass(frozen=True)
class TmemView:
    region: Region
    address: Operand
    type: TmemBuffer

    @staticmethod
    def of(cx: Lowering, value: Value) -> TmemView:
        return TmemView(cx.regions[ir.allocation_of(value)], cx.scalar(value), ir.tmem_buffer_of(value))

    def at(self, row: int, column: int) -> int:
        """How far an element is from `address`."""
        offsets = self.type.offsets
        return combine([offsets[1 << i] for i in range(len(offsets))], row * self.type.shape[1] + column) >> 2


def _columns(first: int, count: int, purpose: str, location: ir.Location | None) -> Region:
    return Region(count, 1, purpose, location, first, tensor=True)


@RULES.rule(ir.ReserveTmem)
def reserve_tmem(cx: Lowering, op: ir.ReserveTmem) -> None:
    """Giving up the permit at once lets another block on this multiprocessor have the rest."""
    b, region = cx.b, cx.scratch(4, "the address of tensor memory")

    def reserve() -> None:
        b.asm(f"tcgen05.alloc.{cta_group(cx)}.sync.aligned.shared::cta.b32 [$0], {op.columns};", [b.address(region)])
        b.asm(f"tcgen05.relinquish_alloc_permit.{cta_group(cx)}.sync.aligned;")

    if cx.kernel.launch.mma_pairs:  # the other CTA must have started
        b.emit("cluster_barrier")
    b.touch(region, Use.WRITE)
    b.branch(b.compare("eq", U32, cx.warp, op.warp), reserve)
    b.touch(region, Use.READ)
    cx[op.result] = b.shuffle(b.load_shared(b.address(region), 32), 32, 0)  # so that ptxas knows it to be uniform


@RULES.rule(ir.FreeTmem)
def free_tmem(cx: Lowering, op: ir.FreeTmem) -> None:
    def free() -> None:
        if cx.kernel.launch.mma_pairs:  # the threads of the other teams count as having arrived once they end
            cx.b.asm("barrier.cluster.arrive;\n\tbarrier.cluster.wait;")
        cx.b.asm(FENCE_AFTER_SYNC)
        cx.b.asm(f"tcgen05.dealloc.{cta_group(cx)}.sync.aligned.b32 $0, {op.columns};", [cx.scalar(op.base)])

    cx.b.touch(_columns(0, op.columns, "all of tensor memory", op.location), Use.WRITE)
    cx.b.branch(cx.b.compare("eq", U32, cx.warp, 0), free)


@RULES.rule(ir.AllocTmem)
def alloc_tmem(cx: Lowering, op: ir.AllocTmem) -> None:
    assert op.base is not None
    cx.regions[op.result] = _columns(
        op.column, ir.tmem_buffer_of(op.over or op.result).columns, op.type.holds, op.location
    )
    cx[op.result] = [cx.b.add(cx.scalar(op.base), op.column)]


@RULES.rule(ir.TmemSlot)
def tmem_slot(cx: Lowering, op: ir.TmemSlot) -> None:
    below = op.ring.op.over if isinstance(op.ring.op, ir.AllocTmem) else None
    step = cx.b.mul(cx.scalar(op.index), ir.tmem_buffer_of(below or op.ring).slot_columns)
    cx[op.result] = [cx.b.add(cx.scalar(op.ring), step)]


def _moves(cx: Lowering, view: TmemView, layout: Layout) -> Iterator[tuple[list[int], str, Operand, str]]:
    """The registers, the shape, the base and the text of the address, for each instruction that moves a tile."""
    b, offsets, itemsize = cx.b, view.type.offsets, view.type.dtype.itemsize
    at, run = {offsets[bit]: bit for bit in layout.registers}, list[int]()
    while (size := itemsize << len(run)) < _MOST_BYTES and size in at:
        run.append(at[size])
    upper_half = offsets[layout.lanes[4]] >> 2
    shape, suffix = ("32x32b", "") if upper_half == 16 << 16 else ("16x32bx2", f", {upper_half}")
    own = cx.linear([32 << 16, 64 << 16, *(offsets.get(bit, 0) >> 2 for bit in layout.warps[2:])], cx.warp)
    for group in layout.groups(run):
        base, offset = split(b.add(b.add(view.address, own), view.at(0, layout.elements[group[0]])))
        yield group, f"{shape}.x{max(size // 4, 1)}", base, f"+{offset}]{suffix}"


def _owner(view: TmemView, layout: Layout) -> Hashable:
    """Four warps cannot meet in TMEM, and nor do more if they share out the lanes."""
    further = tuple(view.type.offsets.get(bit, 0) >> 2 for bit in layout.warps[2:])
    if all(offset >> 16 for offset in further):
        return OwnLanes(further)
    return None if layout.copies else layout


@RULES.rule(ir.ReadTmem)
def read_tmem(cx: Lowering, op: ir.ReadTmem) -> None:
    b, view, layout = cx.b, TmemView.of(cx, op.view), cx.layout(op.result)
    b.touch(view.region, Use.READ, _owner(view, layout))
    b.asm(FENCE_AFTER_SYNC)
    bits, loaded = op.result.dtype.bits, []
    for group, shape, base, address in _moves(cx, view, layout):
        count = len(group) * bits // 32
        text = f"tcgen05.ld.sync.aligned.{shape}.b32 {braced_operands(0, count)}, [${count}{address};"
        loaded.append((group, b.asm(text, [base], [32] * count, kind=Kind.READ)))
    b.asm(WAIT_LOADS)
    b.asm(FENCE_BEFORE_SYNC)
    values = {at: value for group, words in loaded for at, value in zip(group, b.repack(words, 32, bits), strict=True)}
    cx[op.result] = [values[register] for register in range(len(values))]


@RULES.rule(ir.WriteTmem)
def write_tmem(cx: Lowering, op: ir.WriteTmem) -> None:
    """Each of four warps writes its own lanes, even where those are copies. Further copies are left out."""
    b, view, layout, values = cx.b, TmemView.of(cx, op.view), cx.layout(op.value), cx[op.value]

    def write() -> None:
        b.asm(FENCE_AFTER_SYNC)
        for group, shape, base, address in _moves(cx, view, layout):
            words = [b.register(word, 32) for word in b.to_words([values[i] for i in group], op.value.dtype.bits)]
            b.asm(
                f"tcgen05.st.sync.aligned.{shape}.b32 [$0{address}, {braced_operands(1, len(words))};", [base, *words]
            )
        b.asm(WAIT_STORES)
        b.asm(FENCE_BEFORE_SYNC)

    b.touch(view.region, Use.WRITE, _owner(view, layout))
    b.branch(b.compare("eq", U32, b.and_(cx.warp, layout.copies >> 7 << 2), 0), write)
