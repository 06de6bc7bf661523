"""Unpacking loaded words as late as possible.

Kernels often widen their weights at once and use them after a reduction. The assembler moves little past a barrier, so
they would take twice the registers all that while. Nor does it move anything past a branch, of which a library function
may have one for every few elements.
"""

from __future__ import annotations

from collections.abc import Iterable

from headrace.thread.code import Branch, Code, Instr, Kind, Node, Operand, Reg, Touch

_UNPACKING = ("halves", "shl", "and", "cast")


def sink_unpacking(code: Code) -> None:
    """Move each instruction that unpacks a load down to its first use, but past no branch that is not `brief`.

    Where there are such branches, whatever is computed from an unpacked value alone goes down with it.
    """
    has_brief_branches = any(isinstance(node, Branch) and node.brief for node in code.nodes)
    nodes: list[Node] = []
    waiting: dict[Instr, None] = {}

    def place(instrs: Iterable[Instr | None]) -> None:
        for instr in instrs:
            if instr is not None and instr in waiting:
                del waiting[instr]
                place(map(_source, instr.args))
                nodes.append(instr)

    def follows_one(instr: Instr) -> bool:
        sources = {arg.source for arg in instr.args if isinstance(arg, Reg)}
        return instr.kind is Kind.PURE and len(sources) == 1 and sources <= waiting.keys()

    for node in code.nodes:
        if isinstance(node, Instr) and (_unpacks(node) or (has_brief_branches and follows_one(node))):
            waiting[node] = None
            continue
        if isinstance(node, Instr) and _may_be_crossed(node):
            place(map(_source, (*node.args, node.when or 0)) if waiting else ())
        elif isinstance(node, Branch) and node.brief:
            place(map(_source, (node.condition, *(operand for arm in node.codes for operand in arm.operands()))))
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
