"""Changing the order in which a grid's programs start. Triton promises none, unless programs wait for each other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from math import log2, prod

from headrace import ir
from headrace.analysis import Aspect, Guards, Uses, observer_of
from headrace.ir import Builder, Edits, Kernel, Remarks, Value
from headrace.ir.plan import PROGRAMS, Within
from headrace.targets import Target

COUNTABLE = Within(PROGRAMS, 0, 1 << 24)
PLACEMENT = Aspect.CTAS | Aspect.ORDER  # what changes when another CTA runs a program


def walk_in_bands(kernel: Kernel, target: Target, guards: Guards, remarks: Remarks) -> None:
    """Where one operand follows the grid's first axis and another only its second, have the programs that run at once
    cover a patch of the grid and not a strip, so that more of what they load is already in the L2 cache."""
    uses, sizes = Uses(kernel.body), [0, 0]
    loops = {uses.innermost_loop(dot) for dot in kernel.find(ir.Dot)} - {None}
    for load in kernel.body.walk():
        if isinstance(load, ir.Load | ir.LoadBox) and uses.innermost_loop(load) in loops:
            axes = {op.axis for op in uses.closure(load.operands) if isinstance(op, ir.ProgramId)}
            if min(axes, default=2) < 2:
                sizes[min(axes)] += prod(load.result.shape) * load.result.dtype.itemsize
    if all(sizes) and _may_reorder(kernel, uses, guards):
        at_once = 1 << int(log2(target.multiprocessors))
        narrowest, widest = target.tuning.band_programs
        band = 1 << round(log2(min(max(at_once * sizes[1] / sizes[0], narrowest**2), widest**2)) / 2)
        _renumber(kernel, partial(_in_bands, band))
        remarks.done(kernel.location, "program order", f"the grid is walked in bands of {band} along its first axis")


def keep_neighbours_on_a_die(kernel: Kernel, target: Target, guards: Guards, remarks: Remarks) -> None:
    """CTAs are dealt to the dies in turn, so neighbours, which load the same tiles, would share no L2 cache. Give each
    die a run of the programs instead. A kernel that takes its own number modulo the dies has seen to that itself."""
    uses, numbers = Uses(kernel.body), [op for op in kernel.find(ir.ProgramId) if op.axis < 2]
    users = (user for op in numbers for user in uses.users[op.result] if isinstance(user, ir.Binary))
    is_done = any(user.kind == "rem" and ir.constant_of(user.right) == target.dies for user in users)
    reuses_tiles = any(map(uses.loop_depth, kernel.find(ir.Dot)))
    if numbers and reuses_tiles and not is_done and _may_reorder(kernel, uses, guards):
        _renumber(kernel, partial(_in_runs, target.dies))
        remarks.done(kernel.location, "program order", f"each of {target.dies} XCDs gets a run of neighbours")


def _may_reorder(kernel: Kernel, uses: Uses, guards: Guards) -> bool:
    bounds = uses.closure(bound for loop in kernel.find(ir.For) for bound in (loop.start, loop.stop))
    uneven = any(isinstance(op, ir.ProgramId) for op in bounds)  # then the longest should start first instead
    return not uneven and not observer_of(kernel, PLACEMENT) and guards.assume(COUNTABLE)


def _renumber(kernel: Kernel, place: Callable[[Builder, Value, Value, Value], tuple[Value, Value]]) -> None:
    """`place` is given a CTA's number and the grid's first two sizes, and says which program that CTA runs."""
    edits, old = Edits(kernel.body), [op for op in kernel.find(ir.ProgramId) if op.axis < 2]
    b = edits.first(old[0])
    width, height = b(ir.NumPrograms(0)), b(ir.NumPrograms(1))
    number = b.binary("add", b.binary("mul", b(ir.ProgramId(1)), width), b(ir.ProgramId(0)))
    ids = place(b, number, width, height)
    for op in old:
        edits.replace(op, ids[op.axis])
    edits.apply()


def _in_runs(dies: int, b: Builder, number: Value, width: Value, height: Value) -> tuple[Value, Value]:
    """The first few dies get one program more, if they cannot all get as many."""
    count, die = b.binary("mul", width, height), b.binary("rem", number, dies)
    longer_before = b.binary("min", die, b.binary("rem", count, dies))
    first = b.binary("add", b.binary("mul", die, b.binary("div", count, dies)), longer_before)
    program = b.binary("add", first, b.binary("div", number, dies))
    return b.binary("rem", program, width), b.binary("div", program, width)


def _in_bands(band: int | Value, b: Builder, number: Value, width: Value, height: Value) -> tuple[Value, Value]:
    in_band = b.binary("mul", height, band)
    left, within = b.binary("mul", b.binary("div", number, in_band), band), b.binary("rem", number, in_band)
    across = b.binary("min", b.binary("sub", width, left), band)
    return b.binary("add", left, b.binary("rem", within, across)), b.binary("div", within, across)


def start_longest_first(kernel: Kernel, remarks: Remarks) -> None:
    """Reverse each axis of the grid along which loops get longer, so that short programs fill the last gaps."""
    if observer_of(kernel, PLACEMENT):
        return
    slopes = _slopes(kernel)

    def rule(b: Builder, op: ir.Op) -> list[Value] | None:
        if not isinstance(op, ir.ProgramId) or slopes[op.axis] <= 0:
            return None
        remarks.done(op.location, "longest first", f"programs start in reverse order along axis {op.axis}")
        return [b.binary("sub", b.binary("sub", b(ir.NumPrograms(op.axis)), 1), b(ir.ProgramId(op.axis)))]

    ir.rewrite(kernel.body, rule)


def interleave_rows(kernel: Kernel, target: Target, guards: Guards, remarks: Remarks) -> None:
    """Where each row of the grid starts with its longest program, the last row's would start just before the end, and
    finish long after the others. So take the rows in groups, and start the longest programs of a whole group first."""
    first, *others = _slopes(kernel)
    numbers = kernel.find(ir.ProgramId)
    if first >= 0 or any(others) or not any(op.axis for op in numbers):
        return
    if observer_of(kernel, PLACEMENT) or not guards.assume(COUNTABLE):
        return
    edits = Edits(kernel.body)
    b = edits.first(numbers[0])
    width, height, depth = (b(ir.NumPrograms(axis)) for axis in range(3))
    rows, together = b.binary("mul", height, depth), target.tuning.sorted_waves * target.multiprocessors
    # Counted from the end, so that it is the first group which may be small.
    number = ir.program_number(b, [b(ir.ProgramId(axis)) for axis in range(3)])
    left = _from_end(b, number, b.binary("mul", width, rows))
    group = b.binary("add", b.binary("div", b.constant(together - 1, ir.I32), width), 1)
    row, place = _in_bands(b.binary("min", group, rows), b, left, rows, width)
    row = _from_end(b, row, rows)
    ids = _from_end(b, place, width), b.binary("rem", row, height), b.binary("div", row, height)
    for op in numbers:
        edits.replace(op, ids[op.axis])
    edits.apply()
    remarks.done(kernel.location, "longest first", f"across rows of the grid, in groups of about {together} programs")


def _from_end(b: Builder, number: Value, count: Value) -> Value:
    return b.binary("sub", b.binary("sub", count, 1), number)


def _slopes(kernel: Kernel) -> list[int]:
    """For each axis of the grid, whether loops of dots get longer along it (positive) or shorter."""
    slopes, trends = [0, 0, 0], [_trends(kernel, axis) for axis in range(3)] if kernel.find(ir.Dot) else []
    for loop in kernel.find(ir.For):
        if loop.body.find(ir.Dot) and (step := ir.constant_of(loop.step)):
            for axis, trend in enumerate(trends):
                slopes[axis] += (trend[loop.stop] - trend[loop.start]) * (1 if step > 0 else -1)
    return slopes


def _trends(kernel: Kernel, axis: int) -> Counter[Value]:
    """A guess at whether each scalar rises (1) or falls (-1) with a program's number. Nothing but speed rests on it."""
    trends = Counter[Value]()
    for op in kernel.body.walk():
        match op:
            case ir.ProgramId():
                trends[op.result] = int(op.axis == axis)
            case ir.Cast():
                trends[op.result] = trends[op.source]
            case ir.Binary(kind="add" | "sub" | "mul" | "div" | "min" | "max"):
                left, right = trends[op.left], trends[op.right]
                trends[op.result] = max(-1, min(1, left - right if op.kind in ("sub", "div") else left + right))
    return trends
