"""`headrace opt`: run chosen passes on tile IR text."""

from __future__ import annotations

import sys
from pathlib import Path

from headrace.compiler.driver import emit
from headrace.compiler.job import Job
from headrace.compiler.passes import PASSES
from headrace.ir import For, HeadraceError
from headrace.ir.text import parse_kernel, print_kernel
from headrace.ir.verify import verify
from headrace.pipeline.body import is_scheduled, name_yields, verify_schedule
from headrace.targets import Options, target_named

_STEPS = [*PASSES, "emit"]


def main(file: str, passes: str, target: str, num_warps: int, num_stages: int, locations: bool) -> int:
    chosen = [name for span in passes.split(",") if span for name in _span(span.strip())]
    if "emit" in chosen[:-1]:
        raise HeadraceError("emit gives assembly, so it must come last")
    if num_warps < 1 or num_warps & (num_warps - 1):
        raise HeadraceError(f"--num-warps must be a power of 2, but is {num_warps}")
    try:
        text = sys.stdin.read() if file == "-" else Path(file).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise HeadraceError(f"cannot read {file}: {error}") from None
    job = Job(parse_kernel(text), target_named(target), Options(num_warps=num_warps, num_stages=num_stages))
    verify(job.kernel)
    for loop in filter(is_scheduled, job.kernel.clone().find(For)):  # One written by hand may well be impossible.
        name_yields(loop)
        verify_schedule(loop)
    assembly = None
    for name in chosen:
        try:
            if name == "emit":
                assembly = emit(job, {}).texts[job.target.language]
            else:
                PASSES[name](job)
                verify(job.kernel)
        except HeadraceError as error:
            raise HeadraceError(f"in {name}: {error}") from None
        except Exception as error:
            order = f"does this IR lack an earlier pass? They are, in order: {', '.join(_STEPS)}"
            raise HeadraceError(f"{name} failed with {error!r}: {order}") from None
    print((assembly or print_kernel(job.kernel, locations=locations)).rstrip())
    for remark in job.remarks.entries:
        print(remark, file=sys.stderr)
    return 0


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
