"""Addresses and masks as polynomials in an element's coordinates and in scalars.

The source computes in integers that wrap, and a polynomial does not. The two agree modulo the type's range, so they
are equal wherever the polynomial is in that range. Each time that this is relied on, by a widening, a comparison or a
remainder, it is recorded as a *condition*: a bound that a launch can check.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from math import gcd, prod

from headrace import ir
from headrace.analysis.alignment import Alignment
from headrace.analysis.launch import DIVISOR, Condition, LaunchExpressions
from headrace.analysis.polynomial import Polynomial
from headrace.analysis.uses import Uses
from headrace.ir import Builder, DType, Value
from headrace.ir.intervals import limits
from headrace.ir.plan import Expression, Round, Within, multiple_of

_MOST_TERMS, _DEEPEST, _VAST = 32, 120, 1 << 62
_ORDERS = "lt", "le", "gt", "ge"

_Seen = tuple[Value, tuple[ir.Rearrangement, ...]]  # part of a mask, and the views that lead from it to the whole


class NotAffine(Exception):
    """Says why, in words for a remark."""


class Unforeseen(NotAffine):
    """The obstacle is only that a launch cannot work something out."""


@dataclass(frozen=True)
class Coordinate:
    """An element's position along one axis of its tile."""

    axis: int
    side: int


@dataclass(frozen=True)
class Form:
    """For a pointer, `root` is the parameter that it comes from, and the polynomial counts elements from there."""

    polynomial: Polynomial
    conditions: tuple[Condition, ...] = ()
    root: Value | None = None

    def combined(self, operation: Callable[[Polynomial, Polynomial], Polynomial], other: Form) -> Form:
        return Form(operation(self.polynomial, other.polynomial), self.conditions + other.conditions, self.root)


@dataclass(frozen=True)
class Bound:
    """The part of a mask that says `lesser < greater`."""

    lesser: Polynomial
    greater: Polynomial
    conditions: tuple[Condition, ...]


