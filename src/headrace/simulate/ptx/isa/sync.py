"""Counting barriers, fences, and the trade in registers between warp groups."""

from __future__ import annotations

import numpy as np

from ...engine.barriers import Barrier, Meeting
from ...engine.block import Block, Unit
from ...engine.code import Outcome, Run, Wait, whole_warps
from ...engine.lanes import Lanes
from ...errors import BarrierError, IllegalInstructionError
from ..instruction import Instruction, handles, nothing
from ..syntax import Malformed, integer
from ..types import PRED, U32
from .access import SCOPES

_NAMED_BARRIERS = 16
_REGISTERS = 65536


class _NamedBarriers(Unit):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self._barriers: dict[int, Barrier] = {}

    def __getitem__(self, number: int) -> Barrier:
        if number not in self._barriers:
            if number >= _NAMED_BARRIERS:
                raise BarrierError(f"there is no barrier {number}: they are numbered from 0 to {_NAMED_BARRIERS - 1}")
            self._barriers[number] = Barrier(f"barrier {number}", [self.block])
        return self._barriers[number]


def require_whole_warps(block: Block, lanes: Lanes, less_ended: bool = False) -> None:
    """Gathering brings a warp's threads together, but a predicate may still leave some out."""
    if not lanes.whole_warps and (not less_ended or whole_warps(block, lanes).count < lanes.count):
        raise BarrierError(f"only {lanes} run an instruction that needs all the threads of a warp")


def require_whole_warp_groups(lanes: Lanes) -> None:
    if not lanes.whole_warp_groups:
        raise BarrierError(f"only {lanes} run an instruction that needs all four warps of a warp group")


