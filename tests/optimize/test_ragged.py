"""Unaligned rows are loaded in aligned pieces. The simulator refuses a read of any byte outside the row."""

import pytest
import torch
from laid_out import on_chips

import headrace as triton
import headrace.language as tl


@triton.jit(do_not_specialize=["n"], do_not_specialize_on_alignment=["x"])
def fold(x, out, n, BLOCK: tl.constexpr, STORES: tl.constexpr = False):
    total = tl.zeros([BLOCK], tl.int32)
    for first in range(0, n, BLOCK):
        at = first + tl.arange(0, BLOCK)
        total = total * 3 + tl.load(x + at, at < n, other=-2)
        if STORES:
            tl.store(out + tl.arange(0, BLOCK), total)
    tl.store(out + tl.arange(0, BLOCK), total)


@on_chips
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16], ids=str)
def test_every_misalignment_and_length(engine, dtype):
    data = torch.randint(-100, 100, (4096,), generator=torch.Generator().manual_seed(0)).to(engine.device, dtype)
    for shift in range(16):
        for n in (1 + 3 * shift, 1016 + shift, 1500 + 3 * shift):
            row, out = data[shift : shift + n], torch.zeros(1024, dtype=torch.int32, device=engine.device)
            compiled = fold[(1,)](row, out, n, 1024, num_warps=2)
            tiles = torch.nn.functional.pad(row.int(), (0, -n % 1024), value=-2).view(-1, 1024)
            assert torch.equal(out, tiles[0] if n <= 1024 else 3 * tiles[0] + tiles[1]), (shift, n)
    assert "ld.global.v4" in compiled.asm["ptx"] and compiled.asm["cubin"]


@on_chips
@pytest.mark.parametrize("options", [{"STORES": True}, {"widen_rows": False}, {"num_warps": 8}])
def test_a_loop_that_stores_or_has_too_few_elements_is_left_alone(engine, options):
    row = torch.ones(99, dtype=torch.int16, device=engine.device)
    out = torch.zeros(1024, dtype=torch.int32, device=engine.device)
    assert "ld.global.v4" not in fold[(1,)](row, out, 99, 1024, **options).asm["ptx"]
