"""Seeding and propagation. Each rule is read off the IR's text, and its kernel is then run in the simulator."""

from math import prod

import pytest
from blackwell_kernels import (
    PLAIN,
    attention,
    attention_arguments,
    check,
    gemm,
    gemm_arguments,
    having,
    nest,
    nest_arguments,
    partitioned,
    slots,
    teams,
    tiles,
)
from compiling import blank, lift, tile, whole

import headrace as triton
import headrace.language as tl
from headrace import ir

ROOT, DEFAULT, PRODUCER, MMA, USERS = None, *range(4)


def both(kernel, *args, tolerance=0.0, **keywords):
    """The partitioned IR, and the code that was made of it and found right."""
    code = check(kernel, *args, tolerance=tolerance, persistent=False, **PLAIN, **keywords)
    return partitioned(kernel, *args, **keywords), code


def marked(kernel):
    return next(loop for loop in kernel.find(ir.For) if loop.warp_specialize)


def where(kernel, kind, test=lambda op: True):
    """The partition of each such op of the loop that asks."""
    return [op.partition for op in marked(kernel).body.find(kind) if test(op)]


def named(kernel, name):
    (op,) = (op for op in marked(kernel).body.walk() if any(result.name == name for result in op.results))
    return op.partition


def is_kind(name):
    return lambda op: op.kind == name and op.result.shape != ()


@triton.jit
def operands(a, b, i):
    return tl.load(a + i * 4096 + tile(128, 32)), tl.load(b + i * 1024 + tile(32, 32))


@triton.jit
def zeros():
    return tl.zeros((128, 32), tl.float32)


# Which loops are specialised


@triton.jit
def idle_then_busy(a, b, c, steps):
    start = zeros()
    for i in tl.range(steps, warp_specialize=True):
        start += i
    for i in tl.range(steps, warp_specialize=True):
        start = tl.dot(*operands(a, b, i), start)
    for i in tl.range(steps, warp_specialize=True):
        start = tl.dot(*operands(a, b, i), -start)
    tl.store(c + tile(128, 32), start)


def test_each_specialised_loop_gets_a_tag_and_one_with_no_load_and_no_mma_is_left_alone():
    kernel, code = both(idle_then_busy, *gemm_arguments(3))
    idle, *busy = kernel.find(ir.For)

    assert idle.partitions is None
    assert {op.partition for op in idle.body.walk()} == {ROOT}
    assert [loop.partitions for loop in busy] == [ir.Partitions(tag, (0, 0, 1)) for tag in (0, 1)]
    assert [[loop.partitions.tag for loop in body.find(ir.For)] for body in teams(code)[1:]] == [[0, 1]] * 2


@pytest.mark.parametrize(("chip", "lags"), [("sm_90", (0, 0)), ("sm_100", (0, 0, 1))])
def test_a_loop_that_is_specialised_unasked_gets_a_tag_too(chip, lags):
    (loop,) = partitioned(gemm, *gemm_arguments(3, N=64), N=64, chip=chip, specialize=True).find(ir.For)

    assert loop.partitions == ir.Partitions(0, lags)


@triton.jit
def powers(a, b, c, steps):
    (x, y), acc = operands(a, b, 0), zeros()
    for i in tl.range(steps, warp_specialize=True):
        acc = tl.dot(x + i.to(tl.float16), y, acc)
    tl.store(c + tile(128, 32), acc)


@pytest.mark.parametrize("steps", [0, 3])
def test_a_loop_with_an_mma_and_no_load_is_specialised(steps):
    kernel, code = both(powers, *gemm_arguments(steps))

    assert where(kernel, ir.Mma) == [MMA]
    assert [team.warps for team in code.expanded.find(ir.Team)] == [4, 1]


# Seeding 1: the load partition


@triton.jit
def described(a, b, bias, c, steps, count):
    left = tl.make_tensor_descriptor(a, [512, 32], [32, 1], [1, 32])
    right = tl.make_tensor_descriptor(b, [512, 32], [32, 1], [32, 32])
    biases = tl.make_tensor_descriptor(bias, [512, 32], [32, 1], [128, 32])
    for t in tl.range(count, warp_specialize=True):
        acc = zeros()
        for i in range(steps):
            acc = tl.dot(left.gather(tl.arange(0, 128) * 3 + i + t, 0), right.load([i * 32, 0]).T, acc)
        total = acc + biases.load([t * 128, 0])
        tl.store(c + t * 4096 + tile(128, 32), total)


