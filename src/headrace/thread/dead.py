"""Removing what nothing needs. The builder leaves much of it: every sum that was folded into an address, for one."""

from __future__ import annotations

from headrace.thread.code import Branch, Code, Instr, Kind, Loop, Operand, Reg


def remove_dead_code(top: Code) -> None:
    """Also drops the touches, which have served their purpose."""
    inflows: dict[Reg, tuple[Operand, ...]] = {}
    pending: list[Operand | None] = []
    for node in top.walk():
        if isinstance(node, Instr):
            if node.kind is Kind.EFFECT:
                pending += (*node.args, node.when)
        elif isinstance(node, Loop):
            pending.append(node.again)
            columns = node.inits, node.carried, node.body.yields, node.results
            for init, carried, yielded, result in zip(*columns, strict=True):
                inflows[carried], inflows[result] = (init, yielded), (carried,)
        elif isinstance(node, Branch):
            pending.append(node.condition)
            inflows.update((reg, (node.then.yields[i], node.otherwise.yields[i])) for i, reg in enumerate(node.results))
    needed: set[Reg | Instr] = set()
    while pending:
        reg = pending.pop()
        if reg.__class__ is Reg and reg not in needed:
            needed.add(reg)
            if (source := reg.source) is None:
                pending += inflows[reg]
            elif source not in needed:
                needed.add(source)
                pending += (*source.args, source.when)
    _sweep(top, needed)


def _sweep(code: Code, needed: set[Reg | Instr]) -> None:
    nodes, code.nodes = code.nodes, []
    for node in nodes:
        if isinstance(node, Instr):
            if node in needed or node.kind is Kind.EFFECT:
                code.nodes.append(node)
        elif isinstance(node, Loop | Branch):
            merged = node.carried if isinstance(node, Loop) else node.results
            kept = [i for i, reg in enumerate(merged) if reg in needed]
            node.results = [node.results[i] for i in kept]
            if isinstance(node, Loop):
                node.inits, node.carried = [node.inits[i] for i in kept], [node.carried[i] for i in kept]
            for inner in node.codes:
                inner.yields = [inner.yields[i] for i in kept]
                _sweep(inner, needed)
            if kept or any(inner.nodes for inner in node.codes):
                code.nodes.append(node)
