"""One tensor may be passed as two arguments: a tile is read through one, and then written through the other."""

import pytest
from compiling import check, compiled, tile, whole

import headrace as triton
import headrace.language as tl


@triton.jit
def update(x, out, R: tl.constexpr, C: tl.constexpr, HOW: tl.constexpr):
    old = tl.load(x + tile(R, C))
    if HOW == "transposed":
        tl.store(out + tile(C, R), old.T + 1)
    elif HOW == "addressed by columns":
        tl.store(out + tile(C, R).T, old + 1)
    else:
        tl.store(out + tile(R, C), old + 1)


@pytest.mark.parametrize("chip", ["sm_90", "gfx942"])
@pytest.mark.parametrize("how", ["transposed", "addressed by columns"])
@pytest.mark.parametrize(("rows", "columns"), [(16, 16), (8, 32), (2, 256), (64, 64)])
def test_a_transpose_reads_all_of_its_tile_before_it_writes_any(chip, how, rows, columns):
    x = whole(rows, columns, dtype="float32", high=99)

    check(update, x, x, chip=chip, R=rows, C=columns, HOW=how)


def test_an_update_that_moves_no_element_needs_no_barrier():
    x = whole(64, 64)

    assert not check(update, x, x, R=64, C=64, HOW="plain").instructions("bar")


def test_a_transpose_through_shared_memory_needs_no_second_barrier():
    x = whole(64, 64)

    assert len(compiled(update, x, x, R=64, C=64, HOW="transposed").instructions("bar")) == 1
