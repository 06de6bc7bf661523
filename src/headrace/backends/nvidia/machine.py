"""The NVIDIA back end, as lowering and the compiler see it."""

from __future__ import annotations

from headrace.backends.nvidia import clusters, debug, explicit, inline_asm, mbarriers, stealing, teams
from headrace.backends.nvidia.accesses import atomics, copies, matrices, memory, tensor_maps, tma
from headrace.backends.nvidia.numbers import arithmetic, casts, libdevice, reductions
from headrace.backends.nvidia.numbers.packing import gather_bytes
from headrace.backends.nvidia.tensor_cores import dots, fences, tcgen05, tmem
from headrace.backends.nvidia.tensor_cores.descriptors import prepare_descriptors_early
from headrace.backends.nvidia.text.accumulators import unpack_late
from headrace.backends.nvidia.text.printer import entry_name, print_module
from headrace.ir import Kernel, Remarks
from headrace.ir.plan import LaunchPlan
from headrace.lower import COMMON_RULES
from headrace.targets import Options, Target
from headrace.thread import Code

_RULES = (
    COMMON_RULES.extended(arithmetic, casts, libdevice, reductions)
    .extended(atomics, tma, copies, memory, tensor_maps)
    .extended(dots, tcgen05, tmem)
    .extended(clusters, debug, explicit, inline_asm, mbarriers, stealing, teams)
)


class Nvidia:
    """One is made for each attempt to lower a kernel."""

    rules = _RULES
    language = "ptx"
    entry_name = staticmethod(entry_name)
    load_matrices = staticmethod(matrices.load_matrices)
    store_matrices = staticmethod(matrices.store_matrices)
    matrix_loads = True

    def __init__(self, target: Target, options: Options) -> None:
        self.target, self.options = target, options
        self.declarations: dict[str, str] = {}

    @staticmethod
    def prints_of(kernel: Kernel) -> tuple[()]:
        """None go to a log: the driver has a printf."""
        return ()

    def trim_fences(self, code: Code) -> None:
        if self.target.tmem_columns:
            fences.remove_needless_fences(code)

    def print(self, code: Code, plan: LaunchPlan, remarks: Remarks) -> str:
        gather_bytes(code)
        if plan.explicit:
            unpack_late(code)
            prepare_descriptors_early(code)
            fences.merge_fences(code)
        return print_module(code, plan, self.target, self.options, self.declarations.values())
