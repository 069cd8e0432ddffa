"""Expressions in few variables for the sizes and offsets that some examples of one skeleton have.

A series is the values that one number takes over the examples. Equal series get one expression. A fit that holds only
by accident does no harm, since a general graph is checked against each graph that it is to serve.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from treadle.ir.index import UNBOUNDED, Index, Symbol, ceil_divide, combination, product
from treadle.ir.ops import Window

Series: TypeAlias = tuple[int, ...]
SeriesShape: TypeAlias = tuple[Series, ...]


def _is_constant(series: Series) -> bool:
    return min(series) == max(series)


def _line_through(series: Series, known: Series) -> tuple[int, int] | None:
    """The integers (slope, intercept) that give `series` from `known`, which varies."""
    other = next(place for place, value in enumerate(known) if value != known[0])
    slope = (series[other] - series[0]) // (known[other] - known[0])
    intercept = series[0] - slope * known[0]
    return (slope, intercept) if all(y == slope * x + intercept for x, y in zip(known, series)) else None


def reshape_groups(old: SeriesShape, new: SeriesShape) -> list[tuple[SeriesShape, SeriesShape]]:
    """The shortest runs of sizes that have as many elements before a reshape as after. Sizes of 1 are left out."""

    def elements(sizes: Sequence[Series]) -> list[int]:
        return [math.prod(example) for example in zip(*sizes)]

    old, new = (tuple(size for size in shape if size[0] != 1) for shape in (old, new))
    if any(size[0] == 0 for size in old):
        return []
    groups = []
    taken = given = 1
    while old:
        before, after = elements(old[:taken]), elements(new[:given])
        if before == after:
            groups.append((old[:taken], new[:given]))
            old, new, taken, given = old[taken:], new[given:], 1, 1
        elif before < after:
            taken += 1
        else:
            given += 1
    return groups


class Fit:
    """First note what the ops say of their sizes, then settle the sizes, and only then ask for expressions."""

    def __init__(self) -> None:
        self.variables: dict[Symbol, Series] = {}
        self._known: dict[Series, Index] = {}
        self._compounds: dict[Series, tuple[Callable[[Iterable[Index]], Index], SeriesShape]] = {}
        """Each size that is a product or a sum of others, with that function and those others."""
        self._quotients: list[tuple[Series, Series, Callable[[Index], Index]]] = []
        """A length, how many strided windows or elements it has, and the function from the first to the second."""

    def note_reshape(self, old: SeriesShape, new: SeriesShape) -> None:
        for group in reshape_groups(old, new):
            whole, factors = sorted(group, key=len)
            if len(whole) == 1 < len(factors):
                self._compounds.setdefault(whole[0], (product, factors))

    def note_concatenation(self, whole: Series, pieces: SeriesShape) -> None:
        if whole not in pieces:
            self._compounds.setdefault(whole, (lambda sizes: combination((size, 1) for size in sizes), pieces))

    def note_window(self, length: Series, positions: Series, window: Window) -> None:
        if window.step > 1:
            self._quotients.append((length, positions, window.positions))

    def note_slice(self, length: Series, start: Series, size: Series, step: int) -> None:
        def to_the_end(whole: Index) -> Index:
            return ceil_divide(whole - start[0], step)

        if step > 1 and tuple(map(to_the_end, length)) == size:
            self._quotients.append((length, size, to_the_end))

    def settle(self, sizes: Iterable[Series]) -> None:
        """Finds an expression for each size. Small ones become the variables, of which large ones are made.

        Quotients are the exception: a length does not follow from the number of its windows.
        """
        for length, count, rule in self._quotients:
            if not _is_constant(count):
                self._known.setdefault(count, rule(self.size(length)))
        for series in sorted(dict.fromkeys(sizes), key=sum):
            self.size(series)

    def size(self, series: Series) -> Index:
        if _is_constant(series):
            return series[0]
        if series not in self._known:
            if series in self._compounds:
                combine, parts = self._compounds[series]
                self._known[series] = combine(map(self.size, parts))
            else:
                self._known[series] = self._fitted(series, least=2)  # Sizes of 0 and 1 are part of the skeleton.
        return self._known[series]

    def offset(self, series: Series) -> Index:
        if _is_constant(series):
            return series[0]
        if series not in self._known:
            self._known[series] = self._fitted(series, min(0, *series))
        return self._known[series]

    def _fitted(self, series: Series, least: int) -> Index:
        """An affine function of a known expression, or else a new variable."""
        for known, expression in self._known.items():
            if line := _line_through(series, known):
                slope, intercept = line
                return expression * slope + intercept
        variable = Symbol(f"n{len(self.variables)}", least, UNBOUNDED)
        self.variables[variable] = series
        return variable.index
