"""Tensor maps that a kernel makes for itself, and the fences that pass them to the copy engine.

The engine caches maps. So one that was written must be released, and then acquired by each block that uses it; and
it must not be written again while a copy may still read it.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ...engine.block import Block, Unit
from ...engine.code import Run, require_whole_warps, whole_warps
from ...engine.lanes import Lanes
from ...engine.memory import Access
from ...engine.order import Party
from ...errors import MissingFenceError, RaceError, Site
from .. import tensor_maps
from ..instruction import Instruction, handles
from ..syntax import Malformed, integer
from ..tensor_maps import LAYOUT, TensorMap, decode_tensor_map
from ..types import TYPES
from .access import SCOPES, gathered_bytes

_LANES = np.arange(32)
_FIELDS: dict[str, tuple] = dict(LAYOUT.fields or ())
_INDEXED = ("global_stride", "global_dim", "box_dim", "element_stride")


@dataclass
class _Version:
    """A map in global memory, since it was last written."""

    site: Site
    released: tuple[int, int] | None = None
    """The cohort that released it, and when."""
    acquired: dict[int, int] = field(default_factory=dict)
    """By cohort, the tick of its first acquiring fence."""
    users: dict[int, int] = field(default_factory=dict)
    """By agent, the tick of its last copy."""


class _WrittenMaps(Unit):
    """Kept by the first block of a cluster, for all of them."""

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.versions: dict[int, _Version] = {}


def _versions(block: Block) -> dict[int, _Version]:
    return block.cluster.blocks[0].unit(_WrittenMaps).versions


def fetch_map(block: Block, thread: int, address: int) -> TensorMap:
    memory = block.launch.memory
    memory.check_alignment(np.array([thread]), np.array([address]), 64)
    data = memory.box(block, thread, address, (tensor_maps.SIZE,), (1,), Access.READ).tobytes()
    if block.checks.fences and (version := _versions(block).get(address)):
        clock, own = block.order.clocks[block.row(thread)], block.rows(block.shape.everyone).tolist()
        if not any(row in own and clock[row] >= tick for row, tick in version.acquired.items()):
            fence = "acquire" if version.released else "release"
            raise MissingFenceError(
                f"thread {thread} uses a tensor map with no fence.proxy.tensormap::generic.{fence} since its write",
                ("the write", version.site),
            )
    return decode_tensor_map(data)


def note_use(block: Block, address: int, party: Party) -> None:
    if version := _versions(block).get(address):
        version.users[party.family.first + int(party.members)] = party.tick


def _rewrite(block: Block, thread: int, address: int) -> _Version:
    if block.checks.races and (old := _versions(block).get(address)):
        for agent, tick in old.users.items():
            if block.order.clocks[block.row(thread), agent] < tick:
                message = f"thread {thread} rewrites a tensor map that {block.order.name(agent)} may still be using"
                raise RaceError(message, ("the copy", block.order.site_at(tick)))
    _versions(block)[address] = version = _Version(block.step.site)
    return version


@handles("tensormap.replace.tile")
def _replace(instruction: Instruction) -> Run:
    name, space = instruction.choice(*_FIELDS), instruction.space()
    instruction.choice("b1024")
    (dtype, start, *_), kind = _FIELDS[name], instruction.type("b32", "b64")
    address, *ordinal, text = instruction.expect(3 if name in _INDEXED else 2)
    axis = integer(ordinal[0]) if ordinal else 0
    if kind is not TYPES[f"b{8 * dtype.base.itemsize}"] or not 0 <= axis < dtype.shape[0]:
        raise Malformed(f"a tensor map has no .{name} number {axis} of type .{kind.name}")
    pointer, value = instruction.pointer(address, space), instruction.source(text, kind)

    def run(block: Block, lanes: Lanes) -> None:
        for memory, part, at in pointer.places(block, lanes):
            memory.check_alignment(part.threads, at, 64)
            if memory is block.launch.memory:
                _rewrite(block, int(part.threads[0]), int(at[0]))
            data = gathered_bytes(block, part, [value], kind)
            memory.store(block, part.threads, at + start + axis * kind.size, data, Access.WRITE)

    return run


@handles("tensormap.cp_fenceproxy")
def _publish(instruction: Instruction) -> Run:
    """Each lane copies a word, so what one lane has replaced needs a warp barrier first."""
    instruction.ignore("global", "shared::cta", "tensormap::generic", "release", "sync", "aligned", *SCOPES)
    target_text, source_text, _ = instruction.expect(3)
    target, source = instruction.pointer(target_text, "global"), instruction.pointer(source_text, "shared")
    instruction.gather = whole_warps

    def run(block: Block, lanes: Lanes) -> None:
        require_whole_warps(block, lanes)
        for thread in (32 * lanes.warps).tolist():
            address = target.of(block, thread)
            data = block.shared.load(block, thread + _LANES, source.of(block, thread) + 4 * _LANES, 4, Access.READ)
            block.launch.memory.store(block, np.full(32, thread), address + 4 * _LANES, data, Access.WRITE)
            _rewrite(block, thread, address).released = block.row(thread), block.tick()

    return run


@handles("fence.proxy.tensormap::generic")
def _fence(instruction: Instruction) -> Run:
    instruction.ignore(*SCOPES)
    if instruction.choice("acquire", "release") == "release":
        instruction.expect(0)
        return _release
    pointer = instruction.pointer(instruction.expect(2)[0], "global")

    def acquire(block: Block, lanes: Lanes) -> None:
        for part, (address,) in lanes.split(pointer.addresses(block)):
            if (version := _versions(block).get(address)) and version.released:
                releaser, tick = version.released
                for row in block.rows(part).tolist():
                    if block.order.clocks[row, releaser] >= tick:
                        version.acquired.setdefault(row, block.tick())

    return acquire


def _release(block: Block, lanes: Lanes) -> None:
    for version in _versions(block).values():
        version.released = version.released or (int(block.rows(lanes)[0]), block.tick())
