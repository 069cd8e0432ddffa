"""Stores that fill neighbouring fields of a record, as the parts of a complex number or of a stacked last axis do.

With a record in each lane, every store by itself would move one element at a time. Together they are a transposition.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from treadle.ir.index import Symbol, offset, stride
from treadle.kernel.ir.expression import Space, Storage, lookups
from treadle.kernel.ir.stages import Store


def _fills_records(fields: Sequence[Store], lane: Symbol) -> bool:
    """Whether these stores, in this order, are to consecutive addresses, and no other lane's come between them."""
    first = fields[0].address
    if not 1 < len(fields) <= (stride(first, lane) or 0) or fields[0].storage.space is Space.REGISTER:
        return False
    return not lookups([first]) and all(each.address == first + place for place, each in enumerate(fields))


def field_runs(stores: Sequence[Store], lane: Symbol, lanes: int) -> list[list[int]]:
    """The stores that fill records, as their numbers by ascending address, in runs of at most `lanes`."""
    if lanes.bit_count() != 1:
        return []
    by_storage: dict[Storage, list[int]] = defaultdict(list)
    for number in sorted(range(len(stores)), key=lambda each: offset(stores[each].address)):
        by_storage[stores[number].storage].append(number)
    records = [own for own in by_storage.values() if _fills_records([stores[each] for each in own], lane)]
    runs = [own[start : start + lanes] for own in records for start in range(0, len(own), lanes)]
    return [run for run in runs if len(run) > 1]
