"""Descriptor loads as TMA copies: their boxes, their mbarriers, and who builds their tensor maps."""

import math

import numpy as np
import pytest
from compiling import blank, check, mnemonics, on_both_chips, source_line, tile, whole

import headrace as triton
import headrace.language as tl
from headrace import ir
from headrace.ir.plan import Addressable

SIGNALLING = (ir.ExpectTx, ir.TmaLoad, ir.MbarrierWait, ir.Dot)


@triton.jit
def matmul(a, b, out, depth):
    left = tl.make_tensor_descriptor(a, [60, depth], [176, 1], [64, 32])
    right = tl.make_tensor_descriptor(b, [depth, 32], [32, 1], [32, 32])
    acc = tl.zeros((64, 32), tl.float32)
    for k in range(0, depth, 32):
        acc = tl.dot(left.load([0, k]), right.load([k, 0]), acc)
    tl.store(out + tile(64, 32), acc)


def run_matmul(depth=171, **keywords):
    return check(matmul, whole(60, 176), whole(171, 32), blank(64, 32), depth, **keywords)


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_neighbouring_loads_share_one_mbarrier_one_expectation_and_one_wait(stages):
    for depth in (1, 33, 171):
        code = run_matmul(depth, num_stages=stages)

    assert code.rings == [stages] * 2
    assert [mbarriers.slots for mbarriers in code.expanded.find(ir.AllocMbarriers)] == [stages]
    assert mnemonics(code.loop.body, *SIGNALLING) == ["mbarrier_wait", "dot", "expect_tx", "tma_load", "tma_load"]
    assert {expect.size for expect in code.expanded.find(ir.ExpectTx)} == {(64 * 32 + 32 * 32) * 2}


def test_rings_of_equal_depth_share_two_counters_and_one_phase():
    code = run_matmul()
    (wait,), (expect,) = code.loop.body.find(ir.MbarrierWait), code.loop.body.find(ir.ExpectTx)

    assert [arg for arg in code.loop.carried if arg.name == "slot"] == [expect.slot, wait.slot]
    assert wait.phase in code.loop.carried
    assert not code.instructions("rem")


def test_a_ring_that_is_read_into_registers_needs_no_spare_slot():
    assert run_matmul(num_warps=2, num_stages=4).rings == [3, 3]


def test_without_a_schedule_a_load_is_still_a_bulk_copy():
    code = run_matmul(num_stages=1)

    assert code.rings == [1, 1]
    assert not code.expanded.find(ir.Load)


def test_one_elected_thread_issues_each_copy():
    code = run_matmul()
    copies = [line for line in code.ptx.splitlines() if "cp.async.bulk.tensor" in line]

    assert copies and all(line.lstrip().startswith("@%p") for line in copies)
    assert code.instructions("elect")
    assert code.assemble().notes == ()


def test_a_descriptor_made_of_arguments_is_built_by_the_launcher():
    code = run_matmul()

    assert [(entry.name, entry.box, entry.swizzle, entry.edge_axis) for entry in code.plan.tensor_maps] == [
        ("a", (64, 32), 64, None),
        ("a", (64, 32), 64, 0),
        ("b", (32, 32), 64, None),
    ]
    assert Addressable() in code.plan.guards
    assert not code.plan.scratch_bytes


@pytest.mark.parametrize("depth", [0, -5])
def test_an_extent_that_no_map_can_describe_gets_a_variant_with_pointers(depth):
    code = run_matmul(depth)

    assert Addressable() in code.refused
    assert any("not positive" in remark.message for remark in code.missed("TMA copy"))
    assert not code.plan.tensor_maps


def test_without_guards_the_kernel_builds_its_maps_once():
    for depth in (0, 171):
        code = run_matmul(depth, guards=False)

    assert code.plan.scratch_bytes == 2 * 128
    assert not code.plan.tensor_maps and not code.loop.body.find(ir.BuildTensorMap)


