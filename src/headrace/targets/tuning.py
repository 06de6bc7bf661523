"""How quick a chip's units are, and the thresholds by which the passes choose between forms that are all correct."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    """What one multiprocessor does in a cycle. The first three follow from the vendor's peak figures."""

    product_bytes: int  # multiply-adds in the tensor cores, times the size of an operand
    arithmetic: int  # fp32 operations
    special: int = 16  # exponentials, reciprocals and the like
    copied_bytes: int = 64  # from the L2 cache
    dot_latency: int = 100  # cycles, from the end of a dot in the tensor cores until threads have its result


@dataclass(frozen=True)
class Overhead:
    """What a thread needs beside its tiles, for addresses, row statistics and temporaries."""

    registers: int
    held: float = 1  # the share of its live tiles that it holds at once
    per_access: float = 0.75  # for the address of each in a loop, where those are counted


@dataclass(frozen=True)
class Overheads:
    """By what the thread does. `analysis/pressure.py` makes a count of registers from these."""

    no_dots: Overhead = Overhead(18, held=0.8)
    dots: Overhead = Overhead(92)  # what the assembler takes if it is free to
    tight_dots: Overhead = Overhead(71)  # the least with which it does not spill
    paced_dots: Overhead = Overhead(48)  # MFMAs whose operands are counted too, or are read as they are needed
    consumer: Overhead = Overhead(48)  # another team has the addresses
    default_team: Overhead = Overhead(64)  # beside MMAs in TMEM; it has the kernel's other work to do
    tmem_reader: Overhead = Overhead(24)


@dataclass(frozen=True)
class Costs:
    """The model by which warps are chosen. `tools/regret.py` judges it against a sweep; docs/performance.md has more.

    The figures were fitted together, so each also stands for whatever usually comes with it. Where there are two, the
    first is for a kernel with no dot.
    """

    # Instructions, for each of these
    indexing: float = 1.6
    access: float = 4.6
    shuffle: float = 2.3
    operand_read: float = 0.5
    barrier: float = 18
    program: float = 14

    # Cycles
    issue: float = 0.35  # of a multiprocessor, for one instruction of one warp
    dependent_issue: tuple[float, float] = (5.7, 1.0)  # of a warp that runs alone, likewise
    memory_latency: float = 250
    barrier_latency: float = 21
    reduction_latency: float = 600
    warp_latency: float = 51  # that a CTA is resident before it starts and after it ends, for each of its warps
    cta_start: float = 240  # from one CTA's start to the next's
    warp_start: float = 31  # likewise for each warp, if that is longer

    bytes_per_cycle: tuple[float, float] = (18, 34)  # the operands of dots mostly come from the L2 cache
    spill: float = 2.7  # the instructions added, in proportion, when twice the registers are needed
    overlap: float = 2.5  # the norm that sums the times of the units: one if they take turns, infinite if they never do
    unknown_trips: int = 16  # of a loop whose bounds are not constants
    few_residents: int = 4  # with more CTAs, rounding their number down would only magnify the error in the registers
    most_warps: int = 16  # a CTA of more is alone on its multiprocessor as soon as a thread needs 33 registers
    warp_mma_slowdown: float = 1.5  # of `mma.sync`, against `wgmma`
    alone: float = 0.04  # the chance that the grid is too small to share a multiprocessor
    alone_if_streaming: float = 0.18  # the same, for a kernel with no dot that loops over data of any length
    least_gain: float = 0.06  # for which the user's count is set aside; each further doubling must gain a little more
    step_gain: float = 0.015


