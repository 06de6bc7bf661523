"""Warp specialisation on Hopper: a producer, the channels from it, and what is built on the two."""

import numpy as np
import pytest
from compiling import blank, check, compiled, lift, mnemonics, tile, whole
from pairing import pairings
from tuning import retuned

import headrace as triton
import headrace.language as tl
from headrace import ir
from headrace.ir.text import parse_kernel, print_kernel

UNASKED = {"infer_boxes": True, "specialize": True}


def teams(code):
    return code.expanded.find(ir.Team)


@triton.jit
def matmul(
    a,
    b,
    c,
    rows,
    n,
    lda,
    ASK: tl.constexpr = False,
    GATHER: tl.constexpr = False,
    M: tl.constexpr = 64,
    N: tl.constexpr = 32,
):
    own = tl.program_id(0) * M + tl.arange(0, M)
    read = tl.load(rows + own) if GATHER else own
    acc = tl.zeros((M, N), tl.float32)
    for i in tl.range(n, warp_specialize=ASK):
        x = tl.load(a + read[:, None] * lda + i * 64 + tl.arange(0, 64))
        acc = tl.dot(x, tl.load(b + i * 64 * N + tile(64, N)), acc)
    tl.store(c + tl.program_id(0) * M * N + tile(M, N), acc)


def run(n=5, programs=1, M=64, N=32, lda=320, **keywords):
    rows = np.random.default_rng(0).permutation(programs * M).astype(np.int32)
    arrays = whole(programs * M, lda), whole(5, 64, N), blank(programs, M, N), rows
    return check(matmul, *arrays, n, lda, grid=(programs,), M=M, N=N, **UNASKED | keywords)


@pytest.mark.parametrize("stages", [1, 2, 3])
def test_a_loop_that_asks_gets_a_producer_and_no_team_hangs_on_few_trips(stages):
    for n in (0, 1, 2, 5):
        code = run(n, ASK=True, specialize=False, num_stages=stages)
    consumer, producer = teams(code)

    assert code.rings == [stages] * 2
    assert mnemonics(consumer.body, ir.TmaLoad, ir.Dot) == ["dot"]
    assert mnemonics(producer.body, ir.TmaLoad, ir.Dot) == ["tma_load"] * 2


def test_registers_move_from_the_producer_to_the_consumers():
    code = run(M=128, N=256, num_warps=8)
    consumer, producer = teams(code)

    assert (consumer.warps, consumer.registers, producer.warps, producer.registers) == (8, 232, 1, 40)
    assert code.instructions("setmaxnreg") == ["setmaxnreg.inc.sync.aligned.u32", "setmaxnreg.dec.sync.aligned.u32"]
    binary = code.assemble()
    assert (binary.registers * code.plan.threads, binary.spill_bytes, binary.notes) == (232 * 256 + 40 * 128, 0, ())


def test_every_mbarrier_is_initialised_in_one_branch():
    lines = [line.strip() for line in run(ASK=True).ptx.splitlines() if ".loc" not in line]
    inits = [number for number, line in enumerate(lines) if line.startswith("mbarrier.init")]

    assert inits == list(range(inits[0], inits[0] + 6))  # three slots, full and empty


def test_a_slot_is_released_only_when_its_dot_has_finished_and_no_barrier_is_needed():
    consumer, _ = teams(code := run(M=128, num_warps=8))
    loop = consumer.body.find(ir.For)[-1]

    assert mnemonics(loop.body, ir.MbarrierWait, ir.Dot, ir.WaitWgmma, ir.MbarrierArrive) == [
        "mbarrier_wait",
        "dot",
        "wait_wgmma",
        "mbarrier_arrive",
    ]
    assert loop.body.find(ir.WaitWgmma)[0].pending == 1
    assert code.instructions("bar.sync") == ["bar.sync"]  # the one after which teams part


def test_gathered_rows_are_copied_by_a_whole_warpgroup_which_loads_their_indices_itself():
    consumer, producer = teams(run(GATHER=True, programs=3))

    assert producer.warps == 4
    assert mnemonics(producer.body, ir.Load, ir.CopyAsync, ir.TmaLoad) == ["load", "copy_async", "tma_load"]
    assert not consumer.body.find(ir.Load)


