"""Ping-pong between two consumers: they alternate between programs, so one's epilogue runs under the other's dots.

    producer    | loads 0 | loads 1 | loads 2 | loads 3 |
    first          | dots 0  | end 0   | dots 2  | end 2   |
    second                   | dots 1  | end 1   | dots 3  | end 3 |

Both read the same rings. Each steps its counters past the other's programs, and waits for its turn before it looks at a
slot: an mbarrier tells only the parity of its phase, so one that looked early might take an older tile for its own.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from headrace import ir
from headrace.analysis import Uses
from headrace.analysis.footprint import Footprint
from headrace.analysis.work import tile_bytes
from headrace.ir import Block, Builder, For, Kernel, Limits, Op, Remarks, Team, Value
from headrace.pipeline.body import is_scheduled
from headrace.pipeline.costs import cost_of
from headrace.pipeline.nvidia.mbarrier_ring import Arrival, MbarrierRing, allocate_mbarriers
from headrace.pipeline.nvidia.teams.partitions import PRODUCER
from headrace.pipeline.nvidia.teams.split import placeholders
from headrace.pipeline.ring import Position
from headrace.targets import WARPGROUP, Options, Target

_CONSUMERS = 2


def choose_ping_pong(
    kernel: Kernel, warps: int, stages_of: Callable[[For], int], target: Target, options: Options, remarks: Remarks
) -> None:
    """Choose it for a persistent kernel whose one warpgroup does little but dots.

    Two consumers stand in for two CTAs, so the loop gets both CTAs' depth, or more, as far as it fits. The size of the
    grid plays no part: with one program, a CTA is a lone warpgroup with a deep ring, which is what a small grid wants.
    """
    uses, tuning, footprint = Uses(kernel.body), target.tuning, Footprint.of(kernel, target)
    if kernel.launch.limits != Limits() or warps != WARPGROUP or len(footprint.trips) != 1:
        return
    (loop,) = footprint.trips
    if not _is_plain(kernel, loop, uses) or tile_bytes(loop.carried) < tuning.ping_pong_accumulator_bytes:
        return
    loading = uses.closure(op for op in loop.body.ops if op.partition)
    cost = cost_of((op for op in loop.body.ops if op not in loading), target.rates)
    if cost.issue > cost.tensor * tuning.ping_pong_arithmetic_share:
        return
    staging_bytes = 2 * tuning.slice_bytes  # of each consumer
    shared = replace(footprint, stored=_CONSUMERS * staging_bytes, overrides=True)
    is_free = options.choose_counts and loop.num_stages is None
    depths = range(max(_CONSUMERS * stages_of(loop), tuning.deepest_ring * is_free), 0, -1)
    depth = next((depth for depth in depths if target.ctas_that_fit(shared.total(depth))), 0)
    if not depth or shared.rings(depth) < tuning.shared_ring_bytes:
        return
    loop.num_stages = depth
    kernel.launch.ping_pong = True
    kernel.launch.limits = Limits(staging_bytes=staging_bytes)
    how = f"a second team of {warps} warps computes every other program, and both read one ring of depth {depth}"
    remarks.done(loop.location, "ping-pong", how)


def _is_plain(kernel: Kernel, loop: For, uses: Uses) -> bool:
    """Whether `loop` runs once in each program, and every trip of it does all the kernel's dots and prefetching."""
    dots = kernel.find(ir.Dot)
    loads = [op for op in kernel.body.walk() if op.partition]
    return (
        bool(dots)
        and uses.loop_depth(loop) == 1
        and not is_scheduled(loop)
        and all(op in loop.body.ops for op in (*dots, *loads))
        and all(dot.unit == "wgmma" for dot in dots)
        and all(op.partition == PRODUCER and not getattr(op, "when", None) for op in loads)
    )


def ping_pong_consumers(kernel: Kernel) -> None:
    """Double the consumer of a persistent kernel that has been split into that and a producer."""
    consumer, producer = kernel.find(Team)
    b = Builder(kernel.body.ops[: kernel.body.ops.index(consumer)])
    b.location = kernel.location
    # A ring without buffers: slot `n` is full when it is the turn of consumer `n`.
    turns = MbarrierRing(b, _CONSUMERS, allocate_mbarriers(b, _CONSUMERS, Arrival.WARPS, consumer.warps, teams=True))
    first_warp = 0
    for number in range(_CONSUMERS):
        team = b.add(consumer.clone({}))
        team.first_warp = first_warp
        first_warp = team.next_warp
        (programs,) = (loop for loop in team.body.find(For) if loop.independent)
        _run_every_other(programs.body, number, turns)
    b.add(producer).first_warp = first_warp
    kernel.body.ops = b.ops


def _run_every_other(program: Block, number: int, turns: MbarrierRing) -> None:
    own = Block(ops=program.ops)
    others = _only_counting(own)
    b = Builder(like=program.ops[0])
    whose, lap = turns.acquire(b)
    # A wait for the phase before the first passes at once, which gives the first consumer the first turn.
    ours = Position(whose, b.binary("xor", lap, int(number == 0)))
    theirs = Position(b.constant(1 - number, ir.I32), lap)
    _hold_turn(own, turns, ours, theirs)
    b.add(ir.If(b.compare("eq", whose, number), own, others))
    program.ops = b.ops


def _hold_turn(program: Block, turns: MbarrierRing, ours: Position, theirs: Position) -> None:
    """Hold it from before the loop until its last trip has its tiles. After that the tensor cores would idle."""
    (loop,) = (loop for loop in program.find(For) if loop.body.find(ir.MbarrierWait))
    edits = ir.Edits(program)
    turns.wait(edits.before(loop), at=ours)
    b = edits.after(loop.body.find(ir.MbarrierWait)[-1])
    is_last_trip = b.binary("xor", ir.has_next(b, loop.index, loop.stop, loop.step), 1)
    turns.commit(b, theirs, when=is_last_trip)
    b = edits.after(loop)
    had_no_trips = b.binary("xor", ir.has_trips(b, loop.start, loop.stop, loop.step), 1)
    turns.commit(b, theirs, when=had_no_trips)
    edits.apply()


def _only_counting(program: Block) -> Block:
    """A copy that steps the same counters and does nothing else, once its dead code is removed."""

    def rule(b: Builder, op: Op) -> list[Value] | None:
        if isinstance(op, For):
            op.partitions = None
        if isinstance(op, ir.Release):
            b.add(ir.Advance(op.counter, op.when))
        return None if isinstance(op, ir.Advance) or not op.effects else placeholders(b, op)

    copy = program.clone({})
    ir.rewrite(copy, rule)
    return copy
