"""Programs of unequal length: short ones run in rounds of CTAs, and long ones start longest first. Each runs once."""

import numpy as np
import pytest
from compiling import check, compiled, tile, whole
from tuning import retuned

import headrace as triton
import headrace.language as tl
from headrace.ir.plan import rounds_for

TEAMS = {"infer_boxes": True, "specialize": True}


@triton.jit
def triangle(a, out, lengths, BOUND: tl.constexpr = "program"):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    number = x + tl.num_programs(0) * (y + tl.num_programs(1) * z)
    length = tl.load(lengths + y)
    if length == 0:
        return
    acc = tl.zeros((64, 16), tl.float32)
    for i in range(length if BOUND == "memory" else tl.minimum(x + 1, length)):
        acc = tl.dot(tl.load(a + i * 1024 + tile(64, 16)), tl.load(a + i * 256 + tile(16, 16)), acc)
    tl.atomic_add(out + number * 64 + tl.arange(0, 64), tl.sum(acc, 1) + 1, sem="relaxed")


def arguments(grid):
    return whole(3, 64, 16), np.zeros((np.prod(grid), 64), "float32"), np.resize(np.array([3, 0, 2], "int32"), grid[1])


@pytest.mark.parametrize("grid", [(1, 1, 1), (3, 3, 1), (2, 7, 2), (5, 5, 3)])
def test_short_programs_run_in_rounds(grid):
    with retuned("sm_90", longest_round=4):
        code = check(triangle, *arguments(grid), grid=grid, **TEAMS)

    assert code.done("rounds")
    assert code.plan.longest_round == 4


def test_rounds_get_shorter_towards_the_end():
    assert [rounds_for(waves, 4) for waves in range(1, 14)] == [1, 2, 3, 3, 4, 4, 4, 4, 5, 5, 5, 5, 6]


def test_programs_that_only_memory_bounds_are_left_to_the_hardware():
    code = compiled(triangle, *arguments((1, 1, 1)), BOUND="memory", **TEAMS)

    assert "differ in length" in code.missed("persistence")[0].message


@pytest.mark.parametrize("grid", [(3, 1, 1), (3, 5, 2), (40, 4, 1)])
def test_long_programs_start_longest_first_across_rows_of_the_grid(grid):
    with retuned("sm_90", short_program_cycles=64, sorted_waves=1):
        code = check(triangle, *arguments(grid), grid=grid, **TEAMS)

    assert not code.plan.resident
    assert any("across rows" in remark.message for remark in code.done("longest first"))
