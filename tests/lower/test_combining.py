"""Reductions, scans, gathers and histograms give the interpreter's result in every holder, whatever the layout."""

import re

import numpy as np
import pytest
from laid_out import Program, on_chips, on_one_chip, random_layout, scalar_block

import headrace as triton
import headrace.language as tl
from headrace import ir
from headrace.layout import Layout, blocked

SIMPLE = [
    ("add", ir.I32), ("add", ir.F32), ("max", ir.F32), ("min_nan", ir.F32), ("min", ir.U32), ("xor", ir.I64),
    ("add", ir.I8), ("max", ir.BF16), ("min", ir.F16), ("add", ir.F64), ("xor", ir.I1), ("max", ir.I16),
]  # fmt: skip


def by(kind, dtype):
    return scalar_block([dtype] * 2, lambda b, x, y: [b.binary(kind, x, y)])


def argmax(b, value, index, other, other_index):
    tie = b.binary("and", b.compare("eq", value, other), b.compare("lt", index, other_index))
    wins = b.binary("or", b.compare("gt", value, other), tie)
    return b.select(wins, value, other), b.select(wins, index, other_index)


def compose(b, scale, shift, later_scale, later_shift):
    """Affine maps: associative, but the order matters."""
    return b.binary("mul", scale, later_scale), b.binary("add", b.binary("mul", shift, later_scale), later_shift)


def random_case(seed):
    rng = np.random.default_rng(seed)
    warps, rank = int(rng.choice([1, 2, 4, 8, 32])), rng.integers(1, 4)
    total = rng.integers(0, 9 + warps.bit_length())
    shape = tuple(1 << int(bits) for bits in rng.multinomial(total, rng.dirichlet([1] * rank)))
    ordinary = blocked(shape, 32, warps, int(rng.integers(rank)), int(rng.choice([1, 2, 4])))
    return rng, Program(warps), random_layout(rng, shape, warps) if seed % 3 else ordinary, int(rng.integers(rank))


def small_numbers(rng, shape, dtype):
    return rng.integers(0 if dtype.kind in ("bool", "uint") else -50, 2 if dtype is ir.I1 else 50, shape)


@on_one_chip
@pytest.mark.parametrize("seed", range(60))
def test_reduction_over_a_random_layout(engine, seed):
    rng, p, layout, axis = random_case(seed)
    kind, dtype = SIMPLE[seed % len(SIMPLE)]
    x = p.load(small_numbers(rng, layout.shape, dtype), dtype, layout)
    p.store_every_copy(p.add(ir.Reduce((x,), axis, by(kind, dtype)), layout.without(axis)))
    y = p.load(small_numbers(rng, layout.shape, ir.F16), ir.F16, layout)
    index = p.load(np.indices(layout.shape)[axis], ir.I64, layout)
    for result in p.add(ir.Reduce((y, index), axis, scalar_block([ir.F16, ir.I64] * 2, argmax)), layout.without(axis)):
        p.store_every_copy(result)
    p.check(engine)


@on_one_chip
@pytest.mark.parametrize(
    ("shape", "warps", "run", "axis"), [((32, 256), 32, 8, 0), ((16, 512), 8, 4, 0), ((8, 1024), 32, 1, 1)]
)
def test_reduction_with_many_partial_results(engine, shape, warps, run, axis):
    layout, p = blocked(shape, 32, warps, run=run), Program(warps)
    x = p.load(small_numbers(np.random.default_rng(0), shape, ir.F32), ir.F32, layout)
    p.store_every_copy(p.add(ir.Reduce((x,), axis, by("add", ir.F32)), layout.without(axis)))
    p.check(engine)


@on_one_chip
@pytest.mark.parametrize("seed", range(12))
def test_all_holders_get_the_same_bits_although_rounding_depends_on_the_order(engine, seed):
    rng, p, layout, axis = random_case(seed + 100)
    x = p.load(rng.normal(size=layout.shape), ir.F32, layout)
    squares = p.add(ir.Binary("mul", x, x))
    lopsided = scalar_block([ir.F32] * 2, lambda b, x, y: [b.binary("add", x, b.binary("mul", y, 1.01))])
    for combine in (by("add", ir.F32), lopsided):
        p.store_every_copy(p.add(ir.Reduce((squares,), axis, combine), layout.without(axis)))
    for copies in p.results(engine)[1:]:
        assert (copies == copies[0]).all() and (copies > 0).all()


