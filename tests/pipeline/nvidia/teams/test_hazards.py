"""Kernels in which teams, or paired blocks, could overtake each other or wait for ever."""

import numpy as np
import pytest
from compiling import blank, check, source_line, tile, whole
from tuning import retuned

import headrace as triton
import headrace.language as tl
from headrace import ir

UNASKED = {"infer_boxes": True, "specialize": True}


@triton.jit
def serial_split(a, b, c, lock, n):
    """Each program sums a part of the depth, and they add their sums to the result in order."""
    part = tl.program_id(0)
    acc = tl.zeros((64, 32), tl.float32)
    for i in tl.range(part * n, part * n + n, warp_specialize=True):
        acc = tl.dot(tl.load(a + i * 4096 + tile(64, 64)), tl.load(b + i * 2048 + tile(64, 32)), acc)
    finished = -1
    while finished != part:
        finished = tl.atomic_add(lock, 0)
    tl.store(c + tile(64, 32), tl.load(c + tile(64, 32)) + acc)
    tl.debug_barrier()
    tl.atomic_xchg(lock, part + 1)


def test_only_the_consumer_spins_on_a_lock():
    arrays = whole(6, 64, 64), whole(6, 64, 32), blank(64, 32), np.zeros(1, np.int32)
    consumer, producer = check(serial_split, *arrays, 3, grid=(2,), **UNASKED).expanded.find(ir.Team)

    assert consumer.body.find(ir.While)
    assert not producer.body.find(ir.While)


@triton.jit
def consume_and_clear(q, k, c, n):
    keys = tl.make_tensor_descriptor(k, [32, 64], [64, 1], [32, 64]).load([0, 0]).T
    tl.store(k + tile(32, 64), tl.zeros((32, 64), tl.float16))
    acc = tl.zeros((64, 32), tl.float32)
    for i in range(n):
        acc = tl.dot(tl.load(q + i * 4096 + tile(64, 64)), keys, acc)
    tl.store(c + tile(64, 32), acc)


def test_a_tile_that_was_only_transposed_has_arrived_before_its_memory_is_overwritten():
    assert check(consume_and_clear, whole(3, 64, 64), whole(32, 64), blank(64, 32), 3, **UNASKED).done("prefetch")


@triton.jit
def overwrite_factor(a, b, c, flag, n, EARLY: tl.constexpr):
    factor = tl.make_tensor_descriptor(b, [64, 32], [32, 1], [64, 32]).load([0, 0])
    acc = tl.zeros((64, 32), tl.float32)
    for i in range(n):
        acc = tl.dot(tl.load(a + i * 4096 + tile(64, 64)), factor, acc)
        if EARLY:
            tl.store(b + tile(64, 32), 0.0, mask=tile(64, 32) < i * 16)
    tl.store(c + tile(64, 32), acc)
    tl.store(a + tile(64, 64), 0.0)
    tl.atomic_xchg(flag, 1)


@pytest.mark.parametrize("early", [False, True])
def test_a_store_does_not_overtake_a_tile_that_only_the_mmas_wait_for(early):
    arrays = whole(3, 64, 64), whole(64, 32), blank(64, 32), np.zeros(1, np.int32)

    assert check(overwrite_factor, *arrays, 3, EARLY=early, chip="sm_100", **UNASKED).done("warp specialisation")


@triton.jit
def sums_over_factor(a, b, c, m, n, AHEAD: tl.constexpr):
    factor = tl.make_tensor_descriptor(b, [64, 32], [32, 1], [64, 32]).load([0, 0])
    acc = tl.zeros((64, 32), tl.float32)
    for i in range(m):
        if AHEAD:
            tl.store(b + tile(64, 32), acc.to(tl.float16))
        acc = tl.dot(tl.load(a + i * 4096 + tile(64, 64)), factor, acc)
    if not AHEAD:
        tl.store(b + tile(64, 32), acc.to(tl.float16))
        for i in range(n):
            acc = tl.dot(tl.load(a + i * 4096 + tile(64, 64)), factor, acc)
    tl.store(c + tile(64, 32), acc)


@pytest.mark.parametrize(("ahead", "trips"), [(True, 3), (False, 0)])
def test_sums_that_no_dot_has_added_to_yet_do_not_show_that_a_tile_has_arrived(ahead, trips):
    arrays = whole(3, 64, 64), whole(64, 32), blank(64, 32)
    code = check(sums_over_factor, *arrays, trips, 3, AHEAD=ahead, chip="sm_100", **UNASKED)

    assert {source_line(remark).split()[0] for remark in code.done("prefetch")} == {"acc"}


def puts_off_a_dot(code):
    return any(dot.placement and dot.placement.stage for dot in code.scheduled.find(ir.Dot))


@triton.jit
def weights_from_a_branch(q, k, v, c, n):
    query = tl.load(q + tile(64, 64))
    acc, total = tl.zeros((64, 64), tl.float32), tl.zeros((64,), tl.float32)
    for i in range(n):
        weights = tl.exp2(tl.dot(query, tl.load(k + i * 4096 + tile(64, 64))) * 0.01)
        if i == n - 1:
            weights *= 2
            narrow = weights.to(tl.float16)
        else:
            narrow = weights.to(tl.float16)
        total += tl.sum(weights, 1)
        acc = tl.dot(narrow, tl.load(v + i * 4096 + tile(64, 64)), acc)
    tl.store(c + tile(64, 64), acc / total[:, None])


