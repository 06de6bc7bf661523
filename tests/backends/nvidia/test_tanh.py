import ml_dtypes
import numpy as np
import pytest

import headrace as triton
import headrace.language as tl
from headrace.language.extra import libdevice


@triton.jit
def tanh(x, y, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, 2 * libdevice.tanh(tl.load(x + i).to(tl.float32)))


@pytest.mark.parametrize("flush", [True, False])
def test_the_short_cut_gives_the_librarys_bits(flush):
    x = np.random.default_rng(0).uniform(-0.6, 0.6, (4, 256)).astype("float32")
    x[0, :4], x[1, :3], x[2] = (1e-40, -0.0, np.nan, 0.59999996), (0.6, -7, np.inf), x[2] * 20
    short, plain = np.empty_like(x), np.empty_like(x)

    assert "vote" in tanh[(4,)](x, short, 256, num_warps=1, enable_reflect_ftz=flush).asm["ptx"]
    assert "vote" not in tanh[(32,)](x, plain, 32, num_warps=1, enable_reflect_ftz=flush).asm["ptx"]
    assert short.tobytes() == plain.tobytes()


def test_each_few_elements_are_unpacked_just_before_their_branch():
    x = np.zeros(1024, ml_dtypes.bfloat16)
    ptx = tanh[(1,)](x, np.empty(1024, "float32"), 1024, num_warps=1).asm["ptx"]

    assert [part.count("4294901760") for part in ptx.split("vote.sync")] == [4, 4, 4, 4, 0]
