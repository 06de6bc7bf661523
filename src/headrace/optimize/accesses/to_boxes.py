"""Recognising the pointer accesses that are boxes of a strided tensor, so that TMA can do them.

An address is `root + sum(stride * (origin + coordinate))`. A mask gives an axis its extent, and thereby its origin.
Whatever else varies in the address, a batch or a head, becomes an axis of its own with a side of one: folded into the
rows, it would make a partial tile read the next head's rows where it should read zeros.
"""

from __future__ import annotations

from functools import cache, partial
from math import prod

from headrace import ir
from headrace.analysis import Alignment, Guards, LaunchExpressions, Uses
from headrace.analysis.affine import Affine, Bound, Coordinate, NotAffine, Unforeseen
from headrace.analysis.launch import unproved
from headrace.analysis.polynomial import Polynomial
from headrace.analysis.running import RunningAffine
from headrace.analysis.work import is_brief, is_large
from headrace.ir import I32, I64, Builder, Edits, Kernel, Remarks, Value
from headrace.ir.plan import Addressable, Expression, Within
from headrace.optimize.accesses.box import BOUNDLESS, ONE, Axis, Box, Finder
from headrace.optimize.accesses.hints import alignment_without_hints
from headrace.optimize.accesses.pages import PageFinder, is_gathered
from headrace.optimize.accesses.revisits import advance_in, rows_apart
from headrace.optimize.accesses.windows import WindowFinder
from headrace.optimize.accesses.wraps import Clips, unwrap_indices
from headrace.targets import Target

_FARTHEST = 1 << 40  # elements


def infer_boxes(kernel: Kernel, target: Target, guards: Guards, remarks: Remarks) -> None:
    """Convert the accesses around large dots in loops. Elsewhere, plain accesses are as quick or quicker."""
    if not kernel.find(ir.Dot):
        return
    alignment = alignment_without_hints(kernel)
    uses, edits = Uses(kernel.body), Edits(kernel.body)
    launch = LaunchExpressions(kernel)
    affine = Affine(uses, launch)
    finder = _Finder(affine, alignment, unwrap_indices(kernel, uses, affine), bool(kernel.find(ir.CtaRank)))
    windows = WindowFinder(RunningAffine(uses, launch, alignment), alignment, kernel.params)
    pages = cache(partial(PageFinder, kernel, uses, launch, edits, target))

    def convert(access: ir.Access, box: Box, affine: Affine, kind: str) -> bool:
        needed = unproved(box.conditions)
        if needed is None or not guards.assume(Addressable(), *box.guards, *needed):
            reason = "in this launch an address is misaligned, an offset may overflow or be negative, or a `%` may wrap"
            remarks.missed(access.location, "TMA copy", reason if guards.checked else "it needs guards")
            return False
        loops = [op for op in uses.enclosing(access) if not isinstance(op, ir.If)]
        clear = finder.clear_of_itself(box, loops) if isinstance(access, ir.Store) else None
        revisits = clear is None or not guards.assume(*clear)
        _replace(access, box, revisits, affine, edits)
        found = f"its pointers are {kind} of rank {len(box.axes)} in `{box.root.name}`"
        remarks.done(access.location, "TMA copy", found)
        return True

    def convert_ragged(access: ir.Access) -> bool:
        try:
            if isinstance(access, ir.Load) and is_gathered(access, uses):
                box = pages().box(access)
                runs = 1 + len(box.later) // len(box.axes)
                return convert(
                    access, box, pages().affine, f"{runs} runs of rows, each a window" if box.later else "a window"
                )
            return convert(access, windows.box(access), windows.affine, "a window")
        except NotAffine as refusal:
            remarks.missed(access.location, "TMA copy", str(refusal))
            return False

    dots = [dot for dot in kernel.find(ir.Dot) if is_large(dot, target) and uses.loop_depth(dot)]
    operands, ragged = _operands(dots), {}
    for access in _candidates(kernel, dots, operands, uses, target):
        try:
            box = finder.box(access)
        except NotAffine as refusal:
            if _may_be_window(access, refusal, operands, uses):
                ragged[access] = refusal
            else:
                remarks.missed(access.location, "TMA copy", str(refusal))
        else:
            if convert(access, box, affine, "a box") and access in finder.clips:
                remarks.done(access.location, "clipped wrap", "what its wrapped indices load is never stored")
    # Windows pay in loops. One that is copied once only joins those, so as not to be all that a kernel needs TMA for.
    in_loops = [convert_ragged(access) for access in ragged if uses.innermost_loop(access)]
    for access in (access for access in ragged if not uses.innermost_loop(access)):
        if any(in_loops):
            convert_ragged(access)
        else:
            remarks.missed(access.location, "TMA copy", str(ragged[access]))
    edits.apply()


