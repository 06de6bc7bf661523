"""Moving the sums of "tensor" dots out of values and into tensor memory.

Values that hand their sums on, from dot to dot and through loops and branches, form a *family*, which gets one buffer.
One walk follows which value each buffer holds, and writes it only when it holds another. So any choice of families
is correct, and a good one needs few writes. Every value is read as soon as it is there; the reads that nothing uses
then die, and the others sink towards their users.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from headrace import ir
from headrace.analysis import Uses
from headrace.analysis.foresight import is_false_at_first
from headrace.analysis.uses import merges
from headrace.ir import Block, Builder, Dot, For, Kernel, Op, TensorBuffer, Value
from headrace.pipeline.body import is_scheduled, place_of, through_permutes
from headrace.pipeline.tensor_memory.buffers import accesses_in


def move_sums_to_tensor_memory(kernel: Kernel, left_operands: bool) -> bool:
    """Gives whether there were any. Scales go too and, with `left_operands`, those computed beside their dots."""
    dots = [dot for dot in kernel.find(Dot) if dot.unit == "tensor"]
    if dots:
        _Mover(kernel, dots, left_operands).run()
    return bool(dots)


def sink_tensor_reads(kernel: Kernel) -> None:
    """Runs once the reads that nothing uses have been removed."""
    uses = Uses(kernel.body)
    for read in kernel.find(ir.ReadTensor):
        _sink(read, uses.block[read], uses)


@dataclass(eq=False)
class _Family:
    members: list[Value]  # results of dots, loops and branches
    allocation: ir.AllocTensor = field(init=False)

    def __post_init__(self) -> None:
        self.allocation = ir.AllocTensor(TensorBuffer(self.members[0].shape, self.members[0].dtype, "sums"))

    @property
    def ops(self) -> list[Op]:
        return [value.op for value in self.members if value.op]


def _families(dots: list[Dot], uses: Uses) -> list[_Family]:
    result_named: dict[Value, Value] = {dot.result: dot.result for dot in dots}
    sources: dict[Value, list[Value]] = {dot.result: [dot.acc] for dot in dots}
    around_dots = {outer for dot in dots for outer in uses.enclosing(dot)}
    for op in uses.order:
        for names, inflows in merges(op) if op in around_dots or isinstance(op, ir.If) else ():
            result_named.update(dict.fromkeys(names, names[-1]))
            sources[names[-1]] = inflows
    heir: dict[Value, Value] = {}  # only one value can carry on in another's place: a dot, if there is one
    for value, inflows in sources.items():
        for source in inflows:
            heir.setdefault(source, value)
    linked: dict[Value, list[Value]] = defaultdict(list)
    for value, inflows in sources.items():
        for source in inflows:
            if source in result_named and (heir[source] is value or not isinstance(value.op, Dot)):
                linked[value].append(result_named[source])
                linked[result_named[source]].append(value)

    families, placed = [], set()
    for dot in dots:
        if dot.result not in placed:
            members = [dot.result]
            for value in members:
                members += [other for other in dict.fromkeys(linked[value]) if other not in members]
            placed.update(members)
            family = _Family(members)
            alone = [_Family([value]) for value in members if isinstance(value.op, Dot)]
            families += [family] if _can_share(family, uses) else alone
    return families


def _can_share(family: _Family, uses: Uses) -> bool:
    """A loop or a branch passes on one value in a buffer, and a schedule must not reorder the buffer's accesses."""
    if len(set(family.ops)) < len(family.members):
        return False
    for loop in {outer for op in family.ops for outer in (op, *uses.enclosing(op))}:
        if isinstance(loop, For) and is_scheduled(loop):
            involved: list[Op | None] = list(family.ops)
            for arg, value, result in zip(loop.carried, loop.body.yields, loop.results, strict=True):
                involved += [value.op, *uses.users[arg]] if result in family.members else []
            inside = [top for op in involved if op and (top := uses.ancestor_in(loop.body, op))]
            if len({place_of(op).stage for op in inside}) > 1:
                return False
    return True


