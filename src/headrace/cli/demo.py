"""`headrace demo`: compile a matrix product, run it, check it, and say what the compiler did."""

from __future__ import annotations

import time
from collections.abc import Iterator
from itertools import groupby
from typing import no_type_check

import numpy as np
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.text import Text

import headrace as triton
import headrace.language as tl
from headrace.runtime import cuda, knobs
from headrace.runtime.buffers import DeviceArray
from headrace.runtime.kernel import CompiledKernel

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
    console = Console(highlight=False, markup=False)
    on_gpu = cuda.is_available() and not simulate
    m, n, k = _GPU_SIZES if on_gpu else _HOST_SIZES
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape, np.float32).astype(np.float16) for shape in ((m, k), (k, n)))
    arrays = [DeviceArray.of(x) if on_gpu else x for x in (a, b, np.full((m, n), np.nan, np.float16))]
    grid, arguments = (triton.cdiv(m, 128), triton.cdiv(n, 256)), (*arrays, m, n, k, 128, 256, 64)
    options = {"num_warps": 8, "num_stages": 4}

    started = time.perf_counter()
    kernel = matmul.warmup(*arguments, grid=grid, **options)
    resources = f"{kernel.n_regs} registers a thread, {kernel.metadata.shared / 1024:.0f} KiB of shared memory"
    console.print(f"A {m} x {n} x {k} float16 matrix product, written with masked pointer loads", style="bold")
    console.print(f"Ready for {kernel.target.name} in {time.perf_counter() - started:.2f} s: {resources}\n")
    console.print(Group(*_decisions(kernel)))

    started = time.perf_counter()
    matmul[grid](*arguments, **options)
    if on_gpu:
        took = triton.testing.do_bench(lambda: matmul[grid](*arguments, **options), return_mode="median")
        console.print(f"\nRan on {cuda.device().name} in {took:.3f} ms: {2 * m * n * k / took / 1e9:.0f} TFLOP/s")
    else:
        engine = "its tile IR in the interpreter" if knobs.runtime.interpret else "its PTX in the simulator"
        console.print(f"\nRan {engine} in {time.perf_counter() - started:.1f} s")

    found = arrays[2].numpy() if isinstance(arrays[2], DeviceArray) else arrays[2]
    expected = a.astype(np.float32) @ b.astype(np.float32)
    error = np.abs(found - expected).max() / np.abs(expected).max()
    right = bool(error < _TOLERANCE)
    verdict = f"{'Matches' if right else 'DIFFERS FROM'} NumPy: the largest error is {error:.1e} of the largest element"
    console.print(verdict, style="bold green" if right else "bold red")
    return 0 if right else 1


def _decisions(kernel: CompiledKernel) -> Iterator[RenderableType]:
    """The compiler's remarks, under the lines that they are about."""
    remarks = sorted(kernel.remarks, key=lambda remark: remark.location.line if remark.location else 0)
    for _, group in groupby(remarks, lambda remark: remark.location and remark.location.line):
        for i, remark in enumerate(group):
            if i == 0 and (at := remark.location):
                yield Text.assemble((f"{at.line:3}  ", "dim"), ("".join(at.excerpt()[:1]), "cyan"))
            done = remark.outcome == "done"
            topic = f"{'' if done else 'no '}{remark.topic}: ", "green" if done else "yellow"
            yield Padding(Text.assemble(topic, remark.message), (0, 0, 0, 9), expand=False)
