"""Pairing the CTAs of a persistent kernel, so that a tile which both need is read once and delivered to both.

    tma_load %slot, %map, (%row, %k)     ->     %same = compare eq, %row, <the row of program ^ 1>
                                                tma_load %slot, %map, (%row, %k), common=%same

The two run neighbouring programs in step. Whether they want the same box is a question about their origins, which each
producer answers for itself at run time. If so, each fetches half for both; if not, each fetches its own. Either way a
slot is free only when the readers in both CTAs have released it.

It pays for few launches, so the launcher decides whether CTAs come in pairs, and the producer is written both ways.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod

from headrace import ir
from headrace.analysis import Guards, Uses
from headrace.analysis.launch import unproved
from headrace.ir import Builder, Edits, For, Kernel, Op, Remarks, TmaLoad, Value
from headrace.ir.plan import PROGRAMS, Expression, Within, at_least_waves
from headrace.targets import Target

_ODD: Expression = "rem", "i64", PROGRAMS, ("constant", 2)
_WIDEST_SWIZZLE = 128  # bytes


def multicast_loads(kernel: Kernel, target: Target, guards: Guards, remarks: Remarks) -> None:
    uses, edits = Uses(kernel.body), Edits(kernel.body)
    # Loops share rings. If one of them may skip a tile, the two CTAs would no longer count the same releases.
    uneven = {ring for op in kernel.find(ir.Release) if not _is_in_every_program(op, uses) for ring in op.buffers}
    copies = [copy for copy in kernel.find(TmaLoad) if ir.allocation_of(copy.view) not in uneven]
    recipes = {copy: recipe for copy in copies if _can_be_halved(copy, target) and (recipe := _recipe(copy, uses))}
    if not recipes or kernel.find(ir.Mma):  # a commit frees a slot in its own CTA only
        return
    if not guards.checked or guards.knows_small_grid or not (worthwhile := _when_pairing_pays(kernel, target)):
        return
    (producer,) = (team for team in kernel.find(ir.Team) if team.body.find(TmaLoad))
    unpaired = _with_fresh_tags(producer.body, kernel)
    for copy, recipe in recipes.items():
        _share(edits.before(copy), copy, *recipe)
        remarks.done(copy.location, "multicast", "if rows straddle cache lines, neighbours read a tile once for both")
    _release_in_both_ctas(kernel, {ir.allocation_of(copy.view) for copy in recipes})
    edits.apply()
    b = Builder(like=producer.body.ops[0])
    b.add(ir.If(b(ir.IsPaired()), ir.Block(ops=producer.body.ops), unpaired))
    producer.body.ops = b.ops
    kernel.launch.paired_if = worthwhile


def _with_fresh_tags(block: ir.Block, kernel: Kernel) -> ir.Block:
    """A copy whose loops can stand beside the originals in one team."""
    copy, taken = block.clone({}), [loop.partitions.tag for loop in kernel.find(For) if loop.partitions]
    for loop in copy.find(For):
        if loop.partitions:
            loop.partitions = replace(loop.partitions, tag=loop.partitions.tag + max(taken) + 1)
    return copy


def _share(b: Builder, copy: TmaLoad, program: Value, ops: list[Op]) -> None:
    """Have `copy` compare its origin with the neighbour's, and go in at least two boxes."""
    theirs = {program: b.binary("xor", program, 1)}
    for op in ops:
        b.add(op.clone(theirs))
    copy.common = b.constant(1, ir.I1)
    for own in copy.origin:
        copy.common = b.both(copy.common, b.compare("eq", own, theirs.get(own, own)))
    if copy.box == copy.shape:
        assert isinstance(copy.map.op, ir.HostTensorMap)
        axis = ir.row_axis(copy.box)
        copy.box = tuple(side // 2 if i == axis else side for i, side in enumerate(copy.box))
        copy.map = b(ir.HostTensorMap(replace(copy.map.op.map, box=copy.box)))


def _release_in_both_ctas(kernel: Kernel, rings: set[Value]) -> None:
    releases = [release for release in kernel.find(ir.Release) if rings.intersection(release.buffers)]
    for release in releases:
        release.paired = True
    for mbarriers in dict.fromkeys(release.mbarriers.op for release in releases):
        assert isinstance(mbarriers, ir.AllocMbarriers)
        mbarriers.paired = True
    for team in kernel.find(ir.Team):
        team.paired = True


def _when_pairing_pays(kernel: Kernel, target: Target) -> Within | None:
    """If a launch's grid is even and large, and some box's rows straddle lines of L2. None if they never do.

    Each row then costs the cache two requests, and it becomes the limit. Otherwise pairing costs more than it saves.
    """
    loaded = [copy.map.op.map for copy in kernel.find(TmaLoad) if isinstance(copy.map.op, ir.HostTensorMap)]
    excesses: list[Expression] = [
        ("rem", "i64", stride, ("constant", target.line_bytes // ir.dtype_named(entry.dtype).itemsize))
        for entry in loaded
        for stride, side in zip(entry.strides[:-1], entry.box, strict=False)
        if side > 1 and entry.swizzle == _WIDEST_SWIZZLE
    ]
    total: Expression = ("constant", 0)
    for excess in excesses:
        total = "add", "i64", total, excess
    if unproved([Within(total, 0, 0)]) == []:
        return None
    evenness: Expression = "sub", "i64", ("constant", 1), _ODD
    surplus = at_least_waves(target.tuning.multicast_waves).expression
    return Within(("min", "i64", total, ("min", "i64", evenness, surplus)), 1, 1 << 62)


def _is_in_every_program(release: ir.Release, uses: Uses) -> bool:
    """Whether every program makes the release equally often. A persistent kernel's loops are as long in each."""
    return release.when is None and all(isinstance(outer, For | ir.Team) for outer in uses.enclosing(release))


def _can_be_halved(copy: TmaLoad, target: Target) -> bool:
    ring = ir.buffer_of(ir.allocation_of(copy.view))
    is_large = prod(copy.shape) * ring.dtype.itemsize >= target.tuning.smallest_multicast
    has_rows = len(ring.shape) > 1 and ring.shape[0] >= 16  # a swizzle repeats every eight
    is_gathered = bool(copy.rows or copy.later)
    return is_large and has_rows and ring.slots != 1 and not is_gathered and isinstance(copy.map.op, ir.HostTensorMap)


def _recipe(copy: TmaLoad, uses: Uses) -> tuple[Value, list[Op]] | None:
    """The number of the program, and the ops that compute the copy's origin from it, if a neighbour may share that."""
    loops = [loop for loop in uses.enclosing(copy) if isinstance(loop, For)]
    programs = loops[-1]
    needs = uses.closure(copy.origin, stop={loop.index for loop in loops})
    ops = [op for op in programs.body.walk() if op in needs and op not in loops]
    if any(op.effects or op.regions for op in ops) or any(value in uses.inflows for value in needs):
        return None
    return None if any(_always_differs(value, programs.index) for value in copy.origin) else (programs.index, ops)


def _always_differs(value: Value, program: Value) -> bool:
    """Whether `value` follows the first axis of the grid with no division between. Only speed rests on the answer."""
    terms = [value]
    for term in terms:
        match op := term.op:
            case ir.Binary(kind="rem") if op.left is program:
                return True
            case ir.Binary(kind="add" | "sub" | "mul") | ir.Cast():
                terms += [operand for operand in dict.fromkeys(op.operands) if operand not in terms]
    return program in terms
