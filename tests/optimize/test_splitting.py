from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import headrace as triton
import headrace.language as tl
from headrace import ir
from headrace.targets import TARGETS
from tests.support.compiling import blank, check, tile, whole
from tests.support.tuning import retuned


@pytest.fixture(autouse=True)
def however_brief():
    with retuned("sm_90", brief_program_cycles=0):
        yield


DEFAULTS = {"infer_boxes": True, "specialize": True, "choose_counts": True}


@triton.jit
def product(x, w, out, n, M: tl.constexpr, N: tl.constexpr, THEN: tl.constexpr = ""):
    acc, first = tl.zeros([M, N], tl.float32), tl.program_id(0) * M
    for i in range(n):
        acc = tl.dot(tl.load(x + (first * n + i * M) * 32 + tile(M, 32)), tl.load(w + i * 32 * N + tile(32, N)), acc)
    at = out + first * N + tile(M, N)
    if THEN == "sum":
        acc += tl.sum(acc, 1)[:, None]
    if THEN == "add its mirror":
        acc += tl.load(out + first * N + (M * N - 1 - tile(M, N)))
    if THEN == "count":
        tl.atomic_add(out, 0.0)
    tl.store(at, acc + tl.num_programs(0))


def arguments(programs, rows, columns):
    return whole(programs, 3, rows, 32), whole(3, 32, columns), blank(programs, rows, columns), 3


@pytest.mark.parametrize(("rows", "columns", "halves"), [(128, 256, (128, 128)), (16, 128, (64, 16))])
def test_a_small_grid_is_doubled(rows, columns, halves):
    code = check(product, *arguments(3, rows, columns), grid=(3,), M=rows, N=columns, **DEFAULTS)

    assert code.plan.parts == 2 and {dot.result.shape for dot in code.expanded.find(ir.Dot)} == {halves}
    assert len(code.plan.tensor_maps) >= 2


@pytest.mark.parametrize(("cycles", "parts"), [(767, 2), (768, 1)])
def test_a_brief_program_stays_whole(cycles, parts):
    with retuned("sm_90", brief_program_cycles=cycles):  # it has three trips of 256
        assert check(product, *arguments(1, 128, 128), M=128, N=128, **DEFAULTS).plan.parts == parts


@pytest.mark.parametrize("then", ["sum", "add its mirror", "count"])
def test_a_tile_whose_halves_depend_on_each_other_stays_whole(then):
    assert check(product, *arguments(1, 128, 128), M=128, N=128, THEN=then, **DEFAULTS).plan.parts == 1


def test_so_does_one_that_is_stored_over_an_operand():
    x, w, _, n = arguments(1, 128, 128)
    storage = np.concatenate([x.ravel(), np.zeros(128 * 128, x.dtype)])

    assert check(product, storage[:], w, storage[:], n, M=128, N=128, **DEFAULTS).plan.parts == 1


def test_a_launch_takes_the_variant_for_its_grid_and_gets_the_same_bits():
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype(np.float16) for shape in ((3, 128, 32), (3, 32, 128)))
    outs = blank(128, 128), blank(128, 128)
    split = product[(1,)](x, w, outs[0], 3, 128, 128)
    plain = product[(1,)](x, w, outs[1], 3, 128, 128, choose_counts=False)

    assert (split.plan.parts, plain.plan.parts) == (2, 1)
    assert outs[0].tobytes() == outs[1].tobytes()


def test_a_tile_that_needs_more_warps_stays_whole_and_so_keeps_its_unit():
    code = check(product, *arguments(1, 128, 128), M=128, N=128, num_warps=1, **DEFAULTS)

    assert code.plan.parts == 1


@triton.jit
def of_any_rows(x, w, out, scales, n, stride, M):
    acc, rows = tl.zeros([128, 128], tl.float32), tl.program_id(0) * 128 + tl.arange(0, 128)
    for i in range(n):
        left = tl.load(x + rows[:, None] * stride + i * 64 + tl.arange(0, 64))
        acc = tl.dot(left, tl.load(w + i * 8192 + tile(64, 128)), acc)
    tl.store(out + rows[:, None] * 128 + tl.arange(0, 128), acc * tl.load(scales + rows, rows < M)[:, None])


def on_a_grid(stride, multiprocessors):
    arrays = whole(128, stride), whole(128, 128), blank(128, 128), whole(128, dtype="float32")
    with mock.patch.dict(TARGETS, sm_90=replace(TARGETS["sm_90"], multiprocessors=multiprocessors)):
        return check(of_any_rows, *arrays, 2, stride, 101, **DEFAULTS)


def test_a_ragged_row_of_scales_does_not_keep_a_small_grid_from_being_split():
    assert on_a_grid(128, 132).plan.parts == 2


def test_round_strides_do_since_a_kernel_has_only_one_preference():
    code = on_a_grid(136, 132)

    assert code.plan.parts == 1 and not code.refused


def test_a_tile_whose_narrow_loads_would_spill_is_split_on_a_large_grid_too():
    assert [on_a_grid(stride, 1).plan.parts for stride in (128, 136, 131)] == [1, 1, 2]
