"""The engines for host arrays: the simulator, which runs the emitted code, and the interpreter, which runs tile IR."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from headrace import ir
from headrace.ir.plan import LaunchPlan
from headrace.runtime import knobs
from headrace.runtime.arrays import EVERYTHING, HOST, view_of
from headrace.runtime.errors import LaunchError
from headrace.runtime.launcher import Submission, packing
from headrace.runtime.plans import Encoder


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
        run = f"run(({', '.join(blocks)}), [{', '.join(values)}], memory([{', '.join(arrays)}]))"
        return Submission(["x, y, z = checked_grid(name, grid)", run], scope | {"memory": self._memory})

    def _memory(self, arrays: Sequence[Any]) -> list[_Region]:
        """All that the kernel may touch. Arrays that overlap become one region."""
        spans = []
        for name, view in zip(self._array_names, map(view_of, arrays), strict=True):
            if view and view.reach == EVERYTHING:
                raise LaunchError(f"{name} is on the host, so its size must be known: give it an `nbytes`")
            if view and view.reach[0] < view.reach[1]:
                spans.append((*view.reach, name, view.writable))
        regions: list[_Region] = []
        for start, end, name, writable in sorted(spans, key=lambda span: span[0]):
            if regions and start < regions[-1].address + regions[-1].size:
                last = regions.pop()
                start, end = last.address, max(end, last.address + last.size)
                name, writable = f"{last.name}/{name}", writable or last.writable
            regions.append(_Region(name, start, end - start, writable))
        return regions


class Simulator(_HostEngine):
    def __init__(self, plan: LaunchPlan, names: Sequence[str], ptx: str) -> None:
        from headrace import simulate

        super().__init__(plan, names)
        self._program, self._allocation = simulate.load(ptx), simulate.Allocation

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
    from headrace.backends.nvidia import libdevice

    return libdevice.library(*function)
