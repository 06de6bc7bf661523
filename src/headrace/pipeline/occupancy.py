"""Sharing a multiprocessor's registers between the teams of a block, and between blocks."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from headrace import ir
from headrace.ir import Kernel, Team
from headrace.targets import Target

_GRAIN = 8  # registers are handed out in eights
_MOST_RESIDENT = 3


@dataclass(frozen=True)
class Occupancy:
    warps: int  # of a block
    registers: int  # of each thread, before the teams trade them
    resident: int  # blocks to a multiprocessor


def share_registers(kernel: Kernel, target: Target) -> Occupancy | None:
    """Set each team's `registers`: as many blocks as fit, with the workers giving up what the default team can use."""
    teams = kernel.find(Team)
    if not teams:
        return None
    default, workers = teams[0], teams[1:]
    warps = teams[-1].first_warp + -(-teams[-1].warps // 4) * 4
    buffers = sum(alloc.type.slot_bytes * (alloc.type.slots or 1) for alloc in kernel.find(ir.Alloc))
    needed = _tile_registers(default, target) + 48
    wide = any(team.warps > 1 for team in workers)
    choices = [
        (resident, worker)
        for resident in range(min(max(blocks_that_fit(buffers + 512, target), 1), _MOST_RESIDENT), 0, -1)
        for worker in ((104, 72, 56) if wide else (40, 24))
    ]
    for resident, worker in choices:
        entry = min(target.registers // (resident * warps * target.lanes), 168) // _GRAIN * _GRAIN
        worker = min(worker, entry)
        spare = entry * warps - worker * (warps - default.warps)
        own = min(spare // default.warps, 248) // _GRAIN * _GRAIN
        if own >= needed:
            break
    for team in teams:
        team.registers = own if team is default else worker
    return Occupancy(warps, entry, resident)


def blocks_that_fit(shared_bytes: int, target: Target) -> int:
    reserved = 1024  # by the system, for each block
    return (target.shared_bytes + reserved) // (shared_bytes + reserved)


def _tile_registers(team: Team, target: Target) -> int:
    """A guess at the most that a thread holds: a block's accumulators, and operands of half their size beside each."""
    most = 0
    for block in team.body.blocks():
        dots = [op for op in block.ops if isinstance(op, ir.Dot)]
        tiles = [dot.result for dot in dots if dot.acc.op not in dots] + [dot.a for dot in dots if dot.a.is_tensor]
        most = max(most, sum(prod(tile.shape) * tile.dtype.itemsize for tile in tiles))
    return most // (4 * team.warps * target.lanes)
