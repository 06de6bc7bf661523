"""The keywords of a launch that are not the kernel's arguments."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.runtime import knobs
from headrace.runtime.errors import BrokenRule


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
    overlap_dots: bool = True
    guards: bool = True
    debug: bool = False
    sanitize_overflow: bool = True
    default_dot_input_precision: str = "tf32"
    launch_pdl: bool = False
    launch_cooperative_grid: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any], *, strict: bool = True) -> LaunchOptions:
        """None asks for the default. If `strict`, a keyword that means nothing is a KeyError."""
        chosen: dict[str, Any] = {
            "enable_fp_fusion": knobs.language.default_fp_fusion,
            "default_dot_input_precision": knobs.language.fp32_default,
        }
        for name, value in given.items():
            if name in FIELDS:
                if value is not None:
                    chosen[name] = _count(name, value) if name in _COUNTS else type(getattr(cls, name))(value)
            elif strict and name not in _IGNORED:
                raise KeyError(f"Keyword argument {name} was specified but unrecognised")
        chosen["debug"] = chosen.get("debug") or knobs.runtime.debug
        return cls(**chosen)


FIELDS = frozenset(field.name for field in dataclasses.fields(LaunchOptions))
_COUNTS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
# These steer parts of Triton that Headrace does not have. None of them changes what a kernel means.
_IGNORED = frozenset(["extern_libs", "instrumentation_mode", "ptx_version", "ptx_options", "warp_size", "arch"])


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
