"""Changing a tile's layout: right between any two, by the cheapest means, and free of bank conflicts."""

import math
import re
from collections import defaultdict

import numpy as np
import pytest
from compiling import blank, check, compiled, on_both_chips, tile, whole
from laid_out import Program, on_chips, random_layout

import headrace as triton
import headrace.language as tl
from headrace import ir
from headrace.layout import Layout, bits_of, blocked, log2, span
from headrace.layout.banks import conflict_free_offsets
from headrace.lower.context import ROOMY_EXCHANGE
from headrace.lower.exchange.shared import vector_bits

DTYPES = [ir.I1, ir.I8, ir.I16, ir.I32, ir.I64]
ACCUMULATOR = Layout((64, 64), (2, 4, 64, 128, 256), (1024, 2048))


def converted(old, new, dtype, engine=None, room=ROOMY_EXCHANGE):
    """With an `engine`, checks that every holder ends with the right elements."""
    program = Program(warps=1 << len(old.warps))
    program.exchange_bytes = room
    values = np.random.default_rng(0).integers(0, 1 << min(dtype.bits, 63), old.shape).astype(f"i{dtype.itemsize}")
    program.store_every_copy(program.add(ir.Convert(program.load(values, dtype, old)), new))
    assert engine is None or (program.results(engine)[-1] == values).all()
    return program


def opcodes(program, chip="sm_90"):
    """Those that move data between threads, less the shuffle that makes a warp's number uniform."""
    return set(re.findall(r"\b(shfl\.sync\.bfly|(?:ld|st)(?:\.shared|matrix)|bar\.sync)", program.compile(chip)[1]))


@on_chips
@pytest.mark.parametrize("seed", range(30))
def test_between_random_layouts(engine, seed):
    rng = np.random.default_rng(seed)
    shape, warps = (1 << int(rng.integers(5)), 1 << int(rng.integers(2, 7))), 1 << int(rng.integers(3))

    converted(random_layout(rng, shape, warps), random_layout(rng, shape, warps), DTYPES[seed % 5], engine)


@on_chips
@pytest.mark.parametrize("seed", range(15))
def test_between_random_layouts_that_agree_on_their_warps(engine, seed):
    rng = np.random.default_rng(seed)
    old = random_layout(rng, (16, 16), 2)
    free = [int(bit) for bit in rng.permutation([bit for bit in bits_of(255) if bit not in old.warps])]
    new = Layout(old.shape, tuple(bit if rng.random() < 0.85 else 0 for bit in free[:5]), old.warps)

    converted(old, new, DTYPES[seed % 5], engine)


def test_dropping_copies_moves_nothing():
    program = converted(Layout((128,), (1, 2, 4, 0, 0), (0,)), Layout((128,), (1, 2, 4, 8, 16), (32,)), ir.I32)

    assert opcodes(program) == {"bar.sync"}  # which only keeps the store behind every warp's load of its copy


def test_a_register_and_a_lane_trade_places_by_shuffles():
    old, new = Layout((256,), (2, 4, 8, 16, 32), (64, 128)), Layout((256,), (1, 4, 8, 16, 32), (64, 128))

    assert opcodes(converted(old, new, ir.I32)) == {"shfl.sync.bfly"}


@on_chips
def test_an_accumulator_takes_one_trip_through_memory(engine):
    program = converted(ACCUMULATOR, blocked((64, 64), 32, 4, run=8), ir.I16, engine)

    assert program.compile("sm_90")[1].count("bar.sync") == 1
    assert opcodes(program) == opcodes(program, "sm_80") == {"st.shared", "bar.sync", "ldmatrix"}


@on_chips
def test_a_large_tile_goes_in_rounds(engine):
    program = converted(blocked((128, 128), 32, 8, 1, 4), blocked((128, 128), 32, 8, 1, 1), ir.I32, engine)

    assert program.compile("sm_90")[0].shared_bytes == 32768


@on_chips
@pytest.mark.parametrize("seed", range(20))
def test_any_conversion_fits_in_an_element_for_each_thread(engine, seed):
    rng, dtype = np.random.default_rng(seed), DTYPES[seed % 5]
    old, new = (random_layout(rng, (16, 64), 4) for _ in range(2))
    room = 128 * dtype.itemsize

    assert converted(old, new, dtype, engine, room).compile("sm_90")[0].shared_bytes <= room


