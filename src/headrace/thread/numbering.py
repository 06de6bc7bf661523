"""Placing instructions: each pure one is emitted once, and as far out of its loops as its operands allow."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from headrace.ir import DType, Location
from headrace.thread.code import Branch, Code, Instr, Kind, Loop, Operand, Reg


class Emitter:
    """Builds structured code. A loop or a branch joins its parent only once it is complete, so whatever is hoisted
    while its body is being built lands in front of it."""

    def __init__(self) -> None:
        self.top = self.code = Code()
        self.location: Location | None = None

    def pure(
        self, op: str, dtype: DType | None, args: Sequence[Operand], widths: Sequence[int], detail: Any = None
    ) -> Sequence[Reg]:
        """The results, of these `widths`, of an instruction that only computes."""
        if (found := self.recall(op, dtype, args, detail)) is not None:
            return found
        home = self.code
        if home.is_loop:
            deepest = max([arg.code.depth for arg in args if isinstance(arg, Reg)], default=0)
            while home.is_loop and home.depth > deepest and home.parent is not None:
                home = home.parent
        instr = Instr(op, dtype, args, detail, location=self.location)
        instr.results = home.known[op, dtype, detail, *args] = [Reg(bits, home, instr) for bits in widths]
        home.nodes.append(instr)
        return instr.results

    def recall(self, op: str, dtype: DType | None, args: Sequence[Operand], detail: Any = None) -> Sequence[Reg] | None:
        """The results of such a pure instruction, if one has already run."""
        key: Hashable = (op, dtype, detail, *args)
        code: Code | None = self.code
        while code is not None:
            if (found := code.known.get(key)) is not None:
                return found
            code = code.parent
        return None

    def emit(
        self,
        op: str,
        dtype: DType | None = None,
        args: Sequence[Operand] = (),
        widths: Sequence[int] = (),
        detail: Any = None,
        *,
        kind: Kind = Kind.EFFECT,
        when: Operand = 1,
        tied: int = 0,
    ) -> Sequence[Operand]:
        """The results of an instruction that stays where it is put."""
        if when == 0:
            return [*args[:tied], *[0] * (len(widths) - tied)]
        instr = Instr(op, dtype, args, detail, kind, when if isinstance(when, Reg) else None, tied, self.location)
        instr.results = [Reg(bits, self.code, instr) for bits in widths]
        self.code.nodes.append(instr)
        return instr.results

    def asm(
        self,
        text: str,
        args: Sequence[Operand] = (),
        widths: Sequence[int] = (),
        *,
        kind: Kind = Kind.EFFECT,
        when: Operand = 1,
        tied: int = 0,
    ) -> Sequence[Operand]:
        """An instruction in the vendor's own words. Immediates print as integers: see `register` where none fits."""
        if kind is Kind.PURE and when == 1 and not tied:
            return self.pure("asm", None, args, widths, text)
        return self.emit("asm", None, args, widths, text, kind=kind, when=when, tied=tied)

    def loop(
        self,
        inits: Sequence[Operand],
        widths: Sequence[int],
        trip: Callable[[Sequence[Reg]], tuple[Sequence[Operand], Operand]],
    ) -> Sequence[Reg]:
        """A loop of at least one trip. `trip` builds its body, and gives the next values and whether to go on."""
        outer = self.code
        self.code = body = Code(outer, True, outer.depth + 1)
        loop = Loop(inits, [Reg(bits, body) for bits in widths], body)
        body.yields, loop.again = trip(loop.carried)
        self.code = outer
        loop.results = [Reg(bits, outer) for bits in widths]
        outer.nodes.append(loop)
        return loop.results

    def branch(
        self,
        condition: Operand,
        then: Callable[[], Sequence[Operand] | None],
        otherwise: Callable[[], Sequence[Operand] | None] = tuple,
        widths: Sequence[int] = (),
        uniform: bool = True,
        final: bool = False,
        brief: bool = False,
    ) -> Sequence[Operand]:
        """A branch whose arms are what the two functions build and return."""
        if not isinstance(condition, Reg):
            return (then() if condition else otherwise()) or ()
        outer, arms = self.code, []
        for build in (then, otherwise):
            self.code = arm = Code(outer, False, outer.depth + 1)
            arm.yields = build() or ()
            arms.append(arm)
        self.code = outer
        results = [Reg(bits, outer) for bits in widths]
        outer.nodes.append(Branch(condition, arms[0], arms[1], results, uniform, final, brief))
        return results
