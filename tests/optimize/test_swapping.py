import ml_dtypes
import numpy as np
import pytest

import headrace as triton
import headrace.language as tl
from headrace import ir
from tests.support.compiling import blank, check, compiled, mnemonics, tile, whole

DEFAULTS = {"infer_boxes": True, "specialize": True, "choose_counts": True}


def words(*shape):
    return np.random.default_rng(0).integers(-(2**31), 2**31, shape).astype(np.int32)


@triton.jit
def nibbles(x, w, scales, out, n, M: tl.constexpr, N: tl.constexpr, ALONG_DEPTH: tl.constexpr = True):
    acc, ks, columns = tl.zeros([M, N], tl.float32), tl.arange(0, 64)[:, None], tl.arange(0, N)
    for i in range(n):
        if ALONG_DEPTH:
            levels = tl.load(w + (i * 64 + ks) // 8 * N + columns) >> ks % 8 * 4 & 15
        else:
            levels = tl.load(w + (i * 64 + ks) * (N // 8) + columns // 8) >> columns % 8 * 4 & 15
        weights = (levels.to(tl.float32) - 8) * tl.load(scales + i * N + columns).to(tl.float32)
        acc = tl.dot(tl.load(x + i * M * 64 + tile(M, 64)), weights.to(tl.bfloat16), acc)
    tl.store(out + tile(M, N), acc)


def packed(rows, columns):
    x, scales = whole(3, rows, 64, dtype="bfloat16"), whole(3, columns, dtype="bfloat16")
    return x, words(3 * 8, columns), scales, blank(rows, columns), 3


@triton.jit
def product(x, w, out, n, M: tl.constexpr, N: tl.constexpr, HOW: tl.constexpr = ""):
    acc = tl.zeros([M, N], out.dtype.element_ty)
    for i in range(n):
        a, b = tl.load(x + i * M * 64 + tile(M, 64)), tl.load(w + i * 64 * N + tile(64, N))
        if HOW == "by hand":
            acc = tl.dot(b.T, a.T, acc.T).T
        elif HOW == "scaled":
            acc += tl.dot(a, b) * tl.load(w + i * N + tl.arange(0, N)).to(tl.float32)
        else:
            acc = tl.dot(a, b, acc, out_dtype=acc.dtype)
    if HOW == "summed":
        acc += tl.sum(acc, 1)[:, None]
    tl.store(out + tile(M, N), acc)


def plain(rows, columns, dtype):
    out = blank(rows, columns, dtype="int32" if dtype == "int8" else "float32")
    return whole(3, rows, 64, dtype=dtype), whole(3, 64, columns, dtype=dtype), out, 3


def busiest(code):
    return max(code.expanded.find(ir.For), key=lambda loop: (not loop.body.find(ir.For), len(loop.body.find(ir.Dot))))


def trips_through_shared_memory(code):
    return mnemonics(busiest(code).body, ir.WriteShared, ir.Convert)


@pytest.mark.parametrize("along_depth", [True, False])
@pytest.mark.parametrize(
    ("rows", "chip", "unit"), [(16, "sm_90", "mma_sync"), (64, "sm_90", "wgmma"), (32, "sm_80", "mma_sync")]
)
def test_packed_weights_never_go_back_through_shared_memory(rows, chip, unit, along_depth):
    code = check(nibbles, *packed(rows, 64), M=rows, N=64, ALONG_DEPTH=along_depth, chip=chip)

    assert [dot.unit for dot in code.expanded.find(ir.Dot)] == [unit]
    assert not trips_through_shared_memory(code)
    assert not code.instructions(r"cvt\.rn")


def test_dequantising_in_16_bits_rounds_as_32_did():
    every_16th = np.arange(0, 1 << 16, 16, dtype=np.uint16) + 5
    scales = every_16th[every_16th & 0x7800 != 0x7800].view(ml_dtypes.bfloat16)  # from subnormal to nearly the largest
    for some in scales.reshape(-1, 256)[::7]:
        identity = np.eye(64, dtype=ml_dtypes.bfloat16)
        code = check(nibbles, identity, words(8, 256), some.copy(), blank(64, 256), 1, M=64, N=256, num_warps=8)

    assert not code.instructions(r"mul\.(rn\.)?f32")


def test_swapping_can_be_turned_off():
    code = check(nibbles, *packed(64, 64), M=64, N=64, swap_operands=False)

    assert trips_through_shared_memory(code) == ["write_shared"]


def test_a_thread_takes_the_columns_that_share_a_word():
    code = compiled(nibbles, *packed(64, 128), M=64, N=128, ALONG_DEPTH=False)

    (dot,) = code.expanded.find(ir.Dot)
    assert dot.a.layout.run(0) == 4


def test_one_wait_serves_a_trip_of_weights_and_scales():
    code = check(nibbles, *packed(256, 128), M=256, N=128, num_warps=8, **DEFAULTS)

    assert len(code.rings) == 3
    assert mnemonics(busiest(code).body, ir.MbarrierWait, ir.MbarrierArrive) == ["mbarrier_wait", "mbarrier_arrive"]


@pytest.mark.parametrize("dtype", ["float32", "int8", "float8_e4m3fn"])
def test_an_operand_of_the_wrong_majorness_is_read_as_the_left_one(dtype):
    code = check(product, *plain(64, 64, dtype), M=64, N=64)

    assert code.done("swapped operands") and code.done("row order")
    assert not trips_through_shared_memory(code)


@pytest.mark.parametrize(("dtype", "unit"), [("float16", "wgmma"), ("int8", "wgmma"), ("float8_e4m3fn", "mma_sync")])
def test_few_rows_use_wgmma_unless_it_would_sum_less_precisely(dtype, unit):
    code = check(product, *plain(16, 64, dtype), M=16, N=64)

    assert [dot.unit for dot in code.expanded.find(ir.Dot)] == [unit]


@pytest.mark.parametrize(("rows", "columns", "how"), [(64, 64, ""), (16, 32, ""), (16, 64, "summed")])
def test_other_dots_stay_as_they_are(rows, columns, how):
    assert not check(product, *plain(rows, columns, "float16"), M=rows, N=columns, HOW=how).done("swapped operands")


def test_a_dot_that_is_swapped_by_hand_stays_in_flight():
    code = check(product, *plain(16, 64, "float16"), M=16, N=64, HOW="by hand")

    assert [wait.pending for wait in busiest(code).body.find(ir.WaitWgmma)] == [1]


def test_scales_run_ahead_without_a_producer():
    code = check(product, *plain(16, 32, "float16"), M=16, N=32, HOW="scaled")

    assert len(code.rings) == 3


def test_a_small_grid_gets_a_deep_ring_and_the_same_bits():
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype(np.float16) for shape in ((30, 16, 64), (30, 64, 64)))
    args, constants = (x, w, blank(16, 64), 30), {"M": 16, "N": 64} | DEFAULTS
    small, large = check(product, *args, tolerance=1e-3, **constants), compiled(product, *args, **constants)

    assert set(large.rings) == {3} and set(small.rings) == {10}
    assert small.instructions("wgmma.mma") == large.instructions("wgmma.mma")


@triton.jit
def summed_weights(x, w, out, sums, n):
    acc = tl.zeros([64, 128], tl.float32)
    for i in range(n):
        weights = tl.load(w + i * 64 * 128 + tile(64, 128)).to(tl.float32)
        acc = tl.dot(tl.load(x + i * 64 * 64 + tile(64, 64)), weights.to(tl.float16), acc)
        tl.store(sums + i, tl.sum(weights))
    tl.store(out + tile(64, 128), acc)


def test_rows_keep_their_order_where_a_sum_would_follow_it():
    code = check(summed_weights, whole(3, 64, 64), whole(3, 64, 128, dtype="int8"), blank(64, 128), blank(3), 3)

    assert not code.done("row order")


@triton.jit
def late_scales(x, w, scales, out, n, m, NESTED: tl.constexpr):
    acc, rows = tl.zeros([64, 64], tl.float32), tl.make_tensor_descriptor(scales, [16, 64], [64, 1], [1, 64])
    for i in tl.range(n, num_stages=3, warp_specialize=True):
        acc = tl.dot(tl.load(x + i * 64 * 64 + tile(64, 64)), tl.load(w + i * 64 * 64 + tile(64, 64)), acc)
        if NESTED:
            for j in range(m):
                acc += rows.load([j, 0])
        elif i % m == 1:
            acc *= rows.load([i, 0])
        acc *= tl.load(scales + i * 64 + tl.arange(0, 64))
    tl.store(out + tile(64, 64), acc)


@pytest.mark.parametrize("nested", [True, False])
def test_no_wait_moves_above_an_inner_loop_or_a_condition(nested):
    x, w, out, n = plain(64, 64, "float16")
    code = check(late_scales, x, w, whole(16, 64, dtype="float32"), out, n, 9, NESTED=nested, **DEFAULTS)

    assert code.done("warp specialisation")
