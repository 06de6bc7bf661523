"""The AMD back end, as lowering and the compiler see it."""

from __future__ import annotations

from headrace.backends.amd import arithmetic, copies, debug, dots, functions, hints, memory
from headrace.backends.amd.printer import entry_name, print_module
from headrace.backends.amd.spreading import spread_products
from headrace.ir import Remarks
from headrace.ir.plan import LaunchPlan
from headrace.lower import COMMON_RULES
from headrace.targets import Options, Target
from headrace.thread import Code

_RULES = COMMON_RULES.extended(arithmetic, copies, debug, dots, functions, hints, memory)


class Amd:
    """One is made for each attempt to lower a kernel."""

    rules = _RULES
    language = "llir"
    entry_name = staticmethod(entry_name)
    prints_of = staticmethod(debug.prints_of)
    load_matrices = staticmethod(dots.read_transposed)
    matrix_loads = False  # a change of layout can arrange its own tile for plain reads, which are twice as wide

    def __init__(self, target: Target, options: Options) -> None:
        self.target, self.options = target, options
        self.declarations: dict[str, str] = {}

    @staticmethod
    def store_matrices(*_: object) -> bool:
        return False

    def trim_fences(self, code: Code) -> None:
        """Its rules write none."""

    def print(self, code: Code, plan: LaunchPlan, remarks: Remarks) -> str:
        copies.count_waits(code)
        if self.options.overlap_dots and self.options.schedule_hint == "none" and not plan.explicit:
            spread_products(code, self.target.tuning.operand_batch, remarks)
        hints.add_hints(code, self.options.schedule_hint)
        return print_module(code, plan, self.target, self.options, self.declarations.values())
