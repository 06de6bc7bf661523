"""Arithmetic and conversions, against Python's unbounded numbers and values worked out from the formats."""

import itertools
import math
import operator

import ml_dtypes
import numpy as np
import pytest
from ir_runner import evaluate

from headrace import ir

NAN, INF = math.nan, math.inf
INTEGERS = [ir.I1, ir.I8, ir.U8, ir.I16, ir.U16, ir.I32, ir.U32, ir.I64, ir.U64]


def spelled(values):
    """So that NaNs are equal and the two zeros are not."""
    return [repr(float(value)) for value in values]


def edges(dtype):
    top = 1 << dtype.bits - 1
    return sorted({dtype.wrap(n) for n in (0, 1, 2, 7, -1, -2, -7, top, top - 1, dtype.bits, 0x9E3779B97F4A7C15)})


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_wrap_and_divide_as_in_c(dtype):
    size = 1 << dtype.bits
    exact = {
        "add": operator.add,
        "sub": operator.sub,
        "mul": operator.mul,
        "min": min,
        "max": max,
        "and": operator.and_,
        "or": operator.or_,
        "xor": operator.xor,
        "div": quotient,
        "rem": lambda a, b: a - quotient(a, b) * b,
        "shl": lambda a, b: a << min(b % size, 64),
        "shr": lambda a, b: a >> min(b % size, 64),
        "mulhi": lambda a, b: (a % size) * (b % size) // size,
    }
    for kind, function in exact.items():
        pairs = [(a, b) for a, b in itertools.product(edges(dtype), repeat=2) if b or kind not in ("div", "rem")]
        left, right = zip(*pairs, strict=True)
        wanted = [dtype.wrap(function(a, b)) for a, b in pairs]

        got = evaluate(f"%out = binary {kind}, %a, %b", a=(dtype.name, left), b=(dtype.name, right))
        assert got.tolist() == wanted, kind
        for (a, b), one in list(zip(pairs, wanted, strict=True))[::9]:  # NumPy has other code for scalars
            text = f"%a = constant {a}, {dtype}\n%b = constant {b}, {dtype}\n%out = binary {kind}, %a, %b"
            assert evaluate(text).item() == one, (kind, a, b)


@pytest.mark.parametrize("source", INTEGERS, ids=str)
def test_integers_extend_by_their_own_sign(source):
    for target in INTEGERS:
        got = evaluate(f"%out = cast %a, {target}", a=(source.name, edges(source)))
        assert got.tolist() == [n != 0 if target is ir.I1 else target.wrap(n) for n in edges(source)]


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32", "fp64"])
@pytest.mark.parametrize(
    ("kind", "wanted"),
    [
        ("min", [1, 1, NAN, -0.0, -0.0, -7]),
        ("max", [1, 1, NAN, 0.0, 0.0, 2]),
        ("min_nan", [NAN, NAN, NAN, -0.0, -0.0, -7]),
        ("max_nan", [NAN, NAN, NAN, 0.0, 0.0, 2]),
        ("rem", [NAN, NAN, NAN, NAN, NAN, -1]),
    ],
)
def test_nans_and_signs(dtype, kind, wanted):
    a, b = [NAN, 1, NAN, 0.0, -0.0, -7], [1, NAN, NAN, -0.0, 0.0, 2]
    assert spelled(evaluate(f"%out = binary {kind}, %a, %b", a=(dtype, a), b=(dtype, b))) == spelled(wanted)


@pytest.mark.parametrize(("dtype", "nan"), [("fp32", NAN), ("bf16", NAN), ("fp8e4nv", 0x7F)])
def test_a_nan_is_only_ever_unequal(dtype, nan):
    for predicate in ("eq", "ne", "lt", "le", "gt", "ge"):
        assert evaluate(f"%out = compare {predicate}, %a, %a", a=(dtype, [nan])).item() == (predicate == "ne")


def test_bf16_sums_round_to_even():
    got = evaluate("%out = binary add, %a, %b", a=("bf16", [1, 256, 258]), b=("bf16", [1, 1, 1]))
    assert got.tolist() == [2, 256, 260]


@pytest.mark.parametrize(("dtype", "ulp"), [("fp16", 2**-10), ("bf16", 2**-7), ("fp32", 2**-23), ("fp64", 2**-52)])
def test_fma_rounds_once(dtype, ulp):
    got = evaluate("%out = fma %a, %a, %c", a=(dtype, [1 + ulp]), c=(dtype, [-1 - 2 * ulp]))
    assert float(got[0]) == ulp * ulp


