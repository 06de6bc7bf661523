"""Arguments that are worked out from the others."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from headrace.runtime.jit import KernelInterface
from headrace.runtime.kernels.kernel import CompiledKernel
from headrace.runtime.launch.placement import Placement


class Heuristics(KernelInterface[Any]):
    def __init__(self, fn: Any, arg_names: Sequence[str], values: Mapping[str, Callable[..., Any]]) -> None:
        self.fn, self.arg_names, self.values = fn, arg_names, values

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn.run(*args, **self._completed(args, kwargs))

    def _specialize(self, /, *args: Any, **kwargs: Any) -> tuple[CompiledKernel | None, Placement]:
        return self.fn._specialize(*args, **self._completed(args, kwargs))

    def _completed(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        known = dict(zip(self.arg_names, args, strict=False), **kwargs)
        for name, rule in self.values.items():
            known[name] = kwargs[name] = rule(known)
        return kwargs


def heuristics(values: Mapping[str, Callable[..., Any]]) -> Callable[[Any], Heuristics]:
    """Work some arguments out from the others. Each function is given a dict of those, and of the earlier results."""
    return lambda fn: Heuristics(fn, fn.arg_names, values)
