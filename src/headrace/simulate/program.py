"""A PTX kernel that is ready to launch."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from headrace._collector import collector_paused

from .checks import Checks
from .engine.grid import Launch
from .engine.lanes import BlockShape
from .engine.memory import Allocation, GlobalMemory
from .engine.trial import Trial
from .errors import LaunchError, PtxSyntaxError
from .ptx.decoder import Decoder, aligned_bytes
from .ptx.instruction import Variable
from .ptx.registers import Arguments
from .ptx.syntax import Function, Module, parse_module

_MOST_THREADS = 1024
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_LARGEST_CLUSTER = 16
_MOST_SHARED_BYTES = 227 * 1024


@functools.lru_cache(maxsize=16)
def block_shape(threads: int) -> BlockShape:
    return BlockShape(threads, 32, independent_lanes=True)


@collector_paused()
def load(ptx: str, name: str | None = None) -> Program:
    """Decodes the kernel of a PTX module. `name` picks one of several."""
    module = parse_module(ptx)
    entries = [f for f in module.functions.values() if f.is_entry and f.body and name in (None, f.name)]
    if len(entries) != 1:
        raise PtxSyntaxError(f"expected one kernel (.entry){f' called {name}' if name else ''}, not {len(entries)}")
    return Program(module, entries[0])


class Program:
    """A decoded kernel. Its module's global variables keep their values from one launch to the next."""

    def __init__(self, module: Module, entry: Function) -> None:
        assert entry.body
        self.name = entry.name
        self._decoder = decoder = Decoder(module)
        decoder.directives = entry.directives
        scope = decoder.new_scope()
        for parameter in entry.parameters:
            if parameter.space != "param":
                raise PtxSyntaxError("the parameters of a kernel are in .param", parameter.line, parameter.text)
            decoder.declare(scope, parameter, is_kernel_parameter=True)
        self._parameters = {name: found for name, found in scope.names.items() if isinstance(found, Variable)}
        decoder.decode_kernel(entry.body, scope, entry.line)

    def launch(
        self,
        grid: Sequence[int],
        params: Sequence[bytes],
        memory: Sequence[Allocation],
        *,
        threads: int | Sequence[int] | None = None,
        shared_bytes: int = 0,
        cluster: int | None = None,
        checks: Checks | None = None,
        multiprocessors: int | None = None,
        trial: Trial | None = None,
    ) -> None:
        """Runs `grid` blocks to their end, or raises a `SimulationError`.

        `params` has the bytes of each parameter, and `memory` all that the kernel may touch. `threads` defaults to the
        kernel's `.reqntid`, `shared_bytes` is the dynamic shared memory, and `checks` defaults to the environment's.
        A `cluster` is so many blocks along the first axis, for a kernel without `.reqnctapercluster`.
        With `multiprocessors`, only as many blocks run at once as those could hold.
        """
        decoder, extents, block = self._decoder, _three("the grid", grid), self._block_extents(threads)
        group = _three("the cluster", decoder.directives.get("reqnctapercluster", (cluster or 1,)))
        if any(extent > most for extent, most in zip(extents, _LARGEST_GRID, strict=True)):
            raise LaunchError(f"the grid {extents} is larger than {_LARGEST_GRID}")
        if not 1 <= math.prod(group) <= _LARGEST_CLUSTER or any(map(int.__mod__, extents, group)):
            raise LaunchError(f"the grid {extents} cannot be cut into clusters of {group} blocks")
        parameters, shape = self._pack(params), block_shape(math.prod(block))
        start = decoder.file.starter(Arguments(parameters, block, shared_bytes))
        kernel = decoder.kernel(self.name, start, shape.warp_count, shared_bytes)
        if shared_bytes < 0 or len(kernel.shared) > _MOST_SHARED_BYTES:
            raise LaunchError(f"a block cannot have {shared_bytes} bytes of dynamic shared memory beside its static")
        own = Allocation("the kernel's parameters", parameters.ctypes.data, len(parameters), writable=False)
        space = GlobalMemory([*memory, *decoder.globals, own])
        room = multiprocessors and multiprocessors * _blocks_that_fit(shape.size, len(kernel.shared))
        Launch(kernel, extents, group, shape, space, checks or Checks.from_environment(), room, trial).run()

    def _block_extents(self, threads: int | Sequence[int] | None) -> tuple[int, int, int]:
        required, most = (self._decoder.directives.get(name) for name in ("reqntid", "maxntid"))
        if threads is None and not required:
            raise LaunchError(f"{self.name} has no .reqntid, so the launch must give its threads")
        extents = _three("a block", [threads] if isinstance(threads, int) else threads or required or ())
        if required and extents != _three(".reqntid", required):
            raise LaunchError(f"{self.name} requires blocks of {required} threads, not {extents}")
        if not 1 <= math.prod(extents) <= min(math.prod(most or [_MOST_THREADS]), _MOST_THREADS):
            raise LaunchError(f"{self.name} cannot run in blocks of {extents} threads")
        return extents

    def _pack(self, params: Sequence[bytes]) -> np.ndarray:
        if len(params) != len(self._parameters):
            raise LaunchError(f"{self.name} has {len(self._parameters)} parameters, but is given {len(params)}")
        packed = aligned_bytes(self._decoder.sizes["param"], 128)
        for (name, variable), data in zip(self._parameters.items(), params, strict=True):
            if len(data) != variable.size:
                raise LaunchError(f"the parameter `{name}` has {variable.size} bytes, but is given {len(data)}")
            packed[variable.offset : variable.offset + variable.size] = np.frombuffer(data, np.uint8)
        return packed


def _blocks_that_fit(threads: int, shared_bytes: int) -> int:
    """On a multiprocessor of the roomiest chip, if registers are no limit."""
    return max(min(32, 2048 // threads, 228 * 1024 // (shared_bytes + 1024)), 1)


def _three(what: str, extents: Sequence[int]) -> tuple[int, int, int]:
    if len(extents) > 3 or any(extent < 0 for extent in extents):
        raise LaunchError(f"{what} has at most three extents, none negative, not {tuple(extents)}")
    x, y, z, *_ = *map(int, extents), 1, 1, 1
    return x, y, z
