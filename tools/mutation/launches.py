"""A launch that can be repeated, and harder ones like it, which reach what small and tidy inputs do not."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from headrace.ir.plan import Disjoint, LaunchPlan
from headrace.simulate import Allocation, Checks, Program

_PROGRAMS_IN_A_ROW = 3  # enough to send a ring of two slots round
_ALIGNMENT = 256


@dataclass
class Launch:
    grid: tuple[int, ...]
    params: list[bytes]
    memory: list[Allocation]
    options: dict[str, Any]
    initial: list[bytes]
    """What the memory holds at the start."""
    storage: np.ndarray | None = field(default=None, repr=False)

    def cluster(self, plan: LaunchPlan) -> int:
        return self.options.get("cluster", plan.cluster)

    def run(self, program: Program, checks: Checks) -> list[bytes]:
        """What the memory holds at the end."""
        fill(self.memory, self.initial)
        program.launch(self.grid, self.params, self.memory, **self.options, checks=checks)
        return contents(self.memory)


def contents(memory: list[Allocation]) -> list[bytes]:
    return [ctypes.string_at(region.address, region.size) for region in memory]


def fill(memory: list[Allocation], saved: list[bytes]) -> None:
    for region, data in zip(memory, saved, strict=True):
        if region.writable:
            ctypes.memmove(region.address, data, region.size)


def in_one_block(launch: Launch, plan: LaunchPlan) -> Iterator[Launch]:
    """For a persistent kernel: one block runs every program, and then some more if those are few."""
    if not plan.resident:
        return
    alone = replace(launch, grid=(launch.cluster(plan), 1, 1))
    if alone.grid != launch.grid:
        yield alone
    sizes = [int.from_bytes(param, "little") for param in launch.params[-3:]]
    if math.prod(sizes) < _PROGRAMS_IN_A_ROW * launch.cluster(plan):
        longer = (sizes[0] * _PROGRAMS_IN_A_ROW).to_bytes(4, "little")
        yield replace(alone, params=[*launch.params[:-3], longer, *launch.params[-2:]])


def with_programs_to_steal(launch: Launch, ptx: str) -> Iterator[Launch]:
    """For a kernel with launch control, whose first block takes over some that follow it: enough of those."""
    if "clusterlaunchcontrol" in ptx and math.prod(launch.grid) <= _PROGRAMS_IN_A_ROW:
        yield replace(launch, grid=(launch.grid[0] * (_PROGRAMS_IN_A_ROW + 1), *launch.grid[1:]))


def with_shorter_loops(launch: Launch, plan: LaunchPlan) -> Iterator[Launch]:
    """Each integer in turn is zero, the least other value that is as aligned, and one less. Some will bound a loop."""
    for index, param in enumerate(launch.params[: len(plan.params)]):
        if plan.params[index] in ("i32", "i64"):
            value = int.from_bytes(param, "little", signed=True)
            smaller = dict.fromkeys((0, 1, value - 1) if value % 16 else (0, 16))
            for small in (small for small in smaller if 0 <= small < value):
                params = [*launch.params[:index], small.to_bytes(len(param), "little"), *launch.params[index + 1 :]]
                yield replace(launch, params=params)


def with_overlaps(launch: Launch, plan: LaunchPlan, final: list[bytes]) -> Iterator[Launch]:
    """The first program alone, with an output laid over each other argument that no guard keeps it apart from."""
    held, outputs = dict[int, bytes](), list[int]()
    for index in (index for index, dtype in enumerate(plan.params) if dtype.startswith("*")):
        address = int.from_bytes(launch.params[index], "little")
        for region, before, after in zip(launch.memory, launch.initial, final, strict=True):
            if 0 <= address - region.address < region.size:
                held[index] = before[address - region.address :]
                outputs += [index] * (before != after)
    for output, other in itertools.product(outputs, held):
        if output != other and Disjoint(*sorted((output, other))) not in plan.guards:
            data = held[other] + held[output][len(held[other]) :]
            storage = np.empty(len(data) + _ALIGNMENT, np.uint8)
            both = Allocation("two arguments", storage.ctypes.data + -storage.ctypes.data % _ALIGNMENT, len(data))
            params = list(launch.params)
            params[output] = params[other] = both.address.to_bytes(8, "little")
            memory, initial = [*launch.memory, both], [*launch.initial, data]
            yield Launch((launch.cluster(plan), 1, 1), params, memory, launch.options, initial, storage)
