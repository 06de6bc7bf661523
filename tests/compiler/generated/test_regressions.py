"""Faults that generated kernels found, each cut down to what matters."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from compiling import blank, check, tile, whole
from differential import Alias, Described, Matrix, compare
from pairing import pairings
from tuning import retuned

import headrace as triton
import headrace.language as tl
from headrace.compat.tools import disasm


@triton.jit
def fill_box(D):
    D.store([0, 0], tl.full((8, 32), 7, tl.float16))


@triton.jit
def fill_box_of_loaded_width(X, Width):
    fill_box(tl.make_tensor_descriptor(X, [8, tl.load(Width)], [32, 1], [8, 32]))


@pytest.mark.parametrize("width", [24, 27])
def test_a_box_store_stops_exactly_at_the_end_of_a_row(compiled, width):
    known = compare(fill_box, (1,), compiled, {}, D=Described("float16", 8, width, 32, block=(8, 32)))
    widths = Matrix("int32", 1, 1, 1, low=width, high=width)
    loaded = compare(fill_box_of_loaded_width, (1,), compiled, {}, X=Matrix("float16", 8, 32, 32), Width=widths)

    if known.target.tma:
        assert "cp.async.bulk.tensor" in loaded.asm["ptx"]
        assert width % 8 or "cp.async.bulk.tensor" in known.asm["ptx"]


@triton.jit
def attend_and_look_across_rows(Q, K, V, Out, n, EARLY: tl.constexpr):
    q = tl.load(Q + tile(128, 32))
    acc = tl.zeros((128, 32), tl.float32)
    other = tl.zeros((128, 32), tl.float32)
    for i in range(n):
        scores = tl.dot(q, tl.trans(tl.load(K + i * 1024 + tile(32, 32))))
        if EARLY:
            other = tl.sum(other, 0)[None, :] % 3 + q
        acc = tl.dot(tl.abs(scores).to(tl.float16), tl.load(V + i * 1024 + tile(32, 32)), acc)
        if not EARLY and i % 2 == 1:
            tl.store(Out + tile(128, 32), tl.sum(other, 0)[None, :] + q)
            other = q.to(tl.float32)
    tl.store(Out + 4096 + tile(128, 32), acc + other)


@pytest.mark.parametrize("early", [False, True])
def test_a_warpgroup_passes_its_turn_before_it_meets_the_other(compiled, early):
    keys = Matrix("float16", 128, 32, 32)
    arguments = {"Q": keys, "K": keys, "V": keys, "Out": Matrix("float32", 256, 32, 32), "n": 4, "EARLY": early}
    compare(attend_and_look_across_rows, (1,), compiled, {"num_warps": 8}, **arguments)


@triton.jit
def transposing_walk(A, B, Out, n):
    at = A + tile(64, 64)
    acc = tl.zeros((64, 64), tl.float32)
    for i in range(n):
        acc = tl.dot(tl.load(at), tl.load(B + i * 4096 + tile(64, 64)), acc)
        at = tl.trans(at) + 4096
    tl.store(Out + tile(64, 64), acc)


def test_pointers_that_are_transposed_on_each_trip_are_no_box(compiled):
    tiles = Matrix("float16", 192, 64, 64)
    compare(transposing_walk, (1,), compiled, {}, A=tiles, B=tiles, Out=Matrix("float32", 64, 64, 64), n=3)


@triton.jit
def flipped_operand(a, b, c, n):
    acc = tl.zeros((128, 32), tl.float32)
    for i in range(n):
        x = tl.load(a + i * 4096 + tile(128, 32))
        x = tl.reshape(tl.permute(tl.reshape(x, (2, 64, 32)), (2, 1, 0)), (128, 32))
        acc = tl.dot(tl.flip(x, 1), tl.load(b + i * 1024 + tile(32, 32)), acc)
    tl.store(c + tile(128, 32), acc)


def test_a_dot_is_waited_for_before_a_gather_that_only_renames_has_its_source_rewritten():
    check(flipped_operand, whole(3, 128, 32), whole(3, 32, 32), blank(128, 32), 3, num_warps=8)


@triton.jit
def turning_operand(a, b, c, n):
    x, acc = tl.load(a + tile(64, 64)) * 2, tl.zeros((64, 16), tl.float32)
    for i in range(n):
        acc += tl.dot(x, tl.load(b + i * 1024 + tile(64, 16)))
        x = tl.trans(x)
    tl.store(c + tile(64, 16), acc)


def test_a_dot_is_waited_for_before_the_next_trips_operand_is_made_under_another_name():
    check(turning_operand, whole(64, 64), whole(3, 64, 16), blank(64, 16), 3)


@triton.jit
def sometimes_dropped(a, b, c, n):
    acc = tl.zeros((64, 64), tl.float32)
    for i in range(n):
        x, y = tl.load(a + i * 4096 + tile(64, 64)), tl.load(b + i * 4096 + tile(64, 64))
        acc = tl.dot(x, y, acc)
        acc = tl.where(i < 2, tl.zeros((64, 64), tl.float32), acc)
        acc = tl.dot(y, x, acc * 2)
    tl.store(c + tile(64, 64), acc)


def test_a_dot_is_waited_for_on_the_path_that_drops_its_result():
    check(sometimes_dropped, whole(4, 64, 64), whole(4, 64, 64), blank(64, 64), 4)


@triton.jit
def own_rows(a, b, c, K, lda):
    rows, acc = (tl.program_id(0) * 2 // 2) * 128 + tl.arange(0, 128), tl.zeros((128, 32), tl.float32)
    for k in range(0, K, 64):
        acc = tl.dot(tl.load(a + rows[:, None] * lda + k + tl.arange(0, 64)), tl.load(b + k * 32 + tile(64, 32)), acc)
    tl.store(c + rows[:, None] * 32 + tl.arange(0, 32), acc)


def test_paired_ctas_that_share_no_tile_release_their_slots_safely():
    arrays = whole(512, 336), whole(320, 32), blank(512, 32)
    with retuned("sm_90", multicast_waves=0), pairings() as launches:
        check(own_rows, *arrays, 320, 336, grid=(4,), num_warps=8, infer_boxes=True, specialize=True)

    assert set(launches) == {True}


@triton.jit
def looked_up_twice(x, table, y):
    rows = tl.load(table + tl.arange(0, 16)[:, None] + tl.arange(0, 32) // 32)
    tl.store(y + tile(16, 32), tl.load(x + rows // 2))


def test_a_load_may_shrink_after_the_one_that_gives_its_addresses():
    check(looked_up_twice, whole(4), whole(16, dtype="int32", low=0, high=7), blank(16, 32))


@triton.jit
def released_first(a, b, c, count, K):
    acc = tl.zeros((64, 64), tl.float32)
    for k in range(K):
        tl.atomic_add(count, 1, sem="release")
        acc = tl.dot(tl.load(a + k * 4096 + tile(64, 64)), tl.load(b + k * 4096 + tile(64, 64)), acc)
    tl.store(c + tile(64, 64), acc)


@pytest.mark.parametrize("chip", ["sm_80", "sm_90", "sm_100"])
def test_loads_run_ahead_of_a_release_that_they_follow(chip):
    arrays = whole(4, 64, 64), whole(4, 64, 64), blank(64, 64), whole(1, dtype="int32")

    assert check(released_first, *arrays, 4, chip=chip, num_stages=3, specialize=False).done("pipelining")


@triton.jit
def doubled_in_place(X, Y, T, Z):
    at = tl.arange(0, 2)[:, None] + tl.arange(0, 256)[None, :] * 2
    x = tl.load(X + at)
    tl.store(Y + at, x + x)
    tl.atomic_xor(T + x, 48, sem="relaxed")
    tl.store(Z + at, x, mask=(x >= 2) & (tl.arange(4, 6)[:, None].to(tl.int16) == x))


def test_a_tile_that_is_read_in_two_layouts_may_be_written_back_through_another_argument():
    row = Matrix(dtype="int16", rows=1, columns=512, stride=512, shift=0, low=0, high=99)
    table = Matrix(dtype="uint32", rows=1, columns=128, stride=128, shift=0, low=0, high=99)

    compare(doubled_in_place, (1,), "sm_90", {"num_warps": 2}, X=row, Y=Alias(name="X", offset=0), T=table, Z=row)


@triton.jit
def tiles_that_fill_shared_memory(A, B, C, tiles, K, FLATTEN: tl.constexpr):
    for t in tl.range(tiles, flatten=FLATTEN):
        acc = tl.zeros((128, 64), tl.float32)
        for k in range(0, K, 256):
            acc = tl.dot(A.load([t * 128, k]), B.load([0, k]).T, acc)
        C.store([t * 128, 0], acc)


@pytest.mark.parametrize("flatten", [False, True])
def test_a_store_in_a_loop_may_be_staged_where_the_loaded_tiles_were(flatten):
    a = Described("float16", 256, 512, 512, low=-2, high=2, block=(128, 256))
    b = Described("float16", 64, 512, 512, low=-2, high=2, block=(64, 256))
    c = Described("float32", 256, 64, 64, block=(128, 64))

    ran = compare(tiles_that_fill_shared_memory, (1,), "sm_120", {}, A=a, B=b, C=c, tiles=2, K=512, FLATTEN=flatten)

    assert any(remark.topic == "room for staging" for remark in ran.remarks)


@triton.jit
def dots_up_to_a_loaded_count(a, b, counts, c, n):
    acc = tl.zeros((128, 32), tl.float32)
    for i in tl.range(n, warp_specialize=True):
        x, y = tl.load(a + tile(128, 32)), tl.load(b + i * 1024 + tile(32, 32))
        count, j = tl.load(counts + i), 0
        while j < count:
            acc = tl.dot(x, y, acc)
            j += 1
        acc = tl.dot(x, y, acc)
    tl.store(c + tile(128, 32), acc)


def test_each_team_tests_a_while_loops_condition_for_itself():
    arrays = whole(128, 32), whole(3, 32, 32), whole(3, dtype="int32", low=0, high=3), blank(128, 32)

    assert check(dots_up_to_a_loaded_count, *arrays, 3, chip="sm_100", specialize=False).done("warp specialisation")


MINUS_ONES = "-0x43ff4400", "0xbc00bc00", "-1, -1"  # as SASS spells them


@triton.jit
def gram_of_padded_rows(x, out, n):
    acc = tl.zeros((64, 64), tl.float32)
    for i in range(n):
        rows = tl.load(x + i * 2048 + tile(64, 32), tl.arange(0, 32)[None, :] < 16, other=1.0)
        rows = -rows.to(tl.float32)
        acc += tl.dot(rows.to(tl.float16), rows.T.to(tl.float16))
    tl.store(out + tile(64, 64), acc)


def test_a_constant_that_is_both_stored_and_multiplied_is_written_before_it_is_stored(monkeypatch):
    """ptxas 13.5 wrote three of its four registers only after the `stmatrix`, which the simulator cannot see."""
    code = check(gram_of_padded_rows, whole(3, 64, 32), blank(64, 64), 3)
    monkeypatch.setenv("PATH", str(Path(find_spec("triton").origin).parent / "backends/nvidia/bin"))
    sass = disasm.get_sass(code.assemble().cubin)
    stored = []  # for each `stmatrix`, whether each of its registers was last given two halves of minus one
    for store in re.finditer(r"STSM\S*\.4 \[.*?\], R(\d+)", sass):
        last_written = dict(re.findall(r"\*/\s+(?!ST)[A-Z]\S* R(\d+), (.*?) ;", sass[: store.start()]))
        stored.append([last_written.get(str(int(store[1]) + i), "").endswith(MINUS_ONES) for i in range(4)])

    assert [True] * 4 in stored
    for operand in re.findall(r"wgmma\.mma_async.*\}, \{(.*)\}", code.ptx):
        assert len(set(operand.split(", "))) == 4


@triton.jit
def loads_before_its_loop(a, b, out, n):
    left = tl.make_tensor_descriptor(a, [128, 64], [64, 1], [128, 64]).load([0, 0])
    right = tl.make_tensor_descriptor(b, [64, 64], [64, 1], [64, 64]).load([0, 0])
    acc = tl.zeros((128, 64), tl.float32)
    for _ in tl.range(n, warp_specialize=True):
        acc = tl.dot(left, right, acc)
    tl.store(out + tile(128, 64), acc)


def test_a_kernel_whose_producer_serves_no_loop_keeps_one_stage():
    """With none, working out what a kernel that did not fit should give up divided by zero."""
    code = check(loads_before_its_loop, whole(128, 64), whole(64, 64), blank(128, 64), 3, chip="sm_100")

    assert code.done("warp specialisation")
    assert code.expanded.launch.limits.stages == 1
