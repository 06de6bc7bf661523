"""The default policy: loads run ahead, by level, and everything else stays in the last stage.

    %rows = load %index + %i           %rows = load %index + %i  @ stage=0     in registers: one stage ahead
    %a = load %x + %rows         ->    %a = load %x + %rows      @ stage=1     copied: as far ahead as there is room
    dot %a, ...                        dot %a, ...               @ stage=3

Only loads that feed a dot, and its scales, run ahead, unless the loop has a `num_stages` of its own.
"""

from __future__ import annotations

from collections.abc import Callable

from headrace import ir
from headrace.analysis import Guards
from headrace.ir import For, Kernel, Op, Placement, Remarks
from headrace.pipeline.body import has_dot, normalize_schedule
from headrace.pipeline.graph import LoopGraph
from headrace.pipeline.lookahead import (
    Spot,
    advance,
    loads_in,
    loop_obstacle,
    loops_to_pipeline,
    may_run_ahead,
    report_pipelined,
    report_unwanted,
)
from headrace.pipeline.nvidia.buffers.copies import is_copied
from headrace.pipeline.schedule import Schedule, apply_schedule
from headrace.targets import Target

_REGISTER_LOADS, _BEFORE_REFILL, _REFILL, _AFTER_REFILL = range(4)  # the parts of a trip


def prefetch_in_loops(
    kernel: Kernel, stages_of: Callable[[For], int], target: Target, guards: Guards, remarks: Remarks
) -> None:
    """Give a schedule to each loop that has none and has a load worth running ahead."""
    for graph, stages in loops_to_pipeline(kernel, stages_of, target, guards, remarks):
        if schedule := prefetch(graph, stages, remarks):
            apply_schedule(graph, schedule, guards)
            normalize_schedule(graph.loop)


def prefetch(graph: LoopGraph, stages: int, remarks: Remarks) -> Schedule | None:
    """The policy."""
    loop, loads = graph.loop, loads_in(graph.loop)
    feeding_dots = graph.upstream(*filter(has_dot, graph.ops))
    # Where a producer supplies the tiles, the scalars that are left are worth running ahead too.
    has_producer = any(isinstance(op, ir.MbarrierWait) for op in graph.ops)
    every_load = has_producer or loop.num_stages is not None
    scales = _scales(graph, loads) if any(load in feeding_dots for load in loads) else []
    wanted = [load for load in loads if every_load or load in feeding_dots or load in scales]

    def is_worthwhile(load: Op) -> bool:
        return has_producer or bool(load.result.shape)

    if not any(map(is_worthwhile, wanted)):
        report_unwanted(loop, remarks)
        return None
    if reason := loop_obstacle(loop):
        remarks.missed(loop.location, "pipelining", reason)
        return None
    allowed = [load for load in wanted if may_run_ahead(graph, load, remarks)]
    distances = _distances(graph, allowed, stages - 1, remarks)
    if not any(map(is_worthwhile, distances)):
        return None
    report_pipelined(loop, max(distances.values()) + 1, len(distances), remarks)
    return _place(graph, distances)


def _scales(graph: LoopGraph, loads: list[Op]) -> list[Op]:
    """The vectors and scalars that a lone dot's result may be scaled by. Each trip would otherwise wait for them."""
    if sum(map(has_dot, graph.ops)) != 1:
        return []
    return [load for load in loads if sum(side > 1 for side in load.result.shape) <= 1]


def _distances(graph: LoopGraph, loads: list[Op], most: int, remarks: Remarks) -> dict[Op, int]:
    """How many stages before the last each load runs, if that is no more than `most`.

    A load's level is the length of the longest chain of loads that wait for it. One that travels in registers takes
    a single stage, as a longer trip would only stall at the first move; the others share the rest evenly.
    """
    needs = {load: graph.upstream(load) for load in loads}
    by_level = sorted(loads, key=lambda load: sum(load in needs[other] for other in loads))

    def spread(gap: int) -> dict[Op, int]:
        found: dict[Op, int] = {}
        for load in by_level:
            needed_at = max((found[other] for other in found if load in needs[other]), default=0)
            found[load] = needed_at + (gap if is_copied(load, graph.target) else 1)
        return found

    gap = max(most, 1)
    while gap > 1 and max(spread(gap).values(), default=0) > most:
        gap -= 1
    distances = {}
    for load, distance in spread(gap).items():
        if distance <= most:
            distances[load] = distance
        else:
            reason = f"other loads wait for it, so it would need num_stages={distance + 1}"
            remarks.missed(load.location, "prefetch", reason)
    return distances


def _place(graph: LoopGraph, distances: dict[Op, int]) -> Schedule:
    last = max(distances.values())
    refill = _refill_point(graph, distances)
    spots = {op: Spot(last, (_BEFORE_REFILL if i < refill else _AFTER_REFILL,)) for i, op in enumerate(graph.ops)}
    for load, distance in sorted(distances.items(), key=lambda entry: -entry[1]):
        # Later stages go first in a trip: they empty the slots that earlier stages then fill.
        part = _REFILL if is_copied(load, graph.target) else _REGISTER_LOADS
        advance(graph, spots, load, Spot(last - distance, (part, distance, 0)))
    orders = sorted({spot.order for spot in spots.values()})
    return {op: Placement(spot.stage, orders.index(spot.order)) for op, spot in spots.items()}


def _refill_point(graph: LoopGraph, distances: dict[Op, int]) -> int:
    """How many ops of the last stage run before the rings are refilled."""
    ops = graph.ops

    def dots_on(unit: str) -> list[int]:
        return [i for i, op in enumerate(ops) if isinstance(op, ir.Dot) and op.unit == unit]

    if dots := dots_on("wgmma"):
        return dots[0] + 1  # copies are best issued while a dot runs
    if dots := dots_on("tcgen05"):
        # Refilling waits for the previous MMAs. After the last that costs nothing, if the copies can spare the time.
        can_spare_time = max(distances.values()) > 1
        return (dots[-1] if can_spare_time else dots[0]) + 1
    copies = {load: distance for load, distance in distances.items() if is_copied(load, graph.target)}
    if min(copies.values(), default=1) == 1 and any(map(has_dot, ops)):
        return 0  # a copy issued after the dot would be waited for at once; it is worth a second slot
    first_uses = [next((i for i, op in enumerate(ops) if load.result in op.inputs()), 0) for load in copies]
    return max(first_uses, default=0) + 1  # as soon as every ring has been read
