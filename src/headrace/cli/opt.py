"""`headrace opt`: run chosen passes on tile IR text."""

from __future__ import annotations

import sys
from pathlib import Path

from headrace._version import release
from headrace.compiler.driver import emit
from headrace.compiler.job import Job
from headrace.compiler.passes import PASSES
from headrace.explain.dump import HEADER
from headrace.ir import For, HeadraceError
from headrace.ir.text import parse_kernel, print_kernel
from headrace.ir.verify import verify
from headrace.pipeline.body import is_scheduled, name_yields, verify_schedule
from headrace.runtime.options import LaunchOptions
from headrace.targets import TARGETS

_STEPS = [*PASSES, "emit"]


def main(
    file: str, passes: str, target: str | None, num_warps: int | None, num_stages: int | None, locations: bool
) -> int:
    chosen = [name for span in passes.split(",") if span.strip() for name in _span(span.strip())]
    if "emit" in chosen[:-1]:
        raise HeadraceError("emit gives assembly, so it must come last")
    try:
        text = (sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()).decode("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise HeadraceError(f"cannot read {file}: {error}") from None
    job = _job(text, target, num_warps, num_stages)
    assembly = None
    for name in chosen:
        assembly = _run(name, job)
    print((assembly or print_kernel(job.kernel, locations=locations)).rstrip())
    for remark in job.remarks.entries:
        print(remark, file=sys.stderr)
    return 0


def _job(text: str, target: str | None, num_warps: int | None, num_stages: int | None) -> Job:
    """What the flags leave open comes from the header of a dumped file."""
    header = HEADER.match(text)
    writer, chip, warps, stages = header.groups() if header else (release, "sm_90", "4", "3")
    if writer != release:
        print(f"headrace: this IR is from release {writer}, and may mean otherwise to {release}", file=sys.stderr)
    if (chip := target or chip) not in TARGETS:
        raise HeadraceError(f"there is no target {chip!r}: choose one with --target")
    given = {
        "num_warps": int(warps) if num_warps is None else num_warps,
        "num_stages": int(stages) if num_stages is None else num_stages,
    }
    job = Job(parse_kernel(text), TARGETS[chip], LaunchOptions.parse(given))
    verify(job.kernel)
    for loop in filter(is_scheduled, job.kernel.clone().find(For)):  # One written by hand may well be impossible.
        name_yields(loop)
        verify_schedule(loop)
    return job


def _run(name: str, job: Job) -> str | None:
    """The assembly, if this step makes it."""
    try:
        if name == "emit":
            return emit(job, {}).texts[job.target.language]
        PASSES[name](job)
        verify(job.kernel)
    except HeadraceError as error:
        raise HeadraceError(f"in {name}: {error}") from None
    except Exception as error:
        order = f"does this IR lack an earlier pass? They are, in order: {', '.join(_STEPS)}"
        raise HeadraceError(f"{name} failed with {error!r}: {order}") from None
    return None


def _span(text: str) -> list[str]:
    """One pass, or all from one to another: "expand", "schedule..expand", "rings..", "..select"."""
    first, dots, last = text.partition("..")
    ends = (first or _STEPS[0], last or _STEPS[-2]) if dots else (first, first)
    for name in ends:
        if name not in _STEPS:
            raise HeadraceError(f"there is no pass {name!r}; they are, in order: {', '.join(_STEPS)}")
    if not (names := _STEPS[_STEPS.index(ends[0]) : _STEPS.index(ends[1]) + 1]):
        raise HeadraceError(f"{ends[0]} comes after {ends[1]}")
    return names
