"""Constants as keys: text that tells them apart, and copies that stay as that text describes them."""

from __future__ import annotations

import copy
import dataclasses
import enum
import inspect
import numbers
import operator
from typing import Any

from headrace import ir
from headrace.frontend import Source
from headrace.frontend.dependencies import is_ours
from headrace.language import constexpr
from headrace.language import dtype as language_dtype
from headrace.language._constants import tuple_like

LOCAL = "\0"
"""Marks a spelling that holds an object's identity, which means nothing to another process."""


def spell(value: Any) -> str:
    """Text that is equal for two arguments or constants only if they compile alike. So 1, 1.0 and True all differ."""
    kind = type(value)
    if value is None or kind in (int, bool, float, str, bytes, ir.DType):
        return repr(value)
    if isinstance(value, constexpr):
        return spell(value.value)
    if isinstance(value, Source):
        return f"jit {value.cache_key}"
    if isinstance(value, language_dtype):
        return f"dtype {value}"
    name = f"{kind.__module__}.{kind.__qualname__}"
    if isinstance(value, enum.Enum):
        return f"{name}.{value.name}({spell(value.value)})"
    if isinstance(value, tuple | list):
        return f"{name}{getattr(value, '_fields', '')}({', '.join(map(spell, value))})"
    if isinstance(value, dict):
        return name + spell(list(value.items()))
    if dataclasses.is_dataclass(kind):
        return name + spell([getattr(value, field.name) for field in dataclasses.fields(kind)])
    if isinstance(value, numbers.Number | str) or name == "torch.dtype":
        return f"{name}({value!r})"
    if inspect.isfunction(value) and is_ours(value) and "<locals>" not in value.__qualname__:
        return f"{value.__globals__['__name__']}.{value.__qualname__}"
    if inspect.ismethod(value):
        return spell([value.__self__, value.__func__])
    return f"{LOCAL}{id(value)}"  # the compiled kernel keeps the object alive


def snapshot(value: Any) -> Any:
    """A copy of all that `spell` looks inside. The caller may change its own before a variant is compiled."""
    kind = type(value)
    if isinstance(value, constexpr):
        return constexpr(snapshot(value.value))
    if isinstance(value, tuple):
        items = [snapshot(item) for item in value]
        return value if all(map(operator.is_, items, value)) else tuple_like(value, items)
    if isinstance(value, list):
        return [snapshot(item) for item in value]
    if isinstance(value, dict):
        twin = copy.copy(value)
        twin.update({key: snapshot(item) for key, item in value.items()})
        return twin
    if dataclasses.is_dataclass(kind) and kind is not ir.DType and not isinstance(value, enum.Enum):
        twin = copy.copy(value)
        for field in dataclasses.fields(kind):
            object.__setattr__(twin, field.name, snapshot(getattr(value, field.name)))
        return twin
    return value
