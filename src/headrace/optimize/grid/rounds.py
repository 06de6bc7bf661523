"""Persistence for short programs of unequal length, on a chip whose CTAs cannot steal them.

    round       0                 1         2     3   4
    programs    | 8 to a CTA ...  | 4 ...   | 2   | 1 | 1

A round has as many CTAs as are resident at once. The hardware starts a CTA wherever one has ended, so the short rounds
even out what the long ones left uneven, and no counter has to be shared, or reset between launches.
"""

from __future__ import annotations

from functools import reduce
from math import prod

from headrace import ir
from headrace.analysis import Guards, LaunchExpressions, Uses
from headrace.analysis.affine import Affine, NotAffine
from headrace.analysis.footprint import dot_loops
from headrace.analysis.launch import unproved
from headrace.analysis.work import bytes_moved
from headrace.ir import Builder, For, Kernel, Value
from headrace.ir.intervals import bounds, limits
from headrace.ir.plan import PROGRAMS, Expression, Within
from headrace.targets import Target

_IN_FEW_ROUNDS = Within(PROGRAMS, 0, 1 << 18)  # so that they fit the grid's second axis
_TURN = 5  # odd, as the numbers of CTAs and the sides of grids seldom are


def assume_short_programs(kernel: Kernel, target: Target, guards: Guards) -> bool:
    """Whether even the longest is short, which is then a guard. Only speed rests on how well that is judged."""
    uses, loops = Uses(kernel.body), dot_loops(kernel)
    if any(uses.loop_depth(dot) and uses.innermost_loop(dot) not in loops for dot in kernel.find(ir.Dot)):
        return False
    if not loops or any(map(uses.loop_depth, loops)):
        return False
    loaded = [load.result for load in kernel.find(ir.Load) if load.result.dtype.is_integer]
    affine = Affine(uses, LaunchExpressions(kernel, {value: _anything(value.dtype) for value in loaded}))
    try:
        parts = [_cycles(loop, affine, target) for loop in loops]
    except NotAffine:
        return False
    cycles, most = reduce(lambda left, right: ("add", "i64", left, right), parts), target.tuning.short_program_cycles
    if bounds(cycles, [1] * len(kernel.params), (1, 1, 1))[1] > most:  # nothing but memory bounds a loop
        return False
    needed = unproved([Within(cycles, 0, most)])
    return needed is not None and guards.assume(_IN_FEW_ROUNDS, *needed)


def _anything(dtype: ir.DType) -> Expression:
    least, most = limits(dtype)
    return "either", dtype.name, ("constant", least), ("constant", most)


def _cycles(loop: For, affine: Affine, target: Target) -> Expression:
    """What the tensor cores or the loads take, if that is longer."""
    step, rates = ir.constant_of(loop.step), target.rates
    if not isinstance(step, int) or not step:
        raise NotAffine("its step is not a constant")
    products = sum(prod(dot.result.shape) * dot.a.shape[-1] * dot.a.dtype.itemsize for dot in loop.body.find(ir.Dot))
    trip = max(products // rates.product_bytes, bytes_moved(loop.body.walk()) // rates.copied_bytes)
    span = affine.expression(affine.scalar(loop.stop) - affine.scalar(loop.start))
    trips = "max", "i64", ("div", "i64", span, ("constant", step)), ("constant", 0)
    return "mul", "i64", trips, ("constant", trip)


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
