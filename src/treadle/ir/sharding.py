"""Groups of devices, how a value lies on one, and the calls that move data within one.

A group is a device whose name lists its members, such as "(CPU, CPU:1)". The member "CPU@1" is the CPU of rank 1.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from treadle.ir.dtype import DType
from treadle.ir.index import Index, ceil_divide
from treadle.ir.node import AnyOperation, Type
from treadle.ir.ops import Op, Span
from treadle.ir.shape import actual_shape


def group_of(devices: Iterable[str]) -> str:
    return f"({', '.join(devices)})"


def is_group(device: str) -> bool:
    return device[0] == "("


def is_distributed(device: str) -> bool:
    return "@" in device


@functools.cache
def members(device: str) -> tuple[str, ...]:
    return tuple(device[1:-1].split(", ")) if is_group(device) else (device,)


@functools.cache
def own_members(device: str, rank: int) -> dict[int, str]:
    """The members that the process `rank` computes for, by their place in the group."""
    names = members(device)
    return {rank: names[rank].partition("@")[0]} if is_distributed(device) else dict(enumerate(names))


class Split(NamedTuple):
    """Member `k` holds the elements from `bounds[k]` up to `bounds[k + 1]` along `axis`.

    Where the axis's size varies, the last bound has its value at run time, but need not be the same expression.
    """

    axis: int
    bounds: tuple[Index, ...]

    @staticmethod
    def even(axis: int, size: Index, count: int) -> Split:
        """Where `count` does not divide `size`, the first members get one more."""
        return Split.of(axis, [ceil_divide(size - member, count) for member in range(count)])

    @staticmethod
    def of(axis: int, sizes: Iterable[Index]) -> Split:
        return Split(axis, (0, *itertools.accumulate(sizes)))

    @property
    def is_constant(self) -> bool:
        return all(isinstance(bound, int) for bound in self.bounds)

    @property
    def sizes(self) -> tuple[Index, ...]:
        return tuple(stop - start for start, stop in itertools.pairwise(self.bounds))

    def span(self, member: int) -> Span:
        return Span(self.bounds[member], self.bounds[member + 1] - self.bounds[member])


class Partial(NamedTuple):
    """The value is what `combine` makes of the members' parts, which all have its shape."""

    combine: Op


Placement: TypeAlias = Split | None
"""How a stored value lies on its group. With None, every member has all of it."""
Layout: TypeAlias = Split | Partial | None
"""How a node lies on its group while a graph is being partitioned."""


class Collective(NamedTuple):
    """The `arg` of a call on `size` dense elements. Its sources and results are those of this process's members.

    With `combine` and no `bounds` it is an allreduce. With both, each member gets only its own range of the result.
    With `bounds` alone, each member gives its own range, and gets all. Across ranks, a last source and result that hold
    nothing chain the calls, so that every rank makes them in one order.
    """

    group: str
    combine: Op | None
    size: Index
    bounds: tuple[Index, ...] | None
    types: Sequence[Type]

    @property
    def dtype(self) -> DType:
        _, dtype, _ = self.types[0]
        return dtype

    @property
    def counts(self) -> tuple[int, tuple[int, ...]]:
        """`size` and `bounds` as numbers. Within a process they are constants, and across ranks a run sets them."""
        return int(self.size), actual_shape(self.bounds or ())

    @property
    def name(self) -> str:
        if self.combine is None:
            return "all_gather"
        return f"{'reduce_scatter' if self.bounds else 'allreduce'}_{self.combine.name.lower()}"


def moved(node: AnyOperation, device: str) -> AnyOperation:
    return node if node.device == device else node.apply(Op.COPY, arg=device)
