"""Warp specialisation around a warp that issues MMAs: seeding, propagation, and tensor memory between teams."""

from math import prod

import pytest
from blackwell_kernels import (
    attention,
    attention_arguments,
    check,
    check_masked_gemm,
    gemm,
    gemm_arguments,
    nest,
    nest_arguments,
    slots,
    story,
    tiles,
)
from compiling import blank, lift, tile, whole

import headrace as triton
import headrace.language as tl
from headrace import ir

DEFAULT, PRODUCER, MMA, USERS = range(4)


def teams(code):
    return [team.body for team in code.expanded.find(ir.Team)]


def having(code, kind, where=lambda op: True):
    """The teams that run such an op."""
    return [i for i, body in enumerate(teams(code)) if any(map(where, body.find(kind)))]


def is_kind(name):
    return lambda op: op.kind == name and op.result.shape != ()


@pytest.mark.parametrize("steps", [0, 1, 7])
def test_loads_mmas_and_the_rest_each_have_a_team(steps):
    code = check(gemm, *gemm_arguments(steps), SPLIT=True, specialize=False, persistent=False)

    assert having(code, ir.CopyAsync | ir.CopyBoxIn) == [PRODUCER]
    assert having(code, ir.Mma) == [MMA]
    assert having(code, ir.ReadTensor) == [DEFAULT]
    assert code.expanded.find(ir.Team)[MMA].warps == 1


def test_the_warp_of_the_mmas_frees_operands_by_commits_and_sees_no_tile():
    body = teams(check(gemm, *gemm_arguments(4), SPLIT=True))[MMA]

    assert body.find(ir.CommitMmas)
    assert not body.find(ir.Arrive)
    assert not any(result.is_tensor for op in body.walk() for result in op.results)


def test_a_pointer_gemm_gets_bulk_copies_teams_and_persistence_unasked():
    code = check_masked_gemm()

    assert having(code, ir.CopyBoxIn) == [PRODUCER]
    assert code.done("persistence")
    assert slots(code.expanded) == [2]
    assert len(code.instructions("setmaxnreg")) == 3
    assert not code.assemble().notes


@pytest.mark.parametrize(("steps", "count"), [(0, 3), (2, 0), (2, 5)])
def test_each_team_has_the_whole_nest_and_the_sums_alternate_between_tiles(steps, count):
    code = check(nest, *nest_arguments(steps, count), SPLIT=True, persistent=False)

    assert [len(body.find(ir.For)) for body in teams(code)] == [1, 2, 2]
    assert slots(code.expanded) == [2]


def test_a_reset_to_zero_is_the_mma_s_own_work():
    code = check(tiles, *gemm_arguments(10, tiles=3), RESET=0, SPLIT=True, persistent=False)

    assert not code.expanded.find(ir.WriteTensor)
    assert slots(code.expanded) == [2]


@pytest.mark.parametrize("reset", [None, 5])
def test_sums_that_go_on_after_a_read_are_lent_and_taken_back(reset):
    assert slots(check(tiles, *gemm_arguments(10, tiles=3), RESET=reset, SPLIT=True).expanded) == [1]


@pytest.fixture(scope="module")
def split_attention():
    return check(attention, *attention_arguments(5), tolerance=2e-3, SPLIT=True, persistent=False)


@pytest.mark.parametrize("steps", [0, 1])
def test_attention_with_few_steps_does_not_hang(steps):
    assert len(teams(check(attention, *attention_arguments(steps), tolerance=2e-3, SPLIT=True, persistent=False))) == 4


def test_a_large_exp2_is_the_default_team_s_with_all_that_it_needs(split_attention):
    assert having(split_attention, ir.Unary, lambda op: op.result.shape == (128, 64)) == [DEFAULT]
    assert having(split_attention, ir.Reduce) == [DEFAULT]


def test_the_users_of_the_second_mma_have_a_team_of_their_own(split_attention):
    (loop,) = teams(split_attention)[USERS].find(ir.For)

    assert story(loop.body) == "read write"
    assert not split_attention.assemble().spill_bytes


