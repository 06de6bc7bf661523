"""All that a kernel's meaning depends on, besides its arguments. The disk cache is keyed by it.

To count too much costs a compilation, and to count too little gives a wrong result.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import hashlib
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from headrace.language._constants import constexpr
from headrace.language._dtypes import dtype

Outer = tuple[str, Mapping[str, Any] | None, Any]
"""A name that is read from outside a function, the module scope that has it if launches watch that, and its value."""

_WRAPPED = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Tracked:
    """A function that can say what it depends on."""

    def _facts(self) -> tuple[str, ...]:
        raise NotImplementedError

    def _outer_values(self) -> Iterator[Outer]:
        raise NotImplementedError


class Dependencies:
    """Facts about some values and all that they lead to. Of other people's libraries, only what is named counts."""

    def __init__(self, package: str) -> None:
        """`package` is the kernel's own, which is followed wherever it is installed."""
        self.constants: dict[tuple[str, int], tuple[Any, Mapping[str, Any]]] = {}  # the globals that launches watch
        self._package = package
        self._found: list[str] = []
        self._seen: dict[int, tuple[int, object]] = {}  # the value keeps its id from being used again

    def digest(self) -> str:
        return hashlib.sha256("\0".join(self._found).encode(errors="backslashreplace")).hexdigest()

    def add(self, *values: Any) -> Dependencies:
        for value in values:
            if value is None or type(value) in (int, bool, float, str, bytes) or isinstance(value, dtype):
                self._found.append(repr(value))
            elif isinstance(value, constexpr):
                self.add("constexpr", value.value)
            elif isinstance(value, tuple):
                self.add(len(value), type(value), *value)
            elif id(value) in self._seen:
                self.add("as before", self._seen[id(value)][0])
            else:
                self._seen[id(value)] = len(self._seen), value
                self._add_object(value)
        return self

    def _add_object(self, value: Any) -> None:
        kind = type(value)
        if isinstance(value, Tracked):
            self._add_tracked(value)
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, ModuleType):
            self.add(value.__name__)
        elif kind in _WRAPPED:
            self.add(*(getattr(value, part) for part in _WRAPPED[kind]))
        elif isinstance(value, list | dict):
            self.add(kind, len(value), *(value.items() if isinstance(value, dict) else value))
        elif isinstance(value, set | frozenset):
            self.add(kind, *sorted(value, key=repr))
        elif self._is_followed(kind.__module__):
            prints_its_address = kind.__repr__ is object.__repr__
            self.add(kind, object.__getstate__(value), None if prints_its_address else repr(value))
        elif callable(value):
            self.add(*(getattr(value, label, None) for label in ("__module__", "__name__", "__wrapped__")))
        else:
            contents = value.tobytes() if hasattr(kind, "tobytes") else b""  # a NumPy array prints only in part
            self.add(repr(value), hashlib.sha256(contents).hexdigest())

    def _add_tracked(self, source: Tracked) -> None:
        self.add(*source._facts())
        for name, scope, value in source._outer_values():
            self.add(name, value)
            if scope is not None and isinstance(value, (constexpr, dtype, int, float, str, tuple)):
                self.constants[name, id(scope)] = value, scope

    def _add_function(self, function: FunctionType) -> None:
        """Plain Python, which runs while a kernel is compiled."""
        home = function.__globals__.get("__name__", "")
        self.add(home, function.__qualname__)
        if is_ours(function):
            return
        self.add(*_bytecode(function.__code__), getattr(function, "__wrapped__", None))
        if self._is_followed(home):
            self.add(function.__defaults__, function.__kwdefaults__, nonlocals_of(function))
            steps = [step for code in _nested(function.__code__) for step in dis.get_instructions(code)]
            attributes = [step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")]
            read = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
            self._add_names(function.__globals__, read, attributes, set())

    def _add_names(self, scope: Mapping[str, Any], names: list[str], attributes: list[str], inside: set[str]) -> None:
        """A module among them is asked for every attribute that the function names."""
        for name in filter(scope.__contains__, dict.fromkeys(names)):
            self.add(name, value := scope[name])
            if isinstance(value, ModuleType) and value.__name__ not in inside and self._is_followed(value.__name__):
                self._add_names(vars(value), attributes, attributes, inside | {value.__name__})

    def _add_class(self, kind: type) -> None:
        self.add(kind.__module__, kind.__qualname__, repr(getattr(kind, "_fields", None)))
        if self._is_followed(kind.__module__):
            for name, member in vars(kind).items():
                if not name.startswith("_") or isinstance(member, (int, float, FunctionType, Tracked, *_WRAPPED)):
                    self.add(name, member)
            self.add(*kind.__bases__)

    def _is_followed(self, module: str | None) -> bool:
        package = (module or "").partition(".")[0]
        if package in ("headrace", "triton", "builtins"):
            return False
        if package in (self._package, "__main__"):
            return True
        if package in sys.stdlib_module_names:
            return False
        return not (getattr(sys.modules.get(package), "__file__", None) or "").startswith(_library_folders())


def digest_of(value: object) -> str:
    return Dependencies("").add(value).digest()


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return sysconfig.get_path("purelib"), site.getusersitepackages(), *site.getsitepackages()


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _bytecode(code: CodeType) -> list[object]:
    """Unlike its text, this is what runs: the file may have been edited since, or the function be a lambda."""
    return [
        (each.co_code, each.co_names, [constant for constant in each.co_consts if not isinstance(constant, CodeType)])
        for each in _nested(code)
    ]


def nonlocals_of(function: FunctionType) -> dict[str, Any]:
    """The variables of enclosing functions that one uses."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return found


def is_ours(function: FunctionType) -> bool:
    """Whether Headrace defines it. `__module__` does not say: under Triton's name, it is changed to match."""
    return function.__globals__.get("__name__", "").startswith("headrace.")
