"""Loads, stores and atomics: the instructions chosen, and what they do."""

import re

import numpy as np
import pytest
import torch
from compiling import blank, check, tile, whole
from laid_out import Program, on_chips, on_one_chip, random_layout

import headrace as triton
import headrace.language as tl
from headrace import ir
from headrace.interpret.numbers import narrow

INTEGERS = [ir.I8, ir.U8, ir.I16, ir.U16, ir.I32, ir.U32, ir.I64, ir.U64]
FLOATS = [ir.F16, ir.BF16, ir.F32, ir.F64]


def accesses(p, target="sm_90"):
    """The global accesses, fences and barriers, in order."""
    return re.findall(
        r"\b(?:(?:ld|st|atom|red)\.[\w.:]*global[\w.:]*|fence[\w.]*|bar(?=\.|rier))", p.compile(target)[1]
    )


def numbers(rng, size, dtype):
    values = rng.integers(-100, 100, size)
    return narrow(values / 4, dtype) if dtype.is_float else values.astype(f"i{dtype.itemsize}")


def copy(dtype, run, width, load=None, store=None):
    p = Program(1, run)
    (source, _), (target, _) = (p.pointers(np.zeros(32 * run), dtype) for _ in range(2))
    vector = ir.Vector(0, width, width)
    p.add(ir.Store(target, p.add(ir.Load(source, vector=vector, **load or {})), vector=vector, **store or {}))
    return p


@pytest.mark.parametrize(
    ("dtype", "run", "width", "form", "count"),
    [
        (ir.F32, 8, 8, "v4.b32", 2),  # 128 bits
        (ir.F32, 4, 2, "v2.b32", 2),  # what is proved
        (ir.F16, 2, 8, "b32", 1),  # what a thread holds
        (ir.I8, 16, 16, "v4.b32", 1),
        (ir.I8, 2, 2, "b16", 1),
        (ir.I8, 1, 1, "b8", 1),
        (ir.F64, 4, 4, "v2.b64", 2),
    ],
)
def test_vector_width_is_the_least_of_the_limits(dtype, run, width, form, count):
    p = copy(dtype, run, width)
    assert accesses(p) == [f"ld.global.{form}"] * count + [f"st.global.{form}"] * count
    p.assemble("sm_80")


@triton.jit
def masked_copy(source, target, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, at < n), at < n)


@on_one_chip
@pytest.mark.parametrize(("n", "shift", "wide"), [(1008, 0, True), (1001, 0, False), (1008, 1, False)])
def test_vectors_need_alignment_and_a_shared_mask(engine, n, shift, wide):
    source = torch.arange(n + shift, dtype=torch.float32, device=engine.device)[shift:]
    target = torch.zeros(n, device=engine.device)
    ptx = masked_copy[(1,)](source, target, n, 1024).asm["ptx"]
    assert torch.equal(source, target)
    assert ("ld.global.v4" in ptx) == wide


def test_constant_offsets_are_folded_into_addresses():
    assert re.findall(r"ld\.global\S+ .*?\[\S+?(\+\d+)?\]", copy(ir.F32, 4, 1).compile("sm_90")[1]) == [
        "",
        "+4",
        "+8",
        "+12",
    ]


@on_chips
@pytest.mark.parametrize(
    ("load", "store", "expected"),
    [
        ({"cache": "ca"}, {"cache": "wb"}, "ld.global.ca st.global.wb"),
        ({"cache": "cg"}, {"cache": "cg"}, "ld.global.cg st.global.cg"),
        ({"cache": "cv"}, {"cache": "cs"}, "ld.global.cv st.global.cs"),
        ({"volatile": True, "eviction": "last"}, {"cache": "wt"}, "ld.volatile.global st.global.wt"),
        (
            {"eviction": "first"},
            {"eviction": "last"},
            "ld.global.L1::evict_first.L2::cache_hint st.global.L1::evict_last.L2::cache_hint",
        ),
        (
            {"cache": "cg", "eviction": "last"},
            {"cache": "cs", "eviction": "first"},
            "ld.global.cg.L2::cache_hint st.global.cs.L2::cache_hint",
        ),
    ],
)
def test_cache_hints(engine, load, store, expected):
    p = copy(ir.I32, 1, 1, load, store)
    p.arrays[0][:] = np.arange(32)
    assert [access for access in accesses(p) if access != "bar"] == [f"{opcode}.b32" for opcode in expected.split()]
    p.assemble("sm_80")
    p.check(engine)


