"""Who uses each value, and where each is defined."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import cached_property

from headrace.ir import Block, For, If, Op, Permute, Reshape, Value, While


def merges(op: Op) -> Iterator[tuple[list[Value], list[Value]]]:
    """For each value that a loop or a branch passes on: its names, and the values that flow into it."""
    if isinstance(op, For):
        for init, arg, yielded, result in zip(op.inits, op.carried, op.body.yields, op.results, strict=True):
            yield [arg, result], [init, yielded]
    elif isinstance(op, While):
        for i, result in enumerate(op.results):
            yield [op.test.args[i], op.body.args[i], result], [op.inits[i], op.body.yields[i]]
    elif isinstance(op, If):
        for first, second, result in zip(op.then.yields, op.otherwise.yields, op.results, strict=True):
            yield [result], [first, second]


class Uses:
    """A snapshot: it does not follow changes to the IR."""

    def __init__(self, top: Block) -> None:
        self._top = top
        self.users: dict[Value, list[Op]] = defaultdict(list)  # a value that is yielded is used by the block's owner
        self.inflows: dict[Value, list[Value]] = {}  # for the names that `merges` gives
        self.block: dict[Op | Value, Block] = {}
        self.owner: dict[Block, Op] = {}
        for block in top.blocks():
            self.block.update(dict.fromkeys(block.args, block))
            for op in block.ops:
                self.block[op] = block
                for value in op.results:
                    self.block[value] = block
                for value in op.operands:
                    self.users[value].append(op)
                if op.region_fields:
                    self._add_regions(op)

    def _add_regions(self, op: Op) -> None:
        for region in op.regions:
            self.owner[region] = op
            for value in region.yields:
                self.users[value].append(op)
        for names, sources in merges(op):
            self.inflows.update(dict.fromkeys(names, sources))

    def enclosing(self, op: Op) -> Iterator[Op]:
        """The ops that `op` is inside, innermost first."""
        while (outer := self.owner.get(self.block[op])) is not None:
            yield (op := outer)

    def is_in_condition(self, op: Op) -> bool:
        """Whether `op` is in the test of a `while`, which can pass no position in a ring on to the rest."""
        return any(isinstance(loop, While) and self.ancestor_in(loop.test, op) for loop in self.enclosing(op))

    def ancestor_in(self, block: Block, op: Op) -> Op | None:
        """The op of `block` that is `op`, or holds it."""
        return next((outer for outer in (op, *self.enclosing(op)) if self.block[outer] is block), None)

    def outermost_site(self, op: Op, values: Iterable[Value]) -> Op:
        """The outermost loop around `op` in which none of `values` changes, or else `op` itself."""
        site, homes = op, {self.block[value] for value in values}
        for outer in self.enclosing(op):
            if homes.intersection(outer.regions):
                break
            site = outer if isinstance(outer, For | While) else site
        return site

    @cached_property
    def order(self) -> dict[Op, int]:
        """Every op, numbered as it is written."""
        return {op: i for i, op in enumerate(self._top.walk())}

    def may_precede(self, first: Op, second: Op) -> bool:
        """Whether one program may run `first`, and `second` after it."""
        loops = {
            op for op in self.enclosing(first) if isinstance(op, While) or (isinstance(op, For) and not op.independent)
        }
        if not loops.isdisjoint(self.enclosing(second)):
            return True
        branches = (op for op in self.enclosing(first) if isinstance(op, If) and self.ancestor_in(op.then, first))
        return self.order[first] < self.order[second] and not any(
            self.ancestor_in(branch.otherwise, second) for branch in branches
        )

    def users_through_views(self, value: Value) -> list[Op]:
        return [
            final
            for user in self.users[value]
            for final in (self.users_through_views(user.result) if isinstance(user, Permute | Reshape) else [user])
        ]

    def origins(self, value: Value, passes_on: Callable[[Op], bool]) -> Iterator[Op]:
        """The ops that `value` comes from by way of loops, branches, and the ops that pass their operands on."""
        pending, seen = [value], {value}
        while pending:
            op = (value := pending.pop()).op
            sources = self.inflows.get(value, op.operands if op and passes_on(op) else [])
            pending += [source for source in sources if source not in seen]
            seen.update(sources)
            if op and not sources:
                yield op

    def closure(self, roots: Iterable[Op | Value], stop: Container[Value] = ()) -> set[Op | Value]:
        """`roots` and all that they need: the ops that compute their operands, and the control flow around them."""
        needed: set[Op | Value] = set()
        pending = list(roots)
        while pending:
            item = pending.pop()
            if item not in needed:
                needed.add(item)
                pending += [] if item in stop else self._needs(item)
        return needed

    def _needs(self, item: Op | Value) -> list[Op | Value]:
        owner = self.owner.get(self.block[item])
        needs: list[Op | Value] = [owner] if owner else []
        match item:
            case Value():
                needs += self.inflows.get(item, ())
                if item.op:
                    needs.append(item.op)
            case For():
                needs += [item.start, item.stop, item.step]
            case While():
                needs += item.test.yields
            case If():
                needs.append(item.condition)
            case _:
                needs += item.operands
                for region in item.regions:
                    needs += region.yields
        return needs

    def innermost_loop(self, op: Op) -> Op | None:
        return next((outer for outer in self.enclosing(op) if isinstance(outer, For | While)), None)

    def loop_depth(self, op: Op) -> int:
        return sum(isinstance(outer, For | While) for outer in self.enclosing(op))


def needed_by(ops: Sequence[Op], values: Iterable[Value], pure_only: bool = False) -> list[Op]:
    """Those of `ops` that `values` depend on, in order."""
    needed, found = set(values), []
    for op in reversed(ops):
        if needed.intersection(op.results) and not (pure_only and op.all_effects()):
            found.append(op)
            needed.update(op.inputs())
    return found[::-1]
