"""Putting a tensor on a group of devices."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from treadle.ir.dimensions import hints_in
from treadle.ir.index import Index
from treadle.ir.ops import Op
from treadle.ir.shape import actual_shape
from treadle.ir.sharding import Split, is_distributed, is_group, members, moved
from treadle.lazy.cell import active_trace
from treadle.lazy.evaluation import buffers_of, compute
from treadle.lazy.trace import require
from treadle.lazy.value import placed_like
from treadle.runtime.distributed.sharded import Shards, placement_of
from treadle.support.errors import DeviceError, DTypeError, ShapeError
from treadle.tensor.arguments import as_number, to_axis, to_index
from treadle.tensor.base import TensorBase
from treadle.tensor.device import resolve_device
from treadle.tensor.operands import require_shape, resized

_serials = itertools.count()


class Placement(NamedTuple):
    """The axis along which a tensor is split and the size of each device's part, or None and () for whole copies."""

    axis: int | None
    sizes: tuple[int, ...]


class Sharding(TensorBase):
    __slots__ = ()

    def _split_among(self, count: int, axis: int, sizes: Sequence[int] | None) -> Split:
        if not self.ndim:
            raise ShapeError("shard needs an axis to split, got shape ().")
        axis = to_axis("shard", axis, self.ndim)
        size = self._shape[axis]
        if sizes is None:
            return Split.even(axis, size, count)
        parts = [as_number(to_index("shard", each)) for each in sizes]

        def error(at: Callable[[Index], Index]) -> ShapeError:
            given = tuple(map(at, parts))
            return ShapeError(f"shard needs {count} sizes of 0 or more that add up to {at(size)}, got {given}.")

        if len(parts) != count:
            raise error(hints_in)
        for margin in (*parts, sum(parts) - size, size - sum(parts)):
            require(margin, error)
        return Split.of(axis, parts)

    def shard(self, devices: Sequence[str], axis: int | None = None, sizes: Sequence[int] | None = None) -> Self:
        """The same values on all of `devices`, or split among them along `axis`, evenly unless `sizes` are given."""
        if not isinstance(devices, Sequence) or not is_group(group := resolve_device(devices)):
            raise DeviceError(f"shard needs a tuple of devices, got {devices!r}.")
        if axis is None and sizes is not None:
            raise ShapeError("shard needs an axis to go with sizes.")
        split = None if axis is None else self._split_among(len(members(group)), axis, sizes)
        value = moved(self._value, group).apply(Op.SHARD, arg=split)
        tensor = self._of(value)
        if is_distributed(group) and not is_group(self._device) and active_trace.get() is None:
            # The rank can then let go of the whole. The serial tells this tensor from others of its shape.
            compute([value])
            shards = buffers_of([value])[0].memory
            assert isinstance(shards, Shards)
            shards.lineage = next(_serials)
        return tensor

    def shard_(self, devices: Sequence[str], axis: int | None = None, sizes: Sequence[int] | None = None) -> Self:
        """As `shard`, in place. Shard a model's parameters before making their optimiser."""
        sharded = self.shard(devices, axis, sizes)
        # A view that has come along with its base must stay tied to it.
        may_be_there = self._view is not None and self._device == sharded._device and active_trace.get() is None
        if not (may_be_there and self.placement == sharded.placement):
            self._move(sharded)
            self._cell.keep()
        return self

    def shard_like(self, other: TensorBase) -> Self:
        """The same values on the device or devices of `other`, which has the same shape, and split as it is."""
        if not isinstance(other, TensorBase):
            raise DTypeError(f"shard_like needs a tensor, got {type(other).__name__}.")
        problem = "shard_like needs equal shapes, got {} and {}."
        require_shape(self._shape, other._shape, problem, self._shape, other._shape)
        tensor = self._of(placed_like(resized(self.to(other.device)._value, other._shape), other._value))
        if is_group(tensor._device):
            tensor._cell.keep()  # Otherwise each reader would send the parts again.
        return tensor

    @property
    def placement(self) -> Placement:
        """How the tensor, which this computes, lies on its devices: `.axis`, or None if each has all, and `.sizes`."""
        value = self._value
        compute([value])
        split = placement_of(buffers_of([value])[0].memory)
        return Placement(split.axis, actual_shape(split.sizes)) if split else Placement(None, ())
