"""Tiles whose place and length are loaded from memory are TMA copies, whole or in runs, and read zeros past the end."""

import numpy as np
import pytest
import torch
from compiling import blank, check, compiled, interpreted, tile, whole
from devices import DEVICE

import headrace as triton
import headrace.language as tl
from headrace import ir
from headrace.ir.plan import Compact
from headrace.ir.text import parse_kernel

TMA = {"infer_boxes": True, "specialize": True}


@triton.jit
def segments(
    x,
    w,
    out,
    firsts,
    lengths,
    stride,
    INDEX: tl.constexpr = tl.int32,
    SHIFT: tl.constexpr = False,
    TRIPS: tl.constexpr = 3,
):
    first, length = tl.load(firsts + tl.program_id(0)), tl.load(lengths + tl.program_id(0))
    rows, acc = tl.arange(0, 64)[:, None], tl.zeros((64, 64), tl.float32)
    for n in range(0, TRIPS * 64, 64):
        at = (first + n + rows).to(INDEX).to(first.dtype) * stride + tl.arange(0, 64)
        inside = first + n + rows < first + length if SHIFT else n + rows < length
        acc = tl.dot(tl.load(x + at, inside), tl.load(w + tile(64, 64)), acc)
    tl.store(out + (first + rows) * stride + tl.arange(0, 64), acc, rows < length)


def laid_out(firsts, lengths, dtype="int32"):
    """Arguments in which each row that no sequence has is NaN."""
    x = np.full((400, 64), np.nan, "float16")
    for first, length in zip(firsts, lengths, strict=True):
        count = min(max(length, 0), 192)
        start = first % (1 << 26)
        x[start : start + count] = whole(count, 64)
    return x, whole(64, 64), blank(400, 64), np.array(firsts, dtype), np.array(lengths, dtype), 64


def windows(code):
    return [remark for remark in code.done("TMA copy") if "window" in remark.message]


@pytest.mark.parametrize("specialize", [True, False])
def test_rows_beyond_a_loaded_length_read_zero_and_are_not_stored(specialize):
    code = check(
        segments, *laid_out([1, 140, 150, 220], [131, 0, 64, 1]), grid=(4,), **TMA | {"specialize": specialize}
    )

    assert len(windows(code)) == 2


def test_two_trips_do_not_repay_a_window():
    assert not windows(check(segments, *laid_out([1], [100]), TRIPS=2, **TMA))


@pytest.mark.parametrize(
    ("dtype", "length"),
    [("int32", -(2**31)), ("int32", 2**31 - 1), ("int64", -(2**63)), ("int64", 2**63 - 1), ("int64", 2**32 + 3)],
)
def test_a_length_may_be_any_number_of_its_type(dtype, length):
    assert windows(check(segments, *laid_out([3], [length], dtype), INDEX=getattr(tl, dtype), **TMA))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_sequence_may_start_before_its_argument(dtype):
    x, w, out, firsts, lengths = (torch.tensor(each, device=DEVICE) for each in laid_out([6], [50], dtype)[:-1])

    launched = segments[(1,)](x[96:], w, out[96:], firsts - 96, lengths, 64, getattr(tl, dtype))

    assert torch.equal(out[6:56], x[6:56].float() @ w.float())
    assert "cp.async.bulk.tensor.4d" in launched.asm["ptx"] or not launched.target.tma


def test_an_offset_wraps_as_it_does_in_the_source():
    assert windows(check(segments, *laid_out([2**26 + 5], [70]), **TMA))


def test_only_offsets_that_might_wrap_need_an_argument_to_be_short():
    short = frozenset({Compact(0, 2**32), Compact(2, 2**33)})
    narrow, wide = laid_out([0], [1]), laid_out([0], [1], "int64")

    assert short <= set(compiled(segments, *narrow, **TMA).plan.guards)
    assert not windows(compiled(segments, *narrow, refused=short, **TMA))
    assert windows(compiled(segments, *wide, INDEX=tl.int64, refused=short, **TMA))