@on_chips
@pytest.mark.parametrize("dtype", [ir.I8, ir.I16, ir.F16, ir.F32, ir.I64], ids=str)
@pytest.mark.parametrize("width", [1, 2, 8])
def test_masked_elements_are_other_or_zero_and_are_not_stored(engine, dtype, width):
    p, rng, vector = Program(1, 8), np.random.default_rng(0), ir.Vector(0, width, width)
    source, _ = p.pointers(numbers(rng, 256, dtype), dtype)
    mask = p.load(np.repeat(rng.random(256 // width) < 0.5, width), ir.I1)
    negative = p.add(ir.Constant(-2, dtype, (256,)), source.layout)  # whose sign must stay out of its neighbours
    for other in (None, negative, p.load(numbers(rng, 256, dtype), dtype)):
        p.store(p.add(ir.Load(source, mask, other, vector=vector)))
    p.add(ir.Store(p.pointers(np.ones(256), dtype)[0], negative, mask, vector=vector))
    p.check(engine)


@triton.jit
def store_signs(source, target):
    at = tl.arange(0, 512)
    tl.store(target + at, tl.load(source + at) < 0)


def test_booleans_are_stored_as_zero_or_one(engine):
    source = torch.arange(512, device=engine.device) % 3 - 1
    target = torch.full((512,), 7, dtype=torch.uint8, device=engine.device)
    store_signs[(1,)](source, target.view(torch.bool))
    assert torch.equal(target, (source < 0).to(torch.uint8))


@triton.jit
def store_thread(target, SIZE: tl.constexpr):
    thread = tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, False, 1)
    tl.store(target + (tl.arange(0, SIZE) if SIZE else 0), thread)


@on_chips
@pytest.mark.parametrize("size", [0, 8])
def test_only_the_first_holder_stores(engine, size):
    target = torch.full((max(size, 1),), -1, dtype=torch.int32, device=engine.device)
    store_thread[(1,)](target, size)
    assert target[0] == 0 and 0 <= target.min() <= target.max() < 32


def atomics(dtype, width, ordering="relaxed", scope="gpu"):
    """Each kind, masked, with its result stored and with it unused."""
    p, rng, size = Program(1, width), np.random.default_rng(0), 64 * width
    vector = ir.Vector(0, width, width)
    olds, values = numbers(rng, size, dtype), p.load(numbers(rng, size, dtype), dtype)
    mask = p.load(np.repeat(rng.random(64) < 0.7, width), ir.I1)
    expected = p.load(np.where(rng.random(size) < 0.5, olds, numbers(rng, size, dtype)), dtype)
    for kind in ["add", "min", "max", "exchange", "cas"] + ["and", "or", "xor"] * dtype.is_integer:
        for used in (True, False):
            pointers, _ = p.pointers(olds, dtype, label=kind)
            compared = expected if kind == "cas" else None
            old = p.add(ir.Atomic(kind, pointers, values, mask if used else None, compared, ordering, scope, vector))
            if used:
                p.store(old, f"result of {kind}")
    return p


@on_chips
@pytest.mark.parametrize("dtype", [dtype for dtype in INTEGERS + FLOATS if dtype.bits > 8], ids=str)
@pytest.mark.parametrize("width", [1, 4])
def test_every_atomic_with_negative_values_and_masks(engine, dtype, width):
    atomics(dtype, width).check(engine)


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_every_atomic_assembles(target):
    for dtype in [ir.I16, ir.I32, ir.U64, *FLOATS]:
        atomics(dtype, 1, "acq_rel", "cta").assemble(target)
        if dtype.bits <= 16 or dtype is ir.F32:
            atomics(dtype, 8 if dtype.is_float else 2, "release", "sys").assemble(target)


@on_chips
@pytest.mark.parametrize("dtype", [ir.I16, ir.BF16, ir.F32], ids=str)
def test_contended_atomics_lose_no_update(engine, dtype):
    p = Program(2)
    pointers, _ = p.pointers(np.zeros(128), dtype)
    back = p.load(np.arange(128) % 3 - np.arange(128), ir.I32)
    p.add(ir.Atomic("add", p.add(ir.Offset(pointers, back)), p.load(np.ones(128), dtype)))
    assert p.results(engine)[0][:4].tolist() == [43, 43, 42, 0]


@on_chips
@pytest.mark.parametrize("shape", [(), (1,), (8,), (4, 8), (64,), (2, 128)], ids=str)
@pytest.mark.parametrize("warps", [1, 4])
def test_an_atomic_is_applied_once_and_its_result_reaches_every_holder(engine, shape, warps):
    p, rng = Program(warps), np.random.default_rng(len(shape))
    layout = random_layout(rng, shape, warps) if shape else None
    pointers, _ = p.pointers(rng.integers(1, 100, shape), ir.I32, layout)
    p.store_every_copy(p.add(ir.Atomic("add", pointers, p.load(np.full(shape, 5), ir.I32, layout))))
    p.check(engine)


def lone_add(dtype, size, run=1, ordering="acq_rel", scope="gpu", before=False, after=False):
    """An unused add, perhaps between stores."""
    p = Program(4, run)
    pointers, vector = p.pointers(np.zeros(size), dtype)
    one = p.add(ir.Constant(1, dtype, pointers.shape), pointers.layout) if size else p.build.constant(1, dtype)
    for present in (before, None, after):
        if present is None:
            p.add(ir.Atomic("add", pointers, one, ordering=ordering, scope=scope, vector=vector))
        elif present:
            p.store(one)
    return p


@pytest.mark.parametrize(
    ("dtype", "target", "form", "count"),
    [
        (ir.F32, "sm_90", "add.v4.f32", 2),
        (ir.F16, "sm_90", "add.noftz.v4.f16x2", 1),
        (ir.BF16, "sm_90", "add.noftz.v4.bf16x2", 1),
        (ir.F32, "sm_80", "add.f32", 8),
        (ir.F16, "sm_80", "add.noftz.f16x2", 4),
        (ir.I32, "sm_90", "add.u32", 8),
    ],
)
def test_an_unused_add_is_the_widest_red(dtype, target, form, count):
    assert accesses(lone_add(dtype, 1024, 8), target) == [f"red.relaxed.gpu.global.{form}"] * count


@pytest.mark.parametrize(
    ("ordering", "scope", "expected"),
    [
        ("relaxed", "gpu", ["red.relaxed.gpu.global.add.u32"]),
        ("release", "sys", ["bar", "red.release.sys.global.add.u32"]),
        ("acquire", "cta", ["atom.acquire.cta.global.add.u32", "bar"]),
        ("acq_rel", "gpu", ["bar", "atom.acq_rel.gpu.global.add.u32", "bar"]),
    ],
)
def test_an_ordering_covers_all_threads(ordering, scope, expected):
    assert accesses(lone_add(ir.I32, (), 1, ordering, scope, before=True, after=True))[1:-1] == expected


def test_the_instructions_of_one_atomic_share_their_fences():
    found = accesses(lone_add(ir.I32, 256, before=True, after=True))
    fence, add = "fence.acq_rel.gpu", "atom.relaxed.gpu.global.add.u32"
    assert found[2:-2] == ["bar", fence, add, add, fence, "bar"]


@triton.jit
def last_one_sums(parts, counter, total, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(parts + tl.program_id(0) * BLOCK + at, at + tl.program_id(0))
    if tl.atomic_add(counter, 1) == tl.num_programs(0) - 1:
        sums = tl.zeros([BLOCK], tl.int32)
        for program in range(tl.num_programs(0)):
            sums += tl.load(parts + program * BLOCK + (BLOCK - 1 - at))
        tl.store(total + at, sums)


def test_a_release_publishes_the_writes_of_all_threads(engine, monkeypatch):
    monkeypatch.setenv("HEADRACE_CHECKS", "all")
    parts, counter, total = (torch.zeros(n, dtype=torch.int32, device=engine.device) for n in (6 * 256, 1, 256))
    last_one_sums[(6,)](parts, counter, total, 256)
    assert total.tolist() == [6 * (255 - i) + 15 for i in range(256)]


def test_an_atomic_on_a_byte_is_refused():
    with pytest.raises(ir.CompileError, match="no atomic add on fp8e4nv"):
        lone_add(ir.E4M3, 128).compile("sm_90")


@triton.jit
def promised_rows(x, starts, out, M, stride):
    rows = tl.multiple_of((tl.load(starts) * 64 + tl.arange(0, 64)) % M, 16)
    tl.store(out + tile(64, 64), tl.load(x + rows[:, None] * stride + tl.arange(0, 64)[None, :]))


def test_a_promise_about_runs_that_cannot_be_proved_is_not_one_about_every_element():
    check(promised_rows, whole(128 * 67), np.array([1], "int32"), blank(64, 64, dtype="float16"), 128, 67)
