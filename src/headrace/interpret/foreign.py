"""Calls of the vendor's math library, and inline assembly."""

from __future__ import annotations

import math

import numpy as np

from headrace import ir
from headrace.interpret.arithmetic import elementwise, in_float64
from headrace.interpret.rules import Function, Launch, rule

# By their names in C. Each is defined alike in both libraries, for special values too.
_IN_NUMPY: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "cbrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "hypot")},
    **{name: getattr(np, name) for name in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh", "pow")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "rint", "fabs", "fmod", "copysign")},
    "nearbyint": np.rint,
    "rsqrt": lambda values: 1 / np.sqrt(values),
    "erf": elementwise(math.erf),
    "erfc": elementwise(math.erfc),
}
_SYMBOLS = {f"__nv_{name}{suffix}": function for name, function in _IN_NUMPY.items() for suffix in ("", "f")}


@rule.register
def _extern(op: ir.Extern, launch: Launch) -> Function:
    if op.symbol in _SYMBOLS and op.dtype in (ir.F32, ir.F64):
        return in_float64(_SYMBOLS[op.symbol], op.dtype)
    raise ir.CompileError(f"the interpreter needs libdevice for {op.symbol}", op.location)
