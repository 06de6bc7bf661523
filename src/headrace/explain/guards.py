"""Guards, in the words of the kernel's own parameters."""

from __future__ import annotations

from collections.abc import Sequence

from headrace.explain.report import Check
from headrace.ir.plan import Addressable, Compact, Disjoint, Expression, Guard, LaunchPlan, Within

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "//", "rem": "%"}
_ENDLESS = 1 << 62


def checks(
    plan: LaunchPlan, names: Sequence[str], failed: frozenset[Guard], refused: frozenset[Guard]
) -> tuple[Check, ...]:
    found = [Check(condition, "refused") for condition in sorted(condition_of(guard, names) for guard in refused)]
    found += [Check(condition_of(guard, names), "failed" if guard in failed else "assumed") for guard in plan.guards]
    return tuple(sorted(dict.fromkeys(found), key=lambda check: check.state == "assumed"))


def condition_of(guard: Guard, names: Sequence[str]) -> str:
    match guard:
        case Disjoint(first, second):
            return f"{names[first]} and {names[second]} do not overlap"
        case Compact(param, size):
            return f"the memory of {names[param]} is at most {_number(size)} bytes long"
        case Addressable():
            return "every size and stride is positive, and fits a tensor map"
        case Within(("sub", _, left, right), 0, high) if high >= _ENDLESS:
            return f"{_spell(left, names, outermost=True)} >= {_spell(right, names, outermost=True)}"
        case Within(expression, low, high):
            text = _spell(expression, names, outermost=True)
            if low == high:
                return f"{text} == {_number(low)}"
            if high >= _ENDLESS:
                return f"{text} >= {_number(low)}"
            return f"{_number(low)} <= " * (low > -_ENDLESS) + f"{text} <= {_number(high)}"


def _number(value: int) -> str:
    """Large powers of two, and their neighbours below, are written as such."""
    for size, rest in ((abs(value), ""), (value + 1, " - 1")):
        if size >= 1 << 16 and size.bit_count() == 1:
            return f"{'-' * (value < 0)}2**{size.bit_length() - 1}{rest}"
    return str(value)


def _spell(expression: Expression, names: Sequence[str], outermost: bool = False) -> str:
    match expression:
        case ("param", index):
            return names[index]
        case ("grid", axis):
            return f"num_programs({axis})"
        case ("multiprocessors",):
            return "multiprocessors"
        case ("program", axis):
            return f"program_id({axis})"
        case ("number",):
            return "i"
        case ("each", _, count, operand):
            return f"({_spell(operand, names, True)} for i in range({_spell(count, names, True)}))"
        case ("constant", value):
            return str(value)
        case ("cast", "i64" | "u64", operand):
            return _spell(operand, names, outermost)
        case ("cast", dtype, operand):
            return f"{dtype}({_spell(operand, names, True)})"
        case (kind, _, left, right) if kind in _SYMBOLS:
            text = f"{_spell(left, names)} {_SYMBOLS[kind]} {_spell(right, names)}"
            return text if outermost else f"({text})"
    kind, _, *operands = expression
    function = {"index": "range", "either": "between"}.get(kind, kind)
    return f"{function}({', '.join(_spell(operand, names, True) for operand in operands)})"
