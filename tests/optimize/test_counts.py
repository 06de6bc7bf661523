"""The model's choice of warps and stages."""

import numpy as np
import pytest

import headrace as triton
import headrace.language as tl
from headrace import ir
from headrace.analysis.duration import crowded_or_brief
from headrace.analysis.pressure import Pressure
from headrace.ir.intervals import bounds
from headrace.ir.plan import on_gpu_with
from headrace.optimize.counts.demand import Survey
from headrace.targets import TARGETS
from tests.support.compiling import blank, check, compiled, lift, tile, whole
from tests.support.tuning import retuned


@triton.jit
def centre(x, y, WIDTH: tl.constexpr, SEES: tl.constexpr = False):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    row = tl.load(x + at).to(tl.float32)
    if SEES:
        row += tl.inline_asm_elementwise("mov.u32 $0, %ntid.x;", "=r", [], tl.int32, False, 1)
    tl.store(y + at, row - tl.max(row))


def topics(code):
    return {remark.topic for remark in code.compilation.remarks if remark.outcome == "done"}


@pytest.mark.parametrize(("width", "asked", "chosen"), [(128, 4, 1), (4096, 4, 4), (65536, 4, 8)])
def test_warps_follow_the_work_that_each_would_have(width, asked, chosen):
    options = {"num_warps": asked, "choose_counts": True, "share_ctas": True}
    code = check(centre, whole(width), blank(width, dtype="float16"), WIDTH=width, **options)

    assert code.expanded.launch.warps == chosen
    assert bool(topics(code) & {"fewer warps", "more warps"}) == (asked != chosen)


@pytest.mark.parametrize("reason", [{"choose_counts": False}, {"guards": False}, {"maxnreg": 64}, {"SEES": True}])
def test_the_given_warps_are_binding_if_asked_or_if_anyone_could_tell(reason):
    keywords = {"WIDTH": 128, "choose_counts": True, "share_ctas": True} | reason

    assert compiled(centre, whole(128), blank(128), **keywords).expanded.launch.warps == 4


def test_a_widened_load_counts_at_its_own_size_until_it_is_changed():
    assert Pressure(lift(centre, whole(128), blank(128), WIDTH=128).body).peak().bytes == 128 * 2


@triton.jit
def product(a, b, out, n, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, EXTRA: tl.constexpr = None):
    acc = tl.zeros([M, N], tl.float32)
    for k in range(n):
        left, right = tl.load(a + k * M * K + tile(M, K)), tl.load(b + k * K * N + tile(K, N))
        if EXTRA == "decode":
            left = tl.maximum(tl.minimum(left * left, 2) - 1, -left) + 1
        acc = tl.dot(left, right, acc)
        if EXTRA == "twice":
            acc = tl.dot(left, right.T, acc)
        if EXTRA == "store":
            tl.store(out + (k + 1) * M * N + tile(M, N), acc.to(tl.float16))
    tl.store(out + tile(M, N), acc.to(tl.float16))


def launch_of(m, n, k, **keywords):
    arrays = whole(4, m, k), whole(4, k, n), blank(5, m, n, dtype="float16")
    return check(product, *arrays, 4, M=m, N=n, K=k, choose_counts=True, specialize=True, **keywords).expanded


@pytest.mark.parametrize(
    ("shape", "asked", "chosen"), [((64, 64, 64), 1, 2), ((64, 64, 32), 2, 3), ((64, 64, 64), 3, 3)]
)
def test_a_pipeline_is_deepened_while_too_few_bytes_are_in_flight(shape, asked, chosen):
    assert launch_of(*shape, num_stages=asked).launch.stages == chosen


@pytest.mark.parametrize(("depth", "waves", "chosen"), [(64, 0, 4), (128, 0, 3), (128, 1.5, 4)])
def test_a_stage_is_given_up_for_a_second_cta_if_there_is_one(depth, waves, chosen):
    with retuned("sm_90", two_resident_waves=waves):
        assert launch_of(64, 64, depth, num_stages=4, EXTRA="store").launch.stages == chosen


