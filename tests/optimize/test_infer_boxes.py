"""Pointer accesses as TMA copies: what is recognised, what is refused, and each guard from both sides."""

import numpy as np
import pytest
from compiling import blank, check, compiled, source_line, tile, whole

import headrace as triton
import headrace.language as tl
from headrace import ir
from headrace.ir.intervals import bounds
from headrace.ir.plan import Within

BOXES = {"infer_boxes": True}


def loads(code):
    """How many of the loop's loads are TMA copies, and how many are not."""
    return len(code.loop.body.find(ir.TmaLoad)), len(code.loop.body.find(ir.CopyAsync) + code.loop.body.find(ir.Load))


@triton.jit
def matmul(a, b, c, M, N, K, lda, ldb, ldc, shift, STYLE: tl.constexpr = "carried", OTHER: tl.constexpr = 0.0):
    rows, cols, ks = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 32), tl.arange(0, 32)
    left, acc = a + rows[:, None] * lda + ks[None, :], tl.zeros((64, 32), tl.float32)
    block = tl.make_block_ptr(a, (M, K), (lda, 1), (tl.program_id(0) * 64, 0), (64, 32), (1, 0))
    for k in range(0, K, 32):
        inside = (rows[:, None] < M) & (ks[None, :] < K - k)
        if STYLE == "carried":
            x = tl.load(left, inside, OTHER)
            left += 32
        elif STYLE == "shuffled":
            x = tl.load(
                k + ks + a + lda * rows[:, None] * 2 - rows[:, None] * lda, (ks + k <= K - 1) & (rows < M)[:, None]
            )
        elif STYLE == "transposed":
            x = tl.load(a + (k + ks)[:, None] + rows[None, :] * lda, inside.T).T
        elif STYLE == "block pointer":
            x = tl.load(block, boundary_check=(0, 1))
            block = tl.advance(block, (0, 32))
        elif STYLE == "wrapped":
            x = tl.load(a + (rows % M)[:, None] * lda + k + ks, k + ks < K)
        elif STYLE == "shifted":
            x = tl.load(a + 64 * lda + (rows + shift)[:, None] * lda + k + ks, (rows + shift)[:, None] < M - 64)
        elif STYLE == "idle bound":
            x = tl.load(
                a + shift + (rows - tl.program_id(0) * 128)[:, None] * lda + k + ks, tl.arange(0, 64)[:, None] >= 0
            )
        elif STYLE == "triangle":
            x = tl.load(left + k, inside & (ks[None, :] < rows[:, None]))
        acc = tl.dot(x, tl.load(b + (k + ks)[:, None] * ldb + cols, ((k + ks)[:, None] < K) & (cols < N)), acc)
    tl.store(c + rows[:, None] * ldc + cols, acc, (rows[:, None] < M) & (cols < N))


def run(M=100, N=32, K=80, lda=96, ldc=32, start=0, shift=0, **keywords):
    a = whole(192 * lda + start)[start:]
    arrays = a, whole(96, 32), blank(128, ldc)
    return check(matmul, *arrays, M, N, K, lda, 32, ldc, shift, grid=(2,), **BOXES | keywords)


def test_a_bound_on_the_place_in_a_tile_is_no_edge_of_the_tensor():
    run(STYLE="idle bound", K=64, shift=64 * 96)


@pytest.mark.parametrize("style", ["carried", "shuffled", "transposed", "block pointer"])
def test_any_way_of_writing_a_box_is_the_same_box(style):
    code = run(STYLE=style)

    assert loads(code) == (2, 0)
    assert len(code.expanded.find(ir.TmaStore)) == 1
    left = next(entry for entry in code.plan.tensor_maps if entry.name == "a")
    params = [0, 0, 0, 100, 32, 80, 96, 32, 32, 0]
    assert [bounds(length, params, (2, 1, 1))[0] for length in left.extents + left.strides] == [100, 80, 96, 1]


def test_the_edge_of_a_load_need_not_be_aligned():
    assert loads(run(K=75, N=27))[0] == 2


@pytest.mark.parametrize(("N", "bulk"), [(24, True), (27, False)])
def test_the_edge_of_a_store_must_be_aligned(N, bulk):
    assert bool(run(N=N).expanded.find(ir.TmaStore)) == bulk


@pytest.mark.parametrize(("lda", "boxes"), [(96, 2), (104, 2), (100, 1), (97, 1)])
def test_a_stride_must_be_a_multiple_of_16_bytes(lda, boxes):
    assert loads(run(lda=lda)) == (boxes, 2 - boxes)


@pytest.mark.parametrize(("start", "boxes"), [(8, 2), (3, 1)])
def test_a_view_must_start_at_a_multiple_of_16_bytes(start, boxes):
    assert loads(run(start=start)) == (boxes, 2 - boxes)


@pytest.mark.parametrize("M", [128, 64, 80])
def test_a_remainder_whose_surplus_is_not_stored_is_a_mask(M):
    assert loads(run(M=M, STYLE="wrapped")) == (2, 0)


@pytest.mark.parametrize(("shift", "boxes"), [(16, 2), (-16, 1)])
def test_a_negative_index_reads_memory_where_a_box_would_read_zeros(shift, boxes):
    assert loads(run(M=160 - 32, K=96, shift=shift, STYLE="shifted")) == (boxes, 2 - boxes)


def test_an_empty_tensor_has_no_map():
    assert loads(run(N=0))[0] < 2


