"""What a program can learn about where it runs."""

from __future__ import annotations

from headrace.language._dtypes import int32, int64
from headrace.language._elementwise import inline_asm_elementwise
from headrace.language._tensor import tensor
from headrace.language._trace import primitive, trace


@primitive
def globaltimer() -> tensor:
    """The chip's clock, in nanoseconds."""
    return inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", (), int64, is_pure=False, pack=1)


@primitive
def smid() -> tensor:
    """The number of the multiprocessor."""
    return inline_asm_elementwise("mov.u32 $0, %smid;", "=r", (), int32, is_pure=True, pack=1)


@primitive
def num_warps() -> int:
    """The `num_warps` of the launch, as a constant."""
    return trace().settings.num_warps


@primitive
def num_threads() -> int:
    """The threads in `num_warps` warps, as a constant."""
    return 32 * num_warps()