def _may_be_window(access: ir.Access, refusal: NotAffine, operands: set[ir.Op | None], uses: Uses) -> bool:
    """A tile that threads read has gained nothing by it, and a store in a loop would wait for the last trip's."""
    if not isinstance(access, ir.Load):
        return isinstance(refusal, Unforeseen) and not uses.innermost_loop(access)
    if is_brief(uses.innermost_loop(access), uses):
        return False
    return (
        access in operands and _reads_zeros(access) and (isinstance(refusal, Unforeseen) or is_gathered(access, uses))
    )


def _reads_zeros(load: ir.Load) -> bool:
    return load.other is None and load.effects == ir.Effect.READS


def _operands(dots: list[ir.Dot]) -> set[ir.Op | None]:
    """The ops whose results these take as they are, or transposed."""
    operands = set()
    for value in (value for dot in dots for value in (dot.a, dot.b)):
        while isinstance(value.op, ir.Permute):
            value = value.op.source
        operands.add(value.op)
    return operands


def _candidates(
    kernel: Kernel, dots: list[ir.Dot], operands: set[ir.Op | None], uses: Uses, target: Target
) -> list[ir.Access]:
    busy = {loop for dot in dots for loop in uses.enclosing(dot) if dot in loop.regions[-1].ops}

    def is_wanted(op: ir.Access) -> bool:
        if isinstance(op, ir.Load):
            return op in operands or uses.owner.get(uses.block[op]) in busy
        adds = isinstance(op, ir.Atomic) and op.kind == "add" and op.ordering == "relaxed" and not uses.users[op.result]
        large = prod(op.pointer.shape) * ir.pointee_of(op.pointer).itemsize >= target.tuning.smallest_tma_store
        return large and (isinstance(op, ir.Store) or (adds and op.result.dtype in (ir.F16, ir.BF16, ir.F32, I32)))

    tiles = (op for op in kernel.find(ir.Access) if dots and op.pointer.shape)
    return [op for op in tiles if is_wanted(op) and not uses.is_in_condition(op)]


