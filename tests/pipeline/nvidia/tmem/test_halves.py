"""Two halves of a program's rows in ping-pong, and operands that are written over accumulators."""

import pytest
from blackwell_kernels import check, having, teams
from compiling import blank, compiled, tile, whole

import headrace as triton
import headrace.language as tl
from headrace import ir

TOPIC = "halves in ping-pong"
FIRST, PRODUCER, MMA, SECOND = range(4)
LOADS = ir.TmaLoad | ir.CopyAsync


@triton.jit
def attend(q, k, v, o, sums, steps, D: tl.constexpr = 32, N: tl.constexpr = 32, M: tl.constexpr = 256,
           TWIST: tl.constexpr = None):  # fmt: skip
    rows, own = tl.program_id(0) * M + tl.arange(0, M), tl.program_id(0) * M * D + tile(M, D)
    query = tl.load(q + own)
    acc, peak, total = tl.zeros((M, D), tl.float32), tl.full((M,), -99, tl.float32), tl.zeros((M,), tl.float32)
    for part in tl.static_range(2 if TWIST == "causal" else 1):
        for i in tl.range(steps + (tl.program_id(0) if TWIST == "causal" else 0), warp_specialize=TWIST == "asks"):
            at = i % steps * N * D + tile(N, D)
            scores = tl.dot(query, tl.load(k + at).T)
            if part:
                scores = tl.where(rows[:, None] >= i * N + tl.arange(0, N), scores, -99)
            if TWIST == "columns":
                scores -= tl.max(scores, 0)
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
            acc = tl.dot(weights.to(tl.float16), tl.load(v + at), acc * decay[:, None])
            peak, total = higher, total * decay + tl.sum(weights, 1)
            if TWIST == "rewrites":
                tl.store(sums + (rows + i * 128) % M, total)
    tl.store(o + own, (acc / (total[:, None] + 1)).to(o.dtype.element_ty))
    if TWIST != "rewrites":
        tl.store(sums + rows, total)


def arguments(steps, programs=1, D=32, N=32, M=256):
    keys, values = (whole(max(steps, 1), N, D, seed=seed) for seed in range(2))
    return whole(programs * M, D), keys, values, blank(programs * M, D, dtype="float16"), blank(programs * M), steps


def attended(steps, programs=1, **keywords):
    keywords = {"num_warps": 8, "tolerance": 4e-3} | keywords
    return check(attend, *arguments(steps, programs), grid=(programs,), **keywords)


def at_full_size(**keywords):
    options = {"chip": "sm_100", "infer_boxes": True, "specialize": True, "num_warps": 8, "num_stages": 2} | keywords
    return compiled(attend, *arguments(2, D=128, N=128), D=128, N=128, **options)


@pytest.mark.parametrize("steps", [0, 1, 5])
def test_each_half_has_a_team_and_both_share_the_producer_and_the_mma_warp(steps):
    code = attended(steps)

    assert code.done(TOPIC)
    assert having(code, ir.ReadTmem) == [FIRST, SECOND]
    assert (having(code, LOADS), having(code, ir.Mma)) == ([PRODUCER], [MMA])
    assert [len(loop.body.find(LOADS)) for loop in teams(code)[PRODUCER].find(ir.For) if loop.is_innermost] == [2]


@pytest.mark.parametrize(
    "keywords", [{"TWIST": "causal"}, {"TWIST": "asks"}, {"infer_boxes": False}, {"num_warps": 4}], ids=str
)
def test_halves_survive_other_loops_and_options(keywords):
    assert attended(3, programs=2, **keywords).done(TOPIC)


def test_the_next_scores_of_a_half_are_issued_just_after_its_output():
    (loop,) = [loop for loop in teams(at_full_size())[MMA].find(ir.For) if loop.is_innermost]
    mmas = loop.body.find(ir.Mma)

    for output, scores in mmas[:2], mmas[2:]:
        assert ir.allocation_of(output.a).op.over is ir.allocation_of(scores.acc)


def test_256_rows_of_128_fit_in_tensor_memory_and_in_registers():
    code = at_full_size()
    overlaid = [op for op in code.expanded.find(ir.AllocTmem) if op.over]
    columns = sorted((op.column, op.type.holds) for op in code.expanded.find(ir.AllocTmem))

    assert [column for column, holds in columns if holds == "accumulator"] == [0, 128, 256, 384]
    assert [column for column, holds in columns if holds == "operand"] == sorted(op.over.op.column for op in overlaid)
    assert not code.assemble().spill_bytes


def test_halves_can_be_turned_off():
    assert not at_full_size(alternate=False).done(TOPIC)


@pytest.mark.parametrize(("twist", "reason"), [("columns", "not independent"), ("rewrites", "an earlier trip")])
def test_rows_that_meet_stay_in_one_team(twist, reason):
    code = attended(3, TWIST=twist)

    assert not code.done(TOPIC)
    assert reason in code.missed(TOPIC)[0].message


def test_a_launch_whose_outputs_may_overlap_gets_one_team():
    q, k, v, _, _, steps = arguments(2)
    both = blank(256 * 33)
    apart = check(attend, q, k, v, blank(256, 32), blank(256), steps, num_warps=8, tolerance=4e-3)
    together = check(attend, q, k, v, both, both[256 * 32 :], steps, num_warps=8, tolerance=4e-3)

    assert apart.done(TOPIC)
    assert "may touch the same memory" in together.missed(TOPIC)[0].message


def test_an_operand_lies_over_an_accumulator_that_has_no_room_for_a_second_buffer():
    code = check(attend, *arguments(3, N=256, M=128), N=256, M=128, num_warps=8, tolerance=4e-3)

    assert code.done("overlaid operand")
    assert not code.done(TOPIC)
