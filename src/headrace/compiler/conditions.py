"""When a pass applies: the `when` column of the table of passes."""

from __future__ import annotations

from headrace import ir
from headrace.compiler.job import Job
from headrace.pipeline import nvidia
from headrace.targets import WIDEST_ACCESS


def on_nvidia(job: Job) -> bool:
    return job.target.vendor == "cuda"


def on_amd(job: Job) -> bool:
    return job.target.vendor == "hip"


def has_tma(job: Job) -> bool:
    return job.target.tma


def can_copy(job: Job) -> bool:
    return on_nvidia(job) and job.target.async_copy


def copies_for_itself(job: Job) -> bool:
    return can_copy(job) and without_teams(job)


def has_dies(job: Job) -> bool:
    return job.target.dies > 1


def has_prefetch(job: Job) -> bool:
    return job.target.cache_prefetch


def has_wide_accesses(job: Job) -> bool:
    return job.target.widest_access > WIDEST_ACCESS


def may_infer_tma(job: Job) -> bool:
    return job.target.tma and job.kernel.launch.limits.inferred_tma


def one_cta(job: Job) -> bool:
    return job.kernel.launch.ctas == 1


def several_ctas(job: Job) -> bool:
    return not one_cta(job)


def may_recount(job: Job) -> bool:
    """With no guards, someone else launches the code, and with the counts that were given."""
    return on_nvidia(job) and job.options.guards and not job.options.maxnreg and one_cta(job)


def may_redepth(job: Job) -> bool:
    return may_recount(job) and has_wgmma(job) and whole(job)


def may_specialize(job: Job) -> bool:
    launch = job.kernel.launch
    return job.target.tma and launch.limits.teams and launch.wants_producer and one_cta(job)


def cannot_specialize(job: Job) -> bool:
    return not may_specialize(job)


def partitioned(job: Job) -> bool:
    return job.target.tma and nvidia.is_partitioned(job.kernel)


def whole(job: Job) -> bool:
    return not partitioned(job)


def persistent(job: Job) -> bool:
    """Whether CTAs take the programs in turn, and so all keep in step."""
    launch = job.kernel.launch
    return launch.persistent and not launch.stealing and not launch.longest_round


def one_program_each(job: Job) -> bool:
    """Of a kernel with teams, whose CTAs are few enough for their order to matter."""
    return partitioned(job) and not job.kernel.launch.persistent


def stealing(job: Job) -> bool:
    return job.kernel.launch.stealing


def may_pair(job: Job) -> bool:
    return persistent(job) and tmem_teams(job)


def has_pairs(job: Job) -> bool:
    return job.kernel.launch.mma_pairs


def may_multicast(job: Job) -> bool:
    return job.target.tma_multicast and persistent(job)


def ping_pong(job: Job) -> bool:
    return job.kernel.launch.ping_pong


def uses_tmem(job: Job) -> bool:
    ops = job.kernel.body.walk() if job.target.tmem_columns else ()
    return any(isinstance(op, ir.Mma) or (isinstance(op, ir.Dot) and op.unit == "tcgen05") for op in ops)


def allocates_tmem(job: Job) -> bool:
    return bool(job.target.tmem_columns and job.kernel.find(ir.AllocTmem))


def tmem_teams(job: Job) -> bool:
    return uses_tmem(job) and partitioned(job)


def tmem_whole(job: Job) -> bool:
    return uses_tmem(job) and not has_teams(job)


def has_wgmma(job: Job) -> bool:
    return job.target.wgmma and bool(job.kernel.find(ir.Dot))


def sums_in_registers(job: Job) -> bool:
    return on_nvidia(job) and not job.target.tmem_columns and bool(job.kernel.find(ir.Dot))


def without_teams(job: Job) -> bool:
    return not has_teams(job)


def has_forks(job: Job) -> bool:
    return bool(job.kernel.find(ir.Fork))


def has_teams(job: Job) -> bool:
    return any(isinstance(op, ir.Team) for op in job.kernel.body.ops)
