"""Every unit that multiplies, with every type, arrangement in memory and small shape."""

import itertools

import numpy as np
import pytest
from compiling import blank, check, compiled, on_both_chips, source_line, tile, whole

import headrace as triton
import headrace.language as tl
from headrace import ir
from headrace.optimize.layouts.dots import layouts_of_shapes

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"


@triton.jit
def operand(x, R: tl.constexpr, C: tl.constexpr, HOW: tl.constexpr):
    if HOW == "rows":
        loaded = tl.load(x + tile(R, C))
    elif HOW == "columns":
        loaded = tl.load(x + tl.arange(0, R)[:, None] + tl.arange(0, C)[None, :] * R)
    elif HOW == "transposed":
        loaded = tl.load(x + tile(C, R)).T
    elif HOW == "box":
        loaded = tl.make_tensor_descriptor(x, [R, C], [C, 1], [R, C]).load([0, 0])
    elif HOW == "transposed box":
        loaded = tl.make_tensor_descriptor(x, [C, R], [R, 1], [C, R]).load([0, 0]).T
    else:
        loaded = (tl.load(x + tile(R, C)).to(tl.float32) + 1).to(x.dtype.element_ty)
    return loaded


@triton.jit
def multiply(
    a, b, c, n, SHAPE: tl.constexpr, A: tl.constexpr, B: tl.constexpr, PRECISION: tl.constexpr, RUN: tl.constexpr
):
    M: tl.constexpr = SHAPE[0]
    N: tl.constexpr = SHAPE[1]
    K: tl.constexpr = SHAPE[2]
    acc = tl.load(c + tile(M, N))
    for i in range(n):
        x, y = operand(a + i * M * K, M, K, A), operand(b + i * K * N, K, N, B)
        acc = tl.dot(x, y, acc, input_precision=PRECISION, max_num_imprecise_acc=RUN, out_dtype=acc.dtype)
    tl.store(c + tile(M, N), acc)


def run(shape, a="float16", b=None, c=None, how=("rows", "rows"), precision=None, run=None, **keywords):
    m, n, k = shape
    c = c or {"int8": "int32", "float64": "float64"}.get(a, "float32")
    args = whole(2, m, k, dtype=a), whole(2, k, n, dtype=b or a, seed=1), whole(m, n, dtype=c), 2
    return check(multiply, *args, SHAPE=shape, A=how[0], B=how[1], PRECISION=precision, RUN=run, **keywords)


def units(code):
    return {dot.unit for dot in code.expanded.find(ir.Dot)}


@pytest.mark.parametrize(
    ("a", "b", "hopper", "ampere"),
    [
        ("float16", "float16", "k16.f32.f16.f16", "k16.row.col.f32.f16.f16.f32"),
        ("bfloat16", "bfloat16", "k16.f32.bf16.bf16", "k16.row.col.f32.bf16.bf16.f32"),
        ("float32", "float32", "k8.f32.tf32.tf32", "k8.row.col.f32.tf32.tf32.f32"),
        ("int8", "int8", "k32.s32.s8.s8", "k32.row.col.s32.s8.s8.s32"),
        (E4M3, E4M3, "k32.f32.e4m3.e4m3", "k16.row.col.f32.f16.f16.f32"),
        (E5M2, E4M3, "k32.f32.e5m2.e4m3", "k16.row.col.f32.f16.f16.f32"),
    ],
)
@on_both_chips
def test_each_type_has_its_instruction(chip, a, b, hopper, ampere):
    code = run((64, 32, 32), a, b, how=("rows", "columns"), chip=chip)
    wanted = f"wgmma.mma_async.sync.aligned.m64n32{hopper}" if chip == "sm_90" else f"mma.sync.aligned.m16n8{ampere}"

    assert set(code.instructions(r"wgmma\.mma|mma")) == {wanted}
    assert code.assemble().notes == ()


ARRANGEMENTS = [
    ("rows", "rows"),
    ("columns", "transposed"),
    ("transposed", "columns"),
    ("box", "transposed box"),
    ("transposed box", "box"),
    ("computed", "computed"),
]


@pytest.mark.parametrize("how", ARRANGEMENTS, ids="-".join)
@pytest.mark.parametrize("dtype", ["float16", "float32", "int8"])
@pytest.mark.parametrize(("warps", "unit"), [(4, "wgmma"), (2, "mma_sync")])
def test_operands_may_lie_either_way_round(how, dtype, warps, unit):
    assert units(run((64, 32, 32), dtype, how=how, num_warps=warps)) == {unit}


@pytest.mark.parametrize("how", [("rows", "rows"), ("columns", "columns")], ids="-".join)
@pytest.mark.parametrize(
    ("shape", "warps"),
    [((64, 16, 16), 4), ((64, 16, 16), 8), ((64, 64, 128), 8), ((128, 128, 16), 4), ((64, 512, 16), 8)],
    ids=str,
)
def test_warpgroups_share_out_rows_then_columns_and_read_any_swizzle(shape, warps, how):
    code = run(shape, how=how, num_warps=warps)

    assert units(code) == {"wgmma"}
    assert not code.expanded.find(ir.ReadShared)


SMALL = [(1, 1, 16), (1, 16, 32), (2, 4, 16), (16, 1, 16), (8, 8, 32), (4, 64, 16), (32, 2, 64), (16, 16, 16)]


