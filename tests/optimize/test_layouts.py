"""Layouts are chosen so that data moves between threads only where it must."""

import numpy as np
import pytest
from compiling import blank, check, on_both_chips, source_line, tile, whole

import headrace as triton
import headrace.language as tl
from headrace import ir
from headrace.ir.plan import Within


def conversions(block):
    return [op.result.shape for op in block.find(ir.Convert)]


@triton.jit
def normalised(x, weights, out, n):
    inside = tl.arange(0, 256)[None, :] < n
    rows = tl.load(x + tile(8, 256), inside).to(tl.float32)
    scaled = (rows - tl.max(rows, 1)[:, None]) * tl.load(weights + tl.arange(0, 256))[None, :]
    tl.store(out + tile(8, 256), scaled, inside)


def test_loads_arithmetic_reductions_and_stores_agree_on_one_layout():
    code = check(normalised, whole(8, 256), whole(256, dtype="float32"), blank(8, 256, dtype="float16"), 240)

    assert not conversions(code.expanded)
    assert set(code.instructions(r"(?:ld|st)\.global")) == {"ld.global.v4.b32", "st.global.v4.b32"}


@triton.jit
def transposed(x, out, n):
    inside = tl.arange(0, 64)[:, None] < n
    tl.store(out + tile(64, 64), tl.load(x + tile(64, 64), inside).T + 1, inside)


def test_a_transpose_converts_its_data_once_and_never_an_address_or_a_mask():
    code = check(transposed, whole(64, 64), blank(64, 64, dtype="float16"), 50)

    assert [op.result.dtype for op in code.expanded.find(ir.Convert)] == [ir.F16]
    assert set(code.instructions(r"(?:ld|st)\.global")) == {"ld.global.v4.b32", "st.global.v4.b32"}


@triton.jit
def attention_like(q, kv, out, n):
    queries, acc, top = tl.load(q + tile(64, 32)), tl.zeros((64, 32), tl.float32), tl.zeros((64,), tl.float32)
    for i in range(n):
        keys = tl.load(kv + i * 1024 + tile(32, 32))
        scores = tl.dot(queries, keys.T)
        top = tl.maximum(top, tl.max(scores, 1))
        acc = tl.dot((scores - top[:, None]).to(tl.float16), keys, acc * 2)
    tl.store(out + tile(64, 32), acc)


@on_both_chips
def test_one_dots_result_is_the_next_ones_operand_where_it_lies(chip):
    code = check(attention_like, whole(64, 32), whole(3, 32, 32), blank(64, 32), 3, chip=chip)

    assert not conversions(code.loop.body)
    assert code.assemble().notes == ()


@triton.jit
def shuffled(x, out):
    low, high = tl.load(x + tile(16, 64)).reshape(16, 32, 2).split()
    mixed = tl.join(high, tl.cumsum(low, 1)).permute(2, 0, 1).reshape(32, 32)
    tl.store(out + tile(32, 32), mixed + tl.sum(mixed, 0)[:, None])


@pytest.mark.parametrize("warps", [1, 2, 4, 8, 16, 32])
def test_no_number_of_warps_changes_a_result(warps):
    code = check(shuffled, whole(16, 64, dtype="int32"), blank(32, 32, dtype="int32"), num_warps=warps)

    assert code.plan.threads == 32 * warps


@triton.jit
def wrapped(x, out, start, n):
    tl.store(out + tl.arange(0, 512), tl.load(x + 64 + (start + tl.arange(0, 512)) % n))


@pytest.mark.parametrize(("start", "load"), [(16, "ld.global.v4.b32"), (-16, "ld.global.b32")])
def test_a_remainder_is_contiguous_only_under_a_guard_that_its_dividend_is_not_negative(start, load):
    code = check(wrapped, np.arange(128, dtype=np.int32), blank(512, dtype="int32"), start, 48)

    assert set(code.instructions(r"ld\.global")) == {load}
    assert any(isinstance(guard, Within) for guard in code.plan.guards) == (start > 0)


def test_an_access_that_is_narrow_for_want_of_alignment_is_remarked_on():
    code = check(normalised, whole(8, 256), whole(256, dtype="float32"), blank(8, 256, dtype="float16"), 239)

    assert [source_line(remark)[:8] for remark in code.missed("16-byte access")] == ["rows = t", "tl.store"]


@triton.jit
def product_of_odd_rows(a, b, out, n, stride, DEPTH: tl.constexpr):
    acc, at = tl.zeros((64, 64), tl.float32), tl.arange(0, 64)[:, None] * stride + tl.arange(0, DEPTH)
    for i in range(n):
        acc = tl.dot(tl.load(a + at + i * DEPTH), tl.load(b + at + i * DEPTH).T, acc)
    tl.store(out + tile(64, 64), acc)


@pytest.mark.parametrize("depth", [32, 64, 128])
def test_narrow_loads_reach_a_dots_buffer_without_a_conversion(depth):
    code = check(product_of_odd_rows, whole(64, 385), whole(64, 385, seed=1), blank(64, 64), 3, 385, DEPTH=depth)

    assert code.loop.body.find(ir.WriteShared) and not code.loop.body.find(ir.Convert)
