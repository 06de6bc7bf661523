"""Kernels written as a few lines of text, for tests of the front end."""

import itertools
import linecache
import math
import textwrap

import pytest

import headrace.language as tl
from headrace import ir
from headrace.frontend import Aggregate, Constexpr, Descriptor, JitSource, Scalar, build, constexpr_function
from headrace.ir.verify import verify
from headrace.language.extra import libdevice

_numbers = itertools.count()


def define(text, **names):
    """Run `text` as a module whose source can be found, and give its globals."""
    text, file = textwrap.dedent(text).lstrip("\n"), f"<snippet {next(_numbers)}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    scope = {"tl": tl, "libdevice": libdevice, "math": math, "jit": JitSource, "constexpr_function": constexpr_function}
    scope |= {"__name__": "snippet", **names}
    exec(compile(text, file, "exec"), scope)
    return scope


def argument(given):
    """A type's name, such as "*fp16", stands for a run-time value of that type."""
    if isinstance(given, (Scalar, Constexpr, Descriptor, Aggregate)):
        return given
    return Scalar(ir.dtype_named(given)) if isinstance(given, str) else Constexpr(given)


def lift(body, *, around="", options=None, names=None, **parameters):
    """The verified tile IR of a kernel with this body. `around` is text for the rest of its module."""
    text = f"@jit\ndef kernel({', '.join(parameters)}):\n" + textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    source = define(f"{text}\n{textwrap.dedent(around)}\n", **(names or {}))["kernel"]
    kernel = build(source, {name: argument(given) for name, given in parameters.items()}, **(options or {}))
    verify(kernel)
    return kernel


def value_of(expression, setup="", **parameters):
    """What an expression is at compile time: a constant, or a tensor that knows its type."""
    seen = []
    keep = tl.core.builtin(lambda value: seen.append(tl.core._unwrap_if_constexpr(value)))
    lift(f"{textwrap.dedent(setup)}\nkeep({expression})", names={"keep": keep}, **parameters)
    return seen[0]


def error_of(body, **parameters):
    with pytest.raises(ir.CompileError) as caught:
        lift(body, **parameters)
    return caught.value
