"""Variants are few, and none is compiled that no launch runs."""

import random
from itertools import product

import numpy as np
import pytest

import headrace as triton
import headrace.language as tl
from headrace.runtime.kernels import code, recording


def gemm(a, b, c, M, N, K, stride_a, stride_b, stride_c):
    m, n, k = tl.program_id(0) * 64 + tl.arange(0, 64), tl.program_id(1) * 64 + tl.arange(0, 64), tl.arange(0, 64)
    acc = tl.zeros((64, 64), tl.float32)
    for i in range(0, K, 64):
        left = tl.load(a + (m % M)[:, None] * stride_a + i + k[None, :], mask=k[None, :] < K - i, other=0.0)
        right = tl.load(b + (i + k[:, None]) * stride_b + (n % N)[None, :], mask=k[:, None] < K - i, other=0.0)
        acc = tl.dot(left, right, acc)
    tl.store(c + m[:, None] * stride_c + n[None, :], acc, mask=(m[:, None] < M) & (n[None, :] < N))


@pytest.fixture
def finished(monkeypatch, tmp_path):
    """The compilations that ran to their end, from an empty cache."""
    made, translate = [], code.translate
    monkeypatch.setenv("HEADRACE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(code, "translate", lambda *args: made.append(translate(*args)) or made[-1])
    return made


def launch(kernel, m, n, k):
    arrays = np.empty(m * k, np.float16), np.empty(k * n, np.float16), np.empty(m * n, np.float32)
    with recording.started(dry=True):
        return kernel[triton.cdiv(m, 64), triton.cdiv(n, 64)](*arrays, m, n, k, k, n, n)


@pytest.mark.parametrize("step", [1, 8, 16])
def test_many_shapes_compile_at_most_twice_for_each_specialisation(finished, step):
    kernel, rng = triton.jit(gemm), random.Random(0)
    shapes = [[step * rng.randint(2, 1024 // step) for _ in range(3)] for _ in range(200)]
    ran = {launch(kernel, *shape) for shape in shapes}

    assert len(finished) == len(ran) <= 2 * len({tuple(size % 16 == 0 for size in shape) for shape in shapes})


def linear(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr):
    m, n, k = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN), tl.arange(0, 64)
    acc = tl.zeros((BM, BN), tl.float32)
    for i in range(0, K, 64):
        left = tl.load(a + m[:, None] * K + i + k, (m[:, None] < M) & (i + k < K), 0.0)
        right = tl.load(b + n[:, None] * K + i + k, (n[:, None] < N) & (i + k < K), 0.0)
        acc = tl.dot(left, right.T, acc)
    tl.store(c + m[:, None] * N + n, acc, (m[:, None] < M) & (n < N))


TILES = [(128, 256, 8), (16, 64, 4), (16, 128, 4), (128, 128, 4), (64, 128, 4)]


@pytest.mark.parametrize(("rows", "columns", "warps"), TILES)
def test_grids_of_all_sizes_share_two_variants(finished, rows, columns, warps):
    kernel, arrays = triton.jit(linear), [np.empty(1 << 26, np.float16) for _ in range(3)]
    shapes = list(product((16, 128, 512, 1024, 4096), (768, 4096, 4112, 6144, 11008), (64, 768, 2064, 4096)))
    random.Random(0).shuffle(shapes)
    with recording.started(dry=True):
        for m, n, k in shapes:
            grid = triton.cdiv(m, rows), triton.cdiv(n, columns)
            kernel[grid](*arrays, m, n, k, rows, columns, num_warps=warps, num_stages=4)

    assert len(finished) == len({made.texts["ptx"] for made in finished}) == 2


@pytest.mark.parametrize(("rows", "columns", "warps"), TILES)
@pytest.mark.parametrize("chip", ["sm_90", "sm_100"])
def test_so_do_ragged_sizes_on_grids_of_all_sizes(finished, monkeypatch, chip, rows, columns, warps):
    monkeypatch.setenv("HEADRACE_TARGET", chip)
    kernel, arrays = triton.jit(linear), [np.empty(1 << 26, np.float16) for _ in range(3)]
    with recording.started(dry=True):
        for m, n, k in product((5, 500, 1000, 4099), (776, 777, 4104), (72, 4095, 4104)):
            grid = triton.cdiv(m, rows), triton.cdiv(n, columns)
            kernel[grid](*arrays, m, n, k, rows, columns, num_warps=warps)

    assert len(finished) == 2


def test_round_sizes_get_their_own_code_whatever_came_first(finished):
    kernel = triton.jit(gemm)
    ragged, even = launch(kernel, 80, 81, 64), launch(kernel, 128, 136, 64)

    assert len(finished) == 2 and len(even.plan.tensor_maps) > len(ragged.plan.tensor_maps)
    assert launch(kernel, 128, 83, 64) is ragged and launch(kernel, 256, 72, 64) is even


def test_a_size_that_cannot_be_round_does_not_spoil_the_others(finished):
    assert not launch(triton.jit(gemm), 100, 128, 64).refused


def test_the_disk_cache_remembers_the_way_to_a_variant(finished, monkeypatch):
    first = launch(triton.jit(gemm), 80, 81, 64)
    monkeypatch.setattr(code, "translate", None)

    assert first.refused and launch(triton.jit(gemm), 80, 81, 64).hash == first.hash


@triton.jit
def row_sums(x, y, n, stride, BLOCK: tl.constexpr, HOW: tl.constexpr):
    row, at = x + tl.program_id(0) * stride, tl.arange(0, BLOCK)
    if HOW == "loop" or HOW == "pipeline":
        total = tl.zeros((BLOCK,), tl.float32)
        for start in tl.range(0, n, BLOCK, num_stages=3 if HOW == "pipeline" else None):
            total += tl.load(row + start + at, start + at < n).to(tl.float32) / 3
    else:
        total = tl.load(row + at, at < n).to(tl.float32) / 3
    total = tl.cumsum(total) if HOW == "scan" else total * total
    tl.store(y + tl.program_id(0), tl.sum(total))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("how", "block"), [("whole", 1024), ("whole", 4096), ("scan", 1024), ("loop", 1024), ("pipeline", 1024)]
)
def test_variants_round_a_sum_alike(how, block, dtype):
    n = 3000 if how in ("loop", "pipeline") else block - 24
    rows, results, ran = np.random.default_rng(0).normal(size=(8, n)).astype(dtype), set(), set()
    for stride in n, n + 1:
        x, y = np.zeros((8, stride), dtype), np.zeros(8, np.float32)
        x[:, :n] = rows
        ran.add(row_sums[(8,)](x, y, n, stride, block, how))
        results.add(y.tobytes())

    assert len(ran) == 2 and len(results) == 1