class _Mover:
    def __init__(self, kernel: Kernel, dots: list[Dot], left_operands: bool) -> None:
        self.kernel, self.uses = kernel, Uses(kernel.body)
        self.families = _families(dots, self.uses)
        self.family = {value: family for family in self.families for value in family.members}
        self.reads: dict[Value, Value] = {}
        self.allocations: dict[Op, list[Op]] = defaultdict(list)  # by the op that they go before
        self.holding: dict[_Family, Value] = {}
        self.scales = {dot: tuple(self.operand(dot, scale, "scales") for scale in dot.scales) for dot in dots}
        self.left = {
            dot: self.operand(dot, dot.a, "factors") for dot in dots if left_operands and self.computes_left(dot)
        }

    def computes_left(self, dot: Dot) -> bool:
        source = through_permutes(dot.a)[0].op
        source = source.source.op if isinstance(source, ir.Reshape | ir.Bitcast) else source
        loaded = isinstance(source, ir.Load | ir.LoadBox)
        return not loaded and not dot.scales and self.uses.outermost_site(dot, [dot.a]) is dot

    def operand(self, dot: Dot, value: Value, holds: Literal["factors", "scales"]) -> Value:
        allocation = ir.AllocTensor(TensorBuffer(value.shape, value.dtype, holds))
        self.allocate(allocation, [dot])
        return allocation.result

    def run(self) -> None:
        for family in self.families:
            self.allocate(family.allocation, family.ops)
        self.block(self.kernel.body)
        self.kernel.body.substitute(self.reads)

    def allocate(self, allocation: Op, users: list[Op]) -> None:
        """In the innermost block that holds all the users, unless its loop has a schedule."""
        uses, first = self.uses, min(users, key=self.uses.order.__getitem__)
        allocation.location = users[0].location
        sites = [
            op for op in (first, *uses.enclosing(first)) if all(uses.ancestor_in(uses.block[op], u) for u in users)
        ]
        scheduled = [i + 1 for i, op in enumerate(sites) if op.placement]
        self.allocations[sites[min(max(scheduled, default=0), len(sites) - 1)]].append(allocation)

    def block(self, block: Block) -> None:
        ops, block.ops = block.ops, []
        for op in ops:
            block.ops += self.allocations[op]
            b = Builder(block.ops, like=op).in_partition(None)
            if isinstance(op, Dot) and op.unit == "tensor":
                self.dot(b, op)
            elif isinstance(op, ir.If | ir.For | ir.While):
                self.control(b, op)
            else:
                block.ops.append(op)

    def hold(self, b: Builder, family: _Family, value: Value) -> None:
        if self.holding.get(family) is not value:
            b.add(ir.WriteTensor(family.allocation.result, value))
            self.holding[family] = value

    def arrived(self, b: Builder, family: _Family, value: Value) -> None:
        self.holding[family] = value
        self.reads[value] = b(ir.ReadTensor(family.allocation.result))
        self.reads[value].name = value.name

    def dot(self, b: Builder, dot: Dot) -> None:
        family, accumulate = self.family[dot.result], dot.accumulate
        if ir.constant_of(dot.acc) == 0:
            accumulate = b.constant(0, ir.I1)
        else:
            self.hold(b, family, dot.acc)
        left, scales = self.left.get(dot, dot.a), self.scales[dot]
        for buffer, value in zip((left, *scales), (dot.a, *dot.scales), strict=True):
            if buffer is not value:
                b.add(ir.WriteTensor(buffer, value))
        b.add(ir.Mma(left, dot.b, family.allocation.result, accumulate, scales)).partition = dot.partition
        self.arrived(b, family, dot.result)

    def control(self, b: Builder, op: ir.If | ir.For | ir.While) -> None:
        passed = [(i, self.family[value]) for i, value in enumerate(op.results) if value in self.family]
        inside = set(op.walk())
        changed = [family for family in self.families if not inside.isdisjoint(family.ops)]
        unwritten = [i for i, _ in passed if isinstance(op, For) and self.starts_afresh(op, i)]
        if not isinstance(op, ir.If):
            for i, family in passed:
                if i not in unwritten:
                    self.hold(b, family, op.inits[i])
        before = self.holding
        after = {family: value for family, value in before.items() if family not in changed}
        for region in op.regions:
            self.holding = dict(before if isinstance(op, ir.If) else after)
            places = {family: self.placement_in(region, family) for _, family in passed}
            head = Builder(like=op)
            for i, family in passed if region.args else ():
                head.placement = places[family][0]
                self.arrived(head, family, region.args[i - len(op.results)])
            self.block(region)
            for read in head.ops:
                at = next((i for i, other in enumerate(region.ops) if other.placement == read.placement), 0)
                region.ops.insert(at if read.placement else 0, read)
            tail = Builder(region.ops, like=op)
            for i, family in passed:
                tail.placement = places[family][1]
                is_test = isinstance(op, ir.While) and region is op.test
                self.hold(tail, family, region.args[i] if is_test else region.yields[i])
        self.holding = after
        b.ops.append(op)
        for i, family in passed:
            self.arrived(b, family, op.results[i])
            if isinstance(op, For) and i in unwritten and not op.entered:
                read = b.ops.pop()
                read.placement, arms = None, (Block([], [read], [read.result]), Block([], [], [op.inits[i]]))
                self.reads[op.results[i]] = b(ir.If(ir.has_trips(b, op.start, op.stop, op.step), *arms))

    def placement_in(self, body: Block, family: _Family) -> tuple[ir.Placement | None, ir.Placement | None]:
        """The first and the last place, in a scheduled body, of the one stage that uses this family."""
        tops = [top for op in family.ops if (top := self.uses.ancestor_in(body, op))]
        stages = [op.placement.stage for op in tops or body.ops[-1:] if op.placement]
        places = [op.placement for op in body.ops if op.placement and op.placement.stage in stages]
        return (places[0], places[-1]) if places else (None, None)

    def starts_afresh(self, loop: For, i: int) -> bool:
        """Whether the first trip overwrites a carried value unread, and nothing adds to what the loop leaves."""
        heirs = [user for user in self.uses.users[loop.results[i]] if user.regions or isinstance(user, Dot)]
        heirs = [user for user in heirs if not self.family.keys().isdisjoint(user.results)]
        match self.uses.users[loop.carried[i]]:
            case [Dot(unit="tensor") as dot] if dot.acc is loop.carried[i] and self.uses.block[dot] is loop.body:
                inside = [op for op in self.family[loop.results[i]].ops if self.uses.ancestor_in(loop.body, op)]
                comes_first = min(inside, key=self.uses.order.__getitem__, default=None) is dot
                return comes_first and is_false_at_first(loop, dot.accumulate) and (loop.entered or not heirs)
        return False


def _sink(read: ir.ReadTensor, block: Block, uses: Uses) -> None:
    """Down to the first user, and into the branch that holds them all, but not past a change to the buffer."""
    users, stage = uses.users[read.result], read.placement and read.placement.stage
    at = block.ops.index(read)
    del block.ops[at]
    for op in block.ops[at:]:
        if (op.placement and op.placement.stage) != stage:
            break
        inside = set(op.walk())
        arms = [arm for arm in op.regions if isinstance(op, ir.If) and set(arm.walk()).issuperset(users)]
        if arms:
            read.placement = None
            arms[0].ops.insert(0, read)
            _sink(read, arms[0], uses)
            return
        changes = any(not isinstance(access, ir.ReadTensor) for access in accesses_in(op, read.view))
        read.placement = op.placement
        if changes or not inside.isdisjoint(users):
            break
        at += 1
    block.ops.insert(at, read)
