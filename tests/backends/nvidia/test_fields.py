"""Small fields of words become 16-bit floats by bit tricks. Every value of every field must come out exactly."""

import numpy as np
import pytest

import headrace as triton
import headrace.language as tl
from tests.support.compiling import blank, check


@triton.jit
def unpack(words, zeros, out, BITS: tl.constexpr, HOW: tl.constexpr):
    count: tl.constexpr = words.dtype.element_ty.primitive_bitwidth // BITS
    at, top = tl.arange(0, 2048), (1 << BITS) - 1
    word, shift = tl.load(words + at // count), at % count * BITS
    if HOW == "centred":
        level = (word >> shift & top) - (top + 1) // 2
    elif HOW == "flipped":
        level = (word >> shift & top ^ (top + 1) // 2) - (top + 1) // 2
    elif HOW == "signed":
        level = word.to(tl.int32) << 32 - BITS - shift >> 32 - BITS
    elif HOW == "zero point":
        level = (word >> shift & top) - (tl.load(zeros + at // 8) >> at % 2 * 4 & top)
    else:
        level = word >> shift & top
    tl.store(out + at, level)


@triton.jit
def widen(small, out):
    tl.store(out + tl.arange(0, 2048), tl.load(small + tl.arange(0, 2048)))


def any_bits(dtype):
    return np.random.default_rng(0).permutation(np.arange(8192) % 256).astype(np.uint8).view(dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("how", ["plain", "centred", "flipped", "signed", "zero point"])
@pytest.mark.parametrize(("word", "bits"), [("int32", 4), ("int32", 8), ("uint8", 2), ("int16", 4)])
def test_fields(word, bits, how, dtype):
    code = check(unpack, any_bits(word), any_bits("int32"), blank(2048, dtype=dtype), BITS=bits, HOW=how)

    is_too_long = (bits, how, dtype) == (8, "zero point", "bfloat16")
    assert bool(code.instructions(r"cvt\.rn")) == is_too_long


@pytest.mark.parametrize("chip", ["sm_90", "sm_75"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("small", ["int8", "uint8"])
def test_bytes(small, dtype, chip):
    code = check(widen, any_bits(small), blank(2048, dtype=dtype), chip=chip)

    assert not code.instructions(r"cvt\.rn\.\w+\.[su]\d")
