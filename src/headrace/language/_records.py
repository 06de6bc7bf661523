"""Users' own classes of run-time values."""

from __future__ import annotations

from typing import Any

from headrace.ir import CompileError
from headrace.language._constants import base_value


def _aggregate(cls: type) -> type:
    """Let kernels make, pass and carry instances of a class. Its annotations are the fields that `__init__` sets."""
    fields = list(cls.__annotations__)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        cls.__init__(self, *args, **kwargs)  # type: ignore[misc]
        if sorted(vars(self)) != sorted(fields):
            raise CompileError(f"the constructor of {cls.__name__} must set {fields}, but it set {list(vars(self))}")

    __init__.__wrapped__ = cls.__init__  # type: ignore[attr-defined, misc]
    members = {
        "__init__": __init__,
        "__repr__": lambda self: f"{cls.__name__}({', '.join(f'{name}={getattr(self, name)}' for name in fields)})",
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
        "__triton_builtin__": True,
    }
    return type(cls.__name__, (cls, base_value), members)