def test_pointer_loads_need_no_boxes_to_have_a_producer():
    _, producer = teams(run(infer_boxes=False))

    assert len(producer.body.find(ir.CopyAsync)) == 2


def test_the_option_turns_it_off_where_it_was_not_asked_for():
    assert not teams(run(specialize=False))
    assert run().plan.speculative
    assert not run(ASK=True).plan.speculative


def test_too_few_warps_are_left_alone_with_a_reason():
    code = run(ASK=True, num_warps=2)

    assert not teams(code)
    assert "there are 2" in code.missed("warp specialisation")[0].message


@triton.jit
def no_loads(out, n):
    total = tl.zeros((128,), tl.int32)
    for i in tl.range(n, warp_specialize=True):
        total += i
    tl.store(out + tl.arange(0, 128), total)


def test_a_loop_with_no_load_and_no_dot_is_left_alone():
    code = check(no_loads, blank(128, dtype="int32"), 4, **UNASKED)

    assert not teams(code)
    assert "no load" in code.missed("warp specialisation")[0].message


@triton.jit
def feedback(chain, w, n):
    for i in tl.range(n, warp_specialize=True):
        product = tl.dot(tl.load(chain + i * 4096 + tile(64, 64)), tl.load(w + tile(64, 64)))
        tl.store(chain + (i + 1) * 4096 + tile(64, 64), product.to(tl.int32) & 3)


def test_a_producer_never_runs_ahead_of_a_store_to_what_it_loads():
    code = check(feedback, whole(4, 64, 64), whole(64, 64), 3, **UNASKED)

    assert not teams(code)
    assert "may not pass the store" in code.missed("warp specialisation")[0].message


@triton.jit
def staged(x, out, n):
    total = tl.zeros((256,), tl.float32)
    for i in range(n):
        doubled = tl.load(x + i * 256 + tl.arange(0, 256)) * 2
        total = total * 2 + doubled * tl.max(doubled)
    tl.store(out + tl.arange(0, 256), total)


def test_partitions_written_by_hand_are_honoured_and_any_value_can_cross():
    arrays = whole(5, 256, dtype="float32"), blank(256)
    kernel = lift(staged, *arrays, 5)
    (load,), (peak,) = kernel.find(ir.Load), kernel.find(ir.Reduce)
    load.partition = peak.sources[0].op.partition = 1
    peak.partition = 2

    code = check(parse_kernel(print_kernel(kernel)), *arrays, 5, num_stages=1, **UNASKED)
    assert [mnemonics(team.body, ir.Load, ir.Reduce, ir.Store) for team in teams(code)] == [
        ["store"],
        ["load"],
        ["reduce"],
    ]


@pytest.mark.parametrize("programs", [1, 7, 20])
def test_blocks_share_out_the_programs_and_rings_carry_on_between_them(programs):
    code = run(n=2, programs=programs)

    assert code.plan.resident
    assert all(team.body.find(ir.For)[0].independent for team in teams(code))
    assert not run(persistent=False).plan.resident


@triton.jit
def triangle(a, b, c, flags, WAITS: tl.constexpr):
    acc = tl.zeros((64, 32), tl.float32)
    for i in range(3 if WAITS else tl.program_id(0)):
        acc = tl.dot(tl.load(a + i * 2048 + tile(64, 32)), tl.load(b + i * 1024 + tile(32, 32)), acc)
    tl.store(c + tl.program_id(0) * 2048 + tile(64, 32), acc)
    if WAITS:
        tl.atomic_add(flags, 1)
        while tl.atomic_add(flags, 0) < tl.num_programs(0):
            pass


def run_triangle(waits):
    arrays = whole(9, 64, 32), whole(9, 32, 32), blank(9, 64, 32), np.zeros(1, np.int32)
    return check(triangle, *arrays, grid=(9,), WAITS=waits, **UNASKED)


