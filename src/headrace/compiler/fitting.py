"""What a compilation gives up, step by step, when its kernel does not fit in shared memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

from headrace import ir
from headrace.ir import Kernel, Remarks


@dataclass(frozen=True)
class Budget:
    stages: int = 64  # the deepest pipeline
    staging_bytes: int | None = None  # for one bulk store
    exchange_bytes: int = 32768  # for one change of layout

    def tighter(self, kernel: Kernel, deepest: int) -> Budget | None:
        """The next thing to try. Depth matters most to speed, so scratch memory shrinks first at every depth."""
        if self.exchange_bytes > 8192:
            return replace(self, staging_bytes=32768, exchange_bytes=8192)
        if self.staging_bytes != 16384 and kernel.find(ir.StoreBox):
            return replace(self, staging_bytes=16384)
        stages = min(self.stages, deepest)
        return Budget(stages - 1) if stages > 1 else None

    def explain(self, kernel: Kernel, deepest: int, remarks: Remarks) -> None:
        if self.stages < deepest:
            reason = f"{deepest} stages do not fit in shared memory, so there are {self.stages}"
            remarks.missed(kernel.location, "full depth", reason, "smaller blocks leave room for more")
