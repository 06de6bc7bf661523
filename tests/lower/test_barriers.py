"""Shared memory is allocated, and barriers are placed, from the touches that lowering leaves."""

import itertools
import re

import numpy as np
import pytest
from compiling import blank, check, on_both_chips, tile, whole

import headrace as triton
import headrace.language as tl
from headrace.lower.memory.allocate import allocate
from headrace.lower.memory.barriers import place_barriers
from headrace.lower.memory.warp_barriers import MBARRIER
from headrace.thread import Instr, Region, ThreadBuilder, Touch, Use

USES = {"r": Use.READ, "w": Use.WRITE, "engine": Use.ASYNC_READ, "done": Use.READ_DONE}
USES |= {"copy": Use.ASYNC_WRITE}
KINDS = {"a": {}, "b": {}, "mbarrier": {}, "own": {"by_warps": True}}
KINDS |= {name: {"mbarrier_ordered": True} for name in ("channel", "full", "empty")}


def build(b, steps, regions):
    """A step is "w a" for a write of region a, perhaps with an owner after it; a list of steps is a loop."""
    for step in steps:
        if isinstance(step, list):
            b.loop([], [], lambda _, body=step: (build(b, body, regions) or [], 1))
        else:
            use, name, *owner = step.split()
            b.touch(regions[name], USES[use], *[MBARRIER if each == "itself" else each for each in owner])


def with_barriers(*steps):
    b, regions = ThreadBuilder(), {name: Region(4096, 16, name, **kind) for name, kind in KINDS.items()}
    build(b, steps, regions)
    allocate(b.top, 1 << 20)
    place_barriers(b.top, lambda *_: False)
    marks = {("barrier", None): "|", ("barrier", "shared"): "fence|", ("warp_barrier", None): ":"}
    names = {use: name for name, use in USES.items()}
    nodes = [node for node in b.top.walk() if isinstance(node, Instr | Touch)]
    return " ".join(marks[node.op, node.detail] if isinstance(node, Instr) else names[node.use] for node in nodes)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (["w a", "r a"], "w | r"),
        (["r a", "w a"], "r | w"),
        (["r a", "r a"], "r r"),
        (["w a me", "r a me"], "w r"),
        (["w a me", "r a you"], "w | r"),
        (["w a", "w b", "r a", "r b"], "w w | r r"),
        (["w a", "r a", "w b", "r b"], "w | r | w | r"),  # b reuses the memory of a
        ([["w a", "r a"]], "| w | r"),
        (["w a", ["r a"]], "w | r"),
        (["w a", "engine a", "done a", "w a"], "w fence| engine done | w"),
        (["r a", "copy a"], "r fence| copy"),
        (["w mbarrier itself", "copy mbarrier"], "w | copy"),  # engines reach an mbarrier as threads do
        (["w a", ["w b", "engine a", "engine b", "done b"]], "w | w fence| engine engine done"),  # none before the loop
    ],
    ids=str,
)
def test_a_barrier_stands_before_the_first_access_that_conflicts(steps, expected):
    assert with_barriers(*steps) == expected


WAIT, ARRIVE = "r full itself", "w empty itself"


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([WAIT, "r channel", ARRIVE], "r r : w"),
        ([WAIT, "engine channel", "done channel", ARRIVE], "r engine done w"),  # only a dot has read it
        ([WAIT, ARRIVE], "r : w"),  # some lanes may still be waiting
        (["w channel", ARRIVE, ARRIVE], "w : w w"),
        (["r channel", "w a", "r a", ARRIVE], "r w | r w"),
        ([[ARRIVE, "r channel"]], ": w r"),
        (["engine own", "done own", "w own"], "engine done : w"),
        (["engine own", "done own"], "engine done"),
    ],
    ids=str,
)
def test_a_warp_barrier_stands_where_one_lane_acts_for_what_others_did(steps, expected):
    assert with_barriers(*steps) == expected


@pytest.mark.parametrize("seed", range(20))
def test_regions_that_are_live_together_never_overlap(seed):
    rng, b = np.random.default_rng(seed), ThreadBuilder()
    regions = {str(i): Region(int(rng.integers(1, 5000)), 1 << int(rng.integers(3, 11)), "") for i in range(8)}
    before, inside, after = ([f"w {name}" for name in rng.integers(8, size=5)] for _ in range(3))
    build(b, [*before, inside, *after], regions)
    size, placed = allocate(b.top, 1 << 20)

    def lifetime(name):
        times = [i for i, step in enumerate(before + inside + after) if step == f"w {name}"]
        kept_round_the_loop = f"w {name}" in before and f"w {name}" in inside
        return set(range(times[0], max(times[-1], 9 * kept_round_the_loop) + 1))

    used = {name: region for name, region in regions.items() if region in placed}
    assert all(region.start % region.alignment == 0 and region.start + region.size <= size for region in placed)
    for (one, first), (other, second) in itertools.combinations(used.items(), 2):
        if lifetime(one) & lifetime(other):
            assert first.start + first.size <= second.start or second.start + second.size <= first.start


