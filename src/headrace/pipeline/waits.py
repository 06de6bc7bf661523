"""Waiting for warpgroup dots as late as the law allows.

Dots finish in the order in which they start. This pass follows the queue of unfinished ones through the code, and waits
only before an op that needs a result, or that would overwrite an operand. A dot may stay in flight into the next trip.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from headrace import ir
from headrace.ir import Block, Builder, Dot, For, Kernel, Op, Value

_RENAMINGS = (ir.Convert, ir.Permute, ir.Reshape, ir.Bitcast, ir.Broadcast, ir.Join, ir.Split)


@dataclass(frozen=True)
class _Flight:
    result: Value | None
    buffers: tuple[Value, ...]
    registers: frozenset[Value]  # the tiles whose registers its left operand may be
    aged: bool = False  # started by the previous trip


def wait_for_dots(kernel: Kernel) -> None:
    """Runs after layouts are chosen, as a conversion is a use like any other. Nothing may reorder ops afterwards."""
    if any(dot.unit == "warpgroup" for dot in kernel.find(Dot)):
        _drained(kernel.body)


def _drained(block: Block) -> None:
    _wait(Builder(block.ops), _follow(block, []), lambda flight: True)


def _wait(b: Builder, flights: list[_Flight], blocks: Callable[[_Flight], bool]) -> list[_Flight]:
    """Wait for the last flight that `blocks`, and so for all before it. Gives those that remain."""
    done = max((i + 1 for i, flight in enumerate(flights) if blocks(flight)), default=0)
    if done:
        buffers = dict.fromkeys(buffer for flight in flights[:done] for buffer in flight.buffers)
        b.add(ir.WaitDots(len(flights) - done, tuple(buffers)))
    return flights[done:]


def _follow(block: Block, flights: list[_Flight]) -> list[_Flight]:
    """Insert the waits that the ops of `block` need, and give what is still in flight at its end."""
    ops, block.ops[:] = list(block.ops), []
    for op in ops:
        b = Builder(block.ops, like=op)
        if isinstance(op, ir.For | ir.While):
            flights = _wait(b, flights, lambda flight: True)
            _loop(b, op)
            continue
        if isinstance(op, ir.If):
            flights = _wait(b, flights, partial(_overwrites_operand, op))
            flights = max((_arm(arm, flights) for arm in op.regions), key=len)
        else:
            flights = _wait(b, flights, partial(_conflicts, op))
        block.ops.append(op)
        if isinstance(op, Dot) and op.unit == "warpgroup":
            flights = [*flights, _flight(op)]
            flights = flights if op.imprecise_run is None else _wait(b, flights, lambda flight: True)
    return flights


def _arm(arm: Block, flights: list[_Flight]) -> list[_Flight]:
    remaining = _follow(arm, flights)
    return _wait(Builder(arm.ops), remaining, lambda flight: flight not in flights or flight.result in arm.yields)


def _flight(dot: Dot) -> _Flight:
    buffers = tuple(ir.allocation_of(value) for value in (dot.a, dot.b) if not value.is_tensor)
    registers, pending = set(), [dot.a] if dot.a.is_tensor else []
    while pending:
        registers.add(value := pending.pop())
        pending += value.op.operands if isinstance(value.op, _RENAMINGS) else []
    return _Flight(dot.result, buffers, frozenset(registers))


def _overwrites_operand(op: Op, flight: _Flight) -> bool:
    return flight.aged and not flight.registers.isdisjoint(op.results)


def _conflicts(op: Op, flight: _Flight) -> bool:
    if isinstance(op, Dot) and op.unit == "warpgroup" and op.imprecise_run is None:
        return flight.result in (op.a, op.b)  # an accumulator passes from one dot to the next without a wait
    if isinstance(op, ir.CopyAsync | ir.CopyBoxIn | ir.WriteShared):
        alloc = ir.allocation_of(op.view).op
        if isinstance(alloc, ir.Alloc) and alloc.result in flight.buffers and (flight.aged or not alloc.lag):
            return True
    return flight.result in op.operands or _overwrites_operand(op, flight)


def _loop(b: Builder, loop: For | ir.While) -> None:
    if not isinstance(loop, For) or not any(isinstance(op, Dot) for op in loop.body.ops):
        for region in loop.regions:
            _drained(region)
        b.add(loop)
        return
    # Find what a trip leaves in flight, on a copy. With that at its start, the real body can only leave less.
    twins: dict[Value, Value] = {}
    left = _trip(loop.body.clone(twins), [])
    original = {twin: value for value, twin in twins.items()}
    carried = dict(zip(loop.body.yields, loop.carried, strict=True))
    aged = [
        replace(
            flight,
            result=carried.get(original[flight.result]) if flight.result else None,
            registers=frozenset(original.get(value, value) for value in flight.registers),
            aged=True,
        )
        for flight in left
    ]
    left = _trip(loop.body, aged)
    if left:
        _drain_on_exit(b, loop, left)
    else:
        b.add(loop)


def _trip(body: Block, flights: list[_Flight]) -> list[_Flight]:
    flights = _follow(body, flights)
    own = {*body.args, *(op.result for op in body.ops if isinstance(op, ir.Alloc))}

    plainly_used = {value for op in body.ops for value in op.operands if not isinstance(op, Dot) or value is not op.acc}

    def must_end(flight: _Flight) -> bool:
        """ptxas follows an accumulator round the loop only if all that happens to it there is another dot."""
        args = [arg for arg, value in zip(body.args[1:], body.yields, strict=True) if value is flight.result]
        reads_own = not own.isdisjoint((*flight.buffers, *flight.registers))
        return flight.aged or reads_own or len(args) > 1 or not plainly_used.isdisjoint(args)

    return _wait(Builder(body.ops, like=body.ops[-1]), flights, must_end)


def _drain_on_exit(b: Builder, loop: For, flights: list[_Flight]) -> None:
    """Wait where the loop ends, before the path that skips it joins. Otherwise ptxas serialises every dot."""

    def run() -> list[Value]:
        inner = b.add(loop.changed(entered=True))
        for old, new in zip(loop.results, inner.results, strict=True):
            new.layout = old.layout
        _wait(b, flights, lambda flight: True)
        return list(inner.results)

    if loop.entered:
        b.add(loop)
        _wait(b, flights, lambda flight: True)
        return
    b.branch(ir.has_trips(b, loop.start, loop.stop, loop.step), run, list(loop.inits).copy)
    guard = b.ops[-1]
    guard.results = loop.results
    for result in guard.results:
        result.op = guard
