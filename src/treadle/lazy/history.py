"""What computed values were made from, kept without keeping anything alive.

Computing drops a value's sources. A gradient that met such a value could not tell an unrelated target from one whose
contribution is lost, so the value keeps the provenance of each source in `made_from`. A provenance outlives its value,
and those of dead values are merged from time to time.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from treadle.lazy.value import Value
from treadle.support.traversal import postorder

LEAST_COMPACTED = 1024
"""The fewest new provenances that are worth compacting."""
MOST_MERGED = 4096
"""A dead value with more live ancestors stays, so that merging takes linear time."""


class Provenance(weakref.ref[Value]):
    """Stands for a value that something was made from."""

    __slots__ = ("made_from",)
    made_from: Provenances
    # A plain reference hashes as its value did, and the values of a loop take one address in turn.
    __hash__, __eq__ = object.__hash__, object.__eq__


Provenances: TypeAlias = tuple[Provenance, ...] | frozenset[Provenance]


class _Gone:
    """What a junction refers to. An instance dies at once."""


class History:
    def __init__(self) -> None:
        self._provenances: list[Provenance] = []
        """Those that may yet be shortened, sources first."""
        self._limit = LEAST_COMPACTED

    def provenance(self, value: Value) -> Provenance:
        value.provenance = value.provenance or self._listed(Provenance(value), value.made_from)
        return value.provenance

    def provenances(self, values: Iterable[Value]) -> Provenances:
        return tuple([value.provenance or self.provenance(value) for value in values])

    def junction(self, sources: Provenances) -> Provenance:
        """The provenance of a dead value that was made from `sources`."""
        return self._listed(Provenance(_Gone()), sources)  # type: ignore[arg-type]

    def _listed(self, provenance: Provenance, made_from: Provenances) -> Provenance:
        provenance.made_from = made_from
        if made_from:
            self._provenances.append(provenance)
            if len(self._provenances) >= self._limit:
                self._compact()
        return provenance

    def remember(self, values: Iterable[Value]) -> None:
        """Notes the sources of `values`, and of all before them, such as a clone, that have not been noted yet."""
        self.note(postorder(values, _unknown_sources))

    def note(self, order: Iterable[Value]) -> None:
        """As `remember`, where whatever is still to be noted is in `order`, sources first."""
        for value in order:
            if value.sources and (sources := _unknown_sources(value)):
                value.made_from = self.provenances(sources)
                if value.provenance:
                    value.provenance.made_from = value.made_from

    def _compact(self) -> None:
        """Replaces each dead source by what it was made from, so that a long loop's history stays short."""
        listed, self._provenances = self._provenances, []  # Other threads go on listing meanwhile.
        kept = []
        distinct: dict[Provenances, Provenances] = {}

        # The steps of a loop have the same live ancestors, so most unions have been taken before.
        @functools.cache
        def union(*parts: Provenances) -> Provenances:
            found = frozenset[Provenance]().union(*parts)
            return distinct.setdefault(found, found)

        for provenance in listed:
            sources = provenance.made_from
            parts = [(each,) if each() or len(each.made_from) > MOST_MERGED else each.made_from for each in sources]
            provenance.made_from = union(*parts)
            if value := provenance():
                value.made_from = provenance.made_from
                kept.append(provenance)
        self._provenances[:0] = kept
        self._limit = 2 * len(kept) + LEAST_COMPACTED

    def may_be_ancestors(self, values: Iterable[Value]) -> bool:
        """Whether anything was computed from one of `values`. A quick test, false for weights just updated."""
        return any(value.provenance for value in values)

    def ancestors(self, values: Iterable[Value]) -> set[Value]:
        """The live values that a gradient could have reached from `values`, had their sources been kept."""
        starts = [source for value in values for source in value.made_from]
        return {value for each in postorder(starts, lambda each: each.made_from) if (value := each())}


def are_unrelated(provenances: Sequence[Provenance]) -> bool:
    """A quick test that they are those of distinct values, none of which was made from another."""
    return not any(each.made_from for each in provenances) and len(set(provenances)) == len(provenances)


def _unknown_sources(value: Value) -> tuple[Value, ...]:
    return () if not value.sources or value.made_from else value.differentiable_sources


history = History()
