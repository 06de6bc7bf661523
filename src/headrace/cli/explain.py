"""`headrace explain`: run a program, then report on each kernel that it compiled."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path

from rich.console import Console

from headrace.cli import run
from headrace.explain import Explanation, Report
from headrace.ir import HeadraceError
from headrace.runtime import kernel, knobs
from headrace.targets import Target, target_named


def main(program: list[str], html: Path | None, json: bool, target: str | None) -> int:
    if not program:
        raise HeadraceError("explain needs a program to run: headrace explain script.py [argument ...]")
    if target:
        knobs.runtime.target = target
    made = kernel.made = list[kernel.CompiledKernel]()
    try:
        with contextlib.redirect_stdout(sys.stderr) if json else contextlib.nullcontext():
            status = run.main(program)
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
        if isinstance(ending.code, str):
            print(ending.code, file=sys.stderr)
    finally:
        kernel.made = None

    kernels: dict[str, kernel.CompiledKernel] = {}
    for each in made:
        if not each.is_twin:
            kernels.setdefault(each.hash, each)
    chip = target_named(target) if target else None
    explanation = Explanation(report for each in kernels.values() for report in _reports(each, chip))
    if json:
        print(explanation.json())
    elif explanation.reports and not html:
        Console(highlight=False).print(explanation)
    if not kernels:
        print("headrace explain: the program compiled no kernel", file=sys.stderr)
    elif html:
        try:
            html.write_text(explanation.html(), encoding="utf-8")
        except OSError as error:
            raise HeadraceError(f"cannot write the page: {error}") from None
        print(f"Wrote {html}", file=sys.stderr)
    return status


def _reports(compiled: kernel.CompiledKernel, chip: Target | None) -> list[Report]:
    """A kernel that ran on a GPU of another kind is compiled again, for `chip`."""
    if chip and compiled.target.name != chip.name:
        compiled = kernel.CompiledKernel(compiled.src, chip, compiled.options)
    try:
        return compiled.explain().reports
    except HeadraceError as error:  # Such as a configuration that an autotuner passed over.
        print(f"headrace explain: {compiled.src.name} does not compile: {error}", file=sys.stderr)
        return []
