"""Break the synchronisation of compiled kernels, one place at a time, and see whether the simulator notices.

    python tools/mutate.py                              the workloads and the hard loops, for sm_90 and sm_80
    python tools/mutate.py -k attention --variants sm_90 --show

A mutant lacks one barrier, wait or fence, waits for one group fewer, or has one ring a slot shorter. It is *caught* if
the simulator reports a fault, or the results change, in any launch of its kernel. It is *idle*, and not counted, if it
cannot differ from the original: no launch runs the instruction, or it is a wait that never has anything to complete.
Any other survivor is needless synchronisation, or is needed only for other inputs, or shows a gap in the simulator.
"""

from __future__ import annotations

import argparse
import ctypes
import dataclasses
import importlib
import os
import random
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import headrace
from headrace import compiler, ir, pipeline, simulate
from headrace.simulate.engine.queues import GroupQueue
from headrace.simulate.ptx.decoder import Decoder

ROOT = Path(__file__).resolve().parents[1]
MODULES = ["workload", "hard_loops", "gemm", "attention", "recurrent", "streaming"]
VARIANTS = {  # a target, and the options that are off
    "sm_90": ("sm_90", ""),
    "sm_90-unspecialised": ("sm_90", "specialize"),
    "sm_90-pointers": ("sm_90", "infer_boxes,persistent"),
    "sm_90-plain": ("sm_90", "infer_boxes,persistent,specialize,overlap_dots"),
    "sm_80": ("sm_80", ""),
    "sm_100": ("sm_100", ""),
    "sm_100-unspecialised": ("sm_100", "specialize"),
    "sm_100-pointers": ("sm_100", "infer_boxes,specialize"),
}
SYNCHRONIZING = re.compile(
    r"(?<![\w.])(?:bar\.|barrier\.|fence\.|membar\.|wgmma\.(?:fence|wait)|cp\.async\.(?:bulk\.)?wait"
    r"|mbarrier\.t\w+_wait|tcgen05\.(?:fence|wait|commit))[^;]*;"
)
LOOPED_EXTENT = {"gemm/experts": 3, "gemm": 2, "attention": 1, "recurrent": 1}  # which of a workload's sizes
CHECKS = simulate.Checks(step_limit=1_000_000)
THOROUGH = dataclasses.replace(CHECKS, global_warp_races=True)


@dataclasses.dataclass
class Mutant:
    case: str
    kind: str
    ptx: str
    place: str
    line: int = 0
    outcome: str = "idle"


def textual_mutants(case: str, ptx: str) -> Iterator[Mutant]:
    for match in SYNCHRONIZING.finditer(ptx):
        opcode, *operands = re.split(r"[\s,]+", match[0][:-1].strip())
        before, after = ptx[: match.start()], ptx[match.end() :]
        line = before.count("\n") + 1
        place = f"line {line}: {match[0]}"
        name = re.sub(r"\.(aligned|parity|shared::cta|b64|gpu)|(?<=wait_group)\.sync|(?<=fence)\.sync", "", opcode)
        nothing = f"setp.eq.u32 {operands[0]}, 0, 0;" if opcode.startswith("mbarrier") else "nanosleep.u32 0;"
        yield Mutant(case, f"delete {name}", before + nothing + after, place, line)
        if "wait_group" in opcode:
            yield Mutant(case, f"loosen {name}", f"{before}{opcode} {int(operands[0]) + 1};{after}", place, line)


def rings_of(kernel: ir.Kernel) -> list[list[ir.Op]]:
    """The counters, buffers and signals of each ring of two slots or more. Those that an op uses together are one."""
    rings: list[dict[ir.Op, None]] = []
    for op in kernel.body.walk():
        makers = [value.op.counter.op if isinstance(value.op, ir.Advance) else value.op for value in op.operands]
        ring = dict.fromkeys(maker for maker in makers if isinstance(maker, ir.Counter | ir.Alloc | ir.AllocSignals))
        if any(isinstance(member, ir.Counter) and member.slots > 1 for member in ring):
            joined = [other for other in rings if other.keys() & ring.keys()]
            rings = [other for other in rings if other not in joined]
            rings.append({member: None for part in (*joined, ring) for member in part})
    return [list(ring) for ring in rings]


