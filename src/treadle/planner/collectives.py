"""A collective among this process's devices, as the copies and kernels that carry it out."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from treadle.ir.dtype import DType
from treadle.ir.sharding import Collective, is_distributed, members
from treadle.kernel.ir.counts import pieces
from treadle.planner.plan import Call, CollectivePlan, Region
from treadle.planner.standard import combining_kernel
from treadle.support.memory import ALIGNMENT, aligned

FEW_BYTES = 256 << 10
"""Below this, the number of steps counts for more than the bytes on each link."""
MANY_BYTES = 8 << 20
"""Above this, transfers are long enough to get in each other's way unless each device talks to one neighbour."""


def chunk_bounds(size: int, count: int, dtype: DType) -> list[int]:
    """`count` ranges that cover `size` elements, as even as they can be while each starts on a cache line."""
    line = ALIGNMENT // dtype.itemsize
    lines = pieces(size, line)
    return [min(pieces(lines * chunk, count) * line, size) for chunk in range(count + 1)]


class _Steps:
    """Gathers the calls. Their inputs are the collective's regions: its results, its sources, and its workspace."""

    def __init__(self, collective: Collective) -> None:
        self.calls: list[Call] = []
        self.workspace_bytes = 0
        self._combine, self._dtype = collective.combine, collective.dtype
        self._targets, self._sources = [device for _, _, device in collective.types], members(collective.group)
        self._devices = [*self._targets, *self._sources]

    def _at(self, number: int, start: int) -> Region:
        return Region("input", number, start * self._dtype.itemsize)

    def _source(self, member: int, start: int) -> Region:
        return self._at(len(self._targets) + member, start)

    def _copy(self, to: Region, device: str, source: Region, count: int) -> None:
        kernel, _ = combining_kernel(self._dtype, count)
        nbytes, sender = count * self._dtype.itemsize, self._devices[source.number]
        self.calls.append(Call("copy", kernel, (to, source), (), device, nbytes=nbytes, source=sender))

    def _reduce(self, to: Region, operands: Sequence[Region], count: int) -> None:
        kernel, _ = combining_kernel(self._dtype, count, len(operands), self._combine)
        self.calls.append(Call("kernel", kernel, (to, *operands), (), self._devices[to.number]))

    def collect(self, target: int, offset: int, start: int, stop: int) -> None:
        """Fetches a range from every member and combines it, always in one order, at `offset` in a target's result."""
        if stop == start:
            return
        operands, used = [], 0
        for member, device in enumerate(self._sources):
            operand = self._source(member, start)
            if device != self._targets[target]:
                temporary = Region("input", len(self._devices), used)
                self._copy(temporary, self._targets[target], operand, stop - start)
                operand = temporary
                used += aligned((stop - start) * self._dtype.itemsize)
            operands.append(operand)
        self._reduce(self._at(target, offset), operands, stop - start)
        self.workspace_bytes = max(self.workspace_bytes, used)

    def all_to_all(self, chunks: Sequence[tuple[int, int]]) -> None:
        """Each member combines one chunk, and sends it to all the others."""
        for owner, (start, stop) in enumerate(chunks):
            self.collect(owner, start, start, stop)
        for owner, (start, stop) in enumerate(chunks):
            for target, device in enumerate(self._targets):
                if target != owner and stop > start:
                    self._copy(self._at(target, start), device, self._at(owner, start), stop - start)

    def ring(self, chunks: Sequence[tuple[int, int]]) -> None:
        """Each chunk goes round twice: first each member adds its part, and then the total is handed on."""
        count = len(chunks)
        for step in range(2 * count - 2):
            for first, (start, stop) in enumerate(chunks):
                sender, receiver = (first + step) % count, (first + step + 1) % count
                if stop > start:
                    to = self._at(receiver, start)
                    sent = self._at(sender, start) if step else self._source(sender, start)
                    self._copy(to, self._targets[receiver], sent, stop - start)
                    if step < count - 1:
                        self._reduce(to, [to, self._source(receiver, start)], stop - start)


def _algorithm(collective: Collective, wanted: str) -> str:
    size, _ = collective.counts
    count, nbytes = len(members(collective.group)), size * collective.dtype.itemsize
    if collective.bounds or len(collective.types) < count or count == 1:
        return "naive"
    if wanted != "auto":
        return wanted
    if nbytes < FEW_BYTES:
        return "naive"
    return "all2all" if nbytes < MANY_BYTES and count > 2 else "ring"


@functools.lru_cache(1024)
def _expansion(collective: Collective, wanted: str) -> CollectivePlan:
    steps, algorithm, targets = _Steps(collective), _algorithm(collective, wanted), len(collective.types)
    size, bounds = collective.counts
    chunks = list(itertools.pairwise(chunk_bounds(size, targets, collective.dtype)))
    if algorithm == "ring":
        steps.ring(chunks)
    elif algorithm == "all2all":
        steps.all_to_all(chunks)
    else:
        ranges = itertools.pairwise(bounds) if bounds else [(0, size)] * targets
        for target, (start, stop) in enumerate(ranges):
            steps.collect(target, 0, start, stop)
    return CollectivePlan(collective, algorithm, tuple(steps.calls), steps.workspace_bytes)


def expansion_of(collective: Collective, wanted: str) -> CollectivePlan:
    """`wanted` is the setting ALLREDUCE. Collectives of one size share their expansion, whatever their shapes."""
    if is_distributed(collective.group):
        return CollectivePlan(collective, "mpi", (), 0)
    shapeless = tuple(((), dtype, device) for _, dtype, device in collective.types)
    return _expansion(collective._replace(types=shapeless), wanted)
