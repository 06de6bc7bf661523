"""Running one kernel in the interpreter and as compiled code, on the same inputs, and comparing all of memory."""

from __future__ import annotations

import linecache
import os
from dataclasses import dataclass, field
from unittest import mock

import ml_dtypes
import numpy as np

import headrace as triton
from headrace import knobs
from headrace.runtime.arguments.descriptor import TensorDescriptor


@dataclass(frozen=True)
class Matrix:
    """Random whole numbers from `low` to `high`, starting `shift` elements into storage that ends with the last one.

    All other elements of the storage are NaN or 99, so that reading one shows.
    """

    dtype: str
    rows: int
    columns: int
    stride: int
    shift: int = 0
    low: int = -2
    high: int = 2

    def storage(self, rng):
        dtype = np.dtype(getattr(ml_dtypes, self.dtype, self.dtype))
        at = self.shift + np.arange(self.rows)[:, None] * self.stride + np.arange(self.columns)
        flat = np.full(at.max() + 1, 99 if dtype.kind in "iu" else np.nan)
        flat[at] = rng.integers(self.low, self.high, at.shape, endpoint=True)
        return flat.astype(dtype)


@dataclass(frozen=True)
class Described(Matrix):
    """A matrix that is passed as a descriptor."""

    block: tuple[int, int] = field(kw_only=True)


@dataclass(frozen=True)
class Alias:
    """The memory of an earlier argument, from `offset` elements on."""

    name: str
    offset: int = 0


class Mismatch(AssertionError):
    pass


def compare(kernel, grid, engine, options, **arguments):
    """`engine` is "gpu", or the name of a chip to simulate. Gives the compiled kernel.

    `options` are those of the launch, and also the simulator's `seed`, and whether to `assemble` the code too.
    """
    rng, options = np.random.default_rng(0), dict(options)
    environment = {"HEADRACE_CHECKS": "all", "HEADRACE_SEED": str(options.pop("seed", ""))}
    assemble, launched = options.pop("assemble", False), []
    inputs = {name: spec.storage(rng) for name, spec in arguments.items() if isinstance(spec, Matrix)}

    def outcome(engine):
        memory = {name: _to_gpu(flat) if engine == "gpu" else flat.copy() for name, flat in inputs.items()}
        with knobs.runtime.scope(), mock.patch.dict(os.environ, environment):
            knobs.runtime.interpret = engine == "interpreter"
            if engine.startswith(("sm_", "gfx")):
                knobs.runtime.target = engine
            launched.append(kernel[grid](**_bound(arguments, memory), **options))
        flats = {
            name: _from_gpu(flat, inputs[name].dtype) if engine == "gpu" else flat for name, flat in memory.items()
        }
        return {name: flat if flat.dtype.kind in "iu" else flat.astype(float) for name, flat in flats.items()}

    triton.set_allocator(lambda size, alignment, stream: _to_gpu(np.zeros(size, np.int8)))
    try:
        wanted, got = outcome("interpreter"), outcome(engine)
    finally:
        triton.set_allocator(None)
    for name in inputs:
        wrong = np.flatnonzero((got[name] != wanted[name]) & ~(np.isnan(got[name]) & np.isnan(wanted[name])))
        if wrong.size:
            first, spec = int(wrong[0]), arguments[name]
            raise Mismatch(
                f"{engine} and the interpreter differ in {wrong.size} elements of {name}: the first, at "
                f"{divmod(first - spec.shift, spec.stride)}, is {got[name][first]} and not {wanted[name][first]}"
            )
    assert not assemble or launched[-1].binary
    return launched[-1]


def _to_gpu(flat):
    import torch

    return torch.from_numpy(flat.view(np.uint8)).cuda().view(getattr(torch, flat.dtype.name))


def _from_gpu(flat, dtype):
    import torch

    return flat.view(torch.uint8).cpu().numpy().view(dtype)


def _bound(arguments, memory):
    values = {}
    for name, spec in arguments.items():
        match spec:
            case Described(_, rows, columns, stride, shift, block=block):
                values[name] = TensorDescriptor(memory[name][shift:], [rows, columns], [stride, 1], list(block))
            case Matrix():
                values[name] = memory[name][spec.shift :]
            case Alias(other, offset):
                values[name] = values[other][offset:]
            case _:
                values[name] = spec
    return values


def run_script(source, name="<generated>"):
    """Run the text of a script that defines a kernel and compares it."""
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), {"__name__": "generated"})
