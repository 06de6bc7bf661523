"""What the lanes of a wave do together, what a thread can ask about itself, barriers and traps."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..engine.barriers import Barrier
from ..engine.block import Block, Unit
from ..engine.code import Outcome, Wait, whole_warps
from ..engine.lanes import Lanes
from ..errors import MissingFenceError, TrapError
from .access import Counters
from .decoder import INTRINSICS, Decoder, Value, decodes
from .syntax import Malformed, Type

LANES = 64

_LANE = np.arange(LANES)


def _asked(d: Decoder, type: Type, answer: Callable[[Block, Lanes], np.ndarray]) -> Value:
    result = d.blank(type)
    d.emit(lambda block, lanes: block.write(result.registers[0], answer(block, lanes), lanes))
    return result


@decodes(INTRINSICS, "amdgcn.workitem.id.x")
def _thread(d: Decoder, name: str, type: Type) -> Value:
    return _asked(d, type, lambda block, lanes: block.shape.thread.astype(np.uint32))


@decodes(INTRINSICS, *(f"amdgcn.workgroup.id.{axis}" for axis in "xyz"))
def _program(d: Decoder, name: str, type: Type) -> Value:
    axis = "xyz".index(name[-1])
    return _asked(d, type, lambda block, lanes: np.full(block.shape.size, block.index[axis], np.uint32))


@decodes(INTRINSICS, "amdgcn.implicitarg.ptr")
def _hidden_arguments(d: Decoder, name: str, type: Type) -> Value:
    return Value(type, [d.hidden])


@decodes(INTRINSICS, "amdgcn.ballot")
def _ballot(d: Decoder, name: str, type: Type, vote: Value) -> Value:
    return _asked(d, type, lambda block, lanes: lanes.where(block.registers[vote.registers[0]]).ballot)


def _exchange(d: Decoder, value: Value, lane: Callable[[Block, Lanes], np.ndarray], together: bool = True) -> Value:
    """`value` as another lane of the wave has it. `lane` has a row for each wave, or one for all."""
    result, sources = d.blank(value.type), d.elements(value)

    def run(block: Block, lanes: Lanes) -> None:
        threads = (block.shape.thread[::LANES, None] + lane(block, lanes) % LANES + 0 * _LANE).ravel()
        for target, source in zip(result.registers, sources, strict=True):
            block.write(target, block.registers[source][threads], lanes)

    d.emit(run, whole_warps if together else None)
    return result


@decodes(INTRINSICS, "amdgcn.readfirstlane")
def _first_lane(d: Decoder, name: str, type: Type, value: Value) -> Value:
    return _exchange(d, value, lambda block, lanes: lanes.by_warp.argmax(axis=1)[:, None], together=False)


@decodes(INTRINSICS, "amdgcn.readlane")
def _one_lane(d: Decoder, name: str, type: Type, value: Value, lane: Value) -> Value:
    (number,) = d.elements(lane)
    return _exchange(d, value, lambda block, lanes: block.registers[number].view(np.int32)[::LANES, None])


@decodes(INTRINSICS, "amdgcn.ds.bpermute")
def _any_lane(d: Decoder, name: str, type: Type, address: Value, value: Value) -> Value:
    (number,) = d.elements(address)
    return _exchange(d, value, lambda block, lanes: block.registers[number].view(np.int32).reshape(-1, LANES) >> 2)


@decodes(INTRINSICS, "amdgcn.ds.swizzle")
def _swizzle(d: Decoder, name: str, type: Type, value: Value, pattern: Value) -> Value:
    code = d.immediate(pattern)
    if code >> 15:
        raise Malformed("the simulator takes only the swizzles that are three masks")
    sources = (_LANE & (32 | code & 31) | code >> 5 & 31) ^ code >> 10
    return _exchange(d, value, lambda block, lanes: sources)


def _dpp_sources(control: int) -> np.ndarray:
    """The lane that each lane reads, or -1. A row is sixteen lanes."""
    row, place, step = _LANE & 48, _LANE & 15, control & 15
    if control < 0x100:
        return _LANE & 60 | control >> 2 * (_LANE & 3) & 3
    shifted = {0x100: place + step, 0x110: place - step, 0x120: (place - step) % 16}.get(control - step)
    if shifted is not None:
        return np.where((shifted >= 0) & (shifted < 16), row + shifted, -1)
    others = {0x140: _LANE ^ 15, 0x141: _LANE ^ 7, 0x142: row - 1, 0x143: (_LANE & 32) - 1}
    if control not in others:
        raise Malformed(f"the simulator does not model the DPP control {control:#x}")
    return others[control]


def _chosen(d: Decoder, where: np.ndarray, first: Value, second: Value) -> Value:
    """`first` in the lanes that `where` marks, and `second` in the others."""
    dtype = np.dtype(f"u{first.type.bits // 8}")
    return d.map(lambda a, b: np.where(np.resize(where, len(a)), a, b), first.type, (first, dtype), (second, dtype))


@decodes(INTRINSICS, "amdgcn.update.dpp")
def _dpp(d: Decoder, name: str, type: Type, old: Value, value: Value, *controls: Value) -> Value:
    control, rows, banks, zero_fill = map(d.immediate, controls)
    sources, enabled = _dpp_sources(control), rows >> (_LANE >> 4) & banks >> (_LANE >> 2 & 3) & 1 != 0
    missing = Value(type, [d.constant(0, type.bits)]) if zero_fill else old
    moved = _chosen(d, sources >= 0, _exchange(d, value, lambda block, lanes: sources), missing)
    return _chosen(d, enabled, moved, old)


@decodes(INTRINSICS, "amdgcn.permlane16.swap", "amdgcn.permlane32.swap")
def _swap(d: Decoder, name: str, type: Type, first: Value, second: Value, *controls: Value) -> Value:
    """The upper lanes of the first operand change places with the lower lanes of the second."""
    bit = 16 if "16" in name else 32
    from_first, from_second = (_exchange(d, value, lambda block, lanes: _LANE ^ bit) for value in (first, second))
    results = _chosen(d, _LANE & bit != 0, from_second, first), _chosen(d, _LANE & bit != 0, second, from_first)
    return Value(type, [result.registers[0] for result in results])


class _Meetings(Unit):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.barrier = Barrier("the barrier", [block])


@decodes(INTRINSICS, "amdgcn.s.barrier")
def _barrier(d: Decoder, name: str, type: Type) -> None:
    def run(block: Block, lanes: Lanes) -> Outcome:
        barrier, writes = block.unit(_Meetings).barrier, block.unit(Counters).writes
        if block.checks.fences and (late := [warp for warp in lanes.warps.tolist() if warp in writes]):
            message = f"warp {late[0]} reaches a barrier with no fence or wait after its write to shared memory"
            raise MissingFenceError(message, ("the write", writes[late[0]]))
        meeting = barrier.arrive(block, lanes, None)
        if barrier.leave(block, lanes, meeting):
            return None
        return [Wait(lanes, lambda: barrier.leave(block, lanes, meeting), lambda: barrier.describe(meeting))]

    d.emit(run, whole_warps)


@decodes(INTRINSICS, "trap")
def _trap(d: Decoder, name: str, type: Type) -> None:
    reason = d.statement.note or "a trap was reached"

    def run(block: Block, lanes: Lanes) -> None:
        raise TrapError(f"{reason} in {lanes}")

    d.emit(run)


@decodes(INTRINSICS, "amdgcn.sched", "amdgcn.iglp.opt", "amdgcn.s.setprio", "amdgcn.wave.barrier", "assume")
def _hint(d: Decoder, name: str, type: Type, *args: Value) -> None:
    """These change only how quickly the code runs."""
