"""The keywords of a launch that are not the kernel's arguments."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.runtime import knobs
from headrace.runtime.errors import BrokenRule
from headrace.targets import Target


@dataclass(frozen=True)
class LaunchOptions:
    num_warps: int = 4
    num_stages: int = 3
    num_ctas: int = 1
    maxnreg: int | None = None
    enable_fp_fusion: bool = True
    enable_reflect_ftz: bool = True
    infer_boxes: bool = True
    persistent: bool = True
    specialize: bool = True
    multicast: bool = True
    spread_rows: bool = True
    overlap_dots: bool = True
    prefetch: bool = True
    global_prefetch: int = 0
    local_prefetch: int = 0
    use_async_copy: bool = False
    waves_per_eu: int = 0
    matrix_instr_nonkdim: int = 0
    kpack: int = 0
    schedule_hint: str = "none"
    guards: bool = True
    debug: bool = False
    sanitize_overflow: bool = True
    default_dot_input_precision: str = "tf32"
    launch_pdl: bool = False
    launch_cooperative_grid: bool = False

    def without(self, switch: str) -> LaunchOptions:
        off: dict[str, Any] = {switch: False}
        return dataclasses.replace(self, **off)

    @classmethod
    def parse(cls, given: Mapping[str, Any], *, strict: bool = True, target: Target | None = None) -> LaunchOptions:
        """None asks for the default. If `strict`, a keyword that means nothing is a KeyError."""
        chosen: dict[str, Any] = {
            "enable_fp_fusion": knobs.language.default_fp_fusion,
            "default_dot_input_precision": knobs.language.fp32_default,
            **dict.fromkeys(_disabled(), False),
        }
        for name, value in (*(target.defaults if target else ()), *given.items()):
            if name in _FIELDS:
                if value is not None:
                    chosen[name] = _count(name, value) if name in COUNTS else type(getattr(cls, name))(value)
                    _check_range(name, chosen[name])
            elif strict and name not in _IGNORED:
                raise KeyError(f"Keyword argument {name} was specified but unrecognised")
        chosen["debug"] = chosen.get("debug") or knobs.runtime.debug
        if chosen.get("launch_pdl") or chosen.get("launch_cooperative_grid") or not chosen.get("guards", True):
            chosen["persistent"] = False  # whoever asks for these counts on one block for each program
        return cls(**chosen)


_FIELDS = frozenset(field.name for field in dataclasses.fields(LaunchOptions))
COUNTS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_RANGES: dict[str, tuple[object, ...]] = {
    "waves_per_eu": tuple(range(9)),
    "matrix_instr_nonkdim": (0, 16, 32),
    "kpack": (0, 1, 2),
    "schedule_hint": ("none", "interleave", "attention", "memory-bound-attention"),
}
# These steer parts of Triton that Headrace does not have. None of them changes what a kernel means.
_IGNORED = frozenset(["extern_libs", "instrumentation_mode", "ptx_version", "ptx_options", "warp_size", "arch"])
_IGNORED |= {"allow_flush_denorm"}


def _check_range(name: str, value: object) -> None:
    if name in _RANGES and value not in _RANGES[name]:
        raise BrokenRule(f"{name} must be one of {', '.join(map(repr, _RANGES[name]))}, but it is {value!r}")


def _disabled() -> list[str]:
    names = knobs.compilation.disable.replace(",", " ").split()
    switches = [field.name for field in dataclasses.fields(LaunchOptions) if field.default is True]
    if unknown := [name for name in names if name not in switches]:
        raise BrokenRule(f"HEADRACE_DISABLE holds {unknown[0]!r}, but takes only {', '.join(switches)}")
    return names


def _count(name: str, value: Any) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise BrokenRule(f"{name} must be an integer, but it is {value!r}") from None
    if name in ("num_warps", "num_ctas") and (count < 1 or count & (count - 1)):
        raise BrokenRule(f"{name} must be a power of 2, but it is {count}")
    if count < 0:
        raise BrokenRule(f"{name} must not be negative, but it is {count}")
    return count
