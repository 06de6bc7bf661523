"""The engines for host arrays: the simulator, which runs the emitted code, and the interpreter, which runs tile IR."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from headrace import ir, knobs
from headrace.ir.plan import LaunchPlan
from headrace.runtime.arguments.arrays import HOST
from headrace.runtime.launch.launcher import Submission
from headrace.runtime.launch.packing import packing
from headrace.runtime.launch.plans import Encoder
from headrace.runtime.launch.regions import Region, regions_of

if TYPE_CHECKING:
    from headrace.eager import PythonKernel
    from headrace.interpret import Executable

Grid = tuple[int, int, int]


class _HostEngine:
    place = HOST
    busy_multiprocessors = 2  # few, so that the blocks of a persistent kernel each run several programs

    def __init__(self, plan: LaunchPlan, names: Sequence[str], multiprocessors: int = 1) -> None:
        """`names` are those of the plan's parameters. Guards see the `multiprocessors` of the chip itself."""
        self.plan, self.multiprocessors = plan, multiprocessors
        pointers = [name for name, dtype in zip(names, plan.params, strict=True) if dtype.startswith("*")]
        self._array_names = pointers + ["scratch"] * bool(plan.scratch_bytes) + ["the log"] * bool(plan.prints)
        self.current_stream = lambda place: 0

    @property
    def encode_tensor_map(self) -> Encoder:
        from headrace.simulate import encode_tensor_map

        return encode_tensor_map

    def _submission(
        self, blocks: Sequence[str], values: Sequence[str], arrays: Sequence[str], scope: dict[str, Any], more: str = ""
    ) -> Submission:
        numbers = ", ".join(f"p{i}" for i, dtype in enumerate(self.plan.params) if dtype.endswith("64") or "*" in dtype)
        run = f"run(({', '.join(blocks)}), [{', '.join(values)}], memory([{', '.join(arrays)}], [{numbers}]), {more})"
        return Submission(
            ["given = checked_grid(name, grid)", "x, y, z = int(x), int(y), int(z)", run],
            scope | {"memory": partial(regions_of, self._array_names)},
        )


class Simulator(_HostEngine):
    def __init__(
        self,
        plan: LaunchPlan,
        names: Sequence[str],
        text: str,
        multiprocessors: int = 1,
        tile_ir: Callable[[], ir.Kernel] | None = None,
    ) -> None:
        """With `tile_ir`, the interpreter can finish a launch that is too large, or has a fault."""
        from headrace import simulate
        from headrace.simulate import llvm

        super().__init__(plan, names, multiprocessors)
        self._launch: Callable[..., None]
        self._tile_ir, self._is_ptx = tile_ir, not llvm.is_llvm(text)
        if not self._is_ptx:
            self._launch = llvm.load(text).launch
        else:
            self._launch = partial(simulate.load(text).launch, multiprocessors=multiprocessors)
        self._allocation = simulate.Allocation

    @cached_property
    def _interpreter(self) -> Interpreter | None:
        """It has no threads or blocks for inline assembly to see, and knows only NVIDIA's. Nor has it Gluon's."""
        if self._tile_ir is None or self.plan.explicit:
            return None
        kernel, unknown = self._tile_ir(), ir.Trait.PER_THREAD | ir.Trait.PER_CTA
        needs_chip = any(op.traits & unknown or not self._is_ptx for op in kernel.find(ir.InlineAsm))
        return None if needs_chip else Interpreter(kernel)

    def submit(self, blocks: Sequence[str], values: Sequence[str], arrays: Sequence[str]) -> Submission:
        from headrace.runtime.launch import checking

        plan = self.plan
        formats, expressions, scope = packing(plan, values)

        def run(
            blocks: Grid, params: Sequence[Any], memory: Sequence[Region], grid: Grid, args: Sequence[Any], **shape: int
        ) -> None:
            packed = [struct.pack(format, param) for format, param in zip(formats, params, strict=True)]
            allocations = [self._allocation(*region) for region in memory]

            shape |= {"threads": plan.threads, "shared_bytes": plan.shared_bytes}

            def simulate(trial: Any) -> None:
                self._launch(blocks, packed, allocations, trial=trial, **shape)

            other = self._interpreter if checking.may_take_back() else None
            checking.simulate(plan.entry, blocks, simulate, partial(other.run, grid, args, memory) if other else None)

        as_given = f"given, [{', '.join(values[: len(plan.params)])}]"
        pairing = ", cluster=1 + paired" if plan.paired_if else ""
        return self._submission(blocks, expressions, arrays, scope | {"run": run}, as_given + pairing)


class DryRun(_HostEngine):
    """Runs nothing. The launcher before it still checks the guards."""

    def submit(self, blocks: Sequence[str], values: Sequence[str], arrays: Sequence[str]) -> Submission:
        return Submission(["checked_grid(name, grid)"], {})


class Interpreter(_HostEngine):
    def __init__(self, kernel: ir.Kernel | PythonKernel) -> None:
        dtypes = tuple(param.dtype.name for param in kernel.params)
        super().__init__(LaunchPlan(kernel.name, dtypes, 0, 0), [param.name for param in kernel.params])
        self._kernel = kernel
        self._idle: dict[bool, Executable] = {}  # a launch takes its own out, so another thread's makes a second

    def submit(self, blocks: Sequence[str], values: Sequence[str], arrays: Sequence[str]) -> Submission:
        from headrace.runtime.launch import checking

        def run(grid: Grid, args: Sequence[Any], memory: Sequence[Region]) -> None:
            with checking.recorded(self.plan.entry, "interpreted") as record:
                self.run(grid, args, memory, record.report)

        return self._submission(blocks, values, arrays, {"run": run})

    def run(self, grid: Grid, args: Sequence[Any], memory: Sequence[Region], report: Any) -> None:
        from headrace.interpret import Executable

        promises = knobs.runtime.check_promises
        if not isinstance(self._kernel, ir.Kernel):
            self._kernel.run(grid, args, memory, library=_library, check_promises=promises, report=report)
            return
        ready = self._idle.pop(promises, None) or Executable(self._kernel, _library, promises)
        ready.run(grid, args, memory, report=report)
        self._idle[promises] = ready


def _library(*function: Any) -> Any:
    """The code of a libdevice function that NumPy lacks."""
    from headrace.backends.nvidia.numbers import libdevice

    return libdevice.library(*function)
