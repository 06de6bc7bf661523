"""A launch plan as a generated function: check the guards, fetch the tensor maps, and submit.

    def launch(grid, stream, array0, p0, array1, p1, p2):
        x, y, z = ...
        map0 = maps0[p0, p2]
        start0, end0 = reach(array0)
        start1, end1 = reach(array1)
        held = (end0 <= start1 or end1 <= start0, map0 is not None, *verdicts[x, p2])
        if False in held: return variants[held](grid, stream, array0, p0, array1, p1, p2)
        <submit p0, p1, p2 and map0 to the engine>

All but the last line is the same for a GPU and for the simulator.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from headrace.ir.intervals import bounds
from headrace.ir.plan import (
    Addressable,
    Compact,
    Crowded,
    Disjoint,
    Guard,
    LaunchPlan,
    Within,
    at_least_waves,
    on_gpu_with,
    rounds_for,
)
from headrace.runtime.arguments.arrays import reach
from headrace.runtime.errors import ArgumentTypeError, LaunchError
from headrace.runtime.launch import printing, scratch
from headrace.runtime.launch.generated import define
from headrace.runtime.launch.plans import EncodedMaps, Encoder, Memo, Verdicts, inputs

Launcher = Callable[..., Any]
"""Takes a grid, a stream or None, and the slots of a `Binding`."""

_GRID_LIMITS = (1 << 31) - 1, 65535, 65535
_UNPACK_GRID = (
    "match grid:",
    "    case (x,): y = z = 1",
    "    case (x, y): z = 1",
    "    case (x, y, z): pass",
    "    case _: x, y, z = checked_grid(name, grid)",
    "if not (x and y and z): return result",
)


class Provisional(partial[Any]):
    """A launcher that compiles first, and so is not worth remembering."""


@dataclass(frozen=True)
class Submission:
    """The end of a launcher. Its lines see `name`, `grid`, `stream` and, if the plan has a `paired_if`, `paired`."""

    lines: Sequence[str]
    scope: Mapping[str, Any]


class Engine(Protocol):
    """Something that runs one compiled kernel."""

    plan: LaunchPlan
    place: int
    multiprocessors: int  # what guards mean by that
    busy_multiprocessors: int  # those that a persistent kernel is spread over
    current_stream: Callable[[int], int]

    @property
    def encode_tensor_map(self) -> Encoder: ...

    def submit(self, blocks: Sequence[str], values: Sequence[str], arrays: Sequence[str]) -> Submission:
        """Given expressions for the grid of blocks, the entry point's parameters, and the owners of its pointers."""


def generate(
    name: str, engine: Engine, idle: Sequence[int], variant: Callable[[frozenset[Guard]], Launcher], result: object
) -> Launcher:
    """`variant` gives the launcher to use when some guards fail. The launcher returns `result`."""
    plan, indices = engine.plan, range(len(engine.plan.params))
    pointers, slots = _pointers(plan), _slots(plan, idle)
    values, arrays = [f"p{i}" for i in indices], [f"array{i}" for i in pointers]
    scope: dict[str, Any] = {"name": name, "result": result, **_HELPERS}
    scope["current_stream"] = engine.current_stream
    body = [*_grid_lines(plan), *_small_grid_lines(engine, slots, variant, scope)]
    for i, tensor_map in enumerate(plan.tensor_maps):
        maps = scope[f"maps{i}"] = EncodedMaps(name, tensor_map, engine.encode_tensor_map, Addressable() in plan.guards)
        body.append(f"map{i} = maps{i}[{_key(maps)}]")
        values.append(f"map{i}")
    body += _guard_lines(plan, engine.multiprocessors, slots, variant, scope)
    body.append(f"if stream is None: stream = current_stream({engine.place})")
    if plan.paired_if:
        pairing = scope["pairing"] = Verdicts([plan.paired_if], engine.multiprocessors)
        body.append(f"paired = pairing[{_key(pairing)}][0]")
    blocks = _blocks(engine, body)
    if plan.scratch_bytes:
        size = f"int({' * '.join(blocks)}) * {plan.scratch_bytes:d}"
        body.append(f"checked_grid(name, grid); spare, address = allocate(name, {size}, stream, {engine.place})")
        scope["allocate"], values, arrays = scratch.allocate, [*values, "address"], [*arrays, "spare"]
    if plan.prints:
        body.append(f"with logged(name, prints, stream, {engine.place}) as (log, log_address):")
        scope |= {"logged": printing.logged, "prints": plan.prints}
        values, arrays = [*values, "log_address"], [*arrays, "log"]
    submission = engine.submit(blocks, values + ["x", "y", "z"] * plan.takes_grid, arrays)
    body += [*("    " * bool(plan.prints) + line for line in submission.lines), "return result"]
    return define(name, ["grid", "stream", *slots], body, {**scope, **submission.scope})