class Affine:
    """The atoms are coordinates, and scalars that are not sums or products. Some of those it makes itself."""

    def __init__(self, uses: Uses, launch: LaunchExpressions) -> None:
        self._uses, self._launch = uses, launch
        self._forms: dict[Value, Form] = {}
        self._recipes: dict[Value, list[ir.Op]] = {}  # how to compute each scalar that is in no block
        self._made: dict[Hashable, Value] = {}

    def form(self, value: Value, depth: int = 0) -> Form:
        if value not in self._forms:
            found = self._derive(value, depth + 1) if depth < _DEEPEST else None
            if found is None or len(found.polynomial) > _MOST_TERMS:
                if value.shape or value.dtype.pointee:
                    raise NotAffine(_describe(value))
                found = Form(Polynomial.of(value))
            self._forms[value] = found
        return self._forms[value]

    def suppose(self, forms: Mapping[Value, Form]) -> None:
        """From now on these values have these forms. The caller answers for what differs."""
        self._forms = dict(forms)

    def scalar(self, value: Value) -> Polynomial:
        """An integer as far as it can be taken apart, supposing that nothing wraps."""
        try:
            return self.form(value).polynomial
        except NotAffine:
            return Polynomial.of(value)

    def bounds(self, mask: Value) -> list[Bound]:
        """The comparisons of which `mask` is the conjunction."""
        return [self._bound(*part) for part in _conjuncts(mask)]

    def bounds_among(self, mask: Value) -> list[Bound]:
        """Those that `mask` implies, though it may ask for more."""
        found = []
        for part in _conjuncts(mask):
            with suppress(NotAffine):
                found.append(self._bound(*part))
        return found

    def _bound(self, test: Value, views: tuple[ir.Rearrangement, ...]) -> Bound:
        compare = test.op
        if not isinstance(compare, ir.Compare) or compare.predicate not in _ORDERS or not compare.left.dtype.is_integer:
            raise NotAffine("its mask is not just bounds on its indices")
        left, right = map(self.exactly, compare.operands)
        sides = (left, right) if compare.predicate in ("lt", "le") else (right, left)
        lesser, greater = (reduce(_viewed, views, side.polynomial) for side in sides)
        slack = Polynomial.constant(compare.predicate in ("le", "ge"))
        return Bound(lesser, greater + slack, left.conditions + right.conditions)

    def is_fixed(self, atom: Hashable) -> bool:
        """Whether an atom is the same throughout a launch."""
        return isinstance(atom, Value) and self._launch.exact(atom) is not None

    def is_bounded(self, atom: Hashable) -> bool:
        return not isinstance(atom, Value) or self._launch.covering(atom) is not None

    def expression(self, polynomial: Polynomial, depth: int = 0) -> Expression:
        """To that `depth`, it also looks inside divisions of what a loop carries."""

        def of_atom(atom: Hashable) -> Expression:
            if isinstance(atom, Coordinate):
                return "either", "i64", ("constant", 0), ("constant", atom.side - 1)
            assert isinstance(atom, Value)
            if (expression := self._launch.covering(atom)) is not None:
                return expression
            if depth and isinstance(op := atom.op, ir.Binary) and op.kind in ("div", "rem", "min", "max"):
                operands = (self.expression(self.scalar(operand), depth - 1) for operand in op.operands)
                return op.kind, atom.dtype.name, *(("cast", atom.dtype.name, operand) for operand in operands)
            raise Unforeseen(f"no launch can bound {_name(atom)}, which its address or mask depends on")

        def fold(kind: str, parts: list[Expression]) -> Expression:
            return reduce(lambda left, right: (kind, "i64", left, right), parts)

        terms = [[("constant", c)] * (c != 1 or not atoms) + list(map(of_atom, atoms)) for c, atoms in polynomial]
        return fold("add", [fold("mul", factors) for factors in terms] or [("constant", 0)])

    def within(self, polynomial: Polynomial, low: int, high: int) -> Within:
        return Within(self.expression(polynomial), low, high)

    def multiple(self, polynomial: Polynomial, of: int) -> Within:
        """The condition that a size is round. It is plainly false if the launcher has found otherwise."""
        if of % DIVISOR == 0 and any(polynomial == Polynomial.of(size) for size in self._launch.ragged):
            return multiple_of(("constant", 1), of)
        return multiple_of(self.expression(polynomial), of, Round)

    def factor(self, polynomial: Polynomial, alignment: Alignment) -> int:
        """A number that surely divides it."""
        return gcd(*(c * prod(self.multiple_of(atom, alignment) for atom in atoms) for c, atoms in polynomial))

    def multiple_of(self, atom: Hashable, alignment: Alignment) -> int:
        return alignment[atom][0].multiple if isinstance(atom, Value) and atom in alignment else 1

    def emit(self, b: Builder, polynomial: Polynomial, dtype: DType) -> Value:
        """Compute a polynomial of scalars, modulo the range of `dtype`."""
        total = b.constant(0, dtype)
        for coefficient, atoms in polynomial:
            term = b.constant(coefficient, dtype)
            for atom in atoms:
                assert isinstance(atom, Value)
                made: dict[Value, Value] = {}
                for op in self._recipes.get(atom, ()):
                    b.add(op.clone(made))
                term = b.binary("mul", b.cast(made.get(atom, atom), dtype), term)
            total = b.binary("add", total, term)
        return total

    def _scalar(self, kind: ir.BinaryKind, left: Polynomial, right: Polynomial, dtype: DType) -> Polynomial:
        """A new atom: the quotient or remainder of two polynomials that are in the range of `dtype`."""

        def build(b: Builder) -> Value:
            return b.binary(kind, self.emit(b, left, dtype), self.emit(b, right, dtype))

        return self.atom((kind, left, right, dtype), build)

    def atom(self, key: Hashable, build: Callable[[Builder], Value]) -> Polynomial:
        """A scalar that is in no block, and is built afresh wherever it is needed."""
        if key not in self._made:
            b = Builder()
            self._made[key] = build(b)
            self._recipes[self._made[key]] = b.ops
        return Polynomial.of(self._made[key])

    def exactly(self, value: Value, depth: int = 0) -> Form:
        """The form of an integer, with the condition under which it is its very value."""
        form = self.form(value, depth)
        match list(form.polynomial):
            case [(1, (Value(dtype=value.dtype),))]:  # a lone scalar of the same type cannot have wrapped
                return form
        return self._in_range(form, value.dtype)

    def _in_range(self, form: Form, dtype: DType) -> Form:
        low, high = limits(dtype)  # of 64 bits, a little less: an evaluation that overflows gives the whole range
        in_range = self.within(form.polynomial, max(low, -_VAST), min(high, _VAST))
        return Form(form.polynomial, (*form.conditions, in_range))

    def _derive(self, value: Value, depth: int) -> Form | None:
        if value.dtype.is_float or value.dtype is ir.I1:
            return None
        match op := value.op:
            case None:
                return self._argument(value, depth)
            case ir.Constant() if value.dtype.is_integer:
                return Form(Polynomial.constant(int(op.value)))
            case ir.Arange():
                return Form(Polynomial.constant(op.start) + Polynomial([(op.size > 1, (Coordinate(0, op.size),))]))
            case ir.Broadcast() | ir.Reshape() | ir.Permute():
                source = self.form(op.source, depth)
                return Form(_viewed(source.polynomial, op), source.conditions, source.root)
            case ir.Hint():
                return self.form(op.source, depth)
            case ir.Cast() if op.source.dtype.is_integer and op.source.dtype is not ir.I1:
                widens = op.dtype.bits > op.source.dtype.bits
                return self.exactly(op.source, depth) if widens else self.form(op.source, depth)
            case ir.Offset():
                widened = self.form if op.offset.dtype.bits == 64 else self.exactly
                return self.form(op.pointer, depth).combined(operator.add, widened(op.offset, depth))
            case ir.Binary(kind="add" | "sub" | "mul"):
                return self.form(op.left, depth).combined(getattr(operator, op.kind), self.form(op.right, depth))
            case ir.Binary(kind="shl") if (count := ir.constant_of(op.right)) in range(value.dtype.bits):
                left = self.form(op.left, depth)
                return Form(left.polynomial * Polynomial.constant(1 << int(count or 0)), left.conditions)
            case ir.Binary(kind="rem") if value.shape:
                return self._remainder(op, depth)
        return None

    def _remainder(self, op: ir.Binary, depth: int) -> Form | None:
        """`(start + i) % n` is `start % n + i` if whole tiles fit in both `start` and `n`."""
        dividend, divisor = self.form(op.left, depth), self.exactly(op.right, depth)
        along = [atom for atom in dividend.polynomial.atoms if isinstance(atom, Coordinate)]
        if len(along) != 1 or not all(map(self.is_fixed, divisor.polynomial.atoms)):
            return None
        steps, side = Polynomial.of(along[0]), along[0].side
        start = dividend.polynomial - steps
        if along[0] in start.atoms or start.divided(Polynomial.constant(side))[1]:
            return None
        largest = limits(op.result.dtype)[1]
        conditions = (
            self.within(dividend.polynomial, 0, largest),
            self.within(divisor.polynomial, 1, largest),
            self.multiple(divisor.polynomial, side),
        )
        tiles = self._scalar("div", divisor.polynomial, Polynomial.constant(side), op.result.dtype)
        tile = self._scalar("rem", start.divided(Polynomial.constant(side))[0], tiles, op.result.dtype)
        return Form(tile * Polynomial.constant(side) + steps, dividend.conditions + divisor.conditions + conditions)

    def _argument(self, value: Value, depth: int) -> Form | None:
        """A parameter, or a carried value that grows by the same amount on every trip."""
        loop = self._uses.owner.get(self._uses.block[value])
        if loop is None:
            return Form(Polynomial(), root=value) if value.dtype.pointee else None
        if not isinstance(loop, ir.For) or value is loop.index or (growth := self._growth(loop, value, depth)) is None:
            return None
        init, step = self.form(loop.inits[loop.carried.index(value)], depth), self._plain(loop.step)
        covered = Polynomial.of(loop.index) - self._plain(loop.start)
        # It has grown `covered / step` times. Terms that are multiples of the step need no division.
        rate, rest = growth.polynomial.divided(step)
        total, conditions = rate * covered, growth.conditions
        if rest:
            total += rest * self._scalar("div", covered, step, loop.index.dtype)
            conditions += (self.within(covered, *limits(loop.index.dtype)),)
        return init.combined(operator.add, Form(total, conditions))

    def _growth(self, loop: ir.For, carried: Value, depth: int) -> Form | None:
        """What each trip adds, if that is always the same. It is found with `carried` standing as an atom."""
        known, itself = dict(self._forms), Polynomial.of(carried)
        self._forms[carried] = Form(itself, root=carried if carried.dtype.pointee else None)
        try:
            following = self.form(loop.body.yields[loop.carried.index(carried)], depth)
        except NotAffine:
            return None
        finally:
            self._forms = known
        growth = following.polynomial - itself
        if following.root not in (None, carried) or any(self.varies_in(loop, atom) for atom in growth.atoms):
            return None
        return Form(growth, following.conditions)

    @staticmethod
    def _plain(value: Value) -> Polynomial:
        known = ir.constant_of(value)
        return Polynomial.of(value) if known is None else Polynomial.constant(int(known))

    def varies_in(self, loop: ir.Op, atom: Hashable) -> bool:
        if not isinstance(atom, Value):
            return False
        if atom in self._recipes:
            operands = (value for op in self._recipes[atom] for value in op.operands)
            return any(self.varies_in(loop, value) for value in operands if value in self._uses.block)
        owner = self._uses.owner.get(self._uses.block[atom])
        return owner is not None and loop in (owner, *self._uses.enclosing(owner))


