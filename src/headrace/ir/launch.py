"""What the passes have decided about a kernel as a whole. It is part of the IR, and of its text."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from headrace.ir.plan import Guard, Within


@dataclass(frozen=True)
class Limits:
    """What a kernel gives up in order to fit on the chip. By default, nothing."""

    stages: int = 64  # the deepest pipeline
    staging_bytes: int | None = None  # of shared memory, for one TMA store
    exchange_bytes: int = 32768  # of shared memory, for one change of layout
    teams: bool = True  # whether warps may be specialised; their rings are never freed for other uses
    inferred_tma: bool = True  # whether pointer accesses may become TMA copies, which always need a buffer
    lasting_staging: bool = True  # whether a TMA store may keep its buffer while the kernel goes on
    cluster: bool = True  # whether a program may be spread over several CTAs, which then need room for exchanges
    tmem: bool = True  # whether accumulators may be in TMEM
    tmem_rings: bool = True  # whether they may have several buffers there
    tmem_operands: bool = True  # whether A operands may be there too


@dataclass
class Launch:
    """Each field is set by one pass, and read by later ones. At the end they become the `LaunchPlan`."""

    warps: int = 0  # those that compute; zero until a compilation begins
    explicit: bool = False  # whether its author wrote the layouts, buffers and synchronisation, in Gluon
    stages: int = 0  # of each loop that names no depth of its own; likewise
    wants_producer: bool = True  # whether loops that do not ask for one may get one
    ctas: int = 1  # the CTAs of a cluster that share each program
    parts: int = 1  # the programs that each of the user's has been split into, along the grid's first axis
    cooperative: bool = False  # whether its launches promise that all programs are resident at once
    persistent: bool = False  # whether each CTA runs many programs, one after the other
    ping_pong: bool = False  # whether two teams of consumers take those programs alternately
    halves: bool = False  # whether two teams each take half of a program's rows, and ping-pong at the MMA warp
    paired_if: Within | None = None  # the launches whose CTAs come in pairs that share TMA loads
    mma_pairs: bool = False  # whether CTAs come in pairs, of which the first issues the MMAs of both
    stealing: bool = False  # whether the whole grid is launched, and CTAs take over programs that have not started
    longest_round: int = 0  # if CTAs come in rounds, the most programs that one runs
    speculative: bool = False  # whether there are teams, or an order of dots, that no loop asked for
    registers: int | None = None  # the most for each thread, before any teams trade them
    resident: int = 1  # the CTAs on a multiprocessor, among which the registers were shared
    scratch_bytes: int = 0  # of global memory, for the tensor maps that each CTA builds
    limits: Limits = Limits()
    assumed: dict[Guard, None] = field(default_factory=dict, init=False)  # the guards that the code relies on
    refused: frozenset[Guard] = field(default=frozenset(), init=False)  # those that a launch has shown false

    def clone(self) -> Launch:
        twin = replace(self)
        twin.assumed, twin.refused = dict(self.assumed), self.refused
        return twin
