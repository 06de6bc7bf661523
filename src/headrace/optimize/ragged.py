"""Finding rows of narrow elements that are contiguous but not aligned, and can be read in 16-byte pieces anyway."""

from __future__ import annotations

from dataclasses import replace

from headrace import ir
from headrace.ir import I32, Effect, For, Kernel, Remarks, Value
from headrace.optimize.folding import is_splat

_PIECE = 16  # bytes


def widen_ragged_loads(kernel: Kernel, threads: int, remarks: Remarks) -> None:
    """Runs once loops have their schedules. A loop that stores is left alone: its stores would want another layout."""
    for loop in kernel.find(For):
        if any(op.placement or op.effects & Effect.WRITES or isinstance(op, ir.Dot) for op in loop.body.walk()):
            continue
        for op in loop.body.ops:
            if isinstance(op, ir.Load) and op.vector and op.effects == Effect.READS and _is_prefix(op.mask):
                (size,), itemsize = op.result.shape, op.result.dtype.itemsize
                if op.vector.width * itemsize < 4 and op.vector.run == size and size * itemsize >= _PIECE * threads:
                    op.ragged, op.vector = True, replace(op.vector, width=_PIECE // itemsize)
                    remarks.done(op.location, "16-byte access", "aligned pieces are loaded, and shifted into place")


def _is_prefix(mask: Value | None) -> bool:
    """Whether `mask` is `first + arange < bound`."""
    match mask and mask.op:
        case ir.Compare(predicate="lt", left=indices, right=bound) if indices.dtype is I32 and is_splat(bound):
            terms = indices.op.operands if isinstance(indices.op, ir.Binary) and indices.op.kind == "add" else [indices]
            return [type(term.op) for term in terms if not is_splat(term)] == [ir.Arange]
    return False
