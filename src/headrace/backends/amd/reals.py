"""Float64 arithmetic in ordinary notation, and the polynomials that the math functions are made of."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from itertools import count, takewhile

from headrace.backends.amd.intrinsics import call
from headrace.ir import F64, I32
from headrace.thread import Operand, ThreadBuilder
from headrace.thread.floats import encode

_NODES = 128


@dataclass(frozen=True, eq=False)
class Real:
    """A float64 in a register. Each operation rounds once. A series in it is cut off below `tolerance`."""

    b: ThreadBuilder
    bits: Operand
    tolerance: float

    def of(self, value: Number) -> Real:
        return value if isinstance(value, Real) else self.holding(encode(value, F64))

    def holding(self, bits: Operand) -> Real:
        return replace(self, bits=bits)

    def _compute(self, op: str, *operands: Number) -> Real:
        args = tuple(self.of(operand).bits for operand in operands)
        return self.holding(self.b.pure(op, F64, args, (64,), "unfused")[0])

    def __add__(self, other: Number) -> Real:
        return self._compute("add", self, other)

    def __sub__(self, other: Number) -> Real:
        return self._compute("sub", self, other)

    def __rsub__(self, other: Number) -> Real:
        return self._compute("sub", other, self)

    def __mul__(self, other: Number) -> Real:
        return self._compute("mul", self, other)

    def __truediv__(self, other: Number) -> Real:
        return self._compute("div_rn", self, other)

    def __rtruediv__(self, other: Number) -> Real:
        return self._compute("div_rn", other, self)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Real:
        return self._compute("sub", -0.0, self)

    def __abs__(self) -> Real:
        return self._compute("abs", self)

    def __lt__(self, other: Number) -> Operand:
        return self.b.compare("lt", F64, self.bits, self.of(other).bits)

    def __gt__(self, other: Number) -> Operand:
        return self.of(other) < self

    def equals(self, other: Number) -> Operand:
        return self.b.compare("eq", F64, self.bits, self.of(other).bits)

    def fma(self, factor: Number, addend: Number) -> Real:
        return self._compute("fma", self, factor, addend)

    def sqrt(self) -> Real:
        return self._compute("sqrt_rn", self)

    def unless(self, condition: Operand, other: Number) -> Real:
        return self.holding(self.b.select(condition, self.of(other).bits, self.bits, 64))

    def clamped(self, limit: float) -> Real:
        """A NaN stays one."""
        return self.unless(abs(self) > limit, self.of(limit).signed_as(self))

    def signed_as(self, other: Real) -> Real:
        return self.holding(call(self.b, "copysign.f64", "double", ("double", self.bits), ("double", other.bits))[0])

    def rounded(self) -> Real:
        return self.holding(call(self.b, "rint.f64", "double", ("double", self.bits))[0])

    def integer(self) -> Operand:
        return self.b.cast(self.bits, F64, I32)

    def scaled(self, exponent: Operand) -> Real:
        return self.holding(call(self.b, "ldexp.f64.i32", "double", ("double", self.bits), ("i32", exponent))[0])

    def split(self) -> tuple[Real, Operand]:
        """As C's frexp."""
        (mantissa,) = call(self.b, "amdgcn.frexp.mant.f64", "double", ("double", self.bits))
        return self.holding(mantissa), call(self.b, "amdgcn.frexp.exp.i32.f64", "i32", ("double", self.bits))[0]

    def polynomial(self, coefficients: Sequence[float]) -> Real:
        total = self.of(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = total.fma(self, coefficient)
        return total

    def series(self, coefficient: Callable[[int], float], radius: float) -> Real:
        """The sum of `coefficient(n) * self ** n`, where `self` is no larger than `radius`."""
        terms = takewhile(lambda n: abs(coefficient(n)) * radius**n > self.tolerance, count())
        return self.polynomial(list(map(coefficient, terms)))

    def fitted(self, function: Callable[[float], float]) -> Real:
        """A smooth function of -1 to 1, by its Chebyshev series."""
        return self.polynomial(_fit(function, self.tolerance))


Number = Real | float


@cache
def _fit(function: Callable[[float], float], tolerance: float) -> list[float]:
    from numpy.polynomial import chebyshev

    cosines = [math.sin(math.pi * (abs(step - 2 * _NODES) - _NODES) / (2 * _NODES)) for step in range(4 * _NODES)]
    samples = {step: function(cosines[step]) for step in range(1, 2 * _NODES, 2)}
    sums = (math.fsum(value * cosines[n * step % len(cosines)] for step, value in samples.items()) for n in range(28))
    terms = [total * (2 if n else 1) / _NODES for n, total in enumerate(sums)]  # NumPy's own are a digit worse
    length = next((n for n in range(2, 26) if max(map(abs, terms[n : n + 2])) < tolerance), 26)
    return chebyshev.cheb2poly(terms[:length]).tolist()


def in_parts(value: Fraction, parts: int) -> list[float]:
    """Floats of falling size whose sum is `value`, more precisely than any one could be."""
    return [float(value), *in_parts(value - Fraction(float(value)), parts - 1)] if parts else []


@cache
def arctangent_of_inverse(n: int, sign: int = -1) -> Fraction:
    """atan(1 / n), or with a `sign` of 1 atanh(1 / n), to 1,200 bits."""
    one = 1 << 1216
    terms = takewhile(bool, (one // (n ** (2 * k + 1) * (2 * k + 1)) for k in count()))
    return Fraction(sum(term * sign**k for k, term in enumerate(terms)), one)
