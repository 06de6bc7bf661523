"""What every vendor's assembler gives."""

from __future__ import annotations

from dataclasses import dataclass

from headrace.ir import HeadraceError


class AssemblerError(HeadraceError):
    """The assembler is missing, or has refused the code."""


@dataclass(frozen=True)
class Binary:
    cubin: bytes  # or a code object, for AMD
    registers: int
    spill_bytes: int
    notes: tuple[str, ...]  # ptxas's C75xx lines: it has serialised wgmma, or ignored setmaxnreg