@pytest.mark.parametrize(
    ("constants", "reason"),
    [({"INDEX": tl.int16}, "offsets may wrap"), ({"SHIFT": True}, "index in its mask may wrap")],
)
def test_a_wrap_that_cannot_be_ruled_out_keeps_the_pointers(constants, reason):
    code = check(segments, *laid_out([3], [70]), **constants, **TMA)

    assert reason in code.missed("TMA copy")[0].message


@triton.jit
def paged(x, w, out, table, lengths, PAGE: tl.constexpr, MASK: tl.constexpr = "same", HINT: tl.constexpr = False):
    length, acc = tl.load(lengths), tl.zeros((64, 64), tl.float32)
    for n in range(0, length, 64):
        tokens = n + tl.arange(0, 64)
        known = tokens < length - 3 if MASK == "shorter" else tokens < length if MASK == "same" else tokens >= 0
        rows = tl.load(table + tokens // PAGE, known, 0) * PAGE + tokens % PAGE
        if HINT:
            rows = tl.max_contiguous(tl.multiple_of(rows, 64), 64)
        keys = tl.load(x + rows[:, None] * 64 + tl.arange(0, 64), tokens[:, None] < length)
        acc = tl.dot(keys, tl.load(w + tile(64, 64)), acc)
    tl.store(out + tile(64, 64), acc)


def in_pages(page, length=150):
    table = np.random.default_rng(0).permutation(256 // page).astype("int32")
    x, tokens = np.full((256, 64), np.nan, "float16"), np.arange(length)
    x[table[tokens // page] * page + tokens % page] = whole(length, 64)
    return x, whole(64, 64), blank(64, 64), table, np.array([length], "int32")


@pytest.mark.parametrize("mask", ["same", "none"])
@pytest.mark.parametrize(("page", "runs"), [(16, 4), (32, 2), (128, 1)])
def test_each_page_is_one_copy(page, runs, mask):
    code = check(paged, *in_pages(page), PAGE=page, MASK=mask, **TMA)

    assert [len(copy.later) for copy in code.expanded.find(ir.TmaLoad)] == [4 * (runs - 1), 0]
    assert not code.expanded.find(ir.CopyAsync)


@pytest.mark.parametrize("chip", ["sm_90", "sm_100"])
def test_pages_need_no_producer(chip):
    assert windows(check(paged, *in_pages(16), PAGE=16, infer_boxes=True, specialize=False, chip=chip))


@pytest.mark.parametrize(
    ("constants", "reason"),
    [
        ({"PAGE": 4}, "not known to be neighbours"),
        ({"PAGE": 16, "MASK": "shorter"}, "under a mask that is not part of its own"),
    ],
)
def test_rows_that_may_not_be_in_long_runs_are_copied_one_by_one(constants, reason):
    code = check(paged, *in_pages(constants["PAGE"]), **constants, **TMA)

    assert not windows(code)
    assert any(reason in remark.message for remark in code.missed("TMA copy"))


def test_a_hint_that_rows_are_neighbours_is_not_believed():
    assert not windows(compiled(paged, *in_pages(4), PAGE=4, HINT=True, **TMA))


RUNS = """
kernel runs(%x: *fp32, %out: *fp32) {
  %0: i32 = constant 0, i32
  %4: i32 = constant 4, i32
  %7: i32 = constant 7, i32
  %8: i32 = constant 8, i32
  %one: i64 = constant 1, i64
  %four: i64 = constant 4, i64
  %t: fp32[4, 4] = load_box %x, (%8, %4), (%four, %one), (%4, %0), (4, 4), later=(%7, %0)
  store_box %out, (%4, %4), (%four, %one), (%0, %0), %t
}
"""


def test_each_run_of_a_box_has_its_own_origin():
    x = np.arange(1, 33, dtype="float32").reshape(8, 4)
    _, out = interpreted(parse_kernel(RUNS), x, blank(4, 4))

    assert out.tolist() == [*x[[4, 5, 7]].tolist(), [0] * 4]
