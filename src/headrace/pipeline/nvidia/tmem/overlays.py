"""Finding the operands that can be written over the accumulator that they are made from, as attention's P over its S.

    mma %q, %k, %s, accumulate=false        the owner: fills the columns
    %x = read_tmem %s                       a team: empties them,
    write_tmem %p, ...                      and fills them again
    mma %p, %v, %o                          the owner: empties them

The columns then just go back and forth, and each side hears from the other once on a trip.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from headrace import ir
from headrace.analysis import Uses
from headrace.analysis.hazards import run_in_order
from headrace.ir import Mma, Op, Value
from headrace.pipeline.nvidia.teams.partitions import team_of


class Relay(NamedTuple):
    """One round of the columns, in the order in which it is written."""

    first: Mma
    read: ir.ReadTmem
    write: ir.WriteTmem
    second: Mma


def find_overlays(buffers: Collection[Value], uses: Uses) -> dict[Value, list[Relay]]:
    """For each of the accumulators that can take one of the operands, all the accesses to the two."""
    found, unplaced = {}, [buffer for buffer in buffers if ir.tmem_buffer_of(buffer).holds == "operand"]
    for accumulator in (buffer for buffer in buffers if ir.tmem_buffer_of(buffer).holds == "accumulator"):
        for operand in unplaced:
            if relays := _relays(accumulator, operand, uses):
                found[accumulator] = relays
                unplaced.remove(operand)
                break
    return found


def _relays(accumulator: Value, operand: Value, uses: Uses) -> list[Relay] | None:
    below, above = ir.tmem_buffer_of(accumulator), ir.tmem_buffer_of(operand)
    if above.shape[0] != below.shape[0] or above.slot_columns > below.slot_columns:
        return None
    accesses: list[Op] = sorted([*uses.users[accumulator], *uses.users[operand]], key=uses.order.__getitem__)
    relays = []
    for start in range(0, len(accesses), len(Relay._fields)):
        match round := accesses[start : start + len(Relay._fields)]:
            case [Mma() as first, ir.ReadTmem() as read, ir.WriteTmem() as write, Mma() as second]:
                relays.append(Relay(first, read, write, second))
            case _:
                return None
        fills = first.acc is accumulator and ir.constant_of(first.accumulate) == 0 and first.a is not operand
        empties = write.view is operand and second.a is operand and second.acc is not accumulator
        together = all(uses.block[op] is uses.block[first] and op.placement is None for op in round)
        if not (
            fills and empties and together and run_in_order(second, relays[0].first) and run_in_order(first, second)
        ):
            return None
    teams = {team_of(op) for relay in relays for op in (relay.read, relay.write)}
    return relays if len(teams) == 1 else None
