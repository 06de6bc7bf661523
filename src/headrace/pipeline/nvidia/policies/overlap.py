"""The policy for loops of several `wgmma` dots: keep the tensor cores and the arithmetic units busy at once.

    %s = dot %q, %k                    %s = dot %q, %k          @ stage=0     iteration i + 1
    %p = softmax %s            ->      %acc = dot %p, %v, %acc  @ stage=1     iteration i
    %acc = dot %p, %v, %acc            %p = softmax %s          @ stage=0     iteration i + 1, under that dot

This is modulo scheduling with two stages, in three steps. Each is taken only as far as the graph's model says that it
shortens a trip, and as registers allow.

1. *Leading* dots, which need nothing but loaded tiles, are issued back to back at the top.
2. Every other dot rises, with all that it needs, to wherever it hides best.
3. *Trailing* dots, which need a leading one's result and feed only their own accumulator, are put off for a stage.
"""

from __future__ import annotations

from headrace import ir
from headrace.analysis import Guards, Uses
from headrace.analysis.hazards import Hazard
from headrace.analysis.pressure import would_spill
from headrace.analysis.uses import needed_by
from headrace.ir import Dot, For, Kernel, Op, Placement, Remarks, Value
from headrace.pipeline.body import is_scheduled, name_yields
from headrace.pipeline.chains import trailing_ops
from headrace.pipeline.graph import LoopGraph
from headrace.pipeline.nvidia.buffers.copies import can_copy_asynchronously
from headrace.pipeline.schedule import Schedule, apply_schedule, in_one_stage
from headrace.targets import Target

_MOST_DOTS = 12  # whose places are searched for; compile time grows with the square of this
_ISSUE, _TRAIL, _ARITHMETIC, _OPERANDS = range(4)  # the parts of a trip of two stages


def is_asynchronous(op: Op | None) -> bool:
    return isinstance(op, Dot) and op.unit == "wgmma" and op.imprecise_run is None


def overlap_dots(kernel: Kernel, threads: int, target: Target, guards: Guards, remarks: Remarks) -> None:
    for loop in kernel.find(For):
        ops = loop.body.ops
        straight = not any(isinstance(op, ir.For | ir.While) or (op.regions and op.all_effects()) for op in ops)
        if not straight or sum(map(is_asynchronous, ops)) < 2 or is_scheduled(loop):
            continue
        name_yields(loop)
        graph = LoopGraph(loop, kernel, target, guards)
        schedule = overlap(graph, threads, remarks)
        apply_schedule(graph, schedule, guards)
        written, best = graph.interval(graph.ops), _interval(graph, schedule)
        if best < written:
            cycles = f"{best:.0f} cycles a trip in the model, down from {written:.0f}"
            remarks.done(loop.location, "overlap", f"its dots run under its arithmetic: {cycles}")
            kernel.launch.speculative |= not any(op.partition for op in kernel.body.walk())


def overlap(graph: LoopGraph, threads: int, remarks: Remarks) -> Schedule:
    """The policy."""
    written, tuning = graph.ops, graph.target.tuning
    leading = [op for op in written if is_asynchronous(op) and _leads(op, graph.loop)]
    front = needed_by(written, [dot.result for dot in leading])
    gathered = front + [op for op in written if op not in front]
    if graph.interval(gathered) > graph.interval(written):
        return in_one_stage(_raise_dots(graph, written, threads))

    one_stage = in_one_stage(_raise_dots(graph, gathered, threads))
    trailing = trailing_ops(graph.loop, gathered, list(filter(is_asynchronous, written)), leading)
    if not trailing or not _is_fed_by_a_producer(trailing, written):
        return one_stage
    order = front + trailing + [op for op in gathered if op not in front and op not in trailing]
    if graph.interval(order, trailing) >= _interval(graph, one_stage) * (1 - tuning.second_stage_gain):
        return one_stage
    two_stages = _two_stages(graph.loop, gathered, front, trailing)
    registers = graph.registers(threads, _in_trip(two_stages), trailing)
    if would_spill(registers, threads, graph.target):
        reason = f"two iterations at once would need {registers} registers for tiles"
        remarks.missed(graph.loop.location, "overlap", reason)
        return one_stage
    return two_stages


