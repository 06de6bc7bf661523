"""Letting a tf32 `mma.sync` take another dot's result as its left operand, where that lies.

    %s = dot %q, %k                        %s = dot %q, %k
    %o = dot (exp %s), %v, tf32     ->     %o = dot (exp %s), %v, tf32, depth_run=2

A lane's results are pairs of neighbouring columns. Of an operand it usually holds a word's worth of neighbours, which
for tf32 is one. But which depths it holds is free, as long as both operands agree, so the shuffles can go.
"""

from __future__ import annotations

from headrace import ir
from headrace.analysis import Uses
from headrace.ir import Dot, Kernel, Remarks, Value
from headrace.optimize.dots.units import WARP_ROWS

_RESULT_RUN = 2


def chain_dots(kernel: Kernel, warps: int, remarks: Remarks) -> None:
    """Only where each warp has whole rows: otherwise the operand goes through shared memory in any case."""
    dots = [dot for dot in kernel.find(Dot) if dot.unit == "mma_sync" and dot.a.dtype is ir.F32]
    if not dots:
        return
    uses = Uses(kernel.body)
    for dot in dots:
        has_whole_rows = len(dot.a.shape) == 2 and dot.a.shape[0] >= WARP_ROWS * warps
        if has_whole_rows and _follows_a_dot(dot.a, uses):
            dot.depth_run = _RESULT_RUN
            remarks.done(dot.location, "chained dot", "it takes another dot's result from the registers that have it")


def _follows_a_dot(operand: Value, uses: Uses) -> bool:
    """Whether it is computed element by element from a result of the tensor cores, and so has that layout."""
    origins = uses.origins(operand, lambda op: isinstance(op, ir.Elementwise))
    return any(isinstance(op, Dot) and op.unit != "fma" for op in origins)
