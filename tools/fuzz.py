"""Compare compiled code with the interpreter on many generated kernels, and count how often each optimisation fired.

    python tools/fuzz.py --count 5000 --jobs 16
    python tools/fuzz.py --seconds 200 --jobs 16 --target gpu --out failures
    python tools/fuzz.py --target gpu:sm_75 gpu:sm_120        those chips' code, on a Hopper GPU

Kernel N is the same on every machine, so `--seed N --count 1` runs it again, with the same `--target` and `--kinds`.
The first failure of each kind is cut down and printed as a script, for `PYTHONPATH=tests/support python script.py`.
"""

from __future__ import annotations

import argparse
import itertools
import math
import os
import re
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from random import Random

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from fuzzing.shrinking import cut_down
from fuzzing.workers import Job, attempt_apart, outcomes
from kernel_generator import (
    FEATURES,
    rarities_of,
    write_formulas,
    write_grid,
    write_rarity,
    write_script,
    write_sequences,
)

ROOT = Path(__file__).parents[1]
SHARES = {"loops": 40, "grids": 40, "formulas": 20, "sequences": 10}  # that of the rarities depends on the chip
KINDS = [*SHARES, "rarities"]
WRITERS = {"grids": write_grid, "formulas": write_formulas, "sequences": write_sequences, "rarities": write_rarity}
VERIFIED = 4  # one kernel in so many has its IR verified after every pass, which takes as long as compiling it


def job_for(seed: int, args: argparse.Namespace) -> Job:
    rng, target = Random(seed), args.target[seed % len(args.target)]
    shares = SHARES | {"rarities": sum(rarities_of(target).values())}
    (kind,) = rng.choices(args.kinds, [shares[kind] for kind in args.kinds])
    if kind == "loops":
        script = write_script(rng, target, args.features, args.small)
    else:
        script = WRITERS[kind](rng, target, args.small)
    return Job(seed, script, verify=rng.randrange(VERIFIED) == 0)


def optimisations() -> set[str]:
    """The topic of every remark by which the compiler says that it has done something."""
    sources = (path.read_text() for path in (ROOT / "src").rglob("*.py"))
    return {topic for source in sources for topic in re.findall(r'remarks\.done\([^"]*"([^"]+)"', source)} | {"variant"}


def import_what_workers_need(args: argparse.Namespace) -> None:
    """Once, before they are forked. None of this touches a GPU."""
    import headrace.compiler.driver
    import headrace.interpret  # noqa: F401

    if any(target.startswith("gpu") for target in args.target):
        import torch

        torch.set_num_threads(1)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, help="how many kernels; 100, unless --seconds is given")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no kernel after this long")
    parser.add_argument("--seed", type=int, default=0, help="the number of the first")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    parser.add_argument("--target", nargs="+", default=["sm_90", "sm_90", "sm_80"], help="gpu, or chips to take turns")
    parser.add_argument("--kinds", nargs="+", default=KINDS, choices=KINDS, help="of kernel")
    parser.add_argument("--features", nargs="+", default=[], choices=[*FEATURES, "tall"], help="for every loop to use")
    parser.add_argument("--small", action="store_true", help="fewer statements and trips")
    parser.add_argument("--whole", action="store_true", help="do not cut failing kernels down")
    parser.add_argument("--out", type=Path, help="save every failing script in this folder instead of printing any")
    args = parser.parse_args()
    args.count = args.count or (100 if args.seconds == math.inf else None)
    return args


def main() -> int:
    args, started = arguments(), time.monotonic()
    import_what_workers_need(args)
    jobs = (job_for(seed, args) for seed in itertools.islice(itertools.count(args.seed), args.count))
    done, fired, kinds = 0, Counter(dict.fromkeys(optimisations(), 0)), defaultdict(list)
    with tempfile.TemporaryDirectory() as os.environ["HEADRACE_CACHE_DIR"]:
        for done, ((seed, script, _), (failure, topics)) in enumerate(outcomes(jobs, args.jobs, args.seconds), 1):
            fired.update(topics)
            if failure:
                print(f"kernel {seed}: {failure.kind}", flush=True)
                if not (args.whole or kinds[failure.kind]):
                    script, failure = cut_down(script, failure, attempt_apart)
                report = script + "".join(f"\n# {line}" for line in failure.report.splitlines()) + "\n"
                if args.out:
                    args.out.mkdir(parents=True, exist_ok=True)
                    (args.out / f"kernel_{seed}.py").write_text(report)
                elif not kinds[failure.kind]:
                    print(report, flush=True)
                kinds[failure.kind].append(seed)
            if done % 500 == 0:
                print(f"{done} run", file=sys.stderr, flush=True)
    print("Fired:", ", ".join(f"{topic} {count}" for topic, count in fired.most_common()))
    for kind, failed in kinds.items():
        print(f"{len(failed):5} {kind} (kernels {', '.join(map(str, failed[:8]))})")
    passed, seconds = done - sum(map(len, kinds.values())), time.monotonic() - started
    print(f"{passed} of {done} kernels from seed {args.seed} on agree with the interpreter, in {seconds:.0f} seconds")
    return passed != done


if __name__ == "__main__":
    sys.exit(main())