@on_chips
@pytest.mark.parametrize("kind", ["min", "max", "min_nan", "max_nan"])
def test_extremes_of_special_floats(engine, kind):
    nan, inf = np.nan, np.inf
    rows = [[nan] * 4, [nan, -3, -2, nan], [-inf, nan] * 2, [inf, nan] * 2, [0.0, -0.0] * 2, [-1e-45, 1e-45, 0, 0]]
    rows += [[-nan, 1, 2, -5], [-inf, inf, 0, 1]]
    layout, p = blocked((8, 32), 32, 8), Program(8)
    x = p.load(np.repeat(rows, 8, axis=1), ir.F32, layout)
    p.store_every_copy(p.add(ir.Reduce((x,), 1, by(kind, ir.F32)), layout.without(1)))
    p.check(engine)


def instructions(pattern, shape, layout, axis, kind="add", dtype=ir.F32):
    p = Program(1 << len(layout.warps))
    p.store(p.add(ir.Reduce((p.load(np.zeros(shape), dtype, layout),), axis, by(kind, dtype)), layout.without(axis)))
    return len(re.findall(pattern, p.compile("sm_90")[1]))


@pytest.mark.parametrize("warps", [2, 8, 32])
def test_reduction_across_warps_has_one_barrier(warps):
    assert instructions(r"\bbar(rier)?\.", (4096,), blocked((4096,), 32, warps, run=4), 0) == 1


def test_reduction_within_warps_needs_no_shared_memory():
    accumulator = Layout((64, 64), (2, 4, 64, 128, 256), (1024, 2048))
    assert instructions(r"\.shared\.|\bbar(rier)?\.", (64, 64), accumulator, 1) == 0
    assert instructions(r"shfl\.", (64, 64), accumulator, 1) == 4


def test_many_rows_share_their_shuffles():
    assert instructions(r"shfl\.", (16, 128), blocked((16, 128), 32, 4), 1) == 16  # not 16 * 5


@pytest.mark.parametrize(("kind", "dtype"), [("add", ir.I32), ("max", ir.U32), ("or", ir.I32), ("max", ir.F32)])
def test_a_warp_is_folded_by_one_instruction(kind, dtype):
    counts = [instructions(word, (32,), blocked((32,), 32, 1), 0, kind, dtype) for word in ("redux", "shfl")]
    assert counts == [1, 0]


@on_one_chip
@pytest.mark.parametrize("seed", range(60))
def test_scan_over_a_random_layout(engine, seed):
    rng, p, layout, axis = random_case(seed + 200)
    kind, dtype = SIMPLE[seed % len(SIMPLE)]
    x = p.load(small_numbers(rng, layout.shape, dtype), dtype, layout)
    p.store_every_copy(p.add(ir.Scan((x,), axis, by(kind, dtype), reverse=bool(rng.integers(2)))))
    maps = tuple(p.load(rng.integers(0, 1000, layout.shape) * 2 + 1, ir.I32, layout) for _ in range(2))
    for result in p.add(ir.Scan(maps, axis, scalar_block([ir.I32] * 4, compose), reverse=bool(seed % 2))):
        p.store_every_copy(result)
    p.check(engine)


@on_one_chip
def test_combination_may_branch(engine):
    def larger(b, x, y):
        return b.branch(b.compare("gt", x, y), lambda: [x], lambda: [y])

    layout, p = blocked((4, 128), 32, 4, run=2), Program()
    x = p.load(small_numbers(np.random.default_rng(0), layout.shape, ir.I32), ir.I32, layout)
    p.store_every_copy(p.add(ir.Reduce((x,), 1, scalar_block([ir.I32] * 2, larger)), layout.without(1)))
    p.store(p.add(ir.Scan((x,), 1, scalar_block([ir.I32] * 2, larger))))
    p.check(engine)


