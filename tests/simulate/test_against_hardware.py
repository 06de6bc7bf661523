"""Each family of instructions runs on a Hopper GPU and in the simulator, and the bits are compared.

Results must be identical, except that all NaNs count as the same, approximate instructions have the tolerances
given in `instruction_forms`, and tensor-core sums of fractions have those in `SUM_TOLERANCE`.

Without a GPU the same kernels must still pass the assembler and run in the simulator with no fault.
"""

import itertools
import shutil

import hopper_gemm
import ml_dtypes
import numpy as np
import pytest
from instruction_forms import FAMILIES, disagreements, job_for, operand
from ptx_launch import Box, Job, assemble, hopper, kernel, run_in_simulator, run_on_gpu

DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": np.float32, "f32": np.float32, "f64": np.float64}
DTYPES |= {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "s8": np.int8, "u8": np.uint8}
DTYPES |= {"s32": np.int32}
# As a share of the largest sum. The fp8 units keep only about 14 bits while they add.
SUM_TOLERANCE = {"f32": 2**-20, "f16": 2**-9, "f64": 2**-50, "s32": 0, "fp8": 2**-10}


def both(job):
    """The job's buffers after the simulator and after the GPU."""
    simulated = run_in_simulator(job)
    if not hopper():
        if shutil.which("ptxas"):
            assemble(job.ptx)
        pytest.skip("the kernel assembles and simulates, but comparing needs a Hopper GPU")
    return simulated, run_on_gpu(job)


