"""Two consumers that take a block's programs in turn."""

import numpy as np
import pytest
from compiling import blank, check, compiled, mnemonics, tile, whole
from pairing import pairings
from tuning import PING_PONG_AT_ANY_SIZE, retuned

import headrace as triton
import headrace.language as tl
from headrace import ir
from headrace.ir.plan import Crowded
from headrace.targets import Options

UNASKED = {"infer_boxes": True, "specialize": True, "persistent": True}


@triton.jit
def matmul(
    a, b, c, rows, n, lda, M: tl.constexpr, N: tl.constexpr, GATHER: tl.constexpr = False, SQUASH: tl.constexpr = False
):
    own = tl.program_id(0) * M + tl.arange(0, M)
    read = tl.load(rows + own) if GATHER else own
    acc = tl.zeros((M, N), tl.float32)
    for i in range(n):
        x = tl.load(a + read[:, None] * lda + i * 64 + tl.arange(0, 64))
        acc = tl.dot(x, tl.load(b + i * 64 * N + tile(64, N)), acc)
        acc = tl.exp(-acc * acc) if SQUASH else acc
    tl.store(c + tl.program_id(0) * M * N + tile(M, N), acc.to(c.dtype.element_ty))


def arguments(programs, n, M, N, lda=320):
    rows = np.random.default_rng(0).permutation(programs * M).astype(np.int32)
    return whole(programs * M, lda), whole(5, 64, N), blank(programs, M, N), rows, n, lda


def consumers(code):
    return [team for team in code.expanded.find(ir.Team) if team.body.find(ir.Dot)]


@pytest.fixture
def any_size():
    with retuned("sm_90", **PING_PONG_AT_ANY_SIZE):
        yield


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("gather", [False, True])
@pytest.mark.parametrize(("programs", "n"), [(1, 3), (13, 0), (13, 1), (22, 5), (17, 4)])
def test_consumers_share_one_ring_for_any_number_of_programs_and_trips(programs, n, gather):
    code = check(
        matmul, *arguments(programs, n, 64, 32), grid=(programs,), M=64, N=32, GATHER=gather, num_stages=2, **UNASKED
    )

    if n:
        assert [(team.first_warp, team.warps) for team in consumers(code)] == [(0, 4), (4, 4)]
        assert code.rings == [4, 4]


@pytest.mark.usefixtures("any_size")
def test_consumers_of_paired_blocks_take_turns_too():
    with retuned("sm_90", multicast_waves=0), pairings() as launches:
        code = check(matmul, *arguments(12, 3, 64, 128, 328), grid=(12,), M=64, N=128, multicast=True, **UNASKED)

    assert set(launches) == {True}
    assert len(consumers(code)) == 2


@triton.jit
def tallied(a, b, c, counts, n):
    acc = tl.zeros((64, 32), tl.float32)
    for i in range(n):
        acc = tl.dot(tl.load(a + i * 4096 + tile(64, 64)), tl.load(b + i * 2048 + tile(64, 32)), acc)
    before = tl.atomic_add(counts + tl.program_id(0), 1, sem="relaxed")
    tl.atomic_add(c + tl.program_id(0) * 2048 + tile(64, 32), acc + before, sem="relaxed")


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("boxes", [False, True])
def test_each_programs_atomics_happen_once(boxes):
    arrays = whole(3, 64, 64), whole(3, 64, 32), np.zeros((7, 64, 32), np.float32), np.zeros(7, np.int32)

    assert len(consumers(check(tallied, *arrays, 3, grid=(7,), **UNASKED | {"infer_boxes": boxes}))) == 2


def large(**keywords):
    return compiled(matmul, *arguments(1, 5, 128, 128), M=128, N=128, **UNASKED | keywords)


def test_a_large_tile_gets_two_consumers_a_deeper_ring_and_all_the_registers():
    code = large()
    binary = code.assemble()

    first, second, producer = (team.registers for team in code.expanded.find(ir.Team))
    shared_out = (first + second + producer) * 128

    assert first == second > producer
    assert code.target.registers - 3 * 128 * code.target.register_grain < shared_out <= code.target.registers
    assert min(code.rings) > Options.num_stages
    assert (binary.spill_bytes, binary.notes) == (0, ())
    assert code.done("ping-pong")


def test_a_consumer_only_counts_through_the_others_programs():
    for team in consumers(large()):
        (programs,) = (loop for loop in team.body.find(ir.For) if loop.independent)
        (choice,) = (op for op in programs.body.ops if isinstance(op, ir.If))

        assert not any(op.effects or isinstance(op, ir.Dot) for op in choice.otherwise.walk())
        assert mnemonics(choice.then, ir.Dot) == ["dot"]


@triton.jit
def thin_trips(a, b, out, n):
    acc, first = tl.zeros((128, 128), tl.float32), tl.program_id(0) * n
    for i in range(n):
        acc = tl.dot(tl.load(a + (first + i) * 4096 + tile(128, 32)), tl.load(b + i * 4096 + tile(32, 128)), acc)
    tl.store(out + tl.program_id(0) * 16384 + tile(128, 128), acc)


def test_a_grid_of_any_size_alternates():
    assert not any(isinstance(guard, Crowded) for guard in large().plan.guards)


@pytest.mark.parametrize(("may_choose", "consuming", "depth"), [(True, 2, 10), (False, 1, 4)])
def test_a_shallow_ring_is_deepened_for_two_consumers_unless_its_depth_is_binding(may_choose, consuming, depth):
    arrays = whole(8), whole(8), blank(8)
    code = compiled(thin_trips, *arrays, 64, num_stages=4, choose_counts=may_choose, **UNASKED)

    assert (len(consumers(code)), code.rings) == (consuming, [depth] * 2)


@pytest.mark.parametrize("keywords", [{"alternate": False}, {"num_warps": 8}, {"SQUASH": True}, {"persistent": False}])
def test_there_is_one_consumer_when_turned_off_or_where_turns_cannot_pay(keywords):
    assert len(consumers(large(**keywords))) == 1
