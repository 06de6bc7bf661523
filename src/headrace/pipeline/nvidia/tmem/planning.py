"""Planning TMEM for a kernel that will be split into teams: which buffers there are, and how deep.

    for tile ... {                          %ring = alloc_tmem ..., slots=2      for the whole kernel
      %acc = alloc_tmem ...           ->    for tile ... {
      for k ... { mma ..., %acc }             ...                                the next tile's MMAs run
      store (read_tmem %acc)                                                     while this one is stored
    }                                       }

An accumulator gets two slots only if it is restarted after every read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable

from headrace import ir
from headrace.analysis import Guards, Uses
from headrace.analysis.depth import slots_for_lag
from headrace.ir import For, InvalidIR, Kernel, Mma, Op, Remarks, Value
from headrace.pipeline.body import name_yields, through_permutes
from headrace.pipeline.graph import LoopGraph
from headrace.pipeline.nvidia.policies.mmas import leading_mmas_first
from headrace.pipeline.nvidia.teams.partitions import MMA, team_of
from headrace.pipeline.nvidia.tmem.columns import lifetimes
from headrace.pipeline.nvidia.tmem.overlays import Relay, find_overlays
from headrace.pipeline.nvidia.tmem.ownership import pass_between_teams
from headrace.pipeline.nvidia.tmem.restarts import is_restarted_after
from headrace.pipeline.schedule import apply_schedule
from headrace.targets import Target


def plan_tmem(
    kernel: Kernel, warps: int, stages_of: Callable[[For], int], target: Target, guards: Guards, remarks: Remarks
) -> None:
    uses = Uses(kernel.body)
    owner = _partition_of_mmas(kernel)
    slots = {op.result: slots_for_lag(_lag(op, owner, kernel, uses)) for op in kernel.find(ir.AllocTmem)}
    paced = {op.result for op in kernel.find(ir.AllocTmem) if _is_paced(op, owner, uses)}
    _share_between_loops(kernel, slots, paced, uses)
    overlays = _overlay_operands(kernel, slots, remarks)
    relays = [relay for found in overlays.values() for relay in found]
    for loop in kernel.find(For):
        has_stages = any(op.placement and op.placement.stage for op in loop.body.ops)
        mmas = sum(isinstance(op, Mma) for op in loop.body.ops)
        if stages_of(loop) > 1 and mmas > 1 and loop.is_innermost and not has_stages:
            name_yields(loop)
            graph = LoopGraph(loop, kernel, target, guards, rings=[ring for ring in slots if slots[ring] > 1])
            if schedule := leading_mmas_first(graph, slots, relays, remarks):
                apply_schedule(graph, schedule, guards)
    for buffer, count in slots.items():
        if count > 1 and isinstance(buffer.op, ir.AllocTmem):
            remarks.done(buffer.op.location, "tensor memory", f"{count} buffers for the {buffer.op.type.holds}")
    pass_between_teams(kernel, slots, overlays, paced, owner, warps)


def _overlay_operands(kernel: Kernel, slots: dict[Value, int], remarks: Remarks) -> dict[Value, list[Relay]]:
    """An operand then has the slots of its accumulator. Halves need only one each: the other half fills the gap."""
    overlays = find_overlays(slots, Uses(kernel.body))
    for accumulator, (relay, *_) in overlays.items():
        slots[accumulator] = 1 if kernel.launch.halves else slots[accumulator]
        del slots[relay.write.view]
        remarks.done(relay.second.location, "overlaid operand", "it is written over the accumulator that was just read")
    return overlays


def _partition_of_mmas(kernel: Kernel) -> int:
    """The one partition that issues MMAs. Raises InvalidIR if partitions that were written by hand allow none."""
    owner, *others = sorted(set(map(team_of, kernel.find(Mma))))
    if others or owner < MMA:
        raise InvalidIR(f"all MMAs must be in one partition, numbered {MMA} or more, not in {[owner, *others]}")
    for op in kernel.body.walk():
        resets = isinstance(op, ir.WriteTmem) and ir.tmem_buffer_of(op.view).holds == "accumulator"
        on_tiles = any(value.shape for value in (*op.operands, *op.results))
        if op.partition == owner and on_tiles and not resets and not isinstance(op, Mma):
            raise InvalidIR(f"partition {owner} issues MMAs, so it cannot also run {op.mnemonic} on a tile")
    return owner


def _lag(allocation: ir.AllocTmem, owner: int, kernel: Kernel, uses: Uses) -> int:
    """By how many trips the buffer's reader may be behind its writer."""
    accesses = sorted(uses.users[allocation.result], key=uses.order.__getitem__)
    resets: list[Op] = [op for op in accesses if isinstance(op, ir.WriteTmem) and op.partition == owner]
    match allocation.type.holds, [op for op in accesses if op not in resets]:
        case "scales", [_, mma] if uses.loop_depth(mma):
            return 1
        case "accumulator", [Mma() as mma, *later, ir.ReadTmem() as read] if kernel.launch.limits.tmem_rings:
            follow_it = all(isinstance(op, Mma) and uses.block[op] is uses.block[mma] for op in later)
            may_overtake = follow_it and not _is_fed_by_reader(mma, read, uses)
            return 1 if may_overtake and is_restarted_after(read, mma, resets, uses) else 0
    return 0