def assert_same_bits(job):
    for number, (simulated, real) in enumerate(zip(*both(job), strict=True)):
        ours, theirs = (array.reshape(-1).view(f"u{array.itemsize}") for array in (simulated, real))
        wrong = np.flatnonzero(ours != theirs)
        shown = np.unique([*wrong[:10], *wrong[:: max(len(wrong) // 14, 1)]]).astype(int)
        samples = " ".join(f"{at}:{ours[at]:x}/{theirs[at]:x}" for at in shown)
        if len(wrong):
            pytest.fail(f"buffer {number}: {len(wrong)} differ; element:simulator/GPU {samples}", pytrace=False)


@pytest.mark.parametrize("name", FAMILIES)
def test_registers(name):
    simulated, real = both(job_for(FAMILIES[name]))
    report = []
    for form, ours, theirs in zip(FAMILIES[name], simulated[1], real[1], strict=True):
        if len(wrong := disagreements(form, ours, theirs)):
            report.append(f"{form.text} {len(wrong)} differ (operands: simulator/GPU)")
            for at in np.unique(wrong[np.linspace(0, len(wrong) - 1, 5).astype(int)]):
                operands = " ".join(f"{operand(letter, i)[at]:x}" for i, letter in enumerate(form.letters[1:]))
                report[-1] += f"; {operands}: {ours[at]:x}/{theirs[at]:x}"
    if report:
        pytest.fail("\n".join(report), pytrace=False)


def registers(first, count, name="r"):
    return "{" + ", ".join(f"%{name}{first + i}" for i in range(count)) + "}"


def move_rows(verb, buffer, first, count, row=0, name="r"):
    """Moves registers to or from rows of a buffer, which has a word for each of 128 threads in each row."""
    size, lines = 8 if name == "d" else 4, []
    for i in range(count):
        operands = [f"%{name}{first + i}", f"[%d31+{128 * size * (row + i)}]"]
        lines.append(f"{verb}.global.b{8 * size} {', '.join(operands[:: 1 if verb == 'ld' else -1])};")
    return f"mad.wide.u32 %d31, %t, {size}, %{buffer};" + "".join(lines)


def sweep(size, statement):
    """128 threads visit `size` bytes, 16 each at a time; `%r159` is the shared address, and `%d30` the offset."""
    return f"""{{ mul.wide.u32 %d30, %t, 16;
    again: cvt.u32.u64 %r159, %d30; add.u32 %r159, %r159, %smem; {statement}
    add.u64 %d30, %d30, 2048; setp.lt.u64 %p15, %d30, {size}; @%p15 bra again; }}"""


def fill_shared(size, buffer="tile"):
    copy = f"add.u64 %d29, %d30, %{buffer}; ld.global.v2.b64 {{%d27, %d28}}, [%d29];"
    return sweep(size, copy + "st.shared.v2.b64 [%r159], {%d27, %d28};") + "fence.proxy.async; bar.sync 0;"


def dump_shared(size, buffer="tile"):
    copy = f"add.u64 %d29, %d30, %{buffer}; ld.shared.v2.b64 {{%d27, %d28}}, [%r159];"
    return "bar.sync 0;" + sweep(size, copy + "st.global.v2.b64 [%d29], {%d27, %d28};")


def factors(seed, kind, size):
    random, dtype = np.random.default_rng(seed), np.dtype(DTYPES[kind])
    count = size // dtype.itemsize
    return (random.integers(-128, 128, count) if dtype.kind in "iu" else random.normal(size=count)).astype(dtype)


def assert_close_sums(job, labels, a_type):
    simulated, real = (buffers[-1].astype(np.float64).reshape(len(labels), -1) for buffers in both(job))
    result = next(name for name in SUM_TOLERANCE if DTYPES[name] == job.buffers[-1].dtype)
    tolerance = max(SUM_TOLERANCE[result], SUM_TOLERANCE["fp8"] * a_type.startswith("e"))
    errors = np.abs(simulated - real).max(axis=1) / np.abs(real).max(axis=1)
    report = [
        f"{label}: error {error:.3g}; simulator {ours[:4]}, GPU {theirs[:4]}"
        for label, error, ours, theirs in zip(labels, errors, simulated, real, strict=True)
        if not error <= tolerance
    ]
    if report:
        pytest.fail("\n".join(report), pytrace=False)


MMA = ["m16n8k16 f32 f16 f16", "m16n8k8 f32 f16 f16", "m16n8k16 f16 f16 f16", "m16n8k8 f16 f16 f16"]
MMA += ["m16n8k16 f32 bf16 bf16", "m16n8k8 f32 bf16 bf16", "m16n8k8 f32 tf32 tf32", "m16n8k4 f32 tf32 tf32"]
MMA += ["m16n8k32 s32 s8 u8", "m16n8k16 s32 u8 s8", "m8n8k16 s32 s8 s8", "m16n8k32 f32 e4m3 e5m2"]
MMA += ["m8n8k4 f64 f64 f64", "m16n8k4 f64 f64 f64", "m16n8k8 f64 f64 f64", "m16n8k16 f64 f64 f64"]


@pytest.mark.parametrize("form", MMA)
def test_mma(form):
    shape, result, a_type, b_type = form.split()
    m, k = int(shape[1:].split("n")[0]), int(shape.split("k")[1])
    name, word = ("d", 8) if result == "f64" else ("r", 4)
    sizes = [m * k, 8 * k, m * 8]
    types = a_type, b_type, result
    a, b, c = (size * np.dtype(DTYPES[kind]).itemsize // (32 * word) for size, kind in zip(sizes, types, strict=True))
    spans = {"a": (0, a), "b": (8, b), "c": (12, c)}
    body = "".join(move_rows("ld", buffer, *span, name=name) for buffer, span in spans.items())
    operands = ", ".join(registers(*spans[buffer], name) for buffer in "cabc")
    body += f"mma.sync.aligned.{shape}.row.col.{result}.{a_type}.{b_type}.{result} {operands};"
    body += move_rows("st", "c", 12, c, name=name)
    buffers = [factors(i, kind, 128 * word * n) for i, (kind, n) in enumerate(zip(types, (a, b, c), strict=True))]
    assert_close_sums(Job(kernel(body, "a b c", 128), buffers), [form], a_type)


@pytest.mark.parametrize(
    "form",
    ["f32 f16 f16", "f16 f16 f16", "f32 bf16 bf16", "f32 tf32 tf32", "f32 e4m3 e4m3", "f16 e5m2 e5m2", "s32 s8 s8"],
)
def test_wgmma(form):
    """Every swizzle and major-ness, with strides that no real tile would have, so that no two can be confused."""
    result, a_type, b_type = form.split()
    size, n = np.dtype(DTYPES[a_type]).itemsize, 96
    count, body, labels = n * np.dtype(DTYPES[result]).itemsize // 8, fill_shared(49152), []
    for (code, width), transposed, in_registers in itertools.product(
        enumerate((0, 128, 64, 32)), (0, 1) if size == 2 else (0,), (False, True)
    ):
        fields = code << 62 | 2048 >> 4 << 32 | 3072 >> 4 << 16
        step = 32 if width > 32 and not transposed else 0  # as for the second k-step in a row
        extras = (
            [] if result == "s32" else [-1 if code == 2 else 1, 1] + [transposed] * (2 - in_registers) * (size == 2)
        )
        a = registers(100, 4) if in_registers else "%d1"
        body += f"""{move_rows("ld", "tile", 100, 4)} {move_rows("ld", "sums", 0, count, len(labels) * count)}
        shr.u32 %r104, %smem, 4; cvt.u64.u32 %d0, %r104;
        add.u64 %d1, %d0, {fields + (5120 + step >> 4)}; add.u64 %d2, %d0, {fields + (step >> 4)};
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n{n}k{32 // size}.{result}.{a_type}.{b_type}
            {", ".join(map(str, [registers(0, count), a, "%d2", int(code != 3), *extras]))};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
        {move_rows("st", "sums", 0, count, len(labels) * count)}"""
        labels.append(f"swizzle {width}, transposed {transposed}, A in registers {in_registers}")
    buffers = [factors(0, a_type, 49152), factors(1, result, 512 * count * len(labels))]
    assert_close_sums(Job(kernel(body, "tile sums", 128), buffers, shared=49152), labels, a_type)


def counting(shape, dtype=np.uint16, start=1):
    """Elements that say where they came from."""
    return np.arange(start, start + np.prod(shape)).astype(dtype).reshape(shape)


def test_ldmatrix_and_stmatrix():
    body, row = fill_shared(32768) + "mul.lo.u32 %r8, %t, 37; and.b32 %r8, %r8, 127; mad.lo.u32 %r8, %r8, 16, %smem;", 0
    for i, (count, load, store) in enumerate(itertools.product((1, 2, 4), ("", ".trans"), ("", ".trans"))):
        body += f"""ldmatrix.sync.aligned.m8n8.x{count}{load}.shared.b16 {registers(0, count)}, [%r8];
        stmatrix.sync.aligned.m8n8.x{count}{store}.shared.b16 [%r8+{2048 * (i + 1)}], {registers(0, count)};
        {move_rows("st", "out", 0, count, row)}"""
        row += count
    ptx = kernel(body + dump_shared(32768), "tile out", 128)
    assert_same_bits(Job(ptx, [counting(16384), np.zeros(row * 256, np.uint16)], shared=32768))


def test_cp_async():
    body = f"""{fill_shared(8192)} mad.lo.u32 %r0, %t, 16, %smem; mad.wide.u32 %d0, %t, 16, %in;
    rem.u32 %r1, %t, 17; and.b32 %r2, %t, 4; setp.lt.u32 %p0, %t, 50;
    cp.async.cg.shared.global [%r0], [%d0], 16, %r1; cp.async.ca.shared.global [%r0+2048], [%d0+8], 8;
    cp.async.commit_group;
    cp.async.ca.shared.global [%r0+4096], [%d0+4], 4, %r2; cp.async.cg.shared.global [%r0+6144], [%d0], 16, %p0;
    cp.async.wait_all; {dump_shared(8192)}"""
    assert_same_bits(Job(kernel(body, "tile in", 128), [counting(4096), counting(1024, start=0x8000)], shared=8192))


def wait_for(barrier, parity=0):
    """Gives up in the end, so that a wrong count of bytes cannot hang the GPU."""
    return f"""{{ mov.u32 %r150, 0; again: add.u32 %r150, %r150, 1;
    mbarrier.try_wait.parity.shared::cta.b64 %p14, [{barrier}], {parity};
    setp.lt.and.u32 %p14, %r150, 1000, !%p14; @%p14 bra again; }}"""


INIT_BARRIER = "@%first mbarrier.init.shared::cta.b64 [%smem+8192], 1;"
# The tensor, its map, the box's origin, and how far into shared memory the box goes.
BOXES = {
    "plain": (counting((20, 48)), Box(1, (8, 24)), (3, 8), 0),
    "swizzle 32": (counting((40, 48)), Box(1, (32, 16), 32), (3, 16), 0),
    "swizzle 64": (counting((40, 64)), Box(1, (32, 32), 64), (3, 16), 0),
    "swizzle 128": (counting((40, 80)), Box(1, (32, 64), 128), (3, 16), 0),
    "swizzle out of step": (counting((40, 80)), Box(1, (4, 64), 128), (3, 16), 384),
    "rows narrower than the swizzle": (counting((40, 80)), Box(1, (16, 32), 128), (3, 16), 0),
    "ragged": (counting((20, 48)), Box(1, (16, 32), 64, shape=(19, 43)), (8, 24), 0),
    "ragged bytes": (counting((8, 32), np.uint8), Box(1, (8, 32), shape=(7, 21)), (2, 16), 0),
    "wholly outside": (counting((20, 48)), Box(1, (8, 16)), (20, 8), 0),
    "rank 1": (counting(200, np.uint32), Box(1, (64,), shape=(198,)), (160,), 128),
    "rank 3": (counting((5, 6, 16), np.uint64), Box(1, (3, 4, 8), 64), (3, 1, 4), 0),
    "rank 4": (counting((3, 4, 5, 16)), Box(1, (2, 2, 4, 16), 32), (1, 3, 0, 0), 0),
    "rank 5": (counting((3, 3, 4, 5, 16)), Box(1, (2, 2, 2, 2, 8)), (2, 1, 0, 4, 8), 0),
}
LOADS = BOXES | {"negative origin": (counting((20, 48)), Box(1, (16, 32)), (-3, -8), 0)}
LOADS |= {
    f"NaN {kind}": (counting((4, 16), DTYPES[kind]), Box(1, (4, 16), nan=True), (2, 8), 0)
    for kind in ("f16", "bf16", "f32", "f64")
}
LOADS["tf32"] = ((counting((4, 16), np.uint32) * 0x800 + 0x3F80_0000), Box(1, (4, 16), code=11), (0, 0), 0)


def coordinates(origin):
    return f"[%map, {{{', '.join(map(str, origin[::-1]))}}}]"


def tensor_job(body, tile, tensor, box):
    ptx = kernel(INIT_BARRIER + fill_shared(8192) + body, "tile", 128, maps="map")
    return Job(ptx, [tile, tensor], [0, box], shared=8200)


@pytest.mark.parametrize("name", LOADS)
def test_tensor_load(name):
    tensor, box, origin, offset = LOADS[name]
    body = f"""@%first mbarrier.arrive.expect_tx.shared::cta.b64 _, [%smem+8192], {np.prod(box.box) * tensor.itemsize};
    @%first cp.async.bulk.tensor.{tensor.ndim}d.shared::cluster.global.mbarrier::complete_tx::bytes
        [%smem+{offset}], {coordinates(origin)}, [%smem+8192];
    {wait_for("%smem+8192")} {dump_shared(8192)}"""
    assert_same_bits(tensor_job(body, np.full(4096, 0xEEEE, np.uint16), tensor, box))


def store_box(opcode, origin, offset=0):
    return f"""@%first {opcode}.bulk_group {coordinates(origin)}, [%smem+{offset}];
    cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"""


@pytest.mark.parametrize("name", BOXES)
def test_tensor_store(name):
    tensor, box, origin, offset = BOXES[name]
    body = store_box(f"cp.async.bulk.tensor.{tensor.ndim}d.global.shared::cta", origin, offset)
    assert_same_bits(tensor_job(body, counting(4096, start=0x8000), tensor, box))


@pytest.mark.parametrize("form", ["add f32", "add f16", "max bf16", "min s32", "add s32", "xor s32"])
def test_tensor_reduction(form):
    operation, kind = form.split()
    body = store_box(f"cp.reduce.async.bulk.tensor.2d.global.shared::cta.{operation}", (2, 8))
    tensor = factors(0, kind, 2048).reshape(16, -1)
    assert_same_bits(tensor_job(body, factors(1, kind, 8192), tensor, Box(1, (16, 16), shape=(15, 21))))


def test_tensor_map_made_by_the_kernel():
    fields = ["rank 1", "box_dim 0,32", "box_dim 1,8", "global_dim 0,43", "global_dim 1,19", "element_stride 0,1"]
    fields += ["element_stride 1,1", "elemtype 10", "interleave_layout 0", "swizzle_mode 2", "fill_mode 1"]
    fields = [(name, "b32", values) for name, values in map(str.split, fields)]
    fields += [("global_address", "b64", "%tensor"), ("global_stride", "b64", "0, 96")]
    body = f"""{INIT_BARRIER} {fill_shared(8192)} setp.lt.u32 %p0, %t, 32; mad.lo.u32 %r0, %t, 4, %smem;
    @%p0 st.shared.b32 [%r0+4096], 0; bar.sync 0;
    {"".join(f"@%first tensormap.replace.tile.{n}.shared::cta.b1024.{t} [%smem+4096], {v};" for n, t, v in fields)}
    bar.sync 0;
    @%p0 tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned
        [%map], [%smem+4096], 128;
    @%p0 fence.proxy.tensormap::generic.acquire.gpu [%map], 128;
    @%first mbarrier.arrive.expect_tx.shared::cta.b64 _, [%smem+8192], 512;
    @%first cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
        [%smem], {coordinates((14, 16))}, [%smem+8192];
    {wait_for("%smem+8192")} {dump_shared(2048)}
    mad.wide.u32 %d0, %t, 4, %map; @%p0 st.global.b32 [%d0], 0;"""  # the two encodings differ
    buffers = [counting(4096), counting((20, 48), start=0x4000), np.zeros(128, np.uint8)]
    assert_same_bits(Job(kernel(body, "tile tensor map", 128), buffers, shared=8200))


def test_cluster_and_plain_bulk_copies():
    """Each block takes bytes from its peer by every route, and sends them on to global memory."""
    signal = "mbarrier::complete_tx::bytes"
    body = f"""mov.u32 %r0, %cluster_ctarank; mad.wide.u32 %tile, %r0, 8192, %tile; {INIT_BARRIER} {fill_shared(8192)}
    barrier.cluster.arrive; barrier.cluster.wait;
    xor.b32 %r1, %r0, 1; mapa.shared::cluster.u32 %r2, %smem, %r1; mad.lo.u32 %r3, %t, 4, %r2;
    ld.shared::cluster.b32 %r4, [%r3]; getctarank.shared::cluster.u32 %r5, %r2; st.shared::cluster.b32 [%r3+512], %r5;
    red.shared::cluster.add.u32 [%r2+1024], %t; st.shared::cluster.b32 [%r3+1536], %smem;
    @%first mbarrier.arrive.expect_tx.shared::cta.b64 _, [%smem+8192], 1536;
    st.async.weak.shared::cluster.{signal}.b32 [%r3+2048], %r4, [%r2+8192];
    @%first cp.async.bulk.shared::cluster.shared::cta.{signal} [%r2+3072], [%smem+7168], 512, [%r2+8192];
    mad.lo.u32 %r6, %r0, 256, %smem; mov.b16 %h0, 3;
    @%first cp.async.bulk.shared::cluster.global.{signal}.multicast::cluster
        [%r6+4096], [%tile], 256, [%smem+8192], %h0;
    {wait_for("%smem+8192")} barrier.cluster.arrive; barrier.cluster.wait; fence.proxy.async; bar.sync 0;
    @%first cp.async.bulk.global.shared::cta.bulk_group [%tile], [%smem], 6144;
    @%first cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [%tile+6144], [%smem], 2048;
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    assert_same_bits(Job(kernel(body, "tile", 128, cluster=2), [counting(4096, np.uint32)], grid=2, shared=8200))


@pytest.mark.parametrize("rung", ["a", "e"])
def test_whole_gemm(rung):
    assert_same_bits(hopper_gemm.problem(hopper_gemm.Config(rung, debug=True), 256, 256, 320)[0])