@on_chips
def test_writers_sit_rounds_out_only_when_memory_is_short(engine):
    old, new = blocked((128, 128), 32, 8, 1, 4), blocked((128, 128), 32, 8, 0, 4)
    assert not set(old.registers) & set(new.registers)

    assert converted(old, new, ir.I32).compile("sm_90")[0].shared_bytes == 65536
    assert converted(old, new, ir.I32, engine, 8192).compile("sm_90")[0].shared_bytes == 8192


@triton.jit
def transpose(x, out, R: tl.constexpr, C: tl.constexpr):
    tl.store(out + tile(C, R), tl.load(x + tile(R, C)).T)


@pytest.mark.parametrize("chip", ["sm_90", "sm_80", "gfx942"])
@pytest.mark.parametrize("dtype", ["int8", "int16", "int32"])
@pytest.mark.parametrize(("rows", "columns"), [(32, 32), (64, 64), (128, 32), (16, 256), (8, 512), (128, 128)])
def test_transposes(chip, dtype, rows, columns):
    x = whole(rows, columns, dtype=dtype, low=-128, high=127)

    check(transpose, x, blank(columns, rows, dtype=dtype), chip=chip, R=rows, C=columns)


@on_both_chips
@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("side", [64, 128])
def test_a_narrow_transpose_moves_16_bytes_at_a_time_and_rebuilds_a_word_at_most_once_a_side(chip, dtype, side):
    x = blank(side, side, dtype=dtype)
    code, words = compiled(transpose, x, x.copy(), chip=chip, R=side, C=side), x.nbytes // 4 // 128

    assert len(code.instructions(r"(ld|st)(\.shared|matrix)")) == 2 * words // 4
    assert len(re.findall(r"prmt|mov\.b32 %r\d+, \{", code.ptx)) <= (2 * words if dtype == "int8" else words)


def worst_bank(layout, offsets, itemsize):
    """The most words that one bank must serve at once, counted from the address of each lane."""
    size = itemsize << len(vector_bits(layout, offsets, itemsize))
    starts = span(offsets.get(bit, 0) for bit in layout.lanes)
    together, worst = 128 // max(size, 4), 0
    for first in range(0, 32, together):
        banks = defaultdict(set)
        for start in starts[first : first + together]:
            for word in range(start // 4, (start + size + 3) // 4):
                banks[word % 32].add(word)
        worst = max(worst, *map(len, banks.values()))
    return worst


@pytest.mark.parametrize("itemsize", [1, 2, 4, 8])
def test_shared_memory_is_arranged_so_that_neither_side_has_bank_conflicts(itemsize):
    rng, free = np.random.default_rng(itemsize), 0
    for _ in range(300):
        shape, warps = (1 << int(rng.integers(4, 14)),), 1 << int(rng.integers(4))
        writer, reader = random_layout(rng, shape, warps), random_layout(rng, shape, warps)
        offsets = conflict_free_offsets(writer, reader, itemsize)
        bases = [offsets[1 << i] for i in range(log2(shape[0]))]

        assert sorted(span(bases)) == list(range(0, math.prod(shape) * itemsize, itemsize))
        widths = {len(vector_bits(layout, offsets, itemsize)) for layout in (writer, reader)}
        conflicts = math.prod(worst_bank(layout, offsets, itemsize) for layout in (writer, reader))
        assert conflicts <= len(widths), (writer, reader)  # one side may take two turns, if the other is then wider
        free += conflicts == 1
    assert free >= 290


@triton.jit
def summed_products(a, b, out, n):
    total = tl.zeros((64, 64), tl.float32)
    for i in range(n):
        total = tl.dot(tl.load(a + i * 4096 + tile(64, 64)), tl.load(b + i * 4096 + tile(64, 64)), total)
    tl.store(out + tile(64, 64), total)


def test_a_warp_dot_takes_its_left_operand_in_the_registers_of_one_load():
    ptx = check(summed_products, whole(3, 64, 64), whole(3, 64, 64, seed=1), blank(64, 64), 3, chip="sm_80").ptx
    loaded, taken = re.findall(r"ldmatrix\S+ (\{.*?\})", ptx), re.findall(r"mma\.sync\S+ \{.*?\}, (\{.*?\})", ptx)

    assert taken and set(taken) <= set(loaded)