@pytest.mark.parametrize(("shape", "warps"), list(zip(SMALL, itertools.cycle([1, 4, 8]), strict=False)), ids=str)
@pytest.mark.parametrize(("dtype", "precision"), [("float16", None), ("float32", "tf32"), ("float32", "ieee")])
def test_a_tile_may_be_smaller_than_an_instruction(shape, warps, dtype, precision):
    code = run(shape, dtype, precision=precision, num_warps=warps)

    assert units(code) == {"fma" if precision == "ieee" else "mma_sync"}


@pytest.mark.parametrize(("dtype", "precision"), [("float32", "ieee"), ("float64", None)])
def test_what_tensor_cores_cannot_do_exactly_is_done_by_multiply_adds(dtype, precision):
    code = run((32, 16, 16), dtype, precision=precision)
    (remark,) = code.missed("tensor cores")

    assert not code.instructions(r"wgmma|mma")
    assert "tl.dot" in source_line(remark)


@pytest.mark.parametrize(
    ("shape", "warps", "reason"),
    [((64, 32, 16), 2, "four warps"), ((32, 32, 16), 4, "64 rows"), ((512, 256, 16), 32, "too few registers")],
)
def test_a_dot_that_no_warpgroup_can_run_says_why(shape, warps, reason):
    args = whole(1), whole(1), blank(1), 2
    code = compiled(multiply, *args, SHAPE=shape, A="rows", B="rows", PRECISION=None, RUN=None, num_warps=warps)
    (remark,) = code.missed("wgmma")

    assert units(code) == {"mma_sync"}
    assert reason in remark.message


def test_accumulators_that_do_not_fit_get_more_warps():
    code = run((128, 128, 16), num_warps=1)

    assert code.plan.threads == 128
    assert code.done("more warps")[0].message.startswith("4 in place of 1")


@on_both_chips
def test_a_narrow_accumulator(chip):
    assert units(run((64, 16, 16), c="float16", chip=chip)) <= {"mma_sync", "wgmma"}


@pytest.mark.parametrize(("limit", "groups"), [(32, 4), (64, 2)])
def test_fp8_products_join_the_exact_sum_as_often_as_asked(limit, groups):
    code = run((64, 16, 128), E4M3, how=("rows", "columns"), run=limit)

    assert len(code.instructions(r"wgmma\.commit_group")) == groups
    assert code.assemble().notes == ()


@triton.jit
def batched(a, b, c, PRECISION: tl.constexpr):
    x, y = tl.load(a + tl.arange(0, 2048)).reshape(4, 32, 16), tl.load(b + tl.arange(0, 1024)).reshape(4, 16, 16)
    tl.store(c + tl.arange(0, 2048), tl.dot(x, y, input_precision=PRECISION).reshape(2048))


@pytest.mark.parametrize(("dtype", "precision"), [("float16", None), ("float32", "ieee")])
@pytest.mark.parametrize("warps", [1, 8])
def test_a_batch_of_dots(dtype, precision, warps):
    args = whole(2048, dtype=dtype), whole(1024, dtype=dtype), blank(2048)

    assert units(check(batched, *args, PRECISION=precision, num_warps=warps)) == {"fma" if precision else "mma_sync"}


@triton.jit
def added(a, c):
    x = tl.load(a + tile(64, 64))
    tl.store(c + tile(64, 64), tl.load(c + tile(64, 64)) + tl.dot(x, x))


@pytest.mark.parametrize(("dtype", "fused"), [("float16", True), (E4M3, False)])
def test_a_sum_becomes_the_accumulator_unless_that_would_cost_precision(dtype, fused):
    (dot,) = check(added, whole(64, 64, dtype=dtype), whole(64, 64, dtype="float32")).expanded.find(ir.Dot)

    assert (ir.constant_of(dot.acc) is None) == fused


@on_both_chips
def test_tf32_ignores_the_low_bits_of_its_operands(chip):
    a = np.diag(1 + np.arange(64, dtype=np.float32) * 2**-13).copy()

    assert units(check(added, a, np.zeros((64, 64), np.float32), chip=chip)) <= {"mma_sync", "wgmma"}


@triton.jit
def chain(a, b, v, out, n, M: tl.constexpr, V: tl.constexpr):
    scores = tl.load(a + tile(M, 32))
    for _ in range(n):
        scores = tl.dot(tl.minimum(tl.abs(scores), 3), operand(b, 32, 32, "rows"))
    tl.store(out + tile(M, 16), tl.dot(scores - 1, operand(v, 32, 16, V)))


@pytest.mark.parametrize("how", ["rows", "columns", "computed"])
@pytest.mark.parametrize(("rows", "warps", "chained"), [(16, 1, 2), (32, 2, 2), (32, 1, 2), (16, 2, 0)])
def test_a_tf32_dot_takes_another_dots_result_with_no_shuffle(rows, warps, chained, how):
    arrays = whole(rows, 32, dtype="float32"), whole(32, 32, dtype="float32"), whole(32, 16, dtype="float32")
    code = check(chain, *arrays, blank(rows, 16), 2, M=rows, V=how, num_warps=warps, chip="sm_80")

    assert len(code.done("chained dot")) == chained
    assert bool(code.loop.body.find(ir.Convert)) == (not chained)


def test_four_lanes_of_a_large_dot_on_multiply_adds_share_each_operand_in_pairs():
    layouts = layouts_of_shapes("fma", (128, 16), (16, 128), 4, 32, 8, by_rows=False)

    assert [bit == 0 for bit in layouts.a.lanes[:2]] == [True, False]
    assert [bit == 0 for bit in layouts.b.lanes[:2]] == [False, True]
