"""Check ops of Liger-Kernel and flash-linear-attention, unmodified, against plain PyTorch: forward and backward.

    python tools/score_libraries.py                    on the GPU, or at small sizes in the simulator
    python tools/score_libraries.py -k norm delta      only ops whose names hold one of these
    python tools/score_libraries.py --prepare DIR      just fetch the libraries, for a machine with no network
    python tools/score_libraries.py --from DIR

The libraries are fetched from PyPI to a temporary place. HEADRACE_INTERPRET=1 and HEADRACE_TARGET apply as usual.
"""

from __future__ import annotations

import argparse
import json
import os
import queue
import subprocess
import sys
import threading
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "benchmarks"))

import torch
from libraries_ops import OPS, SIZES, Inputs, relative_errors, thin_autotuning
from libraries_setup import LAUNCHERS, add_source_option, environment, fetch, require

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def check(name: str, size: str) -> tuple[bool, str]:
    worst = []
    for dtype, tolerance in OPS[name].tolerances.items():
        torch.manual_seed(0)
        errors, label = relative_errors(OPS[name].build(Inputs(SIZES[size], dtype, DEVICE))), str(dtype)[6:]
        if max(errors) > tolerance:
            return False, f"{label} outputs and gradients are off by {' '.join(f'{error:.1e}' for error in errors)}"
        worst.append(f"{label} {max(errors):.0e}")
    return True, ", ".join(worst)


def serve(args: argparse.Namespace) -> None:
    """Check each op that is named on the standard input."""
    require(args.compiler)
    warnings.simplefilter("ignore")
    thin_autotuning(args.configs)
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        try:
            passed, note = check(line.strip(), args.size)
        except Exception as error:
            passed, note = False, traceback.format_exc() if args.verbose else f"{type(error).__name__}: {error}"[:900]
        print("ANSWER", json.dumps([passed, note]), file=answers, flush=True)
        if not passed and DEVICE == "cuda":  # a fault on the device spoils the process
            return


def drain(names: queue.SimpleQueue, args: argparse.Namespace, env: dict[str, str], passed: Counter) -> None:
    """Feed ops to one worker, which is replaced if it fails or hangs."""
    command, worker = [*LAUNCHERS[args.compiler], __file__, *sys.argv[1:], "--serve"], None
    while (name := names.get()) is not None:
        pipe, started = subprocess.PIPE, time.perf_counter()
        worker = worker or subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True)
        watchdog = threading.Timer(args.timeout, worker.kill)
        watchdog.start()
        print(name, file=worker.stdin, flush=True)
        answer = next((line[7:] for line in worker.stdout if line.startswith("ANSWER ")), None)
        watchdog.cancel()
        good, note = json.loads(answer) if answer else (False, "the process died, or ran out of time")
        passed[name] = good
        print(f"{'ok  ' if good else 'FAIL'} {name:42}{time.perf_counter() - started:5.0f} s  {note}", flush=True)
        if not answer or (not good and DEVICE == "cuda"):
            worker.communicate()
            worker = None
    if worker:
        worker.communicate()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_source_option(parser)
    parser.add_argument("--prepare", type=Path, metavar="DIR")
    parser.add_argument("-k", nargs="+", default=[""])
    parser.add_argument("-c", "--compiler", choices=LAUNCHERS, default="headrace")
    parser.add_argument("-j", "--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 14))
    parser.add_argument("-v", "--verbose", action="store_true", help="show tracebacks")
    parser.add_argument("--size", choices=SIZES, default="medium" if DEVICE == "cuda" else "small")
    parser.add_argument("--configs", type=int, default=1, help="how many configurations each autotuner tries")
    parser.add_argument("--timeout", type=float, default=80 if DEVICE == "cuda" else 900, help="seconds for each op")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.prepare or args.serve:
        fetch(args.prepare) if args.prepare else serve(args)
        return 0
    chosen = [name for name in OPS if any(word in name for word in args.k)]
    if left_out := [name for name in chosen if OPS[name].needs_gpu and DEVICE != "cuda"]:
        print(f"left out, since the library itself wants a GPU: {', '.join(left_out)}")
    chosen = sorted(set(chosen) - set(left_out))  # the slow ones, fla's, come first
    names: queue.SimpleQueue = queue.SimpleQueue()
    for name in [*chosen, *[None] * args.jobs]:
        names.put(name)
    passed: Counter = Counter()
    with environment(args.source) as env, ThreadPoolExecutor(args.jobs) as pool:
        list(pool.map(lambda _: drain(names, args, env, passed), range(args.jobs)))
    for library in ("liger", "fla"):
        own = [name for name in chosen if name.startswith(library)]
        print(f"{library}: {sum(passed[name] for name in own)}/{len(own)}")
    return 0 if chosen and passed.total() == len(chosen) else 1


if __name__ == "__main__":
    sys.exit(main())
