"""Triton's way of naming a chip."""

from __future__ import annotations

from dataclasses import dataclass

from headrace.runtime.errors import ArgumentTypeError
from headrace.runtime.launch import placement
from headrace.targets import Target, target_named


@dataclass(frozen=True)
class GPUTarget:
    backend: str
    arch: int | str
    warp_size: int = 32

    @classmethod
    def of(cls, target: Target) -> GPUTarget:
        return cls(target.vendor, target.arch if target.vendor == "cuda" else target.name, target.lanes)


def target_for(target: GPUTarget | Target | str | None) -> Target:
    if isinstance(target, Target):
        return target
    if isinstance(target, str):
        return target_named(target)
    if target is None:
        return placement.by_default().target
    if not isinstance(target, GPUTarget):
        raise ArgumentTypeError(f"a target is a GPUTarget or a name such as 'sm_90', not {target!r}")
    if target.backend == "cpu":
        return placement.on_host().target
    return target_named(f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch))