def test_a_trailing_dots_operand_is_made_in_time_for_what_else_its_op_gives():
    arrays = whole(64, 64), whole(3, 64, 64), whole(3, 64, 64, seed=1), blank(64, 64)

    assert puts_off_a_dot(check(weights_from_a_branch, *arrays, 3, tolerance=1e-3, **UNASKED))


@triton.jit
def two_trailing_dots(q, k, v, biases, c, n):
    query = tl.load(q + tile(64, 64))
    acc = tl.zeros((64, 32), tl.float32)
    for i in range(n):
        x, y = tl.load(q + i * 64 + tile(64, 64)), tl.load(v + i * 32 + 32 + tile(64, 32))
        bias = tl.load(biases + i * 4096 + tile(64, 64)).to(tl.float32)
        weights = tl.exp2(tl.dot(query, tl.load(k + i * 4096 + tile(64, 64))) * 0.01 + bias)
        acc = tl.dot(weights.to(tl.float16), tl.load(v + i * 2048 + tile(64, 32)), acc)
        acc = tl.dot(x, y, acc)
    tl.store(c + tile(64, 32), acc)


@pytest.mark.parametrize("stages", [2, 3])
def test_no_slot_is_kept_while_waiting_for_a_tile_that_the_producer_loads_after_refilling_it(stages):
    arrays = whole(128, 64), whole(5, 64, 64), whole(5, 64, 32), whole(5, 64, 64, seed=1), blank(64, 32)

    assert puts_off_a_dot(check(two_trailing_dots, *arrays, 5, num_stages=stages, tolerance=2e-2, **UNASKED))


@triton.jit
def dense_then_sparse(a, b, c, present, n, lda, SPARSE: tl.constexpr):
    row = tl.program_id(0) * 64
    left = tl.make_tensor_descriptor(a, [256, 192], [lda, 1], [64, 64])
    right = tl.make_tensor_descriptor(b, [192, 128], [128, 1], [64, 128])
    acc = tl.zeros((64, 128), tl.float32)
    for i in range(n):
        acc = tl.dot(left.load([row, i * 64]), right.load([i * 64, 0]), acc)
    for i in range(n):
        x, y = tl.zeros((64, 64), tl.float16), tl.zeros((64, 128), tl.float16)
        if not SPARSE or tl.load(present + tl.program_id(0) * n + i) != 0:
            x, y = left.load([row, i * 64]), right.load([i * 64, 0])
        acc = tl.dot(x, y, acc)
    tl.store(c + row * 128 + tile(64, 128), acc)


@pytest.mark.parametrize("sparse", [False, True])
def test_blocks_do_not_pair_up_over_a_ring_in_which_one_may_skip_a_tile(sparse):
    arrays = whole(256, 200), whole(192, 128), blank(4, 64, 128), whole(12, dtype="int32", low=0, high=1)

    with retuned("sm_90", multicast_waves=0):
        code = check(dense_then_sparse, *arrays, 3, 200, grid=(4,), SPARSE=sparse, **UNASKED)

    assert (code.plan.paired_if is None) == sparse


@triton.jit
def attend_and_evict(q, k, v, c, n):
    query = tl.load(q + tile(64, 64))
    keys = tl.make_tensor_descriptor(k, [n * 64, 64], [64, 1], [64, 64])
    acc = tl.zeros((64, 64), tl.float32)
    for i in range(n):
        acc = tl.dot(query, keys.load([i * 64, 0]), acc)
    for i in tl.range(n, num_stages=1):
        weights = tl.exp2(tl.dot(query, keys.load([i * 64, 0])) * 0.01)
        acc = tl.dot(weights.to(tl.float16), tl.load(v + i * 4096 + tile(64, 64)), acc)
        tl.store(v + i * 4096 + tile(64, 64), query)
    tl.store(c + tile(64, 64), acc)


@pytest.mark.parametrize("boxes", [False, True])
def test_a_tile_that_the_consumer_loads_for_a_trailing_dot_is_read_before_it_is_overwritten(boxes):
    arrays = whole(64, 64), whole(3, 64, 64), whole(3, 64, 64, seed=1), blank(64, 64)
    code = check(attend_and_evict, *arrays, 3, tolerance=2e-2, specialize=True, infer_boxes=boxes)

    assert code.done("warp specialisation")
    assert not puts_off_a_dot(code)


@triton.jit
def two_descriptors_a_group(a, b, c, heights, groups):
    acc = tl.zeros((64, 64), tl.float32)
    for group in range(groups):
        height = tl.load(heights + group)
        left = tl.make_tensor_descriptor(a, [height, 192], [192, 1], [64, 64])
        right = tl.make_tensor_descriptor(b, [height, 192], [192, 1], [64, 64])
        for k in range(0, 192, 64):
            acc = tl.dot(left.load([0, k]), right.load([0, k]).T, acc)
    tl.store(c + tile(64, 64), acc)


def test_the_team_that_copies_builds_every_map_itself():
    arrays = whole(64, 192), whole(64, 192), np.zeros((64, 64), np.float32), np.array([64, 40, 9], np.int32)
    consumer, producer = check(two_descriptors_a_group, *arrays, 3, specialize=True).expanded.find(ir.Team)

    assert (len(consumer.body.find(ir.BuildTensorMap)), len(producer.body.find(ir.BuildTensorMap))) == (0, 2)