@pytest.fixture(scope="module")
def with_descriptors():
    return both(described, whole(512, 32), whole(512, 32, seed=1), whole(512, 32, seed=2), blank(2, 128, 32), 3, 2)


def test_descriptor_loads_and_gathers_are_the_load_partitions_at_lag_0_whatever_they_feed(with_descriptors):
    kernel, code = with_descriptors

    assert where(kernel, ir.LoadBox) == [PRODUCER] * 3
    assert marked(kernel).partitions.lags[PRODUCER] == 0
    assert having(code, ir.TmaLoad) == [PRODUCER]


def test_a_buffer_that_is_merely_passed_on_is_the_one_that_the_load_partition_fills(with_descriptors):
    _, code = with_descriptors
    (mma,), filled = code.expanded.find(ir.Mma), {ir.allocation_of(op.view) for op in code.expanded.find(ir.TmaLoad)}

    assert {ir.allocation_of(mma.a), ir.allocation_of(mma.b)} <= filled
    assert not code.expanded.find(ir.WriteShared)


# Seeding 2: the MMA partition


def test_mmas_have_a_partition_of_lag_1():
    kernel, code = both(gemm, *gemm_arguments(5), SPLIT=True)

    assert where(kernel, ir.Mma) == having(code, ir.Mma) == [MMA]
    assert marked(kernel).partitions.lags[MMA] == 1


@pytest.mark.parametrize("warps", [4, 8])
@pytest.mark.parametrize("steps", [0, 10])
def test_a_store_that_resets_the_sums_to_a_constant_is_the_mma_partitions(steps, warps):
    kernel, code = both(tiles, *gemm_arguments(steps, tiles=3), RESET=5, SPLIT=True, num_warps=warps)

    assert where(kernel, ir.WriteTmem) == having(code, ir.WriteTmem) == [MMA]
    assert code.expanded.find(ir.Team)[MMA].warps == 4  # each reaches a quarter of the lanes
    assert slots(code.expanded) == [2]
    assert not code.assemble().spill_bytes


def test_a_reset_to_zero_needs_no_store_at_all():
    kernel, code = both(tiles, *gemm_arguments(10, tiles=3), RESET=0, SPLIT=True)

    assert not kernel.find(ir.WriteTmem)
    assert code.expanded.find(ir.Team)[MMA].warps == 1
    assert slots(code.expanded) == [2]


@triton.jit
def biased(a, b, bias, c, steps, count, FORM: tl.constexpr):
    start = tl.broadcast_to(tl.load(bias + tl.arange(0, 32))[None, :], (128, 32))
    for t in tl.range(count, warp_specialize=True):
        acc = start + t if FORM == "varying" else start
        for i in range(steps):
            acc = tl.dot(*operands(a, b, t + i), -acc if FORM == "changed" else acc)
        tl.store(c + t * 4096 + tile(128, 32), acc)


def biased_arguments(steps, count):
    return whole(8, 128, 32), whole(8, 32, 32), whole(32, dtype="float32"), blank(4, 128, 32), steps, count


@pytest.mark.parametrize(("steps", "count"), [(0, 3), (2, 0), (2, 4)])
def test_a_reset_to_a_tile_from_before_the_loop_is_the_mma_partitions(steps, count):
    kernel, code = both(biased, *biased_arguments(steps, count), FORM="invariant")

    assert where(kernel, ir.WriteTmem) == having(code, ir.WriteTmem) == [MMA]
    assert slots(code.expanded) == [2]


@pytest.mark.parametrize("form", ["varying", "changed"])
def test_a_reset_is_not_the_mma_partitions_if_it_varies_or_the_sums_are_read_changed_and_rewritten(form):
    kernel, code = both(biased, *biased_arguments(2, 3), FORM=form)

    assert MMA not in where(kernel, ir.WriteTmem)
    assert having(code, ir.WriteTmem) == [DEFAULT]


