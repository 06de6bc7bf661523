"""Moving tiles between registers and shared memory, given where each index bit puts an element."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from headrace import ir
from headrace.layout import Layout, axis_bits, log2, span
from headrace.lower.context import Lowering, Rules, Sweep, View
from headrace.thread import Operand, Region, Use

RULES = Rules()

Offsets = Mapping[int, int]  # from index bits to bytes; an element is at the XOR of those of its bits


def offsets_of(view: View) -> dict[int, int]:
    return view.type.swizzle.offsets(view.type.shape, view.type.dtype.itemsize)


def vector_bits(layout: Layout, offsets: Offsets, itemsize: int) -> list[int]:
    """The index bits that one access of at most 16 bytes can cover."""
    at, bits = {offset: bit for bit, offset in offsets.items()}, list[int]()
    while (size := itemsize << len(bits)) < 16 and at.get(size) in layout.registers:
        if sum(bool(offset & size) for offset in offsets.values()) > 1:
            break
        bits.append(at[size])
    return bits


def addresses(
    cx: Lowering,
    base: Operand,
    offsets: Offsets,
    layout: Layout,
    groups: Sequence[Sequence[int]],
    rows: Sequence[int],
    width: int = 0,
) -> list[Operand]:
    """The address of the first register of each group, where `rows` is what each bit of a thread's number adds.

    Given the `width` in bytes of each thread's access, it is recorded as a sweep.
    """
    steps = [offsets.get(bit, 0) for bit in rows]
    if width:
        cx.sweeps.append(Sweep(cx.b.location, steps, width))
    own = cx.linear(steps)
    constants = span(offsets.get(bit, 0) for bit in layout.registers)
    return [cx.b.add(base, cx.b.xor(own, constants[group[0]])) for group in groups]


def read_tile(cx: Lowering, base: Operand, offsets: Offsets, layout: Layout, bits: int) -> list[Operand]:
    itemsize = max(bits // 8, 1)
    vector = vector_bits(layout, offsets, itemsize)
    if itemsize << len(vector) < 16 and (moved := cx.machine.move_matrices(cx, base, offsets, layout, bits, None)):
        return moved
    groups, values = layout.groups(vector), dict[int, Operand]()
    starts = addresses(cx, base, offsets, layout, groups, layout.threads, itemsize << len(vector))
    for group, address in zip(groups, starts, strict=True):
        values.update(zip(group, cx.b.load_shared(address, bits, len(group)), strict=True))
    return [values[register] for register in range(len(values))]


def write_tile(
    cx: Lowering,
    base: Operand,
    offsets: Offsets,
    layout: Layout,
    bits: int,
    values: Sequence[Operand],
    when: Operand = 1,
) -> None:
    itemsize = max(bits // 8, 1)
    vector = vector_bits(layout, offsets, itemsize)
    narrow = itemsize << len(vector) < 16 and when == 1
    if narrow and cx.machine.move_matrices(cx, base, offsets, layout, bits, values) is not None:
        return
    groups, writer = layout.groups(vector), cx.b.and_(cx.is_writer(layout), when, 1)
    starts = addresses(cx, base, offsets, layout, groups, layout.threads, itemsize << len(vector))
    for group, address in zip(groups, starts, strict=True):
        cx.b.store_shared(address, [values[register] for register in group], bits, writer)


def slice_of(layout: Layout, fixed: Sequence[int], shape: tuple[int, ...]) -> tuple[Layout, dict[int, int]]:
    """The layout of a slice, of `shape`, in which the index bits `fixed` do not vary; and its names for the others."""
    others = [bit for bit in sorted((*layout.registers, *filter(None, layout.threads))) if bit not in fixed]
    new_bit = {bit: 1 << i for i, bit in enumerate(others)}
    return layout.moved(shape, new_bit), new_bit


def owner(layout: Layout, view: View) -> Hashable:
    """Equal for two accesses to a buffer only if each byte is the same single thread's in both."""
    return None if layout.copies else tuple(offsets_of(view)[bit] for bit in layout.threads)


@RULES.rule(ir.Alloc)
def alloc(cx: Lowering, op: ir.Alloc) -> None:
    buffer = op.type
    what = f"{buffer.slots or 1} x {buffer.dtype}{list(buffer.shape)} for {op.purpose}"
    region = Region(
        buffer.slot_bytes * (buffer.slots or 1),
        buffer.swizzle.alignment,
        what,
        op.location,
        by_warps=op.by_warps,
        signalled=op.signalled,
    )
    cx.b.touch(region, Use.RESERVE)
    cx.views[op.result] = View(region, cx.b.address(region), buffer)


@RULES.rule(ir.Slot)
def slot(cx: Lowering, op: ir.Slot) -> None:
    ring = cx.views[op.ring]
    address = cx.b.add(ring.address, cx.b.mul(cx.scalar(op.index), ring.type.slot_bytes))
    cx.views[op.result] = View(ring.region, address, ir.buffer_of(op.result))


@RULES.rule(ir.PermuteView)
def permute_view(cx: Lowering, op: ir.PermuteView) -> None:
    source = cx.views[op.source]
    cx.views[op.result] = View(source.region, source.address, ir.buffer_of(op.result))


@RULES.rule(ir.ReadShared)
def read_shared(cx: Lowering, op: ir.ReadShared) -> None:
    view, layout = cx.views[op.view], cx.layout(op.result)
    cx.b.touch(view.region, Use.READ, owner(layout, view))
    cx[op.result] = read_tile(cx, view.address, offsets_of(view), layout, op.result.dtype.bits)


@RULES.rule(ir.WriteShared)
def write_shared(cx: Lowering, op: ir.WriteShared) -> None:
    b, view, whole = cx.b, cx.views[op.view], cx.layout(op.value)
    fixed = axis_bits(whole.shape, -1)[log2(view.type.shape[-1]) :]
    layout, _ = slice_of(whole, fixed, view.type.shape)
    chosen = sum(bit for i, bit in enumerate(fixed) if op.part >> i & 1)
    in_registers = sum(bit for bit in fixed if bit in whole.registers)
    pairs = zip(whole.elements, cx[op.value], strict=True)
    values = [value for index, value in pairs if index & in_registers == chosen & in_registers]
    b.touch(view.region, Use.WRITE)
    if in_registers == sum(fixed):
        write_tile(cx, view.address, offsets_of(view), layout, op.value.dtype.bits, values)
        return
    # Only some threads hold the slice. Flipping the bits that say so makes them the first of its copies.
    thread = cx.thread
    cx.thread = b.xor(thread, sum(1 << i for i, bit in enumerate(whole.threads) if bit & chosen))
    write_tile(cx, view.address, offsets_of(view), layout, op.value.dtype.bits, values, cx.is_writer(layout))
    cx.thread = thread
