"""`copy` and `pickle`. Tensors that share a cell still do afterwards, so a model keeps its ties."""

from __future__ import annotations

import copyreg
from typing import Any, Self

from treadle.ir.index import Affine
from treadle.ir.ops import Op
from treadle.lazy.cell import Cell, ViewStep
from treadle.support.memory import Array
from treadle.tensor.base import TensorBase
from treadle.tensor.methods.sharding import Placement, Sharding


def _copied_view(view: ViewStep | None, memo: dict[int, Any]) -> ViewStep | None:
    """Steps that `memo` has seen are reused, so that the copy of a view is a view of the copy of its parent."""
    steps = []
    while view is not None and id(view) not in memo:
        steps.append(view)
        view = view.parent
    copied: ViewStep | None = None if view is None else memo[id(view)]
    for step in reversed(steps):
        copied = memo[id(step)] = ViewStep(copied, step.op, step.arg)
    return copied


def _shows_all(cell: Cell, view: ViewStep | None) -> bool:
    """Whether the view shows each element of the cell once, and the cell's sizes are constants."""
    while view is not None and view.op in (Op.RESHAPE, Op.PERMUTE, Op.DETACH):
        view = view.parent
    return view is None and Affine not in map(type, cell.value.shape)


def _restored_cell(values: Array, device: str, placement: Placement) -> Cell:
    tensor = Sharding(values, device)
    return (tensor if placement.axis is None else tensor.shard_(device, *placement))._cell


def _reduced_cell(cell: Cell) -> tuple[Any, ...]:
    tensor = Sharding._handle(cell, None)
    return _restored_cell, (tensor.numpy(), tensor._device, tensor.placement)


copyreg.pickle(Cell, _reduced_cell)
copyreg.pickle(ViewStep, lambda view: (ViewStep, (view.parent, view.op, view.arg)))


class Copying(TensorBase):
    __slots__ = ()

    @classmethod
    def _restored(cls, cell: Cell, view: ViewStep | None, requires_grad: bool | None) -> Self:
        tensor = cls._handle(cell, view)
        tensor.requires_grad = requires_grad
        return tensor

    def __copy__(self) -> Self:
        return self.clone()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if id(self._cell) not in memo:
            memo[id(self._cell)] = self._handle(self._cell, None).detach()._cell
        view = _copied_view(self._view, memo)
        return self._restored(memo[id(self._cell)], view, getattr(self, "_requires_grad", None))

    def __reduce__(self) -> tuple[Any, ...]:
        # A slice travels without its base, or each task of a pool would be sent the whole data set.
        sent = self if _shows_all(self._cell, self._view) else self.detach()
        return self._restored, (sent._cell, sent._view, getattr(self, "_requires_grad", None))
