"""Running many programs in each block, one after the other, so that the next one's loads overlap this one's end."""

from __future__ import annotations

from headrace import ir
from headrace.analysis import Guards, LaunchExpressions, Uses
from headrace.ir import Block, Builder, Effect, Kernel, Remarks, Value
from headrace.ir.plan import PROGRAMS, Within

_PROGRAMS = Within(PROGRAMS, 0, 1 << 30)


def make_persistent(kernel: Kernel, guards: Guards, remarks: Remarks) -> bool:
    """Wrap the body in a loop over the grid, if its programs are independent and all equally long."""
    if reason := _obstacle(kernel) or (None if guards.assume(_PROGRAMS) else "the grid's size cannot be checked"):
        remarks.missed(kernel.location, "persistence", reason)
        return False
    b = Builder()
    b.location = kernel.location
    sizes = [b(ir.NumPrograms(axis)) for axis in range(3)]
    body = Block([Value(ir.Tile((), ir.I32), name="program")])
    with b.inside(body):
        rest, ids = body.args[0], []
        for size in sizes:
            ids.append(b.binary("rem", rest, size))
            rest = b.binary("div", rest, size)
    ir.rewrite(kernel.body, lambda b, op: [ids[op.axis]] if isinstance(op, ir.ProgramId) else None)
    promises = [op for op in kernel.body.ops if isinstance(op, ir.Promise)]
    body.ops += [op for op in kernel.body.ops if op not in promises]
    total = b.binary("mul", b.binary("mul", sizes[0], sizes[1]), sizes[2])
    b.add(ir.For(b(ir.BlockId()), total, b(ir.NumBlocks()), (), body, num_stages=1, independent=True))
    kernel.body.ops = [*promises, *b.ops]
    remarks.done(kernel.location, "persistence", "each block runs many programs, and loads ahead from one to the next")
    return True


def _is_observer(op: ir.Op) -> bool:
    return bool(op.effects & Effect.ORDERS) or isinstance(op, ir.While | ir.InlineAsm | ir.Print | ir.Assert)


def _obstacle(kernel: Kernel) -> str | None:
    launch, uses = LaunchExpressions(kernel), Uses(kernel.body)
    for op in kernel.body.walk():
        if _is_observer(op):
            return f"its programs may wait for each other, or observe where they run, through the {op.mnemonic}"
        if isinstance(op, ir.For) and not all(map(launch.exact, (op.start, op.stop, op.step))):
            return "its programs differ in length, which the hardware balances better"
        if isinstance(op, ir.Dot) and any(isinstance(outer, ir.If) for outer in uses.enclosing(op)):
            return "some programs may skip their dots, which the hardware balances better"
    return None


def start_longest_first(kernel: Kernel, remarks: Remarks) -> None:
    """Reverse each axis of the grid along which loops get longer, so that short programs fill the last gaps."""
    if any(map(_is_observer, kernel.body.walk())):
        return
    slopes = [0, 0, 0]
    for loop in kernel.find(ir.For):
        if loop.body.find(ir.Dot) and (step := ir.constant_of(loop.step)):
            for axis in range(3):
                slopes[axis] += (_trend(loop.stop, axis) - _trend(loop.start, axis)) * (1 if step > 0 else -1)

    def rule(b: Builder, op: ir.Op) -> list[Value] | None:
        if not isinstance(op, ir.ProgramId) or slopes[op.axis] <= 0:
            return None
        remarks.done(op.location, "longest first", f"programs start in reverse order along axis {op.axis}")
        return [b.binary("sub", b.binary("sub", b(ir.NumPrograms(op.axis)), 1), b(ir.ProgramId(op.axis)))]

    ir.rewrite(kernel.body, rule)


def _trend(value: Value, axis: int, depth: int = 0) -> int:
    """A guess at whether a scalar rises (1) or falls (-1) with a program's number. Nothing but speed rests on it."""
    match op := value.op if depth < 12 else None:
        case ir.ProgramId():
            return int(op.axis == axis)
        case ir.Cast():
            return _trend(op.source, axis, depth + 1)
        case ir.Binary(kind="add" | "sub" | "mul" | "div" | "min" | "max"):
            left, right = (_trend(operand, axis, depth + 1) for operand in op.operands)
            return max(-1, min(1, left - right if op.kind in ("sub", "div") else left + right))
    return 0
