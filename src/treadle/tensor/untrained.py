"""State that is not trained: running statistics, and that of the random numbers."""

from typing import Any

from treadle.lazy.value import Value
from treadle.tensor.methods.random import seed_and_draws
from treadle.tensor.tensor import Tensor


class Statistic(Tensor):
    """A tensor that its layer updates, such as a running mean. Optimisers never train it.

    Make one from data, or with `zeros`, `ones` or `full`. What is computed from it is a plain tensor.
    """

    __slots__ = ()

    @classmethod
    def _of(cls, value: Value) -> Tensor:  # type: ignore[override]
        return Tensor._of(value)

    @classmethod
    def full(cls, *arguments: Any, **options: Any) -> Tensor:
        """As `Tensor.full`."""
        return cls(Tensor.full(*arguments, **options))

    @property
    def requires_grad(self) -> bool | None:
        """Always False. Setting it does nothing, so a loop can unfreeze a whole model."""
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool | None) -> None:
        pass


def random_state() -> Tensor:
    """The seed and the number of draws so far, as a tensor that follows them. Loading it rewinds the random numbers."""
    return Tensor._handle(seed_and_draws._cell, None)
