"""Recording on each memory access how wide it may be, so that later passes need no analysis."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from headrace import ir
from headrace.analysis import Alignment, Guards, LaunchExpressions, Uses
from headrace.analysis.footprint import dot_loops
from headrace.ir import Block, Kernel, Remarks, Value, Vector
from headrace.ir.plan import Round, Within, multiple_of
from headrace.optimize.accesses.sums import pin_folds, rounding_folds
from headrace.targets import WIDEST_ACCESS

_LARGEST_FACTOR = 8  # a launcher promises multiples of 16 by itself


def prove_vectors(kernel: Kernel, guards: Guards) -> None:
    """Fill in every access's `vector`."""
    proof = _Proof(kernel, guards, {})
    if guards.checked and (folds := rounding_folds(kernel)):
        hopeful = Guards()
        ragged = _Proof(kernel, hopeful, {}) if guards.refused else proof
        factors = _useful_factors(kernel, hopeful, ragged)
        pin_folds(kernel, folds, ragged.vectors, (_Proof(kernel, hopeful, factors) if factors else ragged).vectors)
    if factors := _useful_factors(kernel, guards, proof):
        guards.assume(*_guards_for(kernel, factors))
        kernel.body.ops[:0] = _promises(factors)
        proof = _Proof(kernel, guards, {})
    guards.assume(*proof.needs)
    for access, vector in proof.vectors.items():
        access.vector = vector


class Foresight(NamedTuple):
    """What `prove_vectors` will find."""

    wants_round_sizes: bool
    vectors: Mapping[ir.Access, Vector | None]


def foresee_vectors(kernel: Kernel, guards: Guards) -> Foresight:
    proof = _Proof(kernel, guards, {})
    factors = _useful_factors(kernel, guards, proof)
    return Foresight(bool(factors), (_Proof(kernel, guards, factors) if factors else proof).vectors)


class _Proof:
    """The vectors that would follow if some parameters had these `factors`, and the guards that they need besides."""

    def __init__(self, kernel: Kernel, guards: Guards, factors: Mapping[Value, int]) -> None:
        promised = Kernel(kernel.name, Block(kernel.params, _promises(factors) + kernel.body.ops))
        self.alignment = Alignment(promised)
        self.vectors = {access: self.alignment.vector(access) for access in kernel.find(ir.Access)}
        self.needs: list[ir.plan.Guard] = []
        if any(op.kind in ("div", "rem") and op.result.shape for op in kernel.find(ir.Binary)):
            # More follows if launches check that dividends are not negative.
            trial, launch = Guards(guards.refused, guards.checked), LaunchExpressions(kernel)
            natural = Alignment(promised, lambda value: launch.is_natural(value, trial))
            if (vectors := {access: natural.vector(access) for access in self.vectors}) != self.vectors:
                self.vectors, self.needs = vectors, list(trial.assumed)


def _useful_factors(kernel: Kernel, guards: Guards, plain: _Proof) -> dict[Value, int]:
    """Rows of 1,000 elements are as good as rows of 1,024, if launches check. Only what widens an access is asked.

    Beside a loop of dots, a row of scales or biases is not worth the kernel's one preference.
    """
    narrow = [access for access, vector in plain.vectors.items() if is_narrow(access, vector)]
    if narrow and dot_loops(kernel):
        narrow = [access for access in narrow if prod(access.pointer.shape) > max(access.pointer.shape)]
    if not narrow:
        return {}
    factors = dict.fromkeys(_sizes_behind(narrow, kernel), _LARGEST_FACTOR)
    if not factors or not guards.allow(_guards_for(kernel, factors)):
        return {}

    def vectors_with(factors: Mapping[Value, int]) -> list[Vector | None]:
        proof = _Proof(kernel, guards, factors) if factors else plain
        return [proof.vectors[access] for access in narrow]

    best = vectors_with(factors)
    if best == vectors_with({}):
        return {}
    for size in list(factors):
        others = {other: factor for other, factor in factors.items() if other is not size}
        if others and vectors_with(others) == best:
            factors = others
    narrowest = min(ir.pointee_of(access.pointer).itemsize for access in narrow)
    return dict.fromkeys(factors, min(WIDEST_ACCESS // narrowest, _LARGEST_FACTOR))


def _sizes_behind(accesses: list[ir.Access], kernel: Kernel) -> list[Value]:
    """The integer parameters that they depend on, and of which nothing is promised.

    A bound that only the last tile meets is left out, where that tile can be compiled apart instead: each size that
    must be round makes it less likely that all are.
    """
    uses, roots = Uses(kernel.body), [access.pointer for access in accesses]
    masks = [access.mask for access in accesses if access.mask]
    for bound in (op for op in uses.closure(masks) if isinstance(op, ir.Compare)):
        if kernel.find(ir.Dot) or not any(isinstance(op, ir.ProgramId) for op in uses.closure(bound.operands)):
            roots += bound.operands
    needs, promised = uses.closure(roots), {promise.subject for promise in kernel.find(ir.Promise)}
    sizes = (param for param in kernel.params if param.dtype.is_integer and param.dtype.bits >= 32)
    return [param for param in sizes if param in needs and param not in promised]


def _promises(factors: Mapping[Value, int]) -> list[ir.Op]:
    return [ir.Promise(param, "multiple_of", (factor,)) for param, factor in factors.items()]


def _guards_for(kernel: Kernel, factors: Mapping[Value, int]) -> list[Within]:
    return [multiple_of(("param", kernel.params.index(size)), factor, Round) for size, factor in factors.items()]


def is_narrow(access: ir.Access, vector: Vector | None) -> bool:
    """Whether more neighbours could share an instruction, if only they were known to be aligned and masked alike."""
    itemsize = ir.pointee_of(access.pointer).itemsize
    return vector is not None and vector.width < min(vector.run, WIDEST_ACCESS // itemsize)


def report_narrow_accesses(kernel: Kernel, remarks: Remarks) -> None:
    """Of the copies of one access, as at a tensor's edge and inside it, the widest speaks for all."""
    widest: dict[tuple[ir.Location | None, str], ir.Access] = {}
    for access in kernel.find(ir.Access):
        if access.vector and not isinstance(access, ir.Prefetch):
            other = widest.setdefault(key := (access.location, access.mnemonic), access)
            widest[key] = access if other.vector and access.vector.width > other.vector.width else other
    for access in widest.values():
        if access.vector and is_narrow(access, access.vector):
            aligned = access.vector.width * ir.pointee_of(access.pointer).itemsize
            remarks.missed(
                access.location,
                "16-byte access",
                f"the elements are neighbours, but address or mask is aligned only to {aligned} bytes",
                "make pointers, strides and bounds multiples of 16 bytes, or say so with tl.multiple_of",
            )