@pytest.mark.parametrize(("trips", "chosen"), [(11, 8), (4, 4)])
def test_a_cta_that_the_grid_leaves_alone_fills_its_memory_with_the_ring_unless_it_is_brief(trips, chosen):
    args = whole(11, 64, 64), whole(11, 64, 128), blank(64, 128, dtype="float16"), trips
    keywords = {"M": 64, "N": 128, "K": 64, "choose_counts": True, "specialize": True, "infer_boxes": True}

    assert check(product, *args, num_stages=4, **keywords).rings == [chosen] * 2
    assert compiled(product, *args, num_stages=4, **keywords).rings == [4, 4]  # for a large grid


@pytest.mark.parametrize(("programs", "is_crowded"), [(132, False), (133, True)])
def test_a_grid_of_exactly_one_wave_leaves_each_cta_alone(programs, is_crowded):
    args = whole(1, 64, 64), whole(1, 64, 64), blank(64, 64), 1000
    guard = crowded_or_brief(lift(product, *args, M=64, N=64, K=64), 1, TARGETS["sm_90"])
    value, _ = bounds(on_gpu_with(132, guard.expression), [0, 0, 0, 1000], [programs, 1, 1])

    assert (value >= guard.low) == is_crowded


@pytest.mark.parametrize(("choose", "chosen"), [(True, 5), (False, 3)])
def test_so_does_one_whose_registers_leave_it_alone(choose, chosen):
    arrays = whole(7, 128, 64), whole(7, 64, 128), blank(128, 128, dtype="float16")
    options = {"choose_counts": choose, "specialize": True, "infer_boxes": True, "num_warps": 8}

    assert check(product, *arrays, 7, M=128, N=128, K=64, **options).rings == [chosen] * 2


def test_a_loop_of_several_dots_keeps_its_depth():
    arrays = whole(7, 128, 64), whole(7, 64, 64), blank(128, 64, dtype="float16")
    options = {"choose_counts": True, "specialize": True, "infer_boxes": True, "num_warps": 8}

    with retuned("sm_90", brief_program_cycles=0):
        assert check(product, *arrays, 7, M=128, N=64, K=64, EXTRA="twice", **options).rings == [3, 3]


@pytest.mark.parametrize(("chunk", "is_open_ended"), [(8, False), (1 << 20, True)])
def test_a_loop_over_one_short_chunk_is_not_taken_for_a_stream(chunk, is_open_ended):
    @triton.jit
    def doubles(x, n, CHUNK: tl.constexpr):
        for i in range(tl.minimum(n, CHUNK)):
            tl.store(x + i * 256 + tl.arange(0, 256), tl.load(x + i * 256 + tl.arange(0, 256)) * 2)

    survey = Survey(lift(doubles, whole(256), 3, CHUNK=chunk), TARGETS["sm_90"])

    assert survey.is_open_ended == is_open_ended
    assert survey.demand(1).global_traffic == 2 * 512 * (16 if is_open_ended else chunk)


@pytest.mark.parametrize("extra", [None, "decode"])
def test_a_loop_that_mostly_computes_its_operands_gets_no_producer(extra):
    assert bool(launch_of(64, 64, 64, EXTRA=extra).find(ir.Team)) == (extra is None)


def test_neither_does_a_plain_product_of_few_columns():
    assert not launch_of(64, 16, 64).find(ir.Team)


def test_a_rows_bits_do_not_depend_on_the_grid():
    @triton.jit
    def sums(x, y):
        tl.store(y + tl.program_id(0), tl.sum(tl.load(x + tl.program_id(0) * 256 + tl.arange(0, 256))))

    x, one, many = np.random.default_rng(0).standard_normal((300, 256), "float32"), blank(1), blank(300)
    sums[(1,)](x, one)
    sums[(300,)](x, many)

    assert one[0] == many[0]


def test_an_axis_of_one_element_can_be_reduced():
    @triton.jit
    def lone(x, y):
        tl.store(y, tl.sum(tl.sum(tl.load(x + tile(1, 1)), 1)))

    check(lone, whole(1), blank(1), choose_counts=True)
