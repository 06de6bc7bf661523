"""Check `torch.compile` under Headrace against eager PyTorch, and time a small transformer beside Triton.

    python libraries_compile.py [-k flex] [-c headrace]

With no GPU, Inductor is told to write Triton kernels for the CPU, and the cases that allow it run in the simulator.
"""

from __future__ import annotations

import argparse
import fcntl
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from libraries_ops import Case, evaluate
from libraries_setup import LAUNCHERS, require
from torch._inductor.async_compile import AsyncCompile
from triton.language.extra.libdevice import tanh

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE, TOLERANCE = ("cuda", torch.bfloat16, 3e-2) if ON_GPU else ("cpu", torch.float32, 1e-4)


def normal(*shape, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(DTYPE)


def compiled(function, *inputs, **options):
    return Case(torch.compile(function, fullgraph=True, options=options), function, inputs)


def pointwise():
    return compiled(lambda x, y: F.gelu(x) * y.T.tanh() + x.square().log1p(), normal(70, 50), normal(50, 70))


def reduction():
    def function(x):
        return F.layer_norm(x, x.shape[1:]).softmax(-1), x.float().var(0), x.float().cumsum(1)

    return compiled(function, normal(*((300, 20_000) if ON_GPU else (6, 200))))


def dynamic_shapes():
    def function(x):
        return x.sigmoid().sum(-1)

    run = torch.compile(function, fullgraph=True, dynamic=True)
    return Case(lambda x, y: (run(x), run(y)), lambda x, y: (function(x), function(y)), [normal(5, 48), normal(7, 33)])


@triton.jit
def scaled_kernel(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 3 * tanh(tl.load(x + at, at < n).to(tl.float32)), at < n)


def own_kernel():
    def function(x):
        out = torch.empty_like(x)
        scaled_kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x.sin(), out, len(x), BLOCK=128)
        return out + 1

    return Case(torch.compile(function, fullgraph=True), lambda x: 3 * x.sin().tanh() + 1, [], [normal(300)])


def matmul_template():
    options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON", "test_configs.max_mm_configs": 3}
    return compiled(lambda a, b: (a @ b).tanh(), normal(1000, 512), normal(512, 1040, scale=0.05), **options)


def flex():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 512, 512, DEVICE)

    def function(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, q, k: score + 0.01 * (k - q), mask)

    return compiled(function, *(normal(2, 4, 512, 64) for _ in "qkv"))


def transformer():
    batch, length, width, heads, layers, words = (16, 1024, 1024, 16, 2, 16384) if ON_GPU else (1, 8, 32, 2, 1, 16)
    tokens, labels = torch.randint(words, (2, batch, length), device=DEVICE)

    def function(table, *weights):
        x = F.embedding(tokens, table)
        for first, mix, out, second, up, down in zip(*[iter(weights)] * 6, strict=True):
            q, k, v = (F.layer_norm(x, [width], first) @ mix).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
            x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2) @ out
            x = x + F.gelu(F.layer_norm(x, [width], second) @ up) @ down
        return F.cross_entropy((x @ table.T * width**-0.5).flatten(0, 1).float(), labels.flatten())

    def matrix(rows, columns):
        return normal(rows * width, columns * width, scale=(rows * width) ** -0.5)

    def layer():
        return normal(width), matrix(1, 3), matrix(1, 1), normal(width), matrix(1, 4), matrix(4, 1)

    return compiled(function, normal(words, width), *(weight for _ in range(layers) for weight in layer()))


CASES = [transformer, pointwise, reduction, dynamic_shapes, own_kernel] + [matmul_template, flex] * ON_GPU


def milliseconds(case: Case) -> float:
    leaves, times = [x.requires_grad_() for x in case.inputs], []
    for _ in range(8):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(5):
            torch.autograd.grad(case.run(*leaves), leaves)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - started) / 5 * 1e3)
    return statistics.median(times)


def work(compiler: str, name: str, lock: str) -> None:
    require(compiler)
    if not ON_GPU:
        triton.backends.backends["cpu"] = triton.backends.backends["nvidia"]
        torch._inductor.config.cpu_backend = "triton"
    turn = os.open(lock, os.O_RDONLY)
    fcntl.flock(turn, fcntl.LOCK_SH)
    if name in ("transformer", "own_kernel"):  # otherwise Inductor uses its workers only if they start in time
        AsyncCompile.wait_pool_ready()
    torch.manual_seed(0)
    case = next(case for case in CASES if case.__name__ == name)()
    pairs = zip(evaluate(case.run, case, widen=False), evaluate(case.reference, case, widen=True), strict=True)
    row = {"error": max(((a - b).norm() / b.norm()).nan_to_num(torch.inf).item() for a, b in pairs)}
    if ON_GPU and name == "transformer":
        fcntl.flock(turn, fcntl.LOCK_UN)
        fcntl.flock(turn, fcntl.LOCK_EX)  # wait until nobody else uses the GPU
        row["ms"] = milliseconds(case)
    print("ROW", json.dumps(row), flush=True)


def spawn(compiler: str, name: str, lock: str, seconds: float) -> dict:
    started = time.perf_counter()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        env = dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "HEADRACE_CACHE_DIR"], cache)
        env = {"TORCHINDUCTOR_COMPILE_THREADS": "3", "OMP_NUM_THREADS": "2", **os.environ, **env}
        command = [*LAUNCHERS[compiler], __file__, "--job", compiler, name, lock]
        try:
            done = subprocess.run(command, env=env, capture_output=True, timeout=seconds)
            out, err = done.stdout.decode(), done.stderr.decode()
        except subprocess.TimeoutExpired as late:
            out, err = (late.stdout or b"").decode(), "out of time"
    row = next((json.loads(line[4:]) for line in out.splitlines() if line.startswith("ROW ")), {"error": torch.inf})
    row["right"] = row["error"] < TOLERANCE
    verdict, took = "ok  " if row["right"] else "FAIL", time.perf_counter() - started
    print(f"{verdict} {compiler:9}{name:16}{took:4.0f} s, error {row['error']:.0e}", flush=True)
    if not row["right"]:
        print(err[-1500:])
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-k", nargs="+", default=[""], help="only cases whose names hold one of these")
    parser.add_argument("-c", "--compilers", nargs="+", choices=LAUNCHERS, default=["headrace"] + ["triton"] * ON_GPU)
    parser.add_argument("--timeout", type=float, default=150 if ON_GPU else 600, help="seconds for each case")
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        work(*args.job)
        return 0
    names = [case.__name__ for case in CASES if any(word in case.__name__ for word in args.k)]
    jobs = [(c, name) for name in names for c in args.compilers if c == "headrace" or name == "transformer"]
    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // 2, 1)) as pool:
        rows = dict(zip(jobs, pool.map(lambda job: spawn(*job, lock.name, args.timeout), jobs), strict=True))
    times = {compiler: row["ms"] for (compiler, _), row in rows.items() if "ms" in row}
    for compiler, ms in times.items():
        print(f"transformer, forward and backward, under {compiler}: {ms:.2f} ms")
    if len(times) == 2:
        print(f"speed over Triton's: {times['triton'] / times['headrace']:.3f}")
    return 0 if rows and all(row["right"] for row in rows.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