def test_programs_that_wait_for_each_other_each_keep_a_block():
    code = run_triangle(waits=True)

    assert not code.plan.resident
    assert "wait for each other" in code.missed("warp specialisation")[0].message


def test_short_programs_of_different_lengths_run_in_rounds_and_the_longest_start_first():
    code = run_triangle(waits=False)

    assert code.plan.longest_round
    assert code.done("longest first")


@pytest.mark.parametrize(
    ("lda", "programs", "paired"), [(336, 4, True), (336, 14, True), (336, 3, False), (320, 4, False)]
)
def test_blocks_pair_up_when_rows_straddle_lines_and_no_program_is_left_over(lda, programs, paired):
    with retuned("sm_90", multicast_waves=0), pairings() as launches:
        code = run(n=4, programs=programs, N=128, lda=lda)

    assert set(launches) == {paired}
    assert code.instructions(r"cp.async.bulk\S*multicast") and not code.refused


def test_the_option_turns_multicast_off():
    with retuned("sm_90", multicast_waves=0):
        assert run(programs=4, N=128, lda=336, multicast=False).plan.paired_if is None


def test_a_grid_of_one_wave_is_not_paired():
    with pairings() as launches:
        run(n=4, programs=4, N=128, lda=336)

    assert set(launches) == {False}


@pytest.mark.parametrize(("programs", "may_choose", "depth"), [(2, True, 4), (1024, True, 3), (1024, False, 4)])
def test_a_lone_warpgroup_gives_up_a_stage_for_a_second_cta_if_the_grid_can_fill_it(programs, may_choose, depth):
    arrays = whole(8), whole(8), blank(8), whole(8, dtype="int32")
    keywords = {"M": 128, "N": 128, "num_stages": 4, "alternate": False, "choose_counts": may_choose, **UNASKED}
    with retuned("sm_90", smallest_split_product=1 << 20):
        code = run(2, programs, **keywords) if programs < 100 else compiled(matmul, *arrays, 2, 320, **keywords)

    assert code.rings == [depth] * 2
    assert code.plan.resident == 5 - depth


@triton.jit
def two_passes(q, k, v, out, first, second, M: tl.constexpr, D: tl.constexpr = 32):
    """Not attention, but the same graph: a dot, arithmetic with a carried state, and a dot into an accumulator."""
    x = tl.load(q + tile(M, D))
    acc, state = tl.zeros((M, D), tl.float32), tl.zeros((M,), tl.float32)
    for bound in tl.static_range(2):
        for i in range(first if bound else 0, second if bound else first):
            scores = tl.dot(x, tl.load(k + i * 64 * D + tile(64, D)).T)
            state = tl.maximum(state, tl.max(scores, 1))
            weights = tl.exp2(tl.where(scores == state[:, None], 1.0, 0.0)).to(tl.float16)
            acc = tl.dot(weights, tl.load(v + i * 64 * D + tile(64, D)), acc * (state % 2)[:, None])
    tl.store(out + tile(M, D), acc + state[:, None])