@pytest.mark.parametrize(("lda", "holds"), [(1 << 24, True), ((1 << 24) + (1 << 20), False)])
def test_offsets_must_not_pass_2_to_the_31(lda, holds):
    code = compiled(matmul, whole(8), whole(8), blank(8), 128, 32, 64, lda, 32, 32, 0, **BOXES)
    params = [0, 0, 0, 128, 32, 64, lda, 32, 32, 0]

    found = [
        (guard, *bounds(guard.expression, params, (2, 1, 1))) for guard in code.plan.guards if isinstance(guard, Within)
    ]
    failed = frozenset(guard for guard, low, high in found if low < guard.low or high > guard.high)
    general = compiled(matmul, whole(8), whole(8), blank(8), 128, 32, 64, lda, 32, 32, 0, refused=failed, **BOXES)
    assert loads(general) == ((2, 0) if holds else (1, 1))


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [({"OTHER": 1.0}, "other than the zero"), ({"STYLE": "triangle"}, "not a bound along one axis")],
)
def test_a_refusal_says_why(keywords, reason):
    (remark,) = run(**keywords).missed("TMA copy")

    assert reason in remark.message
    assert source_line(remark).startswith("x = tl.load")


def test_the_option_turns_it_off():
    assert loads(run(infer_boxes=False)) == (0, 2)


@triton.jit
def heads(q, k, out, which, S, LOOKUP: tl.constexpr):
    head = tl.load(which + tl.program_id(0)).to(tl.int64) if LOOKUP else tl.program_id(0)
    acc, k = tl.zeros((64, 64), tl.float32), k + 2 * S * 64 * LOOKUP
    for s in range(0, S, 64):
        rows = s + tl.arange(0, 64)[:, None]
        x = tl.load(k + (head * S + rows) * 64 + tl.arange(0, 64), rows < S)
        acc = tl.dot(tl.load(q + tile(64, 64)), x, acc)
    tl.store(out + tl.program_id(0) * 4096 + tile(64, 64), acc)


def test_a_head_is_an_axis_of_its_own_so_that_a_partial_tile_reads_zeros():
    code = check(
        heads,
        whole(64, 64),
        whole(3, 80, 64),
        blank(3, 64, 64),
        whole(1, dtype="int32"),
        80,
        grid=(3,),
        LOOKUP=False,
        **BOXES,
    )

    assert [entry.box for entry in code.plan.tensor_maps if entry.name == "k"] == [(1, 64, 64)]


def test_an_index_from_memory_may_have_either_sign():
    keys, which = whole(5, 80, 64), np.array([2, -2, 0, -1], np.int32)
    code = check(heads, whole(64, 64), keys, blank(4, 64, 64), which, 80, grid=(4,), LOOKUP=True, **BOXES)

    assert loads(code) == (2, 0)


@triton.jit
def results(a, b, out, n, STEP: tl.constexpr, ADD: tl.constexpr = False):
    for i in range(n):
        product = tl.dot(tl.load(a + i * 2048 + tile(64, 32)), tl.load(b + tile(32, 32)))
        if ADD:
            tl.atomic_add(out + i * STEP * 32 + tile(64, 32), product, sem="relaxed")
        else:
            tl.store(out + i * STEP * 32 + tile(64, 32), product)


@pytest.mark.parametrize(("step", "waits"), [(64, False), (16, True)])
def test_stores_that_may_overlap_land_in_order(step, waits):
    code = check(results, whole(4, 64, 32), whole(32, 32), blank(256, 32), 4, STEP=step, **BOXES)

    assert code.loop.body.find(ir.TmaStore)
    assert any(wait.written for wait in code.loop.body.find(ir.WaitTmaStores)) == waits


def test_a_relaxed_sum_whose_result_is_unused_is_a_bulk_reduction():
    code = check(results, whole(4, 64, 32), whole(32, 32), blank(256, 32), 4, grid=(2,), STEP=16, ADD=True, **BOXES)

    assert code.instructions("cp.reduce.async.bulk")
    assert not code.instructions("red.global|atom")


def test_overlapping_arguments_are_read_after_they_are_written():
    memory = whole(6, 64, 32, low=0, high=1, dtype="float32")
    code = check(
        results,
        memory[:4],
        whole(32, 32, low=0, high=1, dtype="float32") * np.eye(32, dtype="float32"),
        memory[1:5],
        4,
        STEP=64,
        **BOXES,
    )

    assert code.refused
    assert code.missed("prefetch")


@triton.jit
def counted_from(a, b, out, start, n, BACK: tl.constexpr):
    left, acc = a + tile(64, 32), tl.zeros((64, 32), tl.float32)
    for i in range(start, start + n):
        rows = i * 64 + tl.arange(0, 64)[:, None]
        x = tl.load(a + (rows - start * 64) * 32 + tl.arange(0, 32), rows < 1 << 30) if BACK else tl.load(left)
        acc = tl.dot(x, tl.load(b + tile(32, 32)), acc)
        left += 2048
    tl.store(out + tile(64, 32), acc)


@pytest.mark.parametrize(("back", "boxes"), [(False, 2), (True, 1)])
def test_the_base_of_a_map_is_never_before_its_argument(back, boxes):
    code = check(counted_from, whole(3, 64, 32), whole(32, 32), blank(64, 32), 1 << 20, 3, BACK=back, **BOXES)

    assert loads(code)[0] == boxes


@triton.jit
def crowded(a, b, bias, out, n):
    acc = tl.zeros((64, 32), tl.float32)
    for _ in range(n):
        acc = tl.dot(tl.load(a + tile(64, 32)), tl.load(b + tile(32, 32)), acc)
        acc += tl.sum(tl.load(bias + tile(64, 1024)), 1)[:, None]
    tl.store(out + tile(64, 32), acc)


def test_a_kernel_whose_boxes_would_not_fit_keeps_its_pointers():
    code = compiled(crowded, whole(8), whole(8), whole(8, dtype="float32"), blank(8), 3, num_warps=8, **BOXES)

    assert not code.plan.tensor_maps
    assert code.missed("TMA copies of pointers")