def ring_mutants(case: str, compile_again: Callable[[], str]) -> Iterator[Mutant]:
    expand, labels = pipeline.expand_loops, []

    def shrink(number: int, kernel: ir.Kernel, **options: Any) -> None:
        labels.clear()
        for position, ring in enumerate(rings_of(kernel)):
            counters = [member for member in ring if isinstance(member, ir.Counter)]
            between_teams = any(getattr(member, "signalled", False) for member in ring)
            labels.append(("shrink channel" if between_teams else "shrink ring", f"of {counters[0].slots} slots"))
            for counter in counters if position == number else ():
                counter.slots -= 1
        expand(kernel, **options)

    for number in range(sys.maxsize):
        with mock.patch.object(pipeline, "expand_loops", partial(shrink, number)):
            ptx = compile_again()
        if number >= len(labels):
            return
        yield Mutant(case, labels[number][0], ptx, f"number {number}, {labels[number][1]}")


@contextmanager
def busy_lines() -> Iterator[set[int]]:
    """Collects the lines that run, less those of the counted waits that complete nothing."""
    lines, running = {0}, [0]
    emit, wait = Decoder.emit, GroupQueue.wait

    def emit_watched(decoder: Decoder, run: Callable, statement: Any, usage: Any) -> object:
        def watched(*arguments: object) -> object:
            running[0] = statement.line
            if not statement.mnemonic.partition(".wait_")[2].startswith(("group", "all")):
                lines.add(statement.line)
            return run(*arguments)

        return emit(decoder, watched, statement, usage)

    def wait_watched(queue: GroupQueue, *arguments: Any) -> None:
        before = [operation.lanes for operation in queue.pending]
        wait(queue, *arguments)
        if before != [operation.lanes for operation in queue.pending]:
            lines.add(running[0])

    with mock.patch.object(Decoder, "emit", emit_watched), mock.patch.object(GroupQueue, "wait", wait_watched):
        yield lines


class Trial:
    """Stands between the runtime and the compiler and simulator, and repeats each launch with each living mutant."""

    def __init__(self, keep: Callable[[Mutant], bool]) -> None:
        self.case, self.keep = "", keep
        self.mutants: dict[str, list[Mutant]] = {}  # by the text of the original
        self._compile, self._load = compiler.compile_kernel, simulate.load

    def compile_kernel(self, *arguments: object, **keywords: object) -> compiler.Compilation:
        compilation = self._compile(*arguments, **keywords)
        if (ptx := compilation.texts["ptx"]) not in self.mutants:
            rings = ring_mutants(self.case, lambda: self._compile(*arguments, **keywords).texts["ptx"])
            self.mutants[ptx] = list(filter(self.keep, [*textual_mutants(self.case, ptx), *rings]))
        return compilation

    def load(self, ptx: str) -> mock.Mock:
        return mock.Mock(launch=partial(self._launch, ptx))

    def _launch(self, ptx: str, grid: tuple, params: list, memory: list, **options: object) -> None:
        def contents() -> list[bytes]:
            return [ctypes.string_at(region.address, region.size) for region in memory]

        def fill(saved: list[bytes]) -> None:
            for region, data in zip(memory, saved, strict=True):
                ctypes.memmove(region.address, data, region.size)

        def run(text: str, checks: simulate.Checks) -> list[bytes]:
            fill(initial)
            self._load(text).launch(grid, params, memory, **options, checks=checks)
            return contents()

        def judge(mutant: Mutant) -> str:
            try:
                same = run(mutant.ptx, THOROUGH if "delete bar" in mutant.kind else CHECKS) == right
            except (simulate.PtxSyntaxError, simulate.LaunchError):
                raise
            except simulate.SimulationError:
                return "reported"
            return "survived" if same else "wrong"

        if all(mutant.outcome in ("reported", "wrong") for mutant in self.mutants[ptx]):
            self._load(ptx).launch(grid, params, memory, **options, checks=CHECKS)
            return
        initial = contents()
        with busy_lines() as busy:
            right = run(ptx, THOROUGH)
        for mutant in self.mutants[ptx]:
            if mutant.outcome in ("idle", "survived") and mutant.line in busy:
                mutant.outcome = judge(mutant)
        fill(right)


