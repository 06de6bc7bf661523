"""How the meaning of an op is declared, and what it can see of the launch.

A tile is held as any array that *broadcasts* to its shape. So a constant stays one number, `rows[:, None] < M` is
worked out once for each row, and scalar code runs unchanged on whole arrays, which is how reductions get their speed.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import singledispatch
from typing import Any

import numpy as np

from headrace.interpret.memory import Memory
from headrace.ir import DType, InvalidIR, Op, Shape

Array = Any  # an ndarray, or a NumPy scalar
Function = Callable[..., Any]
Library = Callable[[str, tuple[DType, ...], DType], str]


@dataclass
class Launch:
    grid: tuple[int, int, int]
    memory: Memory
    library: Library | None
    check_promises: bool
    program: tuple[int, int, int] = (0, 0, 0)  # the one that is running


@singledispatch
def rule(op: Op, launch: Launch) -> Function:
    """The function that an op without regions computes. It is made once for a launch, and never changes its arguments.

    That of an elementwise op takes the operands as they are held. Any other takes one argument for each operand field:
    None, an array of the full shape, or a tuple of them. Several results are returned as a sequence.
    """
    raise InvalidIR(f"the interpreter cannot run `{op.mnemonic}`, which only has a meaning on a chip")


def expanded(held: Array, shape: Shape) -> Array:
    if held.shape == shape:
        return held
    full = np.empty(shape, held.dtype)
    full[...] = held
    return full


def packs(tile: Array, pack: int) -> np.ndarray:
    """The elements in rows of `pack`. A last row that would be short is filled with repeats."""
    return np.resize(tile, (-(-tile.size // pack), pack))
