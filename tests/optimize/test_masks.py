"""Masks on a dot's result are skipped only on the trips for which they are true everywhere."""

import numpy as np
import pytest
from compiling import blank, check, tile, whole

import headrace as triton
import headrace.language as tl


@triton.jit
def masked_sums(a, limits, out, n, AS_LOWER: tl.constexpr):
    x, limit, total = tl.load(a + tile(32, 32)), tl.load(limits), tl.zeros((32, 32), tl.float32)
    for start in range(0, n, 32):
        columns = (start + tl.arange(0, 32)[None, :]).to(limit.dtype)
        inside = columns > limit if AS_LOWER else columns < limit
        total += tl.where(inside, tl.dot(tl.load(a + start * 32 + tile(32, 32)), x), 1.0)
    tl.store(out + tile(32, 32), total)


@pytest.mark.parametrize("as_lower", [False, True])
@pytest.mark.parametrize(
    ("dtype", "limit"),
    [
        ("int32", 40),
        ("int32", -(2**31)),
        ("int64", 40),
        ("int64", -(2**63)),
        ("int64", 2**63 - 1),
        ("uint64", 2**64 - 1),
    ],
)
def test_a_limit_may_be_any_number_of_its_type(dtype, limit, as_lower):
    code = check(masked_sums, whole(96, 32), np.array([limit], dtype), blank(32, 32), 96, AS_LOWER=as_lower)

    assert code.done("mask")


@triton.jit
def long_mask(a, out, n, TERMS: tl.constexpr):
    rows, total = tl.arange(0, 32)[:, None], tl.zeros((32, 32), tl.float32)
    for i in range(n):
        inside = rows < n * 10
        for k in tl.static_range(TERMS):
            inside = inside & (rows < i * 30 + k) & inside
        total += tl.where(inside, tl.dot(tl.load(a + i * 1024 + tile(32, 32)), tl.load(a + tile(32, 32))), 1.0)
    tl.store(out + tile(32, 32), total)


def test_a_mask_that_names_its_parts_many_times_is_read_once():
    assert check(long_mask, whole(96, 32), blank(32, 32), 3, TERMS=40).done("mask")


@triton.jit
def shifted_mask(a, numbers, out):
    shift, length, total = tl.load(numbers), tl.load(numbers + 1), tl.zeros((32, 32), tl.float32)
    for start in range(0, length, 32):
        inside = shift + tl.arange(0, 32)[:, None] >= start + tl.arange(0, 32)
        total += tl.where(inside, tl.dot(tl.load(a + start * 32 + tile(32, 32)), tl.load(a + tile(32, 32))), 1.0)
    tl.store(out + tile(32, 32), total)


@pytest.mark.parametrize("shift", [30, 31, 70, -(2**31), 2**31 - 32, 2**31 - 31])
def test_an_index_that_starts_at_a_loaded_number_may_wrap_within_its_tile(shift):
    assert check(shifted_mask, whole(96, 32), np.array([shift, 96], "int32"), blank(32, 32)).done("mask")
