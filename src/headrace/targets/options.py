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
    infer_boxes: bool = True  # whether pointer accesses may become TMA copies
    persistent: bool = True  # whether one CTA may run many programs in turn
    specialize: bool = True  # whether loops that do not ask for it may be split between warps
    multicast: bool = True  # whether two CTAs may share their loads
    choose_counts: bool = True  # whether other numbers of warps and stages may be used, if they should be quicker
    share_ctas: bool = True  # whether very small programs may run several to a CTA
    spread_rows: bool = True  # whether a very long row may be spread over a cluster of CTAs
    overlap_dots: bool = True  # whether one iteration's arithmetic may run under another's dots
    swap_operands: bool = True  # whether a dot may be computed transposed
    prefetch: bool = True  # whether loops that are not pipelined ask the L2 cache for later trips' data
    widen_rows: bool = True  # whether tiles may be compiled twice or moved, so that most accesses are wide
    alternate: bool = True  # whether two consumers may take a CTA's programs in turn
    global_prefetch: int = 0  # AMD: stages that a loaded tile spends in registers before it is stored to LDS
    local_prefetch: int = 0  # AMD: stages between reading an operand from LDS and its dot
    use_async_copy: bool = False  # AMD: whether tiles go straight from global memory to LDS
    waves_per_eu: int = 0  # AMD: the occupancy that registers must allow; 0, as in the next two, is our choice
    matrix_instr_nonkdim: int = 0  # AMD: the side of an MFMA
    kpack: int = 0  # AMD: how many instructions' depth is read at a time
    schedule_hint: str = "none"  # AMD: how LLVM is told to order a loop's instructions
    launch_cooperative_grid: bool = False  # no hint: all programs must then be resident at once
    guards: bool = True  # False for code that will be launched by someone who checks none
