"""A mask's indices are compared by their gap from the bound, which must be right wherever in its type that lies."""

import numpy as np
import pytest
from compiling import blank, check, tile

import headrace as triton
import headrace.language as tl


@triton.jit
def compare_all(out, left, right):
    bits = (left < right) + 2 * (left <= right) + 4 * (left > right) + 8 * (left >= right)
    tl.store(out, bits + 16 * (left == right) + 32 * (left != right))


@triton.jit
def masks(starts, out, n):
    """Rows against columns, as in a causal mask; and each against a scalar, on either side."""
    for i in range(n * n):
        first, second = tl.load(starts + i // n), tl.load(starts + i % n)
        rows, columns = first * 64 + tl.arange(0, 64)[:, None], second * 64 + tl.arange(0, 64)[None, :]
        at = out + i * 3 * 4096 + tile(64, 64)
        compare_all(at, rows, columns)
        compare_all(at + 4096, rows, second * 64 + 21)
        compare_all(at + 8192, first * 64 + 43, rows + columns - second * 64)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_tiles_at_the_ends_of_their_type_and_far_apart(dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    starts = np.array([least // 64, least // 64 + 1, most // 64, 1, min(1 << 26, most // 128)], dtype)

    check(masks, starts, blank(25 * 3 * 4096, dtype="int32"), len(starts))


@triton.jit
def causal(starts, out):
    rows, columns = tl.load(starts) * 64 + tl.arange(0, 64), tl.load(starts + 1) * 64 + tl.arange(0, 64)
    ones = tl.full((64, 16), 1, tl.float16)
    tl.store(out + tile(64, 64), tl.where(rows[:, None] > columns[None, :], tl.dot(ones, ones.T), 0))


def test_a_causal_mask_of_wide_indices_takes_one_wide_comparison():
    code = check(causal, np.array([5, 5], "int64"), blank(64, 64))

    assert len(code.instructions(r"setp\.\w+\.[su]64")) == 1
