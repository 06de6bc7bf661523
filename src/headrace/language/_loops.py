"""What a loop can run over. These only hold their arguments: the front end builds the loop."""

from __future__ import annotations

import builtins
from typing import Any

from headrace.ir import CompileError
from headrace.language._constants import base_value, plain
from headrace.language._tensor import static_int


class range(base_value):
    """Python's `range`, with hints on how to compile the loop. No hint changes what the loop computes."""

    def __init__(
        self,
        arg1: Any,
        arg2: Any = None,
        step: Any = None,
        num_stages: int | None = None,
        loop_unroll_factor: int | None = None,
        disallow_acc_multi_buffer: bool = False,
        flatten: bool = False,
        warp_specialize: bool = False,
        disable_licm: bool = False,
    ) -> None:
        arg1, arg2, step = plain((arg1, arg2, step))
        self.start: Any = 0 if arg2 is None else arg1
        self.end = arg1 if arg2 is None else arg2
        self.step = 1 if step is None else step
        if isinstance(self.step, int) and self.step == 0:
            raise CompileError("the step of a range must not be zero")
        self.num_stages = _count(num_stages, "num_stages")
        self.loop_unroll_factor = _count(loop_unroll_factor, "loop_unroll_factor")
        self.flatten, self.warp_specialize = bool(flatten), bool(warp_specialize)

    def unrolled(self) -> builtins.range:
        bounds = self.start, self.end, self.step
        return builtins.range(*(static_int(bound, "each bound of an unrolled loop") for bound in bounds))


def _count(value: object, what: str) -> int | None:
    return None if plain(value) is None else static_int(plain(value), what)


class static_range(range):
    """A range with constant bounds. Its loop is unrolled, and the index is a constant."""

    def __init__(self, arg1: Any, arg2: Any = None, step: Any = None) -> None:
        super().__init__(arg1, arg2, step)


class condition(base_value):
    """The test of a `while` loop, with a hint that has no effect here."""

    def __init__(self, arg1: Any, disable_licm: bool = False) -> None:
        self.condition = plain(arg1)
