"""How much shared memory a kernel's rings will take, before they exist. Every choice of depth rests on this estimate.

    for ... {                                            trips     32 KB on each trip of the loop
      %a, %b = load ..., load ...     128 x 64, fp16
    }
    store_box ..., %c                 128 x 128, fp16    stored    32 KB, so 4 stages need 4 x 32 + 32 KB

Loops that follow each other use the same memory. If the estimate is too low, `compiler/fitting.py` has the true sizes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from headrace import ir
from headrace.analysis.depth import slots_for_lag
from headrace.analysis.uses import Uses
from headrace.analysis.work import tile_bytes
from headrace.ir import Dot, For, Kernel, Limits, Value
from headrace.targets import Target


@dataclass(frozen=True)
class Footprint:
    trips: dict[For, int]  # the bytes that each pipelined loop loads on a trip
    lasting: int = 0  # those that are held beside the rings throughout
    stored: int = 0  # the largest tile that is stored while the rings are held
    least: int = 0  # what a dot's operands take, even with no ring
    lengths: dict[For, int] = field(default_factory=dict)  # of loops whose rings need be no deeper than they are long
    overrides: bool = False  # whether loops are to lose the stages that they name
    storers: int = 1  # the teams that each stage such a tile

    @staticmethod
    def of(kernel: Kernel, target: Target) -> Footprint:
        loads = [op for op in kernel.body.walk() if isinstance(op, ir.Load | ir.LoadBox) and op.partition]
        return _with_producer(kernel, loads, target) if loads else _without_producer(kernel)

    def rings(self, stages: int, most: int = Limits.stages) -> int:
        """The bytes of the largest loop's rings. A loop has `stages` unless it names its own, and never over `most`.

        Each tile is taken to be loaded in the first stage, and held until the end of the last.
        """
        sizes = [self.least]
        for loop, trip in self.trips.items():
            asked = max(stages if loop.num_stages is None or self.overrides else loop.num_stages, 1)
            last_stage = min(asked, most, self.lengths.get(loop, most)) - 1
            sizes.append(trip * slots_for_lag(last_stage))
        return max(sizes)

    def total(self, stages: int, limits: Limits | None = None) -> int:
        limits = limits or Limits()
        staging = min(self.stored, limits.staging_bytes or self.stored)
        return self.lasting + self.rings(stages, limits.stages) + self.storers * staging

    def fitting(self, stages: int, candidates: Iterable[Limits], ctas: int, target: Target) -> Iterator[Limits]:
        """Those of the limits under which so many CTAs fit on a multiprocessor."""
        return (limits for limits in candidates if target.ctas_that_fit(self.total(stages, limits)) >= ctas)


def dot_loops(kernel: Kernel) -> list[For]:
    return [loop for loop in kernel.find(For) if loop.is_innermost and loop.body.find(Dot)]


def stored_tiles(loop: For) -> list[Value]:
    return [op.value for op in loop.body.walk() if isinstance(op, ir.Store | ir.StoreBox) and op.value.shape]


def _without_producer(kernel: Kernel) -> Footprint:
    """A ring is given back after its loop, so only a store within the loop needs room beside it."""
    trips, lengths, stored = {}, {}, 0
    for loop in dot_loops(kernel):
        trips[loop] = tile_bytes(op.result for op in loop.body.walk() if isinstance(op, ir.Load | ir.LoadBox))
        if known := ir.constant_range(loop):
            lengths[loop] = len(known[: Limits.stages])
        stored = max([stored, *(tile_bytes([tile]) for tile in stored_tiles(loop))])
    operands = max((tile_bytes([dot.a, dot.b]) for dot in kernel.find(Dot)), default=0)
    return Footprint(trips, stored=stored, least=operands, lengths=lengths)


def _with_producer(kernel: Kernel, loads: Iterable[ir.Op], target: Target) -> Footprint:
    """A producer runs ahead into the next loop or program, so its rings are always held, and always deep."""
    uses, lasting = Uses(kernel.body), target.tuning.mbarrier_bytes
    trips: dict[For, int] = defaultdict(int)
    for load in loads:
        if isinstance(loop := uses.innermost_loop(load), For) and not loop.independent:
            trips[loop] += tile_bytes(load.results)
        else:
            lasting += tile_bytes(load.results)
    stored = max((tile_bytes([store.value]) for store in kernel.find(ir.StoreBox)), default=0)
    return Footprint(dict(trips), lasting, stored, storers=2 if kernel.launch.halves else 1)
