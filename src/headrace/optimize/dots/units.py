"""Which hardware runs each dot that is left, and how many warps their accumulators need."""

from __future__ import annotations

from collections.abc import Sequence

from headrace import ir
from headrace.analysis import Aspect, observer_of
from headrace.analysis.pressure import Live, Pressure, wgmma_registers, widest_wgmma, would_spill
from headrace.ir import Builder, Dot, Kernel, Op, Remarks, Value
from headrace.targets import WARPGROUP, Target

WARP_ROWS = 16  # of a left operand and of a result, for each warp of one instruction


def choose_warps(kernel: Kernel, warps: int, target: Target, remarks: Remarks) -> None:
    """Keep the warps that were asked for, unless the accumulators would not fit in their registers."""
    if warps > target.max_warps:
        remarks.done(kernel.location, "fewer warps", f"{target.max_warps}, the most that {target.name} allows")
        kernel.launch.warps = target.max_warps
        return
    asked = warps
    at_dots = Pressure(kernel.body).peak(at=Dot).computed if kernel.find(Dot) else Live()
    while warps < 2 * WARPGROUP and would_spill(at_dots.registers(threads := warps * target.lanes), threads, target):
        warps *= 2
    if warps != asked and (observer := observer_of(kernel, Aspect.THREADS | Aspect.RESIDENCY)):
        remarks.missed(observer.location, "more warps", observer.reason, f"with num_warps={warps} the accumulators fit")
        return
    if warps != asked:
        remarks.done(kernel.location, "more warps", f"{warps} in place of {asked}, so that the accumulators fit")
    kernel.launch.warps = warps


def choose_dot_units(kernel: Kernel, target: Target, warps: int, remarks: Remarks) -> None:
    """Give each dot its `unit`, widening the operands that the unit cannot take."""

    def rule(b: Builder, op: Op) -> Sequence[Value] | None:
        if not isinstance(op, Dot) or op.unit:
            return None
        obstacle = _wgmma_obstacle(op, target, warps)
        dtype = warp_mma_type(op, target) if obstacle else tensor_core_type(op, native_fp8=True)
        if dtype is None:
            remarks.missed(op.location, "tensor cores", f"they cannot multiply {op.a.dtype} exactly at this size")
        elif obstacle and target.wgmma:
            remarks.missed(op.location, "wgmma", obstacle)
        run = op.imprecise_run if op.a.dtype.is_fp8 and dtype is op.a.dtype and not obstacle else None
        return [in_type(b, op, dtype, unit=unit_for(op, target, warps), imprecise_run=run)]

    ir.rewrite(kernel.body, rule)


def unit_for(dot: Dot, target: Target, warps: int) -> str:
    if _wgmma_obstacle(dot, target, warps):
        return "mma_sync" if warp_mma_type(dot, target) else "fma"
    return "wgmma" if tensor_core_type(dot, native_fp8=True) else "fma"


def wide_accumulator(b: Builder, dot: Dot) -> Value:
    """Every unit sums in 32 bits or more."""
    return b.cast(dot.acc, ir.F32) if dot.acc.dtype.bits == 16 else dot.acc


def in_type(b: Builder, dot: Dot, dtype: ir.DType | None, **fields: object) -> Value:
    """The result of `dot`, with these fields changed, and its operands in `dtype` or else in its accumulator's type."""
    acc = wide_accumulator(b, dot)
    left, right = (value if dtype is dot.a.dtype else b.cast(value, dtype or acc.dtype) for value in (dot.a, dot.b))
    return b.cast(b(dot.changed(a=left, b=right, acc=acc, **fields)), dot.acc.dtype)


def tensor_core_type(dot: Dot, native_fp8: bool) -> ir.DType | None:
    """The type in which tensor cores take the operands of `dot`."""
    dtype = dot.a.dtype
    if dtype.is_fp8 and not (native_fp8 and {dtype, dot.b.dtype} <= {ir.E4M3, ir.E5M2}):
        dtype = ir.F16
    native = dtype.bits == 8 or dtype in (ir.F16, ir.BF16) or (dtype is ir.F32 and dot.tf32)
    return dtype if native and dot.acc.dtype.bits <= 32 and dot.a.shape[-1] * dtype.itemsize >= 32 else None


def warp_mma_type(dot: Dot, target: Target) -> ir.DType | None:
    """The same for `mma.sync`. Operands that it cannot take as 8-bit floats are widened."""
    types = tensor_core_type(dot, native_fp8=True), tensor_core_type(dot, native_fp8=False)
    return next((dtype for dtype in types if dtype and dtype.name in target.warp_mma_types), None)


def shape_obstacle(dot: Dot | ir.ScaledDot) -> str | None:
    """What every instruction that a whole warpgroup issues asks of a dot."""
    if len(dot.acc.shape) > 2:
        return "the dot is batched"
    if dot.acc.shape[0] < 64 or dot.acc.shape[1] < 16 or dot.a.shape[1] * dot.a.dtype.itemsize < 32:
        return f"it needs 64 rows, 16 columns and 32 bytes of depth, not {list(dot.a.shape)} by {list(dot.b.shape)}"
    return None


def _wgmma_obstacle(dot: Dot, target: Target, warps: int) -> str | None:
    if not target.wgmma:
        return f"{target.name} has none"
    if warps % WARPGROUP:
        return f"it needs four warps or more, and there are {warps}"
    if obstacle := shape_obstacle(dot):
        return obstacle
    if dot.depth_run:
        return "with so few rows, mma.sync is quicker: it lets each thread unpack whole words"
    if wgmma_registers(widest_wgmma(dot, warps), target) > target.registers // (warps * target.lanes):
        return f"with {warps} warps, a thread has too few registers for one instruction's accumulators"
    return None
