"""The common functions of libdevice, without ROCm's library. What LLVM lacks is worked out here in float64, which CDNA
runs at the rate of float32; for a float32 result the series are shorter."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache, partial

from headrace.backends.amd.intrinsics import Access, call, constant_data, overload, type_of
from headrace.backends.amd.reals import Real, arctangent_of_inverse, in_parts
from headrace.ir import F32, F64, I32, U32, U64, CompileError, DType, Elementwise, Extern, integer
from headrace.lower.context import Lowering, Rules
from headrace.lower.ops.elementwise import each
from headrace.thread import Kind, Operand, ThreadBuilder
from headrace.thread.floats import encode

RULES = Rules()

_PI = 16 * arctangent_of_inverse(5) - 4 * arctangent_of_inverse(239)
_LN2 = 2 * arctangent_of_inverse(3, 1)
_LN10 = 3 * _LN2 + 2 * arctangent_of_inverse(9, 1)
_NEAR = 30  # angles below this power of two are reduced without a table


def _reduced_power(x: Real, ln_base: Fraction) -> tuple[Real, Operand]:
    """`p` and `k` such that the base to the power `x` is `(1 + p) * 2 ** k`."""
    x = x.clamped(1200)
    k = (x * float(ln_base / _LN2)).rounded()
    for part in filter(None, in_parts(_LN2 / ln_base, 2)):
        x = k.fma(-part, x)
    r = x if ln_base == 1 else x * float(ln_base)
    return (r * r).fma(r.series(lambda n: 1 / math.factorial(n + 2), 0.35), r), k.integer()


def exp(x: Real, ln_base: Fraction = Fraction(1)) -> Real:
    p, k = _reduced_power(x, ln_base)
    return (p + 1).scaled(k)


def expm1(x: Real) -> Real:
    p, k = _reduced_power(x, Fraction(1))
    scale = x.of(1).scaled(k)
    return scale.fma(p, scale - 1).unless(x > 700, (p + 1).scaled(k)).signed_as(x)


def log(x: Real, ln_base: Fraction = Fraction(1)) -> Real:
    b, (m, k) = x.b, x.split()
    low = m < math.sqrt(0.5)
    m, exponent = m.unless(low, m * 2), x.holding(b.cast(b.sub(k, b.select(low, 1, 0)), I32, F64))
    f = m - 1
    s = f / (m + 1)
    ln_m = (-s).fma((s * s).fma((s * s).series(lambda n: -2 / (2 * n + 3), 0.03), f), f)  # 2 atanh(s), as 2s = f - sf
    high, rest = in_parts(_LN2 / ln_base, 2)
    result = exponent.fma(high, ln_m.fma(float(1 / ln_base), exponent * rest))
    return result.unless(x.equals(math.inf), x).unless(x.equals(0), -math.inf).unless(x < 0, math.nan)


def log1p(x: Real) -> Real:
    u = x + 1
    lost = ((x - (u - 1)) / u).unless(x.b.or_(u.equals(0), u.equals(math.inf), 1), 0)
    return (log(u) + lost).signed_as(x)


def power(x: Real, y: Real) -> Real:
    b, size = x.b, abs(x)
    result, whole = exp(y * log(size, _LN2), _LN2), y.equals(y.rounded())
    odd = b.all_of(whole, b.not_((y * 0.5).equals((y * 0.5).rounded())))
    result = result.unless(size.equals(1), 1).unless(b.all_of(size.equals(1), x < 0, b.not_(whole)), math.nan)
    result = result.unless(odd, result.signed_as(x)).unless(b.all_of(x < 0, x > -math.inf, b.not_(whole)), math.nan)
    return result.unless(y.equals(0), 1)


def cbrt(x: Real) -> Real:
    root = exp(log(abs(x), _LN2) / 3, _LN2).signed_as(x)
    return (root - (root - x / (root * root)) / 3).unless(root.equals(root * 2), root)


def hypot(x: Real, y: Real) -> Real:
    k = x.b.compute("max", I32, x.split()[1], y.split()[1])
    u, v = (side.scaled(x.b.sub(0, k)) for side in (x, y))
    result = u.fma(u, v * v).sqrt().scaled(k).unless(x.equals(0), abs(y)).unless(y.equals(0), abs(x))
    return result.unless(x.b.or_(abs(x).equals(math.inf), abs(y).equals(math.inf), 1), math.inf)


def sinh(x: Real) -> Real:
    t, half = expm1(abs(x)), exp(abs(x) * 0.5)
    return ((t + t / (t + 1)) * 0.5).unless(abs(x) > 700, half * 0.5 * half).signed_as(x)


def cosh(x: Real) -> Real:
    t, half = exp(abs(x)), exp(abs(x) * 0.5)
    return ((t + 1 / t) * 0.5).unless(abs(x) > 700, half * 0.5 * half)


def tanh(x: Real) -> Real:
    t = expm1(abs(x).clamped(20) * 2)
    return (t / (t + 2)).signed_as(x)


def asinh(x: Real) -> Real:
    a = abs(x)
    return log1p(a + a * a / (1 + a.fma(a, 1).sqrt())).unless(a > 1e9, log(a) + float(_LN2)).signed_as(x)


def acosh(x: Real) -> Real:
    t = x - 1
    return log1p(t + t.fma(t, t * 2).sqrt()).unless(x > 1e9, log(x) + float(_LN2)).unless(x < 1, math.nan)


def atanh(x: Real) -> Real:
    return (log1p(abs(x) * 2 / (1 - abs(x))) * 0.5).signed_as(x)


def _atan_ratio(t: float) -> float:
    root = math.sqrt((t + 1) / 2)
    return math.atan(root) / root


def atan2(y: Real, x: Real) -> Real:
    steep = abs(y) > abs(x)
    low, high = abs(y).unless(steep, abs(x)), abs(x).unless(steep, abs(y))
    q = (low / high).unless(low.equals(high), x.of(1).unless(low.equals(0), 0))
    angle = q * (q * 2).fma(q, -1).fitted(_atan_ratio)
    angle = angle.unless(steep, math.pi / 2 - angle)
    return angle.unless(x.of(1).signed_as(x) < 0, math.pi - angle).signed_as(y)


def _scaled_erfc(t: float) -> float:
    """`erfc(x) * exp(x * x) * (1 + 2 * x)`, which is nearly flat, for the `x` that `erfc` maps to `t`."""
    x = 4 * (t + 1) / (1 + 8 / 26 - t)
    square, rest = in_parts(Fraction(x) ** 2, 2)
    return math.erfc(x) * math.exp(square) * (1 + rest) * (1 + 2 * x)


def erfc(x: Real) -> Real:
    a = abs(x).clamped(28)
    square = a * a
    scaled = (a.fma(1 + 8 / 26, -4) / (a + 4)).fitted(_scaled_erfc) / a.fma(2, 1)
    tail = exp(-square) * scaled.fma((-a).fma(a, square), scaled)
    return tail.unless(x < 0, 2 - tail)


def erf(x: Real) -> Real:
    near = x * (x * x).series(lambda n: (-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1), 1)
    return (1 - erfc(abs(x))).signed_as(x).unless(abs(x) < 1, near)


@cache
def _quarter_turns(largest: int) -> list[int]:
    """For each exponent, how many quarter turns the last bit of such a float is, modulo four, in three parts."""
    words = []
    for exponent in range(_NEAR, largest + 1):
        turns = Fraction(2) ** (exponent - 52) / _PI % 4
        first = Fraction(round(turns * 2**51), 2**51)
        words += [encode(part, F64) for part in (float(first), *in_parts(turns - first, 2))]
    return words


def _far_angle(cx: Lowering, x: Real, largest: int) -> tuple[Operand, Operand]:
    """Every step that does not round is exact. An infinity or a NaN gives a NaN."""
    b, (m, k) = x.b, x.split()
    table = constant_data(b, cx.machine.declarations, f"turns{largest}", _quarter_turns(largest))
    row = b.add(table, b.resize(b.mul(b.sub(b.compute("max", I32, k, _NEAR), _NEAR), 24), U32, 64), 64)
    first, second, third = (
        x.holding(b.emit("load_global", U64, [b.add(row, at, 64)], [64], Access(), kind=Kind.READ)[0])
        for at in (0, 8, 16)
    )
    m *= 2.0**53
    large, small = m * first, m * second
    turns = (large * 0.25).rounded().fma(-4, large) + m.fma(first, -large)
    whole = (turns + small).rounded()
    rest = (turns - whole + small) + m.fma(third, m.fma(second, -small))
    return (rest * (math.pi / 2)).bits, whole.integer()


def _sine_and_cosine(cx: Lowering, x: Real, largest: int) -> tuple[Real, Real]:
    b, k = x.b, (x * (2 / math.pi)).rounded()
    r = x
    for part in in_parts(_PI / 2, 3):
        r = k.fma(-part, r)
    near = r.bits, k.integer()
    bits, quarter = b.branch(abs(x) > 2.0**_NEAR, partial(_far_angle, cx, x, largest), lambda: near, (64, 32), False)
    r = x.holding(bits)
    z = r * r
    sine = (r * z).fma(z.series(lambda n: -((-1) ** n) / math.factorial(2 * n + 3), 0.62), r).unless(x.equals(0), x)
    cosine = z.series(lambda n: (-1) ** n / math.factorial(2 * n), 0.62)
    odd, opposite = (b.compare("ne", U32, b.and_(quarter, bit), 0) for bit in (1, 2))
    sine, cosine = sine.unless(odd, cosine), cosine.unless(odd, -sine)
    return sine.unless(opposite, -sine), cosine.unless(opposite, -cosine)


_ON_REALS: dict[str, Callable[..., Real]] = {
    **{f.__name__: f for f in (exp, expm1, log, log1p, cbrt, hypot, sinh, cosh, tanh, asinh, acosh, atanh)},
    **{f.__name__: f for f in (atan2, erf, erfc)},
    **dict.fromkeys(("pow", "powi"), power),
    "exp2": partial(exp, ln_base=_LN2),
    "exp10": partial(exp, ln_base=_LN10),
    "log2": partial(log, ln_base=_LN2),
    "log10": partial(log, ln_base=_LN10),
    "rsqrt": lambda x: 1 / x.sqrt(),
    "atan": lambda x: atan2(x, x.of(1)),
    "asin": lambda x: atan2(x, ((1 - x) * (1 + x)).sqrt()),
    "acos": lambda x: atan2(((1 - x) * (1 + x)).sqrt(), x),
    "normcdf": lambda x: erfc(x * -math.sqrt(0.5)) * 0.5,
    "saturate": lambda x: x.of(0).unless(x > 0, x.clamped(1)),
}
_ON_ANGLES: dict[str, Callable[[Real, Real], Real]] = {
    "sin": lambda s, c: s,
    "cos": lambda s, c: c,
    "tan": Real.__truediv__,
}
_INTRINSICS = {name: name for name in ("floor", "ceil", "trunc", "rint", "round", "fabs", "copysign", "fma", "sqrt")}
_INTRINSICS |= {"nearbyint": "rint", "brev": "bitreverse", "brevll": "bitreverse", "popc": "ctpop", "popcll": "ctpop"}
_INTRINSICS |= {"fma_rn": "fma", "fmaf_rn": "fma", "fsqrt_rn": "sqrt", "dsqrt_rn": "sqrt"}
_ON_SINGLES = ("exp", "exp2", "exp10", "log", "log2", "log10")  # LLVM has these for float32
_INSTRUCTIONS = {"fmod": "rem", "fdivide": "div", "abs": "abs", "llabs": "abs", "umulhi": "mulhi", "umul64hi": "mulhi"}
_INSTRUCTIONS |= {"mulhi": "mulhi_signed", "mul64hi": "mulhi_signed", "fdiv_rn": "div_rn", "ddiv_rn": "div_rn"}
_INSTRUCTIONS |= {f"{size}{op}_rn": op for size in "fd" for op in ("add", "sub", "mul")}
_CLASSES = {"isnan": 0x3, "isnand": 0x3, "isinf": 0x204, "isinfd": 0x204, "finite": 0x1F8, "isfinited": 0x1F8}
_ALIKE = ("int", "float"), ("uint", "float"), ("longlong", "double")
_SAME_BITS = tuple(name for a, b in _ALIKE for name in (f"{a}_as_{b}", f"{b}_as_{a}"))


@RULES.rule(Extern)
def extern(cx: Lowering, op: Extern) -> None:
    name = op.symbol.removeprefix("__nv_").removeprefix("fast_")
    apply_function(cx, op, name.removesuffix("f") if op.args and op.args[0].dtype is F32 else name)


def apply_function(cx: Lowering, op: Elementwise, name: str) -> None:
    """Lower `op` as the function that C calls `name` for doubles."""
    b, sources, dtype = cx.b, [value.dtype for value in op.operands], op.result.dtype
    if (direct := _direct(b, name, sources[0], dtype) if sources else None) is not None:
        each(cx, op, direct)
        return
    if name not in _ON_REALS | _ON_ANGLES:
        hint = "the common ones are listed in docs/amd.md"
        raise CompileError(f"Headrace has no libdevice function {name!r} for {cx.target.name}", op.location, hint)
    tolerance, largest = (2.0**-55, 1024) if dtype is F64 else (2.0**-34, 128)

    def compute(*args: Operand) -> Operand:
        reals = [Real(b, b.cast(arg, source, F64), tolerance) for arg, source in zip(args, sources, strict=True)]
        if name in _ON_ANGLES:
            return b.cast(_ON_ANGLES[name](*_sine_and_cosine(cx, reals[0], largest)).bits, F64, dtype)
        return b.cast(_ON_REALS[name](*reals).bits, F64, dtype)

    each(cx, op, compute)


def _direct(b: ThreadBuilder, name: str, source: DType, dtype: DType) -> Callable[..., Operand] | None:
    """A function that is an instruction or two of LLVM's."""
    type, whole = type_of(source), integer(source.bits, True)

    def intrinsic(
        stem: str, *args: Operand, returns: str = type, last: tuple[tuple[str, Operand], ...] = ()
    ) -> Operand:
        return call(b, stem.format(overload(type)), returns, *((type, arg) for arg in args), *last)[0]

    if stem := _INTRINSICS.get(name) or (source is F32 and name in _ON_SINGLES and name):
        return lambda *args: b.cast(intrinsic(stem + ".{}", *args), source, dtype)
    if name in _INSTRUCTIONS:
        return lambda *args: b.pure(_INSTRUCTIONS[name], source, args, (source.bits,), "unfused")[0]
    if name in _CLASSES:
        return lambda x: b.select(intrinsic("is.fpclass.{}", x, returns="i1", last=(("i32", _CLASSES[name]),)), 1, 0)
    others: dict[tuple[str, ...], Callable[..., Operand]] = {
        _SAME_BITS: lambda x: x,
        ("signbit", "signbitd"): lambda x: b.select(b.compare("lt", whole, x, 0), 1, 0),
        ("ldexp", "scalbn"): lambda x, n: intrinsic("ldexp.{}.i32", x, last=(("i32", n),)),
        ("clz", "clzll"): lambda x: b.cast(intrinsic("ctlz.{}", x, last=(("i1", 0),)), source, dtype),
        ("llrint", "float2int_rn", "double2int_rn"): lambda x: b.cast(intrinsic("rint.{}", x), source, dtype),
        ("llround",): lambda x: b.cast(intrinsic("round.{}", x), source, dtype),
        ("frcp_rn", "drcp_rn"): lambda x: b.compute("div_rn", source, encode(1, source), x),
    }
    return next((function for names, function in others.items() if name in names), None)
