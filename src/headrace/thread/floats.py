"""How floating-point numbers are encoded."""

from __future__ import annotations

import math
from dataclasses import dataclass

from headrace.ir import BF16, E4M3, E4M3_BIAS15, E4M3_FNUZ, E5M2, E5M2_FNUZ, F16, F32, F64, DType


@dataclass(frozen=True)
class Format:
    mantissa: int  # stored bits
    bias: int
    largest: int  # the code of the largest finite number
    nan: int  # a format with no NaN gives its largest number instead
    signed_zero: bool = True  # if not, the code of -0 is the NaN


FORMATS = {
    F64: Format(52, 1023, 0x7FEF_FFFF_FFFF_FFFF, 0x7FF8_0000_0000_0000),
    F32: Format(23, 127, 0x7F7F_FFFF, 0x7FC0_0000),
    F16: Format(10, 15, 0x7BFF, 0x7E00),
    BF16: Format(7, 127, 0x7F7F, 0x7FC0),
    E4M3: Format(3, 7, 0x7E, 0x7F),
    E5M2: Format(2, 15, 0x7B, 0x7F),
    E4M3_FNUZ: Format(3, 8, 0x7F, 0x80, signed_zero=False),
    E5M2_FNUZ: Format(2, 16, 0x7F, 0x80, signed_zero=False),
    E4M3_BIAS15: Format(3, 15, 0x7F, 0x7F),
}


def encode(value: float, dtype: DType) -> int:
    """The bits of the nearest number of this type. Too large a number becomes infinity, but 8-bit floats saturate."""
    form = FORMATS[dtype]
    if math.isnan(value):
        return form.nan
    code = form.largest + (dtype.bits > 8)
    if math.isfinite(value):
        exponent = max(math.frexp(value)[1] - 1, 1 - form.bias) if value else 1 - form.bias
        significand = round(math.ldexp(abs(value), form.mantissa - exponent))
        code = min(code, ((exponent + form.bias - 1) << form.mantissa) + significand)
    negative = math.copysign(1, value) < 0 and (code > 0 or form.signed_zero)
    return code | negative << (dtype.bits - 1)
