"""Running one kernel in the interpreter and as compiled code, on the same inputs, and comparing memory and output."""

from __future__ import annotations

import io
import linecache
import mmap
import os
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from itertools import accumulate
from unittest import mock

import ml_dtypes
import numpy as np
from tuning import PING_PONG_AT_ANY_SIZE

import headrace as triton
from headrace import knobs
from headrace.runtime import devices
from headrace.runtime.arguments.descriptor import TensorDescriptor
from headrace.runtime.kernels import code
from headrace.targets import TARGETS

_EAGER = PING_PONG_AT_ANY_SIZE | {"ping_pong_arithmetic_share": 9, "smallest_multicast": 1, "smallest_tma_store": 1}
_EAGER |= {"brief_program_cycles": 0, "multicast_waves": 0, "pair_waves": 0, "narrowest_pair": 64}
_EAGER |= {"smallest_tma_run": 1, "short_program_cycles": 1024, "unrolled_trips": 3, "batched_trips": 2}
_EAGER_ON_AMD = {"shortest_turn_cycles": 0, "second_stage_gain": -1}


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
class Listed(Matrix):
    """A row of given numbers."""

    values: tuple[int, ...] = field(kw_only=True)

    def storage(self, rng):
        return np.array(self.values, self.dtype)


@dataclass(frozen=True)
class Sparse(Matrix):
    """A matrix of floats whose rows are NaN, but for those that are `used`."""

    used: tuple[int, ...] = field(kw_only=True)

    def storage(self, rng):
        flat = super().storage(rng)
        flat[~np.isin((np.arange(flat.size) - self.shift) // self.stride, self.used)] = np.nan
        return flat


@dataclass(frozen=True)
class Alias:
    """The memory of an earlier argument, from `offset` elements on."""

    name: str
    offset: int = 0


@dataclass(frozen=True)
class OnChip:
    """False in the interpreter, and otherwise true."""


class Mismatch(AssertionError):
    pass


def compare(kernel, grid, engine, options, **arguments):
    """`engine` is "gpu", the name of a chip to simulate, or as in "gpu:sm_75" a chip whose code the GPU is to run.
    Gives the compiled kernel.

    `options` are those of the launch, and also:

        seed             the simulator's
        assemble         whether ptxas sees simulated code too
        pooled           whether the matrices are all views of one buffer
        multiprocessors  how many the chip pretends to have, so that a small grid counts as large
        eager            whether small tiles get what only large ones would
    """
    rng, options = np.random.default_rng(0), dict(options)
    engine, _, imitated = engine.partition(":")
    environment = {"HEADRACE_CHECKS": "all", "HEADRACE_SEED": str(options.pop("seed", ""))}
    assemble, pooled, launched = options.pop("assemble", False), options.pop("pooled", False), []
    multiprocessors, printed = options.pop("multiprocessors", None), []
    thresholds = (_EAGER_ON_AMD if engine.startswith("gfx") else _EAGER) if options.pop("eager", False) else {}
    inputs = {name: spec.storage(rng) for name, spec in arguments.items() if isinstance(spec, Matrix)}

    def outcome(engine):
        memory = _placed(inputs, _to_gpu if engine == "gpu" else _to_host, pooled)
        with knobs.runtime.scope(), mock.patch.dict(os.environ, environment), ExitStack() as changes:
            if engine != "gpu" and not assemble:  # it would take longer than all the rest
                changes.enter_context(mock.patch.object(code, "lacks_assembler", lambda target: True))
            knobs.runtime.interpret = engine == "interpreter"
            if engine.startswith(("sm_", "gfx")):
                knobs.runtime.target = engine
            with redirect_stdout(io.StringIO()) as output:
                launched.append(kernel[grid](**_bound(arguments, memory, engine), **options))
            printed.append(sorted(output.getvalue().replace("-0.0", "0.0").splitlines()))
        flats = {
            name: _from_gpu(flat, inputs[name].dtype) if engine == "gpu" else flat for name, flat in memory.items()
        }
        return {name: flat if flat.dtype.kind in "iu" else flat.astype(float) for name, flat in flats.items()}

    triton.set_allocator(lambda size, alignment, stream: _to_gpu(np.zeros(size, np.int8)))
    try:
        with _pretending(engine, imitated, multiprocessors, thresholds):  # the two launches may share a specialisation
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
    if printed[0] != printed[1]:
        raise Mismatch(f"{engine} and the interpreter print different lines")
    assert not assemble or launched[-1].binary
    return launched[-1]


@contextmanager
def _pretending(engine, imitated, multiprocessors, thresholds):
    device = devices.device() if engine == "gpu" else None
    target = device.target if device else TARGETS[engine]
    if imitated:  # in all but the instructions that the GPU lacks
        own = "assembler_name", "scaled_warp_mma", "widest_access", "launch_control"
        target = replace(TARGETS[imitated], **{name: getattr(target, name) for name in own})
    multiprocessors = multiprocessors or (device or target).multiprocessors
    target = replace(target, multiprocessors=multiprocessors, tuning=replace(target.tuning, **thresholds))
    facts = {"target": target, "multiprocessors": multiprocessors}
    with mock.patch.dict(TARGETS, {target.name: target}), mock.patch.dict(vars(device) if device else {}, facts):
        yield


def _placed(inputs, copy, pooled):
    if not pooled or not inputs:
        return {name: copy(flat) for name, flat in inputs.items()}
    pieces = [np.pad(flat.view(np.uint8), (0, -flat.nbytes % 256), constant_values=255) for flat in inputs.values()]
    pool, starts = copy(np.concatenate(pieces)), accumulate(map(len, pieces), initial=0)
    views = {name: pool[start:][: inputs[name].nbytes] for name, start in zip(inputs, starts, strict=False)}
    return {name: view.view(copy(inputs[name][:1]).dtype) for name, view in views.items()}


def _to_host(flat):
    """A copy that is as well aligned as a GPU's, so that the code which runs does not depend on the allocator."""
    copy = np.frombuffer(mmap.mmap(-1, flat.nbytes), flat.dtype)
    copy[:] = flat
    return copy


def _to_gpu(flat):
    import torch

    return torch.from_numpy(flat.view(np.uint8)).cuda().view(getattr(torch, flat.dtype.name))


def _from_gpu(flat, dtype):
    import torch

    return flat.view(torch.uint8).cpu().numpy().view(dtype)


def _bound(arguments, memory, engine):
    values = {}
    for name, spec in arguments.items():
        match spec:
            case Described(_, rows, columns, stride, shift, block=block):
                values[name] = TensorDescriptor(memory[name][shift:], [rows, columns], [stride, 1], list(block))
            case Matrix():
                values[name] = memory[name][spec.shift :]
            case OnChip():
                values[name] = engine != "interpreter"
            case Alias(other, offset):
                values[name] = values[other][offset:]
            case _:
                values[name] = spec
    return values


def run_script(source, name="<generated>"):
    """Run the text of a script that defines a kernel and compares it. Gives what the script calls `ran`."""
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), names := {"__name__": "generated"})
    return names.get("ran")
