"""Making partitions run: teams, the rings between them, and tensor memory lent by the warp that issues MMAs."""

import pytest
from blackwell_kernels import (
    attention,
    attention_arguments,
    check,
    check_masked_gemm,
    gemm,
    gemm_arguments,
    having,
    nest,
    nest_arguments,
    slots,
    teams,
    tiles,
)
from compiling import blank, tile, whole

import headrace as triton
import headrace.language as tl
from headrace import ir

DEFAULT, PRODUCER, MMA, USERS = range(4)


def split_attention(steps):
    return check(attention, *attention_arguments(steps), tolerance=2e-3, SPLIT=True, persistent=False)


@pytest.mark.parametrize("steps", [0, 1, 7])
def test_loads_mmas_and_the_rest_each_have_a_team(steps):
    code = check(gemm, *gemm_arguments(steps), SPLIT=True, specialize=False, persistent=False)

    assert having(code, ir.CopyAsync | ir.TmaLoad) == [PRODUCER]
    assert having(code, ir.Mma) == [MMA]
    assert having(code, ir.ReadTmem) == [DEFAULT]
    assert code.expanded.find(ir.Team)[MMA].warps == 1


@pytest.mark.parametrize("steps", [0, 1])
def test_a_worker_with_no_iterations_does_not_hang(steps):
    assert len(teams(split_attention(steps))) == 4


def test_teams_share_nothing_but_rings_and_each_mbarrier_is_raised_by_one_team_and_awaited_by_another():
    code = split_attention(5)
    before_teams = {type(op) for op in code.expanded.body.ops if any(value.shape for value in op.results)}
    mbarriers = [op.result for op in code.expanded.find(ir.AllocMbarriers)]

    def meeting(mbarrier):
        raisers = having(code, ir.MbarrierArrive | ir.ExpectTx | ir.CommitMmas, lambda op: op.mbarriers is mbarrier)
        return len(raisers), len({*raisers, *having(code, ir.MbarrierWait, lambda op: op.mbarriers is mbarrier)})

    assert before_teams == {ir.Alloc, ir.AllocTmem, ir.AllocMbarriers}
    assert [meeting(mbarrier) for mbarrier in mbarriers if meeting(mbarrier) != (1, 2)] == [
        (3, 3)
    ]  # the end of all uses of TMEM


def test_the_warp_of_the_mmas_frees_operands_by_commits_and_sees_no_tile():
    body = teams(check(gemm, *gemm_arguments(4), SPLIT=True))[MMA]

    assert body.find(ir.CommitMmas)
    assert not body.find(ir.MbarrierArrive)
    assert not any(result.is_tile for op in body.walk() for result in op.results)


def test_a_pointer_gemm_gets_bulk_copies_teams_registers_and_persistence_unasked():
    code = check_masked_gemm()

    assert having(code, ir.TmaLoad) == [PRODUCER]
    assert code.done("persistence")
    assert slots(code.expanded) == [2]
    assert len(code.instructions("setmaxnreg")) == 3
    assert not code.assemble().notes


def test_sums_alternate_between_tiles_and_are_reclaimed_once_for_each():
    code = check(nest, *nest_arguments(2, 5), SPLIT=True, persistent=False)
    outer, inner = teams(code)[MMA].find(ir.For)

    assert slots(code.expanded) == [2]
    assert [len(loop.body.find(ir.MbarrierWait)) for loop in (inner, outer)] == [1, 2]


def test_sums_that_go_on_after_a_read_are_lent_and_taken_back():
    assert slots(check(tiles, *gemm_arguments(10, tiles=3), RESET=None, SPLIT=True).expanded) == [1]


def test_the_first_mma_is_issued_an_iteration_ahead():
    assert [mma.placement.stage for mma in split_attention(5).scheduled.find(ir.Mma)] == [0, 1]


@triton.jit
def computed_right(a, b, c, steps):
    acc = tl.zeros((128, 32), tl.float32)
    for i in tl.range(steps, warp_specialize=True):
        acc = tl.dot(tl.load(a + i * 4096 + tile(128, 32)), tl.load(b + i * 1024 + tile(32, 32)) + 1, acc)
    tl.store(c + tile(128, 32), acc)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_computed_right_operand_reaches_the_mma_through_a_ring(dtype):
    code = check(computed_right, whole(5, 128, 32, dtype=dtype), whole(5, 32, 32, dtype=dtype), blank(128, 32), 5)

    assert DEFAULT in having(code, ir.WriteShared)
    assert MMA not in having(code, ir.WriteShared | ir.ReadShared)


@triton.jit
def two_kinds(a, b, c, steps, wide_a, wide_b):
    acc = tl.zeros((128, 32), tl.float32)
    for i in tl.range(steps, warp_specialize=True):
        acc = tl.dot(tl.load(a + i * 4096 + tile(128, 32)), tl.load(b + i * 1024 + tile(32, 32)), acc)
        acc = tl.dot(tl.load(wide_a + tile(128, 32) + i * 4096), tl.load(wide_b + tile(32, 32) + i * 1024).T, acc)
    tl.store(c + tile(128, 32), acc)


def test_mmas_of_different_kinds_on_the_same_sums_wait_for_each_other():
    code = check(two_kinds, *gemm_arguments(3), whole(3, 128, 32, dtype="float32"), whole(3, 32, 32, dtype="float32"))
    body = teams(code)[MMA].find(ir.For)[-1].body
    own = {op.mbarriers for op in body.find(ir.CommitMmas)}
    steps = [
        op for op in body.ops if isinstance(op, ir.Mma) or (isinstance(op, ir.MbarrierWait) and op.mbarriers in own)
    ]

    assert [op.mnemonic for op in steps] == ["mbarrier_wait", "mma"] * 2


@triton.jit
def twice(q, k, v, o, steps):
    acc = tl.zeros((128, 32), tl.float32)
    for _ in tl.static_range(2):
        for i in tl.range(steps, warp_specialize=True):
            scores = tl.dot(tl.load(q + tile(128, 32)), tl.load(k + i * 2048 + tile(64, 32)).T)
            acc = tl.dot((scores % 2).to(tl.float16), tl.load(v + i * 2048 + tile(64, 32)), -acc)
    tl.store(o + tile(128, 32), acc)


def test_loops_that_follow_each_other_share_their_teams_and_their_tensor_memory():
    code = check(twice, *attention_arguments(3), persistent=False)

    assert [len(body.find(ir.For)) for body in teams(code)] == [2] * 4
    assert sorted(slots(code.expanded)) == [1, 2]


@triton.jit
def two_products(a, b, c, tiles, n):
    for t in tl.range(tiles, warp_specialize=True):
        acc = tl.zeros((128, 64), tl.float32)
        for i in range(n):
            x, y = tl.load(a + (t + i) * 4096 + tile(128, 32)), tl.load(b + i * 2048 + tile(32, 64))
            acc = tl.dot(x, y, acc)
            acc = tl.dot(x, tl.load(b + (i + 1) * 2048 + tile(32, 64)), acc)
        tl.store(c + t * 8192 + tile(128, 64), acc)


@pytest.mark.parametrize("trips", [0, 3])
def test_an_accumulator_of_several_mmas_has_two_buffers_too(trips):
    code = check(two_products, whole(8, 4096), whole(4, 2048), blank(5, 8192), 5, trips, chip="sm_100")

    assert [remark.message for remark in code.done("tensor memory")] == ["2 buffers for the accumulator"]
