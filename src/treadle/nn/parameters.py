"""Internal: which of a model's tensors are parameters in their own right."""

from collections.abc import Iterable, Iterator

from treadle.lazy.cell import Cell, View
from treadle.lazy.value import Value
from treadle.tensor.tensor import Tensor

Place = tuple[Cell, View | None]


class Statistic(Tensor):
    """A tensor that its layer updates. Its `requires_grad` stays False, so a loop can unfreeze a whole model."""

    __slots__ = ()

    @classmethod
    def _of(cls, node: Value) -> Tensor:  # type: ignore[override]
        return Tensor._of(node)

    @property
    def requires_grad(self) -> bool | None:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool | None) -> None:
        pass


def place_of(tensor: Tensor) -> Place:
    return tensor._cell, tensor._view


def places_above(tensor: Tensor) -> Iterator[Place]:
    """The places of all that `tensor` is a view of."""
    view = tensor._view
    while view is not None:
        view = view.parent
        yield tensor._cell, view


def untied(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Each tensor once, without the views of another of them, whose gradient already includes theirs."""
    listed = {place_of(tensor): tensor for tensor in tensors}

    def stands_alone(tensor: Tensor) -> bool:
        above = [listed[place] for place in places_above(tensor) if place in listed]
        # Marking a part of a frozen tensor asks to train just that part.
        return not above or (tensor._is_leaf and all(each.requires_grad is False for each in above))

    return [tensor for tensor in listed.values() if stands_alone(tensor)]
