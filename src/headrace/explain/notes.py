"""What each access and each dot became, read from the finished IR; and what is slow about it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from headrace import ir
from headrace.backends.binary import Binary
from headrace.explain.report import Line, Note, counted
from headrace.layout import axis_bits, log2
from headrace.layout.banks import ways
from headrace.lower.context import Sweep
from headrace.targets import Target

_UNITS = {"fma": "FMA", "mma_sync": "mma.sync", "wgmma": "wgmma", "mfma": "MFMA", "tcgen05": "tcgen05.mma"}


def mechanism(op: ir.Op, target: Target) -> str:
    """What does the work of a dot or of an access to global memory. Nothing, for any other op."""
    match op:
        case ir.Dot():
            return _UNITS[op.unit or "fma"]
        case ir.Mma():
            return _UNITS["tcgen05"]
        case ir.CopyAsync():
            return "direct copy" if target.direct_copy_bytes else "cp.async"
        case ir.TmaLoad():
            return "TMA load"
        case ir.TmaStore():
            return f"TMA {op.reduce or 'store'}"
        case ir.Atomic():
            return f"atomic {op.kind}"
        case ir.Load() | ir.Store():
            return op.mnemonic
    return ""


def spelled(value: ir.Value) -> str:
    return f"{value.dtype}{list(value.shape)}"


def instructions(kernel: ir.Kernel, target: Target) -> Iterator[Note]:
    for op in kernel.body.walk():
        line, topic = Line.of(op.location), mechanism(op, target)
        if isinstance(op, ir.Dot | ir.Mma):
            homes = [_home(operand) for operand in (op.a, op.b)]
            operands = f"both from {homes[0]}" if homes[0] == homes[1] else f"from {homes[0]} and {homes[1]}"
            yield Note(line, "became", topic, f"{spelled(op.a)} x {spelled(op.b)}, {operands}")
        elif isinstance(op, ir.TmaLoad | ir.TmaStore):
            yield Note(line, "became", topic, f"{spelled(op.view)}, in boxes of {list(op.box)}")
        elif isinstance(op, ir.Access) and topic:
            yield from _access(op, line, topic, target.sector_bytes)
        elif isinstance(op, ir.Convert) and _changes_warps(op):
            yield Note(line, "became", "change of layout", f"{spelled(op.source)} goes through shared memory")


def _home(operand: ir.Value) -> str:
    if isinstance(operand.type, ir.Tile):
        return "registers"
    return "shared memory" if isinstance(operand.type, ir.Buffer) else "tensor memory"


def _changes_warps(op: ir.Convert) -> bool:
    old, new = op.source.layout, op.result.layout
    return bool(old and new and any(bit and bit != other for bit, other in zip(old.warps, new.warps, strict=False)))


def _access(op: ir.Access, line: Line | None, topic: str, sector: int) -> Iterator[Note]:
    element, layout, vector = ir.pointee_of(op.pointer), op.pointer.layout, op.vector or ir.Vector(-1, 1, 1)
    if layout is None or not op.pointer.shape:
        yield Note(line, "became", topic, f"one {element}")
        return
    width = min(vector.width, layout.run(vector.axis), 16 // element.itemsize)
    size = counted(width * element.itemsize, "byte")
    yield Note(line, "became", topic, f"{element}{list(layout.shape)}, {size} a thread at a time")

    along = axis_bits(layout.shape, vector.axis)
    near = along[: log2(min(vector.run, sector // element.itemsize))]
    used = element.itemsize << sum(bit in along[: log2(width)] or bit in layout.lanes for bit in near)
    if used < min(sector, element.itemsize * max(layout.shape)):
        scattered = vector.run * element.itemsize < sector
        yield Note(
            line,
            "slow",
            "uncoalesced",
            f"a warp's access is known to use only {used} of each {sector} bytes that memory moves",
            "give one axis a stride of 1, known at compile time" if scattered else None,
        )


def decisions(remarks: Iterable[ir.Remark], kernel: ir.Kernel) -> Iterator[Note]:
    """The passes' remarks, less those about the width of accesses that a later pass has handed to TMA."""
    by_threads = {Line.of(op.location) for op in kernel.find(ir.Access)}
    for remark in remarks:
        line = Line.of(remark.location)
        if remark.topic != "16-byte access" or line in by_threads:
            yield Note(line, remark.outcome, remark.topic, remark.message, remark.hint)


def bank_conflicts(sweeps: Iterable[Sweep], target: Target) -> Iterator[Note]:
    for location, steps, width in sweeps:
        together = min(target.bank_bytes // max(width, 4), target.lanes)  # the lanes that are served at once
        if (count := ways(steps[: log2(together)], target.bank_bytes)) > 1:
            message = f"{count}-way, in shared memory, at {counted(width, 'byte')} a thread"
            yield Note(Line.of(location), "slow", "bank conflict", message)


def from_assembler(binary: Binary | None, line: Line | None) -> Iterator[Note]:
    if binary and binary.spill_bytes:
        message = f"{binary.spill_bytes:,} bytes a thread go from registers to memory"
        yield Note(line, "slow", "spills", message, "use smaller tiles, or more warps")
    for text in binary.notes if binary else ():
        yield Note(line, "slow", "assembler", text)


def is_innermost(loop: ir.For | ir.While) -> bool:
    return not any(isinstance(op, ir.For | ir.While) for op in loop.body.walk())
