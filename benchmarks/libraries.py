"""Time ops of Liger-Kernel and flash-linear-attention at training sizes, under Headrace and under Triton.

    python libraries.py [--from DIR] [-k gla] [--kernels]

The time is the GPU's, for a forward and a backward pass in bfloat16, with the host running ahead. Every autotuner
chooses among the same few of its configurations under both compilers. They are compiled in parallel beforehand; then
each compiler is timed alone.
"""

from __future__ import annotations

import argparse
import fcntl
import json
import os
import statistics
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from libraries_ops import OPS, SIZES, Inputs, outputs_of, thin_autotuning
from libraries_setup import LAUNCHERS, add_source_option, environment, require

LIGER = ["liger/rms_norm", "liger/layer_norm", "liger/swiglu", "liger/rope", "liger/cross_entropy"]
# On Hopper, fla refuses Triton 3.6 the backward pass of the gated delta rule, so the plain one stands for it.
FLA = ["fla/chunk_delta_rule", "fla/chunk_gla", "fla/fused_recurrent_delta_rule"]
REPEATS = 11


class Step:
    """One op's forward and backward pass."""

    def __init__(self, name: str) -> None:
        torch.manual_seed(0)
        self.case = OPS[name].build(Inputs(SIZES["training"], torch.bfloat16, "cuda"))
        self.seeds = None

    def __call__(self) -> tuple[float, list[float]]:
        """The milliseconds that it takes, and the norms of its outputs and gradients."""
        leaves = [x.clone().requires_grad_() for x in self.case.inputs]
        inputs = [x.clone() for x in leaves]  # some ops work in place
        seeds = self.seeds and [seed.clone() for seed in self.seeds]
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(10_000_000)
        start.record()
        outputs = outputs_of(self.case.run(*inputs, *self.case.fixed))
        self.seeds = self.seeds or [torch.randn_like(x) for x in outputs]
        gradients = torch.autograd.grad(outputs, inputs, seeds or [seed.clone() for seed in self.seeds])
        end.record()
        norms = [x.float().norm().item() for x in (*outputs, *gradients)]
        return start.elapsed_time(end), norms


def kernel_microseconds(step: Step) -> dict[str, float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
    return {event.key: event.device_time_total for event in profile.key_averages() if event.key.isidentifier()}


def work(job: dict, args: argparse.Namespace) -> None:
    require(job["compiler"])
    warnings.simplefilter("ignore")
    thin_autotuning(args.configs, job.get("only"))
    if "only" in job:
        from triton.runtime.autotuner import Autotuner

        Autotuner._bench = lambda *args, **kwargs: [0.0]  # there is one candidate: just compile it
    else:
        import fla.ops  # noqa: F401
        import liger_kernel.ops  # noqa: F401

        torch.zeros(1, device="cuda")
        fcntl.flock(os.open(job["lock"], os.O_RDONLY), fcntl.LOCK_EX)  # held until this process ends
    for name in job["names"]:
        try:
            step = Step(name)
            row = {"norms": step()[1]}
            if "only" not in job:
                row["ms"] = statistics.median(step()[0] for _ in range(REPEATS))
                row["kernels"] = kernel_microseconds(step) if args.kernels else {}
        except Exception as error:
            row = {"fault": f"{type(error).__name__}: {error}"[:500]}
        print("ROW", json.dumps([name, row]), flush=True)
        step = None
        torch.cuda.empty_cache()


def spawn(job: dict, env: dict[str, str], seconds: float) -> dict[str, dict]:
    command = [*LAUNCHERS[job["compiler"]], __file__, *sys.argv[1:], "--job", json.dumps(job)]
    try:
        out = subprocess.run(command, env=env, stdout=subprocess.PIPE, timeout=seconds).stdout
    except subprocess.TimeoutExpired as late:
        out = late.stdout or b""
    return dict(json.loads(line[4:]) for line in out.decode().splitlines() if line.startswith("ROW "))


def report(names: list[str], ours: dict[str, dict], theirs: dict[str, dict]) -> int:
    print(f"{'op':58}{'Triton ms':>11}{'Headrace ms':>13}{'speed':>8}")
    speeds = []
    for name in names:
        own, other = (rows.get(name, {"fault": "no answer"}) for rows in (ours, theirs))
        if "fault" in own or "fault" in other:
            print(f"{name:58} Triton: {other.get('fault') or other['ms']}; Headrace: {own.get('fault') or own['ms']}")
        elif not all(abs(a - b) <= 0.02 * b for a, b in zip(own["norms"], other["norms"], strict=True)):
            print(f"{name:58} the results differ: norms {own['norms']}, and under Triton {other['norms']}")
        else:
            speeds.append(other["ms"] / own["ms"])
            print(f"{name:58}{other['ms']:11.3f}{own['ms']:13.3f}{speeds[-1]:8.3f}")
            for kernel, took in own["kernels"].items():
                if took and (their := other["kernels"].get(kernel)):
                    print(f"    {kernel[:54]:54}{their / 1e3:11.3f}{took / 1e3:13.3f}{their / took:8.3f}")
    if speeds:
        print(f"geometric mean of {len(speeds)} of {len(names)}: {statistics.geometric_mean(speeds):.3f}")
    return 0 if len(speeds) == len(names) else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_source_option(parser)
    parser.add_argument("-k", nargs="+", help="any ops whose names hold one of these, instead of the usual eight")
    parser.add_argument("--configs", type=int, default=3, help="how many configurations each autotuner tries")
    parser.add_argument("--kernels", action="store_true", help="also show each kernel's time")
    parser.add_argument("--timeout", type=float, default=150, help="seconds for each process")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        work(args.job, args)
        return 0
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    names = [name for name in OPS if any(word in name for word in args.k)] if args.k else LIGER + FLA
    shards = [{"names": [name], "only": n} for name in names if name.startswith("fla") for n in range(args.configs)]
    shards.append({"names": [name for name in names if name.startswith("liger")], "only": 0})
    started = time.perf_counter()
    with environment(args.source) as env, open(os.path.dirname(env["TRITON_CACHE_DIR"]) + "/lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the timing processes start now, and wait for the GPU to be free
        with ThreadPoolExecutor(len(LAUNCHERS)) as timers:
            jobs = [{"compiler": compiler, "names": names, "lock": lock.name} for compiler in ("headrace", "triton")]
            timings = timers.map(lambda job: spawn(job, env, 2 * args.timeout), jobs)
            with ThreadPoolExecutor(len(os.sched_getaffinity(0)) + 4) as pool:
                jobs = [{"compiler": compiler, **shard} for compiler in LAUNCHERS for shard in shards]
                list(pool.map(lambda job: spawn(job, env, args.timeout), jobs))
            print(f"compiled in {time.perf_counter() - started:.0f} s", flush=True)
            fcntl.flock(lock, fcntl.LOCK_UN)
            return report(names, *timings)


if __name__ == "__main__":
    sys.exit(main())
