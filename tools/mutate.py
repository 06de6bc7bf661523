"""Break the synchronisation of compiled kernels, one place at a time, and see whether the simulator notices.

    python tools/mutate.py                              the workloads and the hard loops, for every variant
    python tools/mutate.py -k attention --variants sm_90 --show

A mutant lacks one barrier, wait or fence, waits for one group fewer, or has a ring with a slot fewer than its
synchronisation assumes. It is *caught* if the simulator reports a fault, or the results change, in any launch of its
kernel. It is *idle* if every launch runs exactly as the original's does: none reaches the instruction, or it is a wait
that never has anything to complete. The share leaves those out, and the raw share does not.
"""

from __future__ import annotations

import argparse
import importlib
import os
import random
import re
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from mutation.reasons import reason_for
from mutation.trial import Subject, Trial

import headrace

ROOT = Path(__file__).resolve().parents[1]
MODULES = ["workload", "hard_loops", "gemm", "attention", "recurrent", "streaming", "frontier"]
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
# Which of a workload's sizes its main loop runs over.
LOOPED_EXTENT = {
    "frontier/16 rows": 2,
    "frontier/attention": 1,
    "frontier/int4": 2,
    "frontier/fp8": 2,
    "gemm/experts": 3,
    "gemm": 2,
    "attention": 1,
    "recurrent": 1,
    "streaming/softmax": 0,
}
GOAL = 0.95


def cases(stage_counts: list[int]) -> Iterator[tuple[str, Callable[[], object]]]:
    import torch

    for name in MODULES:  # afresh, since a kernel remembers what it was compiled to
        sys.modules.pop(name, None)
    workload, loops, *_ = [importlib.import_module(name) for name in MODULES]
    loops.allow_device_descriptors("cpu")

    def run_workload(one: workload.Workload, config: int = 0) -> None:
        """Also with longer loops than its small size has, so that rings go round, and a GEMM's stops at each slot."""
        looped = next((axis for name, axis in LOOPED_EXTENT.items() if one.name.startswith(name)), None)
        further = [128, 256] if one.name.startswith("gemm") else []
        for longer in [0] if looped is None else [0, *further, 2 * one.small[looped]]:
            size = [extent + longer if axis == looped else extent for axis, extent in enumerate(one.small)]
            torch.manual_seed(0)
            with importlib.import_module("tuning").retuned("sm_90", multicast_waves=0):
                one.build("cpu", *size).run(**one.configs[config])

    yield from ((one.name, partial(run_workload, one)) for one in workload.REGISTRY)
    short = next(one for one in workload.REGISTRY if one.name == "gemm/pointers short k")
    yield f"{short.name}, alternating", partial(run_workload, short, -1)
    for name, case in vars(loops).items():
        for stages in stage_counts if name.startswith("case_") else ():
            yield f"loops/{name.removeprefix('case_')} {stages} stages", partial(case, "cpu", stages)


def report(subjects: list[Subject]) -> float:
    """Prints the table. Returns the share that was caught."""
    mutants = [mutant for subject in subjects for mutant in subject.mutants]
    columns = ["reported", "wrong", "survived", "idle"]
    print(f"{'mutation':48}" + "".join(f"{name:>10}" for name in columns))
    for kind in [*sorted({mutant.kind for mutant in mutants}), "all"]:
        counts = Counter(mutant.outcome for mutant in mutants if kind in (mutant.kind, "all"))
        print(f"{kind:48}" + "".join(f"{counts[name]:10}" for name in columns))
    caught = counts["reported"] + counts["wrong"]
    share, raw = (caught / max(total, 1) for total in (caught + counts["survived"], len(mutants)))
    print(f"caught {caught} of {caught + counts['survived']}: {share:.1%}, or {raw:.1%} with the idle ones")
    return share


def show_survivors(subjects: list[Subject]) -> None:
    survivors = defaultdict(list)
    for subject in subjects:
        for mutant in subject.living:
            reason = "idle" if mutant.outcome == "idle" else reason_for(subject, mutant)
            survivors[reason].append(f"{subject.case}: {mutant.kind}, {mutant.place}")
    for reason, lines in sorted(survivors.items()):
        print(f"\n{len(lines)}: {reason}", *lines, sep="\n    ")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-k", nargs="+", default=[""], help="only cases whose names hold one of these")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--stages", nargs="+", type=int, default=[3], help="of the hard loops")
    parser.add_argument("--kinds", nargs="+", default=[""], help="only mutations whose names hold one of these")
    parser.add_argument("--share", type=float, default=1.0, help="try only this share of the mutants")
    parser.add_argument("--seed", type=int, default=0, help="picks that share")
    parser.add_argument("--show", action="store_true", help="list the survivors, by reason")
    parser.add_argument("--save", type=Path, help="a folder for the PTX of each kernel that has survivors")
    args = parser.parse_args()
    headrace.install()
    sys.path[:0] = [str(ROOT / "benchmarks"), str(ROOT / "tests" / "support")]
    chance = random.Random(args.seed)
    trial = Trial(lambda mutant: any(word in mutant.kind for word in args.kinds) and chance.random() < args.share)
    with tempfile.TemporaryDirectory() as os.environ["HEADRACE_CACHE_DIR"], trial.in_place():
        for variant in args.variants:
            os.environ["HEADRACE_TARGET"], os.environ["HEADRACE_DISABLE"] = VARIANTS[variant]
            for name, run in cases(args.stages):
                if any(word in name for word in args.k):
                    trial.case = f"{variant} {name}"
                    run()
                    print(trial.case, "is done", file=sys.stderr)
    subjects = list(trial.subjects.values())
    for number, subject in enumerate(subjects):
        if args.save and subject.living:
            args.save.mkdir(exist_ok=True)
            (args.save / f"{re.sub(r'[^a-z0-9]+', '_', subject.case)}_{number}.ptx").write_text(subject.ptx)
    share = report(subjects)
    if args.show:
        show_survivors(subjects)
    return int(share < GOAL)


if __name__ == "__main__":
    sys.exit(main())
