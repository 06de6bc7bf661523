"""`setmaxnreg`: the trade in registers between warp groups."""

from __future__ import annotations

from ...engine.block import Block, Unit
from ...engine.code import Outcome, Run, Wait, require_whole_warps, whole_warps
from ...engine.lanes import Lanes
from ...errors import IllegalInstructionError
from ..instruction import Instruction, handles
from ..syntax import Malformed, integer

_REGISTERS = 65536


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
