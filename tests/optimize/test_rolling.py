import ml_dtypes
import numpy as np
import pytest

import headrace as triton
import headrace.language as tl
from headrace import ir
from tests.support.compiling import blank, check, compiled, tile, whole
from tests.support.tuning import retuned


@triton.jit
def product(a, b, out, n, B: tl.constexpr, M: tl.constexpr, K: tl.constexpr):
    total = tl.zeros([B, M, M] if B > 1 else [M, M], out.dtype.element_ty)
    for i in range(n):
        left, right = tl.load(a + i * B * M * K + tile(B * M, K)), tl.load(b + i * B * M * K + tile(B * K, M))
        if B > 1:
            left, right = left.reshape(B, M, K), right.reshape(B, K, M)
        total = tl.dot(left, right, total, input_precision="ieee", out_dtype=total.dtype)
    tl.store(out + tile(B * M, M), total.reshape(B * M, M))


def is_rolled(code):
    return any(remark.topic == "rolled dot" for remark in code.remarks)


@pytest.mark.parametrize(
    ("chip", "dtype", "batch", "side", "depth"),
    [
        ("sm_75", "bfloat16", 1, 64, 256),
        ("sm_90", "float32", 1, 128, 64),
        ("sm_80", "float64", 2, 64, 64),
        ("sm_100", "float32", 4, 32, 256),
    ],
)
def test_a_very_large_dot_on_multiply_adds_is_a_loop(chip, dtype, batch, side, depth):
    a, b = (whole(2, batch, side, depth, dtype=dtype, seed=seed) for seed in (0, 1))
    out = blank(batch, side, side, dtype="float64" if dtype == "float64" else "float32")
    code = check(product, a, b, out, 2, chip=chip, B=batch, M=side, K=depth, num_stages=2)

    assert is_rolled(code.compilation) and code.text.count("fma.rn") <= 600


def test_a_dot_that_the_instruction_cache_holds_is_written_out():
    a = whole(128, 32, dtype="float32")
    code = compiled(product, a, a, blank(128, 128), 1, B=1, M=128, K=32)

    assert [dot.a.shape for dot in code.expanded.find(ir.Dot)] == [(128, 32)]


@pytest.mark.parametrize(("chip", "dtype"), [("sm_75", ml_dtypes.bfloat16), ("sm_90", np.float32)])
def test_the_loop_sums_in_the_same_order(chip, dtype, monkeypatch, tmp_path):
    monkeypatch.setenv("HEADRACE_TARGET", chip)
    rng = np.random.default_rng(0)
    a, b = (rng.lognormal(size=(2, 32, 64)).astype(dtype) for _ in range(2))
    results = {}
    for most in 4096, 0:
        monkeypatch.setenv("HEADRACE_CACHE_DIR", str(tmp_path / str(most)))
        with retuned(chip, unrolled_multiply_adds=most, rolled_multiply_adds=64):
            code = triton.jit(product.fn)[(1,)](a, b, out := blank(32, 32), 2, 1, 32, 64)
        results[is_rolled(code)] = out.tobytes()

    assert results[True] == results[False]
