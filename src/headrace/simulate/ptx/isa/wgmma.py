"""`wgmma`: the asynchronous matrix product of a warp group, and the registers that it owns meanwhile.

The product is worked out at once. Its reads of shared memory and its hold on registers last until a wait, so a
program whose result could depend on the timing is reported.
"""

from __future__ import annotations

import enum
import functools
from typing import NamedTuple

import numpy as np

from ...engine.block import Block, Unit
from ...engine.code import Outcome, Run, Step, whole_warp_groups, whole_warps
from ...engine.lanes import WARPS_PER_GROUP, Lanes
from ...engine.order import Party
from ...engine.queues import GroupQueue, Operation
from ...errors import IllegalInstructionError, MissingFenceError, RegisterHazardError, Site
from ..addresses import SHARED_START, swizzled
from ..instruction import Instruction, Usage, handles
from ..syntax import Malformed, integer
from ..types import PRED, S32, U32, U64, Type
from .copies import group_count
from .matrix import FACTOR_TYPES, accumulate, accumulator_order, check_types, factor, numbers, shape_of
from .sync import require_whole_warp_groups, require_whole_warps

Vector = np.ndarray
_THREADS = 32 * WARPS_PER_GROUP
_MULTIPLY = "wgmma.mma_async"


class _Role(enum.Enum):
    ACCUMULATOR = "an accumulator"
    FACTOR = "a register of the A operand"
    COPY = "a copy of an accumulator"  # the assembler removes such moves, so only using the copy is a fault


class _Claim(NamedTuple):
    operation: Operation
    role: _Role


