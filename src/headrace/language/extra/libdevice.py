"""NVIDIA's math library. Each function takes exactly the types listed here: nothing is converted implicitly."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from headrace.language import _dtypes as types
from headrace.language._elementwise import Overloads, call_extern
from headrace.language._tensor import convert, tensor
from headrace.language._trace import primitive

_TYPES = {
    "f": types.float32, "d": types.float64,
    "i": types.int32, "u": types.uint32, "l": types.int64, "U": types.uint64,
}  # fmt: skip
_PREDICATES = "isnan", "isinf", "finitef", "isfinited"  # C gives their answers as integers

# Functions with a double form and, ending in "f", a float form. In a signature, "x" is that type.
_REAL = {
    "x:x": """acos acosh asin asinh atan atanh cbrt ceil cos cosh cospi cyl_bessel_i0 cyl_bessel_i1 erf erfc erfcinv
        erfcx erfinv exp exp10 exp2 expm1 floor j0 j1 lgamma log log10 log1p log2 logb nearbyint normcdf normcdfinv
        rcbrt rint round rsqrt sin sinh sinpi sqrt tan tanh tgamma trunc y0 y1""",
    "xx:x": "atan2 copysign fdim fmod hypot nextafter pow remainder rhypot",
    "xxx:x": "fma norm3d rnorm3d",
    "xxxx:x": "norm4d rnorm4d",
    "xi:x": "ldexp scalbn",
    "ix:x": "jn yn",
    "x:i": "ilogb",
    "x:l": "llrint llround",
}

# Each remaining overload is "signature=symbol", or just the signature if the symbol is the function's name.
_OTHERS = {
    "abs": "i:i l:l=llabs f:f=fabsf d:d=fabs",
    "brev": "i:i l:l=brevll",
    "byte_perm": "iii:i",
    "clz": "i:i l:i=clzll",
    "ffs": "i:i l:i=ffsll",
    "popc": "i:i l:i=popcll",
    "hadd": "ii:i uu:u=uhadd",
    "rhadd": "ii:i uu:u=urhadd",
    "mul24": "ii:i uu:u=umul24",
    "mulhi": "ii:i uu:u=umulhi ll:l=mul64hi UU:U=umul64hi",
    "sad": "iiu:i uuu:u=usad",
    "pow": "fi:f=powif di:d=powi",
    "isnan": "f:i=isnanf d:i=isnand",
    "isinf": "f:i=isinff d:i=isinfd",
    "signbit": "f:i=signbitf d:i=signbitd",
    "finitef": "f:i",
    "isfinited": "d:i",
    "rcp64h": "d:d",
    "rsqrt_rn": "f:f=frsqrt_rn",
    "saturatef": "f:f",
    "fast_dividef": "ff:f=fast_fdividef",
    "fast_powf": "ff:f",
    **{f"fast_{name}f": "f:f" for name in ("sin", "cos", "tan", "tanh", "exp", "exp10", "log", "log2", "log10")},
    "int2double_rn": "i:d",
    "uint2double_rn": "u:d",
    "hiloint2double": "ii:d",
    "double2hiint": "d:i",
    "double2loint": "d:i",
    "int_as_float": "i:f",
    "uint_as_float": "u:f",
    "float_as_int": "f:i",
    "float_as_uint": "f:i",
    "longlong_as_double": "l:d",
    "double_as_longlong": "d:l",
}

# These come in four rounding modes. As in Triton, a conversion to an unsigned type gives a signed one.
_ROUNDED = {
    **{name: f"ff:f=f{name} dd:d=d{name}" for name in ("add", "sub", "mul", "div")},
    **{name: f"f:f=f{name} d:d=d{name}" for name in ("rcp", "sqrt")},
    "fma": "fff:f=fmaf ddd:d",
    "double2float": "d:f",
    **{f"{real}2{whole}": f"{real[0]}:i" for real in ("float", "double") for whole in ("int", "uint")},
    **{f"{real}2{whole}": f"{real[0]}:l" for real in ("float", "double") for whole in ("ll", "ull")},
    **{f"{whole}2float": f"{code}:f" for whole, code in (("int", "i"), ("uint", "u"), ("ll", "l"), ("ull", "U"))},
    "ll2double": "l:d",
    "ull2double": "U:d",
}


def _listed() -> Iterator[tuple[str, str, str]]:
    """The name, signature and symbol of every overload."""
    for signature, names in _REAL.items():
        for name in names.split():
            yield name, signature.replace("x", "f"), name + "f"
            yield name, signature.replace("x", "d"), name
    for table, suffixes in ((_OTHERS, [""]), (_ROUNDED, ["_rn", "_rz", "_rd", "_ru"])):
        for name, forms in table.items():
            for signature, _, symbol in (form.partition("=") for form in forms.split()):
                yield from ((name + suffix, signature, (symbol or name) + suffix) for suffix in suffixes)


def _function(name: str, overloads: Overloads) -> Any:
    def function(*args: Any) -> tensor:
        result = call_extern(f"libdevice.{name}", args, overloads)
        return convert(result, types.int1) if name in _PREDICATES else result

    function.__name__, function.__qualname__ = name, f"libdevice.{name}"
    function.__doc__ = " or ".join(symbol for symbol, _ in overloads.values())
    return primitive(function)


def _functions() -> dict[str, Any]:
    overloads: dict[str, dict[Any, Any]] = {}
    for name, signature, symbol in _listed():
        takes, gives = signature.split(":")
        overloads.setdefault(name, {})[tuple(_TYPES[code] for code in takes)] = f"__nv_{symbol}", _TYPES[gives]
    return {name: _function(name, table) for name, table in overloads.items()}


_FUNCTIONS = _functions()
__all__ = list(_FUNCTIONS)
globals().update(_FUNCTIONS)
