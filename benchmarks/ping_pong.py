"""Time a GEMM of one warpgroup with and without ping-pong between two consumers, over tiles, depths and sizes.

    python -m headrace run benchmarks/ping_pong.py [--json FILE]

Ping-pong is forced wherever it is possible. The last column says whether the compiler would have chosen it, so the
table shows what the thresholds in `targets/tuning.py` win and what they leave.
"""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from gemm import pointer_kernel
from yardstick import DEVICE, milliseconds

import headrace
from headrace.runtime import devices

SIDES = [(128, 128), (64, 256), (256, 64), (64, 128), (128, 64)]
CONFIGS = [(*sides, depth, stages) for sides, depth, stages in product(SIDES, (32, 64, 128), (2, 3, 4))]
SIZES = [(2048, 2048), (2560, 1024), (3072, 1024), (4096, 256), (4096, 1024), (4096, 4096), (8192, 512)]  # M = N, K
ALWAYS = {"ping_pong_accumulator_bytes": 1, "shared_ring_bytes": 1}


class Way(NamedTuple):
    launch: Callable[[], object]
    has_ping_pong: bool


def ways(config: tuple[int, ...]) -> Iterator[dict[str, Way]]:
    """For each size: with ping-pong turned off, forced, and left to the compiler."""
    rows, columns, depth, stages = config
    device = devices.device()
    kernels = {name: headrace.jit(pointer_kernel.fn) for name in ("off", "forced", "chosen")}
    for side, k in SIZES:
        a, b = (torch.randn(shape, device=DEVICE, dtype=torch.bfloat16) for shape in ((side, k), (k, side)))
        arguments = a, b, a.new_empty(side, side), side, side, k, k, 1, side, 1, side, rows, columns, depth, False
        grid, found = (side // rows * (side // columns), 1, 1), {}
        for name, kernel in kernels.items():
            tuning = replace(device.target.tuning, **ALWAYS if name == "forced" else {})
            with mock.patch.object(device, "target", replace(device.target, tuning=tuning)):
                compiled = kernel[grid](*arguments, num_stages=stages, choose_counts=False, alternate=name != "off")
            has_ping_pong = any(remark.topic == "ping-pong" for remark in compiled.remarks)
            found[name] = Way(partial(compiled[grid], *arguments), has_ping_pong)
        yield found


def compile_only(config: tuple[int, ...]) -> None:
    list(ways(config))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:  # which fills the disk cache
        list(pool.map(compile_only, CONFIGS))
    print("tile, stages; then the speed-up for each (M = N, K) of", SIZES, "with * where it is chosen")
    results = []
    for config in CONFIGS:
        cells = []
        for size, way in zip(SIZES, ways(config), strict=True):
            if way["forced"].has_ping_pong:
                off, forced = milliseconds([way["off"].launch, way["forced"].launch], 15)
                chosen = way["chosen"].has_ping_pong
                results.append({"config": config, "size": size, "off": off, "forced": forced, "chosen": chosen})
                cells.append(f"{off / forced:5.2f}{'*' if chosen else ' '}")
        print(f"{config!s:20}", *cells, flush=True)
    taken = statistics.geometric_mean(row["off"] / row["forced"] if row["chosen"] else 1 for row in results)
    best = statistics.geometric_mean(max(row["off"] / row["forced"], 1) for row in results)
    print(f"over {len(results)} cases the thresholds gain {taken:.3f}, and the best choice would gain {best:.3f}")
    if args.json:
        args.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
