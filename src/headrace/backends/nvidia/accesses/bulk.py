"""The bulk copy engine (TMA), its tensor maps, and the mbarriers on which its loads complete.

One elected thread of the first warp issues every copy. It alone can wait for its stores.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from headrace import ir
from headrace.backends.nvidia.accesses.memory import braced_operands, cache_policy
from headrace.backends.nvidia.accesses.rows import copy_rows
from headrace.ir import U32, Value
from headrace.layout import axis_bits, combine
from headrace.lower.context import Lowering, Rules, View
from headrace.lower.memory.warp_barriers import SIGNAL
from headrace.thread import Kind, Operand, Region, Use

RULES = Rules()

_ELEMENT_CODES = {ir.U32: 2, ir.I32: 3, ir.U64: 4, ir.I64: 5, ir.F16: 6, ir.F32: 7, ir.F64: 9, ir.BF16: 10}
_SWIZZLE_CODES = {0: 0, 32: 1, 64: 2, 128: 3}

_FENCE = "fence.proxy.async.shared::cta;"
_WAIT = """{
\t.reg .pred done;
waiting:
\tmbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;
\t@!done bra waiting;
\t}"""


def first_warp(cx: Lowering, when: Value | None = None) -> Operand:
    return cx.b.and_(cx.b.compare("eq", U32, cx.warp, 0), cx.scalar(when) if when else 1, 1)


def elected(cx: Lowering) -> Operand:
    return cx.b.asm("elect.sync _|$0, 0xffffffff;", (), (1,), kind=Kind.READ)[0]


def _issuer(cx: Lowering, when: Value | None = None) -> Operand:
    return cx.b.and_(elected(cx), first_warp(cx, when), 1)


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
    cx.b.asm(text, [signal_address(cx, op.signals, op.slot)], when=_issuer(cx, op.when))


@RULES.rule(ir.WaitSignal)
def wait_signal(cx: Lowering, op: ir.WaitSignal) -> None:
    b = cx.b
    b.touch(cx.views[op.signals].region, Use.READ, SIGNAL)  # it is not armed again until every thread has seen it
    operands = [signal_address(cx, op.signals, op.slot), cx.scalar(op.phase)]
    when = first_warp(cx, op.when) if op.first_warp else cx.scalar(op.when) if op.when else 1
    b.branch(when, lambda: b.asm(_WAIT, operands))
    if op.fence:
        b.asm(_FENCE)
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
        b.asm(_FENCE)
    b.touch(cx.views[op.signals].region, Use.WRITE, SIGNAL)
    speaker = b.and_(b.compare("eq", U32, cx.lane, 0), when, 1)
    b.asm("mbarrier.arrive.shared::cta.b64 _, [$0];", [signal], when=speaker)
    if op.paired:  # second, or the peer could refill, and its readers be counted here before we are
        (rank,) = b.asm("mov.u32 $0, %cluster_ctarank;", [], [32], kind=Kind.PURE)
        (theirs,) = b.asm("mapa.shared::cluster.u32 $0, $1, $2;", [signal, b.xor(rank, 1)], [32], kind=Kind.PURE)
        # With a `.release.cluster` here, a whole GEMM is slower by two fifths.
        b.asm("mbarrier.arrive.shared::cluster.b64 _, [$0];", [theirs], when=speaker)


def _boxes(cx: Lowering, op: ir.CopyBoxIn | ir.CopyBoxOut) -> Iterator[tuple[Operand, list[Operand]]]:
    """Each box's place in shared memory, and its coordinates, innermost first."""
    b, view = cx.b, cx.views[op.view]
    offsets = view.type.swizzle.plain_offsets(view.type.shape, view.type.dtype.itemsize)
    steps = [[offsets[bit] for bit in axis_bits(op.shape, axis)] for axis in range(len(op.shape))]
    bands = op.bands if isinstance(op, ir.CopyBoxOut) else ()
    rows = next((axis for axis, side in enumerate(op.shape) if side > 1), 0)
    origin = [cx.scalar(at) for at in op.origin]
    origin[rows] = b.add(origin[rows], cx.linear(bands, cx.warp))
    start = b.add(view.address, cx.linear([combine(steps[rows], band) for band in bands], cx.warp))
    for corner in product(*(range(0, side, box) for side, box in zip(op.shape, op.box, strict=True))):
        if not corner[rows] & sum(bands):
            coordinates = [b.register(b.add(at, step), 32) for at, step in zip(origin, corner, strict=True)]
            yield b.add(start, sum(map(combine, steps, corner))), [*reversed(coordinates)]


def _hint(cx: Lowering, op: ir.CopyBoxIn | ir.CopyBoxOut, number: int) -> tuple[str, str, list[Operand]]:
    """The qualifier of a copy's cache policy, its text as operand `number`, and its value."""
    return (".L2::cache_hint", f", ${number}", [cache_policy(cx.b, op.eviction)]) if op.eviction else ("", "", [])