def test_a_cluster_stays_with_its_source_and_its_path_to_the_sink_is_cloned(split_attention):
    assert having(split_attention, ir.Unary, lambda op: len(op.result.shape) == 1) == [DEFAULT, USERS]


def test_a_value_crosses_before_it_is_broadcast(split_attention):
    crossing = [op for op in split_attention.expanded.find(ir.Alloc) if op.purpose == "a value that changes teams"]

    assert [prod(op.type.shape) for op in crossing if op.type.dtype is ir.F32] == [128]


def test_the_first_mma_is_issued_an_iteration_ahead(split_attention):
    assert [mma.placement.stage for mma in split_attention.scheduled.find(ir.Mma)] == [0, 1]


@triton.jit
def two_products(a, b, c, steps, FORM: tl.constexpr):
    p, q, extra = tl.zeros((128, 32), tl.float32), tl.zeros((128, 32), tl.float32), tl.zeros((128, 32), tl.float32)
    for i in tl.range(steps, warp_specialize=True):
        x, y = tl.load(a + i * 4096 + tile(128, 32)), tl.load(b + i * 1024 + tile(32, 32))
        first, second = tl.dot(x, y), tl.dot(x, y.T)
        p, q = tl.maximum(p, first), tl.minimum(q, second)
        if FORM == "both":
            extra += first * second
        elif FORM == "load":
            extra += tl.abs(x.to(tl.float32))
    tl.store(c + tile(128, 32), p - q + extra)


def test_the_users_of_the_first_mma_and_of_loads_are_the_default_team_s():
    code = check(two_products, *gemm_arguments(4), FORM="load", persistent=False)

    assert having(code, ir.Binary, is_kind("max")) == having(code, ir.Unary, is_kind("abs")) == [DEFAULT]
    assert having(code, ir.Binary, is_kind("min")) == [USERS]


def test_the_last_mma_claims_its_users_first():
    code = check(two_products, *gemm_arguments(4), FORM="both", persistent=False)

    assert having(code, ir.Binary, lambda op: op.kind == "mul" and op.result.dtype is ir.F32) == [USERS]


@triton.jit
def clusters(a, b, c, steps, SINKS: tl.constexpr):
    """Each `floor` hangs from the default partition, and neither a load nor an MMA reaches it by another way."""
    p, q, r = tl.zeros((128, 32), tl.float32), tl.zeros((128, 32), tl.float32), tl.zeros((128, 32), tl.float32)
    for i in tl.range(steps, warp_specialize=True):
        x, y = tl.load(a + i * 4096 + tile(128, 32)), tl.load(b + i * 1024 + tile(32, 32))
        heavy = tl.floor(tl.exp2(tl.dot(x, y) * 0) + 0.5)
        p = tl.dot(x, y, p + heavy if SINKS > 0 else -p)
        q = tl.dot(x, y.T, q - heavy if SINKS > 1 else -q)
        r = r + heavy if SINKS == 0 else r
    tl.store(c + tile(128, 32), p + q + r)


@pytest.mark.parametrize(("sinks", "team"), [(0, DEFAULT), (1, DEFAULT), (2, USERS + 2)])
def test_a_cluster_joins_its_source_unless_it_has_several_sinks(sinks, team):
    code = check(clusters, *gemm_arguments(3), SINKS=sinks, persistent=False, num_stages=2)

    assert having(code, ir.Unary, is_kind("floor")) == [team]


def test_a_partition_that_is_already_there_is_honoured():
    kernel = lift(two_products, *gemm_arguments(3), FORM="plain")
    for op in kernel.body.walk():
        if isinstance(op, ir.Load) or (isinstance(op, ir.Binary) and op.kind == "max"):
            op.partition = PRODUCER if isinstance(op, ir.Load) else 2
    code = check(kernel, *gemm_arguments(3), persistent=False)

    assert having(code, ir.Binary, is_kind("max")) == [USERS]
    assert having(code, ir.Binary, is_kind("min")) == [USERS + 1]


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