def generate_fork(
    plan: LaunchPlan,
    multiprocessors: int,
    idle: Sequence[int],
    variant: Callable[[frozenset[Guard]], Launcher],
    rest: Launcher,
    result: object,
) -> Launcher:
    """A launcher that only checks the plan's guards. `rest` takes the launches that pass them all."""
    slots = _slots(plan, idle)
    scope: dict[str, Any] = {"name": plan.entry, "result": result, "rest": rest, **_HELPERS}
    body = [
        *_grid_lines(plan),
        *_guard_lines(plan, multiprocessors, slots, variant, scope),
        f"return rest(grid, stream, {', '.join(slots)})",
    ]
    return define(plan.entry, ["grid", "stream", *slots], body, scope)


def failed_guards(
    plan: LaunchPlan, multiprocessors: int, idle: Sequence[int], grid: Any, slots: Sequence[Any]
) -> frozenset[Guard]:
    """Those of the plan's guards that one launch fails."""
    none = frozenset[Guard]()
    return generate_fork(plan, multiprocessors, idle, lambda failed: lambda *_: failed, lambda *_: none, none)(
        grid, None, *slots
    )


def _grid_lines(plan: LaunchPlan) -> list[str]:
    return [*_UNPACK_GRID, *[f"x = x * {plan.parts:d}"] * (plan.parts > 1)]


def _pointers(plan: LaunchPlan) -> list[int]:
    return [i for i, dtype in enumerate(plan.params) if dtype.startswith("*")]


def _slots(plan: LaunchPlan, idle: Sequence[int]) -> list[str]:
    pointers = _pointers(plan)
    slots = [slot for i in range(len(plan.params)) for slot in [f"array{i}"] * (i in pointers) + [f"p{i}"]]
    for position in idle:
        slots.insert(position, f"idle{position}")
    return slots


def _small_grid_lines(
    engine: Engine, slots: Sequence[str], variant: Callable[[frozenset[Guard]], Launcher], scope: dict[str, Any]
) -> list[str]:
    """A short cut past the other guards for grids that are too small for this code, whose launches must be quickest."""
    guard = next((guard for guard in engine.plan.guards if isinstance(guard, Crowded)), None)
    if guard is None:
        return []
    plain = at_least_waves(guard.waves).expression
    fewest, _ = bounds(on_gpu_with(engine.multiprocessors, plain[-1]), (), ())
    fails = f"x * y * z < {fewest + guard.low:d}"
    if guard.expression != plain:  # a small grid may be excused
        excused = scope["excused"] = Verdicts([guard], engine.multiprocessors)
        fails += f" and not excused[{_key(excused)}][0]"
    scope["for_fewer"] = _Variants([guard], variant)
    return [f"if {fails}: return for_fewer[False,](grid, stream, {', '.join(slots)})"]