@RULES.rule(ir.CopyBoxIn)
def copy_box_in(cx: Lowering, op: ir.CopyBoxIn) -> None:
    cx.b.touch(cx.views[op.view].region, Use.ENGINE_WRITE)
    rank, issuer, signal = len(op.shape), _issuer(cx, op.when), signal_address(cx, op.signals, op.slot)
    if op.rows:
        cx.b.branch(first_warp(cx, op.when), lambda: copy_rows(cx, op, issuer, signal))
        return
    opcode = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    b, common = cx.b, cx.scalar(op.common) if op.common else 0
    operands, both = f"[$0], [$1, {braced_operands(4, rank)}], [$2]", b.register(3, 16)
    hint, last, policy = _hint(cx, op, 4 + rank)
    for number, (place, coordinates) in enumerate(_boxes(cx, op)):
        args = [place, cx.scalar(op.map), signal, both if op.common else 0, *coordinates, *policy]
        b.asm(f"{opcode}{hint} {operands}{last};", args, when=b.and_(issuer, b.not_(common), 1))
        if op.common:
            mine = b.compare("eq", U32, b.and_(b.special("block_id", 0), 1), number % 2)
            b.asm(f"{opcode}.multicast::cluster{hint} {operands}, $3{last};", args, when=b.all_of(issuer, common, mine))


@RULES.rule(ir.CopyBoxOut)
def copy_box_out(cx: Lowering, op: ir.CopyBoxOut) -> None:
    cx.b.touch(cx.views[op.view].region, Use.ENGINE_READ)
    if op.bands:
        cx.b.asm(_FENCE)
        cx.b.emit("warp_barrier")
    rank, issuer = len(op.shape), elected(cx) if op.bands else _issuer(cx)
    verb, kind = ("cp.reduce", f".{op.reduce}") if op.reduce else ("cp", "")
    opcode = f"{verb}.async.bulk.tensor.{rank}d.global.shared::cta{kind}.bulk_group"
    if op.rows:
        cx.b.branch(first_warp(cx), lambda: copy_rows(cx, op, issuer, None))
    hint, last, policy = _hint(cx, op, 2 + rank)
    for place, coordinates in () if op.rows else _boxes(cx, op):
        text = f"{opcode}{hint} [$1, {braced_operands(2, rank)}], [$0]{last};"
        cx.b.asm(text, [place, cx.scalar(op.map), *coordinates, *policy], when=issuer)
    cx.b.asm("cp.async.bulk.commit_group;", when=issuer)


@RULES.rule(ir.WaitStores)
def wait_stores(cx: Lowering, op: ir.WaitStores) -> None:
    cx.b.asm(f"cp.async.bulk.wait_group{'' if op.written else '.read'} {op.pending};")
    for buffer in op.buffers:
        cx.b.touch(cx.views[buffer].region, Use.READ_DONE)


@RULES.rule(ir.HostMap)
def host_map(cx: Lowering, op: ir.HostMap) -> None:
    cx[op.result] = [cx.b.special("tensor_map", op.index, 64)]


@RULES.rule(ir.BuildMap)
def build_map(cx: Lowering, op: ir.BuildMap) -> None:
    """The first warp drafts the map in shared memory, and publishes it to the engine, whose copies it will issue."""
    b, dtype = cx.b, ir.pointee_of(op.base)
    slot = b.mul(b.resize(cx.scalar(op.slot), U32, 64), 128, 64)
    address = b.add(b.add(b.special("scratch", None, 64), slot, 64), op.offset, 64)
    region = cx.scratch(128, "a tensor map being built", 128)
    draft, rank = b.address(region), len(op.box)
    fields: list[tuple[str, str, Operand]] = [
        ("global_address", "b64 [$0], $1", cx.scalar(op.base)),
        ("rank", "b32 [$0], $1", rank - 1),
        ("elemtype", "b32 [$0], $1", _ELEMENT_CODES.get(dtype, dtype.itemsize - 1)),
        ("interleave_layout", "b32 [$0], $1", 0),
        ("swizzle_mode", "b32 [$0], $1", _SWIZZLE_CODES[op.swizzle]),
        ("fill_mode", "b32 [$0], $1", int(op.pad_nan)),
    ]
    for i, axis in enumerate(reversed(range(rank))):
        fields.append(("box_dim", f"b32 [$0], {i}, $1", op.box[axis]))
        fields.append(("global_dim", f"b32 [$0], {i}, $1", cx.scalar(op.extents[axis])))
        fields.append(("element_stride", f"b32 [$0], {i}, $1", 1))
        if i:
            fields.append(
                ("global_stride", f"b64 [$0], {i - 1}, $1", b.mul(cx.scalar(op.strides[axis]), dtype.itemsize, 64))
            )

    def build() -> None:
        b.store_shared(b.add(draft, b.shl(cx.lane, 2)), [0], 32)
        b.emit("warp_barrier")
        writer = b.compare("eq", U32, cx.lane, 0)
        for name, operands, value in fields:
            b.asm(f"tensormap.replace.tile.{name}.shared::cta.b1024.{operands};", [draft, value], when=writer)
        b.emit("warp_barrier")
        publish = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
        b.asm(f"{publish} [$0], [$1], 128;", [address, draft])
        b.asm("fence.proxy.tensormap::generic.acquire.gpu [$0], 128;", [address])
        # ptxas does not make the fence wait for the engine to drop its cached copy; an empty group does.
        b.asm("cp.async.bulk.commit_group;")
        b.asm("cp.async.bulk.wait_group.read 0;")

    b.touch(region, Use.WRITE, "the first warp")
    b.branch(first_warp(cx, op.when), build)
    cx[op.result] = [address]
