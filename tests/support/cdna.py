"""What the tests of AMD's targets share."""

import re

import pytest
from compiling import blank, tile, whole

import headrace as triton
import headrace.language as tl

CHIPS = ["gfx942", "gfx950"]
on_both_chips = pytest.mark.parametrize("chip", CHIPS)


@triton.jit
def gemm(A, B, C, K, S: tl.constexpr = 32, BK: tl.constexpr = 32, STAGES: tl.constexpr = None):
    """Program `p` makes `p` trips, and the last of all is ragged. A is contiguous along the depth, and B is not."""
    side, ks = tl.arange(0, S), tl.arange(0, BK)
    acc = tl.full((S, S), 1.0, tl.float32)
    for k in tl.range(0, tl.program_id(0) * BK, BK, num_stages=STAGES):
        a = tl.load(A + side[:, None] * K + ks[None, :] + k, ks[None, :] < K - k)
        b = tl.load(B + ks[:, None] * S + side[None, :] + k * S, ks[:, None] < K - k)
        acc = tl.dot(a, b, acc)
    tl.store(C + tl.program_id(0) * S * S + tile(S, S), acc)


def gemm_arguments(programs=4, side=32, step=32, dtype="float16"):
    depth = (programs - 1) * step - 16
    return whole(side, depth, dtype=dtype), whole(depth, side, dtype=dtype), blank(programs, side, side), depth


def calls(text, prefix):
    """The name and the arguments of each call of an intrinsic whose name starts so."""
    return re.findall(rf"call .*@llvm\.({re.escape(prefix)}[\w.]*)\((.*)\)", text)


def steady_loop(text):
    """The LLVM IR of a kernel's one loop."""
    return re.search(r"^(loop\d+):$.*label %\1\b", text, re.MULTILINE | re.DOTALL)[0]
