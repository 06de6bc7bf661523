"""What each access and each dot became, read from the finished IR; and what is slow about it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from headrace import ir
from headrace.backends.binary import Binary
from headrace.explain.report import Line, Note, counted
from headrace.layout import axis_bits, log2
from headrace.lower.banks import ways
from headrace.lower.context import Sweep
from headrace.targets import Target

_SECTOR = 32  # the fewest bytes that global memory delivers
_UNITS = {"scalar": "FMA", "warp": "mma.sync", "warpgroup": "wgmma", "wave": "MFMA", "tensor": "tcgen05.mma"}


def mechanism(op: ir.Op, target: Target) -> str:
    """What does the work of a dot or of an access to global memory. Nothing, for any other op."""
    match op:
        case ir.Dot():
            return _UNITS[op.unit or "scalar"]
        case ir.Mma():
            return _UNITS["tensor"]
        case ir.CopyAsync():
            return "direct copy" if target.streams else "cp.async"
        case ir.CopyBoxIn():
            return "TMA load"
        case ir.CopyBoxOut():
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
        elif isinstance(op, ir.CopyBoxIn | ir.CopyBoxOut):
            yield Note(line, "became", topic, f"{spelled(op.view)}, in boxes of {list(op.box)}")
        elif isinstance(op, ir.Access) and topic:
            yield from _access(op, line, topic)
        elif isinstance(op, ir.Convert) and _changes_warps(op):
            yield Note(line, "became", "change of layout", f"{spelled(op.source)} goes through shared memory")


def _home(operand: ir.Value) -> str:
    if isinstance(operand.type, ir.Tile):
        return "registers"
    return "shared memory" if isinstance(operand.type, ir.Buffer) else "tensor memory"


def _changes_warps(op: ir.Convert) -> bool:
    old, new = op.source.layout, op.result.layout
    return bool(old and new and any(bit and bit != other for bit, other in zip(old.warps, new.warps, strict=False)))


def _access(op: ir.Access, line: Line | None, topic: str) -> Iterator[Note]:
    element, layout, vector = ir.pointee_of(op.pointer), op.pointer.layout, op.vector or ir.Vector(-1, 1, 1)
    if layout is None or not op.pointer.shape:
        yield Note(line, "became", topic, f"one {element}")
        return
    width = min(vector.width, layout.run(vector.axis), 16 // element.itemsize)
    size = counted(width * element.itemsize, "byte")
    yield Note(line, "became", topic, f"{element}{list(layout.shape)}, {size} a thread at a time")

    along = axis_bits(layout.shape, vector.axis)
    near = along[: log2(min(vector.run, _SECTOR // element.itemsize))]
    used = element.itemsize << sum(bit in along[: log2(width)] or bit in layout.lanes for bit in near)
    if used < min(_SECTOR, element.itemsize * max(layout.shape)):
        scattered = vector.run * element.itemsize < _SECTOR
        yield Note(
            line,
            "missed",
            "coalescing",
            f"a warp's access is known to use only {used} of each {_SECTOR} bytes that memory moves",
            "give one axis a stride of 1, known at compile time" if scattered else None,
        )


def bank_conflicts(sweeps: Iterable[Sweep], target: Target) -> Iterator[Note]:
    for location, steps, width in sweeps:
        together = min(target.bank_bytes // max(width, 4), target.lanes)  # the lanes that are served at once
        if (count := ways(steps[: log2(together)], target.bank_bytes)) > 1:
            message = f"a {count}-way bank conflict, at {counted(width, 'byte')} a thread"
            yield Note(Line.of(location), "missed", "conflict-free shared access", message)


def from_assembler(binary: Binary | None, line: Line | None) -> Iterator[Note]:
    if binary and binary.spill_bytes:
        message = f"the assembler spills {binary.spill_bytes} bytes a thread to memory"
        yield Note(line, "missed", "room in registers", message, "use smaller blocks, or more warps")
    for text in binary.notes if binary else ():
        yield Note(line, "missed", "clean assembly", text)


def plain_loops(source: ir.Kernel, notes: Sequence[Note]) -> list[Note]:
    """A note for each innermost loop that loads tiles, if no decision speaks of it or of what runs ahead in it."""
    told = {note.line for note in notes if note.topic in ("pipelining", "prefetch")}
    found = []
    for loop in source.body.walk():
        if isinstance(loop, ir.For | ir.While) and is_innermost(loop):
            loads = [op for op in loop.body.walk() if isinstance(op, ir.Load | ir.LoadBox) and op.result.shape]
            if loads and told.isdisjoint(Line.of(op.location) for op in (loop, *loads)):
                hint = "write it with `for`" if isinstance(loop, ir.While) else "give it a num_stages of 2 or more"
                found.append(Note(Line.of(loop.location), "missed", "pipelining", "it runs as it is written", hint))
    return found


def is_innermost(loop: ir.For | ir.While) -> bool:
    return not any(isinstance(op, ir.For | ir.While) for op in loop.body.walk())
