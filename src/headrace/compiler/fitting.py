"""What a kernel gives up when it does not fit in shared memory or in TMEM.

There is a fixed order of things to give up, the cheapest first. A failed attempt says how large each buffer is and
when it is live, so the first limits that fit are found by arithmetic, and the next attempt is nearly always the last.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from headrace import ir
from headrace.analysis.depth import slots_with_fewer_stages
from headrace.compiler.job import Job
from headrace.ir import Kernel, Limits, OutOfResources
from headrace.lower.memory.allocate import OutOfSharedMemory
from headrace.optimize import ROLLED_OPERAND, report_shallower
from headrace.pipeline import nvidia
from headrace.thread import Region


class DoesNotFit(Exception):
    """A failed attempt."""

    def __init__(self, job: Job, error: OutOfResources) -> None:
        self.job, self.error = job, error

    def tighter_limits(self) -> Limits:
        """Raises OutOfResources if there is nothing more to give up."""
        error = self.error
        if self.job.kernel.launch.explicit:
            limits = _least_scratch(self.job) if isinstance(error, OutOfSharedMemory) else None
        elif isinstance(error, OutOfSharedMemory):
            limits = _fit_shared_memory(self.job, error)
        else:
            limits = _fit_tmem(self.job.kernel, error.limit) if error.name == nvidia.TENSOR_MEMORY else None
        if limits is None:
            raise OutOfResources(error.required, error.limit, error.name, error.detail) from None
        return limits


def _least_scratch(job: Job) -> Limits | None:
    """An author's buffers stay as they are."""
    tight = Limits(exchange_bytes=job.target.tuning.tight_exchange_bytes)
    return None if job.kernel.launch.limits == tight else tight


def _fit_shared_memory(job: Job, error: OutOfSharedMemory) -> Limits | None:
    kernel, limits = job.kernel, job.kernel.launch.limits
    has_teams = limits.teams and bool(kernel.find(ir.Team))
    least = None
    for least in _smaller_buffers(job, shallowest=2 if has_teams else 1):
        if _would_fit(error, least):
            return least
    # What follows changes which buffers there are, so their sizes tell nothing.
    afresh = replace(limits, stages=Limits.stages, staging_bytes=None, exchange_bytes=Limits.exchange_bytes)
    if has_teams:
        return replace(afresh, teams=False)
    may_have_inferred = any(entry.inferred for entry in ir.host_tensor_maps(kernel)) or kernel.find(ir.BuildTensorMap)
    if limits.inferred_tma and may_have_inferred:
        return replace(afresh, inferred_tma=False)
    if limits.lasting_staging and kernel.find(ir.TmaStore):
        return replace(afresh, lasting_staging=False)
    if limits.cluster and kernel.launch.ctas > 1:
        return Limits(cluster=False)
    return least  # so that the error lists only what is needed with no pipelining


def _smaller_buffers(job: Job, shallowest: int) -> Iterator[Limits]:
    """Depth matters most to speed, so at every depth the scratch memory shrinks first."""
    limits, tuning = job.kernel.launch.limits, job.target.tuning
    slice_bytes, tight = tuning.slice_bytes, tuning.tight_exchange_bytes
    for most in (2 * slice_bytes, slice_bytes):
        staging_bytes = min(most, limits.staging_bytes or most)
        tighter = replace(limits, staging_bytes=staging_bytes, exchange_bytes=tight)
        if tighter != limits:
            yield tighter
    deepest = max((alloc.stages for alloc in job.kernel.find(ir.Alloc)), default=1)
    deepest = min(max(deepest, job.kernel.launch.stages), limits.stages)
    for stages in range(deepest - 1, shallowest - 1, -1):
        yield replace(limits, stages=stages, staging_bytes=None, exchange_bytes=Limits.exchange_bytes)
        for most in (2 * slice_bytes, slice_bytes):
            yield replace(limits, stages=stages, staging_bytes=most, exchange_bytes=tight)


def _would_fit(error: OutOfSharedMemory, limits: Limits) -> bool:
    """Where a size cannot be foreseen, the guess is low: a wasted attempt is better than a needless sacrifice."""

    def size_of(region: Region) -> int:
        alloc = region.allocation
        if alloc is None:
            return min(region.size, limits.exchange_bytes)
        if alloc.purpose == ROLLED_OPERAND:  # there are two
            return min(region.size, limits.exchange_bytes // 2)
        if alloc.purpose == nvidia.STAGING:
            return min(region.size, limits.staging_bytes or region.size)
        if alloc.stages <= limits.stages:
            return region.size
        if limits.stages == 1:
            return 0
        return slots_with_fewer_stages(alloc, limits.stages) * alloc.type.slot_bytes

    return error.bytes_needed(size_of) <= error.limit


def _fit_tmem(kernel: Kernel, columns: int) -> Limits:
    limits, buffers = kernel.launch.limits, [alloc.type for alloc in kernel.find(ir.AllocTmem)]
    has_rings = any(buffer.holds == "accumulator" and (buffer.slots or 1) > 1 for buffer in buffers)
    has_operands = any(buffer.holds == "operand" for buffer in buffers)
    single = replace(limits, tmem_rings=False)
    if limits.tmem_rings and has_rings and nvidia.columns_needed(kernel, single) <= columns:
        return single
    if limits.teams and kernel.find(ir.Team):  # teams keep all their buffers for the whole kernel
        return replace(single, teams=False)
    bare = replace(single, tmem_operands=False)
    if limits.tmem_operands and has_operands and nvidia.columns_needed(kernel, bare) <= columns:
        return bare
    return replace(bare, tmem=False)


def report_limits(job: Job) -> None:
    """Leave a remark for each thing that was given up."""
    kernel, limits, remarks = job.kernel, job.kernel.launch.limits, job.remarks
    if limits.exchange_bytes < Limits.exchange_bytes:
        remarks.missed(kernel.location, "room for scratch", "stores and changes of layout may go in several rounds")
    if not limits.teams:
        reason = "the teams' buffers, which last for the whole kernel, do not fit"
        remarks.missed(kernel.location, "warp specialisation", reason, "smaller tiles leave room for them")
    if not limits.tmem_rings:
        instead = "each accumulator has one buffer"
        if not limits.tmem:
            instead = "the accumulators are kept in registers"
        elif not limits.tmem_operands:
            instead += ", and A operands are in shared memory"
        remarks.missed(kernel.location, "room in tensor memory", instead, "smaller tiles need fewer columns")
    if not limits.inferred_tma:
        remarks.missed(kernel.location, "TMA copies of pointers", "their buffers do not fit in shared memory")
    if not limits.lasting_staging:
        reason = "each TMA store is waited for at once, so that other tiles can have its buffer"
        remarks.missed(kernel.location, "room for staging", reason, "smaller tiles leave room for both")
    if not limits.cluster:
        remarks.missed(kernel.location, "cluster", "what its CTAs would exchange does not fit in shared memory")
    deepest = max([job.options.num_stages, *(loop.num_stages or 1 for loop in kernel.find(ir.For))])
    if limits.stages < deepest:
        report_shallower(kernel, deepest, limits.stages, remarks)
