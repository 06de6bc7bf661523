"""Pointer loads as asynchronous copies: how deep their rings are, and how they are waited for."""

import pytest
from compiling import blank, check, compiled, lift, mnemonics, on_both_chips, source_line, tile, whole

import headrace as triton
import headrace.language as tl
from headrace import ir
from headrace.compiler import compile_kernel
from headrace.targets import Options, target_named

COPYING = (ir.CopyAsync, ir.CommitCopies, ir.WaitCopies, ir.ReadShared, ir.Dot)


@triton.jit
def matmul(a, b, out, n, depth, OTHER: tl.constexpr = None, REUSE: tl.constexpr = False):
    acc = tl.zeros((64, 32), tl.float32)
    for i in range(n):
        inside = (i * 32 + tl.arange(0, 32) < depth)[None, :]
        x = tl.load(a + i * 2048 + tile(64, 32), inside, OTHER)
        acc = tl.dot(x, tl.load(b + i * 1024 + tile(32, 32)), acc)
        if REUSE:
            acc += x
    tl.store(out + tile(64, 32), acc)


def run_matmul(n=5, depth=144, **keywords):
    return check(matmul, whole(n, 64, 32), whole(n, 32, 32), blank(64, 32), n, depth, **keywords)


def carried_counters(code):
    return [arg for arg in code.loop.carried if arg.name == "slot"]


@pytest.mark.parametrize("stages", [3, 4])
def test_a_ring_has_a_buffer_for_each_stage_that_its_tile_waits(stages):
    for n in (0, 1, 5):
        code = run_matmul(n, chip="sm_80", num_stages=stages)

    assert code.rings == [stages - 1] * 2
    assert mnemonics(code.loop.body, *COPYING)[:3] == ["wait_copies", "read_shared", "read_shared"]


def test_a_ring_that_is_refilled_before_it_is_read_has_one_more():
    code = run_matmul(chip="sm_80", num_stages=2)

    assert code.rings == [2, 2]
    assert mnemonics(code.loop.body, *COPYING)[:4] == ["copy_async", "copy_async", "commit_copies", "wait_copies"]


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_a_ring_that_a_warpgroup_reads_in_place_has_one_more(stages):
    for n in (0, 1, 5):
        code = run_matmul(n, chip="sm_90", num_stages=stages)

    assert code.rings == [stages] * 2
    assert not code.expanded.find(ir.ReadShared)


@on_both_chips
def test_rings_of_equal_depth_share_two_counters_that_wrap_without_a_division(chip):
    code = run_matmul(chip=chip, num_stages=4)

    assert len(carried_counters(code)) == 2
    assert not code.instructions("div|rem")


@on_both_chips
@pytest.mark.parametrize("stages", [3, 4])
def test_one_wait_serves_a_trip_and_leaves_the_later_groups_in_flight(chip, stages):
    code = run_matmul(chip=chip, num_stages=stages)

    assert [wait.pending for wait in code.loop.body.find(ir.WaitCopies)] == [stages - 2]
    assert mnemonics(code.loop.body, ir.CopyAsync, ir.CommitCopies) == ["copy_async", "copy_async", "commit_copies"]
    assert len(code.expanded.find(ir.CommitCopies)) == stages


@on_both_chips
def test_one_wait_after_the_loop_drains_every_copy(chip):
    code = run_matmul(chip=chip)

    assert [op.pending for op in code.expanded.body.ops if isinstance(op, ir.WaitCopies)] == [0]


@on_both_chips
@pytest.mark.parametrize("other", [None, 0.0])
def test_masked_elements_are_zero_in_shared_memory(chip, other):
    code = run_matmul(chip=chip, OTHER=other)

    assert not [select for select in code.expanded.find(ir.Select) if select.result.shape]


@on_both_chips
def test_any_other_filling_is_selected_after_the_read(chip):
    code = run_matmul(chip=chip, OTHER=-1.0)
    (select,) = (op for op in code.loop.body.find(ir.Select) if op.result.shape)

    assert isinstance(select.if_true.op, ir.ReadShared)
    assert len(code.rings) == 2


def test_a_tile_with_other_uses_is_still_read_in_place():
    code = run_matmul(chip="sm_90", REUSE=True)
    (dot,) = code.loop.body.find(ir.Dot)

    assert not dot.a.is_tile
    assert len(code.loop.body.find(ir.ReadShared)) == 1


def test_a_vector_under_four_bytes_travels_in_registers():
    code = run_matmul(chip="sm_80", depth=139, num_stages=4)
    (remark,) = code.missed("asynchronous copy")

    assert code.rings == [3]
    assert "under 4 bytes" in remark.message
    assert source_line(remark).startswith("x = tl.load")


def test_copying_a_vector_under_four_bytes_is_an_error():
    def narrow(phase, job):
        if phase == "allot":
            job.kernel.find(ir.CopyAsync)[0].vector = ir.Vector(1, 1, 32)

    kernel = lift(matmul, whole(5, 64, 32), whole(5, 32, 32), blank(64, 32), 5, 144)
    with pytest.raises(ir.InternalError, match="4 bytes or more"):
        compile_kernel(kernel, target_named("sm_80"), Options(), watch=narrow)


@triton.jit
def sums(a, scales, out, n, PITCH: tl.constexpr, HINT: tl.constexpr = ""):
    total = tl.zeros((16, 16), tl.float32)
    for i in tl.range(n, num_stages=3):
        x = tl.load(a + (i * 16 + tl.arange(0, 16)[:, None]) * PITCH + tl.arange(0, 16)[None, :], eviction_policy=HINT)
        total += x * tl.load(scales + i)
    tl.store(out + tile(16, 16), total)


