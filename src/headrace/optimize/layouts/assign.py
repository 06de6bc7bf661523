"""Giving every tile a layout: recomputing the cheap ones where they are used, and converting the rest at need."""

from __future__ import annotations

from dataclasses import dataclass, field

from headrace import ir
from headrace.ir import Block, Effect, Kernel, Op, Value
from headrace.layout import Layout
from headrace.optimize.cleanup.dead import remove_dead_code
from headrace.optimize.layouts.dots import scale_layouts
from headrace.optimize.layouts.homes import Homes, Wish, needs
from headrace.targets import Target


def assign_layouts(kernel: Kernel, target: Target, warps: int) -> None:
    """Afterwards each op has its operands in the layouts that it needs, and `convert` alone moves data between them.

    A layout that a value has already is kept. If its op cannot give that one, that is InvalidIR.
    """
    for body, own in [(team.body, team.warps) for team in kernel.find(ir.Team)] or [(kernel.body, warps)]:
        own *= kernel.launch.ctas if kernel.launch.explicit else 1  # its tiles are not yet shared out
        homes = Homes(Kernel(kernel.name, body), target, own)
        for value, layout in homes.given.items():
            if (1 << len(layout.lanes), 1 << len(layout.warps)) != (target.lanes, own):
                raise ir.InvalidIR(f"the layout of {value} is not one for {own} warps of {target.lanes} lanes")
        _Assigner(homes).block(body, [], is_loop=False)
        for value, layout in homes.given.items():
            if value.layout != layout:
                raise ir.InvalidIR(f"{value} can only be made in {value.layout}: convert it to the layout written")
    remove_dead_code(kernel)


@dataclass
class _Scope:
    is_loop: bool = False
    runs: list[list[Op]] = field(default_factory=lambda: [[]])  # each read ends one, so that its twins can join it
    made: dict[Wish, Value] = field(default_factory=dict)


class _Assigner:
    def __init__(self, homes: Homes) -> None:
        self.homes = homes
        self.scopes: list[_Scope] = []
        self.defined_in: dict[Value, _Scope] = {}
        self.rereadable: dict[Value, tuple[Op, list[Op]]] = {}  # a read as it was, and the run that it ends

    def block(self, block: Block, yielded_as: list[Value], is_loop: bool) -> None:
        """`yielded_as` are the values whose homes the block's yields must have."""
        self.scopes.append(scope := _Scope(is_loop))
        self.defined_in.update(dict.fromkeys(block.args, scope))
        for op in block.ops:
            if len(op.results) == 1 and self.homes.is_recomputed(op.result):
                continue
            is_read = op.effects in (Effect.READS, Effect.READS_SHARED) and len(op.results) == 1
            original = op.clone({}) if is_read else None
            self.place(op)
            scope.runs[-1].append(op)
            self.defined_in.update(dict.fromkeys(op.results, scope))
            if original:
                self.rereadable[op.result] = original, scope.runs[-1]
                scope.runs.append([])
        for i, name in enumerate(yielded_as):
            block.yields[i] = self.fetch(block.yields[i], name.layout, name.op.location if name.op else None)
        block.ops = [op for run in self.scopes.pop().runs for op in run]

    def place(self, op: Op) -> None:
        """Decide the layouts of an op's results, and fetch its operands to match."""
        homes = self.homes
        layout = homes.of(op.results[0]) if op.results and isinstance(op.results[0].type, ir.Tile) else None
        wanted: dict[Value, Layout] = {}
        match op:
            case ir.For() | ir.While() | ir.If():
                self.place_control(op)
                return
            case ir.Dot():
                layouts = homes.of_dot(op)
                op.a, op.b = self.fetch(op.a, layouts.a, op.location), self.fetch(op.b, layouts.b, op.location)
                op.acc = self.fetch(op.acc, layouts.result, op.location)
                op.scales = tuple(self.fetch(*wish, op.location) for wish in scale_layouts(op, layouts))
                op.result.layout = layouts.result
                return
            case ir.TmaLoad() | ir.TmaStore() if op.rows:
                wanted = {op.rows: homes.in_every_warp(op.rows)}
            case ir.WriteTmem():
                wanted = {op.value: homes.of_tensor(op)}
            case ir.ScatterShared():
                wanted = dict.fromkeys((op.index, op.value), homes.of(op.index))
            case ir.Gather():
                op.source = self.fetch(op.source, homes.of(op.source), op.location)
                op.index, op.result.layout = self.fetch(op.index, layout, op.location), layout
                return
            case ir.Access() if op.pointer.shape:
                layout = homes.of_access(op)
            case ir.WriteShared() if homes.is_cheap(op.value):
                wanted = {op.value: homes.of_buffer(op.value, op.view)}
            case ir.Reduce() | ir.Histogram():
                wanted = dict.fromkeys(op.operands, homes.of(op.operands[0]))
                layout = homes.of(op.sources[0]).without(op.axis) if isinstance(op, ir.Reduce) else layout
        if layout:
            wanted |= needs(op, layout)
        op.map_operands(lambda value: self.fetch(value, wanted.get(value) or homes.of(value), op.location))
        for result in op.results:
            result.layout = layout if result.is_tile else None

    def place_control(self, op: ir.Control) -> None:
        results = list(op.results)
        for i, result in enumerate(results):
            if result.is_tile:
                for name in (result, *(region.args[i - len(results)] for region in op.regions if region.args)):
                    name.layout = self.homes.of(result)
        if not isinstance(op, ir.If):
            pairs = zip(op.inits, results, strict=True)
            op.inits = tuple(self.fetch(init, result.layout, op.location) for init, result in pairs)
        for region in op.regions:
            is_test = isinstance(op, ir.While) and region is op.test
            self.block(region, [] if is_test else results, is_loop=not isinstance(op, ir.If))

    def fetch(self, value: Value, layout: Layout | None, location: ir.Location | None) -> Value:
        """`value` in `layout`, at the current position."""
        if layout is None or not value.is_tile or value.layout == layout:
            return value
        wish = value, layout
        for scope in self.scopes:
            if wish in scope.made:
                return scope.made[wish]
        if value.op and self.homes.is_recomputed(value):
            scope, result = self.scopes[-1], self.repeat(value.op, layout)
        elif twin := self.reread(value, layout):
            scope, result = self.defined_in[value], twin
        else:
            depth = len(self.scopes) - 1
            while self.scopes[depth].is_loop and self.scopes[depth] is not self.defined_in[value]:
                depth -= 1
            scope, result = self.scopes[depth], ir.Convert(value).result
            assert result.op
            result.layout, result.op.location = layout, location
            scope.runs[-1].append(result.op)
        scope.made[wish] = result
        return result

    def repeat(self, op: Op, layout: Layout) -> Value:
        twin = op.clone({value: self.fetch(value, at, op.location) for value, at in needs(op, layout)})
        twin.result.layout = layout
        self.scopes[-1].runs[-1].append(twin)
        return twin.result

    def reread(self, value: Value, layout: Layout) -> Value | None:
        """Read memory again in the new layout, next to the first read, if that costs less than converting."""
        op, run = self.rereadable.get(value, (None, []))
        if op is None or isinstance(op, ir.ReadTmem) or (isinstance(op, ir.Load) and not self.homes.suits(op, layout)):
            return None
        outer, self.scopes = self.scopes, [_Scope(runs=[run])]
        twin = self.repeat(op, layout)
        self.scopes = outer
        return twin
