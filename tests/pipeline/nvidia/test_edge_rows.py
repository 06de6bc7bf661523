"""Rows beyond a tensor's last read as zeros, though TMA writes them only in a ring's first lap."""

import pytest
from compiling import blank, check, tile, whole

import headrace as triton
import headrace.language as tl


@triton.jit
def column_sums(x, w, out, M, n, first, HOW: tl.constexpr = ""):
    """Every row of the tile counts, so a stale one shows. A CTA's earlier programs leave full tiles behind."""
    rows = tl.make_tensor_descriptor(x, [M, n * 64], [n * 64, 1], [64, 64])
    acc, row = tl.zeros((64, 64), tl.float32), first + tl.program_id(0) * 64
    for i in range(n):
        left = rows.load([row + (HOW == "moving") * (i % 2) * 24, i * 64])
        acc = tl.dot(left, tl.load(w + i * 4096 + tile(64, 64)), acc)
    tl.store(out + tl.program_id(0) * 64 + tl.arange(0, 64), tl.sum(acc, 0))


def run(rows, trips=7, first=0, programs=4, **keywords):
    arrays = whole(rows, trips * 64), whole(trips, 64, 64), blank(programs, 64)
    return check(column_sums, *arrays, rows, trips, first, grid=(programs,), **keywords)


@pytest.mark.parametrize("specialize", [False, True])
@pytest.mark.parametrize("rows", [2, 16, 63, 129, 192, 200])
def test_any_height_gives_the_same_sums(rows, specialize):
    code = run(rows, specialize=specialize)

    assert code.done("edge rows") and code.instructions("mbarrier.complete_tx")
    assert {entry.edge_axis for entry in code.plan.tensor_maps} == {None, 0}


@pytest.mark.parametrize("first", [-70, -3, 5, 37])
def test_so_does_a_tile_that_starts_anywhere(first):
    assert run(140, first=first, specialize=True).done("edge rows")


@pytest.mark.parametrize("trips", [1, 3, 4])
@pytest.mark.parametrize("specialize", [False, True])
def test_and_a_loop_that_ends_around_its_first_lap(trips, specialize):
    assert run(140, trips, specialize=specialize).done("edge rows")


def test_a_loop_that_moves_along_the_rows_loads_whole_boxes():
    assert not run(140, HOW="moving", specialize=True).done("edge rows")


@triton.jit
def counted_in_bytes(x, w, out, M, start, stop):
    rows, acc = tl.make_tensor_descriptor(x, [M, 512], [512, 1], [64, 64]), tl.zeros((64, 64), tl.float32)
    for i in range(start.to(tl.int8), stop.to(tl.int8), tl.full((), 48, tl.int8)):
        acc = tl.dot(rows.load([0, (i.to(tl.int32) + 128) // 48 * 64]), tl.load(w + tile(64, 64)), acc)
    tl.store(out + tl.arange(0, 64), tl.sum(acc, 0))


@pytest.mark.parametrize("stages", [4, 5, 6])
def test_a_lap_may_take_a_narrow_index_further_than_its_type_can_count(stages):
    code = check(counted_in_bytes, whole(5, 512), whole(64, 64), blank(64), 5, -128, 127, num_stages=stages)

    assert bool(code.done("edge rows")) == (stages * 48 < 256)
