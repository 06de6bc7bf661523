"""Assertions, and the ops that have no place on this chip."""

from __future__ import annotations

from headrace import ir
from headrace.ir import CompileError
from headrace.lower.context import Lowering, Rules
from headrace.lower.ops import control

RULES = Rules()


@RULES.rule(ir.Assert)
def assert_(cx: Lowering, op: ir.Assert) -> None:
    control.check(cx, op, lambda failed: cx.b.emit("trap", detail=f"assertion `{op.message}` failed", when=failed))


@RULES.rule(ir.InlineAsm)
def inline_asm(cx: Lowering, op: ir.InlineAsm) -> None:
    message = f"inline assembly is taken to be PTX, which {cx.target.name} cannot run"
    raise CompileError(message, op.location, "choose plain Triton code here with tl.target_info.is_hip()")


@RULES.rule(ir.Print)
def print_(cx: Lowering, op: ir.Print) -> None:
    message = f"tl.device_print needs ROCm's device library, which Headrace does not link for {cx.target.name}"
    raise CompileError(message, op.location, "HEADRACE_INTERPRET=1 prints, with arrays on the host")
