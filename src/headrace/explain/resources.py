"""The memory that a kernel takes of a multiprocessor, which lines take it, and how many CTAs then fit."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from headrace import ir
from headrace.backends.binary import Binary
from headrace.explain.notes import spelled
from headrace.explain.report import Line, Pipeline, Resource, Share, counted
from headrace.ir.plan import LaunchPlan
from headrace.lower.kernel import Lowered
from headrace.targets import Target

_SHARED = "shared memory"
_CRUMB = 256  # bytes


@dataclass(frozen=True)
class Occupancy:
    blocks: int  # that a multiprocessor holds
    limits: tuple[str, ...]  # what keeps out another

    @classmethod
    def of(cls, plan: LaunchPlan, target: Target, binary: Binary | None) -> Occupancy:
        warps, reserved = plan.threads // target.lanes, target.reserved_shared_bytes
        room = {"warps": target.resident_warps // warps, "the number of CTAs": target.resident_blocks}
        if plan.shared_bytes:
            room = {_SHARED: (target.shared_bytes + reserved) // (plan.shared_bytes + reserved), **room}
        if binary:
            each = max(-(-binary.registers // target.register_grain), 1) * target.register_grain * target.lanes
            room["registers"] = target.registers // target.schedulers // each * target.schedulers // warps
        most = min(room.values())
        if 0 < plan.resident < most:
            return cls(plan.resident, ("the size of its persistent grid",))
        return cls(most, tuple(name for name, count in room.items() if count == most))

    @property
    def limited_by(self) -> str:
        return " and ".join(self.limits)


def shared_memory(lowered: Lowered, target: Target, pipelines: Sequence[Pipeline], occupancy: Occupancy) -> Resource:
    # Unrolling and expanding repeat an op, and its copies mostly get the same scratch memory.
    placed = dict.fromkeys(Share(r.size, r.purpose, Line.of(r.location), r.start) for r in lowered.regions)
    remarks = [
        f"each stage of the loop at {pipeline.line} takes {size:,} bytes"
        for pipeline in pipelines
        if (size := sum(ring.slot_bytes for ring in pipeline.rings if ring.filled < ring.freed))  # not those for stores
    ]
    if occupancy.limits == (_SHARED,):
        more, reserved = occupancy.blocks + 1, target.reserved_shared_bytes
        most = (target.shared_bytes + reserved) // more - reserved
        remarks.append(f"at {most:,} bytes or fewer, a multiprocessor would hold {counted(more, 'CTA')}")
    shares = _gathered(_overlaid(placed))
    return Resource(_SHARED, "bytes", lowered.shared_bytes, target.shared_bytes, shares, tuple(remarks))


def tensor_memory(kernel: ir.Kernel, target: Target) -> Iterator[Resource]:
    for reserve in kernel.find(ir.ReserveTmem):
        shares = largest_first(_columns(op) for op in kernel.find(ir.AllocTmem) if not op.over)
        yield Resource("tensor memory", "columns", reserve.columns, target.tmem_columns, shares)


def _columns(op: ir.AllocTmem) -> Share:
    what = f"{op.type.slots or 1} x {spelled(op.result)} for {op.type.holds}"
    return Share(op.type.columns, what, Line.of(op.location))


def largest_first(shares: Iterable[Share]) -> tuple[Share, ...]:
    return tuple(sorted(shares, key=lambda share: -share.amount))


def _overlaid(shares: Iterable[Share]) -> tuple[Share, ...]:
    """Buffers that are never live together share addresses. Each byte is put down to the largest buffer that has it."""
    taken, found = 0, []  # a bit for each byte
    for share in largest_first(shares):
        own = (1 << share.amount) - 1 << (share.start or 0)
        found.append(replace(share, reused=(own & taken).bit_count()))
        taken |= own
    return tuple(found)


def _gathered(shares: Sequence[Share]) -> tuple[Share, ...]:
    """Crumbs with one purpose, such as the mbarriers of every ring, are listed as one."""
    groups: dict[object, list[Share]] = defaultdict(list)
    for share in shares:
        groups[share.what if share.amount <= _CRUMB else share].append(share)

    def merged(group: list[Share]) -> Share:
        first, own = group[0], sum(share.amount - share.reused for share in group)
        line = first.line if all(share.line == first.line for share in group) else None
        return Share(own, f"{first.what}, {len(group)} times", line) if own else replace(first, line=line)

    return largest_first(merged(group) if len(group) > 1 else group[0] for group in groups.values())
