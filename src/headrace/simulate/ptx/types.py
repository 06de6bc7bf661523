"""PTX's types, and how NumPy holds a value of each."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..engine import floats


@dataclass(frozen=True, eq=False)
class Type:
    name: str
    size: int
    """In bytes; zero for a predicate."""
    dtype: np.dtype
    """Packed types, and floating-point types that NumPy lacks or is slow at, are held as unsigned integers."""
    float_format: floats.Format | None = None
    packed: bool = False

    @property
    def bits(self) -> int:
        return 8 * self.size

    @property
    def signed(self) -> bool:
        return self.name[0] == "s"

    @property
    def format(self) -> floats.Format:
        assert self.float_format
        return self.float_format


def raw(size: int) -> np.dtype:
    """The type of the bits of a register."""
    return np.dtype(bool if size == 0 else f"u{size}" if size <= 8 else f"V{size}")


def _all_types() -> list[Type]:
    types = [Type("pred", 0, raw(0)), Type("b128", 16, raw(16)), Type("tf32", 4, raw(4), floats.TF32)]
    for size in (1, 2, 4, 8):
        types += [Type(f"{letter}{8 * size}", size, raw(size)) for letter in "bu"]
        types.append(Type(f"s{8 * size}", size, np.dtype(f"i{size}")))
    types += [Type(name, 4, raw(4), packed=True) for name in ("u16x2", "s16x2")]
    types += [Type("f32", 4, floats.F32.dtype, floats.F32), Type("f64", 8, floats.F64.dtype, floats.F64)]
    types.append(Type("f32x2", 8, raw(8), floats.F32, packed=True))
    for name, narrow in {"f16": floats.F16, "bf16": floats.BF16, "e4m3": floats.E4M3, "e5m2": floats.E5M2}.items():
        size = narrow.dtype.itemsize
        types += [Type(name, size, raw(size), narrow), Type(f"{name}x2", 2 * size, raw(2 * size), narrow, packed=True)]
    return types


TYPES = {kind.name: kind for kind in _all_types()}
PRED, U16, U32, S32, U64, F32, F64 = (TYPES[name] for name in ("pred", "u16", "u32", "s32", "u64", "f32", "f64"))

# Families of types, as instructions name those that they accept.
BITS = ("b16", "b32", "b64")
INTEGERS = ("u16", "u32", "u64", "s16", "s32", "s64")
FLOATS = ("f32", "f64")
HALVES = ("f16", "f16x2", "bf16", "bf16x2")
BYTES = ("b8", "u8", "s8")


def integer_type(size: int, signed: bool = False) -> Type:
    return TYPES[f"{'s' if signed else 'u'}{8 * size}"]