@dataclass(frozen=True)
class Tuning:
    """Only speed rests on these. The defaults were chosen on Hopper, the one chip on which anything was measured.

    A *wave* is one program for each multiprocessor.
    """

    costs: Costs = Costs()

    # Registers, of one thread
    overheads: Overheads = Overheads()
    producer_registers: tuple[int, ...] = (40, 24)  # for a team that only issues TMA loads or MMAs, best first
    copier_registers: tuple[int, ...] = (104, 72, 56)  # for one that computes a tile of addresses, best first
    entry_registers: int = 168  # the most that a thread starts with, before teams trade them
    issuer_registers: int = 32  # the least for a team of one warp, beside accumulators in TMEM
    worker_registers: int = 56  # the least for any other team there
    light_tile_registers: int = 24  # with no more, a multiprocessor holds nearly all the warps that it can
    register_slack: float = 9 / 8  # the assembler gives up about so many in order to reach an occupancy
    harmless_spill_bytes: int = 64  # a speculative kernel that spills more is compiled again, more plainly

    # Loops
    bytes_in_flight: int = 32768  # on a multiprocessor; with fewer, a pipeline of two stages gets a third
    streamed_rows: int = 32  # a product of no more is bound by memory
    lone_ring_bytes: int = 196608  # what the rings of a CTA grow to, if it has a multiprocessor to itself
    shared_ring_bytes: int = 163840  # the least that keeps the tensor cores fed, for several consumers together
    deepest_ring: int = 10  # stages; each lengthens the prologue
    unrolled_trips: int = 64
    batched_trips: int = 8  # of a longer loop, whose loads would leave fewer than `bytes_in_flight` on their way
    unrolled_instructions: int = 4096  # before folding, which leaves about what the instruction cache holds
    unrolled_multiply_adds: int = 4096  # of a thread, fp64 counting double; with more, its dots become loops
    rolled_multiply_adds: int = 512  # that are left of one such dot
    smallest_skipped_mask: int = 8  # elements for each thread; fewer cost less than a test and a branch
    peel_epilogue: bool = False  # whether a pipeline drains after its loop, and not in further trips of it
    second_stage_gain: float = 0.05  # the share of a trip that putting dots off must save, to pay for a prologue
    ping_pong_special_share: float = 1 / 8  # of the dots' time, spent on exponentials, from which warpgroups alternate
    shortest_turn_cycles: int = (
        256  # of a wave at the matrix cores, if it is to cover LDS and a barrier; never measured
    )
    operand_batch: int = 4  # MFMAs whose operands are read together, where they are spread out; never measured
    overlapped_operand_bytes: int = 65536  # for unrolled dots, so that one runs while the next one's are written
    heavy_elements: int = 256  # special functions on a larger tile go to the default partition
    computing_warps: int = 16  # with teams; more would leave each too few registers
    short_trip_bytes: int = 2048  # a trip that loads no more is shorter than memory's latency: prefetch two ahead
    copied_ops: int = 256  # the most that are written twice, in order to widen accesses

    # Layouts, and exchanges between threads
    recomputed_ops: int = 32  # on whole tiles. Data that takes more, as random numbers do, is converted instead
    conversion_barrier_lines: int = 24  # what a conversion's barrier costs, in lines of global memory
    tight_exchange_bytes: int = 8192  # for one conversion, in a kernel that would not fit otherwise
    row_order_gain: float = 0.2  # of the reading of a left operand, for which threads take other rows of it
    reduction_chains: int = 4  # independent ones; enough to hide an ALU's latency
    folded_partials: int = 8  # a thread folds so many warps' partial results sooner than lanes can share the work
    read_partials: int = 64  # with more for each thread, a second trip through shared memory is cheaper
    gather_shuffles: int = 4  # for one element, which may be in any of so many registers; with more, memory is quicker
    smallest_cluster_reduction: int = 256  # elements; each CTA of a cluster reduces a smaller tile by itself

    # Stores and loads by TMA
    smallest_fed_product: int = 4096  # elements of the result, where TMA feeds `mma.sync`; never measured
    smallest_tma_store: int = 8192  # bytes; a smaller tile is quicker to store directly
    smallest_tma_run: int = 2048  # bytes of neighbouring rows in a gathered tile; shorter runs stay with `cp.async`
    most_tma_runs: int = 8  # of one tile: each takes registers of the producer's
    double_staging_bytes: int = 8192  # a tile this small gets a second staging buffer
    narrowest_slice: int = 64  # bytes in a row
    slice_bytes: int = 16384  # what a store is cut into when its whole tile finds no room
    smallest_multicast: int = 16384  # bytes; a smaller tile is not worth keeping two CTAs in step for

    # CTAs on a multiprocessor
    longest_row: int = 65536  # registers that are reduced at once; a longer row is spread over a cluster
    brief_program_cycles: int = 4096  # about what a launch itself costs; no shorter one gets code for a small grid
    smallest_split_product: int = 16384  # elements of a result, from which a small grid has its tiles split
    small_program_bytes: int = 4096  # a program of one warp that moves no more shares its CTA
    band_programs: tuple[int, int] = (2, 64)  # the least and the most that a band of the grid is wide
    sharers: int = 4  # such programs to a CTA
    mbarrier_bytes: int = 512  # of shared memory, for a whole kernel with teams, at a generous guess
    most_resident: int = 3  # of a kernel with teams
    longest_round: int = 8  # the most programs of unequal length that one CTA runs; a power of two
    short_program_cycles: int = 16384  # with more, what a CTA's start costs is less than what such rounds leave uneven
    sorted_waves: int = 3  # of longer programs, which start in the order of their lengths; the L2 cache holds so many
    two_resident_waves: float = 1.5  # from which a stage is given up for a second resident CTA
    multicast_waves: float = 1  # beyond which CTAs may share TMA loads
    pair_waves: float = 1  # from which two CTAs share their MMAs; never measured
    narrowest_pair: int = 128  # columns of such an MMA; never measured
    ping_pong_accumulator_bytes: int = 65536  # the least that makes an epilogue worth hiding
    ping_pong_arithmetic_share: float = 1 / 4  # of the dots' time; with more, one warpgroup cannot keep them busy
