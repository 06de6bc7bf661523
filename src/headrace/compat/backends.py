"""`triton.backends` and its modules. PyTorch reads them to learn whether it can compile, and for its cache keys."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace import store
from headrace.runtime.driver import Driver
from headrace.runtime.kernels.target import GPUTarget
from headrace.runtime.options import LaunchOptions

__all__ = [
    "Backend",
    "BaseBackend",
    "CUDABackend",
    "CUDAOptions",
    "CudaDriver",
    "DriverBase",
    "GPUDriver",
    "GPUTarget",
    "backends",
]

DriverBase = GPUDriver = CudaDriver = Driver
CUDAOptions = LaunchOptions


class BaseBackend:
    binary_ext = "cubin"

    def __init__(self, target: GPUTarget) -> None:
        self.target = target

    @staticmethod
    def supports_target(target: GPUTarget) -> bool:
        return target.backend in ("cuda", "hip", "cpu")

    def hash(self) -> str:
        return store.key(self.target)

    def parse_options(self, options: Mapping[str, Any]) -> LaunchOptions:
        return LaunchOptions.parse(options, strict=False)


CUDABackend = BaseBackend


@dataclass(frozen=True)
class Backend:
    compiler: type[BaseBackend]
    driver: type[Driver]


backends = {"nvidia": Backend(CUDABackend, CudaDriver)}
