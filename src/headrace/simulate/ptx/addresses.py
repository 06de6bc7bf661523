"""State spaces: where each lies among generic addresses, and which memory an address operand reaches.

Global, constant and kernel-parameter addresses are the host's own. As on hardware, shared memory starts at 1024,
and a shared address holds the rank of its block in the cluster from bit 24 up.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..engine.block import Block
from ..engine.lanes import Lanes
from ..engine.memory import Space
from ..errors import OutOfBoundsError

SHARED_START = 1024
RANK_SHIFT = 24
WINDOW_SHIFT = 60
WINDOWS = {"global": 0, "shared": 1, "cluster": 1, "local": 2}
"""The top bits of a generic address."""

SPACES = {
    "global": "global",
    "const": "global",
    "param": "param",
    "param::entry": "param",
    "param::func": "param",
    "local": "local",
    "shared": "shared",
    "shared::cta": "shared",
    "shared::cluster": "cluster",
}
"""From a modifier to the name that the simulator uses. No modifier at all means "generic"."""

Place = tuple[Space, Lanes, np.ndarray]
"""A memory, the threads that use it, and an address for each of them."""


@dataclass(frozen=True, slots=True)
class Pointer:
    """An operand such as `[%rd1 + 16]`."""

    space: str
    register: int
    offset: int

    def addresses(self, block: Block) -> np.ndarray:
        """For every thread of the block."""
        base = block.registers[self.register]
        if base.itemsize == 8:
            return base.view(np.int64) + self.offset if self.offset else base.view(np.int64)
        return (base.view(np.uint32) + self.offset % 2**32 if self.offset else base.view(np.uint32)).astype(np.int64)

    def of(self, block: Block, thread: int) -> int:
        base = block.registers[self.register]
        return (int.from_bytes(base[thread].tobytes(), "little") + self.offset) % 256**base.itemsize

    def places(self, block: Block, lanes: Lanes) -> list[Place]:
        return places(block, lanes, self.space, self.addresses(block))

    def shared_host(self, block: Block, lanes: Lanes, address: int) -> tuple[Block, int]:
        """The block in whose shared memory one value of this operand lies, and its shared address."""
        if self.space == "generic":
            address -= WINDOWS["shared"] << WINDOW_SHIFT
        return (block if self.space == "shared" else peer(block, lanes, address >> RANK_SHIFT)), address


def places(block: Block, lanes: Lanes, space: str, addresses: np.ndarray) -> list[Place]:
    if space == "global":
        return [(block.launch.memory, lanes, lanes.pick(addresses))]
    if space == "shared":
        return [(block.shared, lanes, lanes.pick(addresses))]
    if space == "local":
        return [(block.local, lanes, lanes.pick(addresses))]
    if space == "cluster":
        parts = lanes.split(addresses >> RANK_SHIFT)
        return [(peer(block, part, rank).shared, part, part.pick(addresses)) for part, (rank,) in parts]
    found = []
    for part, (window,) in lanes.split(addresses >> WINDOW_SHIFT):
        name = "cluster" if window == WINDOWS["cluster"] else "local" if window == WINDOWS["local"] else "global"
        found += places(block, part, name, addresses - (WINDOWS[name] << WINDOW_SHIFT))
    return found


def peer(block: Block, lanes: Lanes, rank: int) -> Block:
    """The block of the cluster whose shared memory these threads are about to use."""
    blocks = block.cluster.blocks
    if not 0 <= rank < len(blocks):
        raise OutOfBoundsError(f"{lanes} names the shared memory of block {rank}, in a cluster of {len(blocks)}")
    block.visit(blocks[rank], lanes)
    return blocks[rank]


def swizzled(addresses: np.ndarray, width: int) -> np.ndarray:
    """Where the 16-byte pieces at these shared addresses really are, under a swizzle of 16 (none) to 128 bytes."""
    return addresses ^ (addresses >> 3 & width - 16)
