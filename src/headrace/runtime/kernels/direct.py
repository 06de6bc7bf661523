"""The arguments of a compiled kernel that is launched directly. They must be such as it was compiled for."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from headrace.frontend import Aggregate, Argument, Constexpr, Descriptor, Scalar
from headrace.runtime.arguments.binding import CONSTANT, DIVISOR, Binding, Declared, Parameter
from headrace.runtime.errors import LaunchError
from headrace.runtime.kernels.source import ASTSource


def parameters_of(src: ASTSource) -> list[Parameter]:
    """Constants at the end may be left out."""
    parameters = [Parameter(name, _declaration(argument)) for name, argument in src.arguments.items()]
    for i, argument in reversed(list(enumerate(src.arguments.values()))):
        if not isinstance(argument, Constexpr):
            break
        parameters[i] = dataclasses.replace(parameters[i], default=argument.value)
    return parameters


def checked_binding(src: ASTSource, parameters: Sequence[Parameter], args: Sequence[Any]) -> Binding:
    binding = Binding(src.name, parameters, args)
    for name, expected in src.arguments.items():
        if not _satisfies(found := binding.arguments[name], expected):
            raise LaunchError(f"{src.name}: argument {name} is {found}, but was compiled as {expected}")
    return binding


def _declaration(argument: Argument) -> Declared:
    if isinstance(argument, Aggregate):
        return tuple(map(_declaration, argument.items))
    return CONSTANT if isinstance(argument, Constexpr) else argument.dtype


def _satisfies(found: Argument, expected: Argument) -> bool:
    match found, expected:
        case Aggregate(items), Aggregate(wanted):
            return len(items) == len(wanted) and all(map(_satisfies, items, wanted))
        case Scalar(dtype, divisor), Scalar(wanted_dtype, promised):
            return dtype is wanted_dtype and (promised % DIVISOR != 0 or divisor == DIVISOR)
        case Constexpr(value), Constexpr(compiled):  # callers often pass a placeholder for what is compiled in
            comparable = type(value) is type(compiled) and type(value) in (int, bool, float, str)
            return not comparable or repr(value) == repr(compiled)
        case Descriptor(), Descriptor():
            return found == expected
    return False