def _is_fed_by_reader(mma: Mma, read: ir.ReadTmem, uses: Uses) -> bool:
    """Whether, between two reads, the team that makes them sends an operand of the MMA, which so cannot overtake it."""
    senders = [through_permutes(operand)[0].op for operand in (mma.a, mma.b)]
    senders += [op for view in (mma.a, *mma.scales) for op in uses.users[view]]
    own = [op for op in senders if isinstance(op, ir.Copy | ir.WriteTmem) and team_of(op) == team_of(read)]
    return any(uses.innermost_loop(read) in list(uses.enclosing(op)) for op in own)


def _is_paced(allocation: ir.AllocTmem, owner: int, uses: Uses) -> bool:
    """Whether the team that reads an accumulator need not release it, as it writes the left operand of each MMA.

    The buffer must be read once in its life, and never written. Some MMA then comes between any two reads, and has
    waited for a signal that the team gave after the first.
    """
    *mmas, read = sorted(uses.users[allocation.result], key=uses.order.__getitem__) or [allocation]
    if not isinstance(read, ir.ReadTmem) or uses.innermost_loop(read) is not uses.innermost_loop(allocation):
        return False

    def is_fed(mma: Op) -> bool:
        writes = [op for op in uses.users[mma.a] if isinstance(op, ir.WriteTmem)] if isinstance(mma, Mma) else []
        return any(team_of(op) == team_of(read) != owner and uses.order[op] > uses.order[allocation] for op in writes)

    has_schedule = any(op.placement for mma in mmas for op in (mma, *uses.enclosing(mma)))
    return bool(mmas) and all(map(is_fed, mmas)) and not has_schedule


def _share_between_loops(kernel: Kernel, slots: dict[Value, int], paced: set[Value], uses: Uses) -> None:
    """Have loops that follow each other use the same buffers, since teams keep theirs for the whole kernel.

    Every allocation is taken out of its block, and `slots` is left with those that remain.
    """
    lives = lifetimes(kernel)
    groups: dict[Hashable, list[list[ir.AllocTmem]]] = defaultdict(list)

    beside: dict[Value, Hashable] = {}  # so that an overlay's two buffers are shared by the same loops
    for accumulator, (relay, *_) in find_overlays(slots, uses).items():
        beside[accumulator] = beside[relay.write.view] = accumulator.type, slots[accumulator], relay.write.view.type

    def is_over(first: ir.AllocTmem, second: ir.AllocTmem) -> bool:
        loops = [{uses.innermost_loop(user) for user in uses.users[op.result]} for op in (first, second)]
        return lives[first].stop < lives[second].start and not loops[0] & loops[1]

    for op in lives:
        teams = frozenset(map(team_of, uses.users[op.result]))
        candidates = groups[op.type, slots[op.result], teams, beside.get(op.result), op.result in paced]
        group = next((group for group in candidates if all(is_over(other, op) for other in group)), None)
        if group is None:
            candidates.append([op])
        else:
            group.append(op)
            del slots[op.result]
            kernel.body.substitute({op.result: group[0].result})
        uses.block[op].ops.remove(op)
