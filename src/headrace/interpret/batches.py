"""Running several programs in step, so that each call of NumPy does the work of all. A GPU might run them so too.

A value that differs between the programs of a batch is held with one more axis, which comes first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace import ir
from headrace.interpret.ramps import Ramp, dense

_ELEMENTS = 1 << 16  # in the largest value of a batch, so that a few fit in a core's cache

_IN_STEP = (
    *(ir.Binary, ir.Unary, ir.Fma, ir.Compare, ir.Select, ir.Cast, ir.Bitcast, ir.Offset, ir.Extern),
    *(ir.Constant, ir.ProgramId, ir.NumPrograms, ir.Arange, ir.Broadcast, ir.Reshape, ir.Permute, ir.Join, ir.Split),
    *(ir.Gather, ir.ScaledDot, ir.For, ir.If, ir.Copy, ir.Hint, ir.Promise, ir.Assert, ir.Barrier),
    *(ir.Load, ir.Store, ir.Atomic, ir.StoreBox),
)


def size_for(kernel: ir.Kernel) -> int:
    """How many programs to run at once. Those that may wait for others, or that print, run alone."""
    ops = list(kernel.body.walk())
    if not all(map(_runs_in_step, ops)):
        return 1
    return max(_ELEMENTS // max((math.prod(value.shape) for op in ops for value in op.results), default=1), 1)


def _runs_in_step(op: ir.Op) -> bool:
    match op:
        case ir.Reduce() | ir.Scan():
            return all(map(takes_arrays, op.combine.walk())) and set(op.inputs()) == set(op.sources)
        case ir.InlineAsm():
            return op.pure and ir.is_plain(op) and bool(op.args)
        case ir.Dot():
            return op.accumulate is None
        case ir.LoadBox():
            return op.when is None and not op.later
    return isinstance(op, _IN_STEP)


def takes_arrays(op: ir.Op) -> bool:
    """Whether an op on scalars can be given arrays of any shape in their place."""
    simple = isinstance(op, ir.Elementwise | ir.If | ir.Constant | ir.Copy) and not isinstance(op, ir.Map)
    return simple and not op.effects and not any(result.shape for result in op.results)


def taken(held: Any, rank: int, chosen: Any) -> Any:
    """A value of this rank, for only some programs of the batch, or for one."""
    if held.__class__ is Ramp:
        return Ramp(taken(held.start, rank, chosen), held.steps, held.sides)
    return held[chosen] if held.ndim > rank else held


def merged(parts: Sequence[tuple[np.ndarray, Any]], shape: ir.Shape) -> np.ndarray:
    """One value for the whole batch, from those for its parts."""
    whole = np.empty((sum(len(chosen) for chosen, _ in parts), *shape), dense(parts[0][1]).dtype)
    for chosen, held in parts:
        whole[chosen] = dense(held)
    return whole
