"""The caller's current stream, which PyTorch knows if it is in use."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def torch_on_gpu() -> Any:
    """PyTorch, if the program has imported a build of it for GPUs."""
    torch = sys.modules.get("torch")
    return torch if hasattr(getattr(torch, "_C", None), "_cuda_getCurrentRawStream") else None


def _default_stream(index: int) -> int:
    return 0


def finder() -> Callable[[int], int]:
    """A function from a device's index to the caller's current stream on it."""
    torch = torch_on_gpu()
    return torch._C._cuda_getCurrentRawStream if torch else _default_stream