@triton.jit
def reread(x, y, out, n, REVERSED: tl.constexpr):
    at = tl.arange(0, 512)
    for i in range(n):
        tl.store(x + at, tl.load(out + at) + i)
        tl.store(out + at, tl.load(y + 511 - at if REVERSED else x + at) * 3)


@on_both_chips
def test_a_program_reads_back_its_own_stores_also_through_another_argument(chip):
    x = whole(512, dtype="int32")

    assert check(reread, x, x, whole(512, dtype="int32", seed=1), 3, REVERSED=True, chip=chip).instructions("bar")


def test_a_thread_that_reads_back_only_its_own_stores_needs_no_barrier_between():
    code = check(reread, blank(512, dtype="int32"), blank(1), whole(512, dtype="int32"), 1, REVERSED=False)
    accesses = code.instructions(r"ld\.global|st\.global|bar")

    assert accesses[-3:] == ["st.global.v4.b32", "ld.global.v4.b32", "st.global.v4.b32"]


@triton.jit
def rows_of_a_chunk(out, stride, n, CHUNK: tl.constexpr):
    for i in range(tl.minimum(n, CHUNK)):
        tl.store(out + 4096 + i * stride + tl.arange(0, 512), tl.arange(0, 512) + 1000 * i)


@pytest.mark.parametrize(
    ("stride", "chunk", "barriers"), [(512, 8, 0), (528, 8, 0), (496, 8, 1), (0, 8, 1), (-496, 8, 1), (512, 1 << 30, 1)]
)
def test_stores_a_whole_row_apart_need_no_barrier_if_a_launch_shows_their_stride(stride, chunk, barriers):
    out = blank(8192, dtype="int32")

    assert len(check(rows_of_a_chunk, out, stride, 5, CHUNK=chunk).instructions("bar")) == barriers


@triton.jit
def two_scalars(out, n):
    tl.store(out + n, 1)
    tl.store(out + 1, 2)


def test_stores_of_scalars_are_one_threads_and_need_no_barrier():
    assert not check(two_scalars, blank(2, dtype="int32"), 1).instructions("bar")


@triton.jit
def two_boxes(x, out, n):
    boxes = tl.make_tensor_descriptor(x, [256, 64], [64, 1], [64, 64])
    total = tl.zeros((64, 64), tl.float32)
    for i in tl.range(n, num_stages=1):
        total += boxes.load([i * 64, 0])
    tl.store(out + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64), total)


def test_a_bulk_copy_is_fenced_from_the_reads_of_what_it_overwrites():
    """Without the fence, an H100 was seen to let the copy overtake loads that came before a barrier."""
    code = check(two_boxes, whole(256, 64, dtype="float32"), blank(64, 64), 4)
    trip = code.ptx[code.ptx.rindex("$L", 0, code.ptx.index("cp.async.bulk.tensor")) :]
    before_the_copy = trip[: trip.index("cp.async.bulk.tensor")]

    assert "fence.proxy.async.shared::cta;\n\tbar.sync" in before_the_copy


@triton.jit
def product(a, b, c, n, DECAY: tl.constexpr):
    acc = tl.zeros((64, 32), tl.float32)
    for i in tl.range(n, warp_specialize=True):
        acc = tl.dot(tl.load(a + i * 4096 + tile(64, 64)), tl.load(b + i * 2048 + tile(64, 32)), acc * DECAY)
    tl.store(c + tile(64, 32), acc)


def specialised(chip, decay):
    return check(
        product, whole(5, 64, 64), whole(5, 64, 32), blank(64, 32), 5, DECAY=decay, infer_boxes=True, chip=chip
    )


def test_a_channel_that_only_engines_use_needs_no_fence_and_no_warp_barrier():
    ptx = specialised("sm_90", 1).ptx

    assert "mbarrier.arrive.shared" in ptx
    assert "bar.warp.sync" not in ptx
    assert "fence.proxy" not in ptx[: ptx.index("wgmma")]


def test_a_read_and_the_next_write_of_tensor_memory_share_their_fences():
    order = " ".join(specialised("sm_100", 2).instructions(r"tcgen05\.(?:fence|ld|st)|bar\.warp|mbarrier\.arrive\."))
    order = re.sub(r"tcgen05\.(fence::)?|[._]\S*", "", order)

    assert "after ld st before bar mbarrier" in order
