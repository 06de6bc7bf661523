"""The NVIDIA back end, as lowering and the compiler see it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from headrace.backends.nvidia import (
    arithmetic,
    atomics,
    bulk,
    clusters,
    copies,
    debug,
    dots,
    matrices,
    memory,
    tcgen05,
    teams,
    tensor_memory,
)
from headrace.backends.nvidia.printer import entry_name, print_module
from headrace.ir.plan import LaunchPlan
from headrace.layout import Layout
from headrace.lower import COMMON_RULES, Lowering, Rules
from headrace.targets import Options, Target
from headrace.thread import Code, Operand

_RULES = Rules(COMMON_RULES)
for _module in (arithmetic, atomics, bulk, clusters, copies, debug, dots, memory, tcgen05, teams, tensor_memory):
    _RULES.update(_module.RULES)


class Nvidia:
    """One is made for each attempt to lower a kernel."""

    rules = _RULES
    language = "ptx"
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
        return matrices.move_matrices(cx, address, offsets, layout, bits, values)

    def matrix_rows(self, layout: Layout, bits: int, storing: bool) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
        return matrices.matrix_rows(self.target, layout, bits, storing)

    def print(self, code: Code, plan: LaunchPlan) -> str:
        return print_module(code, plan, self.target, self.options, self.declarations.values())
