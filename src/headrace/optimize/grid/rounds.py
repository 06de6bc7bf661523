"""Persistence for short programs of unequal length, on a chip whose CTAs cannot steal them.

    round       0                 1         2     3   4
    programs    | 8 to a CTA ...  | 4 ...   | 2   | 1 | 1

A round has as many CTAs as are resident at once. The hardware starts a CTA wherever one has ended, so the short rounds
even out what the long ones left uneven, and no counter has to be shared, or reset between launches.
"""

from __future__ import annotations

from headrace import ir
from headrace.analysis import Uses
from headrace.analysis.duration import loop_cycles
from headrace.analysis.footprint import dot_loops
from headrace.analysis.launch import unproved
from headrace.ir import Builder, Kernel, Value
from headrace.ir.intervals import bounds
from headrace.ir.plan import PROGRAMS, Short, Within
from headrace.targets import Target

_IN_FEW_ROUNDS = Short(PROGRAMS, 0, 1 << 18)  # so that they fit the grid's second axis
_TURN = 5  # odd, as the numbers of CTAs and the sides of grids seldom are


def guards_for_rounds(kernel: Kernel, target: Target) -> list[Within] | None:
    """That even the longest program is short, if a launch could show it. Only speed rests on that estimate."""
    uses, loops = Uses(kernel.body), dot_loops(kernel)
    if any(uses.loop_depth(dot) and uses.innermost_loop(dot) not in loops for dot in kernel.find(ir.Dot)):
        return None
    if not target.wgmma or not loops or any(map(uses.loop_depth, loops)):
        return None
    cycles, most = loop_cycles(kernel, target), target.tuning.short_program_cycles
    if cycles is None:
        return None
    if bounds(cycles, [1] * len(kernel.params), (1, 1, 1))[1] > most:  # nothing but memory bounds a loop
        return None
    needed = unproved([Short(cycles, 0, most)])
    return None if needed is None else [_IN_FEW_ROUNDS, *needed]


def _last_wave(b: Builder, total: Value) -> Value:
    """A wave is a program for each CTA of a round."""
    return b.binary("div", b.binary("sub", total, 1), b(ir.NumCtas()))


def waves_of_round(b: Builder, total: Value, longest: int) -> tuple[Value, Value]:
    """This CTA's first wave and the one after its last, counted back from the grid's end, as `rounds_for` has them."""
    doublings, last = longest.bit_length() - 1, _last_wave(b, total)

    def waves_in_last(rounds: Value) -> Value:
        doubled = b.binary("shl", b.constant(1, ir.I32), b.binary("min", rounds, doublings))
        level = b.binary("mul", b.binary("sub", rounds, doublings), longest)
        return b.binary("sub", b.binary("max", b.binary("shr", doubled, 1), level), 1)

    own = b(ir.CtaId(1))
    rounds = b.binary("sub", b(ir.NumCtas(1)), own)
    first = b.select(b.compare("eq", own, 0), last, b.binary("min", waves_in_last(rounds), last))
    in_last_wave = b.compare("lt", b.binary("add", b.binary("mul", last, b(ir.NumCtas())), b(ir.CtaId())), total)
    beyond = b.select(in_last_wave, b.constant(-1, ir.I32), 0)
    return first, b.binary("max", waves_in_last(b.binary("sub", rounds, 1)), beyond)


def program_in_wave(b: Builder, wave: Value, total: Value) -> Value:
    """Each wave is turned a little against the next, or a CTA might get the same place in each row of the grid."""
    place = b.binary("rem", b.binary("add", b(ir.CtaId()), b.binary("mul", wave, _TURN)), b(ir.NumCtas()))
    return b.binary("add", b.binary("mul", b.binary("sub", _last_wave(b, total), wave), b(ir.NumCtas())), place)
