"""State that is not trained: running statistics, and that of the random numbers."""

from treadle.lazy.value import Value
from treadle.tensor.methods.random import seed_and_draws
from treadle.tensor.tensor import Tensor


class Statistic(Tensor):
    """A tensor that its layer updates, such as a running mean. Optimisers never train it. Made as a `Tensor` is."""

    __slots__ = ()

    @classmethod
    def _of(cls, value: Value) -> Tensor:  # type: ignore[override]
        return Tensor._of(value)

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
