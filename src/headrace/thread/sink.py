"""Unpacking loaded words as late as possible.

Kernels often widen their weights at once and use them after a reduction. The assembler moves little past a barrier, so
they would take twice the registers all that while.
"""

from __future__ import annotations

from collections.abc import Iterable

from headrace.thread.code import Code, Instr, Kind, Node, Operand, Reg, Touch

_UNPACKING = ("halves", "shl", "and", "cast")


def sink_unpacking(code: Code) -> None:
    """Move each instruction that unpacks a load down to its first use, but not past control flow."""
    nodes: list[Node] = []
    waiting: dict[Instr, None] = {}

    def place(instrs: Iterable[Instr | None]) -> None:
        for instr in instrs:
            if instr is not None and instr in waiting:
                del waiting[instr]
                place(map(_source, instr.args))
                nodes.append(instr)

    for node in code.nodes:
        if isinstance(node, Instr) and _unpacks(node):
            waiting[node] = None
            continue
        if isinstance(node, Instr) and _may_be_crossed(node):
            place(map(_source, (*node.args, node.when or 0)) if waiting else ())
        elif not isinstance(node, Touch):
            place(list(waiting))
            for inner in () if isinstance(node, Instr) else node.codes:
                sink_unpacking(inner)
        nodes.append(node)
    place(list(waiting))
    code.nodes = nodes


def _source(value: Operand) -> Instr | None:
    return value.source if isinstance(value, Reg) else None


def _may_be_crossed(instr: Instr) -> bool:
    """Barriers and stores may. Any other effect may begin a sequence that nothing must interrupt, as a fence does."""
    return instr.kind is not Kind.EFFECT or instr.op == "barrier" or (bool(instr.args) and not instr.results)


def _unpacks(instr: Instr) -> bool:
    if instr.op not in _UNPACKING or any(isinstance(arg, Reg) for arg in instr.args[1:]):
        return False
    source = _source(instr.args[0])
    return source is not None and (source.kind is Kind.READ or (source.op == "halves" and _unpacks(source)))