def run_sums(pitch, warps=1, **keywords):
    args = whole(4, 16, pitch), whole(4, dtype="float32"), blank(16, 16), 4
    return check(sums, *args, PITCH=pitch, chip="sm_80", num_warps=warps, **keywords)


@pytest.mark.parametrize(("pitch", "size", "cache"), [(18, 4, "ca"), (20, 8, "ca"), (24, 16, "cg")])
def test_a_copy_is_as_wide_as_alignment_allows(pitch, size, cache):
    code = run_sums(pitch)
    copies = [line for line in code.ptx.splitlines() if "cp.async.c" in line and "commit" not in line]

    assert copies and all(f"cp.async.{cache}.shared.global" in line and f"], {size}, " in line for line in copies)
    assert code.assemble().cubin


def test_a_copy_drops_the_eviction_policy_that_ptxas_can_miscompile():
    code = run_sums(16, HINT="evict_first")

    assert set(code.instructions(r"cp\.async\.cg")) == {"cp.async.cg.shared.global"}
    assert code.assemble().cubin


def test_a_scalar_is_not_copied_asynchronously():
    code = run_sums(16)

    assert code.rings == [2]
    assert [load.result.shape for load in code.loop.body.find(ir.Load)] == [()]


def test_a_tile_that_is_too_small_for_all_threads_has_one_writer():
    assert run_sums(16, warps=8).rings == [2]  # two writers of one byte would be a race


@triton.jit
def two_depths(a, rows, out, n):
    acc = tl.zeros((16, 16), tl.float32)
    for i in range(n):
        picked = tl.load(rows + i * 16 + tl.arange(0, 16))
        x = tl.load(a + picked[:, None] * 16 + tl.arange(0, 16)[None, :])
        acc = tl.dot(x, tl.load(a + i * 256 + tile(16, 16)), acc)
    tl.store(out + tile(16, 16), acc)


@pytest.mark.parametrize("stages", [3, 5, 6])
def test_copies_of_several_stages_share_one_group_for_each_trip(stages):
    for n in (1, 2, 7):
        rows = whole(n, 16, dtype="int32", low=0, high=15)
        code = check(two_depths, whole(n, 16, 16), rows, blank(16, 16), n, chip="sm_80", num_warps=1, num_stages=stages)

    assert len(code.rings) == 3
    assert len(code.loop.body.find(ir.CommitCopies)) == 1


@triton.jit
def lagging(a, out, n, TRANSPOSE: tl.constexpr):
    acc = tl.zeros((64, 64), tl.float32)
    previous = tl.full((64, 64), 1.0, tl.float16)
    for i in range(n):
        x = tl.load(a + i * 4096 + tile(64, 64))
        acc = tl.dot(previous, x.T if TRANSPOSE else x, acc)
        previous = x
    tl.store(out + tile(64, 64), acc + previous)


@on_both_chips
@pytest.mark.parametrize("transpose", [False, True])
def test_uses_are_followed_through_views_and_carried_values(chip, transpose):
    code = check(lagging, whole(5, 64, 64), blank(64, 64), 5, TRANSPOSE=transpose, chip=chip)

    assert len(code.rings) == 1
    assert not code.expanded.find(ir.WriteShared)


def test_a_dot_stays_in_flight_into_the_next_trip():
    code = run_matmul(chip="sm_90")

    assert [wait.pending for wait in code.loop.body.find(ir.WaitWgmma)] == [1]
    assert code.expanded.find(ir.WaitWgmma)[-1].pending == 0
    assert code.assemble().notes == ()


def test_a_dot_whose_result_is_used_is_waited_for():
    code = run_matmul(chip="sm_90", REUSE=True)

    assert code.loop.body.find(ir.WaitWgmma)[-1].pending == 0
    assert code.assemble().notes == ()


@on_both_chips
def test_a_pipelined_trip_needs_at_most_two_barriers(chip):
    ptx = compiled(matmul, whole(1), whole(1), blank(1), 5, 144, chip=chip).ptx
    trip = ptx[ptx.rindex("cp.async.wait_group 1") : ptx.index("cp.async.wait_group 0")]

    assert 1 <= trip.count("bar.sync") <= 2


@triton.jit
def gated(a, b, gates, out, n, live):
    acc = tl.zeros((32, 32), tl.float32)
    for i in range(n):
        acc *= tl.load(gates + i, i < live, other=2)
        acc = tl.dot(tl.load(a + i * 1024 + tile(32, 32)), tl.load(b + i * 1024 + tile(32, 32)), acc)
    tl.store(out + tile(32, 32), acc)


@pytest.mark.parametrize("warps", [1, 4])
@pytest.mark.parametrize(("dtype", "stages", "rings"), [("float32", 4, 3), ("float32", 2, 2), ("float16", 4, 2)])
def test_a_scalar_rides_in_a_ring_of_a_deep_pipeline(dtype, stages, rings, warps):
    arrays = whole(6, 32, 32), whole(6, 32, 32, seed=1), whole(4, dtype=dtype, low=1), blank(32, 32)
    code = check(gated, *arrays, 6, 4, num_stages=stages, num_warps=warps)

    assert len(code.rings) == rings
    assert bool(code.loop.body.find(ir.Load)) == (rings == 2)
