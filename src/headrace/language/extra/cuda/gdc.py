"""Overlapping a kernel with its neighbours in a stream. Before Hopper kernels never overlap, and these do nothing."""

from __future__ import annotations

from headrace.language._elementwise import inline_asm_elementwise
from headrace.language._trace import primitive
from headrace.language.target_info import cuda_capability_geq


def _control(action: str) -> None:
    if cuda_capability_geq(9):
        inline_asm_elementwise(f"griddepcontrol.{action};", "", (), (), is_pure=False, pack=1)


@primitive
def gdc_wait() -> None:
    """Wait until the previous kernel has finished and its stores can be seen."""
    _control("wait")


@primitive
def gdc_launch_dependents() -> None:
    """Let the next kernel start, once every program has come here."""
    _control("launch_dependents")