def run_two_passes(first=3, second=5, M=128, D=32, **keywords):
    arrays = whole(M, D), whole(5, 64, D), whole(5, 64, D, seed=1), blank(M, D)
    return check(two_passes, *arrays, first, second, M=M, D=D, num_warps=M // 16, **UNASKED | keywords)


def busy_loop(code):
    return next(loop for loop in teams(code)[0].body.find(ir.For) if not loop.independent)


@pytest.mark.parametrize(("first", "second"), [(0, 0), (1, 1), (0, 2), (3, 5)])
def test_a_trailing_dot_runs_under_the_next_iterations_arithmetic(first, second):
    code = run_two_passes(first, second, M=64)
    loop = busy_loop(code)

    assert mnemonics(loop.body, ir.Dot, ir.WaitWgmma, ir.Unary) == ["dot", "dot", "wait_wgmma", "unary", "wait_wgmma"]
    assert [wait.pending for wait in loop.body.find(ir.WaitWgmma)] == [1, 0]
    assert loop.body.find(ir.Dot)[1].a.is_tile  # the weights never leave registers


def test_two_warpgroups_take_turns_and_ptxas_serialises_nothing():
    code = run_two_passes()

    assert mnemonics(busy_loop(code).body, ir.PingPong, ir.Dot) == ["ping_pong", "dot", "dot", "ping_pong"]
    assert not code.assemble().notes


def test_loops_that_follow_each_other_share_their_rings():
    assert run_two_passes().rings == [1, 3, 3]


def test_dots_do_not_overlap_if_registers_cannot_hold_two_iterations():
    code = compiled(two_passes, whole(8), whole(8), whole(8), blank(8), 3, 5, M=256, D=128, num_warps=8, **UNASKED)

    assert "registers" in code.missed("overlap")[0].message


def test_the_option_turns_overlap_off():
    loop = busy_loop(run_two_passes(overlap_dots=False))

    assert mnemonics(loop.body, ir.Dot, ir.WaitWgmma, ir.PingPong) == ["dot", "wait_wgmma", "dot", "wait_wgmma"]


@triton.jit
def windowed(q, k, out, n, top, LIMIT: tl.constexpr = 64):
    x, acc = tl.load(q + tile(64, 32)), tl.zeros((64, 64), tl.float32)
    for i in range(n):
        distance = (top + tl.arange(0, 64))[:, None] - (i * 64 + tl.arange(0, 64))[None, :]
        scores = tl.dot(x, tl.load(k + i * 2048 + tile(64, 32)).T)
        acc += tl.where((distance >= 0) & (distance < 192), scores, 5.0)
        acc += tl.where(tl.arange(0, 64)[None, :] < LIMIT, scores, 7.0)
    tl.store(out + tile(64, 64), acc)


@pytest.mark.parametrize("top", [0, 62, 63, 128, 129, 256])
def test_a_mask_is_skipped_on_the_trips_for_which_it_is_true_everywhere(top):
    loop = busy_loop(check(windowed, whole(64, 32), whole(5, 64, 32), blank(64, 64), 5, top, **UNASKED))

    (branch,) = loop.body.find(ir.If)
    assert [select for select in loop.body.find(ir.Select) if select.result.shape] == branch.otherwise.find(ir.Select)


def test_a_mask_that_is_never_true_everywhere_is_left_alone():
    loop = busy_loop(check(windowed, whole(64, 32), whole(5, 64, 32), blank(64, 64), 5, 128, LIMIT=63, **UNASKED))

    assert len(loop.body.find(ir.If)) == 1
    assert len([op for op in loop.body.ops if isinstance(op, ir.Select) and op.result.shape]) == 1


@triton.jit
def patches(a, b, c, n):
    acc = tl.zeros((64, 64), tl.float32)
    for i in range(n):
        x = tl.load(a + (tl.program_id(0) + i) * 1024 + tile(64, 16))
        acc = tl.dot(x, tl.load(b + (tl.program_id(1) + i) * 1024 + tile(16, 64)), acc)
    tl.store(c + (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * 4096 + tile(64, 64), acc)


@pytest.mark.parametrize("grid", [(3, 2), (19, 2)])
def test_a_grid_is_walked_in_bands_of_which_the_last_may_be_narrow(grid):
    code = check(patches, whole(20, 64, 16), whole(3, 16, 64), blank(*grid, 64, 64), 2, grid=grid, **UNASKED)

    assert "bands of 16" in code.done("program order")[0].message


@triton.jit
def tally(a, b, c, n):
    acc = tl.zeros((64, 32), tl.float32)
    for i in range(n):
        acc = tl.dot(tl.load(a + i * 2048 + tile(64, 32)), tl.load(b + tile(32, 32)), acc)
    tl.atomic_add(c + tl.program_id(0) * 2048 + tile(64, 32), acc, sem="relaxed")


@pytest.mark.parametrize("grid", [(3,), (3, 2), (3, 1, 2)])
def test_programs_along_an_axis_that_the_kernel_ignores_still_run(grid):
    code = check(tally, whole(2, 64, 32), whole(32, 32), blank(3, 64, 32), 2, grid=grid, **UNASKED)

    assert code.plan.resident
    assert bool(code.refused) == (len(grid) > 1)
