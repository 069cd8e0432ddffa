"""A check of run-time sizes that no inequality can state, in a form that a trace can assume or require."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import TypeAlias

from treadle.ir.index import Atom, Index, Symbol, evaluate, symbols, terms

FaultFinder: TypeAlias = Callable[[Mapping[Symbol, int]], Exception | None]
"""Gives the error that some values of the sizes deserve, if any."""


class Verdict(Atom):
    """-1 where `find_fault` gives an error, and 0 elsewhere. The `operands` are the values of its symbols, `names`."""

    def __init__(self, find_fault: FaultFinder, names: tuple[Symbol, ...], *operands: Index) -> None:
        self._find_fault, self._names, self.operands = find_fault, names, operands

    @staticmethod
    def of(find_fault: FaultFinder, sizes: Collection[Symbol]) -> Verdict:
        return Verdict(find_fault, tuple(sizes), *(each.index for each in sizes))

    def _bounds(self) -> tuple[int, int]:
        return -1, 0

    def _fault_at(self, operands: Collection[Index]) -> Exception | None:
        return self._find_fault(dict(zip(self._names, map(int, operands))))

    def rebuild(self, *operands: Index) -> Index:
        if all(isinstance(each, int) for each in operands):
            return 0 if self._fault_at(operands) is None else -1
        return Verdict(self._find_fault, self._names, *operands).index

    @property
    def margin(self) -> Index:
        """Negative if the check fails."""
        return self.rebuild(*self.operands)

    def error(self, at: Callable[[Index], Index]) -> Exception:
        """The error of a check that has failed. `at` evaluates sizes."""
        fault = self._fault_at([*map(at, self.operands)])
        assert fault is not None
        return fault

    def throughout(self, index: Symbol, trips: Index) -> Verdict:
        """The verdict on every iteration of a loop."""

        def first_fault(values: Mapping[Symbol, int]) -> Exception | None:
            for trip in range(evaluate(trips, values)):
                if fault := self._fault_at([evaluate(each, {**values, index: trip}) for each in self.operands]):
                    return fault
            return None

        return Verdict.of(first_fault, (self.symbols | symbols(trips)) - {index})

    def __str__(self) -> str:
        return f"verdict({', '.join(map(str, self.operands))})"


def verdict_in(margin: Index) -> Verdict | None:
    return next((atom for atom, _ in terms(margin) if isinstance(atom, Verdict)), None)
