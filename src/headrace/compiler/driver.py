"""Running the passes, lowering and printing; and trying again with less, if the result does not fit the chip."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from headrace import ir, knobs
from headrace._collector import collector_paused
from headrace.analysis.pressure import wgmma_registers
from headrace.backends.amd.machine import Amd
from headrace.backends.nvidia.machine import Nvidia
from headrace.compiler import fitting
from headrace.compiler.forms import require
from headrace.compiler.job import Job
from headrace.compiler.passes import LOWERABLE, PASSES
from headrace.compiler.saved import text_of
from headrace.compiler.step import Pass
from headrace.ir import HeadraceError, InternalError, InvalidIR, Kernel, OutOfResources, Remark
from headrace.ir.plan import Guard, LaunchPlan
from headrace.ir.text import print_kernel
from headrace.lower import Lowering, lower_kernel
from headrace.lower.kernel import Lowered
from headrace.optimize import programs_to_a_cta
from headrace.targets import Options, Target

_MACHINES: dict[str, type[Nvidia | Amd]] = {"cuda": Nvidia, "hip": Amd}
_KEPT = {"simplify": "tile", "schedule": "scheduled", "allot": "expanded"}  # the name of the IR after these phases
_ENDS_OF_PHASES = {step.phase: step for step in PASSES}

Watch = Callable[[str, Job], None]
"""Shown the job after each pass that runs, and after each phase, with its name."""


@dataclass(frozen=True)
class Compilation:
    plan: LaunchPlan
    texts: dict[str, str]  # the kernel at several points on its way, the assembly among them
    remarks: tuple[Remark, ...]
    lowered: Lowered


@collector_paused()
def compile_kernel(
    kernel: Kernel,
    target: Target,
    options: Options,
    refused: frozenset[Guard] = frozenset(),
    watch: Watch | None = None,
) -> Compilation:
    """Compile without assuming any of the guards that launches have `refused`. `kernel` is left as it is."""
    source = kernel.clone()
    source.launch.refused |= refused
    while True:
        try:
            return _attempt(source, target, options, watch)
        except fitting.DoesNotFit as failure:
            source.launch.limits = failure.tighter_limits()


def _attempt(source: Kernel, target: Target, options: Options, watch: Watch | None) -> Compilation:
    job = Job(source.clone(), target, options)
    fitting.report_limits(job)
    checked, texts = knobs.compilation.verify, dict[str, str]()
    done: list[Pass] = []
    running = "emit"
    try:
        for step in PASSES:
            running = step.name
            if step.applies_to(job):
                step.run(job, checked)
                done.append(step)
                _show(watch, step.name, job)
            if step is _ENDS_OF_PHASES[step.phase]:
                _show(watch, step.phase, job)
                if step.phase in _KEPT:
                    texts[_KEPT[step.phase]] = print_kernel(job.kernel)
        running = "emit"
        return emit(job, texts, checked)
    except OutOfResources as error:
        raise fitting.DoesNotFit(job, error) from None
    except Exception as error:
        if not _is_our_fault(error, source):
            raise
        saved = _save_input(Job(source.clone(), target, options), done)
        raise InternalError(running, source.name, f"{type(error).__name__}: {error}", saved) from error


def _show(watch: Watch | None, name: str, job: Job) -> None:
    if watch:
        watch(name, job)


def _is_our_fault(error: Exception, source: Kernel) -> bool:
    """Invalid IR is, unless someone wrote schedules or partitions into the source by hand."""
    if isinstance(error, InvalidIR):
        return all(op.placement is None and op.partition is None for op in source.body.walk())
    return not isinstance(error, HeadraceError)


def _save_input(job: Job, done: Sequence[Pass]) -> str | None:
    """Write what the failing pass was given to a file. It has spoilt that, so the passes before it run again."""
    for step in done:
        step.run(job)
    try:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="headrace-", suffix=".ir", delete=False) as file:
            file.write(text_of(job))
    except OSError:
        return None
    return file.name


def emit(job: Job, texts: dict[str, str], checked: bool = False) -> Compilation:
    """Lower a kernel that has been through the passes, and add its assembly to `texts`."""
    kernel, launch, target = job.kernel, job.kernel.launch, job.target
    if checked:
        require(LOWERABLE, job)
    warps = max((team.next_warp for team in kernel.find(ir.Team)), default=launch.warps)
    machine = _MACHINES[target.vendor](target, replace(job.options, maxnreg=_register_limit(job)))
    cx = Lowering(kernel, machine, target, warps, job.remarks)
    cx.exchange_bytes = launch.limits.exchange_bytes
    lowered = lower_kernel(cx, job.guards, launch.ctas)
    is_light = warps == launch.ctas == 1 and not lowered.shared_bytes and not launch.explicit
    sharers = programs_to_a_cta(kernel, target, job.options, job.remarks) if is_light else 1
    plan = LaunchPlan(
        machine.entry_name(kernel.name),
        tuple(param.dtype.name for param in kernel.params),
        sharers * warps * target.lanes,
        lowered.shared_bytes,
        tuple(sorted(launch.assumed, key=repr)),
        ir.host_tensor_maps(kernel),
        launch.scratch_bytes,
        cluster=2 if launch.mma_pairs else launch.ctas,
        resident=launch.resident if launch.persistent and not launch.stealing else 0,
        speculative=launch.speculative,
        sharers=sharers,
        explicit=launch.explicit,
        prints=machine.prints_of(kernel),
        longest_round=launch.longest_round,
        parts=launch.parts,
        paired_if=launch.paired_if,
    )
    texts[machine.language] = machine.print(lowered.code, plan, job.remarks)
    return Compilation(plan, texts, tuple(job.remarks.entries), lowered)


def _register_limit(job: Job) -> int | None:
    """What the passes have settled on, or else the user's `maxnreg`, raised to what the narrowest wgmma needs."""
    asked = job.options.maxnreg
    if job.kernel.launch.registers:
        return job.kernel.launch.registers
    if asked and any(dot.unit == "wgmma" for dot in job.kernel.find(ir.Dot)):
        return max(asked, wgmma_registers(8, job.target))
    return asked
