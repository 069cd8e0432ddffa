"""Made-up arguments on which a kernel is safe to run. Search never sees the user's data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

import numpy as np

from treadle.ir.dtype import dtypes
from treadle.ir.index import Index, Symbol, high, low, substitute, symbols
from treadle.ir.ops import Op
from treadle.kernel.ir.expression import Apply, Expr, IndexValue, Load, Storage, loads, lookups, walk
from treadle.kernel.ir.stages import Kernel
from treadle.planner.tasks import is_fault_record
from treadle.runtime.search.bench import Arguments
from treadle.support.memory import ALIGNMENT, Array

LARGEST_INTEGER = 100
SMALLEST_REACH = 1 << 20
"""Elements that a scratch buffer may always span, however small the kernel's own buffers are."""
LARGEST_GUESS = 1 << 24
"""Elements that a buffer whose length varies may always span. Its upper bound can be far more than any memory holds."""
SHARES_OF_RANGE = (*(0.5**halvings for halvings in range(1, 31, 2)), 0, 1)
"""Where in their ranges the variables are put, in the order in which that is tried."""


class Fill(Enum):
    """Ranges of values. Each shows faults that another would hide: behind a NaN, a saturated tanh, or a padded zero."""

    POSITIVE = (1 / 16, 1.0)
    MIXED = (-1.0, 1.0)
    NEGATIVE = (-1.0, -1 / 16)
    SIGNS = (-1.0, 1.0, "only the two ends, whose sums are exact in any order")


def _reach(buffer: Storage) -> int:
    """What `buffer` adds to the elements that each scratch buffer may span."""
    if not buffer.shortfall:
        return 4 * buffer.size
    return min(4 * buffer.size, max(2 * (buffer.size - buffer.shortfall), LARGEST_GUESS))


@dataclass(frozen=True)
class Scratch:
    """Values for a kernel's variables, and what its buffers must then be like."""

    kernel: Kernel
    values: Mapping[Symbol, int]
    spans: Mapping[Storage, range]
    """The addresses that each buffer is given. A variable may take them past its ends, which real calls refuse."""
    limits: Mapping[Storage, int]
    """For buffers of indices, what those must be below."""

    @staticmethod
    def of(kernel: Kernel) -> Scratch | None:
        """With variables at mid-range if possible. None if no data is known to keep the kernel inside its buffers."""
        reach = max(SMALLEST_REACH, sum(map(_reach, kernel.buffers)))
        for share in SHARES_OF_RANGE:
            values = {each: each.low + math.ceil((each.high - each.low) * share) for each in kernel.variables}
            spans, limits = _spans(kernel, values), _index_limits(kernel, values)
            if limits is not None and all(span.stop - span.start <= reach for span in spans.values()):
                return Scratch(kernel, values, spans, limits)
        return None

    def extent(self, extent: Index) -> int:
        return max(high(substitute(extent, self.values)), 0)

    def arguments(self, fill: Fill) -> Arguments:
        random, buffers = np.random.default_rng(0), self.kernel.buffers
        return Arguments(
            [self._values_for(buffer, fill, random).astype(buffer.dtype.numpy) for buffer in buffers],
            [-self.spans[buffer].start for buffer in buffers],
            [self.values[variable] for variable in self.kernel.variables],
        )

    def _values_for(self, buffer: Storage, fill: Fill, random: np.random.Generator) -> Array:
        size, dtype = len(self.spans[buffer]), buffer.dtype
        least, most, *_ = fill.value
        if is_fault_record(buffer):
            return np.zeros(size, dtype.numpy)
        if buffer in self.limits:
            limit = min(self.limits[buffer], 1 << (dtype.bits - 1))
            return random.integers(0, limit, size)
        if fill is Fill.SIGNS:
            return np.where(random.integers(0, 2, size, np.int8), np.int8(1), np.int8(max(dtype.min, -1)))
        if dtype is dtypes.bool:
            return np.asarray(random.random(size, np.float32) < (2 + least + most) / 4)
        values: Array = random.random(size, np.float32) * (most - least) + least
        if not dtype.is_float:
            values = (values * LARGEST_INTEGER).astype(np.int8)
        elif any(stage.reduction and stage.reduction.combine is Op.MUL for stage in self.kernel.stages):
            values = 1 + values / 128  # A long product of other values would vanish.
        return values


def _spans(kernel: Kernel, values: Mapping[Symbol, int]) -> dict[Storage, range]:
    """The addresses that the kernel may touch in each buffer, when its variables have `values`."""
    known: dict[Symbol, Index] = dict(values)
    for axis in kernel.axes:
        known[axis.symbol] = Symbol(axis.name, 0, max(high(substitute(axis.extent, known)) - 1, 0)).index
    spans = {buffer: range(max(buffer.size - buffer.shortfall, 1)) for buffer in kernel.buffers}
    accesses = [access for stage in kernel.stages for access in stage.accesses if access.storage in spans]
    for access in accesses:
        span, address = spans[access.storage], substitute(access.address, known)
        start = low(address) // ALIGNMENT * ALIGNMENT
        spans[access.storage] = range(min(span.start, start), max(span.stop, high(address) + 1))
    return spans


def _index_limits(kernel: Kernel, values: Mapping[Symbol, int]) -> dict[Storage, int] | None:
    """What the elements of each buffer of indices must be below.

    None if an index is computed from data or variables in a way that no choice of data is known to bound.
    """
    limits: dict[Storage, int] = {}

    def keep_below(buffer: Storage, limit: int) -> None:
        limits[buffer] = min(limits.get(buffer, limit), limit)

    pending: list[tuple[Expr, int]] = [
        (lookup.value, lookup.limit) for stage in kernel.stages for lookup in lookups(stage.indices)
    ]
    for value, limit in pending:
        if limit < 1:
            return None
        if value.dtype is dtypes.bool and limit > 1:
            # Safe on any data. But this is how a kernel checks indices, and the check should pass as it usually does.
            indices = (each.index for each in walk([value]) if isinstance(each, IndexValue))
            sizes = [high(substitute(index, values)) for index in indices if symbols(index) <= values.keys()]
            if sizes:
                for each in loads([value]):
                    keep_below(each.storage, max(*sizes, 1))
        elif isinstance(value, Load) and value.storage in kernel.operands:
            keep_below(value.storage, limit)
        elif isinstance(value, Apply) and value.op is Op.CAST and value.dtype is dtypes.int64:
            pending.append((value.operands[0], limit))
        elif loads([value]) or value.symbols & values.keys():
            return None
    return limits
