"""Swapping a dot's operands, so that the larger one, or the one that threads must handle, is on the left.

    %w = unpack (load ...)                 %w = unpack (load ...)
    %acc = dot %x, %w, %acc         ->     %acc = dot (permute %w), (permute %x), %acc     and %acc is transposed

`wgmma` needs 64 rows. It takes its left operand from registers, but its right one only from shared memory, and there
only 16-bit elements may have either major-ness. Dequantised weights on the right would be written back, and waited for
by every warp.

The choice is made before any guard is assumed: it may change the order of a sum, and every variant must sum alike.
"""

from __future__ import annotations

from functools import cached_property

from headrace.analysis import Alignment, Uses
from headrace.analysis.pressure import Live, register_limit, registers_needed
from headrace.ir import Builder, Dot, Kernel, Remarks, Value
from headrace.optimize.dots.accumulations import free_accumulations
from headrace.optimize.dots.operands import is_loaded, is_read_in_place
from headrace.optimize.dots.transposing import carry_as_multiplied, transpose_accumulation, transposed
from headrace.optimize.dots.units import WARP_ROWS, unit_for, warp_mma_type
from headrace.targets import Target

_RUN_BYTES = 32  # with these to each lane, the lanes of two rows reach all the banks


def swap_operands(kernel: Kernel, target: Target, warps: int, remarks: Remarks) -> bool:
    """Gives whether anything changed."""
    changed = carry_as_multiplied(kernel)
    judge, chosen = _Judge(kernel, target, warps), []
    for accumulation in free_accumulations(kernel, judge.uses):
        reasons = {dot: reason for dot in accumulation.dots if (reason := judge.reason(dot))}
        if len(reasons) == len(accumulation.dots):
            chosen.append(accumulation)
            for dot, reason in reasons.items():
                remarks.done(dot.location, "swapped operands", reason)
                dot.depth_run = judge.depth_run(dot)
    for accumulation in chosen:
        transpose_accumulation(kernel, accumulation)
    return changed or bool(chosen)


class _Judge:
    def __init__(self, kernel: Kernel, target: Target, warps: int) -> None:
        self.kernel, self.uses, self.target, self.warps = kernel, Uses(kernel.body), target, warps

    def reason(self, dot: Dot) -> str | None:
        """Why this dot is better swapped, if it is."""
        has_rows_for_all = dot.b.shape[1] >= WARP_ROWS * self.warps
        if dot.unit or dot.scales or not (has_rows_for_all and is_loaded(dot.a) and self.is_renewed(dot)):
            return None
        if self.depth_run(dot):
            return "each thread unpacks whole words of the right operand" if self.has_registers(dot) else None
        unit = unit_for(dot, self.target, self.warps)
        if not self.could_use_wgmma(dot) or not self.is_in_place(dot.a, depth_axis=1):
            return None
        if self.is_in_place(dot.b, depth_axis=0):
            return None if unit == "wgmma" else f"with {dot.a.shape[0]} rows, only the transposed product can use wgmma"
        if not self.has_registers(dot):
            return None
        if is_loaded(dot.b):
            return "the right operand is not contiguous along the depth, so threads read it as the left one"
        return "the computed operand stays in registers"

    def could_use_wgmma(self, dot: Dot) -> bool:
        """Once it is swapped. A dot of fp8 never changes its unit, since they sum to different precisions."""
        b = Builder()
        swapped = dot.changed(a=transposed(b, dot.b), b=transposed(b, dot.a), acc=transposed(b, dot.acc))
        forms = (swapped, dot) if dot.a.dtype.is_fp8 else (swapped,)
        return all(unit_for(form, self.target, self.warps) == "wgmma" for form in forms)

    def depth_run(self, dot: Dot) -> int | None:
        """With few rows, unpacking is all the work. `mma.sync` lets a thread do that for whole words, as both its
        operands are in registers: which depths a lane holds is then free, as long as they agree."""
        (rows, depth), dtype = dot.a.shape, warp_mma_type(dot, self.target)
        is_unpacked = dtype is not None and dtype.bits == 16 and (dot.a.dtype.is_fp8 or not is_loaded(dot.b))
        most_rows = WARP_ROWS if self.could_use_wgmma(dot) else self.target.tuning.streamed_rows
        if not is_unpacked or rows > most_rows or depth < 32:
            return None
        return min(depth // 4, _RUN_BYTES // dot.a.dtype.itemsize)

    def is_renewed(self, dot: Dot) -> bool:
        """Whether a loop makes the right operand anew for each product."""
        return self.uses.outermost_site(dot, [dot.b]) is dot

    def is_in_place(self, operand: Value, depth_axis: int) -> bool:
        return is_read_in_place(operand, depth_axis, lambda load: self.alignment.vector(load))

    def has_registers(self, dot: Dot) -> bool:
        """For the right operand, beside the accumulators."""
        threads = self.warps * self.target.lanes
        tiles = Live(frozenset([dot.b, *(other.result for other in self.uses.block[dot].find(Dot))]))
        needed = registers_needed(tiles.registers(threads), self.target.tuning.overheads.consumer)
        return needed <= register_limit(threads, self.target)

    @cached_property
    def alignment(self) -> Alignment:
        return Alignment(self.kernel)
