"""The AMD back end, as lowering and the compiler see it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from headrace.backends.amd import arithmetic, copies, dots, hints, memory
from headrace.backends.amd.printer import entry_name, print_module
from headrace.ir.plan import LaunchPlan
from headrace.layout import Layout
from headrace.lower import COMMON_RULES, Lowering, Rules
from headrace.targets import Options, Target
from headrace.thread import Code, Operand

_RULES = Rules(COMMON_RULES)
for _module in (arithmetic, copies, dots, hints, memory):
    _RULES.update(_module.RULES)


class Amd:
    """One is made for each attempt to lower a kernel."""

    rules = _RULES
    language = "llir"
    entry_name = staticmethod(entry_name)

    def __init__(self, target: Target, options: Options) -> None:
        self.target, self.options = target, options
        self.declarations: dict[str, str] = {}

    def move_matrices(
        self,
        cx: Lowering,
        address: Operand,
        offsets: Mapping[int, int],
        layout: Layout,
        bits: int,
        values: Sequence[Operand] | None,
    ) -> list[Operand] | None:
        fits = self.target.transposing_reads and bits in (8, 16) and values is None
        return dots.read_transposed(cx, address, offsets, layout, bits) if fits else None

    def matrix_rows(self, layout: Layout, bits: int, storing: bool) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
        return []  # a change of layout can arrange its own tile for plain reads, which are twice as wide

    def print(self, code: Code, plan: LaunchPlan) -> str:
        copies.count_waits(code)
        hints.add_hints(code, self.options.schedule_hint)
        return print_module(code, plan, self.target, self.options, self.declarations.values())