@triton.jit
def out_of_step(a, b, c, steps):
    acc = zeros()
    for i in tl.range(steps, warp_specialize=True):
        acc = tl.dot(*operands(a, b, i), acc)
        if i % 2 == 1:
            tl.store(c + i // 2 * 4096 + tile(128, 32), acc)
        if i % 3 == 2:
            acc = zeros() + 7


def test_sums_that_go_on_after_some_reads_keep_one_buffer_although_the_mma_partition_resets_them():
    kernel, code = both(out_of_step, *gemm_arguments(8, tiles=4))

    assert where(kernel, ir.WriteTmem) == [MMA]
    assert slots(code.expanded) == [1]


@triton.jit
def shared_view(a, b, c, steps):
    acc, seen = zeros(), tl.zeros((32, 32), tl.float16)
    for i in tl.range(steps, warp_specialize=True):
        x, y = operands(a, b, i)
        turned = y.T
        acc, seen = tl.dot(x, turned, acc), seen + turned
    tl.store(c + tile(128, 32), acc + tl.sum(seen, 0)[None, :])


def test_a_view_of_an_operand_is_cloned_if_others_use_it_too():
    kernel, code = both(shared_view, *gemm_arguments(4))

    assert named(kernel, "turned") is ROOT
    assert having(code, ir.PermuteView) == [MMA]
    assert having(code, ir.Permute) == [DEFAULT]


# Seeding 3: the default partition


@triton.jit
def special(a, b, c, steps, FORM: tl.constexpr):
    """Were it not special, `result` would go with the users of the second MMA."""
    p, q = zeros(), zeros()
    for i in tl.range(steps, warp_specialize=True):
        x, y = operands(a, b, i)
        p = tl.dot(x, y, p)
        second = tl.dot(x, y.T)
        if FORM == "256":
            needed = tl.sum(second.reshape(128, 2, 16), 2) * 0
            result = tl.exp2(needed)
            q += tl.sum(result, 1)[:, None]
        else:
            needed = second * 0
            if FORM == "asm":
                result = tl.inline_asm_elementwise("neg.f32 $0, $1;", "=r,r", [needed], tl.float32, True, 1)
            else:
                result = tl.exp2(needed)
            q += result
    tl.store(c + tile(128, 32), p + q)


@pytest.mark.parametrize(("form", "partition"), [("exp2", DEFAULT), ("asm", DEFAULT), ("256", USERS)])
def test_exp2_and_assembly_over_more_than_256_elements_are_the_default_partitions_with_what_they_need(form, partition):
    kernel, _ = both(special, *gemm_arguments(3), FORM=form)

    assert named(kernel, "result") == named(kernel, "needed") == partition
    assert marked(kernel).partitions.lags[DEFAULT] == 0


@triton.jit
def products(a, b, c, steps, FORM: tl.constexpr):
    p, q, r, extra, delayed = zeros(), zeros(), zeros(), zeros(), zeros()
    for i in tl.range(steps, warp_specialize=True):
        x, y = operands(a, b, i)
        first, second = tl.dot(x, y), tl.dot(x, y.T)
        p, q = tl.maximum(p, first), tl.minimum(q, second)
        if FORM == "both":
            extra += first * second
        elif FORM == "load":
            extra += tl.abs(x.to(tl.float32)) * second
        elif FORM == "third":
            r += tl.floor(tl.dot(x, y + 1))
        elif FORM == "later":
            extra += tl.ceil(delayed)
            delayed = second
    tl.store(c + tile(128, 32), p - q + r + extra)


def test_the_users_of_loads_are_the_default_partitions_before_any_mma_claims_them():
    kernel, code = both(products, *gemm_arguments(4), FORM="load")

    assert where(kernel, ir.Unary, is_kind("abs")) == having(code, ir.Unary, is_kind("abs")) == [DEFAULT]
    assert where(kernel, ir.Binary, lambda op: op.kind == "mul" and op.result.dtype is ir.F32) == [DEFAULT]


# Seeding 4: the users of MMAs


def test_the_users_of_mma_k_get_a_partition_of_lag_k_and_those_of_the_first_the_default_one():
    kernel, code = both(products, *gemm_arguments(4), FORM="third")
    kinds = [(ir.Binary, is_kind("max")), (ir.Binary, is_kind("min")), (ir.Unary, is_kind("floor"))]
    users = [partition for kind in kinds for partition in where(kernel, *kind)]

    assert users == [team for kind in kinds for team in having(code, *kind)] == [DEFAULT, USERS + 1, USERS]
    assert [marked(kernel).partitions.lags[partition] for partition in users] == [0, 1, 2]


def test_the_last_mma_claims_its_users_first():
    kernel, _ = both(products, *gemm_arguments(4), FORM="both")

    assert where(kernel, ir.Binary, lambda op: op.kind == "mul" and op.result.dtype is ir.F32) == [USERS]


def test_users_are_followed_through_other_users_and_across_iterations():
    kernel, _ = both(products, *gemm_arguments(4), FORM="later")

    assert where(kernel, ir.Unary, is_kind("ceil")) == [named(kernel, "extra")] == [USERS]


def test_users_stop_at_ops_that_are_already_assigned():
    kernel, _ = both(special, *gemm_arguments(3), FORM="exp2")

    assert named(kernel, "q") == DEFAULT
    assert len(marked(kernel).partitions.lags) == USERS


def test_users_go_to_the_default_partition_once_no_warps_are_left():
    kernel, _ = both(products, *gemm_arguments(3), FORM="plain", num_warps=16)

    assert where(kernel, ir.Binary, is_kind("min")) == [DEFAULT]


@triton.jit
def two_outputs(a, b, c, d, steps, BOX: tl.constexpr):
    acc = zeros()
    for i in tl.range(steps, warp_specialize=True):
        x, y = operands(a, b, i)
        acc, second = tl.dot(x, y, acc), tl.dot(x, y.T)
        if BOX:
            tl.make_tensor_descriptor(d, [512, 32], [32, 1], [128, 32]).store([i * 128, 0], second)
        else:
            tl.store(d + i * 4096 + tile(128, 32), second)
    tl.store(c + tile(128, 32), acc)


@pytest.mark.parametrize("box", [False, True])
def test_a_store_is_a_user_like_any_other_unless_it_must_keep_its_order_with_another_access(box):
    a, b, c, steps = gemm_arguments(4, tiles=5)
    kernel, apart = both(two_outputs, a, b, c, blank(4, 128, 32), steps, BOX=box)
    _, overlapping = both(two_outputs, a, b, c, c[1:], steps, BOX=box)

    assert where(kernel, ir.Store | ir.StoreBox) == [USERS]
    assert having(apart, ir.Store | ir.TmaStore) == [DEFAULT, USERS]
    assert having(overlapping, ir.Store | ir.TmaStore) == [DEFAULT]


# Nests, and the root


@pytest.mark.parametrize(("steps", "count"), [(0, 3), (2, 0), (2, 5)])
def test_inner_loops_are_partitioned_too_and_each_team_has_its_own_copy_of_the_nest(steps, count):
    kernel, code = both(nest, *nest_arguments(steps, count), SPLIT=True)
    outer, inner = kernel.find(ir.For)

    assert {op.partition for op in inner.body.walk()} == {ROOT, PRODUCER, MMA}
    assert (outer.partitions, inner.partitions) == (ir.Partitions(0, (0, 0, 1)), None)
    assert [len(body.find(ir.For)) for body in teams(code)] == [1, 2, 2]


def test_ring_positions_and_phases_carry_on_from_tile_to_tile():
    _, code = both(nest, *nest_arguments(2, 5), SPLIT=True)  # two steps a tile, in rings of three
    outer, inner = teams(code)[PRODUCER].find(ir.For)
    positions = [i for i, arg in enumerate(inner.carried) if arg.name in ("slot", "phase")]

    assert positions
    assert {inner.inits[i] for i in positions} <= set(outer.carried)
    assert {inner.results[i] for i in positions} <= set(outer.body.yields)


@triton.jit
def indexed(a, b, c, steps):
    for i in tl.range(steps, warp_specialize=True):
        index = (i * 3) % steps
        tl.store(c + index * 4096 + tile(128, 32), tl.dot(*operands(a, b, index)))


def test_index_arithmetic_is_the_roots_and_is_recomputed_wherever_it_is_needed():
    kernel, code = both(indexed, *gemm_arguments(4, tiles=4))

    assert named(kernel, "index") is ROOT
    assert having(code, ir.Binary, lambda op: op.kind == "rem") == [DEFAULT, PRODUCER]


# Propagation


@triton.jit
def clusters(a, b, c, steps, SINKS: tl.constexpr):
    """`hanging` hangs from the default partition, and neither a load nor an MMA reaches it by another way."""
    p, q, r = zeros(), zeros(), zeros()
    for i in tl.range(steps, warp_specialize=True):
        x, y = operands(a, b, i)
        hanging = tl.floor(tl.exp2(tl.dot(x, y) * 0) + 0.5)
        p = tl.dot(x, y, p + hanging if SINKS > 0 else -p)
        q = tl.dot(x, y.T, q - hanging if SINKS > 1 else -q)
        r = tl.maximum(r, hanging) if SINKS == 0 else r
    tl.store(c + tile(128, 32), p + q + r)


def test_a_cluster_with_no_sink_joins_its_source():
    kernel, code = both(clusters, *gemm_arguments(3), SINKS=0, num_stages=2)

    assert [named(kernel, "hanging")] == where(kernel, ir.Binary, is_kind("max")) == [DEFAULT]
    assert having(code, ir.Unary, is_kind("floor")) == [DEFAULT]


def test_a_cluster_that_is_all_on_the_path_to_its_sink_joins_its_source():
    kernel, code = both(clusters, *gemm_arguments(3), SINKS=1, num_stages=2)

    assert [named(kernel, "hanging")] == having(code, ir.Unary, is_kind("floor")) == [DEFAULT]


def test_a_cluster_with_several_sinks_becomes_a_partition_of_lag_0():
    kernel, code = both(clusters, *gemm_arguments(3), SINKS=2, num_stages=2)

    assert [named(kernel, "hanging")] == having(code, ir.Unary, is_kind("floor")) == [USERS + 2]
    assert marked(kernel).partitions.lags == (0, 0, 1, 2, 1, 0)


@triton.jit
def joined(a, b, c, steps):
    acc, left, right, behind, total = zeros(), zeros(), zeros(), zeros(), zeros()
    for i in tl.range(steps, warp_specialize=True):
        acc, left, right = tl.dot(*operands(a, b, i), acc), tl.floor(left + 1), tl.ceil(right - 2)
        total = tl.maximum(total - 1, behind) + right
        behind = tl.abs(left)
    tl.store(c + tile(128, 32), acc + total)


def test_a_cluster_is_connected_across_iterations_and_with_several_sources_becomes_a_partition_of_lag_0():
    seeded = lift(joined, *gemm_arguments(4))
    for op in seeded.body.walk():
        op.partition = PRODUCER if isinstance(op, ir.Load) else {"floor": 0, "ceil": 3}.get(getattr(op, "kind", None))
    kernel, _ = both(seeded, *gemm_arguments(4))

    assert named(kernel, "behind") == named(kernel, "total") == 4
    assert marked(kernel).partitions.lags[4] == 0


@pytest.fixture(scope="module")
def split_attention():
    return both(attention, *attention_arguments(5), tolerance=2e-3, SPLIT=True)


def test_a_cluster_stays_with_its_source_and_its_path_to_the_sink_is_cloned(split_attention):
    kernel, code = split_attention

    assert (named(kernel, "total"), named(kernel, "decay")) == (DEFAULT, ROOT)
    assert having(code, ir.Unary, lambda op: len(op.result.shape) == 1) == [DEFAULT, USERS]


def test_broadcasts_are_cloned_on_the_users_side_so_that_the_small_value_travels(split_attention):
    kernel, code = split_attention
    crossing = [op for op in code.expanded.find(ir.Alloc) if op.purpose == "a value that changes teams"]

    assert set(where(kernel, ir.Broadcast | ir.Reshape)) == {ROOT}
    assert [prod(op.type.shape) for op in crossing if op.type.dtype is ir.F32] == [128]


def test_in_attention_the_softmax_and_the_rescaling_have_a_team_each(split_attention):
    _, code = split_attention

    assert having(code, ir.Unary, lambda op: op.result.shape == (128, 64)) == having(code, ir.Reduce) == [DEFAULT]
    assert [type(op) for op in teams(code)[USERS].find(ir.ReadTmem | ir.WriteTmem)] == [
        ir.ReadTmem,
        ir.WriteTmem,
    ]
    assert not code.assemble().spill_bytes