@handles("bar", "barrier")
def _barrier(instruction: Instruction) -> Run:
    instruction.ignore("cta", "aligned")
    action = instruction.choice("sync", "arrive", "red")
    if action == "red":
        operation = instruction.choice("popc", "and", "or")
        kind = instruction.type("u32" if operation == "popc" else "pred")
        result, *texts, last = filter(None, instruction.expect(3, 4))
        vote, target = instruction.source(last, PRED), instruction.target(result, kind)
    else:
        texts = [text for text in instruction.expect(2 if action == "arrive" else 1, 2) if text]
    operands = [instruction.source(text, U32) for text in texts]
    fixed = [integer(text) for text in texts] if all(text.isdecimal() for text in texts) else None
    instruction.gather = whole_warps

    def leave(block: Block, lanes: Lanes, barrier: Barrier, meeting: Meeting) -> bool:
        over = barrier.leave(block, lanes, meeting)
        if over and action == "red":
            outcome = {"popc": meeting.ayes, "and": meeting.ayes == meeting.voters, "or": meeting.ayes > 0}[operation]
            block.write(target, np.full(block.shape.size, outcome, kind.dtype), lanes)
        return over

    def meet(block: Block, lanes: Lanes, number: int, threads: int | None = None) -> list[Wait]:
        require_whole_warps(block, lanes, less_ended=True)
        if threads is not None and (threads % 32 or not 0 < threads <= block.shape.size):
            raise BarrierError(f"a barrier counts whole warps of the block's {block.shape.size} threads, not {threads}")
        barrier = block.unit(_NamedBarriers)[number]
        meeting = barrier.arrive(block, lanes, threads and threads // 32)
        if action == "red":
            meeting.voters += lanes.count
            meeting.ayes += lanes.where(block.registers[vote]).count
        if action == "arrive" or leave(block, lanes, barrier, meeting):
            return []
        return [Wait(lanes, lambda: leave(block, lanes, barrier, meeting), lambda: barrier.describe(meeting))]

    def run(block: Block, lanes: Lanes) -> Outcome:
        parts = [(lanes, fixed)] if fixed else lanes.split(*(block.registers[r].view(np.uint32) for r in operands))
        return [wait for part, values in parts for wait in meet(block, part, *values)] or None

    return run


@handles("barrier.cluster")
def _cluster_barrier(instruction: Instruction) -> Run:
    action = instruction.choice("arrive", "wait")
    instruction.ignore("aligned", "release", "acquire", "relaxed")
    instruction.expect(0)
    instruction.gather = whole_warps

    def arrive(block: Block, lanes: Lanes) -> None:
        barrier = block.cluster.barrier
        if any(warp in barrier.latest for warp in block.rows(lanes).tolist()):
            raise BarrierError(f"{lanes} arrives at the cluster barrier again without having waited for it")
        barrier.latest.update(dict.fromkeys(block.rows(lanes).tolist(), barrier.arrive(block, lanes, None)))

    def wait(block: Block, lanes: Lanes) -> Outcome:
        barrier = block.cluster.barrier
        meeting, *others = (barrier.latest.pop(warp, None) for warp in block.rows(lanes).tolist())
        if meeting is None or any(other is not meeting for other in others):
            raise BarrierError(f"{lanes} waits for the cluster barrier without having arrived at it")
        return [Wait(lanes, lambda: barrier.leave(block, lanes, meeting), lambda: barrier.describe(meeting))]

    return arrive if action == "arrive" else wait


@handles("fence", "membar")
def _memory_fence(instruction: Instruction) -> Run:
    instruction.ignore(*SCOPES, "gl", "sc", "acq_rel", "acquire", "release", "shared::cluster")
    instruction.ignore("sync_restrict::shared::cta", "sync_restrict::shared::cluster")
    instruction.expect(0)

    def run(block: Block, lanes: Lanes) -> None:
        block.has_fenced = True

    return run


@handles("fence.mbarrier_init", "fence.proxy.alias")
def _fence_of_nothing_modelled(instruction: Instruction) -> Run:
    instruction.ignore("release", "cluster")
    instruction.expect(0)
    return nothing


@handles("fence.proxy.async")
def _proxy_fence(instruction: Instruction) -> Run:
    instruction.expect(0)
    if instruction.space() == "global":
        return nothing
    return lambda block, lanes: block.order.fence_proxy(block.rows(lanes))


class _RegisterPool(Unit):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.held: dict[int, int] = {}  # by warp group, the registers of each thread
        self.free = 0
        self.asking: dict[int, dict[int, int]] = {}  # by warp group, the count that each warp has come with


@handles("setmaxnreg")
def _set_register_count(instruction: Instruction) -> Run:
    """A kernel is taken to start with all the registers that its directives allow.

    The four warps of a group must ask for the same count, but may do so at different places.
    """
    growing = instruction.choice("inc", "dec") == "inc"
    instruction.ignore("sync", "aligned", "u32")
    count, directives = integer(instruction.expect(1)[0]), instruction.decoder.directives
    if count % 8 or not 24 <= count <= 256:
        raise Malformed(f"a register count is a multiple of 8 from 24 to 256, not {count}")
    declared, blocks = min(directives.get("maxnreg") or [256]), max([1, *directives.get("minnctapersm", ())])
    instruction.gather = whole_warps

    def request(block: Block, lanes: Lanes, group: int) -> Wait:
        pool = block.unit(_RegisterPool)
        held = pool.held.get(group, min(-(-declared // 8), _REGISTERS // (8 * block.shape.size * blocks)) * 8)
        if (group in pool.held or not growing) and count != held and growing != (count > held):
            raise IllegalInstructionError(f"warp group {group} has {held} registers, so cannot go that way to {count}")

        members, asking = lanes.where(block.shape.warp // 4 == group), pool.asking.setdefault(group, {})
        asking.update(dict.fromkeys(members.warps.tolist(), count))
        if len(set(asking.values())) > 1:
            raise IllegalInstructionError(f"the warps of group {group} ask for different numbers of registers")

        def ready() -> bool:
            if pool.asking.get(group) is asking and len(asking) == 4 and count - held <= pool.free:
                pool.held[group], pool.free = count, pool.free - (count - held)
                del pool.asking[group]
            return pool.asking.get(group) is not asking

        def reason() -> str:
            more = f"{count - held} more registers a thread, when {pool.free} are free"
            return more if len(asking) == 4 else "the other warps of its group"

        return Wait(members, ready, reason)

    def run(block: Block, lanes: Lanes) -> Outcome:
        require_whole_warps(block, lanes)
        return [request(block, lanes, group) for group in lanes.warp_groups]

    return run