def test_the_approximate_functions_flush_subnormals_and_the_exact_ones_do_not():
    assert evaluate("%out = unary exp2, %a", a=("fp32", [-126, -127, 3])).tolist() == [2**-126, 0, 8]
    assert evaluate("%out = unary sqrt, %a", a=("fp32", [2**-140, 9])).tolist() == [0, 3]
    assert evaluate("%out = unary rsqrt, %a", a=("fp32", [2**-140, 4])).tolist() == [INF, 0.5]
    assert evaluate("%out = unary sqrt_rn, %a", a=("fp32", [2**-140])).tolist() == [2**-70]


@pytest.mark.parametrize("kind", ["floor", "ceil", "exp", "exp2", "log", "log2", "sqrt", "sin", "cos", "erf"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-6), ("fp64", 1e-15)])
def test_functions_of_one_float(kind, dtype, tolerance):
    points = [0.125, 0.75, 2.5, 7]
    got = evaluate(f"%out = unary {kind}, %a", a=(dtype, points))
    np.testing.assert_allclose(got, [getattr(math, kind)(x) for x in points], rtol=tolerance)


@pytest.mark.parametrize(
    ("source", "target", "wanted"),
    [
        ("fp32", "i32", [2, -2, 300, 2**31 - 1, -(2**31), 2**31 - 1, 0]),
        ("fp32", "u32", [2, 0, 300, 2**32 - 1, 0, 2**32 - 1, 0]),
        ("bf16", "i8", [2, -2, 127, 127, -128, 127, 0]),
        ("fp32", "i64", [2, -2, 300, 2**63 - 1, -(2**63), 2**63 - 1, -(2**63)]),
        ("fp32", "u64", [2, 0, 300, 2**63, 0, 2**64 - 1, 2**63]),
        ("fp64", "i32", [2, -2, 300, 2**31 - 1, -(2**31), 2**31 - 1, -(2**31)]),
        ("fp32", "i1", [True] * 7),
    ],
)
def test_floats_truncate_and_saturate_to_integers(source, target, wanted):
    got = evaluate(f"%out = cast %a, {target}", a=(source, [2.75, -2.75, 300, 2.0**63, -INF, INF, NAN]))
    assert got.tolist() == wanted


@pytest.mark.parametrize(
    ("source", "value", "wanted"),
    [
        ("fp64", 1 + 2**-8 + 2**-40, 1 + 2**-7),
        ("i32", 2**30 + 2**22 + 1, 2**30 + 2**23),
        ("u64", 257 << 55 | 1, 258 << 55),
    ],
)
def test_a_value_just_past_halfway_is_not_rounded_twice(source, value, wanted):
    assert float(evaluate("%out = cast %a, bf16", a=(source, [value]))[0]) == wanted


def test_rounding_toward_zero():
    got = evaluate("%out = cast %a, fp16, toward_zero=true", a=("fp32", [2051, -2051, 1e9, -INF, 1e-10]))
    assert got.tolist() == [2050, -2050, 65504, -INF, 0]
    text = "%b = cast %a, fp8e5, toward_zero=true\n%out = cast %b, fp32"
    assert evaluate(text, a=("fp32", [1.99, -1.24, 1e9, 1.25])).tolist() == [1.75, -1, 57344, 1.25]


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("fp8e4nv", ml_dtypes.float8_e4m3fn),
        ("fp8e5", ml_dtypes.float8_e5m2),
        ("fp8e4b8", ml_dtypes.float8_e4m3fnuz),
        ("fp8e5b16", ml_dtypes.float8_e5m2fnuz),
    ],
)
def test_every_half_rounds_and_saturates_to_eight_bits(name, reference):
    halves, largest = np.arange(2**16, dtype=np.uint16).view(np.float16), float(ml_dtypes.finfo(reference).max)
    with np.errstate(invalid="ignore"):
        wanted = halves.astype(np.float32).clip(-largest, largest).astype(reference).astype(np.float32)

    got = evaluate(f"%b = cast %a, {name}\n%out = cast %b, fp32", a=("fp16", halves))

    assert spelled(got) == spelled(wanted)


def test_the_float_of_bias_15():
    assert evaluate("%out = cast %a, fp32", a=("fp8e4b15", [0x78, 0xF4, 0x01])).tolist() == [1, -0.75, 2**-17]
    assert evaluate("%out = cast %a, fp8e4b15", a=("fp32", [1, -0.75, 2**-17])).tolist() == [0x78, 0xF4, 0x01]


def test_bitcasts_keep_the_payload_of_a_nan():
    assert evaluate("%b = bitcast %a, fp16\n%out = bitcast %b, u16", a=("u16", [0xFC01])).tolist() == [0xFC01]
