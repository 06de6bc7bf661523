"""Compile a fixed corpus without running it, and show where the result differs from another revision's.

    python tools/replay.py --against HEAD                  what the uncommitted changes do to the emitted code
    python tools/replay.py --against main -k gemm --target sm_90 --variations all

The corpus is the benchmarks at full size, the hard loops and some generated kernels. Each launch is compiled for every
target: as it is, with a guard refused, and with an option changed. Both revisions are given the working tree's corpus.
The other revision's results are kept in build/replay, so comparing with it again takes half as long.
"""

from __future__ import annotations

import argparse
import difflib
import hashlib
import os
import pickle
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests" / "support"))

from as_triton import import_script  # noqa: E402
from differential import run_script  # noqa: E402
from kernel_generator import write_script  # noqa: E402

import headrace  # noqa: E402
from headrace.compiler import driver  # noqa: E402
from headrace.runtime.kernels import recording  # noqa: E402
from headrace.targets import TARGETS  # noqa: E402

BENCHMARKS = ["gemm", "attention", "recurrent", "streaming", "styles", "frontier"]
SWITCHES = [
    "infer_boxes",
    "specialize",
    "persistent",
    "multicast",
    "overlap_dots",
    "alternate",
    "prefetch",
    "widen_rows",
]
CHANGES = {
    "cuda": [{switch: False} for switch in (*SWITCHES, "spread_rows", "guards")],
    "hip": [{"use_async_copy": True}, {"global_prefetch": 1}, {"local_prefetch": 1}, {"num_stages": 2}],
}


class Outcome(NamedTuple):
    parts: dict[str, str]  # the code, the plan and the remarks, as text
    guards: list[Any]
    seconds: float


class Unfilled(TorchDispatchMode):
    """Gives large tensors their addresses but no contents, so that full sizes take no time and no memory."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function.is_view or function is torch.ops.aten._local_scalar_dense.default:
            return function(*args, **kwargs)
        where = {"device": "meta"} if "device" in kwargs else {}
        shapes = function(*tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), args), **kwargs | where)
        if all(leaf.numel() < 1 << 16 for leaf in tree_leaves((args, shapes)) if isinstance(leaf, torch.Tensor)):
            return function(*args, **kwargs)
        if function._schema.is_mutable:
            return args[0]
        return tree_map_only(torch.Tensor, lambda like: torch.empty_like(like, device="cpu"), shapes)


def programs(generated: int) -> Iterator[tuple[str, Callable[[], object]]]:
    """Each by name, as a function that launches its kernels."""

    def benchmark(workload: Any, config: dict[str, Any]) -> None:
        with Unfilled():
            problem = workload.build("cpu", *workload.size)
        problem.run(**config)

    def hard_loop(case: Callable[[str, int], None], stages: int) -> None:
        with suppress(AssertionError):  # nothing runs, so its results are wrong
            case("cpu", stages)

    for module in BENCHMARKS:
        import_script(module, "benchmarks")
    for workload in import_script("workload", "benchmarks").REGISTRY:
        for number, config in enumerate(workload.configs):
            yield f"{workload.name} #{number}", partial(benchmark, workload, config)
    hard_loops = import_script("hard_loops", "tests/support")
    for name, case in vars(hard_loops).items():
        for stages in hard_loops.STAGE_COUNTS if name.startswith("case_") else ():
            yield f"hard/{name.removeprefix('case_')} #{stages}", partial(hard_loop, case, stages)
    for seed in range(generated):
        features = [[], ["warpgroups"], ["warpgroups", "attention"]][seed % 3]
        yield f"generated/{seed}", partial(run_script, write_script(Random(seed), "sm_90", features, True))


def requests_of(program: Callable[[], object]) -> list[tuple[Any, Any, frozenset[Any]]]:
    """The tile IR, the options and the refused guards of each kernel that the program's launches end up with."""
    found = {}

    def spy(kernel: Any, target: Any, options: Any, refused: frozenset[Any], watch: object = None) -> Any:
        found[kernel.name, options] = kernel, options, refused
        return driver.compile_kernel(kernel, target, options, refused)

    headrace.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8))
    with recording.started(dry=True), mock.patch("headrace.compiler.compile_kernel", spy):
        program()
    return list(found.values())


def outcome_of(kernel: Any, target: Any, options: Any, refused: frozenset[Any]) -> Outcome:
    started = time.process_time()
    try:
        done = driver.compile_kernel(kernel, target, options, refused)
    except Exception as error:
        return Outcome({"code": f"{type(error).__name__}: {error}", "plan": "", "remarks": ""}, [], 0)
    seconds = time.process_time() - started
    guards = sorted(done.plan.guards, key=repr)
    fields = ("threads", "shared_bytes", "scratch_bytes", "cluster", "resident")
    plan = [f"{name} = {getattr(done.plan, name)}" for name in fields] + [*done.plan.tensor_maps, *guards]
    code = re.sub(r"\t\.loc .*\n", "", done.texts[target.language])  # source lines are no part of it
    parts = {"code": code, "plan": plan, "remarks": sorted(map(str, done.remarks))}
    texts = {name: part if isinstance(part, str) else "\n".join(map(str, part)) for name, part in parts.items()}
    return Outcome(texts, guards, seconds)


