"""What a user can ask of a compilation."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """Hints, never meaning: none changes a result beyond the rounding of a sum. What does not fit is scaled down."""

    num_warps: int = 4
    num_stages: int = 3
    num_ctas: int = 1
    maxnreg: int | None = None
    enable_fp_fusion: bool = True
    enable_reflect_ftz: bool = True  # whether libdevice flushes fp32 subnormals
    infer_boxes: bool = True  # whether pointer accesses may become bulk copies
    persistent: bool = True  # whether one block may run many programs in turn
    specialize: bool = True  # whether loops that do not ask for it may be split between warps
    overlap_dots: bool = True  # whether one iteration's arithmetic may run under another's dots
    guards: bool = True  # False for code that will be launched by someone who checks none
