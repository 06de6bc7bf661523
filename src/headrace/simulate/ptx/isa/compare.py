"""Comparisons and selections."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..instruction import Formula, Instruction, handles
from ..syntax import Malformed
from ..types import BITS, F32, FLOATS, HALVES, INTEGERS, PRED, Type, integer_type

Vector = np.ndarray
Binary = Callable[[Vector, Vector], Vector]
_ORDERINGS: dict[str, Binary] = {
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNSIGNED = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_FLOAT_TESTS: dict[str, Binary] = {
    **_ORDERINGS,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_CLASSES: dict[str, Callable[[Vector], Vector]] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: a == a,
    "notanumber": np.isnan,
    "normal": lambda a: np.isfinite(a) & ((np.abs(a) >= np.finfo(a.dtype).tiny) | (a == 0)),
    "subnormal": lambda a: (np.abs(a) < np.finfo(a.dtype).tiny) & (a != 0),
}
_COMPARABLE = (*INTEGERS, *BITS, *FLOATS, *HALVES)


def _test(instruction: Instruction, kind: Type) -> Binary:
    """For a packed type, the results of the two halves alternate."""
    if not kind.float_format:
        name = instruction.choice(*_ORDERINGS, "ne", *(() if kind.signed else _UNSIGNED))
        return np.not_equal if name == "ne" else _ORDERINGS[_UNSIGNED.get(name, name)]
    test, form = _FLOAT_TESTS[instruction.choice(*_FLOAT_TESTS)], kind.format
    if instruction.flag("ftz"):
        return lambda a, b: test(form.flush(form.widen(a)), form.flush(form.widen(b)))
    return test if kind.name in FLOATS else lambda a, b: test(form.widen(a), form.widen(b))


def _combiner(instruction: Instruction) -> Binary | None:
    name = instruction.option("and", "or", "xor")
    return getattr(np, f"logical_{name}") if name else None


@handles("setp")
def _set_predicate(instruction: Instruction) -> Formula:
    kind = instruction.type(*_COMPARABLE)
    test, combine = _test(instruction, kind), _combiner(instruction)
    sources = (kind, kind, PRED) if combine else (kind, kind)
    if "|" not in instruction.expect(1 + len(sources))[0]:
        if kind.packed:
            raise Malformed("a comparison of pairs gives two predicates")
        return Formula((lambda a, b, c: combine(test(a, b), c)) if combine else test, PRED, sources)

    def both(a: Vector, b: Vector, *c: Vector) -> list[Vector]:
        holds = test(a, b)
        results = [holds[::2].copy(), holds[1::2].copy()] if kind.packed else [holds, ~holds]
        return [combine(result, c[0]) for result in results] if combine else results

    return Formula(both, (PRED, PRED), sources)


@handles("set")
def _set(instruction: Instruction) -> Formula:
    result, kind = instruction.type("u16", "s16", "u32", "s32", "f32", *HALVES), instruction.type(*_COMPARABLE)
    test, combine, parts = _test(instruction, kind), _combiner(instruction), 2 if kind.packed else 1
    if (kind.packed and result.size != 4) or (result.packed and not kind.packed):
        raise Malformed(f"set cannot make .{result.name} from .{kind.name}")
    part = integer_type(result.size // parts).dtype
    true = result.format.narrow(np.ones(1)).view(part)[:1] if result.float_format else ~np.zeros(1, part)

    def function(a: Vector, b: Vector, *c: Vector) -> Vector:
        holds = combine(test(a, b), c[0].repeat(parts)) if combine else test(a, b)
        return (holds * true).view(result.dtype)

    return Formula(function, result, (kind, kind, PRED) if combine else (kind, kind))


@handles("selp")
def _select(instruction: Instruction) -> Formula:
    kind = instruction.type(*BITS, *INTEGERS, *FLOATS)
    return Formula(lambda a, b, condition: np.where(condition, a, b), kind, (kind, kind, PRED))


@handles("slct")
def _select_by_sign(instruction: Instruction) -> Formula:
    kind, chooser = instruction.type(*BITS, *INTEGERS, *FLOATS), instruction.type("s32", "f32")
    flush = F32.format.flush if chooser is F32 and instruction.flag("ftz") else np.positive
    return Formula(lambda a, b, c: np.where(flush(c) >= 0, a, b), kind, (kind, kind, chooser))


@handles("testp")
def _classify(instruction: Instruction) -> Formula:
    return Formula(_CLASSES[instruction.choice(*_CLASSES)], PRED, (instruction.type(*FLOATS),))