def _conjuncts(mask: Value) -> Iterator[_Seen]:
    pending: list[_Seen] = [(mask, ())]
    seen = set[_Seen]()
    while pending:
        value, views = part = pending.pop()
        if part in seen:
            continue
        seen.add(part)
        match op := value.op:
            case ir.Binary(kind="and"):
                pending += (op.right, views), (op.left, views)
            case ir.Broadcast() | ir.Reshape() | ir.Permute():
                pending.append((op.source, (op, *views)))
            case ir.Hint():
                pending.append((op.source, views))
            case _:
                yield part


def _viewed(polynomial: Polynomial, view: ir.Rearrangement) -> Polynomial:
    """The same polynomial in the coordinates of a view's result."""
    new_axis = {axis: axis for axis in range(len(view.source.shape))}
    if isinstance(view, ir.Permute):
        if any(isinstance(atom, Value) and atom.shape for atom in polynomial.atoms):
            raise NotAffine("a tile that its loop carries is transposed")
        new_axis = {old: new for new, old in enumerate(view.order)}
    elif isinstance(view, ir.Reshape):
        old, new = ({axis: side for axis, side in enumerate(v.shape) if side > 1} for v in (view.source, view.result))
        if list(old.values()) != list(new.values()):
            raise NotAffine("a reshape mixes the axes of its address or mask")
        new_axis = dict(zip(old, new, strict=True))
    return polynomial.renamed(lambda a: Coordinate(new_axis[a.axis], a.side) if isinstance(a, Coordinate) else a)


def _name(value: Value) -> str:
    at = value.op.location if value.op else None
    return f"`{value.name}`" if value.name else f"a value at line {at.line}" if at else "a value"


def _describe(value: Value) -> str:
    if isinstance(value.op, ir.Load):
        return f"its address depends on {_name(value)}, which is loaded from memory"
    return f"{_name(value)} does not step evenly from element to element"
