"""Exact division of sizes, as polynomials in their atoms."""

from __future__ import annotations

from collections import Counter

from treadle.ir.index import Atom, Index, factors, offset, product, terms


def _leading_term(index: Index) -> tuple[Counter[Atom], int]:
    """The atoms and the coefficient of the first term, by degree and then by text."""
    found = [(factors(atom), factor) for atom, factor in terms(index)]
    if not found:
        return Counter(), offset(index)
    atoms, factor = max(found, key=lambda term: (len(term[0]), [atom.text for atom in term[0]]))
    return Counter(atoms), factor


def exact_quotient(dividend: Index, divisor: Index) -> Index | None:
    """The polynomial `dividend / divisor`, by long division, or None if that leaves a rest. `divisor` is not 0."""
    quotient: Index = 0
    divisor_atoms, divisor_factor = _leading_term(divisor)
    while dividend != 0:
        atoms, factor = _leading_term(dividend)
        if factor % divisor_factor or not divisor_atoms <= atoms:
            return None
        term = product(atom.index for atom in (atoms - divisor_atoms).elements()) * (factor // divisor_factor)
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient
