"""Ranges, repeated addresses, unrolling, and what is cheaper to convert than to repeat."""

import numpy as np
import pytest

import headrace as triton
import headrace.language as tl
from headrace import ir
from tests.support.compiling import blank, check, mnemonics, tile, whole


@triton.jit
def rows_and_columns(out, first):
    i = tl.arange(0, 1024)
    tl.store(out + i, (first + i) // 48 * 100 + (first + i) % 48)


@pytest.mark.parametrize("first", [96, -512])
def test_a_division_ignores_signs_only_while_launches_keep_its_dividend_natural(first):
    code = check(rows_and_columns, blank(1024, dtype="int32"), first)

    assert {op.natural for op in code.expanded.find(ir.Binary) if op.kind == "div"} == {first >= 0}


@triton.jit
def paged(table, length, out):
    total = tl.zeros([32], tl.int32)
    for j in range(tl.cdiv(tl.load(length), 32)):
        total += tl.load(table + (j * 32 + tl.arange(0, 32)) // 16)
    tl.store(out + tl.arange(0, 32), total)


def test_an_index_that_cannot_overflow_needs_no_guard_even_if_its_bound_is_loaded():
    code = check(paged, whole(6, dtype="int32", high=99), np.int32([70]), blank(32, dtype="int32"))

    assert not code.plan.guards
    assert [load.result.shape for load in code.expanded.find(ir.Load) if load.result.shape] == [(2,)]


@triton.jit
def dequantise(packed, scales, out, first, GROUP: tl.constexpr, SKIPPED: tl.constexpr = 0):
    packed, scales = packed + SKIPPED, scales + SKIPPED
    k, n = first + tl.arange(0, 32)[:, None], tl.arange(0, 64)[None, :]
    nibbles = (tl.load(packed + n * 64 + k // 2) >> k % 2 * 4) & 15
    tl.store(out + tile(32, 64), nibbles * tl.load(scales + k // GROUP * 64 + n, n < 60, 2.0))


@pytest.mark.parametrize(("group", "rows"), [(128, 2), (8, 4), (3, 32)])
def test_a_load_of_repeated_addresses_shrinks(group, rows):
    code = check(
        dequantise, whole(64, 64, dtype="uint8", low=0, high=255), whole(32, 64), blank(32, 64), 32, GROUP=group
    )

    assert [load.result.shape for load in code.expanded.find(ir.Load)] == [(16, 64), (rows, 64)]


def test_a_quotient_of_negative_indices_does_not_repeat_evenly():
    packed, scales = whole(66, 64, dtype="uint8", low=0, high=255), whole(32, 64)
    code = check(dequantise, packed, scales, blank(32, 64), -16, GROUP=8, SKIPPED=128)

    assert [load.result.shape for load in code.expanded.find(ir.Load)] == [(32, 64), (32, 64)]


@triton.jit
def total(x, out, N: tl.constexpr, EXTRA: tl.constexpr = None, FACTOR: tl.constexpr = None):
    i, sums = tl.arange(0, 128), tl.zeros([128], tl.float32)
    for start in tl.range(0, N, 128, loop_unroll_factor=FACTOR):
        sums += tl.load(x + start + i, start + i < N)
        if EXTRA == "store":
            tl.store(out + i, sums)
        if EXTRA == "reduce":
            sums -= tl.max(sums)
    tl.store(out + i, sums)


@pytest.mark.parametrize(
    ("constants", "loads"),
    [
        ({"N": 1000}, 8),
        ({"N": 128 * 67}, 8 + 3),
        ({"N": 128 * 67, "EXTRA": "store"}, 1),
        ({"N": 1000, "EXTRA": "reduce"}, 1),
        ({"N": 1000, "EXTRA": "reduce", "FACTOR": 8}, 8),
        ({"N": 1000, "EXTRA": "store", "FACTOR": 8}, 1),
    ],
)
def test_a_constant_loop_is_unrolled_if_its_loads_can_then_go_together(constants, loads):
    code = check(total, whole(constants["N"], dtype="float32"), blank(128), **constants)

    assert len(code.instructions(r"ld\.global")) == loads


@pytest.mark.parametrize(("n", "masked"), [(128 * 70, False), (128 * 70 - 1, True)])
def test_a_mask_that_is_always_true_is_dropped(n, masked):
    *_, last = check(total, whole(n, dtype="float32"), blank(128), N=n).expanded.find(ir.Load)

    assert (last.mask is not None) == masked


@triton.jit
def smoothed(x, out, START: tl.constexpr, STOP: tl.constexpr, STEP: tl.constexpr, WIDTH: tl.constexpr):
    at, mean = x + tl.arange(0, WIDTH), tl.zeros([WIDTH], tl.int32)
    for i in range(START, STOP, STEP):
        value = tl.load(at)
        mean = value if i == START else (mean * 3 + value + i % 7) // 2
        at += WIDTH
    tl.store(out + tl.arange(0, WIDTH), mean)


@pytest.mark.parametrize(
    ("trips", "width", "batched"),
    [
        (range(98), 128, True),
        (range(200, -9, -3), 256, True),
        (range(98), 512, False),
        (range(0, 2**31 - 1, 2**24), 128, False),
    ],
)
def test_a_long_loop_with_few_bytes_in_flight_issues_the_loads_of_several_trips_first(trips, width, batched):
    bounds = {"START": trips.start, "STOP": trips.stop, "STEP": trips.step, "WIDTH": width}
    code = check(smoothed, whole(len(trips), width, dtype="int32"), blank(width, dtype="int32"), **bounds)

    assert bool(code.done("unrolling")) == batched
    if batched:
        assert mnemonics(code.loop.body, ir.Load, ir.If)[:8] == ["load"] * 8


@triton.jit
def dropout(x, y, kept, seed):
    i = tl.arange(0, 2048)
    keep = tl.rand(seed, i) > 0.5
    tl.store(kept + i, keep)
    tl.store(y + i, tl.load(x + i) * keep)


def test_random_numbers_are_made_once_for_accesses_of_different_widths():
    code = check(dropout, whole(2048), blank(2048, dtype="float16"), blank(2048, dtype="int8"), 7)

    assert 16 * 10 < len(code.instructions(r"mul\.wide\.u32")) <= 16 * 20


@triton.jit
def accumulate(x, out):
    i = tl.arange(0, 1024)
    tl.atomic_add(out + i, tl.load(x + i).to(tl.float32), sem="relaxed")


def test_each_instruction_of_a_widening_atomic_writes_whole_sectors():
    code = check(accumulate, whole(1024), blank(1024))

    assert code.expanded.find(ir.Atomic)[0].value.layout.run(0) == 4
    assert not code.expanded.find(ir.Convert)


@triton.jit
def products(a, b, sums, out, n, LOOKS: tl.constexpr, STORES: tl.constexpr):
    acc = tl.zeros([32, 32], tl.float32)
    if STORES:
        tl.store(out, 0.0)
    for k in range(n):
        acc = tl.dot(tl.load(a + k * 1024 + tile(32, 32)), tl.load(b + k * 1024 + tile(32, 32)), acc)
        old = tl.atomic_add(sums + tl.arange(0, 32), tl.sum(acc, 1))
        if LOOKS:
            acc += old[:, None]
    tl.store(out + tile(32, 32), acc)


@pytest.mark.parametrize(
    ("looks", "stores", "ordering"), [(False, False, "relaxed"), (False, True, "release"), (True, False, "acq_rel")]
)
def test_loads_run_ahead_of_an_atomic_only_if_it_just_accumulates(looks, stores, ordering):
    code = check(products, whole(3, 32, 32), whole(3, 32, 32), blank(32), blank(32, 32), 3, LOOKS=looks, STORES=stores)

    assert {op.ordering for op in code.expanded.find(ir.Atomic)} == {ordering}
    assert bool(code.expanded.find(ir.CopyAsync)) != looks


@triton.jit
def running_mean(x, out, n, period):
    i, mean, count = tl.arange(0, 512), tl.zeros([512], tl.float32), tl.zeros([512], tl.float32)
    for trip in range(n):
        count += 1
        mean += tl.load(x + (trip + n // period) * 512 + i) * count
    tl.store(out + i, mean)


def test_a_carried_tile_of_equal_elements_takes_one_register():
    code = check(running_mean, whole(4, 512, dtype="float32"), blank(512), 3, 2)

    assert len(code.instructions(r"add\.f32")) == 4 + 1


def test_an_invariant_division_leaves_its_loop_even_if_that_may_not_run():
    code = check(running_mean, whole(4, 512, dtype="float32"), blank(512), 0, 0)

    assert not [op for loop in code.expanded.find(ir.For) for op in loop.body.find(ir.Binary) if op.kind == "div"]


@triton.jit
def copy_rows(x, y, n):
    for row in range(n):
        tl.store(y + row * 128 + 127 - tl.arange(0, 128), tl.load(x + row * 128 + tl.arange(0, 128)))
        tl.store(y + (n + row) * 128 + tl.arange(0, 128), tl.load(x + (n + row) * 128 + tl.arange(0, 128)))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_loop_orders_its_loads_after_its_stores_only_if_the_arguments_overlap(in_place):
    x = whole(5, 128)
    code = check(copy_rows, x[:4], x[1:] if in_place else blank(4, 128, dtype="float16"), 2)

    assert (ir.plan.Disjoint(0, 1) in code.plan.guards) != in_place


@triton.jit
def double_in_place(x, n, STEP: tl.constexpr):
    for start in range(0, n, STEP):
        at = x + start + tl.arange(0, 256)
        tl.store(at, tl.load(at) * 2)


@pytest.mark.parametrize("step", [256, 255, 128])
def test_a_loop_needs_no_barrier_only_if_its_trips_keep_clear_of_each_other(step):
    code = check(double_in_place, whole(1024, dtype="float32"), 512, STEP=step)

    assert bool(code.instructions(r"bar\.sync")) == (step < 256)


@triton.jit
def fill_wrapped_rows(x, first):
    for row in range(3):
        tl.store(x + row * 256 + (first * 256 + tl.arange(0, 256)) % 400, row)


def test_a_row_that_wraps_may_meet_the_next_trips():
    assert check(fill_wrapped_rows, blank(1024), 1).instructions(r"bar\.sync")