class _Finder(Finder):
    def __init__(self, affine: Affine, alignment: Alignment, clips: Clips, in_cluster: bool) -> None:
        super().__init__(affine, alignment)
        self.clips, self.in_cluster = clips, in_cluster

    def box(self, access: ir.Access) -> Box:
        if isinstance(access, ir.Load) and not _reads_zeros(access):
            raise NotAffine("it is volatile, or masked lanes must read something other than the zero of a TMA copy")
        form, unit = self.affine.form(access.pointer), 16 // ir.pointee_of(access.pointer).itemsize
        assert form.root is not None
        axes, rest = self.tile_axes(form.polynomial, access.pointer.shape)
        conditions = list(form.conditions)
        bounds = self.affine.bounds(access.mask) if access.mask else []
        for bound in sorted(bounds + self.clips.get(access, []), key=_is_lower):
            rest = self.clip(axes, bound, rest)
            conditions += bound.conditions
        rest = self.place_offsets(axes, rest, unit)
        box = Box(form.root, rest, axes, conditions)
        if len(axes) + sum(axis.unbounded for axis in axes) > 5 or axes[-1].side < unit:
            raise NotAffine("a box needs rows of 16 bytes or more, and at most five axes")
        box.conditions += self.aligned(box, unit, reading=isinstance(access, ir.Load))
        box.conditions += self.in_range(box, unit, reading=isinstance(access, ir.Load))
        return box

    def in_range(self, box: Box, unit: int, reading: bool) -> list[Within]:
        """The conditions under which TMA takes the box's numbers, and clips only what the mask does."""
        conditions = [self.affine.within(box.start, 0, _FARTHEST)]  # a map's base must itself be in memory
        for axis in list(box.axes):
            if axis.unbounded:
                conditions += self.allow_either_sign(box.axes, axis, unit)
                continue
            lowest = -BOUNDLESS if axis.clips_below and reading else 0
            conditions.append(self.affine.within(axis.origin, lowest, BOUNDLESS - axis.side))
            conditions += [] if axis.extent is None else [self.affine.within(axis.extent, 1, BOUNDLESS)]
        return conditions

    def allow_either_sign(self, axes: list[Axis], axis: Axis, unit: int) -> list[Within]:
        """Coordinates cannot be negative, but addresses wrap at 2**64. So add 2**30 to the origin, and take as much
        away again by going 2**30 steps along a new axis whose stride, with this one's, makes 2**34 bytes."""
        bias, turn = Polynomial.constant(1 << 30), (1 << 30) * unit
        axis.origin += bias
        axes.insert(0, Axis(Polynomial.constant(turn) - axis.stride, origin=bias))
        # With a stride this long, an origin beyond the bias would be beyond any memory too.
        return [self.affine.within(axis.stride, 256 * unit, turn - unit)]

    def clear_of_itself(self, box: Box, loops: list[ir.Op]) -> list[Within] | None:
        """The conditions under which no two trips of `loops` touch one element, if there are any.

        Each must take the box a whole side further along some axis, and different coordinates must mean different
        addresses.
        """
        if not all(any(self.moves_on(axis, loop) for axis in box.axes) for loop in loops):
            return None
        used: list[tuple[Expression, Expression]] = []  # the stride of each axis, and how far it reaches
        for axis in box.axes if loops else ():
            moves = any(self.affine.varies_in(loops[-1], atom) for atom in axis.origin.atoms)
            if moves and axis.unbounded:
                return None
            if moves or axis.side > 1:
                length = Polynomial.constant(axis.side) + (axis.origin if moves else Polynomial())
                reach = self.affine.expression(length * axis.stride)
                if axis.extent is not None:
                    reach = "min", "i64", reach, self.affine.expression(axis.extent * axis.stride)
                used.append((self.affine.expression(axis.stride), reach))
        return unproved(rows_apart(used))

    def moves_on(self, axis: Axis, loop: ir.Op) -> bool:
        """In a cluster, one block's share of a tile could move on to where another's was."""
        advance = advance_in(loop, axis.origin, self.affine)
        return not self.in_cluster and not advance.atoms and sum(c for c, _ in advance) >= axis.side

    def clip(self, axes: list[Axis], bound: Bound, rest: Polynomial) -> Polynomial:
        """Make `bound` an edge of the tensor. Gives what then remains of the address."""
        lower = _is_lower(bound)
        index, limit = (bound.greater - ONE, bound.lesser) if lower else (bound.lesser, bound.greater)
        for axis in axes:
            origin = index - (limit - self.fixed(limit)) - Polynomial.of(Coordinate(axis.of_tile or 0, axis.side))
            if not any(isinstance(atom, Coordinate) for atom in origin.atoms):
                break
        else:
            raise NotAffine("a comparison in its mask is not a bound along one axis")
        if axis.extent is None and not lower:
            after = rest - origin * axis.stride  # each varying term of the origin must have been in the address
            if len(after - self.fixed(after)) > len(rest - self.fixed(rest)) - len(origin - self.fixed(origin)):
                raise Unforeseen("a bound in its mask does not follow from the arguments alone")
            axis.origin, axis.extent = origin, self.fixed(limit)
            return after
        edge = Polynomial() if lower else axis.extent
        if axis.extent is not None and origin == axis.origin and self.fixed(limit) == edge:
            axis.clips_below |= lower
            return rest
        raise NotAffine("its mask bounds one axis in more ways than `0 <= index < extent`")

    def place_offsets(self, axes: list[Axis], rest: Polynomial, unit: int) -> Polynomial:
        """Give each varying term to an axis that has no extent, or to a new one. What remains moves the base."""
        unbounded = rest.where(lambda atoms: not all(map(self.affine.is_bounded, atoms)))
        varying = rest - self.fixed(rest) - unbounded
        for axis in axes:
            if axis.extent is None:
                moves = varying.divided(axis.stride)[0]
                if axis is axes[-1]:  # a whole matrix is a long way to go along a row
                    moves = moves.where(lambda atoms: not any(map(self.affine.is_fixed, atoms)))
                axis.origin, varying = moves, varying - moves * axis.stride
        for terms in varying, unbounded:
            is_unbounded = terms is unbounded
            while terms:
                coefficient, atoms = next(iter(terms))
                stride = Polynomial([(abs(coefficient), tuple(filter(self.affine.is_fixed, atoms)))])
                origin, terms = terms.divided(stride)
                axes.insert(0, Axis(stride, origin=origin, unbounded=is_unbounded))
        # An origin that counts down needs the fixed terms that it counts down from; one that counts up from a fixed
        # start needs that start taken away.
        rest = self.fixed(rest)
        for axis in axes:
            if axis.extent is None and not axis.unbounded:
                moves = rest.divided(axis.stride)[0]
                if all(coefficient > 0 for coefficient, _ in axis.origin):
                    moves = Polynomial(term for term in moves if term[0] < 0)
                axis.origin, rest = axis.origin + moves, rest - moves * axis.stride
        return rest


