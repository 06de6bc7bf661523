"""How long a program's loops of dots run, as something that a launch can work out. Only speed rests on it."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from math import prod

from headrace import ir
from headrace.analysis.affine import Affine, NotAffine
from headrace.analysis.footprint import dot_loops
from headrace.analysis.launch import LaunchExpressions
from headrace.analysis.uses import Uses
from headrace.analysis.work import bytes_moved
from headrace.ir import For, Kernel
from headrace.ir.intervals import limits
from headrace.ir.plan import Crowded, Expression, at_least_waves
from headrace.targets import Target


def loop_cycles(kernel: Kernel, target: Target) -> Expression | None:
    """Of all those loops, once each. A number that is loaded may be anything."""
    loaded = [load.result for load in kernel.find(ir.Load) if load.result.dtype.is_integer]
    affine = Affine(Uses(kernel.body), LaunchExpressions(kernel, {value: _anything(value.dtype) for value in loaded}))
    try:
        parts = [_cycles(loop, affine, target) for loop in dot_loops(kernel)]
    except NotAffine:
        return None
    return reduce(lambda left, right: ("add", "i64", left, right), parts) if parts else None


def crowded_or_brief(kernel: Kernel, waves: float, target: Target) -> Crowded:
    """The guard that code for a small grid is not worth having: there are more waves, or a program is soon over."""
    crowded = replace(at_least_waves(waves), low=1)
    if (cycles := loop_cycles(kernel, target)) is None:
        return crowded
    time_to_spare = "sub", "i64", ("constant", target.tuning.brief_program_cycles + crowded.low), cycles
    return replace(crowded, expression=("max", "i64", crowded.expression, time_to_spare))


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
