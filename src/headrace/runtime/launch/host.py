"""The engines for host arrays: the simulator, which runs the emitted code, and the interpreter, which runs tile IR."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import struct
import sys
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

from headrace import ir, knobs
from headrace.ir.plan import LaunchPlan
from headrace.runtime.arguments.arrays import EVERYTHING, HOST, View, reach, view_of
from headrace.runtime.errors import LaunchError
from headrace.runtime.launch.launcher import Submission
from headrace.runtime.launch.packing import packing
from headrace.runtime.launch.plans import Encoder

_ADDRESSES = range(1 << 22, 1 << 48)  # where a heap may be
_LONGEST_TABLE = 1 << 16


class _Region(NamedTuple):
    name: str
    address: int
    size: int
    writable: bool


class _HostEngine:
    place = HOST
    multiprocessors = 2  # few, so that the blocks of a persistent kernel each run several programs

    def __init__(self, plan: LaunchPlan, names: Sequence[str]) -> None:
        """`names` are those of the plan's parameters."""
        self.plan = plan
        pointers = [name for name, dtype in zip(names, plan.params, strict=True) if dtype.startswith("*")]
        self._array_names = pointers + ["scratch"] * bool(plan.scratch_bytes)
        self.current_stream = lambda place: 0

    @property
    def encode_tensor_map(self) -> Encoder:
        from headrace.simulate import encode_tensor_map

        return encode_tensor_map

    def _submission(
        self, blocks: Sequence[str], values: Sequence[str], arrays: Sequence[str], scope: dict[str, Any]
    ) -> Submission:
        numbers = ", ".join(f"p{i}" for i, dtype in enumerate(self.plan.params) if dtype.endswith("64") or "*" in dtype)
        run = f"run(({', '.join(blocks)}), [{', '.join(values)}], memory([{', '.join(arrays)}], [{numbers}]))"
        return Submission(["x, y, z = checked_grid(name, grid)", run], scope | {"memory": self._memory})

    def _memory(self, arrays: Sequence[Any], numbers: Sequence[Any]) -> list[_Region]:
        """All that the kernel may touch. Arrays that overlap become one region."""
        spans, tables = [], []
        for name, view in zip(self._array_names, map(view_of, arrays), strict=True):
            if view and view.reach == EVERYTHING:
                raise LaunchError(f"{name} is on the host, so its size must be known: give it an `nbytes`")
            if view and view.reach[0] < view.reach[1]:
                spans.append((*view.reach, name, view.writable))
                tables += [view] * (view.dtype in (ir.I64, ir.U64))
        loose = [n for n in numbers if isinstance(n, int) and not any(span[0] <= n <= span[1] for span in spans)]
        spans += _pointed_at(tables, loose)
        regions: list[_Region] = []
        for start, end, name, writable in sorted(spans, key=lambda span: span[0]):
            if regions and start < regions[-1].address + regions[-1].size:
                last = regions.pop()
                start, end = last.address, max(end, last.address + last.size)
                name, writable = f"{last.name}/{name}", writable or last.writable
            regions.append(_Region(name, start, end - start, writable))
        return regions


def _pointed_at(tables: Sequence[View], numbers: Sequence[int]) -> list[tuple[int, int, str, bool]]:
    """The storage of each PyTorch tensor whose address a kernel is given as a number, or in a table of them."""
    import numpy as np

    words = [np.array([n for n in numbers if 0 <= n < _ADDRESSES.stop], np.uint64)]
    for view in tables:
        count = min((view.reach[1] - view.address) // 8, _LONGEST_TABLE)
        words.append(np.frombuffer(ctypes.string_at(view.address, 8 * max(count, 0)), np.uint64))
    found = np.concatenate(words)
    addresses = sorted(found[(found >= _ADDRESSES.start) & (found < _ADDRESSES.stop)].tolist())
    if not (addresses and (torch := sys.modules.get("torch"))):
        return []
    tensors = (item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter))
    spans = set()
    for tensor in tensors:
        with contextlib.suppress(RuntimeError):  # it has no storage
            start, end = reach(tensor) if tensor.is_cpu else (0, 0)
            if start and bisect_left(addresses, start) < bisect_left(addresses, end):
                spans.add((start, end, f"the tensor at {start:#x}", True))
    return sorted(spans)


class Simulator(_HostEngine):
    def __init__(self, plan: LaunchPlan, names: Sequence[str], text: str) -> None:
        from headrace import simulate
        from headrace.simulate import llvm

        super().__init__(plan, names)
        self._program = llvm.load(text) if llvm.is_llvm(text) else simulate.load(text)
        self._allocation = simulate.Allocation

    def submit(self, blocks: Sequence[str], values: Sequence[str], arrays: Sequence[str]) -> Submission:
        plan = self.plan
        formats, expressions, scope = packing(plan, values)

        def run(grid: tuple[int, int, int], params: Sequence[Any], memory: Sequence[_Region]) -> None:
            self._program.launch(
                grid,
                [struct.pack(format, param) for format, param in zip(formats, params, strict=True)],
                [self._allocation(*region) for region in memory],
                threads=plan.threads,
                shared_bytes=plan.shared_bytes,
            )

        return self._submission(blocks, expressions, arrays, scope | {"run": run})


class DryRun(_HostEngine):
    """Runs nothing. The launcher before it still checks the guards."""

    def submit(self, blocks: Sequence[str], values: Sequence[str], arrays: Sequence[str]) -> Submission:
        return Submission(["checked_grid(name, grid)"], {})


class Interpreter(_HostEngine):
    def __init__(self, kernel: ir.Kernel) -> None:
        dtypes = tuple(param.dtype.name for param in kernel.params)
        super().__init__(LaunchPlan(kernel.name, dtypes, 0, 0), [param.name for param in kernel.params])
        self._kernel = kernel

    def submit(self, blocks: Sequence[str], values: Sequence[str], arrays: Sequence[str]) -> Submission:
        from headrace.interpret import interpret

        def run(grid: tuple[int, int, int], params: Sequence[Any], memory: Sequence[_Region]) -> None:
            interpret(self._kernel, grid, params, memory, library=_library, check_promises=knobs.runtime.check_promises)

        return self._submission(blocks, values, arrays, {"run": run})


def _library(*function: Any) -> Any:
    """The code of a libdevice function that NumPy lacks."""
    from headrace.backends.nvidia.numbers import libdevice

    return libdevice.library(*function)