def test_a_chip_without_the_engine_pipelines_masked_loads():
    code = run_matmul(160, chip="sm_80", num_stages=4)

    assert code.rings == [3, 3]
    assert {remark.message for remark in code.missed("TMA copy")} == {"sm_80 has no TMA"}


@triton.jit
def copy_box(x, out, shift, SHAPE: tl.constexpr, STRIDES: tl.constexpr, BOX: tl.constexpr, PAD: tl.constexpr):
    box = tl.make_tensor_descriptor(x, SHAPE, STRIDES, BOX, padding_option=PAD)
    loaded = box.load((shift,) * (len(BOX) - 1) + (shift * 16,))
    tl.store(out + tl.arange(0, loaded.numel), loaded.reshape(loaded.numel))


def run_box(shape, box, dtype="float16", pad="zero", shifts=(0, 1, -1), **keywords):
    pitch = -(-shape[-1] // 16) * 16
    x = whole(*shape[:-1], pitch, dtype=dtype, low=1, high=100)
    strides = tuple(stride // x.itemsize for stride in x.strides)
    for shift in shifts:
        out = blank(math.prod(box), dtype=dtype)
        code = check(copy_box, x, out, shift, SHAPE=shape, STRIDES=strides, BOX=box, PAD=pad, **keywords)
    return code


RANKS = [
    ((50,), (64,)),
    ((7, 40), (8, 32)),
    ((3, 5, 20), (2, 8, 16)),
    ((3, 2, 5, 20), (2, 1, 4, 32)),
    ((2, 3, 2, 3, 20), (2, 2, 1, 4, 16)),
]


@pytest.mark.parametrize(("shape", "box"), RANKS, ids=str)
@pytest.mark.parametrize("builder", ["launcher", "kernel", "nobody"])
def test_every_rank_reads_zero_outside_its_tensor(shape, box, builder):
    chip = "sm_80" if builder == "nobody" else "sm_90"
    code = run_box(shape, box, chip=chip, guards=builder == "launcher", shifts=(1, -1))

    assert len(code.instructions(rf"cp\.async\.bulk\.tensor\.{len(box)}d")) == (builder != "nobody")
    assert bool(code.plan.scratch_bytes) == (builder == "kernel")


@on_both_chips
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("guards", [True, False])
def test_padding_may_be_nan(chip, dtype, guards):
    code = run_box((7, 20), (8, 32), dtype, "nan", shifts=(1,), chip=chip, guards=guards)

    assert all(entry.pad_nan for entry in code.plan.tensor_maps)


@pytest.mark.parametrize(
    ("dtype", "box", "piece", "swizzle"),
    [
        ("int8", (8, 16), (8, 16), 0),
        ("int8", (8, 32), (8, 32), 32),
        ("int16", (4, 32), (4, 32), 64),
        ("int32", (8, 32), (8, 32), 128),
        ("float16", (8, 256), (8, 64), 128),
        ("float64", (2, 64), (2, 16), 128),
        ("int8", (512, 16), (256, 16), 0),
        ("int16", (1024,), (256,), 0),
        ("float32", (1, 128), (1, 128), 0),
    ],
    ids=str,
)
def test_a_tile_is_cut_into_boxes_that_the_engine_can_move(dtype, box, piece, swizzle):
    code = run_box(tuple(side + 3 for side in box), box, dtype, shifts=(1,))
    (entry,) = code.plan.tensor_maps

    assert (entry.box, entry.swizzle) == (piece, swizzle)
    assert len(code.instructions(r"cp\.async\.bulk\.tensor")) == math.prod(box) // math.prod(piece)


@triton.jit
def gathered(x, rows, out, n):
    matrix = tl.make_tensor_descriptor(x, [20, 40], [48, 1], [1, 32])
    total = tl.zeros((8, 32), tl.float32)
    for i in tl.range(n, num_stages=3):
        total += matrix.gather(tl.load(rows + i * 8 + tl.arange(0, 8)), 16)
    tl.store(out + tile(8, 32), total)


@on_both_chips
def test_a_gather_becomes_a_masked_load_and_is_pipelined(chip):
    rows = whole(4, 8, dtype="int32", low=-2, high=22)
    code = check(gathered, whole(20, 48), rows, blank(8, 32), 4, chip=chip, num_warps=1)
    (remark,) = code.missed("TMA copy")

    assert "matrix.gather" in source_line(remark)
    assert code.loop.body.find(ir.CopyAsync)


@triton.jit
def one_map_each_trip(a, heights, out, n):
    acc = tl.zeros((64, 64), tl.float32)
    for i in range(n):
        x = tl.make_tensor_descriptor(a + i * 4096, [tl.load(heights + i), 64], [64, 1], [64, 64]).load([0, 0])
        acc = tl.dot(x, x, acc)
    tl.store(out + tile(64, 64), acc)


@pytest.mark.parametrize("warps", [2, 4])
def test_a_descriptor_made_in_the_loop_has_a_ring_of_maps_as_deep_as_its_buffers(warps):
    heights = np.array([64, 0, 3, 64, -1, 17], np.int32)
    code = check(one_map_each_trip, whole(6, 64, 64), heights, blank(64, 64), 6, num_warps=warps, num_stages=4)
    (depth,) = code.rings

    assert depth == 2 + (warps == 4)
    assert code.plan.scratch_bytes == depth * 128
    assert len(code.instructions(r"fence\.proxy\.tensormap::generic\.acquire")) == len(
        code.expanded.find(ir.BuildTensorMap)
    )
    assert code.assemble().notes == ()


@triton.jit
def remade_sometimes(a, out, n, CARRIED: tl.constexpr):
    total = tl.zeros((8, 32), tl.float32)
    box = tl.make_tensor_descriptor(a, [8, 32], [32, 1], [8, 32])
    for i in tl.range(n, num_stages=3):
        if i % 2 == 0:  # noqa: SIM102
            if i % 3 != 0:
                box = tl.make_tensor_descriptor(a + i * 256, [i, 32], [32, 1], [8, 32])
                if not CARRIED:
                    total += box.load([0, 0])
        if CARRIED:
            total += box.load([0, 0])
    tl.store(out + tile(8, 32), total)


@pytest.mark.parametrize("carried", [False, True])
def test_a_descriptor_may_be_made_in_nested_branches_and_carried_round_the_loop(carried):
    code = check(remade_sometimes, whole(12, 8, 32), blank(8, 32), 12, CARRIED=carried, num_warps=1)
    (build,) = code.loop.body.find(ir.BuildTensorMap)

    assert code.rings == [2]
    assert build.when is not None


@triton.jit
def nested(a, out, m, n):
    box = tl.make_tensor_descriptor(a, [64, 32], [32, 1], [8, 32])
    for j in range(m):
        total = tl.zeros((8, 32), tl.float32)
        for i in tl.range(n + j, num_stages=4):
            total += box.load([i * 8 + j, 0])
        tl.store(out + j * 256 + tile(8, 32), total)


def test_a_loop_that_runs_again_carries_on_with_its_mbarriers():
    code = check(nested, whole(64, 32), blank(6, 256), 6, -1, num_warps=2)

    assert len(code.instructions(r"mbarrier\.init")) == 3


@triton.jit
def hinted(a, out, n):
    acc = tl.zeros((64, 64), tl.float32)
    for i in range(n):
        x = tl.load(a + i * 4096 + tile(64, 64), eviction_policy="evict_last")
        acc = tl.dot(x, x, acc)
    tl.store(out + tile(64, 64), acc, eviction_policy="evict_first")


@pytest.mark.parametrize("specialize", [False, True])
def test_an_access_that_becomes_a_bulk_copy_keeps_its_eviction_policy(specialize):
    code = check(hinted, whole(3, 4096), blank(64, 64), 3, infer_boxes=True, specialize=specialize)
    copies = code.instructions(r"cp\.async\.bulk\.tensor")

    assert copies and all(copy.endswith(".L2::cache_hint") for copy in copies)
    assert len(set(code.instructions("createpolicy"))) == 2
    assert code.assemble().cubin
