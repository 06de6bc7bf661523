"""`headrace demo`: compile a matrix product, run it, check it, and say what the compiler did."""

from __future__ import annotations

import sys
import time
from typing import no_type_check

import numpy as np
from rich.console import Console

import headrace as triton
import headrace.language as tl
from headrace import knobs
from headrace.explain.explanation import PLAIN_WIDTH
from headrace.runtime import devices
from headrace.runtime.devices.buffers import DeviceArray

_GPU_SIZES, _HOST_SIZES = (4096, 4096, 4096), (200, 256, 400)
_TOLERANCE = 2e-3  # rounding the result to float16 costs up to 2**-11


@triton.jit
@no_type_check
def matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    cols = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        across, down = k + tl.arange(0, BK)[None, :], k + tl.arange(0, BK)[:, None]
        x = tl.load(a + rows * K + across, (rows < M) & (across < K), 0.0)
        y = tl.load(b + down * N + cols, (down < K) & (cols < N), 0.0)
        total = tl.dot(x, y, total)
    tl.store(c + rows * N + cols, total.to(tl.float16), (rows < M) & (cols < N))


def main(simulate: bool) -> int:
    console = Console(highlight=False, markup=False, width=None if sys.stdout.isatty() else PLAIN_WIDTH)
    on_gpu = devices.is_available() and not simulate
    m, n, k = _GPU_SIZES if on_gpu else _HOST_SIZES
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape, np.float32).astype(np.float16) for shape in ((m, k), (k, n)))
    arrays = [DeviceArray.of(x) if on_gpu else x for x in (a, b, np.full((m, n), np.nan, np.float16))]
    grid, arguments = (triton.cdiv(m, 128), triton.cdiv(n, 256)), (*arrays, m, n, k, 128, 256, 64)
    options = {"num_warps": 8, "num_stages": 4}

    started = time.perf_counter()
    kernel = matmul.warmup(*arguments, grid=grid, **options)
    console.print(f"A {m} x {n} x {k} float16 matrix product, written with masked pointer loads", style="bold")
    console.print(f"Compiled in {time.perf_counter() - started:.2f} s\n")
    console.print(kernel.explain())

    started = time.perf_counter()
    matmul[grid](*arguments, **options)
    if on_gpu:
        took = triton.testing.do_bench(lambda: matmul[grid](*arguments, **options), return_mode="median")
        console.print(f"\nRan on {devices.device().name} in {took:.3f} ms: {2 * m * n * k / took / 1e9:.0f} TFLOP/s")
    else:
        engine = "its tile IR in the interpreter" if knobs.runtime.interpret else "the emitted code in the simulator"
        console.print(f"\nRan {engine} in {time.perf_counter() - started:.1f} s")

    found = arrays[2].numpy() if isinstance(arrays[2], DeviceArray) else arrays[2]
    expected = a.astype(np.float32) @ b.astype(np.float32)
    error = np.abs(found - expected).max() / np.abs(expected).max()
    right = bool(error < _TOLERANCE)
    verdict = f"{'Matches' if right else 'DIFFERS FROM'} NumPy: the largest error is {error:.1e} of the largest element"
    console.print(verdict, style="bold green" if right else "bold red")
    return 0 if right else 1