class _TensorCores(Unit):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        groups = -(-block.shape.warp_count // WARPS_PER_GROUP)
        self.family = block.enlist(block.shape.warp_count, "the wgmma of warp {}", async_proxy=True)
        self.queue = GroupQueue(block, self.family)
        self._claims: list[dict[int, _Claim]] = [{} for _ in range(groups)]
        self._unfenced: list[dict[int, Site] | None] = [None] * groups  # registers written since the last fence
        self._read: list[dict[int, Site]] = [{} for _ in range(groups)]  # and those read

    def fence(self, lanes: Lanes) -> None:
        for group in lanes.warp_groups:
            self._unfenced[group], self._read[group] = {}, {}

    def claim(self, lanes: Lanes, accumulators: list[int], factors: list[int], tick: int) -> None:
        operation, checks = self.queue.issue(lanes, tick, None), self.block.checks
        for group in lanes.warp_groups:
            unfenced, claims = self._unfenced[group], self._claims[group]
            if checks.fences and unfenced is None:
                raise MissingFenceError(f"warp group {group} has run no wgmma.fence before its first wgmma")
            if checks.fences and unfenced and (stale := unfenced.keys() & {*accumulators, *factors}):
                message = f"warp group {group} wrote a register of this wgmma after the last wgmma.fence"
                raise MissingFenceError(message, ("the write", unfenced[min(stale)]))
            if checks.fences and (stale := self._read[group].keys() & accumulators):
                message = f"warp group {group} read an accumulator of this wgmma after the last wgmma.fence"
                raise MissingFenceError(message, ("the read", self._read[group][min(stale)]))
            self._check(claims, lanes, factors, "reads", _Role.FACTOR)
            claims.update(dict.fromkeys(factors, _Claim(operation, _Role.FACTOR)))
            claims.update(dict.fromkeys(accumulators, _Claim(operation, _Role.ACCUMULATOR)))

    def touch(self, lanes: Lanes, reads: list[int], writes: list[int]) -> None:
        for group in lanes.warp_groups:
            self._check(self._claims[group], lanes, reads, "reads", _Role.FACTOR)
            self._check(self._claims[group], lanes, writes, "writes", _Role.COPY)
            for register in writes:
                self._claims[group].pop(register, None)
            self._read[group].update(dict.fromkeys(reads, self.block.step.site))
            if (unfenced := self._unfenced[group]) is not None:
                unfenced.update(dict.fromkeys(writes, self.block.step.site))

    def move(self, lanes: Lanes, source: int, target: int) -> None:
        """A move is a renaming: the target takes on whatever is true of the source."""
        for group in lanes.warp_groups:
            claims, unfenced = self._claims[group], self._unfenced[group]
            claim = claims.get(source)
            if claim and claim.role is not _Role.FACTOR and claim.operation.lanes.warp_set & lanes.warp_set:
                claims[target] = _Claim(claim.operation, _Role.COPY)
            else:
                self._check(claims, lanes, [target], "writes", _Role.COPY)
                claims.pop(target, None)
            self._read[group].pop(target, None)
            if unfenced and source in unfenced:
                unfenced[target] = unfenced[source]
            elif unfenced:
                unfenced.pop(target, None)

    def _check(self, claims: dict[int, _Claim], lanes: Lanes, registers: list[int], verb: str, free: _Role) -> None:
        for register in registers:
            claim = claims.get(register)
            if claim and claim.operation.lanes.warp_set & lanes.warp_set and claim.role is not free:  # noqa: SIM102
                if self.block.checks.registers:
                    raise RegisterHazardError(
                        f"{lanes & claim.operation.lanes} {verb} {claim.role.value} of a wgmma that may be running",
                        ("the wgmma, which no wait has covered", claim.operation.site),
                    )


def watch_matrix_registers(steps: list[Step], usages: list[Usage]) -> None:
    """Makes each instruction that names a register of some `wgmma`, or a copy of one, check that it is free."""
    watched = {r for usage in usages if usage.mnemonic.startswith(_MULTIPLY) for r in usage.writes + usage.reads}
    if not watched:
        return
    moves = [(u.reads[0], u.writes[0]) for u in usages if _is_move(u)]
    while copies := {target for source, target in moves if source in watched} - watched:
        watched |= copies
    for step, usage in zip(steps, usages, strict=False):
        reads, writes = ([r for r in registers if r in watched] for registers in (usage.reads, usage.writes))
        if (reads or writes) and not usage.mnemonic.startswith(_MULTIPLY):
            step.run = _watching(step.run, usage.reads if _is_move(usage) else reads, writes, _is_move(usage))


def _is_move(usage: Usage) -> bool:
    return usage.mnemonic.partition(".")[0] == "mov" and len(usage.reads) == len(usage.writes) == 1


def _watching(run: Run, reads: list[int], writes: list[int], is_move: bool) -> Run:
    def watched(block: Block, lanes: Lanes) -> Outcome:
        if is_move:
            block.unit(_TensorCores).move(lanes, reads[0], writes[0])
        else:
            block.unit(_TensorCores).touch(lanes, reads, writes)
        return run(block, lanes)

    return watched


@functools.lru_cache(maxsize=2048)
def operand_pieces(descriptor: int, rows: int, transposed: bool, element_bytes: int = 2) -> Vector:
    """The offsets of an operand's 16-byte pieces: row after row, or if it is transposed, K after K."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = (16, 128, 64, 32)[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise IllegalInstructionError(f"the simulator does not model the base offset of descriptor {descriptor:#x}")
    row, piece = np.ogrid[: 32 // element_bytes, : rows * element_bytes // 16] if transposed else np.ogrid[:rows, :2]
    if transposed and width == 16:
        leading, stride = stride, leading
    across = piece * 16 if width > 16 and not transposed else piece * 16 % width + piece * 16 // width * leading
    return swizzled(start + row % 8 * width + row // 8 * stride + across, width).ravel() - SHARED_START


def _descriptor(block: Block, register: int, group: int) -> int:
    data = block.registers[register][group * _THREADS : (group + 1) * _THREADS].tobytes()
    if data != data[:8] * _THREADS:
        raise IllegalInstructionError(f"the threads of warp group {group} give different matrix descriptors")
    return int.from_bytes(data[:8], "little")


def _read_operands(block: Block, group: int, tick: int, offsets: Vector) -> Vector:
    """Each warp starts its share when it gets there, and waits only for that. All four are taken to read everything."""
    shared, first = block.shared, block.row(group * _THREADS)
    shared.check_bounds(np.broadcast_to(group * _THREADS, offsets.shape), offsets, 16, writing=False)
    if shared.shadow:
        known = block.order.clocks[first : first + WARPS_PER_GROUP * block.order.per_warp].min(axis=0, keepdims=True)
        party = Party(block.unit(_TensorCores).family, WARPS_PER_GROUP * group, known, 0, tick, span=WARPS_PER_GROUP)
        shared.shadow.read(party, offsets, 16)
    return shared.gather(offsets, 16)


def _matrix(pieces: Vector, kind: Type, transposed: bool) -> Vector:
    """With K along its last axis."""
    values = numbers(pieces, kind)
    return values.reshape(16, -1).T if transposed else values.reshape(-1, 32 // kind.size)


@handles(_MULTIPLY)
def _multiply(instruction: Instruction) -> Run:
    m, n, k = shape_of(instruction)
    clamp, result = instruction.flag("satfinite"), instruction.type("f16", "f32", "s32")
    a_type, b_type = instruction.type(*FACTOR_TYPES), instruction.type(*FACTOR_TYPES)
    check_types(a_type, b_type, result)
    if m != 64 or k * a_type.size != 32 or n % (16 if result is S32 and n > 32 else 8) or not 8 <= n <= 256:
        raise Malformed(f"there is no m{m}n{n}k{k} product of .{a_type.name}")
    in_registers = len(instruction.operands) > 1 and instruction.operands[1].startswith("{")
    immediates = 0 if result is S32 else 2 if a_type.size != 2 else 4 - in_registers
    d_text, a_text, b_text, keep_text, *texts = instruction.expect(4 + immediates)
    signs, transposes = [integer(text) for text in texts[:2]], [integer(text) for text in texts[2:]]
    if not ({*signs} <= {1, -1} and {*transposes} <= {0, 1}):
        raise Malformed("a scale is 1 or -1, and a transpose is 0 or 1")
    negates, (a_transposed, b_transposed) = signs.count(-1) == 1, map(bool, [0, 0, *transposes][-2:])
    b, keep = instruction.source(b_text, U64), instruction.source(keep_text, PRED)
    a = instruction.sources(a_text, U32, 4) if in_registers else [instruction.source(a_text, U64)]
    d = instruction.targets(d_text, U32, n * result.size // 8)
    instruction.usage = Usage(instruction.usage.mnemonic, a if in_registers else [], d)
    instruction.gather = whole_warp_groups
    order = accumulator_order(WARPS_PER_GROUP, 16, n, result.size == 2)

    def run(block: Block, lanes: Lanes) -> None:
        require_whole_warp_groups(lanes)
        tick = block.tick()
        block.unit(_TensorCores).claim(lanes, d, a if in_registers else [], tick)
        sums = block.stack(d, result.dtype).reshape(len(d), block.shape.warp_count, -1)
        fragments = factor(block, a, a_type, 16) if in_registers else None
        for group in lanes.warp_groups:
            warps = slice(WARPS_PER_GROUP * group, WARPS_PER_GROUP * (group + 1))
            offsets = operand_pieces(_descriptor(block, b, group), n, b_transposed)
            if fragments is None:
                offsets = np.concatenate([offsets, operand_pieces(_descriptor(block, a[0], group), m, a_transposed)])
            pieces = _read_operands(block, group, tick, offsets)
            left = _matrix(pieces[2 * n :], a_type, a_transposed) if fragments is None else fragments[warps]
            # A product for each warp is small enough that the BLAS library starts no threads.
            product = (-left if negates else left).reshape(-1, 16, k) @ _matrix(pieces[: 2 * n], b_type, b_transposed).T
            before = sums[:, warps] if block.registers[keep][group * _THREADS] else None
            sums[:, warps] = accumulate(product.take(order).reshape(len(d), 4, -1), before, result, clamp)
        for register, row in zip(d, sums.reshape(len(d), -1).view(np.uint32), strict=True):
            block.registers[register] = row

    return run


@handles("wgmma.fence", "wgmma.commit_group", "wgmma.wait_group")
def _synchronize(instruction: Instruction) -> Run:
    instruction.ignore("sync", "aligned")
    action = instruction.opcode.removeprefix("wgmma.")
    left = group_count(instruction) if action == "wait_group" else len(instruction.expect(0))
    instruction.gather = whole_warps

    def run(block: Block, lanes: Lanes) -> None:
        require_whole_warps(block, lanes)
        cores = block.unit(_TensorCores)
        if action == "fence":
            cores.fence(lanes)
        elif action == "commit_group":
            cores.queue.commit(lanes)
        else:
            cores.queue.wait(lanes, left)

    return run
