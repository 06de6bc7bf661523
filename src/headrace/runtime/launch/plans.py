"""The parts of a launch plan that follow from the arguments' values. A warm launch pays one lookup for each."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import gcd
from typing import Any, Generic, TypeVar

from headrace import ir
from headrace.ir.intervals import bounds, combine, limits
from headrace.ir.plan import Expression, TensorMap, Within, on_gpu_with
from headrace.runtime.arguments.descriptor import ALIGNMENT
from headrace.runtime.devices.cuda_abi import TENSOR_MAP_BYTES
from headrace.runtime.errors import BrokenRule
from headrace.runtime.launch.generated import define

T = TypeVar("T")
_Bounds = tuple[Sequence[int], Sequence[int]]  # the least value of each expression, and the greatest

Encoder = Callable[[int, int, Sequence[int], Sequence[int], Sequence[int], int, bool], bytes]
"""As `Device.encode_tensor_map`."""

# CUtensorMapDataType. A type matters only to reductions and NaN padding, so the others go as unsigned integers.
_DATA_TYPES = {"i32": 3, "i64": 5, "fp16": 6, "fp32": 7, "fp64": 8, "bf16": 9}
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle
_MAX_ADDRESS = 1 << 56
_MAX_EXTENT, _MAX_PITCH, _MAX_BOX = 1 << 32, (1 << 40) - 1, 256
_REMEMBERED = 1024
_INFIX = {"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "min": "min({}, {})", "max": "max({}, {})"}
_FORMULAS = {**_INFIX, "div": "quotient({}, {})", "rem": "remainder({}, {})", "cast": "{}"}


def inputs(expression: Expression) -> Iterator[tuple[str, int]]:
    """The parameters and axes of the grid that an expression depends on."""
    if expression[0] in ("param", "grid", "program"):
        yield "param" if expression[0] == "param" else "grid", expression[1]
    for operand in expression[2:]:
        yield from inputs(operand)


def _quotient(left: int, right: int) -> int:
    return left // right if (left < 0) == (right < 0) else -(-left // right)


def _remainder(left: int, right: int) -> int:
    return left - _quotient(left, right) * right


class _Evaluator:
    """Straight-line Python for the bounds of expressions. A part that they have in common is worked out once.

    A part with one value in a launch is an integer, and any other is an interval.
    """

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._known: dict[Expression, tuple[str, bool]] = {}
        self._scope: dict[str, Any] = {"quotient": _quotient, "remainder": _remainder, "combine": combine}

    def function(self, parameters: Sequence[str], expressions: Sequence[Expression]) -> Callable[..., _Bounds]:
        parts = [self._part(expression) for expression in expressions]
        lows, highs = (", ".join(text if exact else f"{text}[{end}]" for text, exact in parts) for end in (0, 1))
        return define("bounds", parameters, [*self._lines, f"return [{lows}], [{highs}]"], self._scope)

    def _part(self, expression: Expression) -> tuple[str, bool]:
        """Its text, and whether it has one value."""
        match expression:
            case ("constant", value):
                return f"({value:d})", True
            case ("param" | "grid" as kind, index):
                return f"{kind}{index:d}", True
            case ("program", axis):
                return f"(0, grid{axis:d} - 1)", False
            case ("each", *_):
                return self._tried(expression), False
        if expression not in self._known:
            kind, dtype, parts = expression[0], ir.dtype_named(expression[1]), list(map(self._part, expression[2:]))
            name, is_exact = f"v{len(self._lines)}", kind in _FORMULAS and all(exact for _, exact in parts)
            if is_exact:
                (least, most), value = limits(dtype), _FORMULAS[kind].format(*(text for text, _ in parts))
                self._lines.append(f"{name} = (({value}) - {least} & {most - least}) + {least}")
            else:
                self._scope[f"type_{name}"] = dtype
                intervals = ", ".join(f"({text}, {text})" if exact else text for text, exact in parts)
                self._lines.append(f"{name} = combine({kind!r}, type_{name}, {intervals})")
            self._known[expression] = name, is_exact
        return self._known[expression]

    def _tried(self, expression: Expression) -> str:
        name, leaves = f"v{len(self._lines)}", sorted(set(inputs(expression)))
        self._scope[f"try_{name}"] = partial(bounds, expression)
        params, grid = (
            ", ".join(f"{index:d}: {kind}{index:d}" for kind, index in leaves if kind == wanted)
            for wanted in ("param", "grid")
        )
        self._lines.append(f"{name} = try_{name}({{{params}}}, {{{grid}}})")
        return name


class Memo(dict[tuple[Any, ...], T], Generic[T]):
    """Something that is worked out from the bounds of expressions, for each tuple of values of their `inputs`.

    Programs keep allocating tensors and changing their sizes, so misses are common, and must be cheap too.
    """

    def __init__(self, expressions: Sequence[Expression]) -> None:
        self._expressions = expressions
        self.inputs = sorted({leaf for expression in expressions for leaf in inputs(expression)})
        self._evaluate = _Evaluator().function([f"{kind}{index:d}" for kind, index in self.inputs], expressions)

    def __missing__(self, values: tuple[Any, ...]) -> T:
        if len(self) >= _REMEMBERED:
            self.clear()
        values = tuple(map(operator.index, values))  # a grid may hold a tensor, which can change in place
        result = self[values] = self.work_out(*self._bounds(*values))
        return result

    def _bounds(self, *values: int) -> _Bounds:
        try:
            return self._evaluate(*values)
        except ZeroDivisionError:  # on a path that may not be taken: the quotient could be anything
            pass
        known: dict[str, Any] = {"param": {}, "grid": {}}
        for (kind, index), value in zip(self.inputs, values, strict=True):
            known[kind][index] = value
        intervals = [bounds(expression, known["param"], known["grid"]) for expression in self._expressions]
        return [low for low, _ in intervals], [high for _, high in intervals]

    def work_out(self, lows: Sequence[int], highs: Sequence[int]) -> T:
        raise NotImplementedError


class Verdicts(Memo[tuple[bool, ...]]):
    """Whether each of some guards holds."""

    def __init__(self, guards: Sequence[Within], multiprocessors: int) -> None:
        super().__init__([on_gpu_with(multiprocessors, guard.expression) for guard in guards])
        self.guards = guards

    def work_out(self, lows: Sequence[int], highs: Sequence[int]) -> tuple[bool, ...]:
        found = zip(self.guards, lows, highs, strict=True)
        return tuple([guard.low <= low and high <= guard.high for guard, low, high in found])


class EncodedMaps(Memo[bytes | None]):
    """One tensor map. If the plan is `guarded` by Addressable, None stands for one that cannot be encoded."""

    def __init__(self, kernel: str, tensor_map: TensorMap, encode: Encoder, guarded: bool) -> None:
        super().__init__([tensor_map.base, *tensor_map.extents, *tensor_map.strides])
        self._kernel, self._map, self._encode, self._guarded = kernel, tensor_map, encode, guarded
        self._itemsize = ir.dtype_named(tensor_map.dtype).itemsize
        self._dtype = _DATA_TYPES.get(tensor_map.dtype, _UNSIGNED_TYPES[self._itemsize])
        self._format = _SWIZZLES[tensor_map.swizzle], tensor_map.pad_nan

    def work_out(self, lows: Sequence[int], highs: Sequence[int]) -> bytes | None:
        plan, rank = self._map, len(self._map.box)
        base, extents = lows[0], lows[1 : rank + 1]
        pitches = [stride * self._itemsize for stride in lows[rank + 1 : -1]]
        narrowest, widest = (min(pitches), max(pitches)) if pitches else (1, 1)
        fits = min(extents) > 0 and max(extents) <= _MAX_EXTENT and narrowest >= 0 and widest <= _MAX_PITCH
        excused = plan.conditional and gcd(base, *pitches) % ALIGNMENT
        if self._guarded and (excused or not (fits and 0 < base < _MAX_ADDRESS and narrowest)):
            return None
        if base % ALIGNMENT:
            rule = f"base must be 16-byte aligned, but its address is {base:#x}"
        elif gcd(*pitches) % ALIGNMENT:
            rule = f"strides must be 16-byte aligned, but in bytes they are {pitches}"
        elif lows[-1] != 1:
            rule = f"the last dimension must be contiguous, but its stride is {lows[-1]}"
        elif max(plan.box) > _MAX_BOX:
            rule = f"no side of a box may exceed {_MAX_BOX}, but it is {list(plan.box)}"
        elif not fits:
            rule = f"extents {extents} must be from 1 to 2**32, and strides {pitches} from 0 to 2**40 bytes"
        else:
            box = [(extents[i] - 1) % side + 1 if i == plan.edge_axis else side for i, side in enumerate(plan.box)]
            return self._encode(self._dtype, base, extents[::-1], pitches[::-1], box[::-1], *self._format)
        if plan.inferred:  # a guard of its own fails, so this is never launched
            return bytes(TENSOR_MAP_BYTES)
        raise BrokenRule(f"{self._kernel}: the descriptor of {plan.name}: {rule}")
