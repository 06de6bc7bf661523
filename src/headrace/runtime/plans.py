"""The parts of a launch plan that follow from the arguments' values. A warm launch pays one lookup for each."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from headrace import ir
from headrace.ir.intervals import Interval, bounds
from headrace.ir.plan import Expression, TensorMap, Within
from headrace.runtime.descriptor import ALIGNMENT
from headrace.runtime.errors import BrokenRule

T = TypeVar("T")

Encoder = Callable[[int, int, Sequence[int], Sequence[int], Sequence[int], int, bool], bytes]
"""As `cuda.Device.encode_tensor_map`."""

# CUtensorMapDataType. A type matters only to reductions and NaN padding, so the others go as unsigned integers.
_DATA_TYPES = {"i32": 3, "i64": 5, "fp16": 6, "fp32": 7, "fp64": 8, "bf16": 9}
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle
_MAX_EXTENT, _MAX_PITCH, _MAX_BOX = 1 << 32, (1 << 40) - 1, 256
_REMEMBERED = 1024


def _inputs(expression: Expression) -> Iterator[tuple[str, int]]:
    if expression[0] in ("param", "grid", "program"):
        yield "param" if expression[0] == "param" else "grid", expression[1]
    for operand in expression[2:]:
        yield from _inputs(operand)


class Memo(dict[tuple[Any, ...], T], Generic[T]):
    """Something that is worked out from expressions, for each tuple of values of their `inputs`."""

    def __init__(self, expressions: Iterable[Expression]) -> None:
        self.inputs = sorted({leaf for expression in expressions for leaf in _inputs(expression)})

    def __missing__(self, values: tuple[Any, ...]) -> T:
        known: dict[str, Any] = {"param": {}, "grid": {}}
        for (kind, index), value in zip(self.inputs, values, strict=True):
            known[kind][index] = operator.index(value)
        if len(self) >= _REMEMBERED:
            self.clear()
        result = self[values] = self.work_out(lambda expression: bounds(expression, known["param"], known["grid"]))
        return result

    def work_out(self, interval: Callable[[Expression], Interval]) -> T:
        raise NotImplementedError


class Verdicts(Memo[tuple[bool, ...]]):
    """Whether each of some guards holds."""

    def __init__(self, guards: Sequence[Within]) -> None:
        super().__init__(guard.expression for guard in guards)
        self._guards = guards

    def work_out(self, interval: Callable[[Expression], Interval]) -> tuple[bool, ...]:
        found = ((guard, *interval(guard.expression)) for guard in self._guards)
        return tuple(guard.low <= low and high <= guard.high for guard, low, high in found)


class EncodedMaps(Memo[bytes | None]):
    """One tensor map. If the plan is `guarded` by Addressable, None stands for one that cannot be encoded."""

    def __init__(self, kernel: str, tensor_map: TensorMap, encode: Encoder, guarded: bool) -> None:
        super().__init__([tensor_map.base, *tensor_map.extents, *tensor_map.strides])
        self._kernel, self._map, self._encode, self._guarded = kernel, tensor_map, encode, guarded

    def work_out(self, interval: Callable[[Expression], Interval]) -> bytes | None:
        plan, itemsize = self._map, ir.dtype_named(self._map.dtype).itemsize
        base, _ = interval(plan.base)
        extents = [interval(extent)[0] for extent in plan.extents]
        *pitches, last = (interval(stride)[0] * itemsize for stride in plan.strides)
        fits = all(0 < n <= _MAX_EXTENT for n in extents) and all(0 <= pitch <= _MAX_PITCH for pitch in pitches)
        if self._guarded and not (fits and base and all(pitches)):
            return None
        self._require(base % ALIGNMENT == 0, f"base must be 16-byte aligned, but its address is {base:#x}")
        self._require(last == itemsize, f"the last dimension must be contiguous, but its stride is {last} bytes")
        aligned = all(pitch % ALIGNMENT == 0 for pitch in pitches)
        self._require(aligned, f"strides must be 16-byte aligned, but in bytes they are {pitches}")
        self._require(max(plan.box) <= _MAX_BOX, f"no side of a box may exceed {_MAX_BOX}, but it is {list(plan.box)}")
        self._require(fits, f"extents {extents} must be from 1 to 2**32, and strides {pitches} from 0 to 2**40 bytes")
        code, swizzle = _DATA_TYPES.get(plan.dtype, _UNSIGNED_TYPES[itemsize]), _SWIZZLES[plan.swizzle]
        return self._encode(code, base, extents[::-1], pitches[::-1], plan.box[::-1], swizzle, plan.pad_nan)

    def _require(self, condition: bool, rule: str) -> None:
        if not condition:
            raise BrokenRule(f"{self._kernel}: the descriptor of {self._map.name}: {rule}")
