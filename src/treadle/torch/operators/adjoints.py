"""A backward operator is the gradient of its forward one, which Treadle can derive."""

from collections.abc import Callable

from treadle import Tensor, grad


def pulled_back(function: Callable[[Tensor], Tensor], x: Tensor, gradient: Tensor) -> Tensor:
    """The gradient of `x`, given that of `function(x)`."""
    result: Tensor = grad(lambda x: (function(x) * gradient.conj()).real.sum())(x)
    return result
