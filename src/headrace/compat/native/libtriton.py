"""`triton._C.libtriton.nvidia.cublas`, which here reaches cuBLAS through PyTorch."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

__all__ = ["nvidia"]


class CublasLt:
    def __init__(self, workspace: Any) -> None:
        """PyTorch has a workspace of its own."""

    def matmul(self, a: Any, b: Any, out: Any) -> None:
        """`out = a @ b.T`."""
        import torch

        if a.element_size() == 1:
            one = torch.ones((), device=a.device)
            torch._scaled_mm(a, b.T, one, one, out_dtype=out.dtype, use_fast_accum=True, out=out)
        else:
            torch.matmul(a, b.T, out=out)

    def gemm(self, a: Any, b: Any, c: Any, out: Any, alpha: float, beta: float) -> None:
        """`out = alpha * a @ b.T + beta * c`."""
        import torch

        if a.element_size() == 1:  # which addmm does not take
            out.copy_(torch.addmm(c.half(), a.half(), b.half().T, alpha=alpha, beta=beta))
        else:
            torch.addmm(c, a, b.T, alpha=alpha, beta=beta, out=out)


nvidia = SimpleNamespace(cublas=SimpleNamespace(CublasLt=CublasLt))
