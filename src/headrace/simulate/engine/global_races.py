"""Races on global memory, between programs or between the warps of one.

Within a cluster the warps' clocks decide. Between clusters, order comes only from a strong write that releases and
a strong read of the same address; the whole cluster is taken to release and to acquire, whichever thread did it.
Each byte remembers its last write and two reads, so a race that is reported is real, but one may go unseen when
three or more parties have read the byte.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np

from ..checks import Checks
from ..errors import RaceError, Site
from .memory import Access, GlobalMemory

if TYPE_CHECKING:
    from .block import Block

_PAGE = 1 << 14
_WRITE, _LAST_READ, _OTHER_READ = range(3)
# An access to one byte. `event` numbers the accesses of the whole launch from 1; `tick` is the cluster's own count.
_RECORD = np.dtype([("event", "i4"), ("cluster", "i4"), ("tick", "i4"), ("row", "i2"), ("strong", "?")], align=True)
Knowledge = dict[int, int]  # for each cluster, the last of its events that is known to be over


class GlobalHistory:
    def __init__(self, memory: GlobalMemory, checks: Checks) -> None:
        self._memory, self._checks = memory, checks
        self._pages: defaultdict[int, np.ndarray] = defaultdict(lambda: np.zeros((3, _PAGE), _RECORD))
        self._events: list[tuple[tuple[int, ...], Site]] = []
        self._known: defaultdict[int, Knowledge] = defaultdict(dict)  # by cluster
        self._released: defaultdict[int, Knowledge] = defaultdict(dict)  # by offset

    def note(
        self, block: Block, threads: np.ndarray, offsets: np.ndarray, size: int, access: Access, data: np.ndarray | None
    ) -> None:
        self._events.append((block.index, block.step.site))
        if Access.STRONG in access:
            self._synchronize(block.cluster.number, offsets, access)
        places = (offsets[:, None] + np.arange(size)).ravel()
        records = np.zeros(len(places), _RECORD)
        records[:] = len(self._events), block.cluster.number, block.tick(), 0, Access.STRONG in access
        records["row"] = (block.shape.cohort[threads] + block.cohorts.first).repeat(size)
        changes = np.ones(len(places), bool) if data is None else (self._memory.gather(offsets, size) != data).ravel()
        pages = places // _PAGE
        for page in np.unique(pages).tolist():
            here = pages == page
            self._visit(block, self._pages[page], places[here], records[here], changes[here], Access.WRITE in access)

    def _synchronize(self, cluster: int, offsets: np.ndarray, access: Access) -> None:
        known = self._known[cluster]
        for offset in set(offsets.tolist()):
            if Access.READ in access and offset in self._released:
                _merge(known, self._released[offset])
            if Access.RELEASE in access:
                _merge(self._released[offset], {**known, cluster: len(self._events)})

    def _visit(
        self, block: Block, page: np.ndarray, places: np.ndarray, new: np.ndarray, changes: np.ndarray, writing: bool
    ) -> None:
        cells = places % _PAGE
        for slot in (_WRITE, _LAST_READ, _OTHER_READ) if writing else (_WRITE,):
            old = page[slot, cells]
            racing = self._unordered(block, old, new) & changes  # a store of the value already there harms nobody
            if racing.any():
                bad = racing.argmax()
                index, site = self._events[old["event"][bad] - 1]
                ours, theirs = (records["row"][bad] // block.order.per_warp for records in (new, old))
                other = f"{'write' if slot == _WRITE else 'read'} by warp {theirs} of program {index}"
                where = self._memory.describe(int(places[bad]) + self._memory.base, 1)
                raise RaceError(
                    f"warp {ours} {'writes' if writing else 'reads'} global memory {where}, "
                    f"but the {other} is not ordered before it",
                    (f"the {other}", site),
                )
        if writing:
            page[_WRITE, cells] = new
        else:
            last = page[_LAST_READ, cells]
            displaced = self._unordered(block, last, new)
            page[_OTHER_READ, cells[displaced]] = last[displaced]
            page[_LAST_READ, cells] = new
            # Of several warps that read one byte together, the last was kept just now. Keep the first as well.
            lost = (page[_LAST_READ, cells]["row"] != new["row"]) & ~displaced & self._checks.global_warp_races
            page[_OTHER_READ, cells[lost][::-1]] = new[lost][::-1]

    def _unordered(self, block: Block, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        relevant = (old["event"] > 0) & ~(old["strong"] & new["strong"])
        own = old["cluster"] == block.cluster.number
        unordered = np.zeros(len(old), bool)
        if self._checks.global_warp_races:
            unordered |= own & (old["tick"] > block.order.clocks[new["row"], old["row"]])
        if self._checks.global_races:
            known = self._known[block.cluster.number]
            for cluster in np.unique(old["cluster"][relevant & ~own]).tolist():
                unordered |= (old["cluster"] == cluster) & (old["event"] > known.get(cluster, 0))
        return unordered & relevant


def _merge(into: Knowledge, other: Knowledge) -> None:
    for cluster, event in other.items():
        into[cluster] = max(into.get(cluster, 0), event)
