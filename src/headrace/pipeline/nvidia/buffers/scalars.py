"""Letting the scalars of a deep pipeline ride in a ring beside its tiles.

    %gate = load %p         ->     %gates = load (broadcast %p, (1))
                                   %gate = reshape %gates, ()

In a register, a scalar can run only one stage ahead. And a thread's loads return in order, so waiting for it would
also wait for the copies that were issued just before it, however many stages ahead those are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from headrace import ir
from headrace.ir import Builder, Effect, For, Kernel, Load, Op, Value
from headrace.pipeline.body import has_dot, is_scheduled
from headrace.pipeline.nvidia.buffers.copies import can_copy_asynchronously

_ONE = ir.Vector(axis=0, width=1, run=1)


def widen_scalar_loads(kernel: Kernel, stages_of: Callable[[For], int]) -> None:
    """Only floats: an integer is mostly part of an address, whose load must then run further ahead still."""
    scalars = set[Load]()
    for loop in kernel.find(For):
        loads = [op for op in loop.body.ops if isinstance(op, Load)]
        is_deep = stages_of(loop) > 2 and not is_scheduled(loop) and any(map(has_dot, loop.body.ops))
        if is_deep and any(map(can_copy_asynchronously, loads)):
            scalars.update(filter(_is_copyable_scalar, loads))

    def rule(b: Builder, op: Op) -> Sequence[Value] | None:
        if not isinstance(op, Load) or op not in scalars:
            return None
        given = {name: value for name in op.operand_fields if (value := getattr(op, name)) is not None}
        tile = b(op.changed(vector=_ONE, **{name: b.broadcast(value, (1,)) for name, value in given.items()}))
        return [b(ir.Reshape(tile, ()))]

    if scalars:
        ir.rewrite(kernel.body, rule)


def _is_copyable_scalar(load: Load) -> bool:
    dtype = load.result.dtype
    return not load.result.shape and load.effects == Effect.READS and dtype.is_float and dtype.itemsize >= 4