def cases(stage_counts: list[int]) -> Iterator[tuple[str, Callable[[], object]]]:
    import torch

    for name in MODULES:  # afresh, since a kernel remembers what it was compiled to
        sys.modules.pop(name, None)
    workload, loops, *_ = [importlib.import_module(name) for name in MODULES]
    loops.allow_device_descriptors("cpu")

    def run_workload(one: workload.Workload) -> None:
        """Also with longer loops than its small size has, so that rings go round."""
        looped = next((axis for name, axis in LOOPED_EXTENT.items() if one.name.startswith(name)), None)
        for size in one.small, [3 * extent if axis == looped else extent for axis, extent in enumerate(one.small)]:
            torch.manual_seed(0)
            one.build("cpu", *size).run(**one.configs[0])

    yield from ((one.name, partial(run_workload, one)) for one in workload.REGISTRY)
    for name, case in vars(loops).items():
        for stages in stage_counts if name.startswith("case_") else ():
            yield f"loops/{name.removeprefix('case_')} {stages} stages", partial(case, "cpu", stages)


def report(mutants: list[Mutant], show: bool) -> float:
    """Prints the table and the survivors. Returns the share that was caught."""
    columns = ["reported", "wrong", "survived", "idle"]
    print(f"{'mutation':48}" + "".join(f"{name:>10}" for name in columns))
    for kind in [*sorted({mutant.kind for mutant in mutants}), "all"]:
        counts = Counter(mutant.outcome for mutant in mutants if kind in (mutant.kind, "all"))
        print(f"{kind:48}" + "".join(f"{counts[name]:10}" for name in columns))
    for mutant in (mutant for mutant in mutants if show and mutant.outcome == "survived"):
        print(f"{mutant.case}: {mutant.kind}, {mutant.place}")
    caught = counts["reported"] + counts["wrong"]
    print(f"caught {caught} of {caught + counts['survived']}")
    return caught / max(caught + counts["survived"], 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-k", nargs="+", default=[""], help="only cases whose names hold one of these")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--stages", nargs="+", type=int, default=[3], help="of the hard loops")
    parser.add_argument("--kinds", nargs="+", default=[""], help="only mutations whose names hold one of these")
    parser.add_argument("--share", type=float, default=1.0, help="try only this share of the mutants")
    parser.add_argument("--seed", type=int, default=0, help="picks that share")
    parser.add_argument("--show", action="store_true", help="list the survivors")
    parser.add_argument("--save", type=Path, help="a folder for the PTX of each kernel that has survivors")
    args = parser.parse_args()
    headrace.install()
    sys.path[:0] = [str(ROOT / "benchmarks"), str(ROOT / "tests" / "support")]
    chance = random.Random(args.seed)
    trial = Trial(lambda mutant: any(word in mutant.kind for word in args.kinds) and chance.random() < args.share)
    with ExitStack() as stack:
        os.environ["HEADRACE_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(mock.patch.object(compiler, "compile_kernel", trial.compile_kernel))
        stack.enter_context(mock.patch.object(simulate, "load", trial.load))
        for variant in args.variants:
            os.environ["HEADRACE_TARGET"], os.environ["HEADRACE_DISABLE"] = VARIANTS[variant]
            for name, run in cases(args.stages):
                if any(word in name for word in args.k):
                    trial.case = f"{variant} {name}"
                    run()
                    print(trial.case, "is done", file=sys.stderr)
    for number, (ptx, mutants) in enumerate(trial.mutants.items() if args.save else ()):
        if any(mutant.outcome == "survived" for mutant in mutants):
            args.save.mkdir(exist_ok=True)
            (args.save / f"{re.sub(r'[^a-z0-9]+', '_', mutants[0].case)}_{number}.ptx").write_text(ptx)
    return int(report([mutant for mutants in trial.mutants.values() for mutant in mutants], args.show) < 0.95)


if __name__ == "__main__":
    sys.exit(main())
