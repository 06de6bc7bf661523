"""Splitting a partitioned kernel into teams of warps, each with its own copy of the code that it needs.

    for ... {                                 team 0, 8 { for ... { wait for a slot;  dot %slot, ...;  release it } }
      %a = load_box ... in partition 1   ->   team 8, 1 { for ... { acquire a slot;  tma_load %slot, ... } }
      dot %a, ...
    }

A value that one team makes and another needs goes through a channel.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable

from headrace import ir
from headrace.analysis import Guards, Uses
from headrace.analysis.depth import slots_for_lag
from headrace.ir import Block, Builder, Edits, Effect, For, Kernel, Op, Remarks, Value
from headrace.pipeline.nvidia.buffers.tensor_maps import MapSupplier
from headrace.pipeline.nvidia.teams.channels import Channel
from headrace.pipeline.nvidia.teams.crossings import Division
from headrace.targets import Target


def split_into_teams(
    kernel: Kernel, warps: int, target: Target, stages_of: Callable[[For], int], guards: Guards, remarks: Remarks
) -> None:
    """The default partition keeps `warps`. Each team's copy is left with dead code."""
    uses, edits, top = Uses(kernel.body), Edits(kernel.body), Builder()
    division = Division(kernel, uses, warps, target)
    maps = MapSupplier(kernel, uses, edits, guards, remarks)
    staged = {block for block in kernel.body.blocks() if _has_stages(block)}

    channels: dict[Hashable, Channel] = {}
    used_in_loop: Counter[Hashable] = Counter()
    received: dict[int, dict[Value, Value]] = defaultdict(dict)
    for group in division.crossings():
        first = group[0]
        loop = uses.innermost_loop(first.source)
        depth = division.depth(first, stages_of)
        # Loops that follow each other share channels of one kind, so that a ring carries on from one to the next.
        contents = tuple((each.buffer, each.load and each.load.mnemonic) for each in group)
        kind = contents, first.sender, tuple(first.readers), depth
        used_in_loop[loop, kind] += 1
        key = kind, used_in_loop[loop, kind], None if depth > 1 else loop
        if key not in channels:
            channels[key] = Channel(top, group, depth, loop is not None or depth > 1, division.warps, target.lanes)
        channel = channels[key]
        if depth <= slots_for_lag(first.wait):
            channel.leave_no_slack()
        channel.send(group, edits, maps)
        for team in first.readers:
            received[team] |= channel.receive(group, team, edits)
        for load in (each.load for each in group if each.load):
            how = "TMA" if isinstance(load, ir.LoadBox) else "asynchronous"
            remarks.done(load.location, "prefetch", f"a producer fills a ring of depth {depth} with {how} copies")
    edits.apply()

    body = Block(ops=[op for op in kernel.body.ops if op not in division.common])
    top.ops += division.common
    first_warp = 0
    for team, size in division.warps.items():
        code = _copy_for(team, body, division, received[team], staged)
        first_warp = top.add(ir.Team(first_warp, size, code)).next_warp
    kernel.body.ops = top.ops
    _drop_idle_whiles(kernel)

    sizes = " + ".join(map(str, division.warps.values()))
    links = "1 channel" if len(channels) == 1 else f"{len(channels)} channels"
    remarks.done(kernel.location, "warp specialisation", f"teams of {sizes} warps, with {links} between them")


def _has_stages(block: Block) -> bool:
    return all(op.placement for op in block.ops) and any(op.placement and op.placement.stage for op in block.ops)


def _copy_for(team: int, body: Block, division: Division, received: dict[Value, Value], staged: set[Block]) -> Block:
    """A copy of `body` without what is another team's. What this team does not need dies later."""
    twins: dict[Value, Value] = {}
    copy = body.clone(twins)
    copy.substitute({twins[old]: twins[new] for old, new in received.items()})
    owners = {twin: division.team.get(op, op.partition) for twin, op in zip(copy.walk(), body.walk(), strict=True)}
    for block, original in zip(copy.blocks(), body.blocks(), strict=True):
        for op in block.ops:
            op.partition = None
            if original not in staged:
                op.placement = None

    ir.rewrite(copy, lambda b, op: None if owners[op] in (None, team) else placeholders(b, op))
    return copy


def _drop_idle_whiles(kernel: Kernel) -> None:
    """Remove the `while` loops in which a team has nothing to do.

    They never count as dead code. But in a team that lacks what one tests, such as a lock, it might never end.
    """
    acting = (op for op in kernel.body.walk() if op.effects & ~Effect.READS and not isinstance(op, ir.While))
    idle = set(kernel.find(ir.While)) - Uses(kernel.body).closure(acting)
    for team in kernel.find(ir.Team)[1:]:
        ir.rewrite(team.body, lambda b, op: placeholders(b, op) if op in idle else None)


def placeholders(b: Builder, op: Op) -> list[Value]:
    """What stands for the results of an op that is left out, until their users are found to be dead."""
    return [b.constant(0, v.dtype, v.shape) if isinstance(v.type, ir.Tile) else v for v in op.results]