def _blocks(engine: Engine, body: list[str]) -> list[str]:
    """Expressions for the grid of blocks. Adds to `body` what they need."""
    plan, blocks = engine.plan, ["x", "y", "z"]
    if plan.resident:
        most = max(plan.resident * engine.busy_multiprocessors // plan.cluster, 1)
        body.append(f"if (programs := x * y * z) > {most:d}: programs = {most:d}")
        if plan.paired_if and most % 2:
            body.append(f"if paired and programs % 2: programs = {max(most - 1, 2):d}")
        blocks = ["programs", "1", "1"]
        if plan.longest_round:
            body.append(f"rounds = rounds_for(int(-(x * y * z // -{most:d})), {plan.longest_round:d})")
            blocks[1] = "rounds"
    if plan.sharers > 1:
        blocks[0] = f"-(x // -{plan.sharers:d})"
    if plan.cluster > 1:
        blocks[0] += f" * {plan.cluster:d}"
    return blocks


def _guard_lines(
    plan: LaunchPlan,
    multiprocessors: int,
    slots: Sequence[str],
    variant: Callable[[frozenset[Guard]], Launcher],
    scope: dict[str, Any],
) -> list[str]:
    """Lines that hand a launch over to a variant if it fails any guard."""
    if not plan.guards:
        return []
    pointers = _pointers(plan)
    simple = [guard for guard in plan.guards if not isinstance(guard, Within)]
    compared = {i for guard in simple if isinstance(guard, Disjoint) for i in (guard.first, guard.second)}
    compared |= {guard.param for guard in simple if isinstance(guard, Compact)}
    order: list[Guard] = [*simple]
    conditions = [_condition(guard, plan) for guard in simple]
    # Addresses change far more often than sizes do, so the guards on each are remembered apart.
    ranges: dict[bool, list[Within]] = {}
    for guard in plan.guards:
        if isinstance(guard, Within):
            on_address = any(kind == "param" and i in pointers for kind, i in inputs(guard.expression))
            ranges.setdefault(on_address, []).append(guard)
    for i, guards in enumerate(ranges.values()):
        verdicts = scope[f"verdicts{i}"] = Verdicts(guards, multiprocessors)
        conditions.append(f"*verdicts{i}[{_key(verdicts)}]")
        order += guards
    scope["variants"] = _Variants(order, variant)
    held = conditions[0][1:] if len(ranges) == 1 and not simple else f"({', '.join(conditions)},)"
    return [
        *(f"start{i}, end{i} = reach(array{i})" for i in sorted(compared)),
        f"held = {held}",
        f"if False in held: return variants[held](grid, stream, {', '.join(slots)})",
    ]


def _key(memo: Memo[Any]) -> str:
    return "(" + "".join(f"p{i:d}, " if kind == "param" else f"{'xyz'[i]}, " for kind, i in memo.inputs) + ")"


def _condition(guard: Disjoint | Addressable | Compact, plan: LaunchPlan) -> str:
    match guard:
        case Disjoint(a, b):
            return f"end{a:d} <= start{b:d} or end{b:d} <= start{a:d}"
        case Compact(a, size):
            return f"end{a:d} - start{a:d} <= {size:d}"
        case Addressable():
            return " and ".join(f"map{i} is not None" for i in range(len(plan.tensor_maps))) or "True"


class _Variants(dict[tuple[bool, ...], Launcher]):
    """A launcher for each way in which the guards can fail, made when they first do."""

    def __init__(self, guards: Sequence[Guard], make: Callable[[frozenset[Guard]], Launcher]) -> None:
        self._guards, self._make = guards, make

    def __missing__(self, held: tuple[bool, ...]) -> Launcher:
        failed = frozenset(guard for guard, holds in zip(self._guards, held, strict=True) if not holds)
        if not isinstance(launcher := self._make(failed), Provisional):
            self[held] = launcher
        return launcher


def checked_grid(kernel: str, grid: Any) -> tuple[int, int, int]:
    try:
        sizes = [operator.index(size) for size in grid]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3:
        raise ArgumentTypeError(f"{kernel}: a grid is a tuple of one to three integers, not {grid!r}") from None
    x, y, z = [*sizes, 1, 1][:3]
    if not all(0 <= size <= limit for size, limit in zip((x, y, z), _GRID_LIMITS, strict=True)):
        raise LaunchError(f"{kernel}: the grid {tuple(sizes)} must lie between zero and {_GRID_LIMITS}") from None
    return x, y, z


_HELPERS = {"reach": reach, "checked_grid": checked_grid, "rounds_for": rounds_for}