def _is_lower(bound: Bound) -> bool:
    return any(isinstance(atom, Coordinate) for atom in bound.greater.atoms)


def _replace(access: ir.Access, box: Box, revisits: bool, affine: Affine, edits: Edits) -> None:
    b = edits.before(access)
    base = b.offset(box.root, affine.emit(b, box.start, I64))
    extents = tuple(affine.emit(b, axis.extent or Polynomial.constant(BOUNDLESS), I32) for axis in box.axes)
    strides = tuple(affine.emit(b, axis.stride, I64) for axis in box.axes)
    origin = tuple(affine.emit(b, axis.origin, I32) for axis in box.axes)
    shape, own = tuple(axis.side for axis in box.axes), [axis for axis in box.axes if axis.of_tile is not None]
    in_tile = sorted(own, key=lambda axis: axis.of_tile or 0)
    if isinstance(access, ir.Load):
        later = tuple(affine.emit(b, start, I32) for start in box.later)
        tile = b(
            ir.LoadBox(base, extents, strides, origin, shape, inferred=True, eviction=access.eviction, later=later)
        )
        tile = _rearranged(b, tile, own, in_tile, access.pointer.shape)
        tile.name = access.result.name
        edits.replace(access, tile)
    else:
        assert isinstance(access, ir.Store | ir.Atomic)
        value = _rearranged(b, access.value, in_tile, own, shape)
        store = ir.StoreBox(base, extents, strides, origin, value, inferred=True, revisits=revisits)
        if isinstance(access, ir.Store):
            b.add(store.changed(eviction=access.eviction))
            edits.replace(access)
        else:
            b.add(store.changed(reduce="add"))
            edits.replace(access, access.value)  # nothing uses the old values


def _rearranged(b: Builder, tile: Value, old: list[Axis], new: list[Axis], shape: ir.Shape) -> Value:
    plain = b(ir.Reshape(tile, tuple(axis.side for axis in old)))
    return b(ir.Reshape(b(ir.Permute(plain, tuple(map(old.index, new)))), shape))
