"""An autotuner's candidates."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Hook = Callable[..., object]


@dataclass(eq=False)
class Config:
    """One candidate: values for some of the kernel's parameters, and options. `pre_hook` is given all the arguments."""

    kwargs: dict[str, Any]
    num_warps: int = 4
    num_stages: int = 3
    num_ctas: int = 1
    maxnreg: int | None = None
    pre_hook: Hook | None = None
    ir_override: None = None

    def all_kwargs(self) -> dict[str, Any]:
        merged = {**self.kwargs}
        for name in ("num_warps", "num_ctas", "num_stages", "maxnreg", "ir_override"):
            if (value := getattr(self, name)) is not None:
                merged[name] = value
        return merged

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and (self.all_kwargs(), self.pre_hook) == (other.all_kwargs(), other.pre_hook)

    def __hash__(self) -> int:
        return hash((frozenset(self.all_kwargs().items()), self.pre_hook))

    def __str__(self) -> str:
        return ", ".join(f"{name}: {value}" for name, value in self.all_kwargs().items())