@on_one_chip
@pytest.mark.parametrize("seed", range(48))
def test_gather_between_random_layouts(engine, seed):
    rng, p, layout, axis = random_case(seed + 300)
    dtype, wanted = SIMPLE[seed % len(SIMPLE)][1], layout
    if seed % 2:
        shape = (*layout.shape[:axis], 1 << int(rng.integers(3)), *layout.shape[axis + 1 :])
        wanted = random_layout(rng, shape, p.warps)
    x = p.load(small_numbers(rng, layout.shape, dtype), dtype, layout)
    index = p.load(rng.integers(0, layout.shape[axis], wanted.shape), (ir.I32, ir.I64, ir.U16)[seed % 3], wanted)
    p.store_every_copy(p.add(ir.Gather(x, index, axis), wanted))
    p.check(engine)


def test_gather_within_a_warp_needs_no_shared_memory():
    p = Program()
    x, index = (p.load(np.zeros((16, 32)), dtype) for dtype in (ir.F32, ir.I32))
    p.store(p.add(ir.Gather(x, index, 1)))
    assert ".shared." not in p.compile("sm_90")[1]


@on_one_chip
@pytest.mark.parametrize("seed", range(12))
def test_histogram_counts_each_element_once(engine, seed):
    rng = np.random.default_rng(seed)
    size, bins, p = 1 << int(rng.integers(11)), 1 << int(rng.integers(10)), Program(int(rng.choice([1, 4])))
    layout, dtype = random_layout(rng, (size,), p.warps), (ir.I32, ir.I8, ir.I64, ir.U16)[seed % 4]
    values = rng.integers(-3, bins + 3, size) + (rng.integers(0, 2, size) << 32)
    x, mask = p.load(values.astype(f"i{dtype.itemsize}"), dtype, layout), p.load(rng.random(size) < 0.7, ir.I1, layout)
    histogram = ir.Histogram(x, bins, mask if seed % 3 else None)
    p.store_every_copy(p.add(histogram, random_layout(rng, (bins,), p.warps)))
    p.check(engine)


@triton.jit
def stores(x, pointer):
    tl.store(pointer, x)
    return x


@triton.jit
def counts(x, pointer):
    return tl.atomic_add(pointer, x)


@triton.jit
def sums(x, pointer):
    return tl.sum(x + tl.arange(0, 128))


@triton.jit
def mapping(out, FUNCTION: tl.constexpr):
    at = tl.arange(0, 128)
    tl.store(out + at, tl.map_elementwise(FUNCTION, at, out + at))


@pytest.mark.parametrize(("function", "complaint"), [(stores, "store"), (counts, "atomic"), (sums, "blocks")])
def test_code_that_each_thread_runs_alone_cannot_act_for_the_program(function, complaint):
    with pytest.raises(ir.CompileError, match=f"applied to scalars and cannot .* {complaint}"):
        mapping[(1,)](np.zeros(128, np.int32), function)


@on_one_chip
def test_weights_stay_packed_until_a_reduction_is_over(engine):
    p, rng = Program(4, 8), np.random.default_rng(0)
    weights = p.add(ir.Cast(p.load(small_numbers(rng, 1024, ir.BF16), ir.BF16), ir.F32))
    x = p.load(small_numbers(rng, 1024, ir.F32), ir.F32)
    total = p.add(ir.Broadcast(p.add(ir.Reduce((x,), 0, by("add", ir.F32))), (1024,)), x.layout)
    p.store(p.add(ir.Binary("mul", total, weights)))
    p.check(engine)
    before, after = p.compile("sm_90")[1].split("bar.sync")
    assert [part.count(str(0xFFFF_0000)) for part in (before, after)] == [0, 4]


@on_one_chip
@pytest.mark.parametrize("seed", range(12))
def test_partial_results_go_in_rounds_when_memory_is_short(engine, seed):
    rng, p = np.random.default_rng(seed), Program(8)
    p.exchange_bytes, shape = 1024, (16, 512)
    x = p.load(rng.integers(-99, 99, shape), ir.I32, random_layout(rng, shape, 8))
    add = scalar_block([ir.I32] * 2, lambda b, left, right: [b.binary("add", left, right)])
    p.store(p.add(ir.Scan((x,), 0, add)) if seed % 2 else p.add(ir.Reduce((x,), 0, add), x.layout.without(0)))

    p.check(engine)
    assert p.compile("sm_90")[0].shared_bytes <= 2048  # a reduction may have two tables
