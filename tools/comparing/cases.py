"""The kernels that are compared, with a tuned configuration for each chip."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, NamedTuple

import triton
import triton.language as tl

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))

from attention import forward_pointers
from gemm import pointer_kernel


@triton.jit
def scales_of(scales, tile, step, K, SIDE: tl.constexpr, BK: tl.constexpr, SHUFFLED: tl.constexpr):
    """If SHUFFLED, they are stored as Blackwell's TMEM wants them: in blocks of 128 rows by 4."""
    if SHUFFLED:
        blocks = (tile * (SIDE // 128) + tl.arange(0, SIDE // 128))[:, None] * (K // 128 * 512)
        stored = tl.load(scales + blocks + step * (BK * 4) + tl.arange(0, BK * 4)[None, :])
        return stored.reshape(SIDE // 128, BK // 128, 32, 4, 4).trans(0, 3, 2, 1, 4).reshape(SIDE, BK // 32)
    rows = (tile * SIDE + tl.arange(0, SIDE))[:, None] * (K // 128 * 4)
    return tl.load(scales + rows + step * (BK // 32) + tl.arange(0, BK // 32)[None, :])


@triton.jit
def scaled_gemm(a, sa, b, sb, c, N, K, A: tl.constexpr, B: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
                BK: tl.constexpr, SHUFFLED: tl.constexpr):  # fmt: skip
    KA: tl.constexpr = BK // 2 if A == "e2m1" else BK
    KB: tl.constexpr = BK // 2 if B == "e2m1" else BK
    rows, columns = tl.program_id(0) * BM + tl.arange(0, BM), tl.program_id(1) * BN + tl.arange(0, BN)
    left = a + rows[:, None] * (K // BK * KA) + tl.arange(0, KA)[None, :]
    right = b + columns[None, :] * (K // BK * KB) + tl.arange(0, KB)[:, None]
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(K // BK):
        x = scales_of(sa, tl.program_id(0), step, K, BM, BK, SHUFFLED)
        y = scales_of(sb, tl.program_id(1), step, K, BN, BK, SHUFFLED)
        acc = tl.dot_scaled(tl.load(left), x, A, tl.load(right), y, B, acc)
        left += KA
        right += KB
    tl.store(c + rows[:, None] * N + columns[None, :], acc.to(tl.bfloat16))


class Case(NamedTuple):
    kernel: Any
    types: dict[str, str]  # of the arguments that are not i32
    constants: dict[str, Any]
    options: dict[str, int]


def gemm(m: int, n: int, k: int, warps: int, stages: int) -> Case:
    constants = {"sak": 1, "sbn": 1, "BM": m, "BN": n, "BK": k, "WRAP": True}
    return Case(pointer_kernel, dict.fromkeys("abc", "*bf16"), constants, {"num_warps": warps, "num_stages": stages})


def scaled(a: str, b: str, m: int, n: int, k: int, warps: int, stages: int, shuffled: bool = False) -> Case:
    stored = {"e4m3": "*fp8e4nv", "e2m1": "*u8"}
    types = {"a": stored[a], "b": stored[b], "sa": "*u8", "sb": "*u8", "c": "*bf16"}
    constants = {"A": a, "B": b, "BM": m, "BN": n, "BK": k, "SHUFFLED": shuffled}
    return Case(scaled_gemm, types, constants, {"num_warps": warps, "num_stages": stages})


def attention(m: int, n: int, warps: int, stages: int, **options: int) -> Case:
    types = dict.fromkeys("QKVO", "*bf16") | {"L": "*fp32", "scale": "fp32"}
    constants = {"D": 128, "CAUSAL": False, "BM": m, "BN": n}
    return Case(forward_pointers, types, constants, {"num_warps": warps, "num_stages": stages, **options})


CASES = {
    "sm_100": {
        "GEMM": gemm(128, 256, 64, 8, 4),
        "mxfp8": scaled("e4m3", "e4m3", 128, 256, 128, 4, 4, shuffled=True),
        "mxfp4": scaled("e2m1", "e2m1", 128, 256, 256, 4, 4, shuffled=True),
        "mxfp8 by mxfp4": scaled("e4m3", "e2m1", 128, 256, 128, 4, 3, shuffled=True),
        "attention": attention(128, 128, 8, 2),
        "attention, 256 rows": attention(256, 64, 8, 3),
    },
    "sm_120": {
        "GEMM": gemm(128, 128, 64, 8, 3),
        "mxfp8": scaled("e4m3", "e4m3", 128, 128, 128, 8, 2),
        "mxfp4": scaled("e2m1", "e2m1", 128, 128, 256, 8, 2),
        "mxfp8 by mxfp4": scaled("e4m3", "e2m1", 128, 128, 128, 8, 3),
        "attention": attention(128, 64, 8, 2),
    },
    "gfx942": {
        "GEMM": gemm(256, 256, 64, 8, 2),
        "attention": attention(128, 64, 4, 2, waves_per_eu=2),
    },
    "gfx950": {
        "GEMM": gemm(256, 256, 64, 8, 2),
        "mxfp8": scaled("e4m3", "e4m3", 128, 128, 256, 4, 2),
        "mxfp4": scaled("e2m1", "e2m1", 256, 256, 256, 8, 2),
        "mxfp8 by mxfp4": scaled("e4m3", "e2m1", 128, 128, 256, 4, 2),
        "attention": attention(128, 64, 4, 2, waves_per_eu=2),
    },
}
