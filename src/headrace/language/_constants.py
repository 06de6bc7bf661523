"""Values known at compile time.

Inside the compiler a constant is the Python object itself, and a list or tuple is a Python tuple. `constexpr` is how
users mark one; `plain` takes that wrapping off wherever a value comes in.
"""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any


class base_value:
    """Whatever exists only at run time: a tensor, or an object with tensors among its attributes."""


class base_type:
    """Types are equal if they print alike."""

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


class constexpr_type(base_type):
    def __init__(self, value: object) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"constexpr_type[{self.value}]"


def _lifted(function: Callable[..., Any]) -> Any:
    return lambda self, *others: constexpr(function(self.value, *map(_unwrap_if_constexpr, others)))


def _lifted_both_ways(function: Callable[[Any, Any], Any]) -> builtins.tuple[Any, Any]:
    return _lifted(function), _lifted(lambda right, left: function(left, right))


class constexpr:
    """Annotates a parameter or variable whose value is known at compile time, or wraps such a value."""

    def __init__(self, value: Any) -> None:
        self.value: Any = value.value if isinstance(value, constexpr) else value

    @property
    def type(self) -> constexpr_type:
        return constexpr_type(self.value)

    __add__, __radd__ = _lifted_both_ways(operator.add)
    __sub__, __rsub__ = _lifted_both_ways(operator.sub)
    __mul__, __rmul__ = _lifted_both_ways(operator.mul)
    __truediv__, __rtruediv__ = _lifted_both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _lifted_both_ways(operator.floordiv)
    __mod__, __rmod__ = _lifted_both_ways(operator.mod)
    __pow__, __rpow__ = _lifted_both_ways(operator.pow)
    __lshift__, __rlshift__ = _lifted_both_ways(operator.lshift)
    __rshift__, __rrshift__ = _lifted_both_ways(operator.rshift)
    __and__, __rand__ = _lifted_both_ways(operator.and_)
    __or__, __ror__ = _lifted_both_ways(operator.or_)
    __xor__, __rxor__ = _lifted_both_ways(operator.xor)
    __lt__, __gt__ = _lifted_both_ways(operator.lt)
    __le__, __ge__ = _lifted_both_ways(operator.le)
    __eq__, __ne__ = _lifted(operator.eq), _lifted(operator.ne)
    __neg__, __pos__, __invert__ = _lifted(operator.neg), _lifted(operator.pos), _lifted(operator.invert)
    logical_and, logical_or = _lifted(lambda a, b: a and b), _lifted(lambda a, b: a or b)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __index__(self) -> int:
        return operator.index(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __hash__(self) -> int:
        return hash(self.value)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.value)

    def __getitem__(self, index: Any) -> Any:
        return self.value[_unwrap_if_constexpr(index)]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)

    def __repr__(self) -> str:
        return f"constexpr[{self.value}]"


CONSTEXPR_0 = constexpr(0)


class tuple(builtins.tuple[Any, ...]):
    """The language's tuple, which is Python's."""

    def __new__(cls, args: Iterable[Any], type: object = None) -> tuple:
        return super().__new__(cls, args)

    @property
    def values(self) -> list[Any]:
        return list(self)


def tuple_like(model: object, items: Iterable[Any]) -> builtins.tuple[Any, ...]:
    """A tuple of `items`, with the field names of `model` if it has any."""
    return model._make(items) if hasattr(model, "_make") else builtins.tuple(items)


def plain(value: Any) -> Any:
    """`value` as the compiler holds it: with no `constexpr` around any part, and with tuples for lists."""
    if isinstance(value, constexpr):
        value = value.value
    return tuple_like(value, map(plain, value)) if isinstance(value, (builtins.tuple, list)) else value


def _unwrap_if_constexpr(value: Any) -> Any:
    """Like `plain`, for users' Python code, which expects its lists to stay lists."""
    if isinstance(value, list):
        return [_unwrap_if_constexpr(item) for item in value]
    if isinstance(value, builtins.tuple):
        return tuple_like(value, map(_unwrap_if_constexpr, value))
    return value.value if isinstance(value, constexpr) else value


def is_constant(value: object) -> bool:
    return all(map(is_constant, value)) if isinstance(value, builtins.tuple) else not isinstance(value, base_value)


def describe(value: object) -> str:
    """How an error message refers to a value."""
    if isinstance(value, builtins.tuple):
        return f"({', '.join(map(describe, value))})"
    if isinstance(value, (base_value, base_type)):
        return str(value)
    return getattr(value, "__name__", None) or repr(value)
