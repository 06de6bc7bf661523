"""The policies for `tcgen05`: issue an MMA a stage before the rest, so that the tensor cores always have the next.

    mma %a, %b, %acc                   mma %a, %b, %acc    @ stage=0     fills one buffer
    %s = read_tmem %acc          ->    %s = read_tmem %acc @ stage=1     while the other is read

That is right only for an accumulator that is restarted after each read, and gets a ring of buffers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from headrace import ir
from headrace.analysis.hazards import Hazard
from headrace.ir import Mma, Op, Placement, Remarks, Value
from headrace.pipeline.body import place_of
from headrace.pipeline.graph import LoopGraph
from headrace.pipeline.nvidia.teams.partitions import PRODUCER
from headrace.pipeline.nvidia.tmem.buffers import accesses_in, tmem_buffers
from headrace.pipeline.nvidia.tmem.overlays import Relay
from headrace.pipeline.nvidia.tmem.restarts import Restart
from headrace.pipeline.schedule import Schedule, put_off_all_but, schedule_of


def reads_where_used(graph: LoopGraph, restarts: Sequence[Restart]) -> Schedule | None:
    """If the loop's schedule already has an accumulator's users in a later stage, its read joins the first of them."""
    schedule, order = schedule_of(graph.loop), list(graph.ops)
    for restart in restarts:
        read = restart.reader
        if not isinstance(read, ir.ReadTmem) or read.result in graph.loop.body.yields:
            continue
        users = [op for op in order if read.result in op.inputs()]
        first = min(users, key=lambda op: (schedule[op].stage, schedule[op].order))
        if schedule[first].stage != schedule[read].stage:
            order.remove(read)
            order.insert(order.index(first), read)
            schedule[read] = schedule[first]
    return {op: schedule[op] for op in order} if schedule != schedule_of(graph.loop) else None


def mmas_before_reads(graph: LoopGraph, restarts: Sequence[Restart], remarks: Remarks) -> Schedule | None:
    """For a scheduled loop without teams. Everything is put off but these MMAs, and what they need."""
    early: set[Op] = set()
    for restart in restarts:
        mma, writer = restart.mma, restart.writer
        fills = [op for op in graph.ops if isinstance(op, ir.WriteTmem) and op.view in tmem_buffers(mma)]
        issue = {mma, *fills, writer or mma}
        needs = graph.upstream(*issue) - issue
        if any(op.all_effects() for op in needs if place_of(op).stage >= place_of(mma).stage):
            remarks.missed(mma.location, "overlap", "the next MMA needs what this iteration reads or loads")
        elif writer is None or all(not op.effects or mma.acc in op.operands for op in writer.walk()):
            early |= issue | needs
            remarks.done(mma.location, "overlap", "the next MMA runs while this one's accumulator is read")
    return put_off_all_but(early, schedule_of(graph.loop)) if early else None


def leading_mmas_first(
    graph: LoopGraph, slots: Mapping[Value, int], relays: Sequence[Relay], remarks: Remarks
) -> Schedule | None:
    """For a loop whose MMAs have a team. One that needs only the producer must not queue behind one that waits.

    With one slot, the first MMA of a relay can go no earlier than just after the last iteration's second. That is a
    gain if there are several relays, which then take turns.
    """
    mmas = [op for op in graph.ops if isinstance(op, Mma)]
    follows = {relay.first: relay.second for relay in relays if relay.first in mmas and slots[relay.first.acc] == 1}
    with_room = [mma for mma in mmas if slots[mma.acc] > 1 or (mma in follows and len(follows) > 1)]
    leading = [mma for mma in with_room if _leads(graph, mma)]
    loads = [op for op in graph.ops if op.partition == PRODUCER]
    loads_in_branches = any(op.partition == PRODUCER and op not in loads for op in graph.loop.body.walk())
    if not leading or leading == mmas or loads_in_branches:
        return None
    early = {*leading, *loads, *graph.upstream(*leading, *loads)}
    # Order 0 is left for handing TMEM from team to team.
    order = list(graph.ops)
    for mma in filter(follows.__contains__, leading):
        order.remove(mma)
        order.insert(order.index(follows[mma]) + 1, mma)
    staged = put_off_all_but(early, {op: Placement(0, position) for position, op in enumerate(order, start=1)})
    schedule = {op: staged[op] for op in sorted(staged, key=lambda op: staged[op].stage)}
    if isinstance(graph.guards_for(schedule), Hazard):
        return None
    remarks.done(graph.loop.location, "overlap", f"{len(leading)} of its MMAs are issued an iteration ahead")
    return schedule


def _leads(graph: LoopGraph, mma: Mma) -> bool:
    """Whether `mma` needs nothing but loads, and its accumulator is simply read once."""
    others = [op for op in graph.ops if op is not mma and accesses_in(op, mma.acc)]
    is_read_once = [type(op) for op in others] == [ir.ReadTmem]
    if tmem_buffers(mma) != [mma.acc] or not is_read_once:
        return False
    needs = [inner for op in graph.upstream(mma) for inner in op.walk()]
    return all(op.partition in (None, PRODUCER) and not tmem_buffers(op) for op in needs)
