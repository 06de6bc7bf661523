"""Which faults the simulator looks for, and in which order it runs things."""

from __future__ import annotations

import os
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Checks:
    """Bounds, alignment, deadlock and barrier counts are always checked; these checks can be chosen."""

    races: bool = True
    """Races on shared memory, between warps and with the asynchronous engines."""
    fences: bool = True
    """Missing proxy, tensor-map and `wgmma` fences."""
    tensor_fences: bool = True
    """Missing `tcgen05` fences between one warp's use of tensor memory and another's."""
    registers: bool = True
    """Registers touched while a `wgmma` owns them."""
    uninitialized: bool = True
    """Reads of shared memory that nothing wrote."""
    global_races: bool = False
    """Races on global memory between programs."""
    global_warp_races: bool = False
    """Races on global memory between the warps of one program."""
    seed: int | None = None
    """Varies the order of programs, warps and completions. None runs warps together and completes all things late."""
    step_limit: int = 10_000_000
    """The most instructions that one program may run."""

    @classmethod
    def from_environment(cls) -> Checks:
        """The defaults, as changed by `HEADRACE_CHECKS` and `HEADRACE_SEED`.

        `HEADRACE_CHECKS` is a list with commas, applied from left to right: `all`, `none`, the name of a check
        to turn it on, the name after a minus sign to turn it off, or `step_limit=N`.
        """
        names = [field.name for field in fields(cls) if isinstance(field.default, bool)]
        chosen: dict[str, Any] = {}
        for word in os.environ.get("HEADRACE_CHECKS", "").replace(",", " ").split():
            if word in ("all", "none"):
                chosen.update(dict.fromkeys(names, word == "all"))
            elif word.removeprefix("-") in names:
                chosen[word.removeprefix("-")] = not word.startswith("-")
            elif word.startswith("step_limit="):
                chosen["step_limit"] = _whole_number("step_limit in HEADRACE_CHECKS", word.partition("=")[2])
            else:
                raise ValueError(
                    f"HEADRACE_CHECKS holds {word!r}, but takes all, none, step_limit=N, "
                    f"or one of these with or without a minus sign: {', '.join(names)}"
                )
        if seed := os.environ.get("HEADRACE_SEED"):
            chosen["seed"] = _whole_number("HEADRACE_SEED", seed)
        return cls(**chosen)


def _whole_number(what: str, text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError(f"{what} must be a whole number, not {text!r}")
    return int(text)
