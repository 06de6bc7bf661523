"""The `mbarrier` instructions. The barrier itself is `engine.phases.PhaseBarrier`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...engine.block import Block, Unit
from ...engine.code import Outcome, Run, Wait
from ...engine.lanes import Lanes
from ...engine.memory import Access
from ...engine.order import Party
from ...engine.phases import Completion, PhaseBarrier
from ...errors import BarrierError, RaceError
from ..addresses import Pointer
from ..instruction import Instruction, handles
from ..syntax import Statement
from ..types import PRED, U32, U64

COPY_AGENTS = 32
"""Copies that complete on one barrier are one agent. Barriers beyond this many share agents, which can hide a race."""

_IN_USE = np.frombuffer(b"mbarrier", np.uint8)[None]  # what a barrier's bytes hold; its state is kept beside them
_ATOMIC = Access.READ | Access.WRITE | Access.STRONG


class Mbarriers(Unit):
    """The barriers in the shared memory of one block."""

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self._barriers: dict[int, PhaseBarrier] = {}
        self._agents: dict[int, int] = {}
        self._family = block.enlist(COPY_AGENTS, "a bulk copy", async_proxy=True)

    def create(self, user: Block, lanes: Lanes, address: int, count: int) -> None:
        self.destroy(address)
        self.block.shared.store(user, lanes.threads[:1], np.array([address]), _IN_USE, Access.WRITE)
        owner = f" of block {self.block.rank}" if self.block.launch.cluster_size > 1 else ""
        name = f"the mbarrier at offset {address - self.block.shared.base}{owner}"
        self._barriers[address] = PhaseBarrier(name, self.block, count)

    def destroy(self, address: int) -> None:
        if barrier := self._barriers.pop(address, None):
            self._require_idle(barrier, f"{barrier.name} is discarded")

    def find(self, user: Block, lanes: Lanes, address: int) -> PhaseBarrier:
        shared, threads = self.block.shared, lanes.representatives
        offsets = np.array([address - shared.base])
        if address not in self._barriers:  # or else it was located when it was made
            shared.locate(lanes.threads[:1], np.array([address]), 8, writing=True)
        if address not in self._barriers or shared.gather(offsets, 8).tobytes() != _IN_USE.tobytes():
            fault = "was overwritten" if address in self._barriers else "is not initialized"
            raise BarrierError(f"{lanes} uses an mbarrier at offset {offsets[0]} that {fault}")
        shared.note(user, threads, offsets.repeat(len(threads)), 8, _ATOMIC, None)
        return self._barriers[address]

    def copy_in(
        self,
        user: Block,
        thread: int,
        barrier_address: int,
        addresses: np.ndarray,
        data: np.ndarray,
        async_proxy: bool = True,
        into: Block | None = None,
    ) -> Party:
        """Starts an asynchronous write of a row of `data` to each address, whose bytes the barrier will count.

        The addresses are in the barrier's block, or else in `into`.
        """
        shared, lanes, size = (into or self.block).shared, user.shape.only(thread), data.shape[1]
        barrier = self.find(user, lanes, barrier_address)
        offsets = shared.locate(np.broadcast_to(thread, addresses.shape), addresses, size, writing=True)
        member = self._agents.setdefault(barrier_address, len(self._agents) % COPY_AGENTS)
        family = self._family if async_proxy else replace(self._family, async_proxy=False)
        party = Party(family, member, user.order.clocks, user.row(thread), user.tick())
        if shared.shadow:
            shared.shadow.write(party, offsets, size)
        agent, issuer = self._family.first + member, user.order.release(user.rows(lanes))
        barrier.expect(Completion(lambda: shared.scatter(offsets, data), agent, party.tick, issuer, bytes=data.size))
        return party

    def hurry(self) -> None:
        busy = [barrier for barrier in self._barriers.values() if barrier.in_flight]
        if busy and (random := self.block.launch.random):
            busy[random.integers(len(busy))].land_oldest()

    def finish(self) -> None:
        for barrier in self._barriers.values():
            self._require_idle(barrier, "the block ends")

    def _require_idle(self, barrier: PhaseBarrier, event: str) -> None:
        if barrier.unawaited and self.block.checks.races:
            message = f"{event}, but nothing has waited for a copy that completes on {barrier.name}"
            raise RaceError(message, ("the copy", barrier.unawaited))


def barriers_at(block: Block, lanes: Lanes, pointer: Pointer, *more: int) -> Iterator[tuple[PhaseBarrier, Lanes, list]]:
    """Each barrier that the threads name, split further by the values of more registers."""
    for part, (address, *values) in lanes.split(pointer.addresses(block), *(_bits(block, r) for r in more)):
        host, address = pointer.shared_host(block, part, address)
        yield host.unit(Mbarriers).find(block, part, address), part, values


def _bits(block: Block, register: int) -> np.ndarray:
    vector = block.registers[register]
    return vector.view(f"u{vector.itemsize}")


def _pointer(instruction: Instruction, text: str) -> Pointer:
    instruction.ignore("release", "acquire", "relaxed", "cta", "cluster")
    instruction.type("b64")
    return instruction.pointer(text, instruction.space())


@handles("mbarrier.init")
def _initialize(instruction: Instruction) -> Run:
    address, text = instruction.expect(2)
    pointer, count = _pointer(instruction, address), instruction.source(text, U32)

    def run(block: Block, lanes: Lanes) -> None:
        for part, (at, arrivals) in lanes.split(pointer.addresses(block), _bits(block, count)):
            host, at = pointer.shared_host(block, part, at)
            host.unit(Mbarriers).create(block, part, at, arrivals)

    return run


@handles("mbarrier.inval")
def _invalidate(instruction: Instruction) -> Run:
    pointer = _pointer(instruction, instruction.expect(1)[0])

    def run(block: Block, lanes: Lanes) -> None:
        for part, (at,) in lanes.split(pointer.addresses(block)):
            host, at = pointer.shared_host(block, part, at)
            host.unit(Mbarriers).find(block, part, at)
            host.unit(Mbarriers).destroy(at)
            host.shared.store(block, part.threads[:1], np.array([at]), ~_IN_USE, Access.WRITE)

    return run


def _follows_an_arrival(instruction: Instruction) -> bool:
    """Whether only the making of an address or a guard stands between this and one that all its threads have made."""
    decoder, addressing = instruction.decoder, ("mapa", "mov", "xor", "add", "and.pred")
    for step, usage in zip(reversed(decoder.steps), reversed(decoder.usages), strict=True):
        if not usage.mnemonic.startswith(addressing):
            guard = step.site.text.split()[0]
            return usage.mnemonic.startswith("mbarrier.arrive.shared") and guard in _guards_implied(instruction)
    return False


def _guards_implied(instruction: Instruction) -> list[str]:
    """Its own and, if all that ever writes that is one `and`, the two that went into it."""
    own = instruction.statement.text.split()[0]
    statements = (step.site.text.replace(",", " ").rstrip("; ").split() for step in instruction.decoder.steps)
    match [words for words in statements if own[1:] in words[1:2]]:
        case [["and.pred", _, left, right]]:
            return [own, f"@{left}", f"@{right}"]
    return [own]


@handles("mbarrier.arrive", "mbarrier.arrive_drop")
def _arrive(instruction: Instruction) -> Run:
    """The state that an arrival returns is the number of its phase."""
    with_bytes, drops = instruction.flag("expect_tx"), instruction.opcode.endswith("drop")
    instruction.ignore("noComplete")
    result, address, text = instruction.expect(2 + with_bytes, 3)
    pointer, amount = _pointer(instruction, address), instruction.source(text or "1", U32)
    state = None if result == "_" else instruction.target(result, U64)
    echo = not with_bytes and "shared::cluster" in instruction.statement.mnemonic and _follows_an_arrival(instruction)

    def run(block: Block, lanes: Lanes) -> None:
        for barrier, part, (each,) in barriers_at(block, lanes, pointer, amount):
            arrivals, more_bytes = (part.count, each * part.count) if with_bytes else (each * part.count, 0)
            if state is not None:
                block.write(state, np.full(block.shape.size, barrier.phase, np.uint64), part)
            barrier.count -= arrivals if drops else 0
            barrier.arrive(block, part, arrivals, more_bytes, echo)

    return run


@handles("mbarrier.expect_tx", "mbarrier.complete_tx")
def _count_bytes(instruction: Instruction) -> Run:
    address, text = instruction.expect(2)
    pointer, amount = _pointer(instruction, address), instruction.source(text, U32)
    sign = 1 if instruction.opcode.endswith("expect_tx") else -1

    def run(block: Block, lanes: Lanes) -> None:
        for barrier, part, (each,) in barriers_at(block, lanes, pointer, amount):
            barrier.arrive(block, part, 0, sign * each * part.count)

    return run


def _retries_at_once(instruction: Instruction, predicate: str) -> bool:
    """Whether the next statement branches straight back to this one on failure, so that timing out is pointless."""
    match instruction.decoder.following:
        case [Statement(guard=guard, mnemonic="bra" | "bra.uni", operands=[label])] if guard == f"!{predicate}":
            return getattr(instruction.scope.find(label), "target", None) == len(instruction.decoder.steps)
    return False


@handles("mbarrier.try_wait", "mbarrier.test_wait")
def _wait(instruction: Instruction) -> Run:
    """Both block, and fail only when nothing else can run."""
    by_parity = instruction.flag("parity")
    result, address, text, _ = instruction.expect(3, 4)
    pointer, phase = _pointer(instruction, address), instruction.source(text, U32 if by_parity else U64)
    target, may_time_out = instruction.target(result, PRED), not _retries_at_once(instruction, result)

    def waiter(block: Block, lanes: Lanes, barrier: PhaseBarrier, parity: int) -> Wait:
        def ready() -> bool:
            if over := barrier.try_wait(block, lanes, parity):
                block.write(target, block.shape.everyone.mask, lanes)
            return over

        def give_up() -> None:
            block.write(target, block.shape.nobody.mask, lanes)

        return Wait(lanes, ready, barrier.__str__, give_up if may_time_out else None)

    def run(block: Block, lanes: Lanes) -> Outcome:
        waits = [
            waiter(block, part, barrier, n % 2) for barrier, part, (n,) in barriers_at(block, lanes, pointer, phase)
        ]
        return [wait for wait in waits if not wait.ready()] or None

    return run
