"""Random integer expressions mean the same after the builder has folded, split and shared them."""

from typing import get_args

import numpy as np
import pytest
from compiling import blank, check, whole
from laid_out import Program, on_one_chip, random_layout

import headrace as triton
import headrace.language as tl
from headrace import ir
from headrace.interpret.numbers import number

DTYPES = [ir.I32, ir.I32, ir.U32, ir.I64, ir.U64, ir.I16, ir.U16, ir.I8, ir.U8]
KINDS = ["add"] * 4 + ["mul", "and", "shl"] * 2 + ["sub", "or", "xor", "xor", "shr", "div", "rem", "min", "mulhi"]


def expressions(seed):
    rng, p, size = np.random.default_rng(seed), Program(1), 256
    layout = random_layout(rng, (size,), 1)

    def pick(choices):
        return choices[rng.integers(len(choices))]

    def awkward(dtype):
        return pick([1, -1, 1, 3]) * (1 << int(rng.integers(pick([6, dtype.bits])))) + pick([0, 0, 0, 1, -1])

    def constant(value, dtype):
        return p.add(ir.Constant(value, dtype, (size,)), layout)

    def operand(dtype):
        match rng.integers(4):
            case 0:
                return p.add(ir.Broadcast(p.load(number(awkward(dtype), dtype), dtype), (size,)), layout)
            case 1:
                return constant(awkward(dtype), dtype)
        value = pick(values[-pick([3, 30]) :])
        return value if value.dtype is dtype else p.add(ir.Cast(value, dtype))

    values = [p.add(ir.Arange(pick([0, 0, -8, 3]), size), layout)]
    for step in range(24):
        dtype = values[-1].dtype if rng.random() < 0.7 else pick(DTYPES)
        kind, left, right = pick(KINDS), operand(dtype), operand(dtype)
        if kind in ("div", "rem"):  # by neither zero nor minus one
            right = p.add(ir.Binary("or", p.add(ir.Binary("and", right, constant(-2, dtype))), constant(4, dtype)))
        elif kind in ("shl", "shr"):
            right = constant(rng.integers(dtype.bits + 1), dtype) if rng.random() < 0.8 else right
        values.append(p.add(ir.Binary(kind, left, right)))
        p.store(values[-1], f"step {step}, {kind}")
        p.store(p.add(ir.Compare(pick(get_args(ir.Predicate)), operand(dtype), operand(dtype))), f"comparison {step}")
    return p


@on_one_chip
@pytest.mark.parametrize("seed", range(16))
def test_random_expressions(engine, seed):
    expressions(seed).check(engine)


@triton.jit
def bits_of_doubles(x, out):
    at = tl.arange(0, 128)
    bits = tl.load(x + at).to(tl.float64).to(tl.int64, bitcast=True)
    tl.store(out + at, bits << 1)
    tl.store(out + 128 + at, bits * 3)
    tl.store(out + 256 + at, at.to(tl.int64) // bits)


def test_the_bits_of_a_float_are_not_the_integer_that_it_was_made_from():
    check(bits_of_doubles, whole(128, dtype="int32", low=1, high=9), blank(384, dtype="int64"))
