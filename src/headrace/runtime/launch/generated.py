"""Functions made from text, for the paths that every launch takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any


def define(name: str, parameters: Sequence[str], body: Sequence[str], scope: Mapping[str, Any]) -> Callable[..., Any]:
    """The name is only attached afterwards, so it may be any text."""
    namespace = dict(scope)
    source = f"def _hr_function({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in body)
    exec(compile(source, "<headrace launcher>", "exec"), namespace)
    function = namespace["_hr_function"]
    function.__name__ = function.__qualname__ = name
    function.__code__ = function.__code__.replace(co_name=name)
    return function
