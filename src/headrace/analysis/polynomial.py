"""Polynomials with integer coefficients, over anything hashable."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator

Monomial = frozenset[tuple[Hashable, int]]  # each atom with its power


class Polynomial:
    """Terms keep the order in which they were made, so that nothing built from one depends on hashing."""

    __slots__ = ("_terms",)

    def __init__(self, terms: Iterable[tuple[int, tuple[Hashable, ...]]] = ()) -> None:
        self._terms: dict[Monomial, tuple[int, tuple[Hashable, ...]]] = {}
        for coefficient, atoms in terms:
            key = frozenset((atom, atoms.count(atom)) for atom in atoms)
            coefficient += self._terms.pop(key, (0,))[0]
            if coefficient:
                self._terms[key] = coefficient, atoms

    @staticmethod
    def of(atom: Hashable) -> Polynomial:
        return Polynomial([(1, (atom,))])

    @staticmethod
    def constant(value: int) -> Polynomial:
        return Polynomial([(value, ())])

    def __iter__(self) -> Iterator[tuple[int, tuple[Hashable, ...]]]:
        """Each term's coefficient and atoms."""
        return iter(self._terms.values())

    def __len__(self) -> int:
        return len(self._terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and not self - other

    def __hash__(self) -> int:
        return hash(frozenset(self._terms))

    def __add__(self, other: Polynomial) -> Polynomial:
        return Polynomial([*self, *other])

    def __neg__(self) -> Polynomial:
        return Polynomial((-coefficient, atoms) for coefficient, atoms in self)

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + -other

    def __mul__(self, other: Polynomial) -> Polynomial:
        return Polynomial((a * b, (*first, *second)) for a, first in self for b, second in other)

    @property
    def atoms(self) -> list[Hashable]:
        return list(dict.fromkeys(atom for _, atoms in self for atom in atoms))

    def where(self, test: Callable[[tuple[Hashable, ...]], bool]) -> Polynomial:
        """The terms whose atoms pass `test`."""
        return Polynomial(term for term in self if test(term[1]))

    def renamed(self, rename: Callable[[Hashable], Hashable]) -> Polynomial:
        return Polynomial((coefficient, tuple(map(rename, atoms))) for coefficient, atoms in self)

    def divided(self, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
        """A quotient and a remainder: the terms that a divisor of one term divides, and the rest."""
        if len(divisor) != 1:
            return Polynomial(), self
        ((factor, factors),) = divisor
        quotient = []
        for coefficient, atoms in self:
            if coefficient % factor == 0 and all(atoms.count(atom) >= factors.count(atom) for atom in factors):
                rest = list(atoms)
                for atom in factors:
                    rest.remove(atom)
                quotient.append((coefficient // factor, tuple(rest)))
        return Polynomial(quotient), self - Polynomial(quotient) * divisor
