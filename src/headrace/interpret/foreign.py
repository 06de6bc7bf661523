"""Calls of the vendor's math library, and inline assembly."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from headrace import ir, simulate
from headrace.interpret.arithmetic import elementwise, in_float64
from headrace.interpret.numbers import bits, convert, held_as
from headrace.interpret.rules import Array, Function, Launch, packs, rule
from headrace.simulate.errors import SimulationError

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


_VISIBLE_FUNCTION = re.compile(r"\.visible\s+\.func\s*\([^)]*\)\s*(\w+)")
_REGISTER_BYTES = {"b": 1, "c": 2, "h": 2, "r": 4, "f": 4}


@rule.register
def _extern(op: ir.Extern, launch: Launch) -> Function:
    sources = tuple(arg.dtype for arg in op.args)
    if op.symbol in _SYMBOLS and {op.dtype, *sources} in ({ir.F32}, {ir.F64}):
        return in_float64(_SYMBOLS[op.symbol], op.dtype)
    if launch.library is None:
        raise ir.CompileError(f"the interpreter was given no library in which to find {op.symbol}", op.location)
    try:
        ptx = launch.library(op.symbol, sources, op.dtype)
    except ir.CompileError as error:
        raise ir.CompileError(error.message, op.location, error.hint) from None
    name, returned = _VISIBLE_FUNCTION.findall(ptx)[-1], _promoted(op.dtype)

    def call(*args: Array) -> Array:
        passed = [_converted(arg, dtype, _promoted(dtype)) for arg, dtype in zip(args, sources, strict=True)]
        with _blaming(op.symbol):
            result = simulate.evaluate_function(ptx, name, passed)
        return _converted(result.view(held_as(returned)), returned, op.dtype)

    return call


def _promoted(dtype: ir.DType) -> ir.DType:
    """Nothing narrower than 32 bits is passed to a function."""
    return dtype if dtype.bits >= 32 else ir.F32 if dtype.is_float else ir.I32


def _converted(values: Array, source: ir.DType, target: ir.DType) -> Array:
    return values if source is target else convert(values, source, target)


@rule.register
def _inline_asm(op: ir.InlineAsm, launch: Launch) -> Function:
    named = [part for part in map(str.strip, op.constraints.split(",")) if part and not part.startswith("~")]
    outputs = [part.lstrip("=&") for part in named if part.startswith("=")]
    inputs = [part for part in named if not part.startswith("=")]
    for what, letters, dtypes in ("outputs", outputs, op.dtypes), ("inputs", inputs, [arg.dtype for arg in op.args]):
        if len(letters) != (needed := sum(-(-op.pack // _sharing(dtype, op.pack)) for dtype in dtypes)):
            message = f"inline assembly with pack={op.pack} has {needed} {what}, but {op.constraints!r} names"
            raise ir.CompileError(f"{message} {len(letters)}", op.location)

    def run(*args: Array) -> Array:
        shape = np.broadcast_shapes(*(value.shape for value in (*op.args, *args)))
        words = [
            word
            for arg, value in zip(args, op.args, strict=True)
            for word in _packed(packs(np.broadcast_to(arg, shape), op.pack), value.dtype)
        ]
        registers = [_fitted(word, letter) for word, letter in zip(words, inputs, strict=True)]
        with _blaming("inline assembly"):
            made = iter(simulate.evaluate_asm(op.text, op.constraints, registers, launch.memory.allocations))
        launch.memory.version += not op.pure
        results = [np.resize(_unpacked(made, dtype, op.pack), shape) for dtype in op.dtypes]
        return results[0] if len(results) == 1 else results

    return run


def _sharing(dtype: ir.DType, pack: int) -> int:
    """How many elements of a pack a register has room for."""
    return min(1 << (pack - 1).bit_length(), 32 // dtype.bits) if 1 < dtype.bits < 32 else 1


def _packed(rows: np.ndarray, dtype: ir.DType) -> np.ndarray:
    """From a row for each pack to a row for each register."""
    sharing = _sharing(dtype, rows.shape[1])
    return np.pad(bits(rows), [(0, 0), (0, -rows.shape[1] % sharing)]).view(f"u{sharing * dtype.itemsize}").T


def _unpacked(registers: Iterator[np.ndarray], dtype: ir.DType, pack: int) -> np.ndarray:
    sharing = _sharing(dtype, pack)
    words = np.stack([next(registers).astype(f"u{sharing * dtype.itemsize}") for _ in range(0, pack, sharing)], axis=1)
    return (words & 1 if dtype is ir.I1 else words).view(held_as(dtype))[:, :pack]


def _fitted(word: np.ndarray, letter: str) -> np.ndarray:
    """A register that is too narrow for its operand takes the low bits."""
    return word & 1 != 0 if letter == "b" else word.astype(f"u{min(word.itemsize, _REGISTER_BYTES.get(letter, 8))}")


@contextmanager
def _blaming(culprit: str) -> Iterator[None]:
    try:
        yield
    except SimulationError as error:
        error.message = f"fails in {culprit}: {error.message}"
        raise