def _in_trip(schedule: Schedule) -> list[Op]:
    return sorted(schedule, key=lambda op: schedule[op].order)


def _interval(graph: LoopGraph, schedule: Schedule) -> float:
    return graph.interval(_in_trip(schedule), late={op for op, place in schedule.items() if place.stage})


def _leads(dot: Op, loop: For) -> bool:
    needs = needed_by(loop.body.ops, dot.operands)
    if any(value.shape and value in loop.carried for op in (*needs, dot) for value in op.inputs()):
        return False
    addressing = needed_by(needs, [value for op in needs if op.partition for value in op.operands])
    own = (op for op in needs if not op.partition and op not in addressing)
    return not any(isinstance(op, Dot) for op in needs) and not any(op.all_effects() for op in own)


def _raise_dots(graph: LoopGraph, order: list[Op], threads: int) -> list[Op]:
    """The best order that is found by trying each dot, one by one, just after every earlier dot."""
    before = graph.registers(threads, order)

    def is_allowed(trial: list[Op]) -> bool:
        registers = graph.registers(threads, trial)
        fits = registers <= before or not would_spill(registers, threads, graph.target)
        return fits and not isinstance(graph.guards_for(in_one_stage(trial)), Hazard)

    for dot in list(filter(is_asynchronous, order))[:_MOST_DOTS]:
        trials = []
        for position, earlier in enumerate(order[: order.index(dot)], start=1):
            if is_asynchronous(earlier):
                rising = needed_by(order[position:], dot.results)
                trials.append(order[:position] + rising + [op for op in order[position:] if op not in rising])
        order = min([order, *filter(is_allowed, trials)], key=graph.interval)
    return order


def _is_fed_by_a_producer(trailing: list[Op], ops: list[Op]) -> bool:
    """Whether a producer loads every tile that the trailing ops read.

    Only its rings can keep a tile for the extra stage. One that the loop copied for itself would not be waited for
    until then, by when a store may have overwritten it.
    """
    inputs = {value for op in trailing for value in op.inputs()}
    copied = [op for op in ops if can_copy_asynchronously(op) and op.result in inputs]
    return any(op.partition for op in ops) and all(op.partition for op in copied)


def _operands_that_wait(ops: list[Op], trailing: list[Op]) -> set[Value]:
    """The operands of trailing dots that are computed from other dots, and so stay in registers for a stage."""
    operands = {value for dot in trailing if isinstance(dot, Dot) for value in (dot.a, dot.b)}
    early = (value for value in operands if value.op not in trailing)
    return {value for value in early if any(isinstance(op, Dot) for op in needed_by(ops, [value]))}


def _two_stages(loop: For, ops: list[Op], front: list[Op], trailing: list[Op]) -> Schedule:
    users = Uses(loop.body).users

    def can_come_last(op: Op) -> bool:
        only_trailing = all(
            value not in loop.body.yields and set(users[value]) <= set(trailing) for value in op.results
        )
        return only_trailing and not op.all_effects()

    # An operand is made last of all: the dot of the iteration before is still reading its registers until then.
    waiting = _operands_that_wait(ops, trailing)
    made_last = [value.op for value in waiting if value.op and can_come_last(value.op)]
    loading = needed_by(ops, [result for op in ops if op.partition for result in op.results])
    schedule = dict.fromkeys(ops, Placement(0, _ARITHMETIC))
    schedule |= dict.fromkeys(made_last, Placement(0, _OPERANDS))
    schedule |= dict.fromkeys(trailing, Placement(1, _TRAIL))
    schedule |= dict.fromkeys(front + loading, Placement(0, _ISSUE))
    return schedule
