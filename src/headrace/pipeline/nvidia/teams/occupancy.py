"""Sharing a multiprocessor's registers between CTAs, and between the teams of each.

    team 0, 8 { dots }       ->      launch registers=168            every thread starts with these
    team 8, 1 { loads }              team 0, 8, registers=232        and then `setmaxnreg` trades them
                                     team 8, 1, registers=40

A kernel without teams leaves its registers to ptxas.
"""

from __future__ import annotations

from itertools import product

from headrace import ir
from headrace.analysis.pressure import Pressure, fewest_entry_registers, registers_needed
from headrace.ir import Kernel, Team
from headrace.targets import Target


def share_registers(kernel: Kernel, target: Target) -> None:
    if kernel.find(ir.Mma):
        _share_around_mmas(kernel, target)
    else:
        _share_around_dots(kernel, target)


def _share_around_dots(kernel: Kernel, target: Target) -> None:
    """Have as many CTAs resident as fit, with the teams that only load giving up what the consumers can use."""
    teams, tuning = kernel.find(Team), target.tuning
    consumers = [team for team in teams if team is teams[0] or team.body.find(ir.Dot)]
    warps = teams[-1].next_warp
    computing = sum(team.warps for team in consumers)
    fullest = ir.Dot if kernel.find(ir.Dot) else ir.Op
    tiles = max(Pressure(team.body).peak(at=fullest).registers(team.warps * target.lanes) for team in consumers)
    needed = registers_needed(tiles, tuning.overheads.consumer)
    needed_at_entry = fewest_entry_registers(kernel, consumers[0].warps, target)

    buffer_bytes = sum(alloc.type.slot_bytes * (alloc.type.slots or 1) for alloc in kernel.find(ir.Alloc))
    most_resident = min(max(target.ctas_that_fit(buffer_bytes + tuning.mbarrier_bytes), 1), tuning.most_resident)
    loads_tiles = any(team.warps > 1 for team in teams if team not in consumers)
    loaders_shares = tuning.copier_registers if loads_tiles else tuning.producer_registers
    # The first that is enough for the consumers, or else the last, which gives them the most.
    for resident, wanted in product(range(most_resident, 0, -1), loaders_shares):
        entry = _entry_registers(resident * warps, target)
        loading = min(wanted, entry)
        own = _in_grains((entry * warps - loading * (warps - computing)) // computing, target)
        if own >= needed and entry >= needed_at_entry:
            break
    for team in teams:
        team.registers = own if team in consumers else loading
    kernel.launch.registers = entry
    kernel.launch.resident = resident


def _share_around_mmas(kernel: Kernel, target: Target) -> None:
    """Have one CTA resident. Each team gets a little, and the rest goes by the accumulators that it reads."""
    teams, tuning, grain = kernel.find(Team), target.tuning, target.register_grain
    warps = teams[-1].next_warp
    kernel.launch.registers = entry = _entry_registers(warps, target)
    size = {team: team.next_warp - team.first_warp for team in teams}
    share = {team: tuning.issuer_registers if team.warps == 1 else tuning.worker_registers for team in teams}
    wanted = {team: _wanted_beside_tmem(team, kernel.launch.halves, target) for team in teams}
    spare = entry * warps - sum(share[team] * size[team] for team in teams)

    def can_grow(team: Team) -> bool:
        return wanted[team] > 0 and share[team] + grain <= target.thread_registers and grain * size[team] <= spare

    while growing := list(filter(can_grow, teams)):
        neediest = min(growing, key=lambda team: share[team] / wanted[team])
        share[neediest] += grain
        spare -= grain * size[neediest]
    for team in teams:
        team.registers = share[team]


def _in_grains(registers: int, target: Target) -> int:
    """The most that a thread can be given, of so many."""
    return min(registers, target.thread_registers) // target.register_grain * target.register_grain


def _entry_registers(warps: int, target: Target) -> int:
    """What each thread starts with, if so many warps share a multiprocessor."""
    return _in_grains(min(target.registers // (warps * target.lanes), target.tuning.entry_registers), target)


def _wanted_beside_tmem(team: Team, halves: bool, target: Target) -> float:
    """Zero for a team that only loads or issues MMAs."""
    tiles = Pressure(team.body).peak(at=ir.ReadTmem).registers(team.warps * target.lanes)
    if team.first_warp == 0 or (halves and tiles):
        return registers_needed(tiles, target.tuning.overheads.default_team)
    return registers_needed(tiles, target.tuning.overheads.tmem_reader) if tiles else 0