def outcomes(args: argparse.Namespace) -> Iterator[tuple[str, Outcome]]:
    for name, program in programs(args.generated):
        if args.k and not any(word in name for word in args.k):
            continue
        for number, (kernel, options, refused) in enumerate(requests_of(program)):
            for target in map(TARGETS.__getitem__, args.target):
                case = f"{name}, kernel {number}, {target.name}"
                plain = outcome_of(kernel, target, options, refused)
                yield case, plain
                variations = [
                    (f"with {change}", replace(options, **change), refused) for change in CHANGES[target.vendor]
                ]
                variations += [(f"without {guard}", options, refused | {guard}) for guard in plain.guards]
                # Ranked by name, so that a guard which only one revision has displaces few others.
                variations.sort(key=lambda variation: Random(case + variation[0]).random())
                for label, *request in variations[: None if args.variations == "all" else int(args.variations)]:
                    yield f"{case}, {label}", outcome_of(kernel, target, *request)


def start_other(revision: str, args: argparse.Namespace) -> tuple[Path, subprocess.Popen[bytes] | None]:
    """The file that holds a revision's outcomes, and the process that is still writing it, if there is one."""
    tree = subprocess.check_output(["git", "rev-parse", f"{revision}:src"], cwd=ROOT, text=True).strip()
    folder = ROOT / "build" / "replay" / tree
    if not folder.exists():
        folder.mkdir(parents=True)
        archive = subprocess.check_output(["git", "archive", tree], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    sources = sorted([*ROOT.glob("benchmarks/*.py"), *ROOT.glob("tests/support/**/*.py"), Path(__file__)])
    corpus = repr([args.k, args.target, args.generated, args.variations, *map(Path.read_bytes, sources)])
    file = folder / f"{hashlib.sha256(corpus.encode()).hexdigest()[:16]}.pickle"
    if file.exists():
        return file, None
    command = [sys.executable, __file__, *sys.argv[1:], "--record", str(file)]
    return file, subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(folder)})


def report(theirs: dict[str, Outcome], ours: dict[str, Outcome], parts: list[str], shown: int) -> int:
    """Print the first differences, and count them all."""
    common = [case for case in ours if case in theirs]
    differing = {
        case: [part for part in parts if ours[case].parts[part] != theirs[case].parts[part]] for case in common
    }
    differing = {case: found for case, found in differing.items() if found}
    for number, (case, found) in enumerate(differing.items()):
        print(f"{case}: {', '.join(found)}")
        for part in found if number < shown else ():
            old, new = (side[case].parts[part].splitlines() for side in (theirs, ours))
            print("\n".join(list(difflib.unified_diff(old, new, part, part, lineterm="", n=2))[2:40]), end="\n\n")
    old_seconds, new_seconds = (sum(side[case].seconds for case in common) for side in (theirs, ours))
    print(f"{len(differing)} of {len(common)} compilations differ; {len(ours) - len(common)} have no counterpart")
    print(f"compiling took {new_seconds:.1f} s, against {old_seconds:.1f} s")
    return len(differing)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", default="HEAD", metavar="REVISION")
    parser.add_argument("-k", nargs="+", help="only programs whose name holds one of these")
    parser.add_argument("--target", nargs="+", default=list(TARGETS), choices=TARGETS)
    parser.add_argument("--generated", type=int, default=150, help="how many generated kernels")
    parser.add_argument("--variations", default="1", help="refused guards and changed options for each kernel, or all")
    parser.add_argument("--parts", nargs="+", default=["code", "plan", "remarks"], choices=["code", "plan", "remarks"])
    parser.add_argument("--show", type=int, default=1, help="how many differences to print in full")
    parser.add_argument("--record", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ.update(
        HEADRACE_ALWAYS_COMPILE="1", HEADRACE_TARGET="sm_90", HEADRACE_CACHE_DIR=str(ROOT / "build/replay/cache")
    )

    if args.record:
        args.record.write_bytes(pickle.dumps({case: outcome._replace(guards=[]) for case, outcome in outcomes(args)}))
        return 0
    file, other = start_other(args.against, args)
    ours = dict(outcomes(args))
    if other and other.wait():
        sys.exit(f"{args.against} could not compile the corpus")
    if not ours:
        sys.exit("no program was selected")
    return bool(report(pickle.loads(file.read_bytes()), ours, args.parts, args.show))


if __name__ == "__main__":
    sys.exit(main())
