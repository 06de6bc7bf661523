"""Running many programs in each CTA, one after the other, so that the next one's loads overlap this one's end."""

from __future__ import annotations

from functools import partial, reduce

from headrace import ir
from headrace.analysis import Guards, LaunchExpressions, Uses, observer_of
from headrace.ir import Block, Builder, Kernel, Remarks, Trait, Value
from headrace.ir.plan import Within
from headrace.optimize.grid.order import COUNTABLE, PLACEMENT
from headrace.optimize.grid.rounds import guards_for_rounds, program_in_wave, waves_of_round
from headrace.targets import Target


def make_persistent(kernel: Kernel, target: Target, guards: Guards, remarks: Remarks) -> None:
    """Wrap the body in a loop over the grid, if its programs are independent.

    If they are all equally long, the CTAs take them in turn. Otherwise a CTA steals them, if the chip lets it: the loop
    then has just the CTA's own program, until `steal_programs` gives it more. On Hopper, short ones go in rounds.
    """
    unequal = _inequality(kernel)
    steals = bool(unequal) and target.launch_control and not any(map(_releases_grid, kernel.body.walk()))
    reason, longest_round = _obstacle(kernel), 0
    if unequal and not steals and not reason:
        needed = guards_for_rounds(kernel, target)
        is_short = needed is not None and guards.assume(*needed)
        reason, longest_round = (None, target.tuning.longest_round) if is_short else (unequal, 0)
    if reason := reason or (None if guards.assume(COUNTABLE) else "the grid's size cannot be checked"):
        remarks.missed(kernel.location, "persistence", reason)
        return
    b = Builder()
    b.location = kernel.location
    # Each axis costs a division before the first load can start. One that the kernel never asks about is seldom there.
    rank = max((op.axis + 1 for op in kernel.find(ir.ProgramId)), default=1)
    rank = rank if guards.assume(*(Within(("grid", axis), 1, 1) for axis in range(rank, 3))) else 3
    sizes = [b(ir.NumPrograms(axis)) for axis in range(rank)]
    body = Block([Value(ir.Tile((), ir.I32), name="program")])
    total = reduce(partial(b.binary, "mul"), sizes)
    if steals:
        trips = ir.program_number(b, [b(ir.ProgramId(axis)) for axis in range(rank)]), total, total
    elif longest_round:
        trips = *waves_of_round(b, total, longest_round), b.constant(-1, ir.I32)
    else:
        trips = b(ir.CtaId()), total, b(ir.NumCtas())
    with b.inside(body):
        rest, ids = program_in_wave(b, body.args[0], total) if longest_round else body.args[0], []
        for size in sizes[:-1]:
            ids.append(b.binary("rem", rest, size))
            rest = b.binary("div", rest, size)
        ids.append(rest)
    ir.rewrite(kernel.body, lambda b, op: [ids[op.axis]] if isinstance(op, ir.ProgramId) else None)
    promises = [op for op in kernel.body.ops if isinstance(op, ir.Promise)]
    body.ops += [op for op in kernel.body.ops if op not in promises]
    programs = b.add(ir.For(*trips, (), body, num_stages=1, independent=True))
    _release_dependents_last(programs)
    kernel.body.ops = [*promises, *b.ops]
    remarks.done(kernel.location, "persistence", "each CTA runs many programs, and loads ahead from one to the next")
    if longest_round:
        how = f"programs differ in length, so the first CTAs run up to {longest_round} each, and the last only one"
        remarks.done(kernel.location, "rounds", how)
    kernel.launch.persistent, kernel.launch.stealing, kernel.launch.longest_round = True, steals, longest_round


def may_want_rounds(kernel: Kernel, target: Target) -> bool:
    return bool(_inequality(kernel)) and guards_for_rounds(kernel, target) is not None


def _releases_grid(op: ir.Op) -> bool:
    return ir.is_grid_control(op, Trait.RELEASES_GRID)


def _release_dependents_last(programs: ir.For) -> None:
    """The next kernel may start once every *program* has let it, so only a CTA's last program speaks for the CTA."""

    def rule(b: Builder, op: ir.Op) -> list[Value] | None:
        if not _releases_grid(op):
            return None
        more = ir.has_next(b, programs.index, programs.stop, programs.step)
        b.add(ir.If(more, Block(), Block(ops=[op])))
        return [b.constant(0, result.dtype) for result in op.results]  # it writes none of them

    ir.rewrite(programs.body, rule)


def _obstacle(kernel: Kernel) -> str | None:
    if observer := observer_of(kernel, PLACEMENT):
        return observer.reason
    if any(_releases_grid(op) and ir.is_grid_control(op, Trait.AWAITS_GRID) for op in kernel.body.walk()):
        return "one statement both waits for the previous kernel and lets the next one start"
    return None


def _inequality(kernel: Kernel) -> str | None:
    launch, uses = LaunchExpressions(kernel), Uses(kernel.body)
    for op in kernel.body.walk():
        if isinstance(op, ir.For) and not all(map(launch.exact, (op.start, op.stop, op.step))):
            return "its programs differ in length, and the hardware balances long ones better"
        if isinstance(op, ir.Dot) and any(isinstance(outer, ir.If) for outer in uses.enclosing(op)):
            return "some programs may skip their dots, and the hardware balances long ones better"
    return None
